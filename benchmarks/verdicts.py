"""Escapes, false rejects and reviews. A CASE is a SET.

Half of the set's good/ images are learned from, and half scored. With --image-check, no heads are
trained: it counts the validation images that the image-level check sends to review, unchanged and
with simulated faults.
"""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import replace
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from protocols import Protocol, build_parser, evaluate_detector, iter_runs
from tables import Table

from detfs import Detector
from detfs.bundle.input_scale import InputScale, choose_scale
from detfs.data.images import load_labeled_image
from detfs.data.pixels import Pixels
from detfs.inference.image_check import compute_descriptor, extend_image_statistics
from detfs.modeling.image_statistics import find_review_reason


def add_noise(pixels: np.ndarray, std: float) -> np.ndarray:
    return np.random.default_rng(0).normal(pixels, std)


def zoom_in(pixels: Pixels) -> np.ndarray:
    height, width, _ = pixels.shape
    center = pixels[3 * height // 8 : 5 * height // 8, 3 * width // 8 : 5 * width // 8]
    return cv2.resize(center, (width, height))


FAULTS: dict[str, Callable[[Pixels], np.ndarray]] = {
    "dark": lambda pixels: add_noise(pixels * 0.12, 2),
    "glare": lambda pixels: pixels * 3.0 + 90,
    "noise": lambda pixels: add_noise(pixels, 80),
    "blur": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), pixels.shape[1] / 40),
    "defocus": lambda pixels: add_noise(cv2.GaussianBlur(pixels, (0, 0), pixels.shape[1] / 80), 3),
    "motion": lambda pixels: cv2.blur(pixels, (pixels.shape[1] // 10, 1)),
    "tray": lambda pixels: np.tile(pixels, (4, 4, 1)),
    "zoom": zoom_in,
}


def measure_verdicts(
    protocol: Protocol, seed: int, table: Table, arguments: argparse.Namespace
) -> None:
    supports, ground_truth = protocol.read_supports(seed), protocol.read_labels("val")
    indices = np.random.default_rng(0).permutation(len(ground_truth.images))[: arguments.images]
    ground_truth = replace(ground_truth, images=[ground_truth.images[index] for index in indices])
    with TemporaryDirectory() as train_directory, TemporaryDirectory() as test_directory:
        for index, path in enumerate(sorted((protocol.image_directory / "good").iterdir())):
            shutil.copy(path, test_directory if index % 2 else train_directory)
        variants = {} if arguments.good_only else {"supports alone": None}
        for name, good in (variants | {"with `--good`": train_directory}).items():
            finetune = not arguments.no_finetune
            detector = protocol.learn_detector(supports, seed, good=good, finetune=finetune)
            decisions = evaluate_detector(detector, ground_truth, good=test_directory).decisions
            assert decisions is not None
            cells = {
                f"Escapes, of {decisions.defective}": decisions.escape_rate or 0,
                f"False rejects, of {decisions.good}": decisions.false_reject_rate or 0,
                "Defective to review": decisions.defective_review_rate or 0,
                "Good to review": decisions.good_review_rate or 0,
                "F1": decisions.macro_f1,
            }
            table.add(f"{protocol}, {name}", cells)


def measure_image_check(
    protocol: Protocol, seed: int, table: Table, arguments: argparse.Namespace
) -> None:
    supports, model = protocol.read_supports(seed, arguments.shots), Detector.pretrained().model
    scale = (
        InputScale(arguments.tokens)
        if arguments.tokens
        else choose_scale(supports, model.settings.learn, base_tokens=model.settings.train.tokens)
    )
    model = extend_image_statistics(replace(model, scale=scale), supports)
    images = protocol.read_labels("val").images
    indices = np.random.default_rng(0).permutation(len(images))
    indices = indices[arguments.skip :][: arguments.images]

    def compute_review_rate(image_count: int, transform: Callable[[Pixels], np.ndarray]) -> float:
        reasons = []
        for index in indices[:image_count]:
            pixels = transform(load_labeled_image(images[index])[0]).clip(0, 255).astype(np.uint8)
            descriptor = compute_descriptor(model, pixels)
            reasons.append(find_review_reason(descriptor, model.image_statistics))
        return 100 * sum(map(bool, reasons)) / len(reasons)

    table.add("no fault", {str(protocol): compute_review_rate(len(indices), np.asarray)})
    for name, fault in FAULTS.items() if arguments.faults else ():
        table.add(name, {str(protocol): compute_review_rate(arguments.faults, fault)})


def main() -> None:
    parser = build_parser(__doc__, cases=["pcb"])
    parser.add_argument("--image-check", action="store_true", help="measure only that check")
    parser.add_argument("--images", type=int, help="use at most this many (default: all)")
    parser.add_argument("--good-only", action="store_true", help="omit the row without --good")
    parser.add_argument("--no-finetune", action="store_true")
    options = parser.add_argument_group("with --image-check")
    options.add_argument("--shots", type=int, default=1, choices=(1, 5, 10))
    options.add_argument("--tokens", type=int, help="the input scale (default: as `learn` chooses)")
    options.add_argument("--skip", type=int, default=0, help="skip this many shuffled images")
    options.add_argument("--faults", type=int, default=2, help="images per simulated fault")
    arguments = parser.parse_args()
    table = Table("Percent sent to review" if arguments.image_check else "Percent")
    for protocol, seed in iter_runs(arguments, arguments.cases):
        if arguments.image_check:
            measure_image_check(protocol, seed, table, arguments)
        else:
            measure_verdicts(protocol, seed, table, arguments)
    print(table)


if __name__ == "__main__":
    main()
