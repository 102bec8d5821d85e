import numpy as np
import pytest

from detfs import Detections, dataset_from_memory, group_unknowns, verdict
from detfs.errors import ConfigError
from detfs.evaluation.decisions import compute_decisions
from detfs.evaluation.error_analysis import (
    ErrorAnalysisData,
    attribute_errors,
    compute_confusion_matrix,
    find_detection_errors,
)
from detfs.inference import unknown_clustering
from detfs.inference.verdicts import check_region
from detfs.metrics.calibration import (
    ClassCalibration,
    fit_support_calibration,
    fit_validation_calibration,
)
from detfs.metrics.matching import PrecisionRecallCurve, match_dataset
from detfs.verdict_rules import VerdictRules

LEFT, RIGHT = [10, 10, 30, 30], [60, 10, 80, 30]
THRESHOLDS = {"dent": 0.5, "rust": 0.2}


def make_ground_truth(*images):
    return dataset_from_memory(
        [np.zeros((50, 100, 3), np.uint8)] * len(images),
        [[box for _, box in rows] for rows in images],
        [[name for name, _ in rows] for rows in images],
    )


def make_detections(*rows):
    boxes = np.array([box for _, box, _ in rows], np.float32).reshape(-1, 4)
    return Detections(boxes, np.float32([row[2] for row in rows]), [row[0] for row in rows])


def make_curve(scores, is_true_positive, gt_count):
    return PrecisionRecallCurve(np.float32(scores), np.array(is_true_positive, np.bool_), gt_count)


def test_match_dataset_matches_each_object_once_and_skips_ignored_regions():
    ground_truth = make_ground_truth([("dent", LEFT), ("dent", RIGHT)])
    ground_truth.images[0].ignored[1] = True
    rows = ("dent", LEFT, 0.8), ("dent", LEFT, 0.9), ("dent", RIGHT, 0.7), ("rust", RIGHT, 0.6)

    matches = match_dataset(ground_truth, [make_detections(*rows)], ["rust", "dent"])

    assert matches.detections.is_matched.tolist() == [True, False, False]
    assert matches.ground_truth.scores.tolist() == pytest.approx([0.9])
    assert matches.compute_curves()["dent"].evaluate_at(0.75) == pytest.approx((1 / 2, 1, 2 / 3))


def test_compute_decisions_returns_escape_and_false_reject_rates():
    ground_truth = make_ground_truth([("dent", LEFT)], [("dent", LEFT)], [("rust", RIGHT)], [], [])
    results = [
        make_detections(("dent", LEFT, 0.6)),
        make_detections(("dent", LEFT, 0.4)),
        make_detections(("rust", RIGHT, 0.3)),
        make_detections(("rust", RIGHT, 0.3)),
        make_detections(),
    ]

    def compute_rates(**options):
        decisions = compute_decisions(ground_truth, results, THRESHOLDS, VerdictRules(**options))
        return decisions.escape_rate, decisions.false_reject_rate

    assert compute_rates() == pytest.approx((100 / 3, 50))
    assert compute_rates(fail_on=["Dent"]) == compute_rates(region=[0, 0, 50, 50]) == (50, 0)
    assert compute_rates(region=[0, 40, 100, 50]) == (None, 0)
    assert compute_decisions(ground_truth, results, THRESHOLDS).macro_f1 == pytest.approx(200 / 3)


def test_verdict_counts_all_classes_and_fails_only_on_fail_on():
    results = make_detections(("dent", LEFT, 0.6), ("dent", RIGHT, 0.6))

    assert verdict(results).counts == {"dent": 2} and not verdict(results).passed
    assert verdict(results, "rust").passed and verdict(make_detections()).passed


@pytest.mark.parametrize(
    "region",
    [[0, 0, 10], [50, 0, 10, 10], [0.1, 0.1, 0.9, 0.9], [100, 0, 150, 9], [0, 0, np.nan, 9]],
)
def test_check_region_rejects_region_that_would_pass_every_part(region):
    with pytest.raises(ConfigError, match="left, top, right and bottom"):
        check_region(region, (100, 50))


@pytest.mark.parametrize(
    ("support_score", "unmatched", "raw_threshold"),
    [
        (0.9, [], 0.9 * 0.55),
        (0.9, [0.1] * 1000, 0.9 * 0.35),
        (0.9, [0.7] * 10_000, 0.9 * 0.7),
        (0.3, [], 0.3 * 0.55),
        (0.01, [], 0.15),
    ],
)
def test_fit_support_calibration_follows_unmatched_scores(support_score, unmatched, raw_threshold):
    calibration = fit_support_calibration(
        make_curve([support_score, *unmatched], [1] + [0] * len(unmatched), 1), None
    )

    assert calibration.calibrate_scores(raw_threshold) == pytest.approx(
        calibration.threshold, abs=1e-3
    )


@pytest.mark.parametrize(
    ("shots", "has_class_maps", "raw_threshold"),
    [(1, False, 0.12), (9, False, 0.36), (1, True, 0.344 / 1.5), (2, True, 0.344 / 1.25)],
)
def test_fit_support_calibration_raises_imprinted_threshold_with_shots_and_class_maps(
    shots, has_class_maps, raw_threshold
):
    curve = make_curve([0.8] * shots + [0.7] * 100, [1] * shots + [0] * 100, shots)

    calibration = fit_support_calibration(
        curve, None, is_finetuned=False, has_class_maps=has_class_maps
    )

    assert calibration.calibrate_scores(raw_threshold) == pytest.approx(calibration.threshold)


@pytest.mark.parametrize(("shots", "raw_threshold"), [(1, 0.44 / 2), (9, 0.44 * 0.9)])
def test_fit_support_calibration_lowers_fused_threshold_for_few_shots(shots, raw_threshold):
    curve = make_curve([0.8] * shots, [1] * shots, shots)

    calibration = fit_support_calibration(curve, None, has_class_maps=True)

    assert calibration.calibrate_scores(raw_threshold) == pytest.approx(calibration.threshold)


def test_fit_support_calibration_lowers_threshold_for_higher_recall():
    curve = make_curve([0.9, 0.8], [1, 1], 2)

    thresholds = [
        fit_support_calibration(curve, recall).threshold for recall in (None, 0.8, 0.95, 1)
    ]

    assert thresholds == sorted(set(thresholds), reverse=True)


@pytest.mark.parametrize(
    ("recall", "expected_count", "expected_recall"), [(None, 2, 0.5), (0.7, 6, 0.75), (1, 6, 0.75)]
)
def test_fit_validation_calibration_reaches_best_f1_or_target_recall(
    recall, expected_count, expected_recall
):
    curve = make_curve([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3], [1, 1, 0, 0, 0, 1, 0], 4)

    calibration, actual_recall = fit_validation_calibration(curve, ClassCalibration(), recall)

    assert (
        (calibration.calibrate_scores(curve.scores) >= calibration.threshold).sum(),
        actual_recall,
    ) == (
        expected_count,
        expected_recall,
    )


def test_fit_validation_calibration_recovers_slope_and_bias():
    rng, true_calibration = np.random.default_rng(0), ClassCalibration(slope=2, bias=-1)
    scores = np.sort(rng.uniform(0.05, 0.95, 5000))[::-1]

    calibration, _ = fit_validation_calibration(
        make_curve(scores, rng.random(5000) < true_calibration.calibrate_scores(scores), 5000),
        ClassCalibration(),
        None,
    )

    assert (calibration.slope, calibration.bias) == pytest.approx((2, -1), abs=0.15)


@pytest.mark.parametrize("linkage_size", [4000, 3])
def test_group_unknowns_numbers_clusters_by_descending_size(monkeypatch, linkage_size):
    monkeypatch.setattr(unknown_clustering, "MAX_LINKAGE_SIZE", linkage_size)

    def make_result(names, axes):
        detections = make_detections(*((name, LEFT, 0.5) for name in names))
        return Detections(
            detections.boxes, detections.scores, detections.labels, np.eye(3, dtype="f4")[axes]
        )

    results = [
        make_result(["unknown", "dent"], [0, 1]),
        make_result([], []),
        make_result(["unknown"] * 3, [1] * 3),
    ]

    assert [groups.tolist() for groups in group_unknowns(results)] == [[2, 0], [], [1, 1, 1]]


@pytest.mark.parametrize(("embedding_axis", "cause"), [(0, "classifier"), (1, "features")])
def test_attribute_errors_assigns_cause_to_each_error(embedding_axis, cause):
    ground_truth = make_ground_truth(*[[("dent", LEFT), ("rust", RIGHT)]] * 6)
    correct = make_detections(("dent", LEFT, 0.9), ("rust", RIGHT, 0.9))
    confused = make_detections(("rust", LEFT, 0.9), ("rust", RIGHT, 0.9))
    mislocalized = make_detections(("dent", [10, 10, 30, 16], 0.9), ("rust", RIGHT, 0.9))
    matches = match_dataset(
        ground_truth, [confused, mislocalized, *[correct] * 4], ["dent", "rust"]
    )
    embeddings = np.eye(2, dtype=np.float32)[[embedding_axis, 1, *[0, 1] * 5]]

    errors = find_detection_errors(matches, THRESHOLDS)
    gt_causes, false_positive_causes = attribute_errors(
        matches, errors, ErrorAnalysisData(embeddings, embeddings[[0, 2]], np.arange(12) != 2)
    )

    assert compute_confusion_matrix(matches, errors).tolist() == [[4, 1, 1], [0, 6, 0], [1, 0, 0]]
    assert (
        gt_causes[errors.is_false_negative].tolist()
        == false_positive_causes.tolist()
        == [cause, "proposals"]
    )
