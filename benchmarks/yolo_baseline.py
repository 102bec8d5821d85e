"""CPU time of model files and ONNX exports for one image, against Ultralytics YOLO26n.

Ultralytics is AGPL and no dependency: it is timed only if it is installed. Install it apart from
detfs, and add that directory to PYTHONPATH:

    pip install --no-deps --target peers ultralytics psutil
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from tables import Table

from detfs import Detector
from detfs.bundle.runtime import Runtime, choose_runtime
from detfs.data.images import find_images, load_image
from detfs.data.resizing import get_image_size, resize_image
from detfs.export.onnx_runner import OnnxDetector, create_session, onnxruntime

LONG_SIDE, STRIDE = 640, 32

type Predictor = Callable[[Path], object]


def build_yolo_predictors(runtime: Runtime) -> dict[str, Predictor]:
    """Decode, resize and run the fused network, in fp32 and with random weights."""
    if find_spec("ultralytics") is None:
        return {}
    # Ultralytics reads these on import. They disable its analytics, DNS probes and pip calls.
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
    with tempfile.TemporaryDirectory() as directory:
        os.environ["YOLO_CONFIG_DIR"] = directory
        from ultralytics.nn.tasks import DetectionModel

        network = DetectionModel("yolo26n.yaml", verbose=False).eval().fuse(verbose=False)
    network.to(runtime.device, memory_format=torch.channels_last)

    @torch.no_grad()
    def predict(path: Path) -> object:
        pixels = load_image(path)
        zoom = LONG_SIDE / max(size := get_image_size(pixels))
        width, height = (math.ceil(side * zoom) for side in size)
        planes = torch.from_numpy(resize_image(pixels, (width, height))).to(runtime.device)
        planes = planes[None].permute(0, 3, 1, 2) / 255
        return network(F.pad(planes, (0, -width % STRIDE, 0, -height % STRIDE)))[0].cpu()

    return {"YOLO26n": predict}


def measure_cpu_milliseconds(
    predictors: Mapping[str, Predictor], paths: Sequence[Path]
) -> dict[str, float]:
    """Return the median CPU time of each of the interleaved `predictors`, after a warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in predictors}
    for path in [paths[0], *paths]:
        for name, predict in predictors.items():
            start = time.process_time()
            predict(path)
            seconds[name].append(time.process_time() - start)
    return {name: 1000 * statistics.median(values[1:]) for name, values in seconds.items()}


def load_predictor(path: Path) -> Predictor:
    if path.suffix != ".onnx":
        return Detector.load(path, device="cpu").predict
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    detector = OnnxDetector(create_session(path, options))
    return lambda image_path: detector.predict(load_image(image_path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, metavar="DIR")
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--count", type=int, default=10, help="images to time")
    arguments = parser.parse_args()
    predictors = {path.name: load_predictor(path) for path in arguments.models}
    predictors |= build_yolo_predictors(choose_runtime("cpu", "fp32"))
    paths = find_images([arguments.images])[: arguments.count]
    table, milliseconds = Table("Model", decimals=2), measure_cpu_milliseconds(predictors, paths)
    for name, value in milliseconds.items():
        table.add(name, {"CPU ms": f"{value:.0f}"})
        if "YOLO26n" in milliseconds:
            table.add(name, {"Relative to YOLO26n": value / milliseconds["YOLO26n"]})
    print(table)


if __name__ == "__main__":
    main()
