"""The page's predictions after one and three boxes of one class, and the time of those edits.

The boxes are the first ones of the class in the 10-shot file, each in an image of its own. The
predictions are scored at the default threshold and an IoU of 0.5, on a sample of validation images.
A case without a CLASS uses the classes that are most frequent in that sample, one at a time.
"""

import argparse
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from protocols import DOMAIN_SETS, Protocol, build_parser
from tables import Table

from detfs import Detector
from detfs.data.images import apply_exif_orientation
from detfs.evaluation.decisions import compute_decisions, summarize_counts
from detfs.metrics.matching import match_dataset
from detfs.structures import Dataset, Detections, LabeledImage
from detfs.ui.annotations import BoxAnnotation, round_box
from detfs.ui.directory_scanner import index_images
from detfs.ui.label_store import AnnotationEdit, LabelStore
from detfs.ui.model_store import ModelStore
from detfs.ui.predictions import PredictionCache
from detfs.ui.preview_store import Preview, PreviewStore

BOX_COUNTS = (1, 3)


def keep_class(dataset: Dataset, name: str) -> Dataset:
    label = dataset.classes.index(name)
    images = [image.select_boxes(image.labels == label) for image in dataset.images]
    images = [replace(image, labels=np.zeros_like(image.labels)) for image in images]
    return Dataset(images, [name])


def copy_images(images: list[LabeledImage], directory: Path, prefix: str) -> list[str]:
    names = []
    for index, image in enumerate(images):
        assert isinstance(image.source, Path)
        names.append(f"{prefix}{index}{image.source.suffix}")
        shutil.copy(image.source, directory / names[-1])
    return names


def draw_boxes(
    detector: Detector, supports: Dataset, directory: Path, predictions: PredictionCache
) -> Iterator[tuple[Preview, float]]:
    """Open an image and draw one box, repeatedly. Yield the model, and the edit's CPU seconds."""
    images = [image.select_boxes(~image.ignored) for image in supports.images]
    images = list(islice((image for image in images if len(image.boxes)), max(BOX_COUNTS)))
    names, label_store = copy_images(images, directory, "support"), LabelStore(directory)
    label_store.set_image_paths(index_images(directory))
    previews = PreviewStore(label_store, ModelStore(directory, None, lambda _: detector, {}))
    previews.learner.warm_up(previews.preview.inputs.base)  # as the idle server does
    for name, image in zip(names, map(apply_exif_orientation, images), strict=True):
        predictions.predict_image(previews.update_preview(), name, is_displayed=True)
        box = BoxAnnotation(round_box(image.boxes[0]), "accepted", supports.classes[0])
        start = time.process_time()
        label_store.apply_edit(name, AnnotationEdit(add=(box,)))
        predictions.predict_image(preview := previews.update_preview(), name, is_displayed=True)
        yield preview, time.process_time() - start


def count_actions(ground_truth: Dataset, results: list[Detections]) -> int:
    """Return the keys and drags that complete each image and open the next, on the page."""
    action_count = 0
    for image, detections in zip(ground_truth.images, results, strict=True):
        dataset = replace(ground_truth, images=[image])
        counts = compute_decisions(dataset, [detections], dict.fromkeys(dataset.classes, 0.0))
        # Click and reject the wrong ones, then D; or decide each by key, then D; or draw the
        # right ones, then Complete and the next image.
        options = 2 * counts.false_positives + 1, len(detections) + 2, counts.true_positives + 2
        action_count += min(options) + counts.false_negatives
    return action_count


def measure_class(
    detector: Detector, supports: Dataset, ground_truth: Dataset
) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each of `BOX_COUNTS` with its measurements."""
    with tempfile.TemporaryDirectory() as directory_name:
        predictions = PredictionCache(directory := Path(directory_name).resolve())
        names = copy_images(ground_truth.images, directory, "query")
        edits = draw_boxes(detector, supports, directory, predictions)
        for box_count, (preview, seconds) in enumerate(edits, start=1):
            if box_count not in BOX_COUNTS:
                continue
            results = [predictions.predict_image(preview, name).result for name in names]
            detections = [result.detections for result in results]
            counts = compute_decisions(ground_truth, detections, preview.thresholds)
            candidates = [result.candidates for result in results]
            curve = match_dataset(ground_truth, candidates, ground_truth.classes).compute_curve(0)
            yield (
                box_count,
                {
                    "found": counts.true_positives,
                    "false": counts.false_positives,
                    "missed": counts.false_negatives,
                    "best_f1": 100 * curve.f1.max(initial=0),
                    "seconds": seconds,
                    "actions": count_actions(ground_truth, detections),
                },
            )


def measure_case(
    protocol: Protocol, seed: int, detector: Detector, arguments: argparse.Namespace
) -> dict[str, float]:
    """Counts are pooled over the classes. The best F1 and the seconds are their means."""
    dataset, supports = protocol.read_labels("val"), protocol.read_supports(seed)
    indices = np.random.default_rng(seed).permutation(len(dataset.images))[: arguments.images]
    dataset = replace(dataset, images=[dataset.images[index] for index in indices])
    box_counts = Counter(dict(zip(dataset.classes, dataset.count_boxes_per_class(), strict=True)))
    names = protocol.class_names or list(dict((+box_counts).most_common(arguments.classes)))
    totals: dict[int, Counter[str]] = {box_count: Counter() for box_count in BOX_COUNTS}
    for name in names:
        datasets = keep_class(supports, name), keep_class(dataset, name)
        for box_count, values in measure_class(detector, *datasets):
            totals[box_count].update({**values, "classes": 1})  # type: ignore[arg-type]
    cells = {"Objects": float(sum(box_counts[name] for name in names))}
    for box_count, total in totals.items():
        if not total:  # No class has boxes in that many images.
            continue
        counts = summarize_counts(total["found"], total["false"], total["missed"])
        cells |= {
            f"Precision, {box_count}": counts.precision,
            f"Recall, {box_count}": counts.recall,
            f"Best F1, {box_count}": total["best_f1"] / total["classes"],
            f"CPU s, {box_count}": total["seconds"] / total["classes"],
            f"Actions, {box_count}": total["actions"],
        }
    return cells


def main() -> None:
    parser = build_parser(__doc__, cases=("bccd:WBC", *DOMAIN_SETS))
    parser.add_argument("--images", type=int, default=40, help="per set (default: %(default)s)")
    parser.add_argument("--classes", type=int, default=3, help="per set (default: %(default)s)")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    arguments, table = parser.parse_args(), Table("Boxes of one class")
    with tempfile.TemporaryDirectory() as cache_directory:  # so that no timed edit finds a result
        overrides = [f"cache.folder={cache_directory}", *arguments.overrides]
        detector = Detector.pretrained(overrides=overrides)
        for case in arguments.cases:
            for seed in arguments.seeds:
                protocol = Protocol.from_case(case, arguments)
                table.add(str(protocol), measure_case(protocol, seed, detector, arguments))
    print(table)


if __name__ == "__main__":
    main()
