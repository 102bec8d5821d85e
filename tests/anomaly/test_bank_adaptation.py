"""Adapting the memory bank to a target domain."""

import numpy as np
import pytest

from detfs import Detector, verdict
from detfs.anomaly.adaptation import adapt_memory_bank
from detfs.data.in_memory import create_unlabeled_dataset

BOX = (84, 28, 112, 56)


def render_target(pixels):
    return (pixels * [0.6, 0.8, 1.2]).astype(np.uint8)


@pytest.mark.parametrize("has_good_parts", [False, True])
def test_adapt_memory_bank_passes_only_good_target_parts(
    class_detector, has_good_parts, generate_part
):
    class_detector.set_thresholds({"stain": 1})
    model, good = class_detector.model, None
    pairs = [(x, render_target(x)) for x in (generate_part(seed, BOX) for seed in range(60, 70))]
    if has_good_parts:
        good = create_unlabeled_dataset([render_target(generate_part(i)) for i in range(70, 82)])
    parts = [render_target(generate_part(50)), render_target(generate_part(51, BOX))]
    assert not any(map(verdict, class_detector.predict(parts)))

    adapted = Detector(adapt_memory_bank(model, model, pairs, good))

    assert [verdict(result).status for result in adapted.predict(parts)] == ["pass", "fail"]
