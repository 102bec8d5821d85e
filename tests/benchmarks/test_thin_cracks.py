from importlib import import_module
from pathlib import Path

from detfs import Detector
from detfs.metrics.iou import compute_pairwise_iou


def test_no_thin_crack_escapes_without_finetuning(real_backbone, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    generate_cracks = import_module("thin_cracks").generate_cracks
    detector = Detector.pretrained()

    detector.learn(generate_cracks(5, seed=0), complete=True, finetune=False)

    for image in generate_cracks(6, seed=1).images:
        boxes = detector.predict(image.source).boxes
        assert compute_pairwise_iou(image.boxes, boxes).max(initial=0) > 0.4
