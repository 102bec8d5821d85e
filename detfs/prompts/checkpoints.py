"""The large pretrained models: their pinned revisions, and loading them with transformers."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from detfs.errors import ModelError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    repo_id: str
    revision: str  # a commit hash
    filenames: tuple[str, ...]
    directory_variable: str  # the environment variable that names a local copy


SIGLIP = Checkpoint(
    "google/siglip2-base-patch16-224",
    "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    ("config.json", "tokenizer.json", "model.safetensors"),
    "DETFS_SIGLIP",
)
SAM = Checkpoint(
    "facebook/sam2.1-hiera-tiny",
    "de431c4043854a71d8101e17995dfe596bf101a5",
    ("config.json", "model.safetensors"),
    "DETFS_SAM",
)


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ModelError(
            "Names, sketches, search and masks need an extra: pip install 'detfs[prompts]'"
        )


def find_checkpoint(checkpoint: Checkpoint) -> Path:
    """Return the user's directory or, without one, the hub cache's, after downloading to it."""
    require_transformers()
    remedy = (
        f"copy {', '.join(checkpoint.filenames)} from https://huggingface.co/{checkpoint.repo_id} "
        f"into a directory, and set the environment variable {checkpoint.directory_variable} to it."
    )
    if user_directory := os.environ.get(checkpoint.directory_variable):
        directory = Path(user_directory).expanduser().resolve()
        for filename in checkpoint.filenames:
            if not (directory / filename).is_file():
                raise ModelError(f"{directory / filename} does not exist. To fix this, {remedy}")
        return directory

    from huggingface_hub import try_to_load_from_cache  # slow to import

    from detfs.modeling.backbones.download import download_file, format_download_error

    repo_id, revision = checkpoint.repo_id, checkpoint.revision
    for filename in checkpoint.filenames:
        path = try_to_load_from_cache(repo_id, filename, revision=revision)
        if not isinstance(path, str):
            log.info("Downloading %s of %s.", filename, repo_id)
            try:
                path = str(download_file(repo_id, filename, revision))
            except Exception as error:  # The hub client raises its own, HTTP and OS errors.
                cause = format_download_error(error, "HF_ENDPOINT")
                raise ModelError(
                    f"{repo_id} could not be downloaded: {cause}. To work offline, {remedy}"
                ) from error
    return Path(str(path)).parent


def _hide_progress_bar(factory: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Loading maps the file in under a second, and its bar would be written to any stderr."""
    return factory(*args, **options | {"disable": True})


def load_pretrained(class_name: str, directory: Path) -> Any:
    """Load the transformers class `class_name` from safetensors, without any remote code."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It lists SAM's video weights, which are unused.
    previous_hook = transformers.logging.set_tqdm_hook(_hide_progress_bar)
    try:
        network, report = getattr(transformers, class_name).from_pretrained(
            directory,
            local_files_only=True,
            use_safetensors=True,
            use_kernels=False,  # By default it downloads and runs kernels from the hub.
            output_loading_info=True,
        )
    except Exception as error:  # The type depends on which file is invalid.
        raise ModelError(
            f"{directory} is corrupt, or is not a {class_name} ({type(error).__name__}). "
            "Download its files again."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(previous_hook)
    if missing_keys := report["missing_keys"]:  # They would be initialized randomly.
        raise ModelError(f"{directory} is not a {class_name}: it lacks {min(missing_keys)}.")
    return network.requires_grad_(False)
