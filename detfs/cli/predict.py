"""Detect objects in images, videos or camera frames, and write boxes or verdicts."""

import argparse
from pathlib import Path

from detfs.cli.data_options import add_class_options
from detfs.cli.model_options import add_model_options, add_threshold_option
from detfs.cli.output_options import add_force_option
from detfs.cli.values import parse_positive_integer, parse_region
from detfs.cli.verdict_options import add_refine_option, add_verdict_options
from detfs.errors import ConfigError

REJECT_STATUSES = range(3, 126)  # 1 and 2 report errors, and shells reserve those above 125.
_BATCH_ONLY_OPTIONS = ("out", "refine", "track", "frames")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="images, image directories, videos, or a camera: camera:N (0 is the first), or an "
        "rtsp:// or http:// URL. Ctrl-C stops a camera.",
    )
    inputs.add_argument(
        "--watch",
        type=Path,
        metavar="DIR",
        help="judge each image that arrives in DIR, and append its result to --csv or --jsonl",
    )
    parser.add_argument("--model", type=Path, required=True, help="the model to detect with")
    _add_output_options(parser)
    add_threshold_option(parser)
    add_class_options(parser)
    add_verdict_options(parser)
    parser.add_argument(
        "--unknown",
        action="store_true",
        help="also return objects of no known class (open set), clustered by similarity",
    )
    add_refine_option(parser)
    _add_mask_options(parser)
    _add_video_options(parser)
    add_model_options(parser)


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="the COCO file to write")
    parser.add_argument(
        "--csv",
        type=Path,
        metavar="FILE.csv",
        help="write each image's verdict and counts (- for stdout)",
    )
    parser.add_argument(
        "--jsonl",
        type=Path,
        metavar="FILE.jsonl",
        help="write each image's verdict, boxes, time and model hash as JSON Lines (- for stdout)",
    )
    parser.add_argument(
        "--draw",
        type=Path,
        metavar="PATH",
        help="write the images with their boxes to a directory, or the frames to FILE.mp4",
    )
    parser.add_argument(
        "--reject-status",
        type=_parse_reject_status,
        default=0,
        metavar="N",
        help="exit with N, from 3 to 125, if any part fails or needs review",
    )
    add_force_option(parser)


def _add_mask_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("masks", "Each of these options implies --masks.")
    group.add_argument(
        "--masks", action="store_true", help="give each box a mask, with area, length and width"
    )
    for option, metavar, description in (
        ("--pixel-size", "MM", "measure in millimeters, with this many for each pixel"),
        ("--min-length", "L", "count only objects whose mask is at least this long"),
        ("--min-area", "A", "count only objects whose mask has at least this area"),
    ):
        group.add_argument(option, type=float, metavar=metavar, help=description)


def _add_video_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("videos and cameras")
    group.add_argument(
        "--every",
        type=parse_positive_integer,
        default=1,
        metavar="N",
        help="process only every Nth frame",
    )
    group.add_argument(
        "--frames",
        type=parse_positive_integer,
        metavar="N",
        help="process at most N frames of a video or camera",
    )
    group.add_argument(
        "--track",
        action="store_true",
        help="count distinct objects, and write one verdict for each instead of for each frame",
    )
    group.add_argument(
        "--part",
        metavar="CLASS",
        help="with --track, judge each object of this class by the objects inside its box",
    )
    group.add_argument(
        "--line",
        type=_parse_line,
        metavar="X1,Y1,X2,Y2",
        help="with --track, count the objects whose center crosses this segment",
    )


def _parse_reject_status(text: str) -> int:
    if (status := parse_positive_integer(text)) not in REJECT_STATUSES:
        raise argparse.ArgumentTypeError(f"expected an integer from 3 to 125, got {text!r}")
    return status


def _parse_line(text: str) -> list[float]:
    try:
        line = parse_region(text)
        if line[:2] != line[2:] and all(abs(value) < 1e6 for value in line):
            return line
    except argparse.ArgumentTypeError:
        pass
    raise argparse.ArgumentTypeError(
        f"expected two distinct points in pixels, e.g. 320,0,320,480; got {text!r}"
    )


def run(arguments: argparse.Namespace) -> int:
    _check_options(arguments)
    if arguments.watch:
        from detfs.cli.predict_watch import watch_directory

        status_counts = watch_directory(arguments)
    else:
        from detfs.cli.predict_batch import predict_sources

        status_counts = predict_sources(arguments)
    return 0 if status_counts["pass"] == status_counts.total() else int(arguments.reject_status)


def _check_options(arguments: argparse.Namespace) -> None:
    if not arguments.track and (arguments.part or arguments.line):
        raise ConfigError("--part and --line apply to tracked objects. Pass --track too.")
    if arguments.watch:
        names = [name for name in _BATCH_ONLY_OPTIONS if getattr(arguments, name)]
        if names := names + ["every"] * (arguments.every > 1):
            raise ConfigError(f"--watch judges each image file on its own. Omit --{names[0]}.")
    elif not any(
        getattr(arguments, name)
        for name in ("out", "csv", "jsonl", "draw", "track", "reject_status")
    ):
        raise ConfigError(
            "Pass --out FILE.json for boxes, --csv FILE.csv or --jsonl FILE.jsonl for verdicts, "
            "or --draw PATH for drawings."
        )
    if arguments.out and arguments.out.suffix.lower() in (".csv", ".jsonl"):
        option = arguments.out.suffix.lower().replace(".", "--")
        raise ConfigError(f"--out writes a COCO file. For a row per image, pass {option} instead.")
