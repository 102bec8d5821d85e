import numpy as np
import pytest
from fastapi.testclient import TestClient

from detfs import Detections, dataset_from_memory
from detfs.evaluation.decisions import compute_decisions
from detfs.ui.app import build_app
from detfs.ui.cross_validation import MAX_FOLD_COUNT
from detfs.ui.label_store import AnnotationEdit
from detfs.ui.prefetching import Prefetcher
from detfs.ui.quality import MIN_RELIABLE_COUNT, summarize_decisions

FIRST, SECOND, THIRD = NAMES = [f"picture_{index}.png" for index in range(3)]


@pytest.fixture
def session(start_session, monkeypatch):
    monkeypatch.setattr(Prefetcher, "iter_steps", lambda _: iter(()))
    return start_session()


def finish_measurement(session):
    list(session.quality_meter.iter_updates(session.preview_store.update_preview()))
    quality = session.measure_quality()
    assert not quality.pending_count
    return quality


def test_measure_quality_omits_incomplete_images_and_only_support(session, add_box):
    add_box(session, FIRST, "dent", complete=True)
    add_box(session, SECOND, "dent", complete=True, held_out=True)
    add_box(session, THIRD, "dent", held_out=True)
    session.model_store.set_threshold("dent", 1)
    assert session.measure_quality().pending_count == 2

    quality = finish_measurement(session)

    assert (quality.unseen_count, quality.left_out_count, quality.omitted_count) == (1, 0, 1)
    assert quality.classes[0].misses == [SECOND]


def test_measure_quality_predicts_each_support_by_model_without_it(session, add_box):
    for name, label in zip(NAMES, ["dent", "dent", "burr"], strict=True):
        add_box(session, name, label, complete=True)
    error_counts = []

    for threshold in 0.05, 1:
        for name in session.classes:
            session.model_store.set_threshold(name, threshold)
        quality = finish_measurement(session)
        rows = {row.name: row for row in quality.classes}
        error_counts.append(len(rows["dent"].false_alarms))

    assert (quality.left_out_count, quality.is_finetuning_omitted) == (3, False)
    assert error_counts[0] > error_counts[1] == 0
    assert rows["burr"].misses == [THIRD]
    assert session.quality_meter.cross_validator.update_count == 3
    session.model_store.set_threshold("burr", 0.05)
    client = TestClient(build_app(session, None), "http://localhost")
    for left_out in False, True:
        page = client.get("/api/predictions", params={"name": THIRD, "left_out": left_out}).json()
        assert page["is_left_out"] == left_out
        assert ("burr" in [row["label"] for row in page["detections"]]) != left_out
    preview = session.preview_store.preview
    for fold in session.quality_meter.cross_validator.plan_folds(
        preview, preview.inputs.base, NAMES
    ):
        assert fold.inputs.image_names == set(NAMES) - set(fold.names)


def test_measure_quality_after_train_uses_folds_only_without_held_out_images(
    session, add_box, train_model
):
    for name in FIRST, SECOND:
        add_box(session, name, "dent", complete=True)
    train_model(session)

    quality = finish_measurement(session)
    assert (quality.left_out_count, quality.is_finetuning_omitted) == (2, True)

    add_box(session, THIRD, "dent", complete=True, held_out=True)
    quality = finish_measurement(session)
    assert (quality.unseen_count, quality.left_out_count, quality.omitted_count) == (1, 0, 2)


def test_measure_quality_skips_folds_with_enough_held_out_labels(session, add_box, directory):
    for index in range(MIN_RELIABLE_COUNT):
        name = session.scanner.add_image(f"{index}.png", (directory / THIRD).read_bytes())
        add_box(session, name, "dent", complete=True, held_out=True)
    for name in FIRST, SECOND:
        add_box(session, name, "dent", complete=True)

    quality = finish_measurement(session)

    assert (quality.unseen_count, quality.left_out_count) == (MIN_RELIABLE_COUNT, 0)


def test_plan_folds_groups_many_images(session, directory):
    data = (directory / FIRST).read_bytes()
    names = [session.scanner.add_image(f"{index}.png", data) for index in range(25)]
    session.label_store.apply_edits(dict.fromkeys(names, AnnotationEdit(good=True)))
    preview = session.preview_store.preview

    folds = session.quality_meter.cross_validator.plan_folds(preview, preview.inputs.base, names)

    assert len(folds) == MAX_FOLD_COUNT
    assert sorted(name for fold in folds for name in fold.names) == sorted(names)


def test_summarize_decisions_counts_errors_by_class_and_image():
    left, right = [0, 0, 9, 9], [20, 0, 29, 9]

    def decide_image(labels, boxes, review_reason=None):
        image = np.zeros((40, 40, 3), np.uint8)
        ground_truth = dataset_from_memory([image], [[left] * len(labels)], [labels])
        columns = np.float32(boxes).reshape(-1, 4), np.ones(len(boxes), "f4"), ["dent"] * len(boxes)
        detections = Detections(*columns, review_reason=review_reason)
        return compute_decisions(ground_truth, [detections], {"dent": 0})

    decisions = {
        "a": decide_image(["dent"], [left, right]),
        "b": decide_image(["burr"], []),
        "c": decide_image([], [left]),
        "d": decide_image([], [], "dark"),
    }

    quality = summarize_decisions(decisions, ["dent"])

    dent, burr = quality.classes
    assert (dent.found_count, dent.misses, dent.false_alarms) == (1, [], ["a", "c"])
    assert (burr.is_learned, burr.misses) == (False, ["b"])
    assert (quality.escapes, quality.false_rejects, quality.reviews) == (["b"], ["c"], ["d"])
