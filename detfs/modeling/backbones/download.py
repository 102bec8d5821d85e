"""Downloading a file from the Hugging Face Hub, with telemetry disabled."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from safetensors import SafetensorError, safe_open

from detfs.errors import ModelError
from detfs.files import compute_file_checksum
from detfs.redaction import redact_passwords

log = logging.getLogger(__name__)

_TELEMETRY_VARIABLE = "HF_HUB_DISABLE_TELEMETRY"
_MAX_TIMEOUT_SECONDS = 86_400  # The HTTP client raises OverflowError above 2**31 milliseconds.


class PinnedWeights(NamedTuple):
    revision: str  # a commit hash
    checksum: str  # the SHA-256 of the weights file


PINNED_BACKBONES = {
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": PinnedWeights(
        "c04b5193082a8d5b0c4856c7937384a48136c5de",
        "dca70548ecd7b03ffba6172c4db403014511b5ee6073f9fca72ba9e6e602a25d",
    ),
    "timm/vit_base_patch14_reg4_dinov2.lvd142m": PinnedWeights(
        "3b06466a5548c52b8b98822e1390987695fcbf82",
        "c24ecfb4a1d8ca79193f6b9efcffc461872a09ddac43a0931357e4802931a006",
    ),
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": PinnedWeights(
        "331fb803779522b685cf942e15f914fb6741c1eb",
        "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
    ),
    "timm/resnet18.tv_in1k": PinnedWeights(
        "bbd144b3e5565108aad885f145491d11bc6ce807",
        "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
    ),
    "timm/resnet50.tv_in1k": PinnedWeights(
        "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
    ),
}


def download_backbone_file(repo_id: str, filename: str) -> tuple[Path, str]:
    """Return the weights file's path in the hub cache and its SHA-256, downloading it if needed.

    A corrupt file is deleted from the cache. One that an earlier call cached is downloaded again.
    """
    revision, expected_checksum = PINNED_BACKBONES.get(repo_id, (None, None))
    if isinstance(cached_path := try_to_load_from_cache(repo_id, filename, revision=revision), str):
        if checksum := _verify_or_delete(Path(cached_path), expected_checksum):
            return Path(cached_path), checksum
        log.warning("Deleted the corrupt file %s. Downloading it again.", cached_path)
    remedy = (
        f"To work offline, copy {filename} from https://huggingface.co/{repo_id} into a "
        "directory, and set the environment variable DETFS_BACKBONE to that directory."
    )
    try:
        path = download_file(repo_id, filename, revision)
    except Exception as error:  # The hub client raises its own, its HTTP library's and OS errors.
        cause = format_download_error(error, "backbone.name")
        raise ModelError(
            f"The backbone {repo_id} could not be downloaded: {cause}. {remedy}"
        ) from error
    if checksum := _verify_or_delete(path, expected_checksum):
        return path, checksum
    raise ModelError(
        f"The download of the backbone {repo_id} was corrupt, and has been deleted. Retry, and "
        f"check any proxy and HF_ENDPOINT. {remedy}"
    )


def _verify_or_delete(path: Path, expected_checksum: str | None) -> str | None:
    """Return the SHA-256 of the cached safetensors file, or None after deleting a corrupt one."""
    checksum = compute_file_checksum(path)
    with suppress(SafetensorError), safe_open(path, "numpy"):  # checks the header and the length
        if expected_checksum in (None, checksum):
            return checksum
    try:
        path.resolve().unlink()  # The hub client would link to the same blob again.
        path.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(
            f"{path} is corrupt, and could not be deleted: {error.strerror}. Delete it and the "
            "file that it links to, or set HF_HUB_CACHE to another directory."
        ) from error
    return None


def download_file(repo_id: str, filename: str, revision: str | None = None) -> Path:
    """Return the path of the current file in the hub cache, or raise the hub client's error.

    The hub client logs each retry and its delay as a warning.
    """
    url_loggers = [logging.getLogger(name) for name in ("huggingface_hub.utils._http", "httpx2")]
    for logger in url_loggers:
        logger.addFilter(_redact_credentials)
    try:
        with _configure_client():
            return Path(hf_hub_download(repo_id, filename, revision=revision))
    finally:
        for logger in url_loggers:
            logger.removeFilter(_redact_credentials)


@contextmanager
def _configure_client() -> Iterator[None]:
    """Disable telemetry and bound the timeouts, for the duration of the block."""
    overrides = {
        _TELEMETRY_VARIABLE: True,
        "HF_HUB_ETAG_TIMEOUT": min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS),
        "HF_HUB_DOWNLOAD_TIMEOUT": min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS),
    }
    previous_constants = {name: getattr(constants, name) for name in overrides}
    previous_variable = os.environ.get(_TELEMETRY_VARIABLE)
    vars(constants).update(overrides)
    os.environ[_TELEMETRY_VARIABLE] = "1"  # The Xet extension reads the environment.
    try:
        yield
    finally:
        vars(constants).update(previous_constants)
        if previous_variable is None:
            os.environ.pop(_TELEMETRY_VARIABLE, None)
        else:
            os.environ[_TELEMETRY_VARIABLE] = previous_variable


def _redact_credentials(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_passwords(record.getMessage()), None
    return True


def format_download_error(error: BaseException, name_source: str) -> str:
    """The hub client wraps most failures in a generic connection error, so unwrap `error`."""
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        cause = f"the server responded with HTTP {status} {error.response.reason_phrase}"
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return f"{cause}. Retry later, or set HF_TOKEN for a higher rate limit"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            return f"{cause}. Check {name_source} and HF_TOKEN"
        return cause
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if error.__cause__ is not None:
        return format_download_error(error.__cause__, name_source)
    message = redact_passwords(" ".join(str(error).split())).rstrip(".")
    return f"{type(error).__name__}: {message}"
