"""A detector's errors at its thresholds, and the component that causes each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detfs.bundle.replay_buffer import ReplayCrop
from detfs.metrics.iou import compute_pairwise_iou
from detfs.metrics.matching import MATCH_IOU, BoxTable, Matches

NEIGHBOR_COUNT = 5
MAX_REFERENCE_COUNT = 10_000  # embeddings in the nearest-neighbor search
MIN_LOCALIZATION_IOU = 0.1  # with less, a false positive is on background
BACKGROUND = -1  # a label

Embeddings = NDArray[np.float32]
CAUSES = ("proposals", "features", "classifier", "missing")
PROPOSALS, FEATURES, CLASSIFIER, MISSING = CAUSES


@dataclass(frozen=True)
class DetectionErrors:
    """The errors among G ground-truth boxes, and F false positives."""

    is_false_negative: NDArray[np.bool_]  # (G,)
    predicted_labels: NDArray[np.int64]  # (G,) or BACKGROUND
    false_positives: BoxTable
    true_labels: NDArray[np.int64]  # (F,) of an overlapping object of another class, or BACKGROUND
    is_mislocalized: NDArray[np.bool_]  # (F,) a low-IoU or duplicate box on an object of its class
    missing_labels: NDArray[np.int64]  # of the classes that the detector never learned


def find_detection_errors(matches: Matches, thresholds: Mapping[str, float]) -> DetectionErrors:
    min_scores = np.array([thresholds.get(name, 1) for name in matches.classes], np.float32)
    ground_truth, detections = matches.ground_truth, matches.detections
    is_false_negative = ground_truth.scores < min_scores[ground_truth.labels]
    false_positives = detections.select(
        ~detections.is_matched & (detections.scores >= min_scores[detections.labels])
    )
    predicted_labels = np.where(is_false_negative, BACKGROUND, ground_truth.labels)
    true_labels = np.full(len(false_positives), BACKGROUND)
    is_mislocalized = np.zeros(len(false_positives), np.bool_)
    for image_index in np.unique(false_positives.image_indices).tolist():
        rows = false_positives.get_image_slice(image_index)
        gt_rows = ground_truth.get_image_slice(image_index)
        ious = compute_pairwise_iou(false_positives.boxes[rows], ground_truth.boxes[gt_rows])
        is_same_class = false_positives.labels[rows, None] == ground_truth.labels[gt_rows]
        is_confused = (ious > MATCH_IOU) & ~is_same_class
        overlaps_same_class = ((ious > MIN_LOCALIZATION_IOU) & is_same_class).any(1)
        is_mislocalized[rows] = overlaps_same_class & ~is_confused.any(1)
        # In reverse order, so that the highest score is assigned last.
        for index, gt_index in np.argwhere(is_confused)[::-1]:
            true_labels[rows][index] = ground_truth.labels[gt_rows][gt_index]
            if is_false_negative[gt_rows][gt_index]:
                predicted_labels[gt_rows][gt_index] = false_positives.labels[rows][index]
    missing_labels = np.flatnonzero([name not in thresholds for name in matches.classes])
    return DetectionErrors(
        is_false_negative,
        predicted_labels,
        false_positives,
        true_labels,
        is_mislocalized,
        missing_labels,
    )


def compute_confusion_matrix(matches: Matches, errors: DetectionErrors) -> NDArray[np.int64]:
    """Return (C + 1, C + 1) counts by true class (rows) and predicted class. Background is last."""
    counts = np.zeros((len(matches.classes) + 1,) * 2, np.int64)
    np.add.at(counts, (matches.ground_truth.labels, errors.predicted_labels), 1)
    background_labels = errors.false_positives.labels[errors.true_labels == BACKGROUND]
    np.add.at(counts[BACKGROUND], background_labels, 1)
    return counts


@dataclass(frozen=True)
class ErrorAnalysisData:
    """The model internals that explain its errors. Embeddings are the classifier's input."""

    gt_embeddings: Embeddings
    false_positive_embeddings: Embeddings
    is_proposed: NDArray[np.bool_]  # (G,) a matching proposal's quality reaches the threshold
    supports: list[ReplayCrop] = field(default_factory=list)
    support_embeddings: Embeddings | None = None


def attribute_errors(
    matches: Matches, errors: DetectionErrors, analysis_data: ErrorAnalysisData
) -> tuple[NDArray[np.str_], NDArray[np.str_]]:
    """Return the cause for each ground-truth box ("" if detected) and for each false positive.

    Any error on an object of a class that the detector never learned has the cause MISSING.
    Otherwise, if localization is correct, a k-NN classifier over the other images decides: where it
    predicts the true label, the embedding separates the classes and the classifier is the cause.
    """
    ground_truth, false_positives = matches.ground_truth, errors.false_positives
    is_background = (errors.true_labels == BACKGROUND) & ~errors.is_mislocalized
    stride = -(-(len(ground_truth) + int(is_background.sum())) // MAX_REFERENCE_COUNT)
    gt_columns: list[NDArray[Any]] = [
        analysis_data.gt_embeddings,
        ground_truth.image_indices,
        ground_truth.labels,
    ]
    false_positive_columns: list[NDArray[Any]] = [
        analysis_data.false_positive_embeddings,
        false_positives.image_indices,
        errors.true_labels,
    ]
    reference_embeddings, reference_images, reference_labels = (
        np.concatenate([gt_column, column[is_background]])[::stride]
        for gt_column, column in zip(gt_columns, false_positive_columns, strict=True)
    )

    def is_separable(embedding: Embeddings, image_index: int, label: int) -> bool:
        cosines = np.where(
            reference_images == image_index, -np.inf, reference_embeddings @ embedding
        )
        nearest = np.argsort(-cosines)[:NEIGHBOR_COUNT]
        neighbor_labels = reference_labels[nearest[np.isfinite(cosines[nearest])]]
        return 2 * int((neighbor_labels == label).sum()) > len(neighbor_labels)

    def assign_causes(
        is_error: NDArray[np.bool_],
        is_mislocalized: NDArray[np.bool_],
        *columns: NDArray[np.int64] | Embeddings,
    ) -> NDArray[np.str_]:
        causes = np.where(is_error, PROPOSALS, "").astype(f"U{len(CLASSIFIER)}")
        *_, true_labels = columns
        is_missing = np.isin(true_labels, errors.missing_labels)
        causes[is_missing] = MISSING
        for row in np.flatnonzero(is_error & ~is_mislocalized & ~is_missing):
            values = (column[row] for column in columns)
            causes[row] = CLASSIFIER if is_separable(*values) else FEATURES
        return causes

    all_rows = np.ones(len(false_positives), np.bool_)
    return (
        assign_causes(errors.is_false_negative, ~analysis_data.is_proposed, *gt_columns),
        assign_causes(all_rows, errors.is_mislocalized, *false_positive_columns),
    )
