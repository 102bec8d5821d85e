"""Predicting with a model that has learned good parts."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from fastapi.testclient import TestClient

from detfs import Detector, verdict
from detfs.bundle.input_scale import InputScale
from detfs.inference.unknown_clustering import group_unknowns
from detfs.serving.model_reloader import ModelReloader
from detfs.serving.server import build_server_app

BOX = (84, 28, 112, 56)


def test_predict_returns_box_and_map_after_reloading(good_detector, generate_part):
    expected = good_detector.predict(generate_part(50, BOX))

    detections = Detector.load("model").predict(generate_part(50, BOX))

    assert (detections.labels, detections.boxes.tolist()) == (["unknown"], [list(BOX)])
    assert detections.scores[0] == detections.anomaly_score == detections.anomaly_map.max()
    np.testing.assert_array_equal(detections.anomaly_map, expected.anomaly_map)


def test_predict_scores_only_region(good_detector, generate_part):
    pixels = generate_part(50, BOX)

    outside = good_detector.predict(pixels, region=(0, 70, 140, 140))
    overlapping = good_detector.predict(pixels, region=(0, 0, 90, 140))

    assert verdict(outside).passed
    assert outside.anomaly_score < 0.5
    assert overlapping.boxes.tolist() == [[84, 28, 90, 56]]


def test_predict_finds_one_box_across_tiles(detector, generate_part, write_images):
    detector.model = replace(
        detector.model,
        settings=replace(
            detector.model.settings, learn=replace(detector.model.settings.learn, zoom=1)
        ),
    )
    detector.learn(good=write_images("large", [generate_part(seed, side=728) for seed in range(3)]))
    box = (336, 336, 392, 392)

    detections = detector.predict(generate_part(9, box, side=728))

    assert detector.model.scale == InputScale(2304, 1)
    np.testing.assert_allclose(detections.boxes[:1], [box], atol=14)


def test_predict_embeds_anomalies_for_grouping(good_detector, generate_part):
    images = [generate_part(50, BOX), generate_part(51, BOX), generate_part(20)]

    groups = group_unknowns(list(good_detector.stream(images, unknown=True)))

    assert [group.tolist() for group in groups] == [[1], [1], []]


def test_predict_omits_anomaly_that_class_accounts_for(class_detector, generate_part):
    class_detector.set_thresholds({"stain": 0})

    detections = class_detector.predict(generate_part(50, BOX))

    assert detections.anomaly_score > 0.5
    assert set(detections.labels) == {"stain"}


def test_server_fails_anomaly_with_calibrated_model(good_detector):
    good_detector.calibrate(good="set/test/good", max_false_rejects=0.05)
    reloader = ModelReloader(Path("model"), lambda: good_detector)
    contents = (Path(f"set/test/{kind}/0.png").read_bytes() for kind in ("good", "stain"))

    with TestClient(build_server_app(reloader, None, queue_size=2), "http://localhost") as client:
        results = [client.post("/predict", content=content).json() for content in contents]

    assert [result["verdict"] for result in results] == ["pass", "fail"]
    assert results[0]["anomaly"] < 0.5 <= results[1]["anomaly"]
