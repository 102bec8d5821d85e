"""Classification samples: the images of class directories, or a detection dataset's crops."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from detfs.bundle.input_scale import read_image_size
from detfs.data.formats.discovery.label_sets import Purpose
from detfs.data.formats.reader import read_dataset
from detfs.data.images import apply_exif_orientation, load_labeled_image, read_image_geometry
from detfs.data.paths import collapse_whitespace, has_image_suffix
from detfs.data.pixels import Pixels
from detfs.data.resizing import resize_image
from detfs.data.validation_issues import format_count, format_list
from detfs.errors import ConfigError, DatasetError, NoLabelsError
from detfs.filesystem import get_path_type, list_directory, walk_files
from detfs.io.inputs import DatasetInput, PathLike
from detfs.structures import Dataset, LabeledImage

log = logging.getLogger(__name__)


def read_samples(
    path: str | os.PathLike[str],
    *,
    images: str | os.PathLike[str] | None = None,
    split: str | None = None,
    depth: int = 1,
    purpose: Purpose = "train",
) -> Dataset:
    """Read labels or, if the directory has none, the class directories `depth` levels below it."""
    try:
        return read_dataset(path, images=images, split=split, purpose=purpose)
    except NoLabelsError:
        if get_path_type(directory := Path(path).expanduser() / (split or "")) != "directory":
            raise
        return read_class_directories(directory, depth)


def load_samples(
    data: DatasetInput, images: PathLike | None, split: str | None, purpose: Purpose
) -> Dataset:
    if isinstance(data, Dataset):
        return data
    return read_samples(data, images=images, split=split, purpose=purpose)


def read_class_directories(root: Path, depth: int) -> Dataset:
    """Each image gets one full-image box. A class's name is its directory's relative path."""
    directories = [root]
    for _ in range(depth):
        if skipped_names := [
            path.name
            for parent in directories
            for path in _list_children(parent)
            if has_image_suffix(path.name)
        ]:
            log.warning(
                "%s: skipped images outside the class directories: %s.",
                root,
                format_list(skipped_names, 3),
            )
        directories = [
            entry
            for parent in directories
            for entry in _list_children(parent)
            if get_path_type(entry) == "directory"
        ]
    if not directories:
        raise DatasetError(
            f"{root} has neither labels nor class directories. Put each class's images into a "
            "directory that is named after the class."
        )
    names = [
        collapse_whitespace(directory.relative_to(root).as_posix()) for directory in directories
    ]
    classes = list(dict.fromkeys(names))
    label_by_name, images = {name: label for label, name in enumerate(classes)}, []
    for directory, name in zip(directories, names, strict=True):
        if not (files := [Path(file) for file in walk_files(directory) if has_image_suffix(file)]):
            raise DatasetError(
                f"The class directory {directory} has no images. Add images, or remove it."
            )
        for file in files:
            size, labels = read_image_geometry(file).size, np.array([label_by_name[name]])
            full_image_box, relative_path = (
                np.array([[0, 0, *size]], np.float32),
                file.relative_to(root).as_posix(),
            )
            images.append(
                LabeledImage(file, relative_path, size, full_image_box, labels, labels < 0)
            )
    return Dataset(images, classes, str(root))


def _list_children(directory: Path) -> list[Path]:
    return [Path(entry.path) for entry in list_directory(directory)]


def get_sample_images(dataset: Dataset) -> list[LabeledImage]:
    """The images that have samples, with EXIF orientation applied and without ignored boxes."""
    images = (apply_exif_orientation(image) for image in dataset.images if not image.ignored.all())
    return [image.select_boxes(~image.ignored) for image in images if not image.ignored.all()]


def replace_boxes_with_full_image(images: list[LabeledImage]) -> list[LabeledImage]:
    """Make each image one sample, with the label of its first box."""
    return [
        replace(
            image.select_boxes(np.arange(len(image.boxes)) == 0),
            boxes=np.array([[0, 0, *read_image_size(image)]], np.float32),
        )
        for image in images
    ]


def iter_crops(image: LabeledImage, side: int) -> Iterator[Pixels]:
    """The crop of each box, resized to `side` x `side`."""
    pixels, image = load_labeled_image(image)
    for box in image.boxes:
        (left, top), (right, bottom) = np.floor(box[:2]).astype(int), np.ceil(box[2:]).astype(int)
        yield resize_image(pixels[top:bottom, left:right], (side, side))


def assign_groups(images: list[LabeledImage], pattern: str | None) -> np.ndarray:
    """A group index for each box: by image, or by the match of `pattern` in the image's name."""
    group_indices = np.arange(len(images))
    if pattern is not None:
        try:
            regex_matches = [re.search(pattern, image.name) for image in images]
        except re.error as error:
            raise ConfigError(f"Invalid regular expression group={pattern!r}: {error}.") from None
        if unmatched_names := [
            image.name
            for image, regex_match in zip(images, regex_matches, strict=True)
            if not regex_match
        ]:
            raise DatasetError(
                f"group={pattern!r} does not match the name of "
                f"{format_count(len(unmatched_names), 'image')}: "
                f"{format_list(unmatched_names, 3)}. "
                "Pass a pattern that matches the object or batch identifier in every name."
            )
        keys = [
            str(regex_match.groups() or regex_match[0])
            for regex_match in regex_matches
            if regex_match
        ]
        group_indices = np.unique(keys, return_inverse=True)[1]
    return np.repeat(group_indices, [len(image.boxes) for image in images])
