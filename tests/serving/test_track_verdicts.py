from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from detfs.errors import ConfigError
from detfs.inference.verdicts import Verdict, verdict
from detfs.serving.records import Record
from detfs.serving.track_verdicts import TrackJudge
from detfs.structures import Detections
from detfs.verdict_rules import VerdictRules

CLASSES = ("plate", "screw", "dent")
BLANK = np.zeros((120, 320, 3), np.uint8)
FAIL_ON_DENT = VerdictRules(fail_on=["dent"])


def make_detections(*objects):
    """Each object is (label, left, top, side)."""
    boxes = [(left, top, left + side, top + side) for _, left, top, side in objects]
    return Detections(
        np.array(boxes, np.float32).reshape(-1, 4),
        np.full(len(objects), 0.9, np.float32),
        [label for label, *_ in objects],
        classes=CLASSES,
    )


def judge_frames(frames, rules=FAIL_ON_DENT, images=None, **options):
    """A frame of `None` is unreadable."""
    judge, records = TrackJudge(CLASSES, rules, **options), []
    for index, detections in enumerate(frames):
        result = Verdict("unreadable") if detections is None else verdict(detections, rules=rules)
        record = Record(Path("a.mp4"), index, result, detections)
        records += judge.add_frame(record, images[index] if images else BLANK)[0]
    return judge, records + judge.finish_source()


def list_statuses(records):
    return [(record.track and record.track.track_id, record.verdict.status) for record in records]


@pytest.mark.parametrize("direction", [1, -1])
def test_judge_counts_small_objects_that_move_more_than_their_size(direction):
    texture = np.random.default_rng(0).integers(0, 255, (30, 400, 3), np.uint8)
    scene = cv2.resize(texture, (1600, 120))
    offsets = range(0, 1280, 20)[::direction]
    frames = [
        make_detections(
            *(("screw", x - offset, 50, 14) for x in range(400, 1200, 40) if 0 <= x - offset < 306)
        )
        for offset in offsets
    ]
    images = [np.ascontiguousarray(scene[:, offset : offset + 320]) for offset in offsets]

    judge, records = judge_frames(frames, images=images, line=(160, 0, 160, 120))

    assert judge.object_counts == {"screw": 20}
    assert judge.crossing_counts == {"backward" if direction == 1 else "forward": 20}
    assert list_statuses(records) == [(track_id, "pass") for track_id in range(1, 21)]


@pytest.mark.parametrize(("line", "expected"), [((160, 0, 160, 120), 1), ((160, 0, 160, 20), 0)])
def test_judge_counts_jitter_on_segment_as_one_crossing(line, expected):
    lefts = [120, 128, 136, 142, 138, 142, 138, 144, 150]
    frames = [make_detections(("plate", left, 40, 40)) for left in lefts]

    assert judge_frames(frames, line=line)[0].crossing_counts["forward"] == expected


def test_judge_logs_nothing_when_box_shrinks_out_of_view(caplog):
    leaving = [make_detections(("screw", 10, 10, side)) for side in range(60, 10, -8)]

    judge, _ = judge_frames(leaving + [make_detections(("plate", 200, 10, 50))] * 10)

    assert judge.object_counts == {"screw": 1, "plate": 1} and not caplog.records


def test_judge_keeps_id_across_missed_frames():
    frames = [
        make_detections(*[("dent", 8 * index, 40, 30)] * (index not in (8, 9, 10)))
        for index in range(20)
    ]

    assert list_statuses(judge_frames(frames)[1]) == [(1, "fail")]


@pytest.mark.parametrize(
    ("screw_count", "dent_frames", "expected"),
    [(2, (), "pass"), (1, (), "fail"), (2, (2, 3, 4), "fail"), (2, (2,), "review")],
)
def test_judge_gives_part_one_verdict_from_its_contents(screw_count, dent_frames, expected):
    frames = [
        make_detections(
            ("plate", 3 * index, 10, 100),
            # The screws are never all detected in one frame.
            *[("screw", 3 * index + 10, 20, 20)] * (index < 5),
            *[("screw", 3 * index + 60, 20, 20)] * (index >= 5 and screw_count == 2),
            *[("dent", 3 * index + 40, 70, 20)] * (index in dent_frames),
        )
        for index in range(10)
    ]

    _, records = judge_frames(
        frames, VerdictRules(expected_counts={"screw": 2}), part_class="plate"
    )

    assert list_statuses(records) == [(1, expected)]
    assert records[0].verdict.counts["screw"] == screw_count


def test_judge_reports_brief_defect_without_counting_it():
    frames = [make_detections(("dent", 10, 10, 20), ("screw", 90, 10, 20)), make_detections()]

    judge, records = judge_frames(frames)

    assert list_statuses(records) == [(None, "review")] and not judge.object_counts


def test_judge_never_passes_part_across_unreadable_or_review_frames():
    plate = make_detections(("plate", 10, 10, 50))
    blurred = replace(make_detections(("plate", 10, 10, 50)), review_reason="blur: refocus.")

    assert list_statuses(judge_frames([plate] * 3 + [None])[1]) == [
        (None, "unreadable"),
        (1, "review"),
    ]
    assert list_statuses(judge_frames([None] + [plate] * 3)[1]) == [
        (None, "unreadable"),
        (1, "review"),
    ]
    assert list_statuses(judge_frames([plate, blurred, blurred])[1]) == [
        (None, "review"),
        (1, "review"),
    ]


def test_judge_rejects_expected_counts_without_part_class():
    with pytest.raises(ConfigError, match="`part`"):
        TrackJudge(CLASSES, VerdictRules(expected_counts={"screw": 4}))


@pytest.mark.parametrize(
    ("label", "detected_frames", "expected"),
    [("dent", (8,), [(1, "fail")]), ("screw", (8,), [(1, "review")]), ("screw", (), [])],
)
def test_judge_counts_muted_object_only_if_it_is_detected_once(label, detected_frames, expected):
    objects = [make_detections((label, 120 + 6 * index, 40, 30)) for index in range(10)]
    frames = [
        detections if index in detected_frames else replace(detections[:0], muted=detections)
        for index, detections in enumerate(objects)
    ]

    judge, records = judge_frames(frames, line=(160, 0, 160, 120))

    assert list_statuses([record for record in records if record.track]) == expected
    assert judge.object_counts.total() == judge.crossing_counts["forward"] == len(expected)


def test_judge_ignores_muted_duplicate_of_detection():
    frames = [
        replace(
            make_detections(("dent", left, 40, 30)), muted=make_detections(("screw", 50, 40, 30))
        )
        for left in (50, 55, 50, 55, 50, 55)
    ]

    assert judge_frames(frames)[0].object_counts == {"dent": 1}


def test_judge_keeps_new_track_across_missed_frames():
    frames = [make_detections(*[("dent", 50, 40, 30)] * (index % 5 == 0)) for index in range(11)]

    assert list_statuses(judge_frames(frames)[1]) == [(1, "fail")]
