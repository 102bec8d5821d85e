"""One verdict for each tracked part, from all the frames in which it was detected."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from detfs.data.pixels import Pixels
from detfs.data.validation_issues import format_list
from detfs.errors import ConfigError
from detfs.inference.verdicts import is_center_in_region, verdict
from detfs.io.sources import Source
from detfs.serving.records import Crossing, Record, TrackFields
from detfs.serving.tracking import Line, ObjectTracker, Track
from detfs.structures import Detections
from detfs.verdict_rules import VerdictRules

_GAP_REASON = "gap: frames were unreadable while the part was in view. Inspect the part."


@dataclass
class _TrackContext:
    contents: dict[Track, None] = field(default_factory=dict)  # the objects on a part, in order
    is_on_part: bool = False
    review_reason: str = ""


class TrackJudge:
    """Turns the records of frames into records of parts. Pass the frames of each source in order.

    Without `part_class`, every object is a part. With it, the objects inside a box of that class
    are judged together, and each object that is on no part is judged alone.
    """

    def __init__(
        self,
        classes: Sequence[str],
        rules: VerdictRules,
        *,
        part_class: str | None = None,
        line: Line | None = None,
    ) -> None:
        if rules.expected_counts and part_class is None:
            raise ConfigError(
                "Expected counts apply to one part. With `track`, pass `part` with the class of "
                "the parts that contain the counted objects."
            )
        self.object_counts = Counter[str]()
        self.crossing_counts = Counter[Crossing]()
        self._classes, self._part_class, self._line = tuple(classes), part_class, line
        # Each frame's detections have already been filtered by region and size.
        counts = rules.count_ranges
        if part_class is not None and part_class not in (rules.fail_on or ()):
            counts.setdefault(part_class, (0, None))
        self._part_rules = VerdictRules(fail_on=rules.fail_on, expected_counts=counts)
        unbounded_counts = dict.fromkeys(counts, (0, None))
        self._object_rules = replace(self._part_rules, expected_counts=unbounded_counts)
        self._source: Source | None = None
        self._follows_gap = self._follows_review = False
        self._reset_tracker()

    def add_frame(
        self, record: Record, pixels: Pixels | None
    ) -> tuple[list[Record], list[int | None]]:
        """Return the records that the frame completes, and the track id of each detection.

        An unreadable frame keeps its record. So does the first of consecutive frames that need
        review, since they may hide a part that has no track.
        """
        records = self.finish_source() if record.source != self._source else []
        self._source = record.source
        if record.detections is None or pixels is None:
            self._flag_for_review(self._tracker.active_tracks, _GAP_REASON)
            self._follows_gap = True
            return [*records, record], []
        tracks = self._tracker.update(record.frame_index, pixels, record.detections)
        self._assign_to_parts(tracks, record.detections)
        self._flag_for_review(tracks, _GAP_REASON * self._follows_gap)
        review_reason = verdict(record.detections[:0], rules=self._object_rules).reason
        self._flag_for_review(tracks, review_reason)
        if review_reason and not self._follows_review:
            frame_verdict = replace(record.verdict, status="review", reason=review_reason)
            records.append(replace(record, verdict=frame_verdict))
        self._follows_gap, self._follows_review = False, bool(review_reason)
        records += self._judge_tracks(self._tracker.pop_ended_tracks())
        return records, [track.track_id for track in tracks]

    def finish_source(self) -> list[Record]:
        """Return the records of the parts that are still in view."""
        records = self._judge_tracks(self._tracker.active_tracks)
        self._reset_tracker()
        return records

    def _reset_tracker(self) -> None:
        self._tracker = ObjectTracker(self._line)
        self._contexts = defaultdict[Track, _TrackContext](_TrackContext)
        self._follows_gap = self._follows_review = False

    def _flag_for_review(self, tracks: Iterable[Track], reason: str) -> None:
        for track in tracks:
            self._contexts[track].review_reason = self._contexts[track].review_reason or reason

    def _assign_to_parts(self, tracks: Sequence[Track], detections: Detections) -> None:
        is_part = np.array([label == self._part_class for label in detections.labels], np.bool_)
        for part_index in np.flatnonzero(is_part).tolist():
            is_inside = is_center_in_region(detections.boxes, detections.boxes[part_index].tolist())
            for index in np.flatnonzero(is_inside & ~is_part).tolist():
                self._contexts[tracks[part_index]].contents[tracks[index]] = None
                self._contexts[tracks[index]].is_on_part = True

    def _judge_tracks(self, tracks: Iterable[Track]) -> list[Record]:
        return [record for track in tracks if (record := self._judge_track(track))]

    def _judge_track(self, track: Track) -> Record | None:
        context = self._contexts.pop(track)
        is_part = track.label == self._part_class or bool(context.contents)
        crossing: Crossing | None = None
        if track.track_id is not None:
            self.object_counts[track.label] += 1
            if track.net_crossing_count:
                crossing = "forward" if track.net_crossing_count > 0 else "backward"
                self.crossing_counts[crossing] += is_part or self._part_class is None
        if context.is_on_part and not is_part:
            return None
        objects = [track, *context.contents]
        detections = self._build_detections(
            (member, member.label) for member in objects if member.track_id is not None
        )
        is_counted_part = is_part and track.track_id is not None
        result = verdict(
            detections, rules=self._part_rules if is_counted_part else self._object_rules
        )
        if result.passed:
            if reason := self._describe_transient_objects(objects):
                result = replace(result, status="review", reason=reason)
            elif track.track_id is None:
                return None
            elif context.review_reason:
                result = replace(result, status="review", reason=context.review_reason)
        assert self._source is not None
        fields = TrackFields(track.track_id, track.label, track.last_frame, crossing)
        return Record(self._source, track.first_frame, result, detections, fields)

    def _describe_transient_objects(self, objects: Sequence[Track]) -> str:
        """Name the detections that were too brief to count, but that could fail the part."""
        labels = [
            label
            for track in objects
            for label in track.label_counts
            if (track.is_transient and (label == self._part_class or track.track_id is not None))
            or not verdict(self._build_detections([(track, label)]), rules=self._object_rules)
        ]
        if not labels:
            return ""
        names = format_list(dict.fromkeys(labels))
        return f"transient: {names} was detected in too few frames. Inspect those frames."

    def _build_detections(self, labeled_tracks: Iterable[tuple[Track, str]]) -> Detections:
        rows = [(*track.best_detections[label], label) for track, label in labeled_tracks]
        rows.sort(key=lambda row: -row[0])
        return Detections(
            np.array([box for _, box, _ in rows], np.float32).reshape(-1, 4),
            np.array([score for score, _, _ in rows], np.float32),
            [label for _, _, label in rows],
            classes=self._classes,
        )
