"""Training on the page's labels without losing what the existing model contains."""

import logging
import shutil
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from detfs.bundle.model import Model
from detfs.data.merging import remap_classes
from detfs.detector import Detector
from detfs.files import find_unused_path
from detfs.filesystem import get_path_type
from detfs.structures import Dataset

log = logging.getLogger(__name__)


def can_learn_good_parts(model: Model) -> bool:
    return model.has_frozen_backbone and model.settings.predict.anomalies


def retrain_model(
    initial: Model, existing: Model | None, dataset: Dataset, good_names: Set[str]
) -> Detector:
    """Learn `dataset`, keeping the classes and thresholds of `existing`, or else of `initial`.

    Training starts from `initial` if `dataset` can reproduce `existing`, as when the page has
    trained `existing` itself. Otherwise it continues from `existing`. The images named in
    `good_names` are learned as good parts.
    """
    existing = existing or initial
    dataset = remap_classes(dataset, existing.classes)
    detector = Detector(initial if _can_reproduce(existing, initial, dataset) else existing)
    good_paths = [
        image.source
        for image in dataset.images
        if image.name in good_names and isinstance(image.source, Path)
    ]
    if dataset.count_boxes_per_class().any():
        images = [image for image in dataset.images if image.name not in good_names]
        # `complete` does not apply to the images that are marked `incomplete`.
        detector.learn(replace(dataset, images=images), good=good_paths or None, complete=True)
    else:
        detector.learn(good=good_paths)
    detector.model = replace(detector.model, rules=existing.rules)
    changed_thresholds = {
        name: threshold
        for name, threshold in Detector(existing).thresholds.items()
        if detector.thresholds[name] != threshold
    }
    if changed_thresholds:
        detector.set_thresholds(changed_thresholds)
    return detector


def save_with_backup(detector: Detector, path: Path) -> None:
    """Save to `path`, after copying any file that is there to `STEM.previous[-N].SUFFIX`."""
    if get_path_type(path) == "file":
        shutil.copy2(path, backup_path := find_unused_path(path, "previous"))
        log.info("The previous model was kept as %s.", backup_path)
    detector.save(path, force=True)


def _can_reproduce(existing: Model, initial: Model, dataset: Dataset) -> bool:
    """Whether `dataset`, which starts with the classes of `existing`, has as many boxes of each."""
    box_counts = zip(
        dataset.count_boxes_per_class().tolist(), existing.get_shot_counts(), strict=False
    )
    return (
        existing.settings.preset == initial.settings.preset
        and existing.enhancer is None
        and existing.memory_bank is None
        and all(available >= max(1, learned) for available, learned in box_counts)
    )
