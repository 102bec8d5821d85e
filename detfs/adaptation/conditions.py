"""The conditions that a model was adapted to, which each later adaptation rehearses.

They are stored in the enhancer's `conditions`, with one row for each photometric model.
"""

import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from detfs.adaptation.photometric_model import (
    GRID_SIZE,
    PhotometricModel,
    fit_photometric_models,
    normalize_pixels,
    quantize_intensity,
    sample_photometric_model,
)
from detfs.adaptation.residuals import ResidualPatches, extract_residuals
from detfs.data.pixels import Pixels
from detfs.errors import ModelError
from detfs.modeling.enhancer import ImageEnhancer

log = logging.getLogger(__name__)

RESIDUAL_PROBABILITY = 0.7
# A row has the condition's index, its size ratio, and the fields of a `PhotometricModel`.
FIELD_SHAPES = ((GRID_SIZE, GRID_SIZE), (GRID_SIZE, GRID_SIZE, 3), (3,), (3,))
FIELD_ENDS = np.cumsum([np.prod(shape) for shape in FIELD_SHAPES])


@dataclass(frozen=True)
class Condition:
    photometric_models: Sequence[PhotometricModel]
    size_ratio: float = 1  # of its objects to the source's
    residuals: Sequence[ResidualPatches] = ()  # Not stored, since they are pixels.

    def render_image(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        """A source image in this condition, with residuals or with the modeled sensor noise."""
        photometric_model = sample_photometric_model(self.photometric_models, rng)
        if not self.residuals or rng.random() > RESIDUAL_PROBABILITY:
            return photometric_model.render_image(pixels, rng)
        intensity = photometric_model.apply_gain_and_offset(normalize_pixels(pixels))
        patches = self.residuals[int(rng.integers(len(self.residuals)))]
        return quantize_intensity(patches.add_residuals(intensity, rng))


def fit_condition(
    target: Sequence[Pixels], source: Sequence[Pixels], *, has_residuals: bool
) -> Condition:
    residuals = extract_residuals(target) if has_residuals else []
    return Condition(fit_photometric_models(target, source), residuals=residuals)


def encode_conditions(conditions: Sequence[Condition]) -> Tensor:
    rows = [
        np.concatenate([[index, condition.size_ratio], *map(np.ravel, astuple(model))])
        for index, condition in enumerate(conditions)
        for model in condition.photometric_models
    ]
    return torch.from_numpy(np.array(rows, np.float32))


def read_conditions(enhancer: ImageEnhancer | None) -> list[Condition]:
    """The conditions that `enhancer` was trained on, in chronological order."""
    if enhancer is None:
        return []
    rows = enhancer.conditions.cpu().numpy()
    if not len(rows):
        log.warning(
            "This model's earlier adaptation was saved in model format 4 or older, which has no "
            "record of its condition. To keep that condition, include a few of its images."
        )
        return []
    if rows.shape[1:] != (2 + FIELD_ENDS[-1],) or not (rows[:, 1] > 0).all():
        raise ModelError("The model's record of earlier adaptations is corrupt. Restore the file.")
    groups = (rows[rows[:, 0] == index] for index in np.unique(rows[:, 0]))
    return [Condition(list(map(_decode_model, group)), float(group[0, 1])) for group in groups]


def _decode_model(row: np.ndarray) -> PhotometricModel:
    fields = np.split(row[2:], FIELD_ENDS[:-1])
    return PhotometricModel(*map(np.reshape, fields, FIELD_SHAPES, strict=True))


def balance_photometric_models(conditions: Sequence[Condition]) -> list[PhotometricModel]:
    """All photometric models, repeated so that every condition has the same number."""
    count = max(len(condition.photometric_models) for condition in conditions)
    return [
        model
        for condition in conditions
        for model in islice(cycle(condition.photometric_models), count)
    ]
