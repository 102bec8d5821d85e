"""Running a model on labeled images, and scoring its results."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from detfs.bundle.model import Model
from detfs.classification.egnn_rescoring import get_refiner
from detfs.data.fingerprints import DuplicateFinder
from detfs.errors import ConfigError
from detfs.evaluation.error_analyzer import ErrorAnalyzer
from detfs.evaluation.evaluator import Evaluator
from detfs.evaluation.metrics import Metrics
from detfs.evaluation.score_logging import log_evaluation
from detfs.inference.result_pipeline import stream_results
from detfs.io.inputs import PathLike
from detfs.structures import Dataset
from detfs.training.loop import track_progress
from detfs.verdict_rules import VerdictRules


def evaluate_model(
    model: Model,
    ground_truth: Dataset,
    *,
    rule: str,
    threshold: float | None,
    rules: VerdictRules,
    classes: Iterable[str] | None,
    exclude: Iterable[str] | None,
    refine: PathLike | None,
    outcomes: PathLike | None,
    report: PathLike | None,
    force: bool,
) -> Metrics:
    """See `Detector.evaluate` for the arguments."""
    if refine and report:
        raise ConfigError("A report analyzes the model as stored. Omit `refine` or `report`.")
    thresholds = {
        name: model.get_threshold(name) if threshold is None else threshold
        for name in model.classes
    }
    evaluator = Evaluator(
        ground_truth,
        thresholds,
        rule,
        rules,
        None if report is None else Path(report).expanduser(),
        DuplicateFinder(model.replay_buffer.fingerprints),
        force=force,
        classes=classes,
        exclude=exclude,
        outcomes_path=None if outcomes is None else Path(outcomes).expanduser(),
        detects_anomalies=model.detects_anomalies,
    )
    pixels = track_progress(evaluator.iter_images(), "detecting", len(ground_truth.images))
    if report is not None:
        analyzer = ErrorAnalyzer(model, ground_truth, thresholds, pixels)
        metrics = evaluator(analyzer.results, analyzer.build_analysis_data)
    else:
        unfiltered = replace(model, rules=VerdictRules())  # AP covers all objects.
        refiner = None if refine is None else get_refiner(model, str(refine))
        results = stream_results(unfiltered, pixels, threshold=0, refiner=refiner, prefetch=True)
        metrics = evaluator(list(results))
    log_evaluation(model, ground_truth, metrics)
    return metrics
