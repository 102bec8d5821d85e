"""Samples of a labeled set of defects: images by class, and good parts from their background."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from detfs.data.images import load_labeled_image, save_image
from detfs.structures import Dataset, LabeledImage

MIN_SIDE_FRACTION = 0.3  # of the image's side length


def find_background(image: LabeledImage) -> tuple[slice, slice] | None:
    """Return the rows and columns of the largest rectangle that intersects no box, if any."""
    assert image.size is not None
    boxes = image.boxes.round().astype(int)
    column_ranges, row_ranges = (
        [
            (start, stop)
            for start, stop in combinations(sorted({0, length, *boxes[:, axis::2].flat}), 2)
            if stop - start >= MIN_SIDE_FRACTION * length
        ]
        for axis, length in enumerate(image.size)
    )
    candidates = [
        ((bottom - top) * (right - left), slice(top, bottom), slice(left, right))
        for left, right in column_ranges
        for top, bottom in row_ranges
        if not ((boxes[:, :2] < (right, bottom)) & (boxes[:, 2:] > (left, top))).all(1).any()
    ]
    return max(candidates)[1:] if candidates else None


def write_good_parts(dataset: Dataset, directory: Path, image_count: int) -> list[Path]:
    """Mirror the background of random images of `dataset` until it has the image's size."""
    paths: list[Path] = []
    for index in np.random.default_rng(0).permutation(len(dataset.images)):
        pixels, image = load_labeled_image(dataset.images[index])
        if (background := find_background(image)) is None:
            continue
        crop = pixels[background]
        padding = [(0, full - part) for full, part in zip(pixels.shape, crop.shape, strict=True)]
        paths.append(directory / f"{len(paths)}.png")
        save_image(np.pad(crop, padding, mode="reflect"), paths[-1], force=True)
        if len(paths) == image_count:
            break
    return paths


def sample_images_by_class(dataset: Dataset, image_count: int | None) -> Dataset:
    """Keep `image_count` random images of each class, by an image's first box. None keeps all."""
    images_by_label: dict[int, list[LabeledImage]] = {}
    for index in np.random.default_rng(0).permutation(len(dataset.images)):
        if len((image := dataset.images[index]).labels):
            images_by_label.setdefault(int(image.labels[0]), []).append(image)
    images = [image for group in images_by_label.values() for image in group[:image_count]]
    return replace(dataset, images=images)
