"""Find regions of images by a text, a sketch or an example."""

import argparse
from pathlib import Path

from detfs.cli.model_options import add_model_options, load_detector
from detfs.cli.output_options import add_force_option
from detfs.cli.prompt_options import add_sketch_model_option
from detfs.cli.values import parse_positive_integer
from detfs.files import is_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="IMAGES", help="images or directories"
    )
    query = parser.add_mutually_exclusive_group(required=True)
    query.add_argument("--text", help="what to find, e.g. 'red bus'")
    query.add_argument(
        "--sketch", type=Path, metavar="FILE", help="a drawing: an image, or Quick, Draw! strokes"
    )
    query.add_argument(
        "--example", type=Path, metavar="FILE", help="an image that is cropped to one object"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.json", help="the COCO file to write"
    )
    parser.add_argument(
        "--sheet",
        type=Path,
        metavar="FILE.jpg",
        help="the contact sheet to write (default: --out with the suffix .jpg)",
    )
    parser.add_argument(
        "--count",
        type=parse_positive_integer,
        default=24,
        metavar="N",
        help="the number of regions (default: %(default)s)",
    )
    parser.add_argument(
        "--model", type=Path, help="the model that proposes regions (default: the shipped heads)"
    )
    add_sketch_model_option(parser)
    add_force_option(parser)
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from detfs.data.images import find_images, save_image
    from detfs.data.validation_issues import format_count
    from detfs.errors import ConfigError
    from detfs.io.output_validation import check_outputs
    from detfs.io.search_results import draw_contact_sheet, write_search_results

    sheet_path = arguments.sheet
    if sheet_path is None and not is_stream(arguments.out):
        sheet_path = arguments.out.parent / f"{arguments.out.stem}.jpg"
    if sheet_path and sheet_path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise ConfigError(f"--sheet {sheet_path}: expected a .jpg or .png file.")
    paths, query_path = find_images(arguments.inputs), arguments.sketch or arguments.example
    check_outputs(
        [(arguments.out, "detections"), (sheet_path, "drawing")],
        [*paths, query_path, arguments.model, arguments.sketch_model],
        force=arguments.force,
    )
    names = ("text", "sketch", "example", "count", "sketch_model")
    options = {name: getattr(arguments, name) for name in names}
    results = load_detector(arguments).search(arguments.inputs, **options)
    label = arguments.text or query_path.stem
    write_search_results(results, label, arguments.out, force=arguments.force)
    if sheet_path:
        save_image(draw_contact_sheet(results), sheet_path, "drawing", force=arguments.force)
    outputs = " and ".join(str(path) for path in (arguments.out, sheet_path) if path)
    print(f"Wrote the best {format_count(len(results), 'region')} to {outputs}.")
    return 0
