"""The HTML report of an anomaly check: the curve between its error rates, and the worst parts."""

import base64
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np

from detfs.bundle.model import Model
from detfs.data.images import load_labeled_image
from detfs.data.resizing import get_image_size, resize_image
from detfs.evaluation.anomaly_evaluation import AnomalyMetrics
from detfs.evaluation.parts import Part
from detfs.files import write_output
from detfs.inference.predictor import PredictOptions, predict_images
from detfs.io.drawing import draw
from detfs.metrics.anomaly import compute_error_rates
from detfs.structures import ANOMALY_THRESHOLD

GALLERY_SIZE = 6
THUMBNAIL_SIZE = 340  # pixels on the longer side


def write_anomaly_report(
    model: Model, parts: Sequence[Part], metrics: AnomalyMetrics, path: Path, *, force: bool = False
) -> None:
    """`metrics` are those of `model` on `parts`. The worst parts are predicted again."""
    import jinja2

    ranked = sorted(parts, key=lambda part: metrics.scores[part.image.name])
    defective = [part for part in ranked if part.is_defective]
    good = [part for part in reversed(ranked) if not part.is_defective]
    curve = None
    if good and defective:
        scores = [[metrics.scores[part.image.name] for part in rows] for rows in (good, defective)]
        thresholds = [ANOMALY_THRESHOLD, *np.unique(np.concatenate(scores)), np.inf]
        curve = compute_error_rates(scores[0], scores[1], thresholds).round(2).tolist()
    galleries = {
        title: [
            (part.image.name, metrics.scores[part.image.name], _render_part(model, part))
            for part in rows[:GALLERY_SIZE]
        ]
        for title, rows in (
            ("Defective parts with the lowest scores", defective),
            ("Good parts with the highest scores", good),
        )
    }
    template = (files("detfs.evaluation") / "anomaly_report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    html = environment.from_string(template).render(
        summary=metrics.table(), curve=curve, galleries=galleries, threshold=ANOMALY_THRESHOLD
    )
    with write_output(path, "report", force=force) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")


def _render_part(model: Model, part: Part) -> str:
    """Return a JPEG data URL of the image with its heat map and detections."""
    pixels = load_labeled_image(part.image)[0]
    options = PredictOptions(anomalies=True, region=model.rules.region)
    (detections,) = predict_images(model, [pixels], options, prefetch=False)
    size = np.array(get_image_size(pixels))
    width, height = np.ceil(size * min(1, THUMBNAIL_SIZE / size.max())).astype(int).tolist()
    thumbnail = resize_image(draw(pixels, detections), (width, height))
    jpeg = cv2.imencode(".jpg", thumbnail[..., ::-1])[1]
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()
