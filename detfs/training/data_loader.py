"""Loading base training's images as backbone features, through the on-disk feature cache."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray
from torch import Tensor

from detfs.bundle.input_scale import read_image_size
from detfs.bundle.model import Model
from detfs.data.cache import FeatureCache, compute_cache_key
from detfs.data.images import apply_exif_orientation, load_labeled_image
from detfs.data.resizing import compute_input_size, resize_image, scale_boxes
from detfs.modeling.backbones.frozen_vit import PATCH, Features
from detfs.settings import Settings
from detfs.structures import LabeledImage
from detfs.training.distributed import DistributedContext
from detfs.training.loop import track_progress

# The views of each image, as (fraction of the token count, flipped).
TOKEN_VIEWS = ((1.0, False), (0.5, True))
PYRAMID_VIEWS = ((1.0, False), (1.0, True))
MAX_WORKERS = 8

type _ViewData = tuple[str, NDArray[np.uint8] | None]  # cache key, and pixels unless cached


@dataclass(frozen=True)
class TrainingView:
    """An image at one input size, optionally flipped horizontally."""

    original: LabeledImage
    scaled: LabeledImage  # boxes in input pixels
    size: tuple[int, int]
    flipped: bool

    def load_pixels(self) -> NDArray[np.uint8]:
        pixels = resize_image(load_labeled_image(self.original)[0], self.size)
        return pixels[:, :: -1 if self.flipped else 1]

    def compute_cache_key(self, fingerprint: str) -> str:
        """Hash the view and the backbone's `fingerprint`. Files are hashed without decoding."""
        source, settings = self.original.source, f"{fingerprint} {self.size} {self.flipped}"
        if isinstance(source, Path) and self.original.domain_shift is None:
            return compute_cache_key(np.fromfile(source, np.uint8), settings)
        return compute_cache_key(load_labeled_image(self.original)[0], settings)


def flip_boxes(boxes: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """Flip (N, 4) `boxes` horizontally, in an image of `width` pixels."""
    flipped = boxes.copy()
    flipped[:, [0, 2]] = width - boxes[:, [2, 0]]
    return flipped


def build_training_views(
    original: LabeledImage, tokens: int, views: Sequence[tuple[float, bool]] = TOKEN_VIEWS
) -> Iterator[TrainingView]:
    """Yield the `views` of an image, reading only its header."""
    image = apply_exif_orientation(original)
    image_size = read_image_size(image)
    for fraction, flipped in views:
        size = compute_input_size(image_size, token_count=fraction * tokens, patch_size=PATCH)
        boxes = scale_boxes(image.boxes, image_size, size)
        if flipped:
            boxes = flip_boxes(boxes, size[0])
        yield TrainingView(original, replace(image, boxes=boxes), size, flipped)


def open_feature_cache(settings: Settings, shard: tuple[int, int] = (0, 1)) -> FeatureCache:
    directory = settings.cache.folder or platformdirs.user_cache_path("detfs") / "features"
    max_bytes = int(settings.cache.gigabytes * 1e9)
    return FeatureCache(directory=Path(directory).expanduser(), max_bytes=max_bytes, shard=shard)


class FeatureLoader:
    """Loads the features of batches of `views`, from the cache or the backbone."""

    def __init__(
        self, model: Model, views: Sequence[TrainingView], distributed: DistributedContext
    ) -> None:
        self._model, self._cache, settings = model, None, model.settings
        self._cache_keys: dict[TrainingView, str] = {}  # so that no epoch hashes a view again
        fits_in_cache = False
        if model.has_frozen_backbone:
            self._cache = open_feature_cache(settings, (distributed.rank, distributed.world_size))
            token_count = sum(view.size[0] * view.size[1] for view in views) // PATCH**2
            byte_count = token_count * model.backbone.bytes_per_token
            fits_in_cache = byte_count <= settings.cache.gigabytes * 1e9
        worker_count = settings.train.workers
        if worker_count is None:
            needs_workers = not fits_in_cache or model.runtime.device.type != "cpu"
            cpu_count = (os.process_cpu_count() or 1) // 2 // distributed.world_size
            worker_count = min(MAX_WORKERS, max(1, cpu_count)) if needs_workers else 0
        self._worker_count = worker_count

    def __call__(self, batches: Sequence[Sequence[TrainingView]]) -> Iterator[list[Features]]:
        """Yield the features of each batch, whose views must have one size."""
        for views, view_data in zip(batches, self._prefetch_batches(batches), strict=True):
            keys, pixels = zip(*view_data, strict=True)
            entries = [self._cache.get(key) if self._cache else None for key in keys]
            missing_indices = [index for index, entry in enumerate(entries) if entry is None]
            for indices in batched(missing_indices, self._model.runtime.batch_size, strict=False):
                images = [
                    views[index].load_pixels() if pixels[index] is None else pixels[index]
                    for index in indices
                ]
                for index, entry in zip(indices, self._extract_entries(images), strict=True):
                    entries[index] = entry
                    if self._cache:
                        self._cache.put(keys[index], entry)
            yield [Features(**entry) for entry in entries if entry]

    def iter_views(
        self, views: Sequence[TrainingView], name: str
    ) -> Iterator[tuple[TrainingView, Features]]:
        """Yield each view with its features, reporting progress as the stage `name`."""
        batches = track_progress(self([[view] for view in views]), name, len(views))
        return ((view, features) for view, (features,) in zip(views, batches, strict=True))

    def _prefetch_batches(
        self, batches: Sequence[Sequence[TrainingView]]
    ) -> Iterator[list[_ViewData]]:
        """Decoding and hashing release the GIL, so the workers are threads and nothing forks."""
        fingerprint = self._model.backbone.fingerprint

        def read_view(view: TrainingView) -> _ViewData:
            if self._cache is None:
                return "", view.load_pixels()
            if (key := self._cache_keys.get(view)) is None:
                key = self._cache_keys[view] = view.compute_cache_key(fingerprint)
            return key, None if key in self._cache else view.load_pixels()

        def read_batch(views: Sequence[TrainingView]) -> list[_ViewData]:
            return list(map(read_view, views))

        if not self._worker_count:
            yield from map(read_batch, batches)
            return
        with ThreadPoolExecutor(self._worker_count) as pool:
            yield from pool.map(read_batch, batches, buffersize=2 * self._worker_count)

    def _extract_entries(self, images: list[NDArray[np.uint8]]) -> Iterator[dict[str, Tensor]]:
        features = self._model.extract_features(*images)
        for tokens, pixels in zip(features.tokens, features.pixels, strict=True):
            yield {"tokens": tokens[None], "pixels": pixels[None]}
