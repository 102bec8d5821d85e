"""The page's private API for predictions, thresholds and model downloads."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response

from detfs.detector import Detector
from detfs.errors import ModelError
from detfs.inference.verdicts import Status
from detfs.serving.prediction_routes import convert_detections
from detfs.ui.label_store import ConflictError
from detfs.ui.predictions import MIN_THRESHOLD
from detfs.ui.route_support import build_image_check, build_json_response, decode_body
from detfs.ui.session import AnnotationSession

MAX_ANOMALY_SHIFT = 4


def build_model_router(session: AnnotationSession) -> APIRouter:
    router = APIRouter()
    ImageName = Annotated[str, Depends(build_image_check(session.label_store))]

    @router.get("/predictions")
    def get_predictions(name: ImageName, left_out: bool = False) -> Response:
        """`detections` go down to `MIN_THRESHOLD`, and `verdict` is that at the `thresholds`.

        `left_out` prefers the result that cross-validation counted, to show its mistakes.
        """
        result, preview = session.predict_image(name)
        cross_validator = session.quality_meter.cross_validator
        fold_result = cross_validator.get_image_result(name) if left_out else None
        result = fold_result or result
        anomaly_map = result.detections.anomaly_map
        return build_json_response(
            detections=convert_detections(result.candidates),
            thresholds=preview.thresholds,
            is_left_out=fold_result is not None,
            verdict=result.verdict.status if preview.can_predict else None,
            reason=result.verdict.reason,
            anomaly=result.verdict.anomaly,
            anomaly_map=None if anomaly_map is None else (100 * anomaly_map).astype(int).tolist(),
        )

    @router.post("/thumbnail-results")
    async def get_thumbnail_results(request: Request) -> Response:
        """Return (detection count, verdict) for those names that the current model has seen."""
        names = session.prefetcher.thumbnail_names = await decode_body(request, list[str])
        preview, entries = session.preview_store.preview, session.predictions.entries
        results = {
            name: (len(entry.result.detections), entry.result.verdict.status)
            for name in names
            if preview.can_predict
            and (entry := entries.get(name))
            and entry.version == preview.version
        }
        return build_json_response(results=results)

    @router.get("/verdicts")
    def list_images_by_verdict(verdict: Status) -> Response:
        """An earlier model's verdict is used until the current one has processed the image."""
        preview, entries = session.preview_store.preview, session.predictions.entries.copy()
        paths = session.label_store.image_paths
        entries = {name: entries[name] for name in paths if name in entries and preview.can_predict}
        current_count = sum(entry.version == preview.version for entry in entries.values())
        return build_json_response(
            names=[name for name, row in entries.items() if row.result.verdict.status == verdict],
            pending_count=len(paths) - current_count,
        )

    @router.post("/anomaly-shift")
    def set_anomaly_shift(
        shift: Annotated[float, Query(ge=-MAX_ANOMALY_SHIFT, le=MAX_ANOMALY_SHIFT)],
    ) -> Response:
        session.model_store.set_anomaly_shift(shift)
        return build_json_response()

    @router.post("/threshold")
    def set_threshold(
        name: str, threshold: Annotated[float, Query(ge=MIN_THRESHOLD, le=1)]
    ) -> Response:
        if name not in session.classes:
            raise ConflictError(f"There is no class {name!r}.")
        session.model_store.set_threshold(name, threshold)
        return build_json_response()

    @router.get("/quality")
    def measure_quality() -> Response:
        return build_json_response(**msgspec.structs.asdict(session.measure_quality()))

    @router.get("/next")
    def suggest_next_image(name: ImageName) -> Response:
        return build_json_response(name=session.suggest_next_image(name))

    @router.get("/model")
    def download_model(onnx: bool = False) -> Response:
        detector = session.preview_store.get_detector()
        with tempfile.TemporaryDirectory() as temporary_directory:
            detector.save(path := Path(temporary_directory, "model.safetensors"))
            content = (_export_onnx(detector, path) if onnx else path).read_bytes()
        return Response(content, media_type="application/octet-stream")

    return router


def _export_onnx(detector: Detector, path: Path) -> Path:
    """Export in a subprocess, because tracing changes torch's state for all threads."""
    from detfs.config import quote_override_value

    output_path = path.with_suffix(".onnx")
    command = [sys.executable, "-P", "-m", "detfs", "export"]
    command += ["--model", str(path), "--out", str(output_path)]
    if backbone_directory := detector.model.settings.backbone.folder:
        command += ["--set", f"backbone.folder={quote_override_value(backbone_directory)}"]
    if (process := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise ModelError(process.stderr.strip().rpartition("\n")[2] or "The export was terminated.")
    return output_path
