"""The options of every command that runs a network."""

import argparse
import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from detfs.cli.values import parse_fraction

if TYPE_CHECKING:
    from detfs.detector import Detector


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps (default: CUDA if available)")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a setting, in Hydra syntax; may be repeated",
    )


def add_threshold_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=parse_fraction,
        metavar="T",
        help="the minimum score (default: per class); 0 keeps all, for computing AP",
    )


def _import_torch() -> None:
    """Exempt PyTorch's permanent objects from garbage collection, during import and at exit."""
    if "torch" not in sys.modules:
        gc.disable()
        try:
            import_module("torch")
            gc.freeze()
        finally:
            gc.enable()


def load_detector(arguments: argparse.Namespace) -> Detector:
    """Load the model that `--model` names or, without one, the shipped heads."""
    _import_torch()
    from detfs.detector import Detector

    if arguments.model is None:
        preset = getattr(arguments, "preset", None) or "default"
        return Detector.pretrained(preset, device=arguments.device, overrides=arguments.overrides)
    return Detector.load(arguments.model, device=arguments.device, overrides=arguments.overrides)
