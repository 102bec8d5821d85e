"""Atomic writes, and the overwrite rule that applies to every output.

An output replaces only a file of the same kind that detfs wrote and that has not been modified
since. `force=True` lifts that restriction. `detfs.stamps` identifies such files.
"""

import hashlib
import itertools
import json
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from detfs.errors import OutputError
from detfs.filesystem import get_path_type, ignore_error, walk_files
from detfs.stamps import OutputKind, add_stamp, get_sidecar_path, read_stamp

STDOUT_DESCRIPTOR = 1
MANIFEST_NAME = ".detfs-manifest"
FORCE_HINT = "Pass another path, or replace it with `force=True`."

_deferred_errors = ContextVar[list[str] | None]("deferred_errors", default=None)


def is_stdout(path: Path) -> bool:
    """Whether `path` is `-`, or any name of the file that stdout is connected to."""
    with suppress(OSError):
        return str(path) == "-" or os.path.samestat(path.stat(), os.fstat(STDOUT_DESCRIPTOR))
    return False


def is_stream(path: Path) -> bool:
    """Whether `path` is stdout, a file descriptor, a pipe or a device, which cannot be renamed."""
    is_descriptor = path == Path("/dev/stderr") or path.parent == Path("/dev/fd")
    return is_stdout(path) or is_descriptor or path.is_fifo() or path.is_char_device()


def get_base_directory(path: Path) -> Path:
    """Return the directory that image paths inside the output `path` are relative to."""
    return Path() if is_stream(path) else path.parent


def open_stream(path: Path) -> BinaryIO:
    """Open a path for which `is_stream` is true, without truncating it."""
    if is_stdout(path):
        sys.stdout.flush()
        return open(STDOUT_DESCRIPTOR, "wb", closefd=False)
    return path.open("ab")


def is_unmodified_output(path: Path, kind: OutputKind) -> bool:
    """Whether detfs wrote the file at `path` as `kind`, and nobody has modified it since."""
    return path.is_file() and read_stamp(path) == (kind, True)


def check_output(path: Path, kind: OutputKind, *, force: bool = False) -> None:
    """Raise `OutputError` unless an output of `kind` may be written to `path`. Creates nothing.

    The kind `dataset` is a directory; every other kind is a file.
    """
    if kind != "dataset" and is_stream(path):
        return
    is_directory = kind == "dataset"
    expected_type = "directory" if is_directory else "file"
    if get_path_type(path, error_class=OutputError) not in (None, expected_type):
        raise OutputError(f"{path} already exists and is not a {expected_type}. Pass another path.")
    _check_writable(path, path.resolve() if is_directory else path.resolve().parent)
    if not force and (conflict := _find_conflict(path, kind)):
        raise OutputError(f"{conflict}, and would be lost. {FORCE_HINT}")


@contextmanager
def write_output(path: Path, kind: OutputKind, *, force: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write. On success it is stamped and renamed to `path`.

    The overwrite rule is applied before and after the block. If `path` cannot be replaced after
    the block, the result is kept under another name, which the `OutputError` reports.
    """
    check_output(path, kind, force=force)
    if is_stream(path):
        with tempfile.TemporaryDirectory() as directory:
            yield (temporary_path := Path(directory, "output"))
            add_stamp(temporary_path, kind)
            with temporary_path.open("rb") as source, open_stream(path) as stream:
                shutil.copyfileobj(source, stream)
        return
    target_path = path.resolve()  # A symbolic link is kept, and its target is replaced.
    temporary_path = _create_temporary_file(target_path)
    try:
        yield temporary_path
        sidecar = add_stamp(temporary_path, kind)
        _finalize_file(temporary_path, target_path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise

    def replace_target() -> None:
        temporary_path.replace(target_path)
        if sidecar:
            # Without its sidecar, the output is complete but needs `force` to be replaced.
            with suppress(OSError), atomic_write(get_sidecar_path(target_path)) as sidecar_path:
                sidecar_path.write_bytes(sidecar)

    _commit_output(replace_target, temporary_path, path, kind, force)


@contextmanager
def write_output_directory(path: Path, *, force: bool = False) -> Iterator[Path]:
    """`write_output` for the kind `dataset`: yield a temporary directory to fill.

    A manifest lists the files written. Unmodified files of the previous output are removed. With
    `force`, any other file is replaced only by a new file of the same name, and is never removed.
    """
    check_output(path, "dataset", force=force)
    path.mkdir(parents=True, exist_ok=True)
    temporary_path = path / _make_temporary_name()
    temporary_path.mkdir()
    try:
        yield temporary_path
        checksums = {
            name: compute_file_checksum(temporary_path / name)
            for name in _list_files(temporary_path)
        }
    except BaseException:
        shutil.rmtree(temporary_path, ignore_errors=True)
        raise

    def replace_files() -> None:
        previous_checksums = _read_manifest(path)
        for name in _list_files(path):
            if name not in checksums and _matches_manifest(path, name, previous_checksums):
                (path / name).unlink()
        _move_files(temporary_path, path)
        with atomic_write(path / MANIFEST_NAME) as manifest_path:
            manifest_path.write_text(json.dumps(checksums, indent=0), encoding="utf-8")
        shutil.rmtree(temporary_path)

    _commit_output(replace_files, temporary_path, path, "dataset", force)


@contextmanager
def defer_output_errors() -> Iterator[None]:
    """Raise failures to replace an output at the end of the block, so that the others finish."""
    messages: list[str] = []
    token = _deferred_errors.set(messages)
    try:
        yield
    finally:
        _deferred_errors.reset(token)
        if messages:
            raise OutputError("\n".join(messages))


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, without the overwrite rule.

    For state that detfs manages itself, such as caches and checkpoints.
    """
    path = path.resolve()
    temporary_path = _create_temporary_file(path)
    try:
        yield temporary_path
        _finalize_file(temporary_path, path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def find_unused_path(path: Path, label: str) -> Path:
    """Return the first of `STEM.label.SUFFIX`, `STEM.label-2.SUFFIX`, ... that does not exist."""
    labels = itertools.chain([label], (f"{label}-{index}" for index in itertools.count(2)))
    candidates = (path.with_name(f"{path.stem}.{label}{path.suffix}") for label in labels)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _commit_output(
    replace: Callable[[], None], temporary_path: Path, path: Path, kind: OutputKind, force: bool
) -> None:
    """Call `replace`. If that is not permitted or fails, keep `temporary_path` and raise."""
    try:
        if force or not (reason := _find_conflict(path, kind)):
            replace()
            return
    except OSError as error:
        reason = f"{path} could not be replaced ({error.strerror or error})"
    with suppress(OSError):  # If no rename is permitted, the temporary name is reported.
        temporary_path = temporary_path.rename(find_unused_path(path.resolve(), "recovered"))
    message = f"{reason}. The new output was saved as {temporary_path}."
    if (messages := _deferred_errors.get()) is None:
        raise OutputError(message)
    messages.append(message)


def _find_conflict(path: Path, kind: OutputKind) -> str | None:
    """Describe why the overwrite rule protects `path`, or return `None` if it does not."""
    if kind == "dataset":
        checksums = _read_manifest(path)
        names = (name for name in _list_files(path) if not _matches_manifest(path, name, checksums))
        if (name := next(names, None)) is None:
            return None
        state = (
            "was modified after detfs wrote it" if name in checksums else "is not a detfs output"
        )
        return f"{path} already exists: its file {name} {state}"
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return None
    stamp = read_stamp(path)
    if stamp is None:
        return f"{path} exists and is not an unmodified detfs output"
    if stamp.kind != kind:
        return f"{path} is a detfs {stamp.kind} file, not a {kind} file"
    return None if stamp.is_unmodified else f"{path} was modified after detfs wrote it"


def _check_writable(path: Path, directory: Path) -> None:
    existing_directory = next(filter(os.path.lexists, (directory, *directory.parents)))
    try:
        tempfile.TemporaryFile(dir=existing_directory).close()
    except OSError as error:
        raise OutputError(
            f"Cannot write {path} in {existing_directory}: {error.strerror}. Pass another path."
        ) from error


def _make_temporary_name() -> str:
    return f".{uuid.uuid4().hex}.partial"


def _create_temporary_file(path: Path) -> Path:
    """Create an empty file beside `path` that is no more readable to others than `path` is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(_make_temporary_name())
    mode = stat.S_IMODE(path.stat().st_mode) | 0o600 if path.exists() else 0o666
    temporary_path.touch(mode, exist_ok=False)
    return temporary_path


def _finalize_file(temporary_path: Path, path: Path) -> None:
    with temporary_path.open("rb+") as file:
        os.fsync(file.fileno())
    _copy_permissions(path, temporary_path)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode, owner and group, as far as `source` exists and the file system permits."""
    if sys.platform != "win32":
        with suppress(OSError):
            status = source.stat()
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    with suppress(OSError):
        shutil.copymode(source, destination)


def _move_files(source_directory: Path, target_directory: Path) -> None:
    """Move every file, or on failure move them back, so that `source_directory` stays complete."""
    with ExitStack() as rollback:
        for source in sorted(source_directory.rglob("*")):
            target = target_directory / source.relative_to(source_directory)
            if source.is_dir():
                target.mkdir(exist_ok=True)
            else:
                _copy_permissions(target, source)
                source.replace(target)
                rollback.callback(target.replace, source)
        rollback.pop_all()


def _list_files(directory: Path) -> Iterator[str]:
    """Yield relative paths of the files and links in `directory`, except detfs's state files."""
    for file_path in walk_files(directory, on_error=ignore_error, all_entries=True):
        path = Path(file_path).relative_to(directory)
        is_temporary = any(name.endswith(".partial") for name in path.parent.parts)
        if path.name != MANIFEST_NAME and not is_temporary:
            yield path.as_posix()


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_manifest(directory: Path) -> dict[str, str]:
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads((directory / MANIFEST_NAME).read_bytes()))
    return {}


def _matches_manifest(directory: Path, name: str, checksums: dict[str, str]) -> bool:
    path = directory / name
    return name in checksums and path.is_file() and compute_file_checksum(path) == checksums[name]
