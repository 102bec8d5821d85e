"""The scale at which images are input to the network."""

import math
from dataclasses import dataclass, replace

import numpy as np

from detfs.data.images import apply_exif_orientation, load_image
from detfs.data.resizing import compute_input_size, get_image_size
from detfs.data.tiling import MAX_TILE_TOKENS, Tile, compute_tiles
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.settings import MIN_TOKEN_COUNT, LearnSettings, Settings
from detfs.structures import Dataset, LabeledImage

MIN_OBJECT_PATCHES = 2.5  # the target side length of the smaller supports
MAX_ZOOM = 1.5  # further upscaling adds time and no detail
MIN_TOKENS = 16 * 16


@dataclass(frozen=True)
class InputScale:
    """Every image is scaled by `zoom` or, if that is `None`, to about `tokens` patches."""

    tokens: int
    zoom: float | None = None
    tiled: bool = True  # false for a convolutional network, which takes an image of any size

    def compute_tiles(self, size: tuple[int, int]) -> list[Tile]:
        if self.zoom is None and not self.tiled:
            input_size = compute_input_size(size, token_count=self.tokens, patch_size=PATCH)
            return [Tile((0, 0, *size), input_size)]
        zoomed_tokens = None if self.zoom is None else math.prod(size) * (self.zoom / PATCH) ** 2
        return compute_tiles(size, token_count=zoomed_tokens or self.tokens, patch_size=PATCH)


def choose_scale(dataset: Dataset, settings: LearnSettings, *, base_tokens: int) -> InputScale:
    """At least `base_tokens`, and enough tokens that the smaller supports span a few patches.

    If that needs tiles, the result has a `zoom`, which fixes the objects' size in pixels. The
    token count is then multiplied by `settings.detail`. Without boxes, the size of a defect is
    not known, so the images keep their resolution, from MIN_TOKENS up to one tile.
    """
    if settings.zoom is not None:
        return InputScale(MAX_TILE_TOKENS, settings.zoom)
    if settings.tokens is not None:
        return InputScale(settings.tokens)
    areas = [
        (math.prod(read_image_size(image)), np.prod(box[2:] - box[:2]))
        for image in map(apply_exif_orientation, dataset.images)
        for box in image.boxes[~image.ignored]
    ]
    if not areas:
        image_area = np.median([math.prod(read_image_size(image)) for image in dataset.images])
        tokens = min(max(min(base_tokens, MIN_TOKENS), image_area / PATCH**2), MAX_TILE_TOKENS)
        return InputScale(max(MIN_TOKEN_COUNT, round(tokens * settings.detail)))
    image_areas, box_areas = np.array(areas).T
    target_tokens = max(
        base_tokens, np.quantile(MIN_OBJECT_PATCHES**2 * image_areas / box_areas, 0.75)
    )
    tokens = max(MIN_TOKENS, min(target_tokens, np.median(image_areas) * (MAX_ZOOM / PATCH) ** 2))
    # Tiles overlap, so tiling is not worth its cost just above the size of one tile.
    if tokens <= 2 * MAX_TILE_TOKENS:
        return InputScale(
            max(MIN_TOKEN_COUNT, round(min(tokens, MAX_TILE_TOKENS) * settings.detail))
        )
    zoom = MIN_OBJECT_PATCHES * PATCH / math.sqrt(np.quantile(box_areas, 0.25))
    return InputScale(MAX_TILE_TOKENS, min(zoom, MAX_ZOOM) * math.sqrt(settings.detail))


def update_scale(scale: InputScale, dataset: Dataset, settings: Settings) -> InputScale:
    """The scale at which a model with `scale` and no classes learns `dataset`.

    An untiled model keeps the scale of its base training, to which its anchors are fitted, unless
    `learn.tokens` or `learn.zoom` is set.
    """
    if scale.tiled or settings.learn.zoom is not None:
        return choose_scale(dataset, settings.learn, base_tokens=settings.train.tokens)
    return replace(scale, tokens=settings.learn.tokens or scale.tokens)


def read_image_size(image: LabeledImage) -> tuple[int, int]:
    """The size of an EXIF-oriented `image`. If it is undeclared, the file is decoded."""
    return image.size or get_image_size(load_image(image.source))
