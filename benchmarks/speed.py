"""Time and memory of detfs, against torchvision's detectors.

`latency` times prediction in one process. `commands` starts a process for each command, on a small
and a large input.
"""

import argparse
import copy
import sys
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from processes import measure_process
from protocols import Protocol, build_parser
from speed_commands import PARTS
from speed_inputs import Inputs
from tables import Table
from torchvision_baselines import BASELINES, build_predictor
from yolo_baseline import build_yolo_predictors

from detfs import Detector
from detfs.bundle.model import Model
from detfs.data.images import load_image
from detfs.data.resizing import get_image_size
from detfs.fewshot.ood_examples import get_class_examples, update_ood_scorer
from detfs.modeling.backbones.frozen_vit import PATCH, FrozenViT
from detfs.modeling.backbones.fused_ops import FrozenLinear
from detfs.structures import Dataset, LabeledImage

ROUND_SIZE = 50  # Detectors are interleaved, so that a change in machine load affects all equally.


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def expand_to_100_classes(detector: Detector) -> Detector:
    """Return the same heads with 20 perturbed copies of each of the five classes."""
    model, source_network = detector.model.drop_classes(), detector.model.network
    for _ in range(20):
        model.network.append_classes(source_network)
    copies = model.network.classifier.representatives.data[source_network.classifier.class_count :]
    copies += 0.02 * torch.randn_like(copies)
    model.network.classifier.set_background(source_network.classifier.background)
    if branch := copy.deepcopy(detector.model.token_network.class_maps):
        indices = torch.arange(100, device=model.runtime.device) % source_network.class_count
        branch.set_classes(branch.models.take_classes(indices[None]), branch.weights[indices])
        model.token_network.class_maps = branch
    model = replace(model, classes=[str(label) for label in range(100)])
    examples = [*get_class_examples(detector.model).values()] * 20
    class_examples = dict(zip(model.classes, examples, strict=True))
    return Detector(update_ood_scorer(model, {}, class_examples, None))


def measure_peak_flops(model: Model) -> float:
    """Return the best matrix multiplication rate in the model's dtype, over sizes and kernels."""
    rates = []
    for side in (1024, 1536, 2048):
        matrix = torch.randn(side, side).to(model.runtime.device, model.runtime.dtype)
        for multiply in (matrix.matmul, FrozenLinear(matrix, matrix[0])):
            seconds = min(time_call(lambda: float(multiply(matrix)[0, 0])) for _ in range(12))  # noqa: B023
            rates.append(2 * side**3 / seconds)
    return max(rates)


def count_backbone_flops(model: Model, image_path: Path) -> float:
    assert isinstance(model.backbone, FrozenViT)
    (tile,) = model.scale.compute_tiles(get_image_size(load_image(image_path)))
    vit, width = model.backbone.vit, model.backbone.width
    token_count = tile.input_size[0] * tile.input_size[1] // PATCH**2 + len(vit.prefix)
    return len(vit.layers) * token_count * (24 * width**2 + 4 * token_count * width)


def select_first_box(dataset: Dataset, image: LabeledImage) -> Dataset:
    keep_mask = np.arange(len(image.boxes)) == image.ignored.argmin()
    support = replace(image.select_boxes(keep_mask), labels=np.zeros(1, np.int64))
    return Dataset([support], [dataset.classes[image.labels[keep_mask][0]]])


def print_latency(inputs: Inputs, arguments: argparse.Namespace) -> None:
    detector, image_paths = inputs.learn_novel_classes(), inputs.get_image_paths(arguments.count)
    model, fast_detector = detector.model, inputs.learn_novel_classes(fast=True)
    streamers = {"`stream`": detector, "`stream`, `fast`": fast_detector}
    predictors: dict[str, Callable[[Path], object]] = {
        "`predict`": detector.predict,
        "`predict`, `fast`": fast_detector.predict,
        "`predict`, 100 classes": expand_to_100_classes(detector).predict,
    }
    if arguments.adapted:
        predictors["`predict`, adapted"] = Detector.load(arguments.adapted).predict
    predictors |= {name: build_predictor(name, model.runtime.device) for name in BASELINES}
    predictors |= build_yolo_predictors(model.runtime)
    for predict in predictors.values():
        predict(image_paths[0])
    seconds: dict[str, list[float]] = defaultdict(list)
    for start in range(0, len(image_paths), ROUND_SIZE):
        batch = image_paths[start : start + ROUND_SIZE]
        for path in batch:
            for name, predict in predictors.items():
                seconds[name].append(time_call(partial(predict, path)))
        for name, streamer in streamers.items():
            batch_seconds = time_call(partial(deque, streamer.stream(batch)))
            seconds[name] += [batch_seconds / len(batch)] * len(batch)

    means = {name: float(np.mean(values)) for name, values in seconds.items()}
    table = Table(f"{len(image_paths)} images")
    for name, values in seconds.items():
        p99 = "" if name in streamers else f"{1000 * np.quantile(values, 0.99):.0f}"
        table.add(name, {"Mean ms": f"{1000 * means[name]:.0f}", "99th percentile": p99})
        table.add(name, {f"Speedup over {key}": means[key] / means[name] for key in BASELINES})
    print(table)

    peak_flops = measure_peak_flops(model)
    min_seconds = np.mean([count_backbone_flops(model, path) for path in image_paths]) / peak_flops
    print(
        f"\nOf a peak of {peak_flops / 1e9:.0f} GFLOP/s in {model.runtime.dtype}, "
        f"`predict` reaches {min_seconds / means['`predict`']:.0%} "
        f"and `stream` {min_seconds / means['`stream`']:.0%}."
    )
    images = [image for image in inputs.voc.images if not image.ignored.all()][: arguments.count]
    durations = [
        time_call(partial(Detector(model).learn, select_first_box(inputs.voc, i), finetune=False))
        for i in images
    ]
    print(
        f"Adding one example takes {np.mean(durations):.2f} s "
        f"({np.quantile(durations, 0.99):.2f} s at the 99th percentile)."
    )


def print_commands(inputs: Inputs, arguments: argparse.Namespace) -> None:
    table = Table("Command, image count", decimals=2)
    for part in arguments.parts:
        for name, command in PARTS[part](inputs):
            usage = measure_process(*command)
            print(f"{name}: {usage}", file=sys.stderr, flush=True)
            table.add(name, {"Seconds": usage.seconds, "Peak GB": usage.peak_gigabytes})
    print(table)


def main() -> None:
    tables = {"latency": print_latency, "commands": print_commands}
    parser = build_parser(__doc__, tables=tables, has_seeds=False)
    parser.add_argument("--model", type=Path, help="default: the base model of VOC split 1")
    parser.add_argument("--adapted", type=Path, metavar="MODEL", help="for `latency`")
    parser.add_argument("--count", type=int, default=100, help="images for `latency`")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="for `commands`")
    arguments = parser.parse_args()
    protocol = Protocol.from_case("voc07_split1", arguments)
    base_model_path = arguments.model or protocol.ensure_base_model()
    with tempfile.TemporaryDirectory() as directory:
        tables[arguments.table](Inputs(protocol, base_model_path, Path(directory)), arguments)


if __name__ == "__main__":
    main()
