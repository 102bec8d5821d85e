"""Verdicts, unknowns, suggestions, thresholds and reports, through the commands."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from lxml import html

from detfs import Detector, read_dataset
from detfs.cli.main import main
from detfs.data import synthetic
from detfs.data.images import save_image
from detfs.data.sampling import exclude_classes
from detfs.errors import DatasetError
from detfs.io.dataset_writer import write_dataset

FORMULA = "=<img src=x>"


def run_command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def working_directory(real_backbone, make_dataset, tmp_path_factory):
    """A model of dent and scratch that has never seen rust, and a dataset with all three."""
    directory = tmp_path_factory.mktemp("line")
    supports = make_dataset(5)
    for image in supports.images:
        left, top, right, bottom = image.boxes[2].astype(int)
        image.source[top:bottom, left:right] = np.median(image.source, axis=(0, 1))
    supports = replace(
        supports, images=[image.select_boxes(image.labels != 1) for image in supports.images]
    )
    detector = Detector.pretrained(overrides=["learn.tokens=256", "learn.effort=0.15"])
    detector.learn(exclude_classes(supports, ["rust"]), complete=True)
    detector.rename_classes({"scratch": FORMULA})
    detector.save(directory / "model")
    dataset = make_dataset(6, seed=1)
    dataset = replace(dataset, images=[*dataset.images, supports.images[0]])
    write_dataset(replace(dataset, classes=["dent", "rust", FORMULA]), directory / "plates", "voc")
    return directory


@pytest.fixture
def image_directory(working_directory, tmp_path):
    return shutil.copytree(working_directory / "plates" / "JPEGImages", tmp_path / "photos")


def test_stream_detects_nothing_in_blank_and_noise_images(working_directory):
    rng = np.random.default_rng(3)
    blank = [np.full((240, 320, 3), level, np.uint8) for level in (0, 90, 255)]
    noise = [rng.normal(140, std, (240, 320, 3)).clip(0, 255).astype("u1") for std in (9, 60)]

    assert not any(map(len, Detector.load(working_directory / "model").stream(blank + noise)))


def test_predict_writes_one_verdict_row_per_image(working_directory, image_directory, tmp_path):
    rng = np.random.default_rng(0)
    save_image(
        rng.normal(synthetic._generate_plate(rng), 3).astype(np.uint8), tmp_path / "=good.png"
    )
    save_image(np.full((240, 320, 3), 140, np.uint8), tmp_path / "blank.png")
    (image_directory / "truncated.png").write_bytes(b"not an image")

    def predict_rows(*options):
        inputs = tmp_path / "=good.png", tmp_path / "blank.png", image_directory
        assert (
            run_command(
                "predict",
                *inputs,
                "--model",
                working_directory / "model",
                "--csv",
                csv_path,
                *options,
            )
            == 1
        )
        return list(csv.reader(csv_path.read_text("utf-8-sig").splitlines()))

    csv_path = tmp_path / "verdicts.csv"
    header, good_row, blank_row, *defect_rows, corrupt_row = predict_rows()

    assert header == ["picture", "frame", "verdict", "dent", f"'{FORMULA}", "reason", "score"]
    assert good_row == ["'=good.png", "", "pass", "0", "0", "", ""]
    assert blank_row[2] == "review" and blank_row[5].startswith("blank: ")
    assert [row[2] for row in defect_rows] == ["fail"] * 7
    assert corrupt_row[:3] == ["photos/truncated.png", "", "unreadable"]
    region_rows = predict_rows("--region=0,0,160,240", "--fail-on=dent")[3:-1]
    for row, image in zip(
        region_rows, read_dataset(working_directory / "plates").images, strict=True
    ):
        has_dent, has_rust = image.boxes[1, 2] < 160, (image.boxes[2:, 2] < 160).any()
        # Rust was never learned, so the heads may classify it as a dent, which is then muted.
        is_muted_rust = has_rust and not has_dent and row[5].startswith("muted: ")
        assert row[2] == ("review" if is_muted_rust else "fail" if has_dent else "pass")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--out FILE.json"),
        (["--csv", "labels.csv"], "would be lost"),
        (["--csv", "new.csv", "--fail-on", "bent"], "no class 'bent'"),
        (["--csv", "new.csv", "--region", "400,0,500,100"], "outside an image of 320x240"),
    ],
)
def test_predict_rejects_invalid_verdict_options(
    working_directory, image_directory, monkeypatch, capsys, options, message
):
    monkeypatch.chdir(image_directory)
    (image_directory / "labels.csv").write_text("filename,class\n")

    assert (
        run_command("predict", image_directory, "--model", working_directory / "model", *options)
        == 1
    )

    assert message in capsys.readouterr().err and not (image_directory / "new.csv").exists()


def test_suggest_writes_unseen_images_with_unreviewed_boxes(
    working_directory, image_directory, tmp_path, capsys
):
    arguments = (
        "suggest",
        image_directory,
        "--model",
        working_directory / "model",
        "--count",
        9,
        "--out",
    )
    output_path = tmp_path / "next.json"
    assert run_command(*arguments, output_path) == 0

    content = json.loads(output_path.read_text())
    assert len(content["images"]) == 6 and len(content["annotations"]) >= 12
    with pytest.raises(DatasetError, match="no boxes"):
        read_dataset(output_path, purpose="train")
    del content["annotations"][0]["unreviewed"]
    output_path.write_text(json.dumps(content))
    assert read_dataset(output_path, purpose="train").count_boxes_per_class().sum() == 1
    assert (
        run_command(*arguments, output_path)
        == run_command("predict", *arguments[1:4], "--out", output_path)
        == 1
    )
    assert json.loads(output_path.read_text()) == content


def test_suggest_selects_images_without_a_model(working_directory, image_directory, tmp_path):
    options = ["--count", 2, "--set", "train.tokens=100", "--out", tmp_path / "first.json"]

    assert run_command("suggest", image_directory, *options) == 0

    assert len(read_dataset(tmp_path / "first.json").images) == 2


def test_calibrate_and_classes_set_list_and_preserve_thresholds(
    working_directory, tmp_path, capsys
):
    calibrated_path, edited_path = tmp_path / "chosen", tmp_path / "changed"
    options = [
        "--model",
        working_directory / "model",
        "--out",
        calibrated_path,
        "--recall",
        "dent=100%",
    ]
    assert run_command("calibrate", working_directory / "plates", *options) == 0
    assert "has learned from 1 image" in capsys.readouterr().err
    options = ["--remove", FORMULA, "--rename", "dent=pit", "--forget-pictures"]
    assert run_command("classes", "--model", calibrated_path, "--out", edited_path, *options) == 0
    capsys.readouterr()
    assert run_command("classes", "--model", edited_path) == 0

    threshold = f"{Detector.load(calibrated_path).thresholds['dent']:.2f}"
    assert capsys.readouterr().out.split()[6:] == ["pit", "5", "0", "1", threshold, "validation"]


def test_eval_report_is_self_contained_and_escapes_class_names(working_directory, tmp_path, capsys):
    report_path = tmp_path / "report.html"
    options = ["--report", report_path, "--out", tmp_path / "scores.json"]
    assert (
        run_command(
            "eval", working_directory / "plates", "--model", working_directory / "model", *options
        )
        == 0
    )

    tree = html.fromstring(report_path.read_text("utf-8"))
    assert "Escapes: 0.0% (0 of 7 defective)" in capsys.readouterr().out
    assert json.loads((tmp_path / "scores.json").read_text())["decisions"]["defective"] == 7
    assert FORMULA in tree.get_element_by_id("confusion").text_content()
    assert {url[:10] for url in tree.xpath("//@src | //@href")} == {"data:image"}
    assert len(tree.get_element_by_id("duplicates").xpath(".//li")) == 1
    assert "nearest support" in tree.get_element_by_id("false-negatives").text_content()
    assert len(tree.get_element_by_id("embeddings").xpath(".//circle")) == 20


def test_eval_writes_report_for_detections_file(working_directory, image_directory, tmp_path):
    detections_path, report_path = tmp_path / "detections.json", tmp_path / "report.html"
    assert (
        run_command(
            "predict",
            image_directory,
            "--model",
            working_directory / "model",
            "--out",
            detections_path,
            "--threshold=0",
        )
        == 0
    )

    assert (
        run_command(
            "eval",
            working_directory / "plates",
            "--detections",
            detections_path,
            "--report",
            report_path,
        )
        == 0
    )

    assert "Attributing them needs the model" in report_path.read_text("utf-8")
    assert (
        run_command(
            "eval",
            working_directory / "plates",
            "--detections",
            detections_path,
            "--report",
            working_directory / "model",
        )
        == 1
    )


def test_predict_clusters_novel_class_into_one_unknown_group(
    real_backbone, make_dataset, tmp_path, capsys
):
    detector = Detector.pretrained(overrides=["learn.tokens=390"])
    detector.learn(exclude_classes(make_dataset(5), ["rust"]), finetune=False)
    detector.save(tmp_path / "model")
    write_dataset(dataset := make_dataset(6, seed=1), tmp_path / "plates", "voc")
    options = ["--model", tmp_path / "model", "--out", tmp_path / "detections.json", "--unknown"]

    assert run_command("predict", tmp_path / "plates", *options) == 0

    groups = [set() for _ in dataset.images]
    for box in json.loads((tmp_path / "detections.json").read_text())["annotations"]:
        center = np.add(box["bbox"][:2], np.divide(box["bbox"][2:], 2))
        rust_box = dataset.images[box["image_id"] - 1].boxes[2]
        if ((center > rust_box[:2]) & (center < rust_box[2:])).all():
            groups[box["image_id"] - 1].add((box["category_id"], box.get("group")))
    assert groups in ([{(3, 1)}] * 6, [{(3, 2)}] * 6)  # The other group may be the six screws.
    assert "Unknown group 1" in capsys.readouterr().out
