"""Choosing the next image to label, by active learning on a fixed sample of the directory."""

import heapq
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from detfs.data.images import load_image
from detfs.errors import ImageError
from detfs.fewshot.active_learning import (
    AcquisitionFeatures,
    compute_acquisition_features,
    rank_images,
)
from detfs.ui.label_store import LabelStore
from detfs.ui.preview_store import Preview

SAMPLE_SIZE = 200
MIN_RANKED_IMAGES = 8


class _Candidate(NamedTuple):
    weights_version: int
    classes: list[str]
    features: AcquisitionFeatures | None  # None if the image is unreadable


def sample_names(names: Iterable[str], count: int) -> list[str]:
    """Return a pseudo-random sample, which changes little when `names` gains or loses some."""
    return heapq.nsmallest(count, names, key=lambda name: zlib.crc32(name.encode()))


class NextImageSelector:
    def __init__(self, label_store: LabelStore) -> None:
        self._label_store = label_store
        self._candidates: dict[str, _Candidate] = {}

    def sample_unlabeled_names(self) -> list[str]:
        images = self._label_store.labels.images
        names = (
            name
            for name in self._label_store.image_paths
            if name not in images or not (images[name].objects or images[name].complete)
        )
        return sample_names(names, SAMPLE_SIZE)

    def update_candidate(self, preview: Preview, name: str) -> None:
        candidate, model = self._candidates.get(name), preview.learned_model
        if candidate and candidate.weights_version == preview.weights_version:
            return
        try:
            pixels = load_image(self._label_store.directory / name)
        except ImageError:
            features = None
        else:
            (features,) = compute_acquisition_features(model, [pixels], prefetch=False)
        self._candidates[name] = _Candidate(preview.weights_version, model.classes, features)

    def select_image(self, preview: Preview, current_name: str) -> str | None:
        """Return the image that `suggest` ranks first, among the sampled ones processed so far."""
        names = [name for name in self.sample_unlabeled_names() if name != current_name]
        features: dict[str, AcquisitionFeatures] = {}
        for name in sorted(names, key=lambda name: not self._get_features(preview, name)):
            if len(features) < MIN_RANKED_IMAGES and not self._get_features(preview, name):
                self.update_candidate(preview, name)
            if image_features := self._get_features(preview, name):
                features[name] = image_features
        if not features:
            return None
        return list(features)[rank_images(preview.model, list(features.values()), 1)[0]]

    def _get_features(self, preview: Preview, name: str) -> AcquisitionFeatures | None:
        """An earlier model's features are usable if it had the same classes."""
        entry = self._candidates.get(name)
        return entry.features if entry and entry.classes == preview.model.classes else None
