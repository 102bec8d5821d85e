"""The preview model: solved from the annotations after each edit, without fine-tuning."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from detfs.anomaly import learning as anomaly_learning
from detfs.bundle.input_scale import InputScale, update_scale
from detfs.bundle.model import Model
from detfs.data.images import load_image
from detfs.data.sampling import exclude_classes
from detfs.data.synthetic import generate_defect_dataset
from detfs.fewshot.pipeline import learn
from detfs.inference.image_check import compute_descriptor
from detfs.modeling.image_statistics import ImageDescriptor, extend_statistics
from detfs.settings import MIN_TOKEN_COUNT
from detfs.training.data_loader import open_feature_cache
from detfs.training.loop import PROGRESS_CALLBACK
from detfs.ui.annotations import ImageAnnotations
from detfs.ui.label_store import LabelStore
from detfs.ui.model_store import BaseModel
from detfs.ui.retraining import can_learn_good_parts

RECENT_IMAGE_COUNT = 3  # the most recently edited images are always supports
MIN_SHOTS = 4  # older images are added until each class has this many boxes
MAX_GOOD_IMAGE_COUNT = 32  # the most recently marked
SCALE_HYSTERESIS = 1.6  # A smaller change keeps the scale, and so the cached features.
CACHED_BANK_COUNT = 12  # the preview's, and one for each fold of cross-validation
CACHED_DESCRIPTOR_COUNT = 64


@dataclass(frozen=True)
class PreviewInputs:
    """All that determines a preview model. The order of the edits is not part of it."""

    base: BaseModel
    supports: tuple[tuple[str, ImageAnnotations], ...] = ()  # sorted by image name
    classes: tuple[str, ...] = ()  # those with a box in `supports`
    good_names: tuple[str, ...] = ()
    scale: InputScale | None = None  # None if `base` determines it

    @property
    def image_names(self) -> set[str]:
        return {*dict(self.supports), *self.good_names}


def select_preview_supports(images: Mapping[str, ImageAnnotations]) -> dict[str, ImageAnnotations]:
    """Return the last of `images`, and earlier ones until each class has `MIN_SHOTS` boxes."""
    selected_images, shot_counts = dict[str, ImageAnnotations](), Counter[str]()
    for name, image in reversed(list(images.items())):
        labels = image.accepted_labels
        is_recent = len(selected_images) < RECENT_IMAGE_COUNT
        if not image.good and (is_recent or any(shot_counts[row] < MIN_SHOTS for row in labels)):
            selected_images[name] = image
            shot_counts.update(labels)
    return selected_images if shot_counts else {}


class PreviewLearner:
    """Builds preview models, and reuses the features, memory banks and statistics of images."""

    def __init__(self, label_store: LabelStore, model: Model) -> None:
        self._label_store, self._is_warm = label_store, False
        self._cache = open_feature_cache(model.settings) if model.has_frozen_backbone else None
        self._get_good_parts_model = lru_cache(CACHED_BANK_COUNT)(self._learn_good_parts)
        self._get_descriptor = lru_cache(CACHED_DESCRIPTOR_COUNT)(self._compute_descriptor)

    def warm_up(self, base: BaseModel) -> None:
        """Learn a generated image, so that the first box does not wait for one-time work."""
        if self._is_warm or base.model.classes or not base.model.has_frozen_backbone:
            return
        self._is_warm, dataset = True, generate_defect_dataset(1, np.random.default_rng(0))
        with _silence_learning():
            model = self._learn_good_parts(base, (), InputScale(MIN_TOKEN_COUNT))
            learn(model, dataset, finetune=False, is_preview=True)

    def select_inputs(
        self,
        base: BaseModel,
        images: Mapping[str, ImageAnnotations],
        previous_scale: InputScale | None,
    ) -> PreviewInputs:
        """Select among the `images` whose labels `base` has not learned."""
        baseline, model = base.state.baseline, base.model
        images = {
            name: image
            for name, image in images.items()
            if name not in baseline or baseline[name] != image.checksum
        }
        supports = {
            name: image.normalize_annotations()
            for name, image in sorted(select_preview_supports(images).items())
        }
        labels = {label for image in supports.values() for label in image.accepted_labels}
        classes = tuple(name for name in self._label_store.labels.classes if name in labels)
        good_names = [name for name, image in images.items() if image.good]
        good_names = (
            sorted(good_names[-MAX_GOOD_IMAGE_COUNT:]) if can_learn_good_parts(model) else []
        )
        scale = None
        if (supports or good_names) and not model.classes and model.memory_bank is None:
            dataset = self._label_store.build_dataset(
                supports or {name: images[name] for name in good_names}
            )
            scale = update_scale(model.scale, dataset, model.settings)
            scale = _apply_scale_hysteresis(previous_scale, scale)
        return PreviewInputs(base, tuple(supports.items()), classes, tuple(good_names), scale)

    def learn_model(self, inputs: PreviewInputs) -> Model:
        """Return the base model with the good parts and the supports of `inputs` added."""
        with _silence_learning():
            model = self._get_good_parts_model(inputs.base, inputs.good_names, inputs.scale)
            if inputs.supports:
                model = self._learn_supports(model, inputs)
        return replace(model, settings=inputs.base.model.settings)

    def _learn_supports(self, initial: Model, inputs: PreviewInputs) -> Model:
        dataset = self._label_store.build_dataset(dict(inputs.supports))
        empty_labels = np.flatnonzero(dataset.count_boxes_per_class() == 0)
        dataset = exclude_classes(dataset, [dataset.classes[label] for label in empty_labels])
        model = learn(initial, dataset, finetune=False, complete=True, is_preview=True)
        # As in `learn`: statistics of the supports alone would send other images to review.
        if initial.classes and initial.image_statistics is None:
            return model
        descriptors = [
            self._get_descriptor(inputs.base, model.scale, name) for name, _ in inputs.supports
        ]
        statistics = extend_statistics(initial.image_statistics, descriptors)
        return replace(model, image_statistics=statistics)

    def _learn_good_parts(
        self, base: BaseModel, good_names: tuple[str, ...], scale: InputScale | None
    ) -> Model:
        settings = base.model.settings
        learn_settings = replace(settings.learn, memory=0)
        if scale is not None:
            learn_settings = replace(learn_settings, tokens=scale.tokens, zoom=scale.zoom)
        settings = replace(settings, learn=learn_settings)
        model = replace(base.model, settings=settings, cache=self._cache)
        paths = [self._label_store.directory / name for name in good_names]
        return learn(model, None, good=paths) if paths else model

    def _compute_descriptor(self, base: BaseModel, scale: InputScale, name: str) -> ImageDescriptor:
        model = replace(base.model, scale=scale, cache=self._cache)
        return compute_descriptor(model, load_image(self._label_store.directory / name))


@contextmanager
def _silence_learning() -> Iterator[None]:
    """Hide this thread's progress bars and advice on good parts, which every edit would repeat."""
    thread_id = threading.get_ident()

    def is_other_thread(_: object) -> bool:
        return threading.get_ident() != thread_id

    token = PROGRESS_CALLBACK.set(lambda *_: None)
    anomaly_learning.log.addFilter(is_other_thread)
    try:
        yield
    finally:
        anomaly_learning.log.removeFilter(is_other_thread)
        PROGRESS_CALLBACK.reset(token)


def _apply_scale_hysteresis(previous: InputScale | None, current: InputScale) -> InputScale:
    if previous is None or (previous.zoom is None) != (current.zoom is None):
        return current
    ratio = (previous.tokens / current.tokens) * ((previous.zoom or 1) / (current.zoom or 1)) ** 2
    return previous if 1 / SCALE_HYSTERESIS < ratio < SCALE_HYSTERESIS else current
