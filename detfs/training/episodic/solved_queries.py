"""The queries of solved episodes, and their reflections.

The heads read a token only through the class models and through cosines. Reflecting the token grid
and permuting the maps therefore gives them a new input, without a pass of the backbone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.class_maps.class_models import ClassModels
from detfs.modeling.class_maps.samples import MAP_COUNT


@dataclass(frozen=True)
class SolvedQueries:
    features: Features
    models: ClassModels  # one for all queries, or one for each
    boxes: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts` that have one model each, and equally many queries."""
        models = ClassModels.concatenate([part.models for part in parts])
        indices = torch.arange(len(parts), device=parts[0].boxes.device)
        return cls(
            Features.concatenate([part.features for part in parts]),
            models[indices.repeat_interleave(len(parts[0].boxes))],
            torch.cat([part.boxes for part in parts]),
            torch.cat([part.labels for part in parts]),
        )

    def select_queries(self, rows: slice) -> Self:
        """Select `rows` of queries that share one model."""
        features = Features(self.features.tokens[rows], self.features.pixels[rows])
        return replace(self, features=features, boxes=self.boxes[rows], labels=self.labels[rows])

    def flip_horizontally(self) -> Self:
        width, _ = self.features.size
        boxes = self.boxes[..., [2, 1, 0, 3]] * self.boxes.new_tensor([-1, 1, -1, 1])
        models = _permute_maps(self.models, [1, 0, 3, 2, 4, 5, 6, 7, 8])
        models.map_weights[:, :, 5::MAP_COUNT] *= -1  # the x offsets
        return replace(
            self,
            features=Features(self.features.tokens.flip(2), self.features.pixels.flip(2)),
            models=models,
            boxes=boxes + boxes.new_tensor([width, 0, width, 0]),
        )

    def transpose(self) -> Self:
        models = _permute_maps(self.models, [0, 2, 1, 3, 4, 6, 5, 8, 7])
        priors = torch.cat([models.priors[..., [1, 0, 3, 2]], models.priors[..., 4:]], dim=2)
        tokens = self.features.tokens.transpose(1, 2).contiguous()
        return replace(
            self,
            features=Features(tokens, self.features.pixels.transpose(1, 2).contiguous()),
            models=replace(models, priors=priors),
            boxes=self.boxes[..., [1, 0, 3, 2]],
        )


def _permute_maps(models: ClassModels, order: list[int]) -> ClassModels:
    """Return a copy whose maps are in `order`. `MAP_COUNT` lists their original order."""
    weights = models.map_weights.unflatten(2, (-1, MAP_COUNT))[:, :, :, order]
    return replace(models, map_weights=weights.flatten(2, 3))
