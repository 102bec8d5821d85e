"""`POST /predict`, for production-line clients of `detfs serve` and `detfs ui`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import UploadFile

from detfs.data.images import decode_image
from detfs.detector import Detector
from detfs.inference.verdicts import Status, Verdict, resolve_model_rules, verdict
from detfs.serving.access_control import MAX_REQUEST_BYTES
from detfs.structures import Detections
from detfs.verdict_rules import parse_expected_counts

UPLOAD_TIMEOUT = 30  # seconds
BINARY_SCHEMA = {"type": "string", "format": "binary"}
REQUEST_BODY_SCHEMA = {
    "required": True,
    "description": f"A JPEG, PNG, TIFF, BMP or WebP file of up to {MAX_REQUEST_BYTES // 10**6} MB.",
    "content": {
        "application/octet-stream": {"schema": BINARY_SCHEMA},
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"file": BINARY_SCHEMA}}
        },
    },
}
ERROR_DESCRIPTIONS = {
    400: "The image is unreadable, or a verdict rule does not fit the model or the image.",
    401: "The token is missing or wrong.",
    403: "The request has another origin, or names a host other than localhost without a token.",
    408: f"The upload took over {UPLOAD_TIMEOUT} seconds.",
    409: "`detfs ui` has no model yet.",
    413: "The upload is too large.",
    422: "A parameter is unknown, repeated or invalid.",
    500: "The server could not read or write a file.",
    503: "The queue of `detfs serve` is full. Send the image again.",
}
RESPONSE_EXAMPLE: dict[str, Any] = {
    "passed": False,
    "verdict": "fail",
    "reason": "count: 1 of screw, expected exactly 4.",
    "detections": [{"box": [40.2, 61.0, 118.7, 90.4], "score": 0.91, "label": "screw"}],
    "counts": {"screw": 1},
    "anomaly": 0.12,
    "model_sha256": "9f2c" * 16,
}
NUMBER_PATTERN = r"\s*-?[0-9]+(\.[0-9]+)?\s*"


class ServedModel(NamedTuple):
    detector: Detector
    sha256: str | None = None  # of the model file, if there is one


class PredictParameters(BaseModel):
    """Each verdict rule replaces the model's rule of that name, for this request."""

    # An ignored misspelled parameter could let a defective part pass.
    model_config = ConfigDict(extra="forbid")

    threshold: float | None = Field(None, ge=0, le=1, description="For all classes.")
    region: str | None = Field(
        None,
        pattern=f"^{NUMBER_PATTERN}(,{NUMBER_PATTERN}){{3}}$",
        description="L,T,R,B in pixels: count only objects whose center is inside.",
    )
    fail_on: list[str] = Field([], description="The classes that fail a part.")
    min_size: float | None = Field(
        None, description="Count only objects whose longer side has at least this many pixels."
    )
    expect: list[str] = Field([], description="An expected count: CLASS=N or CLASS=MIN..MAX.")


class Detection(BaseModel):
    box: list[float] = Field(description="Left, top, right and bottom, in EXIF-oriented pixels.")
    score: float
    label: str


class ErrorResponse(BaseModel):
    detail: str | list[dict[str, Any]] = Field(
        description="The cause and the remedy, or for 422 a list of the invalid parameters."
    )


class PredictResponse(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [RESPONSE_EXAMPLE]})

    passed: bool = Field(description="Whether the verdict is `pass`.")
    verdict: Status
    reason: str = Field(description="Why the part needs review, or which count is wrong.")
    detections: list[Detection] = Field(description="By descending score.")
    counts: dict[str, int] = Field(description="The detections of each detected class.")
    anomaly: float | None = Field(description="The anomaly score, if the model computes one.")
    model_sha256: str | None = Field(description="Of the model file; null in `detfs ui`.")


def convert_detections(detections: Detections) -> list[dict[str, Any]]:
    """Return one JSON record per detection."""
    columns = detections.boxes.tolist(), detections.scores.tolist(), detections.labels
    return [
        {"box": box, "score": score, "label": label}
        for box, score, label in zip(*columns, strict=True)
    ]


@asynccontextmanager
async def limit_upload_time() -> AsyncIterator[None]:
    """Respond with 408 after `UPLOAD_TIMEOUT`, so that a stalled client releases its queue slot."""
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT):
            yield
    except TimeoutError:
        raise HTTPException(408, f"The upload took over {UPLOAD_TIMEOUT} seconds.") from None


def build_prediction_router(
    get_model: Callable[[], ServedModel],
    run_in_pool: Callable[[Callable[[], PredictResponse]], Awaitable[PredictResponse]],
    on_verdict: Callable[[Verdict], None] = lambda _: None,
) -> APIRouter:
    """`get_model` and `on_verdict` are called once for each request, on a worker thread."""
    router = APIRouter(
        responses={
            status: {"model": ErrorResponse, "description": description}
            for status, description in ERROR_DESCRIPTIONS.items()
        }
    )

    def judge_image(data: bytes, parameters: PredictParameters) -> PredictResponse:
        detector, sha256 = get_model()
        detections = _override_rules(detector, parameters).predict(
            decode_image(data, "The upload"), threshold=parameters.threshold
        )
        on_verdict(image_verdict := verdict(detections))
        return PredictResponse(
            passed=image_verdict.passed,
            verdict=image_verdict.status,
            reason=image_verdict.reason,
            detections=[Detection(**record) for record in convert_detections(detections)],
            counts=image_verdict.counts,
            anomaly=image_verdict.anomaly,
            model_sha256=sha256,
        )

    @router.post("/predict", openapi_extra={"requestBody": REQUEST_BODY_SCHEMA})
    async def predict(
        request: Request, parameters: Annotated[PredictParameters, Query()]
    ) -> PredictResponse:
        """Detect objects in one image and judge it, with the current model."""
        async with limit_upload_time():
            data = await _read_upload(request)
        for name, value in parameters:
            if not isinstance(value, list) and len(set(request.query_params.getlist(name))) > 1:
                raise HTTPException(422, f"The parameter {name} is repeated. Pass it once.")
        return await run_in_pool(lambda: judge_image(data, parameters))

    return router


async def _read_upload(request: Request) -> bytes:
    if not request.headers.get("content-type", "").startswith("multipart/"):
        return await request.body()
    async with request.form() as form:
        files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
        if len(files) != 1:
            raise HTTPException(400, "Send exactly one image.")
        if names := [name for name, part in form.multi_items() if isinstance(part, str)]:
            raise HTTPException(
                422, f"Unexpected form fields {names}. Pass parameters in the query string."
            )
        return await files[0].read()


def _override_rules(detector: Detector, parameters: PredictParameters) -> Detector:
    """Return a detector that shares the weights of `detector`, with the request's rules."""
    rules = detector.rules.override(
        region=parameters.region and list(map(float, parameters.region.split(","))),
        fail_on=parameters.fail_on or None,
        min_size=parameters.min_size,
        expected_counts=parse_expected_counts(parameters.expect) or None,
    )
    return Detector(replace(detector.model, rules=resolve_model_rules(rules, detector.model)))
