"""Learning from class names. A VOC split starts from a base model without its novel classes.

`accuracy` finds examples in 60 training images that show one of the classes, whose labels are not
used, and scores the validation images. `matches` finds examples in validation images, and counts
those that have an IoU of 0.5 with an object of their class. `search` times a second query.
"""

import argparse
import shutil
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from protocols import DOMAIN_SETS, Protocol, build_parser, evaluate_detector, print_case_table
from siglip_cache import cache_siglip_tokens

from detfs import Detector
from detfs.data.images import get_image_path
from detfs.metrics.iou import compute_pairwise_iou
from detfs.prompts import region_index
from detfs.prompts.examples import find_examples
from detfs.prompts.queries import embed_random_doodles
from detfs.prompts.siglip import load_siglip
from detfs.structures import Dataset

ABSENT_NAMES = ["tiger", "piano", "banana", "giraffe", "pizza", "xqzzy"]
SEARCH_IMAGE_COUNT = 2000


def sample_images(dataset: Dataset, count: int | None) -> Dataset:
    indices = np.sort(np.random.default_rng(0).permutation(len(dataset))[:count])
    return replace(dataset, images=[dataset.images[index] for index in indices])


def list_paths(dataset: Dataset) -> list[Path]:
    return list(filter(None, map(get_image_path, dataset.images)))


def list_training_paths(protocol: Protocol, names: list[str]) -> list[Path]:
    dataset = protocol.read_split("train")
    labels = [dataset.classes.index(name) for name in names]
    images = [im for im in dataset.images if np.isin(im.labels[~im.ignored], labels).any()]
    return list_paths(replace(dataset, images=images))


def measure_accuracy(
    protocol: Protocol, seed: int, arguments: argparse.Namespace
) -> dict[str, float]:
    ground_truth = sample_images(protocol.read_labels("val"), arguments.images)
    detector, start = (
        protocol.load_initial_detector([f"seed={seed}", *arguments.overrides]),
        time.process_time(),
    )
    supports = labels = protocol.read_supports(seed, 1) if "box" in arguments.teach else None
    if "names" in arguments.teach:
        paths = list_training_paths(protocol, names := ground_truth.classes)
        supports = find_examples(detector.model, paths, names, labels=labels).to_supports()
    detector.learn(supports, finetune=arguments.finetune, only_new=True)
    seconds = time.process_time() - start
    metrics = evaluate_detector(detector, ground_truth)
    return {"AP": metrics.ap, "AP50": metrics.ap50, "CPU s, with any cached features": seconds}


def measure_matches(
    protocol: Protocol, seed: int, arguments: argparse.Namespace
) -> dict[str, float]:
    dataset = sample_images(protocol.read_labels("val"), arguments.images)
    box_counts = zip(dataset.classes, dataset.count_boxes_per_class(), strict=True)
    names = [name for name, count in box_counts if count]
    model = protocol.load_initial_detector([f"seed={seed}", *arguments.overrides]).model
    examples = find_examples(model, list_paths(dataset), [*names, *ABSENT_NAMES])
    gt_images, is_correct = dict(zip(list_paths(dataset), dataset.images, strict=True)), []
    for path, image in zip(list_paths(examples.dataset), examples.dataset.images, strict=True):
        gt_image = gt_images[path]
        gt_names = np.array(dataset.classes)[gt_image.labels]
        for box, label in zip(image.boxes, image.labels, strict=True):
            gt_boxes = gt_image.boxes[gt_names == examples.dataset.classes[label]]
            is_correct.append((compute_pairwise_iou(box, gt_boxes) > 0.5).any())
    matched_names = set(examples.dataset.classes)
    return {
        "Classes": len(names),
        "Matched": len(matched_names & set(names)),
        "Examples": len(is_correct),
        "Correct": sum(map(int, is_correct)),
        "Absent names matched": len(matched_names & set(ABSENT_NAMES)),
    }


def measure_search(protocol: Protocol, seed: int, _: argparse.Namespace) -> dict[str, float]:
    """The images are copies of one, whose index entry is computed once."""
    path, encode_images = list_paths(protocol.read_labels("val"))[0], region_index._encode_images

    def encode_copies(model, encoder, paths, network):  # type: ignore[no-untyped-def]
        _, entry = next(encode_images(model, encoder, paths[:1], network))
        return ((path, entry) for path in paths)

    with tempfile.TemporaryDirectory() as directory:
        detector = Detector.pretrained(overrides=[f"cache.folder={directory}/cache"])
        for index in range(SEARCH_IMAGE_COUNT):
            shutil.copy(path, Path(directory, f"{index}{path.suffix}"))
        with mock.patch.object(region_index, "_encode_images", encode_copies):
            detector.search(directory, text="fish")
        drawings = (protocol.data_directory / "sketches" / "fish.ndjson").read_text().splitlines()
        (sketch_path := Path(directory, "sketch.json")).write_text(drawings[seed])
        embed_random_doodles(load_siglip(detector.model.runtime.device))  # once for each process
        queries = {"text": f"{seed} striped fish", "sketch": sketch_path, "example": path}
        milliseconds = {}
        for name, query in queries.items():
            start = time.process_time()
            detector.search(directory, **{name: query})
            milliseconds[f"Second query by {name}, CPU ms"] = 1000 * (time.process_time() - start)
        return milliseconds


def main() -> None:
    tables = {"accuracy": measure_accuracy, "matches": measure_matches, "search": measure_search}
    parser = build_parser(__doc__, tables=tables, cases=DOMAIN_SETS)
    parser.add_argument("--images", type=int, help="sample this many validation images")
    parser.add_argument("--teach", nargs="+", choices=["names", "box"], default=["names"])
    parser.add_argument("--no-finetune", action="store_false", dest="finetune")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()
    # A cached query would understate the time of a search.
    with nullcontext() if arguments.table == "search" else cache_siglip_tokens(arguments.work):
        print_case_table("Set", tables[arguments.table], arguments)


if __name__ == "__main__":
    main()
