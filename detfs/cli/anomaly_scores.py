"""`detfs eval` on MVTec's layout, or of a model that knows only good parts."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from detfs.cli.model_options import load_detector
from detfs.cli.scores_file import write_scores
from detfs.cli.verdict_options import apply_verdict_options
from detfs.errors import ConfigError

if TYPE_CHECKING:
    from detfs.detector import Detector
    from detfs.io.inputs import DatasetInput

BOX_OPTIONS = ("detections", "outcomes", "novel", "classes", "exclude", "refine", "shift")


def run_anomaly_evaluation(
    arguments: argparse.Namespace, data: DatasetInput, detector: Detector | None = None
) -> int:
    """Score the anomaly check of `detector`, or of --model, on `data`."""
    from detfs.evaluation.anomaly_evaluation import evaluate_anomalies
    from detfs.evaluation.anomaly_report import write_anomaly_report
    from detfs.evaluation.parts import read_parts
    from detfs.io.output_validation import check_outputs

    if names := [name for name in BOX_OPTIONS if getattr(arguments, name)]:
        raise ConfigError(f"--{names[0]} does not apply to the scores of anomalies. Omit it.")
    if len(arguments.models) > 1 or arguments.threshold is not None:
        raise ConfigError("Anomalies are scored for one --model, with no --threshold.")
    if detector is None:
        (arguments.model,) = arguments.models
        apply_verdict_options(detector := load_detector(arguments), arguments)
    parts = read_parts(data, arguments.good, detector.rules.region)
    input_paths = [
        path
        for part in parts
        for path in (part.image.source, part.mask_path)
        if isinstance(path, Path)
    ]
    check_outputs(
        [(arguments.out, "scores"), (arguments.report, "report")],
        [arguments.model, *input_paths],
        force=arguments.force,
    )
    metrics = evaluate_anomalies(detector.model, parts)
    print(metrics.table())
    if arguments.out:
        write_scores(metrics.to_dict(), arguments.out, force=arguments.force)
    if arguments.report:
        write_anomaly_report(
            detector.model, parts, metrics, arguments.report, force=arguments.force
        )
        print(f"Wrote {arguments.report}.")
    return 0
