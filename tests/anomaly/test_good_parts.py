"""Learning good parts, with and without labels."""

import csv
from pathlib import Path

import pytest
from PIL import Image

from detfs import Detector, verdict

BOX = (84, 28, 112, 56)


def test_learn_and_predict_commands_fail_only_defective_parts(detector, run_command):
    detector.save("base")
    assert (
        run_command("learn --good set/train/good --model base --out model --set learn.tokens=100")
        == 0
    )
    assert (
        run_command("predict set/test --model model --csv out.csv --out out.json --draw drawn") == 0
    )

    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert list(rows[0])[-3:] == ["reason", "score", "anomaly"]
    assert [row["verdict"] for row in rows] == ["pass"] * 6 + ["fail"] * 4
    assert [float(row["anomaly"]) >= 0.5 for row in rows] == [False] * 6 + [True] * 4
    assert [row["unknown"] for row in rows] == ["0"] * 6 + ["1"] * 4
    assert len(list(Path("drawn").iterdir())) == 10


def test_learn_with_labels_passes_good_parts_and_fails_unseen_defect(class_detector, generate_part):
    class_detector.set_thresholds({"stain": 1})

    good = class_detector.predict(["set/train/good/0.png", "set/test/good/0.png"])
    unseen = class_detector.predict(generate_part(50, (14, 98, 42, 126), (20, 20, 220)))

    assert all(map(verdict, good))
    assert (unseen.labels, verdict(unseen).status) == (["unknown"], "fail")
    assert "unknown" not in class_detector.predict(generate_part(20), threshold=0).labels


def test_learn_classes_keeps_scale_and_scores_of_memory_bank(good_detector, generate_part):
    expected = good_detector.predict(generate_part(50, BOX)).anomaly_score
    good_detector.save("model")
    detector = Detector.load("model")

    detector.learn(generate_part(40, BOX), boxes=[BOX], labels=["stain"], finetune=False)

    assert detector.predict(generate_part(50, BOX)).anomaly_score == expected


def test_learn_adds_false_reject_without_moving_threshold(good_detector, caplog, generate_part):
    previous_bank, pixels = good_detector.model.memory_bank, generate_part(50, BOX)
    Image.fromarray(pixels).save("set/train/good/new.png")

    good_detector.learn(good="set/train/good")

    bank = good_detector.model.memory_bank
    assert (len(bank.checksums), bank.max_distance) == (13, previous_bank.max_distance)
    assert verdict(good_detector.predict(pixels)).passed
    assert not verdict(good_detector.predict(generate_part(51, BOX, (20, 20, 220)))).passed


def test_learn_runs_backbone_once_per_image_and_generated_tile(detector):
    calls = []

    with detector.model.backbone.register_forward_hook(lambda *_: calls.append(None)):
        detector.learn(good="set/train/good")

    assert (len(calls), len(detector.model.image_statistics.embeddings)) == (12 + 4, 12)


def test_learn_names_outlier_among_good_images(detector, caplog, generate_part):
    Image.fromarray(generate_part(50, BOX)).save("set/train/good/stained.png")

    detector.learn(good="set/train/good")

    assert "far from all the others: set/train/good/stained.png." in caplog.text.replace("'", "")


def test_learn_treats_duplicates_as_one_image_and_warns(
    detector, caplog, generate_part, write_images
):
    detector.learn(good=write_images("copies", [generate_part(0)] * 3))

    assert "With 1 good image, the anomaly threshold is a guess" in caplog.text
    assert verdict(detector.predict(generate_part(1))).passed


def test_learn_with_labels_and_one_good_image_adds_no_anomaly_check(
    detector, caplog, generate_part, write_images
):
    good = write_images("one", [generate_part(0)])

    detector.learn(generate_part(40, BOX), boxes=[BOX], labels=["stain"], good=good, finetune=False)

    assert not detector.detects_anomalies
    assert "reports only its classes" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learn", "nothing to learn"),
        ("learn --good empty", "no images"),
        ("learn --good set/train/good --shots 2", "--shots applies only to labels"),
        ("learn --good set/train/good --split val", "--split applies to DATA"),
        ("learn --good set/train/good --set predict.anomalies=false", "only for fine-tuning"),
        ("calibrate set", "--max-escapes or --max-false-rejects"),
        ("calibrate --good set/test/good --max-escapes 0.1", "images of defective parts"),
        ("calibrate set --max-escapes 0", "above 0"),
    ],
)
def test_command_rejects_invalid_input(good_detector, capsys, line, message, run_command):
    Path("empty").mkdir()

    assert run_command(f"{line} --model model --out output") != 0

    assert message in capsys.readouterr().err
    assert not Path("output").exists()
