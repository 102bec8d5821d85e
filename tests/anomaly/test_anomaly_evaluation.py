"""Scoring and reporting the anomaly check."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

from detfs import Detector
from detfs.data.in_memory import dataset_from_memory

BOX = (84, 28, 112, 56)


@pytest.mark.parametrize("report", [None, "report.html"])
def test_evaluate_counts_anomalies_in_verdicts_only(class_detector, report, generate_part):
    class_detector.set_thresholds({"stain": 1})
    labels = dataset_from_memory([generate_part(50, BOX)], [[BOX]], [["stain"]])

    decisions = class_detector.evaluate(labels, good="set/test/good", report=report).decisions

    assert (decisions.escape_rate, decisions.false_reject_rate) == (0, 0)
    assert list(decisions.per_class) == ["stain"]


def test_eval_scores_mvtec_layout_and_names_escapes(
    good_detector, capsys, generate_part, run_command
):
    Image.fromarray(generate_part(20)).save("set/test/stain/invisible.png")

    assert run_command("eval set --model model --out scores.json") == 0

    scores = json.loads(Path("scores.json").read_text())
    assert 80 <= scores["image_auroc"] < 100
    assert min(scores["pixel_auroc"], scores["aupro"]) > 95
    assert [Path(name).name for name in scores["rates"]["escapes"]["names"]] == ["invisible.png"]
    assert (
        "Escapes: 20.0% (1 of 5 defective; 95% interval 0.5% to 71.6%)" in capsys.readouterr().out
    )


def test_benchmark_evaluates_both_layouts(
    detector, monkeypatch, capsys, generate_part, write_images
):
    directory = Path(__file__).parents[2] / "benchmarks"
    write_images("plain/good", map(generate_part, range(18)))
    write_images("plain/images", [generate_part(50, BOX)])
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(Detector, "pretrained", lambda: Detector(detector.model))
    monkeypatch.setattr(
        sys,
        "argv",
        ["anomalies", ".", "set", "plain", "--seeds", "0", "--shots", "4", "--baseline", "none"],
    )

    runpy.run_path(str(directory / "anomalies.py"), run_name="__main__")

    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split(" | ")[:2] for row in rows] == [
        ["| set, 4", "100.0"],
        ["| plain, 4", "100.0"],
    ]


def test_eval_reports_curve_and_worst_parts_as_text(good_detector, generate_part, run_command):
    Image.fromarray(generate_part(20)).save("set/test/stain/a&b.png")

    assert run_command("eval set --model model --report report.html") == 0

    html = Path("report.html").read_text("utf-8")
    assert '<circle cx="0.0" cy="20.0"' in html
    assert 'points="100.0,0.0 ' in html
    assert html.count("<img") == 5 + 6
    assert "not anomalous<small>set/test/stain/a&amp;b.png" in html.replace("\\", "/")


def test_evaluate_anomalies_distinguishes_learned_image_from_same_view(
    good_detector, caplog, generate_part
):
    Image.fromarray(generate_part(0)).save("set/test/good/learned.png")
    Image.fromarray(generate_part(1) + 1).save("set/test/good/brighter.png")

    good_detector.evaluate_anomalies("set")

    learned, same_view = (message for message in caplog.messages if "these rates" in message)
    assert "has learned from 1 image" in learned and "learned.png" in learned
    assert "1 image with the same view" in same_view and "brighter.png" in same_view
