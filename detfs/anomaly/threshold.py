"""The default threshold, from the distances of held-out good images and of generated defects."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

FALSE_REJECT_RATES = (0.05, 0.02)  # the range of nominal rates in which the threshold is chosen
FALSE_REJECT_RATES_WITH_CLASSES = (0.03, 0.01)  # The classes add their own false rejects.
GENERATED_ESCAPE_RATE = 1 / 3  # Many generated defects are fainter than a real one.
ONE_IMAGE_MAX_DISTANCE = 0.85  # a guess, for unit-norm tokens

# A few images estimate the spread of the distances poorly, so it is shrunk toward a prior.
PRIOR_STD = 0.06
PRIOR_IMAGE_COUNT = 16
TRIMMED_FRACTION = 0.125  # of the distances, at each end

MIN_OUTLIER_LOG_STD = 0.15
OUTLIER_STD_COUNT = 3.5
MAD_TO_STD = 1.4826
MIN_DISTANCE = 0.01  # rounding and compression alone move a token by less


def choose_max_distance(
    distances: Sequence[float], defect_distances: Sequence[float], *, has_classes: bool
) -> float:
    """Return the threshold for a bank whose images have these held-out `distances`.

    It fails most of the generated defects, as far as the range of false reject rates allows.
    Without `defect_distances`, it is the most lenient threshold of that range.
    """
    if len(distances) == 1:
        return ONE_IMAGE_MAX_DISTANCE
    rates = FALSE_REJECT_RATES_WITH_CLASSES if has_classes else FALSE_REJECT_RATES
    strictest, most_lenient = (estimate_max_distance(distances, rate) for rate in rates)
    if not defect_distances:
        return most_lenient
    quantile = float(np.quantile(defect_distances, GENERATED_ESCAPE_RATE))
    return min(max(quantile, strictest), most_lenient)


def find_outliers(distances: Sequence[float], reference: float | None = None) -> NDArray[np.bool_]:
    """Return the mask of the `distances` that are far above `reference`, or above their median."""
    logarithms = np.log(np.maximum(distances, MIN_DISTANCE))
    if reference is not None:
        limit = math.log(reference) + OUTLIER_STD_COUNT * MIN_OUTLIER_LOG_STD
        return np.asarray(logarithms > limit)
    if len(distances) == 1:
        return np.zeros(1, np.bool_)
    deviations = logarithms - np.median(logarithms)
    std = max(MAD_TO_STD * np.median(np.abs(deviations)), MIN_OUTLIER_LOG_STD)
    return np.asarray(deviations > OUTLIER_STD_COUNT * std)


def estimate_max_distance(distances: Sequence[float], false_reject_rate: float) -> float:
    """Return the distance that a new good image exceeds with probability `false_reject_rate`.

    This is a normal prediction bound from the central held-out `distances`, so one unusual image
    does not raise it. If significantly more of them exceed it than the rate predicts, their tail
    is heavier than normal, and the bound is raised to an order statistic.
    """
    ordered, count, normal = np.sort(distances), len(distances), NormalDist()
    trimmed_count = int(TRIMMED_FRACTION * count)
    center = float(ordered[trimmed_count : count - trimmed_count].mean())
    lower, upper = np.quantile(ordered, [normal.cdf(-1), normal.cdf(1)]).tolist()
    squares = (count - 1) * ((upper - lower) / 2) ** 2 + PRIOR_IMAGE_COUNT * PRIOR_STD**2
    std = math.sqrt(squares / (count - 1 + PRIOR_IMAGE_COUNT) * (1 + 1 / count))
    bound = center + normal.inv_cdf(1 - false_reject_rate) * std
    expected_count = false_reject_rate * count
    max_exceeding_count = math.ceil(expected_count + 2 * math.sqrt(expected_count))
    return max(bound, float(ordered[max(0, count - 1 - max_exceeding_count)]))
