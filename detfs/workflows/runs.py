"""The seed, the validation data and the provenance of one training run."""

from dataclasses import replace

from detfs.bundle.model import Model
from detfs.io.inputs import DatasetInput, load_dataset
from detfs.settings import replace_seed
from detfs.structures import Dataset


def override_seed(model: Model, seed: int | None) -> Model:
    return model if seed is None else replace(model, settings=replace_seed(model.settings, seed))


def load_validation(data: DatasetInput | None) -> Dataset | None:
    return None if data is None else load_dataset(data, None, None, "eval")


def record_run(model: Model, operation: str, **options: float | None) -> Model:
    """Add the run to the provenance of `model`, with those of `options` that are set."""
    values = {name: value for name, value in options.items() if value}
    return replace(model, provenance=model.provenance.add_run(operation, model.settings, **values))
