"""Classify images or crops from a few support examples per class."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from detfs.cli.model_options import add_model_options
from detfs.cli.output_options import add_force_option
from detfs.cli.values import parse_fraction, parse_positive_integer
from detfs.errors import ConfigError, ImageError
from detfs.files import get_base_directory

if TYPE_CHECKING:
    from detfs.classifier import Classifier
    from detfs.io.csv_writer import Cell
    from detfs.io.sources import SourceReader
    from detfs.multi_label_classifier import MultiLabelClassifier

type Row = tuple[list[str], list[Cell]]  # an image's labels, and its cells after the first

LABEL_SEPARATOR = "; "
CSV_COLUMNS = ("picture", "label", "confidence", "nearest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", type=Path, nargs="*", metavar="QUERY", help="images or image directories"
    )
    parser.add_argument(
        "--support",
        type=Path,
        metavar="DIR",
        help="one image subdirectory per class, or labels whose boxes are cropped",
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help="the images of those labels")
    parser.add_argument("--split", metavar="NAME", help="the split of the supports")
    parser.add_argument(
        "--shots", type=parse_positive_integer, metavar="K", help="sample K supports per class"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="the seed for --shots")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="the labels to write")
    parser.add_argument("--method", metavar="NAME", help="such as linear, nearest or prototypical")
    parser.add_argument("--model", type=Path, help="a saved or trained classifier to start from")
    parser.add_argument("--preset", metavar="NAME", help="`accurate` for a larger backbone")
    parser.add_argument("--save", type=Path, metavar="MODEL", help="also write the classifier")
    parser.add_argument(
        "--multi-label", action="store_true", help="an image may have several labels, or none"
    )
    parser.add_argument(
        "--threshold",
        type=parse_fraction,
        metavar="T",
        help="the minimum probability of a label with --multi-label (default: 0.5)",
    )
    add_force_option(parser)
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from detfs.classification.samples import read_samples
    from detfs.data.images import find_images
    from detfs.data.paths import get_relative_path
    from detfs.data.validation_issues import format_count, format_list
    from detfs.io.csv_writer import open_csv_writer
    from detfs.io.output_validation import check_outputs
    from detfs.io.sources import SourceReader, get_source_name
    from detfs.io.text_tables import escape_control_characters

    csv_path, model_path, force = arguments.out, arguments.model, arguments.force
    if bool(arguments.inputs) != bool(csv_path) or not (csv_path or arguments.save):
        raise ConfigError("Pass images and --out FILE.csv, or --save MODEL, or both.")
    if not (arguments.support or model_path) or (model_path and arguments.preset):
        raise ConfigError("Pass --support DIR, --model MODEL, or both. A model keeps its preset.")
    if arguments.method if arguments.multi_label else arguments.threshold is not None:
        raise ConfigError("--threshold needs --multi-label, and --method excludes it.")
    image_paths = find_images(arguments.inputs)
    supports = arguments.support and read_samples(
        arguments.support, images=arguments.images, split=arguments.split
    )
    check_outputs(
        [(csv_path, "classifications"), (arguments.save, "classifier")],
        [*image_paths, supports, model_path],
        force=force,
    )

    from detfs.classifier import Classifier
    from detfs.multi_label_classifier import MultiLabelClassifier
    from detfs.training.loop import track_progress

    options = {
        "device": arguments.device,
        "overrides": [f"seed={arguments.seed}", *arguments.overrides],
    }
    classifier: Classifier | MultiLabelClassifier
    if model_path:
        classifier = Classifier.load(model_path, arguments.method, **options)
    else:
        classifier = Classifier.pretrained(
            arguments.method, preset=arguments.preset or "default", **options
        )
    if arguments.multi_label:
        classifier = MultiLabelClassifier(classifier.model)
    if supports:
        classifier.learn(supports, shots=arguments.shots)
    if arguments.save:
        classifier.save(arguments.save, force=force)
        class_list = format_list(classifier.classes, 12)
        print(escape_control_characters(f"Wrote {arguments.save}, with the classes {class_list}."))
    if not csv_path:
        return 0

    reader, label_counts = SourceReader(image_paths), Counter[str]()
    base_directory = get_base_directory(csv_path)
    columns, rows = _classify_images(classifier, reader, arguments.threshold, len(image_paths) > 1)
    with open_csv_writer(csv_path, columns, "classifications", force=force) as write_row:
        for labels, cells in track_progress(rows, "classifying", len(image_paths)):
            image_path = Path(get_source_name(reader.pending_results.popleft().source))
            write_row([get_relative_path(image_path, base_directory), *cells])
            label_counts.update(labels or ["without a label"])
    summary = format_list((f"{count:,} {label}" for label, count in label_counts.most_common()), 12)
    print(escape_control_characters(f"Wrote {csv_path}: {summary or 'no images'}."))
    if failed_names := reader.failed_source_names:
        subject = format_count(len(failed_names), "image")
        raise ImageError(f"{subject} could not be read: {format_list(failed_names)}")
    return 0


def _classify_images(
    classifier: Classifier | MultiLabelClassifier,
    reader: SourceReader,
    threshold: float | None,
    ahead: bool,
) -> tuple[list[str], Iterator[Row]]:
    """The CSV file's columns, and a row for each image."""
    from detfs.classifier import Classifier

    if isinstance(classifier, Classifier):
        predictions = classifier.stream(reader, ahead=ahead)
        return list(CSV_COLUMNS), (
            ([row.label], [row.label, round(row.confidence, 3), row.nearest]) for row in predictions
        )
    label_sets = classifier.stream(reader, threshold=threshold, ahead=ahead)
    return ["picture", "labels", *(f"p({name})" for name in classifier.classes)], (
        (
            row.labels,
            [LABEL_SEPARATOR.join(row.labels), *(round(p, 3) for p in row.probabilities.values())],
        )
        for row in label_sets
    )
