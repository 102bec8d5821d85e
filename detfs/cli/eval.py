"""Score a model, or a file of detections, against ground truth."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from detfs.cli.anomaly_scores import run_anomaly_evaluation
from detfs.cli.data_options import (
    add_class_options,
    add_data_options,
    add_shift_option,
    read_dataset_argument,
)
from detfs.cli.model_comparison import run_comparison
from detfs.cli.model_options import add_model_options, load_detector
from detfs.cli.output_options import add_force_option
from detfs.cli.scores_file import write_scores
from detfs.cli.training_options import get_log_directory
from detfs.cli.values import parse_fraction
from detfs.cli.verdict_options import (
    add_refine_option,
    add_verdict_options,
    apply_verdict_options,
    get_verdict_options,
)
from detfs.errors import ConfigError
from detfs.files import defer_output_errors

if TYPE_CHECKING:
    from detfs.detector import Detector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_options(parser)
    input_group = parser.add_mutually_exclusive_group(required=True)
    input_group.add_argument(
        "--model",
        type=Path,
        action="append",
        default=[],
        dest="models",
        metavar="MODEL",
        help="the model to run on the images; repeat it to compare models",
    )
    input_group.add_argument(
        "--detections",
        type=Path,
        metavar="FILE.json",
        help="COCO detections, as `detfs predict --threshold 0` writes them",
    )
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="also write the scores here")
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE.html",
        help="also write an error analysis report",
    )
    parser.add_argument(
        "--rule",
        choices=("uncapped", "coco", "voc07", "voc"),
        default="uncapped",
        help="COCO AP over all detections (default) or the top 100 per image and class, or "
        "VOC AP with 11-point (voc07) or all-point interpolation",
    )
    parser.add_argument(
        "--threshold",
        type=parse_fraction,
        metavar="T",
        help="for all metrics except AP (default: the model's, or 0.35 for --detections)",
    )
    parser.add_argument("--good", type=Path, metavar="DIR", help="extra images of good parts")
    parser.add_argument(
        "--outcomes",
        type=Path,
        metavar="FILE.csv",
        help="also write each true positive, false positive and miss, with its IoU and cause",
    )
    parser.add_argument(
        "--novel",
        action="append",
        metavar="A,B",
        help="also report the means of these classes and of the other (base) classes",
    )
    add_class_options(parser)
    add_verdict_options(parser)
    add_refine_option(parser)
    add_shift_option(parser)
    add_model_options(parser)
    add_force_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from detfs.data.class_names import select_class_names
    from detfs.data.in_memory import add_background_images
    from detfs.evaluation.evaluator import Evaluator
    from detfs.evaluation.mvtec import is_mvtec_layout
    from detfs.io.detections_file import read_detections
    from detfs.io.output_validation import check_outputs
    from detfs.metrics.calibration import BEST_F1_THRESHOLD
    from detfs.verdict_rules import VerdictRules

    if arguments.detections and (arguments.shift or arguments.refine):
        option = "--shift" if arguments.shift else "--refine"
        raise ConfigError(f"{option} applies during inference, so it requires --model.")
    if is_mvtec_layout(arguments.data) and not (arguments.split or arguments.data_format):
        return run_anomaly_evaluation(arguments, arguments.data)
    ground_truth = add_background_images(read_dataset_argument(arguments, "eval"), arguments.good)
    check_outputs(
        [(arguments.out, "scores"), (arguments.report, "report"), (arguments.outcomes, "table")],
        [ground_truth, *arguments.models, arguments.detections],
        force=arguments.force,
    )
    if arguments.novel:  # An unknown name is reported before any inference.
        select_class_names(ground_truth.classes, arguments.novel, None, ground_truth.origin)
    if len(arguments.models) > 1:
        if arguments.outcomes or arguments.novel:
            raise ConfigError("--outcomes and --novel apply to one model. Pass one --model.")
        return run_comparison(arguments, ground_truth)
    options = {name: getattr(arguments, name) for name in ("rule", "classes", "exclude", "force")}
    with defer_output_errors():
        if arguments.models:
            (arguments.model,) = arguments.models
            apply_verdict_options(detector := _load_logged_detector(arguments), arguments)
            if detector.detects_anomalies and not detector.classes:
                return run_anomaly_evaluation(arguments, ground_truth, detector)
            metrics = detector.evaluate(
                ground_truth,
                threshold=arguments.threshold,
                refine=arguments.refine,
                outcomes=arguments.outcomes,
                report=arguments.report,
                **options,
            )
        else:
            results, classes = read_detections(arguments.detections, ground_truth)
            threshold = BEST_F1_THRESHOLD if arguments.threshold is None else arguments.threshold
            thresholds = dict.fromkeys(classes, threshold)
            evaluator = Evaluator(
                ground_truth,
                thresholds,
                verdict_rules=VerdictRules(**get_verdict_options(arguments)),
                report_path=arguments.report,
                outcomes_path=arguments.outcomes,
                **options,
            )
            metrics = evaluator(results)
        if arguments.novel:
            metrics = metrics.split_novel(arguments.novel)
        print(f"{metrics.table()}\n{metrics.format_details()}")
        if metrics.decisions:
            print(f"\n{metrics.decisions.format_summary()}")
        if arguments.out:
            write_scores(metrics.to_dict(), arguments.out, force=arguments.force)
    if arguments.report:
        print(f"Wrote {arguments.report}.")
    return 0


def _load_logged_detector(arguments: argparse.Namespace) -> Detector:
    """The evaluation is logged beside the model's training runs, if those are still there."""
    from detfs.config import quote_override_value

    if os.access(log_directory := get_log_directory(arguments.model), os.W_OK):
        override = f"log_dir={quote_override_value(str(log_directory))}"
        arguments.overrides = [override, *arguments.overrides]
    return load_detector(arguments)
