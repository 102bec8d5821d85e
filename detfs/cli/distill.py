"""Train a small, fast student on a model's detections in unlabelled images."""

import argparse
from pathlib import Path

from detfs.cli.model_options import add_model_options
from detfs.cli.output_options import add_force_option
from detfs.cli.training_options import check_model_output, get_training_overrides, save_detector
from detfs.settings import STUDENT_BACKBONE, STUDENT_STEPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", type=Path, nargs="+", metavar="IMAGES", help="image files or directories"
    )
    parser.add_argument("--model", type=Path, required=True, help="the teacher")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="MODEL", help="the student's file to write"
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=STUDENT_STEPS,
        metavar="N",
        help="gradient steps (default: %(default)s)",
    )
    parser.add_argument(
        "--tokens",
        type=int,
        metavar="N",
        help="the input area, in patches of 14x14 pixels (default: from the objects' sizes)",
    )
    parser.add_argument(
        "--backbone",
        default=STUDENT_BACKBONE,
        metavar="NAME",
        help="a convolutional network of timm (default: %(default)s)",
    )
    parser.add_argument(
        "--backbone-directory",
        type=Path,
        metavar="DIR",
        help="contains that network's model.safetensors, to work offline",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="for sampling and training")
    add_force_option(parser)
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from detfs.data.images import find_images
    from detfs.detector import Detector

    image_paths = find_images(arguments.images)
    check_model_output(arguments.out, arguments.model, *image_paths, force=arguments.force)
    overrides = get_training_overrides(arguments)
    teacher = Detector.load(arguments.model, device=arguments.device, overrides=overrides)
    student = teacher.distill(
        image_paths,
        steps=arguments.steps,
        tokens=arguments.tokens,
        backbone=arguments.backbone,
        backbone_directory=arguments.backbone_directory,
    )
    print(student.table())
    save_detector(student, arguments.out, force=arguments.force)
    return 0
