"""The optimizer of the class-map heads: Muon (Jordan et al. 2024) for their hidden layers."""

from typing import Any

import torch

WARMUP_FRACTION, DECAY_FRACTION = 0.015, 0.7  # of the steps
MAX_OUTPUT_WIDTH = 5  # a layer with at most this many outputs is an output layer


class MuonWithAdamW(torch.optim.Optimizer):
    """Updates one group of parameters, with AdamW for the vectors and the output layers."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0})
        (group,) = groups
        # `torch.optim.Muon` accepts only matrices, so it gets views of the convolutions' weights.
        self._matrices = {
            parameter: parameter.detach().view(len(parameter), -1)
            for parameter in group["params"]
            if parameter.ndim > 1 and len(parameter) > MAX_OUTPUT_WIDTH
        }
        others = [parameter for parameter in group["params"] if parameter not in self._matrices]
        self._optimizers = (
            torch.optim.Muon(
                list(self._matrices.values()), weight_decay=0.01, adjust_lr_fn="match_rms_adamw"
            ),
            torch.optim.AdamW(others, betas=(0.9, 0.99), fused=True),
        )

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter, matrix in self._matrices.items():
            matrix.grad = None if parameter.grad is None else parameter.grad.flatten(1)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            optimizer.step()


class MuonSchedule:
    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return MuonWithAdamW(groups)

    def compute_learning_rate_factor(self, step: int, steps: int) -> float:
        """Linear warmup, a constant phase, and linear decay to zero."""
        return min(1, (step + 1) / (WARMUP_FRACTION * steps), (1 - step / steps) / DECAY_FRACTION)
