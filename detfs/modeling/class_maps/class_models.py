"""Everything that is specific to a class, as the solver produces it and the heads read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling.class_maps.features import compute_block_cosines
from detfs.modeling.class_maps.samples import MAP_COUNT, REGION_RIDGE_COUNT, RIDGE_COUNT

PRIOR_COUNT = 6 + RIDGE_COUNT


@dataclass(frozen=True)
class ClassModels:
    """The models of C classes for each of B images, on tokens of width F."""

    token_mean: Tensor  # (B, F)
    map_weights: Tensor  # (B, C, RIDGE_COUNT * MAP_COUNT, F + 1)
    region_weights: Tensor  # (B, C, REGION_RIDGE_COUNT * 3, 2 * F + 1): IoU, precision, recall
    representatives: Tensor  # (B, C, 1 + modes, F) the supports' mean, then their clusters' centers
    # (B, C, PRIOR_COUNT) mean and std of log width and height, log shot count, the share of the
    # background that resembles the class, and each token ridge's response to the supports
    priors: Tensor

    @classmethod
    def create_zeros(cls, *, class_count: int, mode_count: int, width: int) -> Self:
        shapes = [
            (RIDGE_COUNT * MAP_COUNT, width + 1),
            (REGION_RIDGE_COUNT * 3, 2 * width + 1),
            (1 + mode_count, width),
            (PRIOR_COUNT,),
        ]
        return cls(
            torch.zeros(1, width), *(torch.zeros(1, class_count, *shape) for shape in shapes)
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate along B."""
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, index: Tensor | slice) -> Self:
        return replace(self, **{name: tensor[index] for name, tensor in vars(self).items()})

    def map_classes(self, function: Callable[[str, Tensor], Tensor]) -> Self:
        """Apply `function` to the name and the tensor of each field that has a class dimension."""
        fields = {k: function(k, v) for k, v in vars(self).items() if k != "token_mean"}
        return replace(self, **fields)

    def take_classes(self, classes: Tensor) -> Self:
        """Select (B, S) `classes`, from the models of each image or from one model for all."""
        rows = torch.arange(self.priors.shape[0], device=classes.device)[:, None]
        return self.map_classes(lambda _, tensor: tensor[rows, classes])

    def append_empty_classes(self, count: int) -> Self:
        """Append `count` classes whose maps are zero."""
        return self.map_classes(lambda _, x: F.pad(x, (0, 0) * (x.ndim - 2) + (0, count)))

    def compute_cosines(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines of (B, N, F) `embeddings` to the modes, and to the supports' mean.

        Their shapes are (B, N, C, modes, BLOCK_COUNT) and (B, N, C, BLOCK_COUNT).
        """
        cosines = compute_block_cosines(embeddings, self.representatives.flatten(1, 2))
        cosines = cosines.unflatten(2, self.representatives.shape[1:3])
        return cosines[:, :, :, 1:], cosines[:, :, :, 0]
