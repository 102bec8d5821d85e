"""Labelled data sets in memory, and the few-shot tasks that are cropped from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.targets import IGNORED

MIN_VISIBLE_FRACTION = 0.55  # a box that a crop cuts further becomes an ignored region


@dataclass(frozen=True)
class Sample:
    pixels: NDArray[np.uint8]  # (H, W, 3)
    boxes: NDArray[np.float32]  # (N, 4)
    labels: NDArray[np.int64]  # (N,) class indices, or IGNORED


class Domain:
    """Completely labeled images of one kind."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples, self.images = samples, [sample.pixels for sample in samples]
        rows = [
            (image_index, box_index, label)
            for image_index, sample in enumerate(samples)
            for box_index, label in enumerate(sample.labels)
            if label != IGNORED
        ]
        self.image_indices, self.box_indices, self.labels = np.array(rows).T
        # An image counts by the square root of its number of boxes, so that crowds do not dominate.
        self.sampling_weights = np.bincount(self.image_indices)[self.image_indices] ** -0.5

    def get_box(self, row: int) -> tuple[Sample, NDArray[np.float32]]:
        sample = self.samples[self.image_indices[row]]
        return sample, sample.boxes[self.box_indices[row]]

    def crop_objects(
        self, rng: np.random.Generator, count: int, side: int
    ) -> list[NDArray[np.float32]]:
        """Return `count` square crops of objects of one random class."""
        crops = []
        for row in rng.choice(
            np.flatnonzero(self.labels == rng.choice(self.labels)), count
        ).tolist():
            sample, box = self.get_box(row)
            center, extent = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]).clip(2).astype(int)
            crop = cv2.getRectSubPix(sample.pixels, extent.tolist(), center.tolist())
            crops.append(cv2.resize(crop, (side, side)).astype(np.float32))
        return crops


class DomainTask:
    """Crops of one domain at one scale. Supports and queries come from disjoint images."""

    def __init__(self, domain: Domain, size: tuple[int, int], rng: np.random.Generator) -> None:
        self._domain, self._size, self._rng = domain, np.array(size), rng
        self._is_query = (rng.random(len(domain.samples)) < 0.4)[domain.image_indices]
        shared = np.intersect1d(domain.labels[self._is_query], domain.labels[~self._is_query])
        self.classes = rng.permutation(shared)
        rows = np.flatnonzero(np.isin(domain.labels, self.classes[:2]))
        relative_sizes = [
            np.sqrt((box[2:] - box[:2]).prod()) * (self._size / sample.pixels.shape[1::-1]).max()
            for sample, box in map(
                domain.get_box, rng.choice(rows, 12).tolist() if len(rows) else [0]
            )
        ]
        object_size = PATCH * np.exp(rng.uniform(np.log(1.8), np.log(16)))
        zoom = object_size / np.median(relative_sizes)
        # Objects that are to be much smaller than in the whole image are shown in a mosaic.
        self._cell_count = 1 if zoom > 0.6 or rng.random() < 0.5 else 2 if zoom > 0.3 else 3
        self._zoom = np.clip(zoom * self._cell_count, 1, 2 if zoom < 6 else 3.5)
        self._flips = (True, *[rng.random() < 0.3] * 2)
        self._margin = rng.uniform(0.1, 0.5) * (rng.random() < 0.1)

    def render(self, label: int, *, is_query: bool) -> Sample:
        """Render a crop, or a mosaic of crops, whose first box is of class `label`."""
        domain, rng, count = self._domain, self._rng, self._cell_count
        pixels = np.zeros((self._size[1], self._size[0], 3), np.uint8)
        edges = np.linspace(0, self._size, count + 1).astype(int)
        boxes: list[NDArray[np.float32]] = []
        labels = []
        for column, row in rng.permutation(list(product(range(count), repeat=2))):
            weights = domain.sampling_weights * (self._is_query == is_query)
            if not boxes or rng.random() < 0.5:
                weights = weights * np.where(domain.labels == label, 1, 1e-9)
            cell_index = np.array([column, row])
            low, high = edges[cell_index].diagonal(), edges[cell_index + 1].diagonal()
            cell = self._crop(rng.choice(len(weights), p=weights / weights.sum()), high - low)
            pixels[low[1] : high[1], low[0] : high[0]] = cell.pixels
            boxes.append(cell.boxes + np.tile(low, 2).astype(np.float32))
            labels.append(cell.labels)
        return Sample(pixels, np.concatenate(boxes), np.concatenate(labels))

    def _crop(self, row: int, size: NDArray[np.int64]) -> Sample:
        rng, (sample, anchor) = self._rng, self._domain.get_box(row)
        flip_x, flip_y, transpose = (rng.random(3) < 0.5) & self._flips
        size = size[::-1] if transpose else size
        image_size = np.array(sample.pixels.shape[1::-1])
        scale = (size / image_size).max() * self._zoom * np.exp(rng.normal(0, 0.08, 2))
        scale *= min(1, (size / (scale * (anchor[2:] - anchor[:2]))).min())
        window = np.minimum(size / scale, image_size).astype(int).clip(1)
        slack = window - (anchor[2:] - anchor[:2])
        origin = (anchor[:2] - rng.uniform(0.05, 0.95, 2) * slack).clip(0, image_size - window)
        left, top = origin.astype(int)
        cropped = sample.pixels[top : top + window[1], left : left + window[0]]
        interpolation = cv2.INTER_AREA if window[0] > 1.5 * size[0] else cv2.INTER_LINEAR
        pixels = cv2.resize(cropped, size.tolist(), interpolation=interpolation)

        order = np.roll(np.arange(len(sample.boxes)), -self._domain.box_indices[row])
        corners = (sample.boxes[order].reshape(-1, 2, 2) - [left, top]) * size / window
        corners += self._margin / 2 * np.diff(corners, axis=1) * [[-1], [1]]
        clipped = corners.clip(0, size)
        sides = np.diff(clipped, axis=1)[:, 0]
        visible = sides.prod(1) / np.diff(corners, axis=1)[:, 0].prod(1).clip(1e-3)
        is_clear = (visible > MIN_VISIBLE_FRACTION) & (sides.max(1) > 5)
        labels = np.where(is_clear, sample.labels[order], IGNORED)
        for axis, is_flipped in enumerate((flip_x, flip_y)):
            if is_flipped:
                pixels = np.flip(pixels, 1 - axis)
                clipped[..., axis] = size[axis] - clipped[:, ::-1, axis]
        if transpose:
            pixels, clipped = pixels.swapaxes(0, 1), clipped[..., ::-1]
        keep_mask = (visible > 0.05) & (sides.min(1) > 1)
        boxes = clipped.reshape(-1, 4)[keep_mask].astype(np.float32)
        return Sample(np.asarray(pixels, np.uint8), boxes, labels[keep_mask])
