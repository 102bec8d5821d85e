"""Per-class Platt scaling of raw scores, and threshold selection."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detfs.metrics.matching import PrecisionRecallCurve

# For calibrated scores, the F1-optimal threshold is half the maximum F1, which is about 0.7.
BEST_F1_THRESHOLD = 0.35
SUPPORT_SLOPE = 1.5
MIN_FINETUNED_THRESHOLD = 0.15
# The threshold relative to the median support score, and the shot count at which it is half that.
IMPRINTED_THRESHOLD, CLASS_MAP_THRESHOLD = (0.6, 3), (0.43, 0.5)
PRIOR_UNMATCHED_SCORE, MIN_UNMATCHED_SCORE = 0.55, 0.35
QUERY_LOGIT_OFFSET = NormalDist(-1.5, 2.2)  # a query object's logit minus the supports' logit
MIN_RAW_SCORE = 0.01  # the noise floor, which applies at any target recall
PRIOR_PRECISION = (4.0, 1.0)  # the inverse variances of slope and bias


def apply_platt_scaling[Array](raw_scores: Array, *, slope: Any, bias: Any) -> Array:
    """Return sigmoid(slope * logit(raw_scores) + bias) for a NumPy array or a tensor.

    `slope` and `bias` are scalars or broadcast to `raw_scores`. The computation uses odds, which
    are finite at scores of 0 and 1, and only operations that export to ONNX.
    """
    scores: Any = raw_scores
    odds = (scores / (1 - scores).clip(min=1e-7)) ** slope * math.e**bias
    calibrated: Array = odds / (1 + odds)
    return calibrated


@dataclass(frozen=True)
class ClassCalibration:
    """One class's Platt scaling parameters, and its `threshold` on calibrated scores."""

    slope: float = 1.0
    bias: float = 0.0
    threshold: float = 0.3
    source: str = "default"  # of the threshold: default, supports, validation or user

    def calibrate_scores(self, raw_scores: ArrayLike) -> NDArray[np.float64]:
        scores = np.asarray(raw_scores, np.float64)
        return apply_platt_scaling(scores, slope=self.slope, bias=self.bias)


def fit_support_calibration(
    curve: PrecisionRecallCurve,
    target_recall: float | None,
    *,
    is_finetuned: bool = True,
    has_class_maps: bool = False,
) -> ClassCalibration:
    """Calibrate a class from its raw scores on the support images.

    After fine-tuning, the threshold is the product of the supports' score and that of the unmatched
    detections, because heads that were trained on many pseudo-labels are overconfident. A frozen
    embedding is underconfident on new images, more so with fewer shots.
    Class maps, whose heads are trained on held-out queries, are less so.
    """
    unmatched = curve.scores[~curve.is_true_positive].astype(np.float64)
    matched = curve.scores[curve.is_true_positive]
    support_score = float(np.median(matched)) if len(matched) else 0.0
    if is_finetuned:
        weighted_mean = ((unmatched**3).sum() + PRIOR_UNMATCHED_SCORE) / ((unmatched**2).sum() + 1)
        unmatched_score = max(weighted_mean, MIN_UNMATCHED_SCORE)
        limit = max(support_score * unmatched_score, MIN_FINETUNED_THRESHOLD)
        # Two branches agree more on few supports than on new images.
        half_saturation = float(has_class_maps)
    else:
        ratio, half_saturation = CLASS_MAP_THRESHOLD if has_class_maps else IMPRINTED_THRESHOLD
        limit = ratio * support_score
    raw_threshold = max(limit * curve.gt_count / (curve.gt_count + half_saturation), MIN_RAW_SCORE)
    bias = float(_compute_logit(BEST_F1_THRESHOLD) - SUPPORT_SLOPE * _compute_logit(raw_threshold))
    calibration = ClassCalibration(SUPPORT_SLOPE, bias, BEST_F1_THRESHOLD, "supports")
    if target_recall is None:
        return calibration
    logit_offset = QUERY_LOGIT_OFFSET.inv_cdf(max(1 - target_recall, 1e-6))
    query_score = ClassCalibration(bias=logit_offset).calibrate_scores(support_score)
    threshold = calibration.calibrate_scores(np.clip(query_score, MIN_RAW_SCORE, raw_threshold))
    return replace(calibration, threshold=float(threshold))


def fit_validation_calibration(
    curve: PrecisionRecallCurve, prior: ClassCalibration, target_recall: float | None
) -> tuple[ClassCalibration, float]:
    """Calibrate a class from its raw scores on held-out images. Also return its recall there."""
    keep_mask = curve.scores >= MIN_RAW_SCORE
    curve = PrecisionRecallCurve(
        curve.scores[keep_mask], curve.is_true_positive[keep_mask], curve.gt_count
    )
    if not curve.is_true_positive.any():
        return prior, 0.0
    calibration = _fit_platt_scaling(curve, prior)
    if target_recall is None:
        index = int(curve.f1.argmax())
    else:
        index = int((curve.recall >= min(target_recall, curve.recall[-1])).argmax())
    # The geometric mean of adjacent scores, so that rounding cannot move either across it.
    next_score = curve.scores[index + 1] if index + 1 < len(curve.scores) else MIN_RAW_SCORE
    threshold = float(calibration.calibrate_scores(math.sqrt(curve.scores[index] * next_score)))
    calibration = replace(calibration, threshold=threshold, source="validation")
    return calibration, float(curve.recall[index])


def _fit_platt_scaling(curve: PrecisionRecallCurve, prior: ClassCalibration) -> ClassCalibration:
    """Fit a logistic regression on the raw logits, with a Gaussian prior centered on `prior`."""
    from scipy.optimize import minimize

    raw_logits, prior_mean = _compute_logit(curve.scores), np.array([prior.slope, prior.bias])

    def compute_loss(weights: NDArray[np.float64]) -> float:
        logits = weights[0] * raw_logits + weights[1]
        cross_entropy = np.logaddexp(0, np.where(curve.is_true_positive, -logits, logits)).sum()
        return float(cross_entropy + ((weights - prior_mean) ** 2 * PRIOR_PRECISION).sum() / 2)

    slope, bias = minimize(compute_loss, prior_mean, bounds=[(0.2, 3), (-10, 10)]).x.tolist()
    return ClassCalibration(slope, bias)


def _compute_logit(scores: ArrayLike) -> NDArray[np.float64]:
    clipped = np.clip(np.asarray(scores, np.float64), 1e-12, 1 - 1e-7)
    return np.log(clipped / (1 - clipped))
