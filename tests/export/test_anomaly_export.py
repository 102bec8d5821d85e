"""Exporting a model that has learned only good parts, on a random backbone."""

from pathlib import Path

import numpy as np

from detfs import Detector
from detfs.data.images import save_image
from detfs.export import onnx_runner

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format4"


def test_exported_model_without_classes_returns_map_and_regions(tmp_path, monkeypatch):
    monkeypatch.setenv("DETFS_BACKBONE", str(FIXTURES / "backbone"))
    images = np.random.default_rng(0).normal(140, 4, (14, 140, 140, 3)).astype(np.uint8)
    defective, good, *training_images = images
    defective[28:56, 84:112] = (220, 30, 30)
    for index, pixels in enumerate(training_images):
        save_image(pixels, tmp_path / f"{index}.png")
    initial = Detector.load(FIXTURES / "grown.safetensors", overrides=["learn.tokens=100"])
    detector = Detector(initial.model.drop_classes())
    detector.learn(good=tmp_path)

    detector.export(tmp_path / "model.onnx")

    session = onnx_runner.onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_modelmeta().custom_metadata_map["classes"] == '["unknown"]'
    for pixels, expected_boxes in ((defective, [[84, 28, 112, 56]]), (good, [])):
        boxes, scores, labels, anomaly_map = session.run(None, {"picture": pixels})
        expected = detector.predict(pixels)
        assert (boxes.tolist(), labels.tolist()) == (expected_boxes, [0] * len(expected_boxes))
        np.testing.assert_allclose(scores, expected.scores, atol=0.01)
        np.testing.assert_allclose(anomaly_map, expected.anomaly_map, atol=0.01)
