"""Few-shot accuracy on the fixed protocols, through `detfs learn`. A CASE is a SET.

One worker process learns and scores each set, and --jobs of them run concurrently. Learning time
excludes start-up. Peak memory is the worker's RSS up to the end of that shot count.
"""

import argparse
import hashlib
import multiprocessing
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from processes import GIGABYTES_PER_RSS_UNIT
from protocols import AP_RULE, DOMAIN_SETS, Protocol, build_parser, cache_features
from tables import Table
from torchvision.ops import box_iou

from detfs import Detector
from detfs.cli.main import main as run_detfs
from detfs.cli.values import parse_positive_integer
from detfs.evaluation.metrics import compute_metrics
from detfs.inference.verdicts import filter_detections
from detfs.structures import Dataset, Detections

# name: (preset, further options of `detfs learn`). A preset of None is that of --preset.
VARIANTS: dict[str, tuple[str | None, list[str]]] = {
    "default": (None, []),
    "no-finetune": (None, ["--no-finetune"]),
    "effort-5": (None, ["--set", "learn.effort=5"]),
    **{preset: (preset, []) for preset in ("fast", "accurate", "paper")},
}


class Run(NamedTuple):
    variant: str
    shots: str
    seed: int


class RunResult(NamedTuple):
    ap: float
    ap50: float
    false_positive_rate: float
    learning_seconds: float
    peak_gigabytes: float


def compute_false_positive_rate(
    ground_truth: Dataset, results: Sequence[Detections], thresholds: Mapping[str, float]
) -> float:
    """Count detections with IoU < 0.1 to every ground-truth box, per 100 images."""
    count = 0
    for image, detections in zip(ground_truth.images, results, strict=True):
        boxes = torch.from_numpy(filter_detections(detections, thresholds=thresholds).boxes)
        count += int((box_iou(boxes, torch.from_numpy(image.boxes)) < 0.1).all(1).sum())
    return 100 * count / len(results)


def measure_run(
    protocol: Protocol, ground_truth: Dataset, run: Run, arguments: argparse.Namespace
) -> RunResult:
    preset, variant_options = VARIANTS[run.variant]
    preset, device = preset or arguments.preset, arguments.device
    options: list[object] = ["--preset", preset, *variant_options, *arguments.learn_options]
    options += ["--device", device] if device else []
    if protocol.has_base_model:
        options += ["--model", protocol.ensure_base_model(preset, device), "--only-new"]
        options += ["--set", protocol.class_maps_override]
    options_hash = hashlib.sha256(repr(options).encode()).hexdigest()[:6]
    stem = f"{run.shots}shot_seed{run.seed}"
    model_path = protocol.work_directory / f"{protocol.name}_{stem}_{options_hash}.safetensors"
    supports = [protocol.get_labels_path(stem), "--images", protocol.image_directory]
    if run.shots == "all":
        supports = [protocol.image_directory, "--split", "train"]

    command = list(
        map(str, ["learn", *supports, "--seed", run.seed, "--out", model_path, *options])
    )
    start = time.perf_counter()
    with redirect_stdout(sys.stderr):
        if status := run_detfs(command):
            raise RuntimeError(f"`detfs {' '.join(command)}` exited with status {status}.")
    learning_seconds = time.perf_counter() - start

    detector = Detector.load(model_path, device=device)
    with cache_features(protocol.work_directory):
        results = list(detector.stream([i.source for i in ground_truth.images], threshold=0))
    metrics = compute_metrics(ground_truth, results, detector.classes, rule=AP_RULE)
    result = RunResult(
        metrics.ap,
        metrics.ap50,
        compute_false_positive_rate(ground_truth, results, detector.thresholds),
        learning_seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * GIGABYTES_PER_RSS_UNIT,
    )
    print(protocol, run, result, file=sys.stderr, flush=True)
    return result


def measure_set(name: str, arguments: argparse.Namespace) -> dict[Run, RunResult]:
    if (worker_count := min(arguments.jobs, len(arguments.cases))) > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // worker_count))
    protocol = Protocol.from_case(name, arguments)
    ground_truth = protocol.read_labels("val")
    runs = map(Run._make, product(arguments.variants, arguments.shots, arguments.seeds))
    return {run: measure_run(protocol, ground_truth, run, arguments) for run in runs}


def build_table(results: Mapping[str, Mapping[Run, RunResult]], last_shots: str) -> Table:
    """Tabulate AP for each shot count, and the other metrics for `last_shots`."""
    rows: dict[tuple[str, str], dict[Run, RunResult]] = defaultdict(dict)
    for name, set_results in results.items():
        for run, result in set_results.items():
            rows[name, run.variant][run] = result
    for run in next(iter(results.values())) if len(results) > 1 else ():
        columns = zip(*(set_results[run] for set_results in results.values()), strict=True)
        rows["Mean", run.variant][run] = RunResult(*map(statistics.mean, columns))

    table = Table("Set")
    for (name, variant), row_results in rows.items():
        row = name if variant == "default" else f"{name}, `{variant}`"
        for run, result in row_results.items():
            table.add(row, {f"{run.shots}-shot AP": result.ap})
        for run, result in row_results.items():
            table.add(row, {f"{run.shots}-shot AP50": result.ap50})
        last_results = [result for run, result in row_results.items() if run.shots == last_shots]
        _, _, rates, seconds, gigabytes = zip(*last_results, strict=True)
        summary = {
            f"{last_shots}-shot false positives per 100 images": statistics.mean(rates),
            "Max learning seconds": f"{max(seconds):.0f}",
            "Peak GB": max(gigabytes),
        }
        table.add(row, summary)
    return table


def main() -> None:
    parser = build_parser(__doc__, cases=DOMAIN_SETS)
    parser.epilog = "Other options are passed to detfs learn."
    parser.add_argument(
        "--shots", nargs="+", default=["1", "5", "10"], help="`all` is the set's training split"
    )
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"])
    parser.add_argument("--preset", default="default")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: CUDA if available)")
    parser.add_argument(
        "--jobs", type=parse_positive_integer, default=1, help="the number of concurrent sets"
    )
    arguments, learn_options = parser.parse_known_args()
    arguments.learn_options = learn_options
    arguments.work.mkdir(parents=True, exist_ok=True)
    # CUDA does not survive a fork, and a new process per set resets the peak RSS.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, context, max_tasks_per_child=1) as pool:
        set_results = pool.map(partial(measure_set, arguments=arguments), arguments.cases)
        results = dict(zip(arguments.cases, set_results, strict=True))
        print(build_table(results, arguments.shots[-1]), flush=True)


if __name__ == "__main__":
    main()
