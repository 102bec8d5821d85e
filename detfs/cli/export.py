"""Write the whole detector as one ONNX file, and check it against the PyTorch model."""

import argparse
import re
from pathlib import Path

from detfs.cli.model_options import add_model_options, add_threshold_option, load_detector
from detfs.cli.output_options import add_force_option
from detfs.cli.training_options import add_validation_options, read_validation_dataset


def parse_size(text: str) -> tuple[int, int]:
    if (regex_match := re.fullmatch(r"(\d{1,9})[xX,](\d{1,9})", text.strip())) is None:
        raise argparse.ArgumentTypeError(f"expected WIDTHxHEIGHT, e.g. 640x480; got {text!r}")
    return int(regex_match[1]), int(regex_match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, required=True, help="the model to export")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.onnx", help="the file to write"
    )
    parser.add_argument(
        "--check",
        type=Path,
        nargs="+",
        default=[],
        metavar="IMAGE",
        help="images or directories to compare on, in addition to generated images",
    )
    parser.add_argument(
        "--size",
        type=parse_size,
        metavar="WxH",
        help="fix the image size and all shapes, as OpenCV, OpenVINO and TensorRT need",
    )
    parser.add_argument("--int8", action="store_true", help="quantize, and print the loss of AP")
    add_validation_options(parser, help="labelled images to calibrate and score --int8 on")
    parser.set_defaults(rename=())
    add_threshold_option(parser)
    add_force_option(parser)
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from detfs.data.images import find_images
    from detfs.io.output_validation import check_outputs

    image_paths = find_images(arguments.check)
    validation = read_validation_dataset(arguments)
    inputs = [arguments.model, validation, *image_paths]
    check_outputs([(arguments.out, "onnx")], inputs, force=arguments.force)
    loss = load_detector(arguments).export(
        arguments.out,
        threshold=arguments.threshold,
        check=image_paths,
        size=arguments.size,
        int8=arguments.int8,
        validation=validation,
        force=arguments.force,
    )
    if loss is not None:
        print(loss)
    print(f"Wrote {arguments.out}.")
    return 0
