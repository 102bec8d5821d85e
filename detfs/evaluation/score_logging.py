"""The average precision that TensorBoard receives, from validation and from evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from detfs.bundle.model import Model
from detfs.data.images import load_labeled_image
from detfs.evaluation.metrics import Metrics, compute_metrics
from detfs.inference.predictor import PredictOptions, predict_images
from detfs.metrics.matching import check_common_classes
from detfs.structures import Dataset
from detfs.training.loop import track_progress
from detfs.training.run_log import RunLog, start_run


def get_scores(metrics: Metrics) -> dict[str, float]:
    scores = {"AP": metrics.ap, "AP50": metrics.ap50, "AP75": metrics.ap75}
    return scores | {f"AP of {name}": row.ap for name, row in metrics.per_class.items()}


def compute_validation_scores(model: Model, ground_truth: Dataset) -> dict[str, float]:
    images = track_progress(ground_truth.images, "validating")
    pixels = (load_labeled_image(image)[0] for image in images)
    results = predict_images(model, pixels, PredictOptions(threshold=0), prefetch=True)
    return get_scores(compute_metrics(ground_truth, results))


@contextmanager
def log_base_training(model: Model, dataset: Dataset, validation: Dataset | None) -> Iterator[None]:
    """Log a run in which the network of `model` is trained in place, and validated at intervals."""
    model = replace(model, classes=dataset.classes)
    with start_run(model, "train") as run:
        if validation is not None:
            check_common_classes(validation, model.classes, quiet=True)
            run.set_validator("train", lambda: compute_validation_scores(model, validation))
        yield


def log_validation(run: RunLog, model: Model, validation: Dataset | None) -> None:
    """Add the scores of the learned `model` at the last step of `run`."""
    if validation is not None and run.is_enabled:
        run.add_scalars("validation", compute_validation_scores(model, validation), run.last_step)


def log_evaluation(model: Model, ground_truth: Dataset, metrics: Metrics) -> None:
    """Log a run with `metrics`, and the settings that `model` was last trained with."""
    training_runs = [run for run in model.provenance.runs if run.operation != "calibrate"]
    training = training_runs[-1] if training_runs else None
    with start_run(model, "eval", training=training, data=Path(ground_truth.origin).name) as run:
        run.add_scalars("eval", get_scores(metrics), step=0)
