"""Find images by the union, intersection or difference of two images' labels."""

import argparse
from pathlib import Path

from detfs.cli.model_options import add_model_options
from detfs.cli.output_options import add_force_option
from detfs.cli.values import parse_positive_integer
from detfs.errors import ImageError
from detfs.files import get_base_directory

CSV_COLUMNS = ("picture", "score")
OPERATION_FLAGS = {
    "union": ("--union", "images with the objects of A and of B"),
    "intersection": ("--intersection", "images with the objects that A and B have in common"),
    "subtraction": ("--difference", "images with the objects of A that B lacks"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="IMAGES", help="the images or directories to search"
    )
    parser.add_argument("--model", type=Path, required=True, help="from tools/train_laso.py")
    operations = parser.add_mutually_exclusive_group(required=True)
    for name, (flag, text) in OPERATION_FLAGS.items():
        operations.add_argument(flag, dest=name, type=Path, nargs=2, metavar=("A", "B"), help=text)
    parser.add_argument(
        "--count", type=parse_positive_integer, default=10, metavar="N", help="default: 10 matches"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.csv", help="the matches, the best first"
    )
    add_force_option(parser)
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from detfs.data.images import find_images
    from detfs.data.paths import get_relative_path
    from detfs.data.validation_issues import format_count, format_list
    from detfs.io.csv_writer import open_csv_writer
    from detfs.io.output_validation import check_outputs
    from detfs.io.sources import SourceReader, get_source_name
    from detfs.io.text_tables import escape_control_characters

    (operation,) = (name for name in OPERATION_FLAGS if getattr(arguments, name))
    pair, csv_path = getattr(arguments, operation), arguments.out
    query_paths = {path.resolve() for path in pair}
    gallery = [path for path in find_images(arguments.inputs) if path.resolve() not in query_paths]
    check_outputs(
        [(csv_path, "classifications")], [*gallery, *pair, arguments.model], force=arguments.force
    )

    from detfs.multi_label_classifier import MultiLabelClassifier

    classifier = MultiLabelClassifier.load(
        arguments.model, device=arguments.device, overrides=arguments.overrides
    )
    reader = SourceReader(gallery)
    matches = classifier.retrieve(reader, operation, *pair, count=arguments.count)
    paths = [Path(get_source_name(result.source)) for result in reader.pending_results]
    with open_csv_writer(csv_path, CSV_COLUMNS, "classifications", force=arguments.force) as write:
        for match in matches:
            name = get_relative_path(paths[match.index], get_base_directory(csv_path))
            write([name, round(match.score, 3)])
    summary = f"the best {len(matches)} of {format_count(len(paths), 'image')}"
    print(escape_control_characters(f"Wrote {csv_path}: {summary}."))
    if failed_names := reader.failed_source_names:
        subject = format_count(len(failed_names), "image")
        raise ImageError(f"{subject} could not be read: {format_list(failed_names)}")
    return 0
