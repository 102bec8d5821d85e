"""Keeping a `LabelStore` in step with the images and label files in its directory."""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

from detfs.data.formats.discovery.splits import find_split_name, get_split_role, is_held_out
from detfs.data.images import decode_image, find_images
from detfs.data.paths import has_image_suffix
from detfs.data.validation_issues import format_list
from detfs.errors import DatasetError, DetfsError
from detfs.files import atomic_write, find_unused_path
from detfs.filesystem import walk_files
from detfs.ui.label_import import ImportOptions, read_other_labels
from detfs.ui.label_store import LabelStore

log = logging.getLogger(__name__)

OWN_FILE_PREFIXES = ("detfs-labels.", "detfs-model.")
MIN_SCAN_INTERVAL = 2  # seconds
SCAN_TIME_FRACTION = 0.05  # lengthens the interval in large directories


class DirectoryScanner:
    """The constructor scans once. `notices` describe the labels that could not be read."""

    def __init__(self, label_store: LabelStore, options: ImportOptions) -> None:
        self._label_store, self._options = label_store, options
        self.notices: list[str] = []
        self._conflicts: list[str] = []
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch_directory, daemon=True)
        self._signatures = self._read_file_signatures()
        self._read_directory(is_strict=not label_store.path.exists())

    def start_watching(self) -> None:
        self._thread.start()

    def stop_watching(self) -> None:
        self._stopped.set()
        self._thread.join()

    def scan_directory(self) -> None:
        """Read the directory again if a file was added, removed or changed."""
        with self._lock:
            try:
                self._label_store.reload_file()
                if (signatures := self._read_file_signatures()) != self._signatures:
                    self._signatures = signatures
                    self._read_directory(is_strict=False)
            except (DetfsError, OSError) as error:
                self._signatures = {}  # The next successful scan clears the notice.
                self._set_notices([str(error)])

    def add_image(self, file_name: str, data: bytes) -> str:
        """Save an upload without replacing any file, and return its name."""
        is_plain_name = file_name.isprintable() and not set(file_name) & set("/\\:")
        if not (is_plain_name and has_image_suffix(file_name)) or file_name.startswith("."):
            raise DatasetError(f"{file_name!r} is not the name of a JPEG, PNG, TIFF, BMP or WebP.")
        decode_image(data, file_name)
        with self._lock:
            if (path := self._label_store.directory / file_name).exists(follow_symlinks=False):
                path = find_unused_path(path, "new")
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(data)
            self._label_store.set_image_paths({**self._label_store.image_paths, path.name: path})
        return path.name

    def _watch_directory(self) -> None:
        scan_seconds = 0.0
        while not self._stopped.wait(max(MIN_SCAN_INTERVAL, scan_seconds / SCAN_TIME_FRACTION)):
            start_time = time.thread_time()
            self.scan_directory()
            scan_seconds = time.thread_time() - start_time

    def _read_file_signatures(self) -> dict[Path, tuple[int, int] | None]:
        signatures: dict[Path, tuple[int, int] | None] = {}
        for path in map(Path, walk_files(self._label_store.directory)):
            if has_image_suffix(path.name):
                signatures[path] = None
            elif not path.name.startswith(OWN_FILE_PREFIXES):
                with suppress(OSError):  # a dangling link, or a file that was just removed
                    status = path.stat()
                    signatures[path] = status.st_mtime_ns, status.st_size
        return signatures

    def _read_directory(self, *, is_strict: bool) -> None:
        store = self._label_store
        image_paths = index_images(store.directory)
        try:
            imported, errors = read_other_labels(store.directory, image_paths, self._options)
            self._conflicts += store.import_labels(imported)
        except DetfsError as error:
            if is_strict:
                raise
            errors = [f"The other label files were not read. {error}"]
        if split := self._options.split:
            splits = store.labels.splits
            image_paths = {
                name: path
                for name, path in image_paths.items()
                if _is_in_split(splits.get(name) or find_split_name(name.split("/")[:-1]), split)
            }
            if not image_paths:
                raise DatasetError(f"{store.directory} has no images in the split {split!r}.")
        store.set_image_paths(image_paths)
        self._set_notices(errors)

    def _set_notices(self, errors: list[str]) -> None:
        notices = [*errors, *self._conflicts]
        for notice in notices:
            if notice not in self.notices:
                log.warning("%s", notice)
        self.notices = notices


def index_images(directory: Path) -> dict[str, Path]:
    """Return the image paths by name, except symbolic links to outside `directory`."""
    files = {file.relative_to(directory).as_posix(): file for file in find_images([directory])}
    excluded_names = [
        name
        for name, file in files.items()
        if not file.resolve().is_relative_to(directory)
        or name.encode(errors="replace").decode() != name
    ]
    if excluded_names:
        log.warning(
            "Skipped images outside %s or with non-UTF-8 names: %s.",
            directory,
            format_list(excluded_names),
        )
    for name in excluded_names:
        del files[name]
    return files


def _is_in_split(image_split: str | None, split: str) -> bool:
    """An image without a split belongs to every split that is trained on."""
    if image_split is None:
        return not is_held_out(split)
    role = get_split_role(split)
    return image_split.lower() == split.lower() or (
        role is not None and role == get_split_role(image_split)
    )
