"""The options of `detfs learn` that give classes by their names or by sketches."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from detfs.cli.data_options import read_dataset_argument
from detfs.cli.values import parse_positive_integer
from detfs.errors import ConfigError

if TYPE_CHECKING:
    from detfs.detector import Detector
    from detfs.structures import Dataset


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "names and sketches", "DATA is then a directory of images, with or without labels."
    )
    group.add_argument(
        "--names",
        action="append",
        default=[],
        metavar="A,B",
        help="find examples of these classes in the images; may be repeated",
    )
    group.add_argument(
        "--sketch",
        type=_parse_sketch,
        action="append",
        default=[],
        dest="sketches",
        metavar="NAME=FILE",
        help="find examples of a drawing: an image, or Quick, Draw! strokes; may be repeated",
    )
    group.add_argument(
        "--examples",
        type=Path,
        metavar="FILE.json",
        help="write the boxes that were found here (default: --out with the suffix .examples.json)",
    )
    group.add_argument(
        "--max-images",
        type=parse_positive_integer,
        metavar="N",
        help="look for examples in a sample of N images (default: 60)",
    )
    add_sketch_model_option(group)


def add_sketch_model_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--sketch-model",
        type=Path,
        metavar="FILE",
        help="compare sketches through the encoders that tools/train_doodle.py wrote",
    )


def _parse_sketch(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not name.strip() or not path:
        raise argparse.ArgumentTypeError(f"expected NAME=FILE, e.g. cup=cup.png; got {text!r}")
    return name, Path(path)


def has_prompts(arguments: argparse.Namespace) -> bool:
    """Whether there is a name or a sketch. Without one, the related options are an error."""
    if arguments.names or arguments.sketches:
        if not arguments.data:
            raise ConfigError("--names and --sketch need images. Pass their directory as DATA.")
        if arguments.complete:
            raise ConfigError("--names and --sketch label only some objects. Omit --complete.")
        return True
    for name in ("examples", "max_images", "sketch_model"):
        if getattr(arguments, name):
            raise ConfigError(f"--{name.replace('_', '-')} needs --names or --sketch.")
    return False


def find_prompt_supports(detector: Detector, arguments: argparse.Namespace) -> Dataset:
    """Write the examples of --names and --sketch. Return them, with the labels of DATA."""
    from detfs.data.sampling import select_classes
    from detfs.data.validation_issues import format_list
    from detfs.io.output_validation import check_outputs
    from detfs.prompts.prompt_inputs import find_supports, read_prompt_inputs

    def read_labels() -> Dataset:
        dataset = read_dataset_argument(arguments, "adapt")
        return select_classes(dataset, arguments.classes, arguments.exclude, removes_boxes=False)

    paths, labels = read_prompt_inputs(arguments.data, read_labels, arguments.unlabelled)
    examples_path = arguments.examples or arguments.out.with_suffix(".examples.json")
    sketches = dict(arguments.sketches)
    check_outputs(
        [(examples_path, "labels"), (arguments.out, "detector")],
        [labels, *paths, *sketches.values(), arguments.sketch_model],
        force=arguments.force,
    )
    examples = find_supports(
        detector.model,
        paths,
        labels,
        names=[name for item in arguments.names for name in item.split(",")],
        sketches=sketches,
        shots=arguments.shots,
        max_images=arguments.max_images,
        sketch_model=arguments.sketch_model,
    )
    if not examples.dataset.classes:
        return examples.to_supports()
    examples.save(examples_path, force=arguments.force)
    counts = zip(examples.dataset.classes, examples.count_boxes(), strict=True)
    summary = format_list((f"{count} of {name}" for name, count in counts), 30)
    print(f"Wrote {examples_path}, with model-labelled boxes to review: {summary}.")
    return examples.to_supports()
