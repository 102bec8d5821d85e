"""The training images of adaptation: tiles of the source and target domains, and their mosaics."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np
from numpy.typing import NDArray

from detfs.bundle.input_scale import InputScale
from detfs.data.image_geometry import Size
from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size, resize_image, scale_boxes
from detfs.fewshot.support_set import SupportTile, crop_support_tiles, select_support_tiles
from detfs.structures import Dataset, LabeledImage
from detfs.training.data_loader import flip_boxes

SIZE_SHIFT_THRESHOLD = 0.7  # a higher target-to-source size ratio does not count as a shift
MIN_SIZE_RATIO = 0.4
MAX_ZOOM = 1.2
MIN_VISIBLE_FRACTION = 0.4  # a less visible object becomes an ignored region
MIN_OBJECT_SIDE = 11  # pixels; an object downscaled to less becomes an ignored region too


@dataclass(frozen=True)
class ScaledSample:
    """An image at the model's input scale, with its boxes in input pixels."""

    pixels: Pixels
    labels: LabeledImage

    @property
    def objects(self) -> LabeledImage:
        return self.labels.select_boxes(~self.labels.ignored)

    def rescale(self, factor: float) -> ScaledSample:
        size = get_image_size(self.pixels)
        new_size = max(1, round(factor * size[0])), max(1, round(factor * size[1]))
        labels = replace(self.labels, boxes=scale_boxes(self.labels.boxes, size, new_size))
        return ScaledSample(resize_image(self.pixels, new_size), labels)

    def flip(self) -> ScaledSample:
        labels = replace(self.labels, boxes=flip_boxes(self.labels.boxes, self.pixels.shape[1]))
        return ScaledSample(np.ascontiguousarray(self.pixels[:, ::-1]), labels)


def iter_shuffled[Item](items: Sequence[Item], rng: np.random.Generator) -> Iterator[Item]:
    """Yield random permutations of the non-empty `items`, without end."""
    while True:
        yield from (items[index] for index in rng.permutation(len(items)).tolist())


def list_tiles(
    images: Sequence[LabeledImage], scale: InputScale, rng: np.random.Generator
) -> list[SupportTile]:
    """The tiles that cover the boxes of `images`, and a few of each image without boxes."""
    return [
        tile
        for image in images
        for tile in select_support_tiles(image, scale, complete=False, rng=rng)
    ]


def load_tiles(tiles: Sequence[SupportTile]) -> list[ScaledSample]:
    return list(
        map(ScaledSample, crop_support_tiles(tiles), (tile.labels for tile in tiles), strict=True)
    )


def sample_tiles(
    dataset: Dataset,
    *,
    scale: InputScale,
    max_count: int,
    is_target_class: NDArray[np.bool_],
    rng: np.random.Generator,
) -> list[ScaledSample]:
    """Sample at most `max_count` tiles, balanced by class.

    The classes in the (C,) mask `is_target_class` together get an extra weight equal to the total
    weight of all classes.
    """
    class_weights = 1 + is_target_class * len(is_target_class) / max(1, int(is_target_class.sum()))
    box_weights = class_weights / dataset.count_boxes_per_class().clip(min=1)
    weights = np.array(
        [
            box_weights[image.labels[~image.ignored]].sum() or box_weights.min()
            for image in dataset.images
        ]
    )
    image_indices = rng.choice(
        len(weights), min(max_count, len(weights)), replace=False, p=weights / weights.sum()
    )
    tiles = list_tiles([dataset.images[index] for index in image_indices], scale, rng)
    return load_tiles([tiles[index] for index in np.sort(rng.permutation(len(tiles))[:max_count])])


def estimate_relative_size(target: Sequence[ScaledSample], source: Sequence[ScaledSample]) -> float:
    """The per-class size ratio of `target` to `source` objects; 1 above SIZE_SHIFT_THRESHOLD."""
    target_log_sides, target_labels = _compute_log_sides(target)
    source_log_sides, source_labels = _compute_log_sides(source)
    log_ratios = [
        log_side - source_log_sides[source_labels == label].mean()
        for log_side, label in zip(target_log_sides, target_labels, strict=True)
        if label in source_labels
    ]
    ratio = math.exp(np.mean(log_ratios)) if log_ratios else 1
    return max(ratio, MIN_SIZE_RATIO) if ratio < SIZE_SHIFT_THRESHOLD else 1


def _compute_log_sides(
    samples: Sequence[ScaledSample],
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Each object's mean log side length, and its label."""
    boxes = np.concatenate([sample.objects.boxes for sample in samples])
    log_sides = np.log(boxes[:, 2:] - boxes[:, :2]).mean(1)
    return log_sides, np.concatenate([sample.objects.labels for sample in samples])


def sample_mosaic(
    samples: Iterator[ScaledSample], size_ratio: float, *, size: Size, rng: np.random.Generator
) -> ScaledSample:
    """A mosaic of the next `samples`, which scales their objects by about `size_ratio`."""
    grid_size = 1
    if size_ratio != 1:
        grid_size = max(1, round(np.exp(rng.uniform(-0.5, 0.5)) / size_ratio))
    return build_mosaic(list(islice(samples, grid_size**2)), size, rng)


def build_mosaic(
    samples: Sequence[ScaledSample], size: Size, rng: np.random.Generator
) -> ScaledSample:
    """An image of `size` in which each of a square number of `samples` fills one grid cell.

    Samples are barely cropped, because a transformer's features depend on the whole image.
    """
    grid_size = math.isqrt(len(samples))
    cell_size = np.array(size) // grid_size
    canvas = np.zeros((size[1], size[0], 3), np.uint8)
    annotations = []
    for sample, position in zip(samples, product(range(grid_size), repeat=2), strict=True):
        fill_factor = (cell_size / get_image_size(sample.pixels)).max()
        sample = sample.rescale(fill_factor * rng.uniform(1, MAX_ZOOM))
        offset = rng.integers(get_image_size(sample.pixels) - cell_size + 1)
        (left, top), (x, y), (width, height) = position * cell_size, offset, cell_size
        canvas[top : top + height, left : left + width] = sample.pixels[y:, x:][:height, :width]
        full_boxes = sample.labels.boxes - np.tile(offset, 2)
        clipped_boxes = full_boxes.clip(0, np.tile(cell_size, 2))
        full_areas, areas = ((b[:, 2:] - b[:, :2]).prod(1) for b in (full_boxes, clipped_boxes))
        min_areas = np.maximum(
            MIN_VISIBLE_FRACTION * full_areas, MIN_OBJECT_SIDE**2 * (grid_size > 1)
        )
        is_ignored = sample.labels.ignored | (areas < min_areas)
        columns = clipped_boxes + [left, top] * 2, sample.labels.labels, is_ignored
        annotations.append([column[areas > 0] for column in columns])
    boxes, labels, ignored = map(np.concatenate, zip(*annotations, strict=True))
    return ScaledSample(
        canvas, LabeledImage(canvas, "mosaic", size, boxes.astype(np.float32), labels, ignored)
    )
