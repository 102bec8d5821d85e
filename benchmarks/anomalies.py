"""Anomaly detection from good parts alone, beside PatchCore. A CASE is a directory in DATA.

A set in MVTec's layout is learned from train/good/ and scored on test/. Any other has good/, whose
images are split between learning and scoring, and images/, which are all defective. The seed draws
the learned images; --images samples the same test images for every seed. The second table has CPU
times on the first CASE, with no cached features.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from patchcore import BACKBONE, PatchCore
from protocols import build_parser, cache_features
from tables import Table

from detfs import Detector
from detfs.data.in_memory import create_unlabeled_dataset
from detfs.evaluation.anomaly_evaluation import evaluate_anomalies
from detfs.evaluation.mvtec import is_mvtec_layout
from detfs.evaluation.parts import Part, read_parts
from detfs.io.inputs import find_image_paths
from detfs.metrics.anomaly import compute_auroc

CASES = ["anomaly/wood", "anomaly/toothbrush", "anomaly/magnetic_tile", "pcb"]
TARGET_IMAGE_COUNT = 16  # timed, and learned from a good/ directory that also has the scored parts
TIMED_PREDICTION_COUNT = 4


def shuffle_items[Item](items: Sequence[Item], seed: int) -> list[Item]:
    return [items[index] for index in np.random.default_rng(seed).permutation(len(items)).tolist()]


def create_parts(paths: Sequence[Path], *, is_defective: bool) -> list[Part]:
    return [Part(image, is_defective) for image in create_unlabeled_dataset(paths).images]


def sample_images(root: Path, seed: int, image_count: int | None) -> tuple[list[Path], list[Part]]:
    """Return the training images in a random order, and `image_count` parts of each kind."""
    if is_mvtec_layout(root):
        paths = shuffle_items(find_image_paths(root / "train" / "good"), seed)
        parts = shuffle_items(read_parts(root, None), 0)
        good = [part for part in parts if not part.is_defective]
        return paths, good[:image_count] + [p for p in parts if p.is_defective][:image_count]
    paths = shuffle_items(find_image_paths(root / "good"), seed)
    good = create_parts(paths[TARGET_IMAGE_COUNT:][:image_count], is_defective=False)
    defective_paths = shuffle_items(find_image_paths(root / "images"), 0)[:image_count]
    return paths[:TARGET_IMAGE_COUNT], good + create_parts(defective_paths, is_defective=True)


def measure_detfs(initial: Detector, paths: list[Path], parts: list[Part]) -> dict[str, float]:
    detector = Detector(initial.model)
    detector.learn(good=paths)
    metrics = evaluate_anomalies(detector.model, parts)
    cells = {
        "Image AUROC": metrics.image_auroc,
        "Escapes, %": metrics.rates.escapes.rate,
        "False rejects, %": metrics.rates.false_rejects.rate,
        "Review, %": 100 * metrics.rates.review_count / len(parts),
        "Pixel AUROC": metrics.pixel_auroc,
        "AUPRO": metrics.aupro,
    }
    return {name: value for name, value in cells.items() if value is not None}


def measure_patchcore(baseline: PatchCore, paths: list[Path], parts: list[Part]) -> float:
    coreset = baseline.build_coreset(paths)
    scores = np.array([baseline.score_image(Path(part.image.name), coreset) for part in parts])
    is_defective = np.array([part.is_defective for part in parts])
    return compute_auroc(scores[~is_defective], scores[is_defective]) or 0


def measure_accuracy(
    initial: Detector, baseline: PatchCore | None, arguments: argparse.Namespace
) -> Table:
    table = Table("Set, good images")
    for case in arguments.cases:
        measured_draws = set()  # The whole directory is the same for every seed.
        for seed in arguments.seeds:
            all_paths, parts = sample_images(arguments.data / case, seed, arguments.images)
            for shots in arguments.shots:
                if (draw := frozenset(paths := all_paths[: shots or None])) in measured_draws:
                    continue
                measured_draws.add(draw)
                cells = measure_detfs(initial, paths, parts)
                if baseline is not None:
                    cells["Image AUROC, PatchCore"] = measure_patchcore(baseline, paths, parts)
                table.add(f"{case}, {len(paths)}", cells)
        if baseline is not None:
            baseline.cache.clear()
    return table


def measure_cpu_time[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def measure_speed(initial: Detector, baseline: PatchCore, root: Path) -> Table:
    paths, parts = sample_images(root, 0, TIMED_PREDICTION_COUNT // 2)
    paths, queries = paths[:TARGET_IMAGE_COUNT], [Path(part.image.name) for part in parts]
    detector, table = Detector(initial.model), Table("CPU seconds", decimals=2)

    def add_row(name: str, seconds: float, reference_seconds: float) -> None:
        ratio = seconds / reference_seconds
        table.add(name, {"detfs": seconds, "Reference": reference_seconds, "Ratio": ratio})

    def time_prediction(predict: Callable[[Path], object]) -> float:
        return float(np.median([measure_cpu_time(partial(predict, p))[0] for p in queries]))

    baseline_seconds, coreset = measure_cpu_time(lambda: baseline.build_coreset(paths))
    seconds, _ = measure_cpu_time(lambda: detector.learn(good=paths))
    add_row(f"Learning {len(paths)} images, against PatchCore", seconds, baseline_seconds)
    add_row(
        "Predicting an image, against PatchCore",
        time_prediction(detector.predict),
        time_prediction(partial(baseline.score_image, coreset=coreset)),
    )
    detector.learn(paths[0], boxes=[[20, 20, 60, 60]], labels=["defect"], finetune=False)
    add_row(
        "Predicting a class and anomalies, against the class alone",
        time_prediction(detector.predict),
        time_prediction(Detector(replace(detector.model, memory_bank=None)).predict),
    )
    return table


def main() -> None:
    parser = build_parser(__doc__, cases=CASES)
    parser.add_argument(
        "--shots", type=int, nargs="*", default=[1, 4, 16, 0], help="good images; 0 is all"
    )
    parser.add_argument("--images", type=int, help="score this many of each kind (default: all)")
    parser.add_argument("--baseline", default=BACKBONE, help="PatchCore's backbone, or `none`")
    parser.add_argument("--no-speed", action="store_true", help="omit the second table")
    arguments, initial = parser.parse_args(), Detector.pretrained()
    baseline = None if arguments.baseline == "none" else PatchCore(arguments.baseline)
    with cache_features(arguments.work):
        print(measure_accuracy(initial, baseline, arguments), flush=True)
    if baseline is not None and not arguments.no_speed:
        print(f"\n{measure_speed(initial, baseline, arguments.data / arguments.cases[0])}")


if __name__ == "__main__":
    main()
