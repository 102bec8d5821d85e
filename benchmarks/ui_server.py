"""The throughput of `POST /predict` in `detfs ui`, against `detfs predict`.

IMAGES is a directory of at least 200 JPEG files, which are copied until there are 2,000.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from processes import measure_process

IMAGE_COUNT = 2000
REQUEST_COUNT = 200
CLIENT_COUNT = 8


@contextmanager
def run_server(*arguments: object) -> Iterator[str]:
    """Start `detfs ui` on a free port, and yield its URL."""
    command = [sys.executable, "-m", "detfs", "ui", "--port=0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            yield server.stdout.readline().split()[1]
        finally:
            server.terminate()


def request_json(url: str, body: bytes | None = None) -> Any:
    with urlopen(url, body) as response:
        return json.load(response)


def measure_throughput(url: str, image_paths: list[Path]) -> tuple[float, list[int]]:
    """Return the seconds per image, and the number of detections in each image."""

    def count_detections(path: Path) -> int:
        return len(request_json(f"{url}predict", path.read_bytes())["detections"])

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(count_detections, image_paths[:CLIENT_COUNT]))  # warm-up
        start = time.perf_counter()
        counts = list(pool.map(count_detections, image_paths))
        return (time.perf_counter() - start) / len(image_paths), counts


def measure_command(model_path: Path, image_paths: list[Path]) -> tuple[float, list[int]]:
    """Like `measure_throughput`, for `detfs predict` without its start-up."""
    output_path = image_paths[0].with_name(".detections.json")
    command = "-m", "detfs", "predict", "--model", model_path, "--out", output_path
    short_run = measure_process(*command, *image_paths[:CLIENT_COUNT])
    long_run = measure_process(*command, *image_paths)
    counts = Counter(box["image_id"] for box in json.loads(output_path.read_text())["annotations"])
    seconds = (long_run.seconds - short_run.seconds) / (len(image_paths) - CLIENT_COUNT)
    return seconds, [counts[index + 1] for index in range(len(image_paths))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("model", type=Path, metavar="MODEL", help="for the throughput")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index:04}.jpg") for index in range(IMAGE_COUNT)]
        for path, source_path in zip(paths, cycle(sorted(arguments.images.glob("*.jpg")))):
            shutil.copy(source_path, path)
        cache_options = "--set", f"cache.folder={directory}/.cache"
        with run_server(directory, "--model", arguments.model, *cache_options) as url:
            server_seconds, server_counts = measure_throughput(url, paths[:REQUEST_COUNT])
        command_seconds, command_counts = measure_command(arguments.model, paths[:REQUEST_COUNT])
    match_count = sum(a == b for a, b in zip(server_counts, command_counts, strict=True))
    print(
        f"{CLIENT_COUNT} clients: {1000 * server_seconds:.0f} ms per image, against "
        f"{1000 * command_seconds:.0f} ms for `detfs predict` without its start-up "
        f"({command_seconds / server_seconds:.0%}). The detection counts match in {match_count} "
        f"of {REQUEST_COUNT} images."
    )


if __name__ == "__main__":
    main()
