"""Latency and AP of the whole detector, with its transformer on each inference runtime.

OpenVINO is not a dependency. Install it with `pip install --no-deps openvino`, which omits its
telemetry package.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from protocols import evaluate_detector
from tables import Table
from torch import Tensor

from detfs import Detector, read_dataset
from detfs.export.onnx_runner import onnxruntime  # with its telemetry disabled
from detfs.export.onnx_tracing import export_graph, fold_constants
from detfs.modeling.backbones.frozen_vit import FrozenViT

type Encoder = Callable[[Any], Any]
RUNTIMES = ("torch-bf16", "torch-fp32", "onnx-fp32", "onnx-int8", "openvino-bf16", "openvino-f32")
TIMED_IMAGE_COUNT = 30


def build_onnx_encoder(graph_path: Path, precision: str) -> Encoder:
    from onnxruntime.quantization import quantize_dynamic

    if precision == "int8":
        int8_path = graph_path.with_stem("int8")
        quantize_dynamic(graph_path, int8_path, op_types_to_quantize=["MatMul"], per_channel=True)
        graph_path = int8_path
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning threads would occupy the cores while torch runs the heads.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(graph_path, options)
    return lambda patches: session.run(None, {"patches": patches})[0]


def build_openvino_encoder(graph_path: Path, precision: str) -> Encoder:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled_model = openvino.Core().compile_model(graph_path, "CPU", settings)
    return lambda patches: compiled_model(patches)[0]


def build_detector(runtime: str, model_path: Path, graph_path: Path) -> Detector:
    """Replace only the transformer. The heads run in torch, at the default precision."""
    library, precision = runtime.split("-")
    if library == "torch":
        return Detector.load(model_path, device="cpu", overrides=[f"precision={precision}"])
    backbone = Detector.load(model_path, device="cpu", overrides=["precision=fp32"]).model.backbone
    vit = cast(FrozenViT, backbone).vit
    if not graph_path.exists():
        example = {"patches": torch.zeros(1, 768, vit.position_grid.shape[2])}
        graph = export_graph(vit, example, {1: torch.export.Dim.DYNAMIC}, ["x"])
        graph_path.write_bytes(fold_constants(graph).SerializeToString())
    build_encoder = build_onnx_encoder if library == "onnx" else build_openvino_encoder
    encode = build_encoder(graph_path, precision)
    model = Detector.load(model_path, device="cpu").model

    def forward(patches: Tensor, valid_mask: Tensor | None = None) -> Tensor:
        return torch.from_numpy(encode(patches.numpy())).to(model.runtime.dtype)

    vit.forward = forward  # type: ignore[method-assign]
    return Detector(replace(model, backbone=backbone))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    arguments = parser.parse_args()
    ground_truth = read_dataset(arguments.labels, images=arguments.images)
    with tempfile.TemporaryDirectory() as directory:
        graph_path = Path(directory, "backbone.onnx")
        detectors = {n: build_detector(n, arguments.model, graph_path) for n in arguments.runtimes}
    seconds: dict[str, list[float]] = {name: [] for name in detectors}
    for image in ground_truth.images[: 1 + TIMED_IMAGE_COUNT]:  # The first is the warm-up.
        for name, detector in detectors.items():
            start = time.perf_counter()
            detector.predict(image.source)
            seconds[name].append(time.perf_counter() - start)
    table = Table("Runtime")
    for name, detector in detectors.items():
        metrics = evaluate_detector(detector, ground_truth)
        milliseconds = f"{1000 * statistics.mean(seconds[name][1:]):.0f}"
        table.add(name, {"ms per image": milliseconds, "AP": metrics.ap, "AP50": metrics.ap50})
    print(table)


if __name__ == "__main__":
    main()
