"""Few-shot learning from labels, arrays, names or sketches, as a logged run."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from detfs.bundle.gpu_memory import translate_memory_errors
from detfs.bundle.model import Model
from detfs.errors import ConfigError
from detfs.evaluation.score_logging import log_validation
from detfs.fewshot.pipeline import learn
from detfs.io.inputs import DatasetInput, PathLike, load_dataset
from detfs.prompts.prompt_inputs import find_supports, read_prompt_inputs
from detfs.training.run_log import start_run
from detfs.workflows.runs import load_validation


@translate_memory_errors()
def run_learning(
    model: Model,
    data: Any,
    *,
    names: Iterable[str],
    sketches: Mapping[str, PathLike] | None,
    images: PathLike | None,
    split: str | None,
    shots: int | None,
    finetune: bool,
    complete: bool,
    unlabeled: PathLike | None,
    validation: DatasetInput | None,
    **options: Any,
) -> Model:
    """See `Detector.learn` for the arguments."""
    ground_truth = load_validation(validation)
    if names or sketches:
        if complete:
            raise ConfigError("Names and sketches label only some objects. Omit `complete`.")
        read_labels = partial(load_dataset, data, images, split, "adapt")
        paths, labels = read_prompt_inputs(data, read_labels, unlabeled)
        examples = find_supports(model, paths, labels, names=names, sketches=sketches, shots=shots)
        data, shots, unlabeled = examples.to_supports(), None, None
    with start_run(model, "learn", shots=shots, finetune=finetune, complete=complete) as run:
        model = learn(
            model,
            data,
            images=images,
            split=split,
            shots=shots,
            finetune=finetune,
            complete=complete,
            unlabeled=unlabeled,
            validation=ground_truth,
            **options,
        )
        log_validation(run, model, ground_truth)
    return model
