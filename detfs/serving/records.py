"""The result for one image, frame or tracked object, as a CSV row and as a line of JSON."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from detfs.data.paths import get_relative_path
from detfs.files import get_base_directory
from detfs.inference.verdicts import Verdict
from detfs.io.csv_writer import Cell, encode_csv_header, encode_csv_row
from detfs.io.sources import ReadFailure, Source, get_source_name
from detfs.structures import Detections

type Crossing = Literal["forward", "backward"]


class TrackFields(NamedTuple):
    track_id: int | None  # None if the object was detected in too few frames to be counted
    label: str
    last_frame: int | None
    crossing: Crossing | None


@dataclass(frozen=True)
class Record:
    source: Source
    frame_index: int | None
    verdict: Verdict
    detections: Detections | None = None
    track: TrackFields | None = None
    time: datetime = field(default_factory=partial(datetime.now, UTC))

    @classmethod
    def from_failure(cls, failure: ReadFailure) -> Self:
        verdict = Verdict("unreadable", reason=failure.reason)
        return cls(failure.source, failure.frame_index, verdict)


class RecordOutput(NamedTuple):
    """A file or stream that holds `header`, followed by the encoded records."""

    path: Path
    header: bytes
    encode_record: Callable[[Record], bytes]


@dataclass(frozen=True)
class RecordFormat:
    classes: Sequence[str]
    model_sha256: str
    has_anomaly_score: bool = False
    has_tracks: bool = False

    def create_csv_output(self, path: Path, *, has_provenance: bool) -> RecordOutput:
        """`has_provenance` adds the columns `time` and `model_sha256`."""
        leading = ["picture", "frame", "verdict"]
        trailing = ["reason", "score", *self._list_optional_fields()]
        trailing += ["time", "model_sha256"] * has_provenance
        count_columns = [
            f"{name} (count)" if name in leading + trailing else name for name in self.classes
        ]
        base_directory = get_base_directory(path)

        def encode_record(record: Record) -> bytes:
            fields = self._get_fields(record, base_directory)
            counts: list[Cell] = [(fields["counts"] or {}).get(name) for name in self.classes]
            return encode_csv_row([*map(fields.get, leading), *counts, *map(fields.get, trailing)])

        header = encode_csv_header([*leading, *count_columns, *trailing], path)
        return RecordOutput(path, header, encode_record)

    def create_json_lines_output(self, path: Path) -> RecordOutput:
        base_directory = get_base_directory(path)

        def encode_record(record: Record) -> bytes:
            fields = self._get_fields(record, base_directory)
            fields["detections"] = _list_detections(record.detections)
            return json.dumps(fields).encode() + b"\n"

        return RecordOutput(path, b"", encode_record)

    def _list_optional_fields(self) -> list[str]:
        return ["anomaly"] * self.has_anomaly_score + [*TrackFields._fields] * self.has_tracks

    def _get_fields(self, record: Record, base_directory: Path) -> dict[str, Any]:
        name, verdict = get_source_name(record.source), record.verdict
        counts = {class_name: verdict.counts[class_name] for class_name in self.classes}
        optional_fields = {"anomaly": _round_score(verdict.anomaly)}
        optional_fields |= record.track._asdict() if record.track else {}
        return {
            "picture": get_relative_path(name, base_directory) if isinstance(name, Path) else name,
            "frame": record.frame_index,
            "verdict": verdict.status,
            "reason": verdict.reason,
            "time": record.time.isoformat(timespec="milliseconds"),
            "model_sha256": self.model_sha256,
            "counts": None if verdict.status == "unreadable" else counts,
            "score": _round_score(verdict.score),
            **{key: optional_fields.get(key) for key in self._list_optional_fields()},
        }


def _round_score(score: float | None) -> float | None:
    return None if score is None else round(score, 4)


def _list_detections(detections: Detections | None) -> list[dict[str, Any]]:
    if detections is None:
        return []
    boxes = detections.boxes.astype(float).round(2).tolist()
    rows = zip(detections.labels, detections.scores.tolist(), boxes, strict=True)
    items = [
        {"label": label, "score": _round_score(score), "box": box} for label, score, box in rows
    ]
    for item, mask in zip(items, detections.masks or (), strict=False):
        item |= mask.get_measurements()
    return items
