import logging

import pytest

from detfs.ui import predictions, preview
from detfs.ui.annotations import BoxAnnotation
from detfs.ui.label_store import AnnotationEdit
from detfs.ui.prefetching import Prefetcher

FIRST, SECOND, THIRD = (f"picture_{index}.png" for index in range(3))


@pytest.fixture
def session(start_session, monkeypatch):
    """Without prefetching, so that each call comes from the test."""
    monkeypatch.setattr(Prefetcher, "iter_steps", lambda _: iter(()))
    return start_session()


@pytest.fixture
def record_calls(monkeypatch):
    def record(module, name):
        function, calls = getattr(module, name), []

        def call_function(*arguments, **options):
            calls.append(arguments)
            return function(*arguments, **options)

        monkeypatch.setattr(module, name, call_function)
        return calls

    return record


def test_predict_image_logs_no_advice(session, add_box, caplog):
    caplog.set_level(logging.INFO)
    box = BoxAnnotation((10, 10, 300, 14), "accepted", "dent")
    session.label_store.apply_edit(FIRST, AnnotationEdit(add=(box,)))
    session.label_store.apply_edit(SECOND, AnnotationEdit(good=True))

    model = session.predict_image(FIRST)[1].model

    assert model.detects_anomalies and not model.support_scores["dent"].any()
    assert not caplog.text


def test_update_preview_solves_only_for_new_supports(session, add_box, record_calls):
    learn_calls = record_calls(preview, "learn")
    descriptor_calls = record_calls(preview, "compute_descriptor")
    for name in FIRST, SECOND:
        add_box(session, name, "dent")
        session.predict_image(name)

    (box,) = session.label_store.get_annotations(FIRST).annotations
    for edit in AnnotationEdit(remove=(box,)), AnnotationEdit(add=(box,)):  # an edit, and its undo
        session.label_store.apply_edit(FIRST, edit)
        session.predict_image(FIRST)
    add_box(session, THIRD, "dent", held_out=True)
    session.label_store.add_class("rust", "#123456")
    model = session.preview_store.get_detector().model

    assert (len(learn_calls), len(descriptor_calls)) == (3, 2)
    assert len(model.image_statistics.measurements) == 2
    assert model.settings == session.model_store.base.model.settings


def test_threshold_change_does_not_run_model(session, add_box, record_calls):
    add_box(session, FIRST, "dent")
    calls, counts = record_calls(predictions, "detect_tiles"), []

    for threshold in 0.05, 1:
        session.model_store.set_threshold("dent", threshold)
        counts.append(len(session.predict_image(FIRST)[0].detections))

    assert counts[0] > counts[1] == 0 and len(calls) == 1


def test_unreadable_image_has_verdict_and_is_never_suggested(session, add_box, directory):
    add_box(session, FIRST, "dent")
    (directory / SECOND).write_bytes(b"text")

    assert session.predict_image(SECOND)[0].verdict.status == "unreadable"
    assert session.suggest_next_image(FIRST) == THIRD
    assert session.suggest_next_image(THIRD) is None
