"""The page in Chromium, against a server in this process."""

import os
import re
import shutil
import socket
import threading
import zipfile

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from detfs.training.loop import track_progress
from detfs.ui.annotations import BoxAnnotation
from detfs.ui.app import build_app
from detfs.ui.label_store import AnnotationEdit
from detfs.ui.model_store import ModelStore

CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
TIMEOUT_MS = 300_000
IMAGE_WIDTH = 320
FIRST, SECOND = "picture_0.png", "picture_1.png"
BOX = (40, 40, 100, 90)
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


class LabelingPage:
    def __init__(self, page, session):
        self.page, self.session = page, session

    def to_screen_point(self, x, y):
        bounds = self.page.locator("#stage img").bounding_box()
        zoom = bounds["width"] / IMAGE_WIDTH
        return bounds["x"] + x * zoom, bounds["y"] + y * zoom

    def drag_pointer(self, start, end, key=None):
        """Press `key` before the button is released."""
        self.page.mouse.move(*self.to_screen_point(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_screen_point(*end), steps=2)
        if key:
            self.page.keyboard.press(key)
        self.page.mouse.up()

    def click_point(self, x, y):
        self.page.mouse.click(*self.to_screen_point(x, y))

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def submit_class_name(self, name):
        self.page.get_by_label("Class name").fill(name)
        self.press_keys("Enter")
        expect(self.page.locator("#classes .class", has_text=name)).to_have_count(1)

    def wait_until_idle(self):
        """Wait for the commands so far, by queueing one whose effect is visible."""
        button = self.page.locator("#hold-out")
        for is_pressed in "true", "false":
            self.press_keys("h")
            expect(button).to_have_attribute("aria-pressed", is_pressed)

    def wait_for_objects(self, *expected):
        """Each of `expected` is (label, box)."""
        self.wait_until_idle()
        objects = self.session.label_store.get_annotations(FIRST).objects
        assert [(box.label, box.box) for box in objects] == [
            (label, pytest.approx(box, abs=0.6)) for label, box in expected
        ]


@pytest.fixture
def open_page(browser, start_session, model_path):
    """Opens the first image. The tiny model's classes all have the `threshold`."""
    context = browser.new_context(viewport={"width": 1280, "height": 760}, has_touch=True)
    context.set_default_timeout(TIMEOUT_MS)
    servers, errors = [], []

    def open_with(*boxes, threshold=1, model=model_path):
        session = start_session(model)
        for name in session.classes:
            session.model_store.set_threshold(name, threshold)
        for box in boxes:
            edit = AnnotationEdit(add=(BoxAnnotation(box, "accepted", "dent"),))
            session.label_store.apply_edit(FIRST, edit)
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server = uvicorn.Server(
            uvicorn.Config(build_app(session, None), log_config=None, ws="none")
        )
        servers.append((server, threading.Thread(target=server.run, args=[[listener]])))
        servers[-1][1].start()
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        page.on("request", lambda request: url in request.url or errors.append(request.url))
        page.goto(url)
        expect(page.locator("#stage img")).to_be_visible()
        expect(page.locator("#count")).not_to_have_text("…")
        return LabelingPage(page, session), page

    yield open_with
    context.close()
    for server, thread in servers:
        server.should_exit = True
        thread.join()
    assert not errors


def test_first_box_is_named_trained_and_downloaded(open_page, load_detector, tmp_path):
    (labeling, page), name = open_page(model=None), "<i>rust</i>"

    labeling.drag_pointer(BOX[:2], BOX[2:])
    labeling.submit_class_name(name)
    labeling.wait_for_objects((name, BOX))
    page.get_by_label(f"Threshold of {name}").fill("0.6")
    page.locator("#train").click()
    expect(page.locator("#training")).to_contain_text("Trained")
    page.reload()

    expect(page.locator("#training")).to_contain_text("Trained")
    expect(page.locator("#classes output")).to_have_text("0.60")
    for download_type in "model", "labels":
        page.get_by_text("Download", exact=True).click()
        with page.expect_download() as download:
            page.locator(f"[data-download={download_type}]").click()
        download.value.save_as(tmp_path / download_type)
    assert load_detector(tmp_path / "model").thresholds == {name: 0.6}
    with zipfile.ZipFile(tmp_path / "labels") as archive:
        assert FIRST in archive.namelist()


def test_drag_resizes_moves_and_is_cancelled_by_escape(open_page):
    labeling, _ = open_page(BOX)

    labeling.drag_pointer((100, 50), (120, 52))  # the edge of an unselected box
    labeling.wait_for_objects(("dent", (40, 40, 120, 90)))
    labeling.drag_pointer((110, 60), (5, 60))  # against the image's edge
    labeling.wait_for_objects(("dent", (0, 40, 80, 90)))
    labeling.drag_pointer((200, 100), (250, 150), key="Escape")
    labeling.drag_pointer((200, 100), (250, 100.5))  # a sliver
    labeling.press_keys("Shift+ArrowRight", "Shift+ArrowRight", "Shift+Alt+ArrowDown")
    labeling.wait_for_objects(("dent", (2, 40, 82, 91)))


def test_selecting_class_relabels_no_box(open_page):
    labeling, page = open_page(BOX)
    labeling.click_point(60, 60)

    labeling.press_keys("2")
    page.locator("#new-class").click()
    labeling.submit_class_name("burr")
    labeling.wait_for_objects(("dent", BOX))

    labeling.press_keys("Shift+Digit3")
    labeling.wait_for_objects(("rust", BOX))
    page.reload()
    expect(page.locator("#classes .class")).to_have_count(4)


def test_double_click_decides_one_box_and_keys_only_boxes_in_view(open_page):
    labeling, page = open_page(threshold=0.05)
    label_store = labeling.session.label_store

    for box_count, button in enumerate(["#reject", "#accept"], start=1):
        labeling.press_keys("Escape", "ArrowUp")
        page.locator(button).click()
        expect(page.locator("#stage :is(.accepted, .rejected)")).to_have_count(box_count)
        expect(page.locator("#stage .unreviewed.selected")).to_have_count(1)
        page.locator(button).dispatch_event("click", {"detail": 2})
        labeling.wait_until_idle()
        assert len(label_store.get_annotations(FIRST).annotations) == box_count

    labeling.press_keys(*"+" * 9, "Shift+A", "a")  # No box fits in the view.
    labeling.wait_until_idle()
    assert len(label_store.get_annotations(FIRST).annotations) == 2


def test_finish_image_needs_every_prediction_in_view_and_is_one_undo_step(open_page):
    labeling, page = open_page(threshold=0.05)
    label_store = labeling.session.label_store

    labeling.press_keys(*"+" * 9, "d")
    labeling.wait_for_objects()
    labeling.press_keys("d")

    expect(page.locator("#name")).to_have_text(SECOND)
    image = label_store.get_annotations(FIRST)
    assert image.complete and image.objects
    labeling.press_keys("Control+z")
    expect(page.locator("#redo")).to_be_enabled()
    assert not label_store.labels.images


def test_undo_is_retained_while_server_is_unreachable(open_page):
    labeling, page = open_page()
    for left in 10, 110:
        labeling.drag_pointer((left, 10), (left + 40, 50))
    expect(page.locator("#stage .accepted")).to_have_count(2)

    page.route("**/api/**", lambda route: route.abort())
    labeling.press_keys("Control+z")
    expect(page.locator("#saved")).to_have_text("Not saved")
    page.unroute("**/api/**")
    labeling.press_keys("Control+z")
    expect(page.locator("#stage .accepted")).to_have_count(1)

    assert labeling.session.label_store.get_annotations(FIRST).objects[0].box[0] < 50
    labeling.press_keys("Control+y")
    expect(page.locator("#stage .accepted")).to_have_count(2)


def test_double_click_on_train_does_not_cancel(open_page, monkeypatch):
    def train_until_stopped(*_):
        for _ in track_progress(iter(lambda: threading.Event().wait(0.05), True), "learn", 10**6):
            pass

    monkeypatch.setattr(ModelStore, "train_model", train_until_stopped)
    _, page = open_page(BOX)

    page.locator("#train").dblclick(delay=200)
    expect(page.locator("#training")).to_have_text(re.compile(r"fine-tuning, 0%, \d+ min left"))

    page.locator("#cancel").click()
    expect(page.locator("#training")).to_have_text("Training was cancelled.")


def test_touch_draws_and_pinch_zoom_survives_resize(open_page):
    labeling, page = open_page()
    devtools, image = page.context.new_cdp_session(page), page.locator("#stage img")

    def perform_gesture(*steps):
        for event_type, points in zip(
            ("touchStart", "touchMove", "touchEnd"), (*steps, []), strict=True
        ):
            touches = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(points)]
            devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touches})

    perform_gesture([labeling.to_screen_point(*BOX[:2])], [labeling.to_screen_point(*BOX[2:])])
    expect(page.locator("#stage .accepted")).to_have_count(1)
    expected_width = pytest.approx(2 * image.bounding_box()["width"], abs=1)
    perform_gesture([(550, 400), (650, 400)], [(500, 400), (700, 400)])
    page.set_viewport_size({"width": 1100, "height": 700})

    labeling.wait_for_objects(("dent", BOX))
    assert image.bounding_box()["width"] == expected_width


def test_class_is_renamed_recolored_and_deleted(open_page):
    labeling, page = open_page(BOX)

    page.get_by_label("Edit dent").click()
    page.get_by_label("Color").fill("#123456")
    labeling.submit_class_name("pit")
    expect(page.locator("#stage .accepted")).to_have_attribute("color", "#123456")
    labeling.wait_for_objects(("pit", BOX))

    page.get_by_label("Edit pit").click()
    page.get_by_text("Delete class").click()
    expect(page.locator("#classes .class")).to_have_count(2)
    labeling.wait_for_objects()


def test_image_list_filters_and_accepts_dropped_image(open_page, directory):
    _, page = open_page(BOX)
    thumbnails, name = page.locator("#images button"), "new <b>&#.png"
    drop_file = """([name, bytes]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""

    page.evaluate(drop_file, [name, list((directory / FIRST).read_bytes())])
    expect(page.locator("#name")).to_have_text(name)
    shutil.copy(directory / FIRST, directory / "copied.png")
    expect(thumbnails).to_have_count(5)

    page.get_by_label("Search names").fill("PICTURE")
    expect(thumbnails).to_have_count(3)
    page.get_by_label("Filter by state").select_option("begun")
    expect(thumbnails).to_have_text([FIRST])
    page.get_by_label("Filter by class").select_option("rust")
    expect(thumbnails).to_have_count(0)


def test_quality_follows_threshold_and_opens_mistakes(open_page):
    labeling, page = open_page()
    labeling.press_keys("e", "h")
    false_rejects = page.get_by_label("False rejects")
    expect(false_rejects).to_have_text("0")
    labeling.press_keys("ArrowRight")
    expect(page.locator("#name")).to_have_text(SECOND)

    for name in labeling.session.classes:
        page.get_by_label(f"Threshold of {name}").fill("0.05")

    expect(false_rejects).to_have_text("1")
    expect(page.locator("#quality-advice")).to_contain_text("Too few labels")
    false_rejects.click()
    expect(page.locator("#name")).to_have_text(FIRST)
    expect(page.locator("#images button")).to_have_count(1)


def test_unknown_region_is_saved_only_under_name_that_user_types(open_page, good_names):
    labeling, page = open_page(model=None)
    labeling.session.model_store.set_anomaly_shift(-1)
    label_store = labeling.session.label_store
    label_store.add_class("other")
    expect(page.locator("#images button")).to_have_count(3 + len(good_names))

    page.get_by_label("Search names").fill("good")
    page.get_by_text(f"Mark {len(good_names)} as good parts").click()
    expect(page.locator("#verdict")).to_have_text(re.compile("fail|review"))
    expect(page.locator("#stage canvas")).to_be_visible()
    labeling.press_keys("m", "Shift+A", "ArrowDown", "a")
    expect(page.locator("#stage canvas")).to_be_hidden()
    labeling.submit_class_name("burr")

    expect(page.locator("#stage .accepted")).to_have_count(1)
    assert label_store.get_annotations(FIRST).accepted_labels == ["burr"]
    labeling.press_keys("Control+z", "Control+z")
    expect(page.locator("#images .good")).to_have_count(0)
    expect(page.locator("#verdict")).to_be_hidden()


def test_group_of_unknowns_is_named_except_for_unchecked_crops(open_page, good_names):
    labeling, page = open_page(model=None)
    label_store = labeling.session.label_store
    labeling.session.model_store.set_anomaly_shift(-1)
    label_store.apply_edits(dict.fromkeys(good_names, AnnotationEdit(good=True)))

    page.locator("#unknowns").click()
    group = page.locator("#unknown-groups form").first
    group.get_by_role("checkbox").first.uncheck()
    expected_count = group.get_by_role("checkbox").count() - 1
    group.get_by_label("Group name").fill("<b>burr")
    labeling.press_keys("Enter")
    expect(group).to_have_text(f"Labeled {expected_count} as <b>burr.")
    expect(page.locator("#unknown-groups form").nth(1).get_by_role("checkbox")).to_have_count(1)

    images = label_store.labels.images.values()
    assert [label for i in images for label in i.accepted_labels] == ["<b>burr"] * expected_count
    labeling.press_keys("Escape", "Control+z")
    expect(page.locator("#classes .class .muted")).to_have_text("0")


def test_quick_edits_are_saved_while_prediction_request_is_open(open_page):
    labeling, page = open_page(BOX)
    labeling.click_point(60, 60)

    with labeling.session.preview_store.lock:
        labeling.press_keys(*["Shift+ArrowRight"] * 8)  # more than the browser's connections
        labeling.wait_for_objects(("dent", (48, 40, 108, 90)))
        expect(page.locator("#predicting")).to_be_visible()

    expect(page.locator("#predicting")).to_be_hidden()
