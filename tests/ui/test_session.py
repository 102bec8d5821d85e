import threading

import numpy as np
import pytest
from fastapi.testclient import TestClient

from detfs.training.loop import track_progress
from detfs.ui.app import build_app
from detfs.ui.model_store import ModelStore
from detfs.ui.tasks import TaskStatus

FIRST, SECOND, THIRD = (f"picture_{index}.png" for index in range(3))


def test_page_download_and_predict_agree_before_and_after_restart(
    start_session, load_detector, model_path, directory, tmp_path, add_box, train_model
):
    def collect_results(session):
        client = TestClient(build_app(session, None), "http://localhost")
        page = client.get("/api/predictions", params={"name": FIRST}).json()
        (path := tmp_path / "model").write_bytes(client.get("/api/model").content)
        downloaded = (detector := load_detector(path)).predict(directory / FIRST)
        served = client.post("/predict", content=(directory / FIRST).read_bytes()).json()
        thresholds = page["thresholds"]
        assert thresholds == detector.thresholds and thresholds["burr"] == 0.05
        displayed = [row for row in page["detections"] if row["score"] >= thresholds[row["label"]]]
        assert displayed
        for rows in displayed, served["detections"]:
            assert [row["label"] for row in rows] == downloaded.labels
            np.testing.assert_allclose([row["box"] for row in rows], downloaded.boxes, atol=0.01)
        return displayed, thresholds

    add_box(session := start_session(model_path), FIRST, "dent")
    train_model(session)
    add_box(session, FIRST, "dent", offset=100)
    add_box(session, SECOND, "burr")
    for name in session.classes:
        session.model_store.set_threshold(name, 0.05)

    assert collect_results(session) == collect_results(start_session())


def test_set_threshold_keeps_calibration_of_other_classes(start_session, load_detector, model_path):
    start_session(model_path).model_store.set_threshold("rust", 0.8)

    detector, original = (
        start_session(model_path).preview_store.get_detector(),
        load_detector(model_path),
    )

    assert detector.thresholds == original.thresholds | {"rust": 0.8}
    assert detector.model.calibration_parameters.equal(original.model.calibration_parameters)


@pytest.mark.parametrize(
    ("new_name", "expected_classes", "expected_labels"),
    [
        ("pit", ["pit", "scratch", "rust"], ["pit", "rust"]),
        ("RUST", ["scratch", "rust"], ["rust", "rust"]),
        (None, ["scratch", "rust"], ["rust"]),
    ],
)
def test_replace_class_changes_labels_and_model_across_restart(
    start_session, model_path, new_name, expected_classes, expected_labels, add_box
):
    add_box(session := start_session(model_path), FIRST, "dent")
    add_box(session, FIRST, "rust", offset=100)

    session.replace_class("dent", new_name)

    for get_session in (lambda: session), (lambda: start_session(model_path)):
        current = get_session()
        assert current.classes == current.preview_store.get_detector().classes == expected_classes
        assert current.label_store.get_annotations(FIRST).accepted_labels == expected_labels


def test_training_outcome_survives_restart(start_session, monkeypatch, add_box):
    def raise_error(*_):
        raise OSError("The disk is full.")

    def train_until_stopped(*_):
        for _ in track_progress(iter(int, 1), "learn", 10):
            has_started.set()

    add_box(session := start_session(), FIRST, "dent")
    monkeypatch.setattr(ModelStore, "train_model", raise_error)
    session.start_training()
    session.training_task.join()
    session, has_started = start_session(), threading.Event()
    assert session.model_store.training == TaskStatus("failed", "The disk is full.")

    monkeypatch.setattr(ModelStore, "train_model", train_until_stopped)
    session.start_training()
    has_started.wait()
    assert session.model_store.training.stage == "learn"
    session = start_session()
    assert session.model_store.training.state == "interrupted"

    session.model_store.set_training_status(TaskStatus("running"))  # as a killed server leaves
    assert start_session().model_store.training.state == "interrupted"
