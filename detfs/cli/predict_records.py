"""The detector and the record outputs of `detfs predict`, with and without --watch."""

import argparse
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detfs.cli.model_options import load_detector
from detfs.cli.verdict_options import apply_verdict_options
from detfs.files import is_stream
from detfs.io.csv_writer import open_row_writer
from detfs.serving.records import Record, RecordFormat, RecordOutput
from detfs.serving.result_log import FileVersion, ResultLog, open_result_log

if TYPE_CHECKING:
    from detfs.detector import Detector


def load_judging_detector(arguments: argparse.Namespace) -> tuple[Detector, RecordFormat]:
    """Load the model with the verdict options applied, and describe its records."""
    detector = load_detector(arguments)
    apply_verdict_options(detector, arguments)
    with arguments.model.expanduser().open("rb") as file:
        model_sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    has_anomaly_score = detector.model.detects_anomalies
    classes = detector.select_class_names(
        arguments.classes, arguments.exclude, unknown=arguments.unknown
    )
    return detector, RecordFormat(classes, model_sha256, has_anomaly_score, arguments.track)


def get_predict_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments that `Detector.predict` and `Detector.stream` share."""
    names: tuple[str, ...] = ("threshold", "unknown", "classes", "exclude")
    names += ("masks", "pixel_size", "min_length", "min_area")
    return {name: getattr(arguments, name) for name in names}


def format_output_names(*paths: Path | None) -> str:
    return " and ".join(str(path) for path in paths if path)


@dataclass
class RecordWriter:
    result_log: ResultLog | None
    row_writers: Sequence[tuple[RecordOutput, Callable[[bytes], object]]]
    status_counts: Counter[str] = field(default_factory=Counter)

    def write_records(self, records: Sequence[Record], version: FileVersion | None = None) -> None:
        if self.result_log is not None and records:
            self.result_log.append_records(records, version)
        for output, write_bytes in self.row_writers:
            write_bytes(b"".join(map(output.encode_record, records)))
        self.status_counts.update(record.verdict.status for record in records)


@contextmanager
def open_record_writer(
    arguments: argparse.Namespace, record_format: RecordFormat, log_paths: Sequence[Path]
) -> Iterator[RecordWriter]:
    """Open --csv and --jsonl. Files in `log_paths` are appended to, and others are replaced."""
    outputs = []
    if arguments.csv:
        has_provenance = arguments.watch is not None
        outputs.append(
            record_format.create_csv_output(arguments.csv, has_provenance=has_provenance)
        )
    if arguments.jsonl:
        outputs.append(record_format.create_json_lines_output(arguments.jsonl))
    with ExitStack() as stack:
        result_log, row_writers = None, []
        if logs := [output for output in outputs if output.path in log_paths]:
            result_log = stack.enter_context(open_result_log(logs, force=arguments.force))
        for output in outputs:
            if output not in logs:
                write_bytes = stack.enter_context(
                    open_row_writer(output.path, "verdicts", force=arguments.force)
                )
                write_bytes(output.header)
                row_writers.append((output, write_bytes))
        yield RecordWriter(result_log, row_writers)


def select_files(*paths: Path | None) -> list[Path]:
    """Omit streams, and options that were not passed."""
    return [path for path in paths if path and not is_stream(path)]
