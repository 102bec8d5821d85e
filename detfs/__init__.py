"""Few-shot object detection: `Detector.pretrained()`, `.learn(labels)`, `.predict(image)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detfs.adaptation.weather import shift_dataset
    from detfs.classifier import Classifier
    from detfs.data.formats.reader import read_dataset
    from detfs.data.in_memory import dataset_from_memory
    from detfs.detector import Detector
    from detfs.errors import DetfsError
    from detfs.evaluation.metrics import Metrics
    from detfs.inference.unknown_clustering import group_unknowns
    from detfs.inference.verdicts import Verdict, verdict
    from detfs.io.drawing import draw
    from detfs.io.sources import read_frames
    from detfs.multi_label_classifier import MultiLabelClassifier
    from detfs.structures import Dataset, Detections
    from detfs.verdict_rules import VerdictRules

__all__ = [
    "Classifier",
    "Dataset",
    "Detections",
    "Detector",
    "DetfsError",
    "Metrics",
    "MultiLabelClassifier",
    "Verdict",
    "VerdictRules",
    "dataset_from_memory",
    "draw",
    "group_unknowns",
    "read_dataset",
    "read_frames",
    "shift_dataset",
    "verdict",
]

# Imported on first use, so that commands which need no model do not import torch.
_MODULES = {
    "Classifier": "classifier",
    "Dataset": "structures",
    "Detections": "structures",
    "Detector": "detector",
    "DetfsError": "errors",
    "Metrics": "evaluation.metrics",
    "MultiLabelClassifier": "multi_label_classifier",
    "Verdict": "inference.verdicts",
    "VerdictRules": "verdict_rules",
    "dataset_from_memory": "data.in_memory",
    "draw": "io.drawing",
    "group_unknowns": "inference.unknown_clustering",
    "read_dataset": "data.formats.reader",
    "read_frames": "io.sources",
    "shift_dataset": "adaptation.weather",
    "verdict": "inference.verdicts",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("detfs.version").get_version()
    if name not in _MODULES:
        raise AttributeError(f"module 'detfs' has no attribute {name!r}")
    return getattr(import_module(f"detfs.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
