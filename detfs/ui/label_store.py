"""The annotation store: one COCO file in the image directory, rewritten on every edit."""

import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from detfs.data.class_names import match_classes
from detfs.data.image_geometry import Size
from detfs.data.images import read_image_geometry
from detfs.data.paths import collapse_whitespace
from detfs.errors import DatasetError, DetfsError
from detfs.files import find_unused_path
from detfs.structures import Dataset, LabeledImage
from detfs.ui.annotations import BoxAnnotation, ImageAnnotations, round_box
from detfs.ui.label_file import Labels, read_label_file, write_label_file
from detfs.ui.label_import import LABELS_FILE_NAME, merge_labels

MAX_CLASS_NAME_LENGTH = 200


class ConflictError(DetfsError):
    """A request that conflicts with a concurrent change."""


class AnnotationEdit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    remove: tuple[BoxAnnotation, ...] = ()
    add: tuple[BoxAnnotation, ...] = ()
    complete: bool | UnsetType | None = UNSET
    empty: bool = False  # mark the image as complete, provided that it has no objects
    good: bool | None = None  # True also implies `empty`
    held_out: bool | None = None


class LabelStore:
    """Edits list the boxes that they change, so concurrent edits from several tabs merge."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.path = directory, directory / LABELS_FILE_NAME
        self.image_paths: Mapping[str, Path] = {}
        self.labels, self.version = Labels(), 0
        self._lock = threading.Lock()
        self._file_signature: tuple[int, int] | None = None
        self.reload_file()

    def reload_file(self) -> None:
        """Read the file if another program has written it."""
        with self._open_labels():
            pass

    def set_image_paths(self, image_paths: Mapping[str, Path]) -> None:
        with self._lock:
            if list(image_paths) != list(self.image_paths):
                self.image_paths = image_paths
                self.version += 1

    def import_labels(self, imported: Labels) -> list[str]:
        """Merge labels from other files, and return the conflicts. The next edit saves them."""
        with self._open_labels() as labels:
            merged, notices = merge_labels(labels, imported)
            if merged != labels:
                self.labels = merged
                self.version += 1
            return notices

    def get_annotations(self, name: str) -> ImageAnnotations:
        return self.labels.images.get(name) or ImageAnnotations(
            read_image_geometry(self.image_paths[name]).size
        )

    def get_training_images(self) -> dict[str, ImageAnnotations]:
        """Return the images that have something to learn from, least recently edited first."""
        labels, image_paths = self.labels, self.image_paths
        return {
            name: image
            for name, image in labels.images.items()
            if name in image_paths and image.state != "untouched" and not labels.is_held_out(name)
        }

    def apply_edit(self, name: str, edit: AnnotationEdit) -> None:
        self.apply_edits({name: edit})

    def apply_edits(self, edits: Mapping[str, AnnotationEdit]) -> None:
        """Save `edits`, which are keyed by image name, or raise and change nothing."""
        with self._open_labels() as labels:
            images, classes, splits = dict(labels.images), list(labels.classes), dict(labels.splits)
            for name, edit in edits.items():
                edited = _build_edited_annotations(self.get_annotations(name), edit, classes)
                images.pop(name, None)  # so that the edited image is inserted last
                if edited.annotations or edited.complete:
                    images[name] = edited
                if edit.held_out is not None and edit.held_out != labels.is_held_out(name):
                    splits[name] = "val" if edit.held_out else "train"
            self._write_file(replace(labels, images=images, classes=classes, splits=splits))

    def add_class(self, name: str, color: str | None = None) -> None:
        """Add a class unless it exists, and set its `color` if there is one."""
        with self._open_labels() as labels:
            name = resolve_class_name(name, classes := list(labels.classes))
            colors = labels.colors | ({name: color} if color else {})
            self._write_file(replace(labels, classes=classes, colors=colors))

    def replace_class(self, name: str, new_name: str | None) -> None:
        """Rename a class, merge it into an existing one, or with `new_name=None` delete it."""
        with self._open_labels() as labels:
            if new_name in (None, *labels.classes):  # This cannot be reversed by another rename.
                self._write_file(labels)
                hidden_path = self.path.with_name(f".{LABELS_FILE_NAME}")
                shutil.copy2(self.path, find_unused_path(hidden_path, "previous"))
            images = {
                image_name: edited
                for image_name, image in labels.images.items()
                if (edited := _replace_label(image, name, new_name)).annotations or edited.complete
            }
            colors = dict(labels.colors)
            if (color := colors.pop(name, None)) and new_name:
                colors.setdefault(new_name, color)
            names = (new_name if other == name else other for other in labels.classes)
            classes = list(dict.fromkeys(filter(None, names)))
            self._write_file(replace(labels, images=images, classes=classes, colors=colors))

    def build_dataset(self, images: Mapping[str, ImageAnnotations]) -> Dataset:
        """Return `images` as a dataset, in which only the complete ones lack `incomplete`."""
        image_paths = self.image_paths
        labels = [box.label or "" for image in images.values() for box in image.objects]
        classes = list(dict.fromkeys([*self.labels.classes, *labels]))
        labeled_images = [
            _build_labeled_image(image_paths.get(name, self.directory / name), name, image, classes)
            for name, image in images.items()
        ]
        return Dataset(labeled_images, classes, "The page")

    @contextmanager
    def _open_labels(self) -> Iterator[Labels]:
        with self._lock:
            if (signature := self._read_file_signature()) and signature != self._file_signature:
                self.labels, self._file_signature = read_label_file(self.path), signature
                self.version += 1
            yield self.labels

    def _read_file_signature(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path.exists() else None
        return status and (status.st_mtime_ns, status.st_size)

    def _write_file(self, labels: Labels) -> None:
        write_label_file(self.path, labels)
        self.labels, self._file_signature = labels, self._read_file_signature()
        self.version += 1


def resolve_class_name(name: str, classes: list[str]) -> str:
    """Return the spelling of `name` in `classes`, to which a new class is appended."""
    if not 0 < len(name := collapse_whitespace(name)) <= MAX_CLASS_NAME_LENGTH:
        raise DatasetError(f"A class name must have 1 to {MAX_CLASS_NAME_LENGTH} characters.")
    (index,) = match_classes([name], classes)
    if index is None:
        classes.append(name)
    return name if index is None else classes[index]


def _replace_label(image: ImageAnnotations, name: str, new_name: str | None) -> ImageAnnotations:
    if all(box.label != name for box in image.annotations):
        return image
    boxes = [
        msgspec.structs.replace(box, label=new_name) if box.label == name else box
        for box in image.annotations
        if new_name or box.label != name
    ]
    return _replace_boxes(image, boxes)


def _replace_boxes(image: ImageAnnotations, boxes: Iterable[BoxAnnotation]) -> ImageAnnotations:
    """An image that gains its first object or loses its last one is no longer complete."""
    edited = ImageAnnotations(image.size, tuple(dict.fromkeys(boxes)), image.complete, image.good)
    if bool(edited.objects) == bool(image.objects):
        return edited
    return ImageAnnotations(image.size, edited.annotations, complete=False)


def _build_edited_annotations(
    image: ImageAnnotations, edit: AnnotationEdit, classes: list[str]
) -> ImageAnnotations:
    """Return `image` after `edit`. New class names are appended to `classes`."""
    if not set(edit.remove) <= set(image.annotations):
        raise ConflictError("That box was changed in another tab. The annotations were reloaded.")
    boxes = [box for box in image.annotations if box not in edit.remove]
    boxes += [_validate_annotation(box, image.size, classes) for box in edit.add]
    edited = _replace_boxes(image, boxes)
    is_empty = edit.empty or bool(edit.good)
    if is_empty and edited.objects:
        raise DatasetError("This image has boxes. Delete those first.")
    complete = edited.complete if edit.complete is UNSET else edit.complete
    complete, good = is_empty or complete, edited.good if edit.good is None else edit.good
    return ImageAnnotations(image.size, edited.annotations, complete, good and bool(complete))


def _build_labeled_image(
    path: Path, name: str, image: ImageAnnotations, classes: list[str]
) -> LabeledImage:
    objects = image.objects
    boxes = np.array([annotation.box for annotation in objects], np.float32).reshape(-1, 4)
    labels = np.array([classes.index(annotation.label or "") for annotation in objects], np.int64)
    ignored = np.array([annotation.state == "ignored" for annotation in objects], np.bool_)
    rejected = np.array(image.rejected_boxes, np.float32) if image.rejected_boxes else None
    fields = image.size, boxes, labels, ignored
    return LabeledImage(path, name, *fields, rejected_boxes=rejected, incomplete=not image.complete)


def _validate_annotation(
    annotation: BoxAnnotation, size: Size, classes: list[str]
) -> BoxAnnotation:
    """Clip to `size`, and use the spelling in `classes`. A new class is appended to `classes`."""
    box = round_box(np.clip(annotation.box, 0, size * 2))
    if not (box[2] > box[0] and box[3] > box[1]):
        raise DatasetError("That box has no area inside the image.")
    if annotation.state == "rejected":
        return BoxAnnotation(box, annotation.state)
    return BoxAnnotation(box, annotation.state, resolve_class_name(annotation.label or "", classes))
