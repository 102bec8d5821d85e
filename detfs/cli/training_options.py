"""The options of every command that writes a model."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detfs.cli.data_options import add_data_options, add_shift_option, read_dataset_argument
from detfs.cli.model_options import add_model_options
from detfs.cli.output_options import add_force_option
from detfs.cli.values import parse_class_fraction
from detfs.errors import ConfigError, OutputError
from detfs.files import check_output, find_unused_path, is_stream

if TYPE_CHECKING:
    from detfs.data.formats.discovery.label_sets import Purpose
    from detfs.detector import Detector
    from detfs.io.output_validation import Input
    from detfs.stamps import OutputKind
    from detfs.structures import Dataset


DATA_OPTIONS = ("images", "split", "data_format", "rename", "shift", "classes", "exclude")


def add_training_options(
    parser: argparse.ArgumentParser, *, is_data_optional: bool = False
) -> None:
    (add_optional_data_options if is_data_optional else add_data_options)(parser)
    parser.add_argument(
        "--preset",
        metavar="NAME",
        help="`default`, `fast`, `accurate` for a larger backbone, `paper` for a ResNet, or the "
        "path of your own .yaml file",
    )
    add_run_options(parser)


def add_optional_data_options(parser: argparse.ArgumentParser) -> None:
    add_data_options(parser, help="a label file or a dataset directory; optional with --good")
    (data_action,) = (action for action in parser._actions if action.dest == "data")
    data_action.nargs, data_action.required = argparse.OPTIONAL, False


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="MODEL", help="the model file to write"
    )
    add_force_option(parser)
    add_shift_option(parser)
    parser.add_argument("--seed", type=int, metavar="S", help="the random seed (default: 0)")
    add_model_options(parser)


def add_validation_options(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--validation", type=Path, metavar="DATA", help=help)
    parser.add_argument(
        "--validation-images", type=Path, metavar="DIR", help="as --images, for --validation"
    )
    parser.add_argument("--validation-split", metavar="NAME", help="as --split, for --validation")


def add_recall_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recall",
        type=parse_class_fraction,
        action="append",
        default=[],
        metavar="CLASS=R",
        help="choose this class's threshold for a recall such as 0.9, not for F1; may be repeated",
    )


def add_embed_crops_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--embed-crops",
        action="store_true",
        help="store the replay crops of your images in the model file, not in a file beside it",
    )


def read_optional_dataset(arguments: argparse.Namespace, purpose: Purpose) -> Dataset | None:
    """Read DATA if it was passed. Without it, the options that describe it are an error."""
    if arguments.data:
        return read_dataset_argument(arguments, purpose)
    if names := [name for name in DATA_OPTIONS if getattr(arguments, name, None)]:
        raise ConfigError(f"--{names[0].replace('_', '-')} applies to DATA. Pass DATA, or omit it.")
    return None


def read_validation_dataset(arguments: argparse.Namespace) -> Dataset | None:
    from detfs.data.formats.reader import read_dataset

    if not arguments.validation:
        if arguments.validation_images or arguments.validation_split:
            raise ConfigError(
                "--validation-images and --validation-split describe --validation. Pass that too."
            )
        return None
    return read_dataset(
        arguments.validation,
        images=arguments.validation_images,
        split=arguments.validation_split,
        rename=dict(arguments.rename),
        purpose="eval",
    )


def load_initial_detector(arguments: argparse.Namespace) -> Detector:
    """Load --model, on which a preset file acts as overrides, or else the shipped heads."""
    from detfs.config import convert_preset_to_overrides, is_preset_file
    from detfs.detector import Detector

    preset, overrides = arguments.preset, get_training_overrides(arguments)
    if not arguments.model:
        return Detector.pretrained(
            preset or "default", device=arguments.device, overrides=overrides
        )
    if preset and is_preset_file(preset):
        overrides = [*convert_preset_to_overrides(preset), *overrides]
        preset = None
    detector = Detector.load(arguments.model, device=arguments.device, overrides=overrides)
    if preset not in (None, stored_preset := detector.model.settings.preset):
        raise ConfigError(
            f"{arguments.model} has the preset {stored_preset!r}, which cannot be changed. "
            "Omit --preset, or omit --model to start from the shipped heads."
        )
    return detector


def get_log_directory(model_path: Path) -> Path:
    return Path(f"{model_path}.logs")


def get_training_overrides(arguments: argparse.Namespace) -> list[str]:
    """Return the overrides for --out (the TensorBoard directory) and --seed, then --set."""
    from detfs.config import quote_override_value

    seed = [] if arguments.seed is None else [f"seed={arguments.seed}"]
    log_directory = quote_override_value(str(get_log_directory(arguments.out)))
    return [f"log_dir={log_directory}", *seed, *arguments.overrides]


def check_model_output(
    output_path: Path, *inputs: Input, force: bool = False, kind: OutputKind = "detector"
) -> None:
    """Apply the overwrite rule to the model path `output_path`, before the work starts."""
    from detfs.io.output_validation import check_outputs

    if is_stream(output_path):
        raise OutputError(
            f"Cannot write a model to the stream {output_path}. Pass the path of a file."
        )
    check_outputs([(output_path, kind)], inputs, force=force)


def train_and_save(
    dataset: Dataset, output_path: Path, *, force: bool = False, **options: Any
) -> None:
    """Run base training, and resume from the checkpoints beside `output_path` if there are any."""
    from detfs.detector import Detector
    from detfs.training.checkpoints import delete_checkpoints
    from detfs.training.distributed import DistributedContext

    checkpoint_directory = output_path.with_name(f"{output_path.name}.checkpoints")
    detector = Detector.train(dataset, checkpoints=checkpoint_directory, **options)
    if DistributedContext.from_environment().is_main_process:
        save_detector(detector, output_path, force=force)
        delete_checkpoints(checkpoint_directory)


def save_detector(
    detector: Detector, output_path: Path, *, force: bool = False, embed_crops: bool = False
) -> None:
    from detfs.bundle.crops_file import format_crops_notice
    from detfs.data.validation_issues import format_list

    try:
        check_output(output_path, "detector", force=force)
    except OutputError as error:  # `output_path` was modified during training.
        recovery_path = find_unused_path(output_path, "recovered")
        detector.save(recovery_path, embed_crops=embed_crops)
        raise OutputError(f"{error} The new model was saved as {recovery_path}.") from error
    detector.save(output_path, embed_crops=embed_crops, force=force)
    subjects = [format_list(detector.classes, 12)] if detector.classes else []
    subjects += ["whatever differs from the good parts"] * detector.detects_anomalies
    print(f"Wrote {output_path}, which detects {', and '.join(subjects)}.")
    if notice := format_crops_notice(detector.model, output_path, embedded=embed_crops):
        print(notice)
