"""The optimizers of the published recipes, whose learning rates decay in steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

SGD_MOMENTUM = 0.9
WARMUP_START_FACTOR = 0.1
DETECTION_WEIGHT_DECAY = 1e-4
DETECTION_WARMUP_STEPS = 250


@dataclass(frozen=True)
class StepSchedule:
    optimizer: Literal["sgd", "adam"]
    weight_decay: float
    decay_points: Sequence[float] = ()  # fractions of the run
    decay_factor: float = 0.1  # multiplies the learning rate at each of `decay_points`
    warmup_steps: int = 0

    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        if self.optimizer == "adam":
            return torch.optim.Adam(groups, weight_decay=self.weight_decay, fused=True)
        return torch.optim.SGD(groups, momentum=SGD_MOMENTUM, weight_decay=self.weight_decay)

    def compute_learning_rate_factor(self, step: int, steps: int) -> float:
        """Linear warmup multiplied by step decay, for the 0-based `step` of `steps`."""
        progress = min(1, step / self.warmup_steps) if self.warmup_steps else 1
        warmup = WARMUP_START_FACTOR + (1 - WARMUP_START_FACTOR) * progress
        decay_count = sum(step >= round(point * steps) for point in self.decay_points)
        return warmup * self.decay_factor**decay_count


def build_detection_schedule(steps: int, decay_points: Sequence[float] = ()) -> StepSchedule:
    """RepMet's SGD for a run of `steps`, of which the warmup takes at most a tenth."""
    warmup_steps = min(DETECTION_WARMUP_STEPS, steps // 10)
    return StepSchedule("sgd", DETECTION_WEIGHT_DECAY, decay_points, warmup_steps=warmup_steps)
