"""Calibrating a model's scores and thresholds on its supports or on validation images."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from detfs.bundle.model import Model
from detfs.data.class_names import find_class_indices
from detfs.data.fingerprints import DuplicateFinder, DuplicateType
from detfs.data.images import load_labeled_image
from detfs.data.pixels import Pixels
from detfs.data.validation_issues import format_count, format_list
from detfs.errors import ConfigError, DatasetError
from detfs.fewshot.support_set import SupportSet
from detfs.inference.postprocessing import compute_raw_detections, generate_proposals
from detfs.inference.predictor import PredictOptions, predict_images
from detfs.metrics.calibration import fit_support_calibration, fit_validation_calibration
from detfs.metrics.matching import (
    MATCH_IOU,
    PrecisionRecallCurve,
    check_common_classes,
    match_dataset,
)
from detfs.modeling.token_rcnn import TokenRCNN
from detfs.structures import Dataset, Detections
from detfs.training.loop import track_progress

log = logging.getLogger(__name__)

MISSED_SUPPORTS_WARNING_FRACTION = 0.5  # of one class; fewer misses are logged at INFO level


def resolve_target_recall(recall: Mapping[str, float], classes: Sequence[str]) -> dict[str, float]:
    """Validate `recall`, and key it by the exact names in `classes`."""
    for name, value in recall.items():
        if not 0 < value <= 1:
            raise ConfigError(
                f"The recall of {name!r} must be above 0 and at most 1, e.g. 0.9, not {value}."
            )
    labels = find_class_indices(list(recall), classes, "The detector")
    return {classes[label]: value for label, value in zip(labels, recall.values(), strict=True)}


def match_supports(
    model: Model, support_set: SupportSet, classes: Sequence[str]
) -> dict[str, PrecisionRecallCurve]:
    """Match uncalibrated detections to the support boxes, whose labels index `classes`."""
    images, results = [], []
    for chunk in support_set.iter_chunks_cached_first():
        for tile, pixels, features in zip(chunk.tiles, chunk.pixels, chunk.features, strict=True):
            if tile.origin != "pseudo_label":
                (raw,) = compute_raw_detections(model, generate_proposals(model, features))
                names = [model.classes[label] for label in raw.labels.tolist()]
                results.append(Detections(raw.boxes.numpy(), raw.scores.numpy(), names))
                images.append(replace(tile.supports, source=pixels, size=None))
    return match_dataset(Dataset(images, list(classes)), results, model.classes).compute_curves()


def record_support_scores(model: Model, curves: Mapping[str, PrecisionRecallCurve]) -> Model:
    """Store each support's raw score, or 0 if it was not detected, for `report_missed_supports`."""
    support_scores = dict(model.support_scores)
    for name, curve in curves.items():
        scores = curve.scores[curve.is_true_positive]
        support_scores[name] = np.pad(scores, (0, curve.gt_count - len(scores)))
    return replace(model, support_scores=support_scores)


def report_missed_supports(model: Model) -> None:
    """Log the supports of the latest `learn` that `model` does not detect at its thresholds."""
    missed_counts, level = [], logging.INFO
    for name, raw_scores in model.support_scores.items():
        scores = model.get_calibration(name).calibrate_scores(raw_scores)
        is_detected = scores >= model.get_threshold(name)
        if missed_count := int((~is_detected | (raw_scores == 0)).sum()):
            missed_counts.append(f"{missed_count} of {len(raw_scores)} for {name!r}")
            if missed_count >= MISSED_SUPPORTS_WARNING_FRACTION * len(raw_scores):
                level = logging.WARNING
    if missed_counts:
        log.log(
            level,
            "The model misses some of its own support boxes (IoU %g, at its thresholds): %s. "
            "Expect it to miss at least as many in new images. Check those boxes, add examples, "
            "and fine-tune if you did not.",
            *(MATCH_IOU, ", ".join(missed_counts)),
        )


def report_unapplied_recall(previous: Model, updated: Model, recall: Mapping[str, float]) -> None:
    """Warn about the classes in `recall` whose calibration `learn` did not replace."""
    if names := [
        name for name in recall if updated.calibrations.get(name) is previous.calibrations.get(name)
    ]:
        log.warning(
            "No recall was set for %s, which were not trained now. Set it with "
            "`Detector.calibrate` or `detfs calibrate`.",
            format_list(names),
        )


def calibrate_on_supports(
    model: Model, curves: Mapping[str, PrecisionRecallCurve], recall: Mapping[str, float]
) -> Model:
    """Calibrate the classes of one network from the `curves` of `match_supports`."""
    if not curves:
        return model
    if overwritten := [
        name for name in curves if model.get_calibration(name).source in ("validation", "user")
    ]:
        log.warning(
            "These classes were trained again, so their thresholds now come from the supports: %s.",
            format_list(overwritten),
        )
    network = model.get_class_network(next(iter(curves)))
    is_finetuned = model.settings.network.classifier == "cosine" or not network.is_embedding_frozen
    # The classes of one update are the network's last ones, and share their weight.
    branch = network.class_maps if isinstance(network, TokenRCNN) else None
    has_class_maps = branch is not None and bool(branch.weights[-1])
    calibrations = {
        name: fit_support_calibration(
            curve, recall.get(name), is_finetuned=is_finetuned, has_class_maps=has_class_maps
        )
        for name, curve in curves.items()
    }
    return replace(model, calibrations={**model.calibrations, **calibrations})


def check_validation_dataset(
    ground_truth: Dataset, classes: Sequence[str], recall: Mapping[str, float]
) -> None:
    """Raise `DatasetError` if `classes` or `recall` cannot be calibrated on `ground_truth`."""
    check_common_classes(ground_truth, classes, quiet=True)
    origin, counts = ground_truth.origin, ground_truth.count_boxes_per_class()
    if not counts.any():
        raise DatasetError(f"{origin} has no boxes to select thresholds on.")
    labeled_classes = [ground_truth.classes[label] for label in np.flatnonzero(counts)]
    find_class_indices(list(recall), labeled_classes, f"{origin}, on which recall is measured,")


def calibrate_on_validation(
    model: Model, ground_truth: Dataset, recall: Mapping[str, float]
) -> Model:
    """Calibrate the classes that have boxes in the completely labeled `ground_truth`."""
    duplicate_finder = DuplicateFinder(model.replay_buffer.fingerprints)

    def load_pixels(image_index: int) -> Pixels:
        pixels = load_labeled_image(ground_truth.images[image_index])[0]
        duplicate_finder.check_image(image_index, pixels)
        return pixels

    images = map(load_pixels, track_progress(range(len(ground_truth.images)), "validating"))
    uncalibrated = replace(model, calibrations={})
    results = predict_images(uncalibrated, images, PredictOptions(threshold=0), prefetch=True)
    calibrations = dict(model.calibrations)
    for name, curve in match_dataset(ground_truth, results, model.classes).compute_curves().items():
        if name in model.classes:
            calibrations[name], actual_recall = fit_validation_calibration(
                curve, model.get_calibration(name), recall.get(name)
            )
            if actual_recall < recall.get(name, 0):
                log.warning(
                    "No threshold gives %r a recall of %g on %s. Using the maximum, %.2f; "
                    "label more examples of it.",
                    *(name, recall[name], ground_truth.origin, np.floor(100 * actual_recall) / 100),
                )
    if duplicate_names := [
        ground_truth.images[image_index].name
        for image_index, duplicate_type in duplicate_finder.duplicates.items()
        if duplicate_type != DuplicateType.SIMILAR
    ]:
        log.warning(
            "The detector has learned from %s of %s, so the thresholds may be too high: %s.",
            format_count(len(duplicate_names), "image"),
            ground_truth.origin,
            format_list(duplicate_names, 3),
        )
    return replace(model, calibrations=calibrations)
