import io

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from detfs import verdict
from detfs.data.images import save_image
from detfs.ui.annotations import BoxAnnotation
from detfs.ui.app import build_app
from detfs.ui.label_store import AnnotationEdit, LabelStore

FIRST, SECOND = "picture_0.png", "picture_1.png"


@pytest.fixture
def session(good_names, start_session):
    session = start_session()
    session.label_store.apply_edits(dict.fromkeys(good_names, AnnotationEdit(good=True)))
    return session


def create_client(session):
    return TestClient(build_app(session, None), "http://localhost")


def test_good_mark_is_stored_and_removed_by_box(session, good_names, directory, add_box):
    add_box(session, good_names[0], "dent")
    session.label_store.apply_edit(good_names[1], AnnotationEdit(good=False))

    images = LabelStore(directory).labels.images

    assert [(images[name].good, images[name].empty) for name in good_names] == [
        (False, False),
        (False, True),
        (True, True),
    ]


def test_batch_with_one_invalid_edit_changes_nothing(session, add_box):
    add_box(session, SECOND, "dent")
    client, labels = create_client(session), session.label_store.labels

    for name, expected_status in (SECOND, 400), ("absent.png", 404):
        edits = {FIRST: {"good": True}, name: {"good": True}}
        assert client.post("/api/annotations/batch", json=edits).status_code == expected_status

    assert session.label_store.labels is labels


@pytest.mark.parametrize("has_class", [False, True])
def test_page_download_and_predict_agree_on_anomalies_after_train_and_restart(
    session, start_session, load_detector, directory, tmp_path, add_box, train_model, has_class
):
    def check_agreement(session):
        client = create_client(session)
        page = client.get("/api/predictions", params={"name": FIRST}).json()
        served = client.post("/predict", content=(directory / FIRST).read_bytes()).json()
        (path := tmp_path / "model").write_bytes(client.get("/api/model").content)
        downloaded = load_detector(path).predict(directory / FIRST)
        thresholds = page["thresholds"] | {"unknown": 0}
        boxes = [
            row["box"] for row in page["detections"] if row["score"] >= thresholds[row["label"]]
        ]
        assert "unknown" in downloaded.labels
        assert page["verdict"] == served["verdict"] == verdict(downloaded).status
        for actual in boxes, [row["box"] for row in served["detections"]]:
            np.testing.assert_allclose(actual, downloaded.boxes, atol=0.01)
        np.testing.assert_allclose(page["anomaly_map"], 100 * downloaded.anomaly_map, atol=1.01)
        return page["anomaly"]

    if has_class:
        add_box(session, SECOND, "dent")
        session.model_store.set_threshold("dent", 1)
    initial_score = session.predict_image(FIRST)[0].verdict.anomaly
    assert create_client(session).post("/api/anomaly-shift?shift=-2").status_code == 200
    assert check_agreement(session) > initial_score

    train_model(session)
    trained_score = check_agreement(session)
    session = start_session()
    assert check_agreement(session) == pytest.approx(trained_score, abs=1e-4)
    train_model(session)
    assert check_agreement(session) == pytest.approx(trained_score, abs=1e-4)


def test_deleting_last_class_keeps_good_parts(session, add_box, train_model):
    add_box(session, FIRST, "dent")
    train_model(session)

    session.replace_class("dent", None)

    detector = session.preview_store.get_detector()
    assert not detector.classes and detector.detects_anomalies


def test_dark_image_is_listed_under_review_with_reason(session, directory):
    save_image(np.zeros((240, 320, 3), np.uint8), directory / FIRST)
    client = create_client(session)

    page = client.get("/api/predictions", params={"name": FIRST}).json()

    assert page["verdict"] == "review" and page["reason"].startswith("dark")
    assert FIRST in client.get("/api/verdicts?verdict=review").json()["names"]
    assert FIRST not in client.get("/api/verdicts?verdict=pass").json()["names"]
    results = client.post("/api/thumbnail-results", json=[FIRST, "absent.png"]).json()["results"]
    assert list(results) == [FIRST] and results[FIRST][1] == "review"


def test_unknown_groups_omit_regions_that_user_decided(session):
    def list_members():
        return [
            member for group in session.unknown_search.build_groups() for member in group.members
        ]

    session.model_store.set_anomaly_shift(-1)
    session.start_unknown_search()
    session.search_task.join()
    name, box = member = list_members()[0]

    session.label_store.apply_edit(name, AnnotationEdit(add=(BoxAnnotation(box, "rejected"),)))

    assert session.unknown_search.searched_count == 3
    assert member not in list_members()


def test_get_image_crops_box_and_rejects_box_outside_image(session):
    def request_crop(box):
        query = {"name": FIRST, "box": box, "max_size": 64}
        return create_client(session).get("/api/image", params=query)

    assert Image.open(io.BytesIO(request_crop([0, 0, 300, 5]).content)).size == (64, 64)
    for box in [400, 0, 500, 5], ["nan", 0, 5, 5], [9, 9, 1, 1]:
        assert request_crop(box).status_code == 400
