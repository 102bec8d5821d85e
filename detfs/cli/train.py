"""Train a base model from scratch on many fully labeled images."""

import argparse

from detfs.cli.data_options import read_dataset_argument
from detfs.cli.training_options import (
    add_training_options,
    add_validation_options,
    check_model_output,
    get_training_overrides,
    read_validation_dataset,
    train_and_save,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_options(parser)
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="A,B",
        help="classes whose boxes are ignored in the loss; may be repeated",
    )
    add_validation_options(parser, "fully labeled images whose AP is logged during training")


def run(arguments: argparse.Namespace) -> int:
    dataset = read_dataset_argument(arguments, "train")
    validation = read_validation_dataset(arguments)
    check_model_output(arguments.out, dataset, validation, force=arguments.force)
    overrides = get_training_overrides(arguments)
    exclude = [
        name
        for text in arguments.exclude
        for name in ([text] if text in dataset.classes else text.split(","))
        if name.strip()
    ]
    train_and_save(
        dataset,
        arguments.out,
        force=arguments.force,
        exclude=exclude,
        validation=validation,
        preset=arguments.preset or "default",
        device=arguments.device,
        overrides=overrides,
    )
    return 0
