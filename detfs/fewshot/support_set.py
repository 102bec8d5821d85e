"""The support set: the tiles of the support images, and their features in bounded chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detfs.bundle.input_scale import InputScale, read_image_size
from detfs.bundle.model import Model
from detfs.data.image_geometry import has_positive_area
from detfs.data.images import apply_exif_orientation, load_labeled_image
from detfs.data.tiling import Tile
from detfs.modeling.backbones.frozen_vit import PATCH, Features
from detfs.structures import Dataset, LabeledImage
from detfs.training.loop import track_progress

EMPTY_TILES_PER_IMAGE = 4  # sampled from each completely labeled image
MIN_EMPTY_TILE_LIMIT = 40
MAX_CHUNK_TOKENS = 160_000  # features in memory at once: 370 MB with the default backbone
MAX_PRELOADED_BYTES = 300_000_000  # 100 megapixels


def preload_images(dataset: Dataset) -> Dataset:
    """Decode images into memory, once for all steps of learning.

    After MAX_PRELOADED_BYTES, the remaining images are decoded on each use.
    """
    images, byte_count = list(dataset.images), 0
    for index, image in enumerate(track_progress(dataset.images, "images")):
        pixels, oriented = load_labeled_image(image)
        # Dropping out-of-bounds boxes here could turn a labeled image into a background image.
        if len(oriented.boxes) == len(image.boxes):
            images[index] = replace(oriented, source=pixels, domain_shift=None)
            byte_count += pixels.nbytes
        if byte_count >= MAX_PRELOADED_BYTES:
            break
    return replace(dataset, images=images)


@dataclass(frozen=True)
class SupportTile:
    """One tile of a support image."""

    image: LabeledImage
    tile: Tile
    labels: LabeledImage  # boxes in input pixels
    complete: bool  # every object in it is labeled
    origin: Literal["user", "replay", "pseudo_label"] = "user"  # of its boxes

    @cached_property
    def supports(self) -> LabeledImage:
        """`labels` without the ignored boxes."""
        return self.labels.select_boxes(~self.labels.ignored)

    @property
    def rejected_boxes(self) -> Tensor:
        """(M, 4) detections that the user rejected, in input pixels."""
        return torch.from_numpy(self.labels.get_rejected_boxes())


def crop_support_tiles(tiles: Sequence[SupportTile]) -> Iterator[NDArray[np.uint8]]:
    """Yield each tile's pixels at its input size. Consecutive tiles of an image load it once."""
    load_cached = lru_cache(maxsize=1)(load_labeled_image)
    for support_tile in tiles:
        yield support_tile.tile.crop_tile(load_cached(support_tile.image)[0])


def select_support_tiles(
    original: LabeledImage, scale: InputScale, *, complete: bool, rng: np.random.Generator
) -> list[SupportTile]:
    """Select enough tiles of an image for each of its boxes to lie entirely within one."""
    image = replace(apply_exif_orientation(original), unreviewed=None)  # Boxes will be appended.
    rejected = image.get_rejected_boxes()
    complete = not original.incomplete and (complete or len(original.boxes) + len(rejected) == 0)
    tiles = scale.compute_tiles(read_image_size(image))
    extra_count = EMPTY_TILES_PER_IMAGE if complete else 0
    extra_indices = set(rng.permutation(len(tiles))[:extra_count].tolist())
    is_uncovered = ~image.ignored
    support_tiles = []
    for tile_index, tile in enumerate(tiles):
        is_assigned = tile.is_assigned_to_tile(image.boxes)
        bounds = tile.input_size * 2
        tile_rejected = rejected[tile.is_assigned_to_tile(rejected)]
        tile_rejected = tile.to_input_coordinates(tile_rejected).clip(0, bounds)
        if tile_index in extra_indices or (is_assigned & is_uncovered).any() or len(tile_rejected):
            is_uncovered &= ~is_assigned
            boxes = tile.to_input_coordinates(image.boxes).clip(0, bounds).astype(np.float32)
            labels = replace(
                image,
                boxes=boxes,
                ignored=image.ignored | ~is_assigned,
                rejected_boxes=tile_rejected[has_positive_area(tile_rejected)].astype(np.float32),
            ).select_boxes(has_positive_area(boxes))
            support_tiles.append(SupportTile(original, tile, labels, complete))
    return support_tiles


@dataclass(frozen=True)
class SupportChunk:
    """Tiles whose pixels and features are in memory."""

    tiles: list[SupportTile]
    pixels: list[NDArray[np.uint8]]
    features: list[Features]

    def iter_supports(self) -> Iterator[tuple[Features, Tensor, Tensor]]:
        """Yield the features, support boxes and labels of each tile that has support boxes."""
        for tile, features in zip(self.tiles, self.features, strict=True):
            supports = tile.supports
            if len(supports.boxes):
                yield features, torch.from_numpy(supports.boxes), torch.from_numpy(supports.labels)


class SupportSet:
    """A sequence of chunks of bounded size. Only the most recently indexed chunk is cached."""

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        *,
        complete: bool,
        rng: np.random.Generator,
        extra_tiles: Sequence[SupportTile] = (),
    ) -> None:
        self._model = model
        tiles = [
            tile
            for image in dataset.images
            for tile in select_support_tiles(image, model.scale, complete=complete, rng=rng)
        ]
        tiles += extra_tiles
        has_supports = np.array([not tile.labels.ignored.all() for tile in tiles])
        # Empty tiles must neither outnumber many supports nor make up a whole chunk.
        max_empty_count = max(MIN_EMPTY_TILE_LIMIT, has_supports.sum())
        empty_indices = rng.permutation(np.flatnonzero(~has_supports))[:max_empty_count]
        order = np.concatenate([rng.permutation(np.flatnonzero(has_supports)), empty_indices])
        token_count = sum(np.prod(tiles[index].tile.input_size) for index in order) / PATCH**2
        chunk_count = min(int(np.ceil(token_count / MAX_CHUNK_TOKENS)), int(has_supports.sum()))
        self.chunk_tiles = [
            [tiles[index] for index in sorted(order[start::chunk_count])]
            for start in range(chunk_count)
        ]
        self.tiles = [tiles[index] for index in np.sort(order)]
        self._cache: dict[int, SupportChunk] = {}

    def __len__(self) -> int:
        return len(self.chunk_tiles)

    def iter_chunks_cached_first(self) -> Iterator[SupportChunk]:
        """Yield every chunk, starting with the cached one."""
        indices = sorted(range(len(self)), key=lambda index: index not in self._cache)
        return map(self.__getitem__, indices)

    def __getitem__(self, index: int) -> SupportChunk:
        tiles = self.chunk_tiles[index]
        if index not in self._cache:
            self._cache.clear()
            pixels = list(map(self._model.enhance_image, crop_support_tiles(tiles)))
            features = list(map(self._model.extract_features, track_progress(pixels, "features")))
            self._cache[index] = SupportChunk(tiles, pixels, features)
        return self._cache[index]
