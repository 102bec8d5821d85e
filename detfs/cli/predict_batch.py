"""`detfs predict` on files, directories, videos and cameras."""

import argparse
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm import tqdm

from detfs.cli.predict_drawings import DrawingWriter, list_drawing_outputs, open_drawing_writer
from detfs.cli.predict_records import (
    format_output_names,
    get_predict_options,
    load_judging_detector,
    open_record_writer,
    select_files,
)
from detfs.cli.predict_summary import print_groups, print_summary, raise_read_failures
from detfs.data.class_names import find_class_indices
from detfs.data.formats.coco import open_detections_writer
from detfs.data.images import load_image
from detfs.data.pixels import Pixels
from detfs.errors import ConfigError, ImageError
from detfs.files import defer_output_errors
from detfs.filesystem import PathAccessError
from detfs.inference.verdicts import verdict
from detfs.io.drawing import draw, draw_line
from detfs.io.output_validation import check_outputs
from detfs.io.sources import (
    Source,
    SourceReader,
    find_sources,
    get_source_name,
    is_camera,
    is_video_or_camera,
    stop_on_signals,
)
from detfs.serving.records import Record
from detfs.stamps import OutputKind
from detfs.structures import Detections

if TYPE_CHECKING:
    from detfs.detector import Detector
    from detfs.serving.track_verdicts import TrackJudge

log = logging.getLogger(__name__)

MAX_LOGGED_REVIEWS = 5


class _Frame(NamedTuple):
    """An image's record. An unreadable image has no size, and no detections in its record."""

    record: Record
    size: tuple[int, int] | None = None
    pixels: Pixels | None = None


def predict_sources(arguments: argparse.Namespace) -> Counter[str]:
    """Write every output. Return the number of records with each verdict."""
    access_errors: list[PathAccessError] = []
    sources = find_sources(arguments.inputs, on_error=access_errors.append)
    has_camera, has_video = any(map(is_camera, sources)), any(map(is_video_or_camera, sources))
    log_paths = select_files(arguments.jsonl) if has_camera else []
    _check_sources(arguments, sources)
    _check_outputs(arguments, sources, log_paths)
    detector, record_format = load_judging_detector(arguments)
    classes = record_format.classes
    judge = _create_track_judge(detector, classes, arguments) if arguments.track else None
    reader = SourceReader(
        sources,
        arguments.every,
        arguments.frames,
        retains_pixels=bool(arguments.draw or arguments.track),
        retains_still_images=not arguments.refine,  # Refinement buffers up to 1,000 results.
        expands_pages=True,
    )
    for error in access_errors:
        reader.record_failure(Path(error.path), None, ImageError(str(error)))
    image_count = object_count = 0
    buffered_frames: list[_Frame] = []  # Groups are known only once all images have been seen.

    with ExitStack() as stack:
        if has_camera:  # Entered first, so that a second signal cannot cancel the save.
            stack.enter_context(stop_on_signals(reader.stop_event))
        stack.enter_context(defer_output_errors())
        add_image = arguments.out and stack.enter_context(
            open_detections_writer(
                classes, arguments.out, detector.category_ids, force=arguments.force
            )
        )
        writer = stack.enter_context(open_record_writer(arguments, record_format, log_paths))
        write_drawing = arguments.draw and stack.enter_context(
            open_drawing_writer(
                sources, arguments.draw, every=arguments.every, force=arguments.force
            )
        )

        def write_boxes(frame: _Frame, groups: list[int] | None = None) -> None:
            if add_image:
                record = frame.record
                name = get_source_name(record.source)
                add_image(name, frame.size, record.detections, record.frame_index, groups)

        def write_records(records: list[Record]) -> None:
            if not (arguments.csv or arguments.jsonl):
                _log_reviews(records, writer.status_counts["review"])
            writer.write_records(records)

        for frame in _iter_frames(detector, reader, arguments):
            records, track_ids = (
                judge.add_frame(frame.record, frame.pixels) if judge else ([frame.record], [])
            )
            write_records(records)
            if (detections := frame.record.detections) is None:
                continue
            image_count, object_count = image_count + 1, object_count + len(detections)
            if write_drawing:
                _draw_frame(write_drawing, frame, detections, track_ids, arguments.line)
            if arguments.unknown:
                buffered_frames.append(frame._replace(pixels=None))
            else:
                write_boxes(frame)
        if has_video and not image_count:  # The previous outputs are kept.
            paths = [arguments.out, arguments.csv, arguments.jsonl, arguments.draw]
            names = format_output_names(*(path for path in paths if path not in log_paths))
            raise ImageError(
                f"No frame was read{names and f', so nothing was written to {names}'}."
            )
        if judge:
            write_records(judge.finish_source())
        group_sources: dict[int, list[Path | str]] = {}
        for frame, groups in _group_unknown_objects(buffered_frames):
            write_boxes(frame, groups)
            for group in filter(lambda group: group > 0, groups):
                group_sources.setdefault(group, []).append(get_source_name(frame.record.source))

    print_groups(group_sources)
    print_summary(
        arguments, image_count, object_count, writer.status_counts, judge, has_video=has_video
    )
    raise_read_failures(reader, "input" if has_video or access_errors else "image")
    return writer.status_counts


def _check_sources(arguments: argparse.Namespace, sources: Sequence[Source]) -> None:
    if arguments.refine and any(map(is_video_or_camera, sources)):
        raise ConfigError("--refine supports only image batches, not videos or cameras.")
    if arguments.track and not all(map(is_video_or_camera, sources)):
        raise ConfigError("--track supports only videos and cameras, not image files.")
    if sum(map(is_camera, sources)) > 1 and not arguments.frames:
        raise ConfigError(
            "Cameras are read in turn, so the second would never be read. "
            "Run one command for each, or pass --frames."
        )


def _check_outputs(
    arguments: argparse.Namespace, sources: Sequence[Source], log_paths: Sequence[Path]
) -> None:
    outputs: list[tuple[Path | None, OutputKind]] = [(arguments.out, "detections")]
    outputs += [(arguments.csv, "verdicts"), (arguments.jsonl, "verdicts")]
    if arguments.draw:
        outputs += [(path, "drawing") for path in list_drawing_outputs(sources, arguments.draw)]
    inputs = [*(source for source in sources if isinstance(source, Path)), arguments.model]
    if log_paths:  # `open_result_log` applies the overwrite rule to these.
        check_outputs(outputs, inputs, force=True)
    replaced_outputs = [(path, kind) for path, kind in outputs if path not in log_paths]
    check_outputs(replaced_outputs, inputs, force=arguments.force)


def _create_track_judge(
    detector: Detector, classes: Sequence[str], arguments: argparse.Namespace
) -> TrackJudge:
    from detfs.serving.track_verdicts import TrackJudge  # slow to import

    part_class = None
    if arguments.part is not None:
        part_class = classes[find_class_indices([arguments.part], classes, "The detector")[0]]
    return TrackJudge(classes, detector.rules, part_class=part_class, line=arguments.line)


def _iter_frames(
    detector: Detector, reader: SourceReader, arguments: argparse.Namespace
) -> Iterator[_Frame]:
    """Yield the judged and the unreadable images in input order."""
    options = get_predict_options(arguments)
    total = None if any(map(is_video_or_camera, reader.sources)) else len(reader.sources)
    results: Iterable[Detections | None]
    if any(map(is_camera, reader.sources)):  # An outage is reported without waiting for a frame.
        detector.stream([], **options)  # validates the options
        results = (
            None if pixels is None else detector.predict(pixels, **options)
            for pixels in reader.iter_attempts()
        )
    else:
        results = detector.stream(reader, ahead=total != 1, refine=arguments.refine, **options)
    image_count = failure_count = 0

    def iter_preceding_failures() -> Iterator[_Frame]:
        nonlocal failure_count
        while failure_count < len(reader.failures):
            if (failure := reader.failures[failure_count]).preceding_image_count > image_count:
                return
            failure_count += 1
            yield _Frame(Record.from_failure(failure))

    for detections in tqdm(results, "Detecting", total, unit="image", leave=False, disable=None):
        yield from iter_preceding_failures()
        if detections is not None:
            source, frame_index, size, pixels = reader.pending_results.popleft()
            image_count += 1
            yield _Frame(Record(source, frame_index, verdict(detections), detections), size, pixels)
    yield from iter_preceding_failures()


def _draw_frame(
    write_drawing: DrawingWriter,
    frame: _Frame,
    detections: Detections,
    track_ids: Sequence[int | None],
    line: Sequence[float] | None,
) -> None:
    source = frame.record.source
    pixels = load_image(get_source_name(source)) if frame.pixels is None else frame.pixels
    drawing = draw(pixels, detections, track_ids)
    if line:
        draw_line(drawing, line)
    write_drawing(drawing, source, frame.record.frame_index)


def _group_unknown_objects(frames: Sequence[_Frame]) -> Iterator[tuple[_Frame, list[int]]]:
    if not frames:
        return
    from detfs.inference.unknown_clustering import group_unknowns  # slow to import

    results = [frame.record.detections for frame in frames if frame.record.detections is not None]
    for frame, groups in zip(frames, group_unknowns(results), strict=True):
        yield frame, groups.tolist()


def _log_reviews(records: Iterable[Record], previous_count: int) -> None:
    reviews = [record for record in records if record.verdict.status == "review"]
    for record in reviews[: max(0, MAX_LOGGED_REVIEWS - previous_count)]:
        prefix = "" if record.frame_index is None else f"frame {record.frame_index} of "
        name = get_source_name(record.source)
        log.warning("Review %s%s: %s", prefix, name, record.verdict.reason)
