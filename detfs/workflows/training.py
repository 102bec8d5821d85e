"""Base training, from a preset to a model with its image statistics."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from detfs.bundle.components import ComponentClasses, set_component_classes
from detfs.bundle.gpu_memory import translate_memory_errors
from detfs.bundle.model import Model
from detfs.bundle.pretrained import create_untrained_model
from detfs.config import compose_settings
from detfs.data.sampling import drop_empty_classes, exclude_classes
from detfs.evaluation.score_logging import log_base_training
from detfs.inference.image_check import extend_image_statistics
from detfs.io.inputs import DatasetInput, PathLike
from detfs.structures import Dataset
from detfs.training.base_training import train_base_model
from detfs.training.distributed import DistributedContext
from detfs.workflows.runs import load_validation, record_run


def create_base_model(
    preset: PathLike,
    device: str | None,
    overrides: Sequence[str],
    components: ComponentClasses | None,
) -> Model:
    settings = compose_settings(preset, overrides=overrides)
    settings = set_component_classes(settings, components)
    return create_untrained_model(settings, preset, device=device)


@translate_memory_errors()
def run_base_training(
    model: Model,
    dataset: Dataset,
    exclude: Iterable[str],
    checkpoints: PathLike | None,
    validation: DatasetInput | None,
) -> Model:
    """See `Detector.train` for the arguments."""
    dataset = drop_empty_classes(exclude_classes(dataset, exclude))
    with log_base_training(model, dataset, load_validation(validation)):
        model = train_base_model(
            model,
            dataset,
            checkpoint_directory=None if checkpoints is None else Path(checkpoints).expanduser(),
            distributed=DistributedContext.from_environment(),
        )
    return record_run(extend_image_statistics(model, dataset), "train")
