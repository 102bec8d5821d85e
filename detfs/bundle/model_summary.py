"""What a model records about its origin, as built-in types."""

from dataclasses import asdict
from typing import Any

from detfs.bundle.components import get_stored_components
from detfs.bundle.model import Model
from detfs.bundle.serialization import get_stored_backbone


def summarize_model(model: Model) -> dict[str, Any]:
    settings = model.settings
    classes = {
        name: {
            "boxes": box_count,
            **asdict(model.get_calibration(name)),
            "threshold": model.get_threshold(name),
        }
        for name, box_count in model.get_box_counts().items()
    }
    return {
        "preset": settings.preset,
        "backbone": {**get_stored_backbone(settings), "sha256": model.backbone.checksum},
        "network": asdict(settings.network),
        "components": get_stored_components(settings),
        "predict": asdict(settings.predict),
        "input_scale": asdict(model.scale),
        "detects_anomalies": model.detects_anomalies,
        "rules": model.rules.to_dict(),
        "classes": classes,
        "runs": [asdict(run) for run in model.provenance.runs],
    }
