"""Adapt a model to a target domain, such as fog or darkness, from a few images."""

import argparse
from pathlib import Path

from detfs.cli.data_options import add_data_options, read_dataset_argument
from detfs.cli.training_options import (
    add_run_options,
    check_model_output,
    get_training_overrides,
    save_detector,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_options(parser, "TARGET", "the target domain: labels, or a directory of images")
    parser.add_argument("--model", type=Path, required=True, help="the model to adapt")
    parser.add_argument(
        "--source", type=Path, required=True, metavar="DATA", help="the labeled source domain"
    )
    parser.add_argument("--source-images", type=Path, metavar="DIR", help="as --images, for DATA")
    parser.add_argument("--source-split", metavar="NAME", help="as --split, for DATA")
    parser.add_argument(
        "--pictures", type=int, metavar="N", help="sample N target images (default: all)"
    )
    parser.add_argument(
        "--boxes", type=int, metavar="K", help="keep at most K boxes per class in each target image"
    )
    parser.add_argument("--shots", type=int, metavar="K", help="sample K boxes per class")
    parser.add_argument("--complete", action="store_true", help="every object in TARGET is labeled")
    parser.add_argument(
        "--good", type=Path, metavar="DIR", help="good parts of the target, for the anomaly check"
    )
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from detfs.data.formats.reader import read_dataset

    target = read_dataset_argument(arguments, "adapt")
    source = read_dataset(
        arguments.source,
        images=arguments.source_images,
        split=arguments.source_split,
        purpose="train",
    )
    check_model_output(arguments.out, target, source, arguments.model, force=arguments.force)
    overrides = get_training_overrides(arguments)

    from detfs.detector import Detector

    detector = Detector.load(arguments.model, device=arguments.device, overrides=overrides)
    detector.adapt(
        target,
        source=source,
        pictures=arguments.pictures,
        boxes=arguments.boxes,
        shots=arguments.shots,
        complete=arguments.complete,
        good=arguments.good,
    )
    save_detector(detector, arguments.out, force=arguments.force)
    return 0
