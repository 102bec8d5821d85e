"""The CPU time of the page's requests in a large directory, with and without labels.

The images are small, and no timed request runs the model, so the time is that of the bookkeeping.
The browser's rows are the time of its main thread. They need Playwright and `chromium`.
"""

import argparse
import json
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urljoin

import numpy as np
import uvicorn
from fastapi import FastAPI
from fastapi.testclient import TestClient
from playwright.sync_api import sync_playwright
from tables import Table

from detfs import Detector
from detfs.data.images import save_image
from detfs.ui.app import build_app
from detfs.ui.label_import import LABELS_FILE_NAME, ImportOptions
from detfs.ui.session import open_session

IMAGE_SIZE = (64, 48)
BOXES_PER_IMAGE = 5
REPEAT_COUNT = 5


def write_directory(directory: Path, image_count: int, labeled_count: int) -> list[str]:
    names = [f"{index:06}.png" for index in range(image_count)]
    save_image(np.zeros((*IMAGE_SIZE[::-1], 3), np.uint8), directory / names[0])
    content = (directory / names[0]).read_bytes()
    for name in names:
        (directory / name).write_bytes(content)
    size = dict(zip(("width", "height"), IMAGE_SIZE, strict=True))
    labels = {
        "categories": [{"id": index, "name": f"class {index}"} for index in range(BOXES_PER_IMAGE)],
        "images": [{"id": i, "file_name": names[i], **size} for i in range(labeled_count)],
        "annotations": [
            {"image_id": image_id, "category_id": index, "bbox": [10 * index, 5, 9, 9]}
            for image_id in range(labeled_count)
            for index in range(BOXES_PER_IMAGE)
        ],
    }
    if labeled_count:
        (directory / LABELS_FILE_NAME).write_text(json.dumps(labels))
    return names


def measure_milliseconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return 1000 * (time.process_time() - start)


def measure_browser(app: FastAPI, image_count: int) -> dict[str, float]:
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        (page := browser.new_page()).set_default_timeout(300_000)
        page.goto(url := f"http://127.0.0.1:{listener.getsockname()[1]}/style.css")
        devtools, milliseconds = page.context.new_cdp_session(page), {}
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def read_thread_time() -> float:
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            return 1000.0 * float(next(m["value"] for m in metrics if m["name"] == "ThreadTime"))

        last_name = f"{image_count - 1:06}.png"
        scroll = "document.getElementById('image-scroller').scrollTop = 1e9"
        steps: list[tuple[str, Callable[[], object], str]] = [
            ("loading the page", lambda: page.goto(urljoin(url, "/")), "000000.png"),
            ("scrolling to the end", lambda: page.evaluate(scroll), last_name),
            ("a search", lambda: page.get_by_label("Search names").fill("00001"), "000010.png"),
        ]
        for step, perform_action, expected_name in steps:
            start = read_thread_time()
            perform_action()
            page.locator("#images").get_by_title(expected_name).wait_for()
            milliseconds[f"Browser: {step}"] = read_thread_time() - start
    server.should_exit = True
    thread.join()
    return milliseconds


def measure_requests(detector: Detector, image_count: int, labeled_count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory_name:
        names = write_directory(directory := Path(directory_name), image_count, labeled_count)
        start = time.process_time()
        session = open_session(directory.resolve(), ImportOptions(), None, lambda _: detector)
        milliseconds = {"Opening the directory": 1000 * (time.process_time() - start)}
        session.close()  # The background threads would add to the process's time.
        milliseconds |= measure_browser(app := build_app(session, None), image_count)
        client = TestClient(app, "http://localhost")
        name_iterator, previews = iter(names), session.preview_store
        edit = {"add": [{"box": [1, 20, 30, 40], "state": "accepted", "label": "class 0"}]}
        steps: dict[str, Callable[[], object]] = {
            "Saving an edit": lambda: client.post(
                "/api/annotations", params={"name": next(name_iterator)}, json=edit
            ).raise_for_status(),
            "Selecting the supports": lambda: previews.learner.select_inputs(
                session.model_store.base, session.label_store.get_training_images(), None
            ),
            "Status after an edit": lambda: client.get("/api/status").raise_for_status(),
            "Status otherwise": lambda: client.get("/api/status").raise_for_status(),
            "The image list": lambda: client.get("/api/images").raise_for_status(),
            "A scan for new files": session.scanner.scan_directory,
        }
        rows = [list(map(measure_milliseconds, steps.values())) for _ in range(REPEAT_COUNT)]
    return milliseconds | dict(zip(steps, np.median(rows, axis=0).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000, help="default: %(default)s")
    image_count, detector = parser.parse_args().images, Detector.pretrained()
    table = Table("CPU milliseconds", decimals=0)
    for labeled_count in 0, image_count:
        for step, value in measure_requests(detector, image_count, labeled_count).items():
            table.add(step, {f"{labeled_count:,} labeled": value})
    print(table)


if __name__ == "__main__":
    main()
