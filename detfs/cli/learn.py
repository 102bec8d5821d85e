"""Learn classes from a few boxes, names or sketches, and good parts from their images."""

import argparse
from pathlib import Path

from detfs.cli.data_options import add_class_options
from detfs.cli.prompt_options import add_prompt_options, find_prompt_supports, has_prompts
from detfs.cli.training_options import (
    add_embed_crops_option,
    add_recall_option,
    add_training_options,
    add_validation_options,
    check_model_output,
    load_initial_detector,
    read_optional_dataset,
    read_validation_dataset,
    save_detector,
)
from detfs.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_options(parser, is_data_optional=True)
    add_class_options(parser)
    parser.add_argument(
        "--model", type=Path, help="start from this model and keep its classes (default: none)"
    )
    parser.add_argument("--only-new", action="store_true", help="remove the classes of --model")
    parser.add_argument("--shots", type=int, metavar="K", help="sample K boxes per class")
    parser.add_argument(
        "--no-finetune",
        action="store_false",
        dest="finetune",
        help="only imprint the classes: takes seconds, and suffices for common objects",
    )
    parser.add_argument(
        "--good",
        type=Path,
        metavar="DIR",
        help="images of good parts; whatever differs from them is reported as unknown",
    )
    parser.add_argument(
        "--complete", action="store_true", help="every object is labeled; the rest is background"
    )
    parser.add_argument(
        "--unlabelled",
        type=Path,
        metavar="DIR",
        help="also learn from pseudo-labels on these images (self-training)",
    )
    add_validation_options(
        parser, "fully labeled images to choose the thresholds on (default: the supports)"
    )
    add_recall_option(parser)
    add_embed_crops_option(parser)
    add_prompt_options(parser)


def run(arguments: argparse.Namespace) -> int:
    is_prompted = has_prompts(arguments)
    if not arguments.data and not arguments.good:
        raise ConfigError("There is nothing to learn. Pass DATA, --good DIR, or both.")
    dataset = None if is_prompted else read_optional_dataset(arguments, "train")
    validation = read_validation_dataset(arguments)
    check_model_output(arguments.out, dataset, validation, arguments.model, force=arguments.force)
    detector = load_initial_detector(arguments)
    if is_prompted:
        dataset = find_prompt_supports(detector, arguments)
    detector.learn(
        dataset,
        shots=None if is_prompted else arguments.shots,
        finetune=arguments.finetune,
        good=arguments.good,
        only_new=arguments.only_new,
        complete=arguments.complete,
        unlabelled=None if is_prompted else arguments.unlabelled,
        validation=validation,
        recall=dict(arguments.recall),
    )
    save_detector(detector, arguments.out, embed_crops=arguments.embed_crops, force=arguments.force)
    return 0
