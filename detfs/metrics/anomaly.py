"""Image AUROC, pixel AUROC and AUPRO (Bergmann et al. 2021), each from 0 to 100."""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

BIN_COUNT = 8192
MAX_LOGIT = 16
MAX_FALSE_POSITIVE_RATE = 0.3  # the limit of AUPRO's integral


def compute_logits(scores: ArrayLike) -> NDArray[np.float64]:
    from scipy.special import logit

    return np.asarray(logit(np.asarray(scores, np.float64)).clip(-MAX_LOGIT, MAX_LOGIT))


def compute_auroc(good_scores: ArrayLike, defective_scores: ArrayLike) -> float | None:
    """Return how often a defective image scores above a good one; None if a group is empty."""
    good, defective = np.sort(good_scores), np.asarray(defective_scores)
    if not len(good) or not len(defective):
        return None
    ranks = np.searchsorted(good, defective, "left") + np.searchsorted(good, defective, "right")
    return float(50 * ranks.mean() / len(good))


def compute_error_rates(
    good_scores: ArrayLike, defective_scores: ArrayLike, thresholds: ArrayLike
) -> NDArray[np.float64]:
    """Return (T, 2) false rejects and escapes in percent. A score fails from the threshold up."""
    good_passes, escapes = (
        100 * np.searchsorted(scores, thresholds) / len(scores)
        for scores in (np.sort(good_scores), np.sort(defective_scores))
    )
    return np.stack([100 - good_passes, escapes], axis=1)


class PixelHistograms:
    """Accumulates the scores of good and of defective pixels in constant memory."""

    def __init__(self) -> None:
        self._good, self._defective, self._by_region = np.zeros((3, BIN_COUNT))

    def add_image(self, anomaly_map: NDArray[np.float32], mask: NDArray[np.bool_]) -> None:
        """Add an `anomaly_map`, which is interpolated to the (H, W) `mask` of defective pixels."""
        positions = (MAX_LOGIT - compute_logits(anomaly_map)) * (BIN_COUNT - 1) / (2 * MAX_LOGIT)
        bins = cv2.resize(positions.astype(np.float32), mask.shape[::-1]).round().astype(np.int32)
        _, components = cv2.connectedComponents(mask.astype(np.uint8), connectivity=8)
        regions = components[mask].astype(np.int64)
        self._good += np.bincount(bins[~mask], minlength=BIN_COUNT)
        self._defective += np.bincount(bins[mask], minlength=BIN_COUNT)
        self._by_region += np.bincount(bins[mask], 1 / np.bincount(regions)[regions], BIN_COUNT)

    def compute_auroc(self) -> float | None:
        return self._integrate_curve(self._defective, 1)

    def compute_aupro(self) -> float | None:
        """Like `compute_auroc`, but each connected defect has the same weight."""
        return self._integrate_curve(self._by_region, MAX_FALSE_POSITIVE_RATE)

    def _integrate_curve(self, positives: NDArray[np.float64], limit: float) -> float | None:
        if not positives.any() or not self._good.any():
            return None
        x, y = (np.append(0, counts.cumsum() / counts.sum()) for counts in (self._good, positives))
        stop = min(int(np.searchsorted(x, limit)), BIN_COUNT)
        last_y = np.interp(limit, x[stop - 1 : stop + 1], y[stop - 1 : stop + 1])
        area = np.trapezoid(np.append(y[:stop], last_y), np.append(x[:stop], limit))
        return float(100 * area / limit)
