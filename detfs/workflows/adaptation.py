"""Domain adaptation on a sample of the target images, as a logged run."""

from collections.abc import Iterable

import numpy as np

from detfs.adaptation.pipeline import adapt_model, map_to_model_classes
from detfs.bundle.gpu_memory import translate_memory_errors
from detfs.bundle.model import Model
from detfs.data.in_memory import create_unlabeled_dataset
from detfs.data.sampling import sample_shots, subsample_dataset
from detfs.io.inputs import PathLike, find_image_paths
from detfs.structures import Dataset
from detfs.training.run_log import start_run
from detfs.workflows.runs import record_run


@translate_memory_errors()
def run_adaptation(
    model: Model,
    source: Dataset,
    target: Dataset,
    *,
    pictures: int | None,
    boxes: int | None,
    shots: int | None,
    complete: bool,
    good: Iterable[PathLike] | PathLike | None,
) -> Model:
    """See `Detector.adapt` for the arguments."""
    rng = np.random.default_rng(model.settings.seed)
    target = subsample_dataset(target, image_count=pictures, max_boxes_per_class=boxes, rng=rng)
    if shots is not None:
        target = sample_shots(target, shots, rng)
    datasets = map_to_model_classes(model, source=source, target=target)
    good_dataset = None if good is None else create_unlabeled_dataset(find_image_paths(good))
    with start_run(model, "adapt", pictures=pictures, boxes=boxes, shots=shots):
        model = adapt_model(model, *datasets, complete=complete, good=good_dataset)
    return record_run(model, "adapt")
