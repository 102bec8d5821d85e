"""Moving the thresholds of the anomaly check to an error rate."""

from dataclasses import replace

import pytest

from detfs import Detector
from detfs.data.in_memory import dataset_from_memory
from detfs.errors import ConfigError

BOX = (84, 28, 112, 56)


@pytest.mark.parametrize(
    ("option", "logit_shift"), [("max-escapes", 15), ("max-false-rejects", -9)]
)
def test_calibrate_command_repairs_threshold(
    good_detector, capsys, caplog, option, logit_shift, run_command
):
    bank = good_detector.model.memory_bank.shift_threshold(logit_shift)
    detector = Detector(replace(good_detector.model, memory_bank=bank))
    detector.save("model")
    rates = detector.evaluate_anomalies("set").rates
    assert rates.escapes.error_count + rates.false_rejects.error_count >= 4

    assert run_command(f"calibrate set --model model --{option} 0.05 --out output") == 0

    rates = Detector.load("output").evaluate_anomalies("set").rates
    assert rates.escapes.error_count == rates.false_rejects.error_count == 0
    output = capsys.readouterr()
    assert rates.format_summary() in output.out
    assert "rate of 5%: that needs 72" in caplog.text + output.err


def test_calibrate_reports_rates_that_evaluate_measures(class_detector, generate_part):
    images = [
        generate_part(seed, BOX, (140 + 20 * (seed - 50), 140, 140)) for seed in range(50, 55)
    ]
    labels = dataset_from_memory(images, [[BOX]] * 5, [["stain"]] * 5)

    rates = class_detector.calibrate(labels, good="set/test/good", max_escapes=0.1)

    decisions = class_detector.evaluate(labels, good="set/test/good").decisions
    assert rates.escapes.rate == decisions.escape_rate == 0
    assert rates.false_rejects.rate == decisions.false_reject_rate
    with pytest.raises(ConfigError, match="One rate determines"):
        class_detector.calibrate(labels, max_escapes=0.1, max_false_rejects=0.1)


def test_calibrate_warns_if_recall_has_no_good_parts(class_detector, caplog, generate_part):
    labels = dataset_from_memory([generate_part(50, BOX)], [[BOX]], [["stain"]])

    assert class_detector.calibrate(labels, recall={"stain": 1}) is None

    assert "No image is of a good part" in caplog.text
