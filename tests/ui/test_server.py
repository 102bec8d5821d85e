import json
import mimetypes
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from fastapi.testclient import TestClient

from detfs import Detector, read_dataset
from detfs.cli.main import main
from detfs.io.dataset_writer import write_dataset
from detfs.metrics.iou import compute_pairwise_iou
from detfs.serving.access_control import MAX_REQUEST_BYTES
from detfs.serving.prediction_routes import ErrorResponse, PredictResponse
from detfs.ui.annotations import BoxAnnotation
from detfs.ui.app import build_app
from detfs.ui.label_store import LABELS_FILE_NAME, AnnotationEdit, LabelStore
from detfs.ui.model_store import MODEL_FILE_NAME

FIRST, SECOND = "JPEGImages/picture_0.png", "JPEGImages/picture_1.png"
TOKEN = "a-token-of-some-length"


def make_annotation(box, state="accepted", label="dent"):
    return {"box": box, "state": state, "label": None if state == "rejected" else label}


@pytest.fixture
def directory(make_dataset, tmp_path):
    write_dataset(make_dataset(3), tmp_path / "plates", "voc")
    return (tmp_path / "plates").resolve()


@pytest.fixture
def start_server(model_path, start_session, directory):
    with ExitStack() as stack:

        def start(token=None, effort=0.02, import_labels=False):
            if not import_labels:
                shutil.rmtree(directory / "ImageSets", ignore_errors=True)
                shutil.rmtree(directory / "Annotations", ignore_errors=True)
            app = build_app(start_session(model_path, effort=effort), token)
            return stack.enter_context(TestClient(app, "http://localhost:8420"))

        yield start


def post_edit(client, name=FIRST, **edit):
    return client.post("/api/annotations", params={"name": name}, json=edit)


def wait_for_training(client):
    while (training := client.get("/api/status").json()["training"])["state"] == "running":
        time.sleep(0.05)
    return training["state"]


def test_edit_is_saved_immediately_and_only_accepted_boxes_are_ground_truth(
    start_server, directory
):
    annotations = [
        make_annotation([10, 10, 50, 50], label=" Odd  <b> "),
        make_annotation([60, 60, 90, 90], "rejected"),
    ]
    client = start_server()

    unreviewed = make_annotation([100, 100, 400, 150], "unreviewed")
    saved = post_edit(client, add=[*annotations, unreviewed]).json()
    post_edit(client, SECOND, add=annotations[1:])

    first, second = (dataset := read_dataset(directory / LABELS_FILE_NAME)).images
    assert dataset.classes == ["Odd <b>", "dent"] and first.boxes.tolist() == [[10, 10, 50, 50]]
    assert saved["annotations"][2]["box"] == [100, 100, 320, 150]
    assert second.rejected_boxes.tolist() == first.rejected_boxes.tolist() == [[60, 60, 90, 90]]
    reloaded = start_server().get("/api/annotations", params={"name": FIRST}).json()
    assert sorted(map(str, reloaded["annotations"])) == sorted(map(str, saved["annotations"]))


def test_image_is_background_only_when_marked_empty(start_server, directory):
    client, box = start_server(), make_annotation([10, 10, 50, 50])
    post_edit(client, add=[box])
    assert post_edit(client, empty=True).status_code == 400

    post_edit(client, remove=[box])
    post_edit(client, SECOND, empty=True)

    assert [
        image["file_name"]
        for image in json.loads((directory / LABELS_FILE_NAME).read_text())["images"]
    ] == [SECOND]


def test_concurrent_edits_merge_and_stale_edit_returns_409(start_server):
    client, boxes = (
        start_server(),
        [make_annotation([offset, offset, offset + 20, offset + 20]) for offset in range(16)],
    )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda box: post_edit(client, add=[box]), boxes))
    post_edit(client, remove=boxes[:1])

    assert (
        post_edit(client, remove=boxes[:1], add=[make_annotation([1, 1, 9, 9])]).status_code == 409
    )
    assert len(client.get("/api/annotations", params={"name": FIRST}).json()["annotations"]) == 15


def test_import_dataset_loads_labels_without_modifying_their_files(start_server, directory):
    before = {file: file.read_bytes() for file in directory.rglob("*.xml")}

    post_edit(start_server(import_labels=True), add=[make_annotation([1, 1, 9, 9], label="DENT")])

    assert read_dataset(directory / LABELS_FILE_NAME).count_boxes_per_class().tolist() == [4, 3, 3]
    assert {file: file.read_bytes() for file in directory.rglob("*.xml")} == before


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://localhost:9"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "rebound.test:8420"},
    ],
)
def test_cross_origin_requests_return_403(start_server, directory, headers):
    client = start_server()
    client.headers.update(headers)

    assert client.get("/api/image", params={"name": FIRST}).status_code == 403
    assert (
        post_edit(client, empty=True).status_code == 403
        and not (directory / LABELS_FILE_NAME).exists()
    )


def test_files_outside_directory_return_404(start_server, directory):
    (outside := directory.parent / "secret.png").write_bytes((directory / FIRST).read_bytes())
    (directory / "link.png").symlink_to(outside)
    client = start_server(import_labels=True)
    (directory / SECOND).unlink()
    (directory / SECOND).symlink_to(outside)

    for name in ("../secret.png", str(outside), "link.png", SECOND, "Annotations/picture_0.xml"):
        assert client.get("/api/image", params={"name": name}).status_code == 404
    assert client.get("/%2e%2e/app.py").status_code == 404


def test_requests_without_configured_token_return_401(start_server):
    client = start_server(TOKEN)

    assert client.get("/").status_code == client.get("/?token=guessed").status_code == 401
    assert (
        client.get("/api/status", headers={"authorization": f"Bearer {TOKEN}"}).status_code == 200
    )
    assert client.get(f"/?token={TOKEN}").url.query == b""
    assert client.get("/api/status").status_code == 200


def test_post_predict_rejects_invalid_or_oversized_upload(start_server):
    client = start_server()
    headers = {"content-length": str(MAX_REQUEST_BYTES + 1)}

    assert (
        "not a supported image format" in client.post("/predict", content=b"text").json()["detail"]
    )
    assert client.post("/predict", content=b"text", headers=headers).status_code == 413
    chunks = iter([bytes(MAX_REQUEST_BYTES // 2 + 1)] * 2)
    assert client.post("/predict", content=chunks).status_code == 413
    assert list(client.get("/openapi.json").json()["paths"]) == ["/predict"]
    assert "http" not in client.get("/docs").text


def test_api_page_documents_errors_and_has_valid_example(start_server):
    client = start_server()
    schema = client.get("/openapi.json").json()
    documented = schema["paths"]["/predict"]["post"]["responses"]

    (example,) = schema["components"]["schemas"]["PredictResponse"]["examples"]

    response = PredictResponse(**example)
    assert response.counts == Counter(detection.label for detection in response.detections)
    assert response.passed == (response.verdict == "pass")
    for query in "", "?threshold=2", "?threshold=0.1&threshold=0.2":
        error = client.post(f"/predict{query}", content=b"text")
        assert "ErrorResponse" in str(documented[str(error.status_code)])
        ErrorResponse(**error.json())


def test_post_predict_serves_concurrent_clients_during_training(
    start_server, directory, load_detector, tmp_path
):
    client, files = start_server(effort=5), sorted(directory.rglob("*.png")) * 8
    post_edit(client, add=[make_annotation([10, 10, 50, 50], label="new")])
    (downloaded_path := tmp_path / "model").write_bytes(client.get("/api/model").content)
    assert client.post("/api/train").status_code == 200

    def post_image(index):
        data = files[index].read_bytes()
        body = {"files": {"file": data}} if index % 2 else {"content": data}
        return client.post("/predict?threshold=0.05", **body).json()["detections"]

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(post_image, range(len(files))))

    assert client.post("/api/train").status_code == 409
    client.post("/api/cancel")
    assert wait_for_training(client) == "cancelled" and not (directory / MODEL_FILE_NAME).exists()
    for records, expected in zip(
        responses, load_detector(downloaded_path).stream(files, threshold=0.05), strict=True
    ):
        assert len(expected) and [record["label"] for record in records] == expected.labels
        np.testing.assert_allclose([record["box"] for record in records], expected.boxes, atol=0.01)


@pytest.mark.parametrize("finetune", [False, True])
def test_rejected_box_is_learned_as_background(tiny_model, directory, make_dataset, finetune):
    plate, label_store = make_dataset(1).images[0], LabelStore(directory)
    label_store.set_image_paths({FIRST: directory / FIRST})

    def add_box(box, state):
        annotation = BoxAnnotation(tuple(box.tolist()), state, "dent")
        label_store.apply_edit(FIRST, AnnotationEdit(add=(annotation,)))

    add_box(plate.boxes[1], "accepted")

    def learn_and_predict():
        detector = Detector.load(tiny_model, overrides=["learn.effort=0.02", "learn.tokens=100"])
        detector.learn(directory / LABELS_FILE_NAME, only_new=True, finetune=finetune)
        return detector.predict(plate.source, threshold=0)

    before = learn_and_predict()
    false_positive = before[compute_pairwise_iou(before.boxes, plate.boxes[1:2])[:, 0] == 0][:1]
    add_box(false_positive.boxes[0], "rejected")

    after = learn_and_predict()
    assert (
        after.scores[compute_pairwise_iou(after.boxes, false_positive.boxes)[:, 0] > 0.7].max(
            initial=0
        )
        < false_positive.scores[0] / 2
    )


def test_ui_rejects_file_or_directory_without_images(directory, capsys):
    assert (
        main(["ui", str(directory / FIRST)])
        == main(["ui", str(directory / "Annotations"), "--port=0"])
        == 1
    )

    errors = capsys.readouterr().err
    assert "is not a directory" in errors and "no images in this directory" in errors


def test_ui_command_opens_model_and_renames_imported_class(model_path, directory, monkeypatch):
    statuses = []

    def run_http_server(app, listener):
        with TestClient(app, "http://localhost") as client:
            statuses.append(client.get("/api/status").json())

    monkeypatch.setattr("detfs.cli.ui.run_http_server", run_http_server)
    options = ["--port=0", "--no-browser", "--model", str(model_path), "--rename", "rust=stain"]

    assert main(["ui", str(directory), *options]) == 0

    box_counts = {row["name"]: row["boxes"] for row in statuses[0]["classes"]}
    assert box_counts == {"dent": 3, "scratch": 3, "rust": 0, "stain": 3}


def test_edit_from_tab_of_other_directory_returns_412(start_server, directory):
    client = start_server()

    def post_with_id(directory_id):
        query = {"name": FIRST, "directory_id": directory_id}
        return client.post("/api/annotations", params=query, json={"empty": True})

    assert post_with_id("other").status_code == 412 and not (directory / LABELS_FILE_NAME).exists()
    assert post_with_id(client.get("/api/directory").json()["id"]).status_code == 200


def test_scripts_are_javascript_despite_system_media_type(start_server):
    mimetypes.add_type("text/plain", ".js")

    assert start_server().get("/app.js").headers["content-type"].startswith("text/javascript")


def test_upload_replaces_no_file_and_rejects_other_paths(start_server, directory):
    client, data = start_server(), (directory / FIRST).read_bytes()

    def upload(file_name, content=data):
        return client.post("/api/images", params={"file_name": file_name}, content=content)

    assert [upload("a.png").json()["name"] for _ in range(2)] == ["a.png", "a.new.png"]
    for response in upload("../a.png"), upload(LABELS_FILE_NAME), upload("b.png", b"text"):
        assert response.status_code == 400
    assert len(client.get("/api/images").json()["images"]) == 5
