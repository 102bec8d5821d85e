"""Label-set operations (Alfassy et al. 2019): union, intersection and subtraction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BinaryOperator = Callable[[Tensor, Tensor], Tensor]


def _subtract_clamped(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).relu()


class Operation(NamedTuple):
    analytic: BinaryOperator  # on features, and on multi-hot label sets
    residual: BinaryOperator  # the learned network adds its output to this


OPERATIONS = {
    "union": Operation(torch.maximum, torch.add),
    "intersection": Operation(torch.minimum, torch.minimum),
    "subtraction": Operation(_subtract_clamped, _subtract_clamped),
}


def rectify_features(features: Tensor, median: Tensor) -> Tensor:
    """The part of image `features` above `median`, which is common to all images."""
    return (features - median).relu()


@dataclass(frozen=True)
class MultiLabelProbe:
    """One logistic regression for each class, on rectified features."""

    classes: list[str]
    median: Tensor  # (D,)
    weights: Tensor  # (1 + D, C); the first row is the bias

    def compute_logits(self, features: Tensor) -> Tensor:
        """(B, C) logits of (B, D) image `features`, which are not yet rectified."""
        return rectify_features(features, self.median) @ self.weights[1:] + self.weights[0]


class SetNetwork(nn.Module):
    def __init__(self, *, dim: int, width: int, residual: BinaryOperator) -> None:
        super().__init__()
        self.residual, output_layer = residual, nn.Linear(width, dim)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.blocks = nn.Sequential()
        for input_dim in (2 * dim, width):
            self.blocks.extend([nn.Linear(input_dim, width), nn.BatchNorm1d(width), nn.LeakyReLU()])
        self.blocks.append(output_layer)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return (self.residual(first, second) + self.blocks(torch.cat([first, second], 1))).relu()


class LaSO(nn.Module):
    """The set-operation networks and their classifier, on non-negative (B, D) features."""

    median: Tensor  # (D,) of the training images' features; see `rectify_features`

    def __init__(self, *, dim: int, class_count: int, width: int = 256) -> None:
        super().__init__()
        self.register_buffer("median", torch.zeros(dim))
        self.classifier = nn.Linear(dim, class_count)
        self.networks = nn.ModuleDict(
            {
                name: SetNetwork(dim=dim, width=width, residual=operation.residual)
                for name, operation in OPERATIONS.items()
            }
        )

    def compute_losses(
        self, x: Tensor, y: Tensor, x_labels: Tensor, y_labels: Tensor
    ) -> dict[str, Tensor]:
        """The losses of feature pairs with (B, C) labels. Only "classes" trains `classifier`."""
        compute_bce, networks = F.binary_cross_entropy_with_logits, self.networks
        weight, bias = self.classifier.weight.detach(), self.classifier.bias.detach()
        outputs = {name: network(x, y) for name, network in networks.items()}
        swapped_outputs = {name: network(y, x) for name, network in networks.items()}
        set_losses = [
            compute_bce(
                F.linear(outputs[name], weight, bias), operation.analytic(x_labels, y_labels)
            )
            for name, operation in OPERATIONS.items()
        ]
        symmetry_losses = [
            F.mse_loss(outputs[name], swapped_outputs[name]) for name in ("union", "intersection")
        ]
        reconstruction_losses = [
            F.mse_loss(networks["union"](results["subtraction"], outputs["intersection"]), original)
            for results, original in ((outputs, x), (swapped_outputs, y))
        ]
        return {
            "classes": compute_bce(self.classifier(x), x_labels)
            + compute_bce(self.classifier(y), y_labels),
            "sets": torch.stack(set_losses).sum(),
            "symmetry": torch.stack(symmetry_losses).sum(),
            "collapse": torch.stack(reconstruction_losses).sum(),
        }
