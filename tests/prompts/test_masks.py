import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from detfs import Detector
from detfs.cli.main import main
from detfs.errors import ConfigError, ModelError
from detfs.io.drawing import draw
from detfs.masks import Mask
from detfs.prompts import checkpoints
from detfs.prompts.segmenter import Segmenter, load_segmenter, plan_windows, resample_box
from detfs.structures import Detections


@pytest.mark.parametrize(
    ("origin", "shape"), [((0, 0), (5, 7)), ((2, 1), (3, 4)), ((3, 0), (5, 4)), ((6, 4), (1, 1))]
)
@pytest.mark.parametrize("density", [0.6, 1])
def test_to_rle_equals_pycocotools_encoding(origin, shape, density):
    crop = np.random.default_rng(0).random(shape) < density
    crop[0, 0] = True
    mask = Mask(crop, origin, (7, 5))

    expected = coco_mask.encode(np.asfortranarray(mask.to_array(), np.uint8))

    assert mask.to_rle() == {"size": [5, 7], "counts": expected["counts"].decode()}


def test_measurements_of_bar_are_scaled_by_pixel_size():
    crop = np.pad(np.ones((4, 30), bool), 2)

    assert Mask(crop, (5, 6), (99, 99)).box == (7, 8, 37, 12)
    assert Mask(crop, (0, 0), (99, 99)).get_measurements() == pytest.approx(
        {"area_px": 120, "length_px": 30, "width_px": 4}
    )
    assert Mask(crop, (0, 0), (99, 99), 0.5).get_measurements() == pytest.approx(
        {"area_mm2": 30, "length_mm": 15, "width_mm": 2}
    )


def test_length_follows_rotated_object():
    corners = cv2.boxPoints(((60, 60), (100, 10), 35)).round().astype(np.int32)
    mask = Mask(cv2.fillPoly(np.zeros((120, 120), np.uint8), [corners], 1) > 0, (0, 0), (120, 120))

    assert (mask.length, mask.width) == pytest.approx((101, 11), abs=1.5)


def test_resample_box_equals_crop_of_resized_grid():
    grid = np.random.default_rng(0).random((8, 8), np.float32)

    values = resample_box(grid, np.array([10, 3, 64, 20]), np.array([64, 32]))

    np.testing.assert_allclose(values, cv2.resize(grid, (64, 32))[3:20, 10:], atol=0.03)


def test_plan_windows_gives_small_boxes_of_large_image_their_own_window():
    boxes = np.array(
        [[0, 0, 3000, 2000], [100, 100, 120, 110], [150, 90, 170, 99], [3990, 5, 4000, 9]]
    )

    windows = [(w.tolist(), i.tolist()) for w, i in plan_windows(boxes, (4000, 3000))]

    assert windows == [
        ([0, 0, 4000, 3000], [0]),
        ([0, 0, 640, 640], [1, 2]),
        ([3360, 0, 4000, 640], [3]),
    ]


def test_segment_boxes_fills_box_in_which_sam_finds_nothing(monkeypatch):
    def find_nothing(self, pixels, boxes):
        return [np.zeros((box[2:] - box[:2])[::-1], bool) for box in boxes]

    monkeypatch.setattr(Segmenter, "_segment_window", find_nothing)
    boxes = np.float32([[2, 3, 12, 8], [39.9, 29.9, 40, 30]])

    masks = load_segmenter(torch.device("cpu")).segment_boxes(np.zeros((30, 40, 3), "uint8"), boxes)

    assert [(mask.box, mask.area) for mask in masks] == [((2, 3, 12, 8), 50), ((39, 29, 40, 30), 1)]


def test_draw_tints_only_pixels_of_mask():
    pixels, boxes, scores = np.zeros((80, 80, 3), np.uint8), np.float32([[10, 30, 70, 70]]), [0.5]
    mask = Mask(np.eye(10, dtype=bool), (30, 45), (80, 80))
    plain, tinted = (
        draw(pixels, Detections(boxes, np.float32(scores), ["a"], masks=masks))
        for masks in (None, [mask])
    )

    np.testing.assert_array_equal((plain != tinted).any(2), mask.to_array())


def test_predict_drops_objects_below_min_length_in_millimeters(tiny_model, image_directory):
    detector = Detector.load(tiny_model, overrides=["predict.proposals=6"])
    options = {"threshold": 0, "pixel_size": 0.1}
    detections = detector.predict(image_directory / "0.png", **options)
    lengths = np.array([mask.length for mask in detections.masks])

    longest = detector.predict(image_directory / "0.png", min_length=lengths.max(), **options)

    assert 0 < len(longest) < len(detections)
    np.testing.assert_array_equal(longest.boxes, detections.boxes[lengths == lengths.max()])
    assert longest.to_pandas()["length_mm"].tolist() == pytest.approx(
        [lengths.max()] * len(longest)
    )
    with pytest.raises(ConfigError, match="pixel_size"):
        detector.stream([], pixel_size=float("nan"))


def test_predict_command_writes_masks_and_applies_min_area(tiny_model, image_directory):
    (image_directory / "1.png").write_text("not an image")
    command = ["predict", "images", "--model", str(tiny_model), "--threshold", "0"]
    command += ["--set", "predict.proposals=4", "--set", "predict.check_images=false"]

    assert main([*command, "--masks", "--out", "a.json", "--jsonl", "a.jsonl"]) == 1
    assert main([*command, "--min-area", "1e6", "--jsonl", "b.jsonl"]) == 1

    annotations = json.loads(Path("a.json").read_text())["annotations"]
    assert annotations
    for annotation in annotations:
        assert annotation["segmentation"]["size"] == [120, 160]
        assert coco_mask.area(annotation["segmentation"]) == annotation["area"] > 0
        x, y, width, height = coco_mask.toBbox(annotation["segmentation"])
        left, top, box_width, box_height = annotation["bbox"]
        assert left - 1 <= x <= x + width <= left + box_width + 1
        assert top - 1 <= y <= y + height <= top + box_height + 1
    all_rows, large_rows = (
        list(map(json.loads, Path(name).read_text().splitlines()))
        for name in ("a.jsonl", "b.jsonl")
    )
    assert [row["verdict"] for row in all_rows] == ["fail", "unreadable", "fail"]
    assert [row["verdict"] for row in large_rows] == ["pass", "unreadable", "pass"]
    assert all_rows[0]["detections"][0]["area_px"] == annotations[0]["area"]


def test_missing_extra_is_one_line(tiny_model, image_directory, monkeypatch, capsys):
    monkeypatch.setattr(checkpoints, "find_spec", lambda name: None)

    assert (
        main(["predict", "images", "--model", str(tiny_model), "--masks", "--out", "a.json"]) == 1
    )

    (line,) = capsys.readouterr().err.splitlines()
    assert "detfs[prompts]" in line
    assert not Path("a.json").exists()


def test_load_segmenter_rejects_incomplete_and_corrupt_directories(tmp_path, monkeypatch):
    shutil.copytree(checkpoints.find_checkpoint(checkpoints.SAM), directory := tmp_path / "sam")
    shutil.copy(checkpoints.find_checkpoint(checkpoints.SIGLIP) / "model.safetensors", directory)
    monkeypatch.setenv("DETFS_SAM", str(directory))

    with pytest.raises(ModelError, match="is not a Sam2Model: it lacks"):
        load_segmenter(torch.device("cpu"))
    (directory / "model.safetensors").write_text("truncated")
    with pytest.raises(ModelError, match="corrupt"):
        load_segmenter(torch.device("cpu"))
    (directory / "config.json").unlink()
    with pytest.raises(ModelError, match=r"config\.json does not exist"):
        load_segmenter(torch.device("cpu"))


def test_find_checkpoint_downloads_pinned_revision(tmp_path, monkeypatch):
    requests = []
    monkeypatch.delenv("DETFS_SAM")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(
        "detfs.modeling.backbones.download.download_file",
        lambda *request: requests.append(request) or tmp_path / request[1],
    )

    assert checkpoints.find_checkpoint(checkpoints.SAM) == tmp_path
    assert {len(revision) for _, _, revision in requests} == {40}
