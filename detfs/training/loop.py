"""The training loop that every procedure uses, and progress reporting."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from itertools import islice
from operator import length_hint
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

from detfs.bundle.gpu_memory import translate_memory_errors
from detfs.bundle.runtime import Runtime
from detfs.errors import TrainingError
from detfs.training.checkpoints import Checkpoint
from detfs.training.distributed import SINGLE_PROCESS, DistributedContext
from detfs.training.run_log import join_run

type Losses = dict[str, Tensor]
type ParameterGroups = Sequence[tuple[Iterable[nn.Parameter], float]]  # with learning rates

WARMUP_FRACTION = 0.04
MAX_GRADIENT_NORM = 5.0
LOG_INTERVAL = 10  # steps

PROGRESS_CALLBACK: ContextVar[Callable[[str, int, int], None] | None] = ContextVar(
    "progress_callback", default=None
)
"""Replaces progress bars. Receives (stage name, completed count, total); may raise to cancel."""


class Schedule(Protocol):
    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer: ...

    def compute_learning_rate_factor(self, step: int, steps: int) -> float: ...


def track_progress[Item](
    items: Iterable[Item], name: str, total: int | None = None
) -> Iterator[Item]:
    """Yield `items`, with a progress bar if the main process writes to a terminal."""
    if (callback := PROGRESS_CALLBACK.get()) is None:
        disable = None if DistributedContext.from_environment().is_main_process else True
        yield from tqdm(items, desc=name, total=total, disable=disable, leave=False)
        return
    for completed_count, item in enumerate(items):
        callback(name, completed_count, total or length_hint(items))
        yield item


def compute_learning_rate_factor(step: int, steps: int) -> float:
    """Linear warmup multiplied by cosine decay to zero."""
    warmup = min(1, (step + 1) / (WARMUP_FRACTION * steps))
    return warmup * (1 + math.cos(math.pi * step / steps)) / 2


class _LossModule(nn.Module):
    """Wraps a loss function and its parameters, since `DistributedDataParallel` needs a module."""

    def __init__(
        self, parameters: list[nn.Parameter], compute_losses: Callable[[Any], Losses]
    ) -> None:
        super().__init__()
        self.trained_parameters = nn.ParameterList(parameters)
        self.compute_losses = compute_losses

    def forward(self, batch: Any) -> Losses:
        return self.compute_losses(batch)


@translate_memory_errors()
def optimize_parameters[Batch](
    parameter_groups: ParameterGroups,
    batches: Iterable[Batch],
    compute_losses: Callable[[Batch], Losses],
    *,
    steps: int,
    runtime: Runtime,
    name: str,
    log_dir: str | None,
    checkpoint: Checkpoint | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    schedule: Schedule | None = None,
) -> None:
    """Minimize the sum of the losses with AdamW and cosine decay, or with `schedule`.

    In `distributed` training, the processes' losses must sum to the batch's loss. With a
    `checkpoint`, `batches` must start after `checkpoint.step`.
    """
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in group if parameter.numel()], "initial_lr": lr}
        for group, lr in parameter_groups
    ]
    parameters = [parameter for group in groups for parameter in group["params"]]
    if schedule is None:
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(groups, fused=True)
        compute_factor: Callable[[int, int], float] = compute_learning_rate_factor
    else:
        optimizer = schedule.build_optimizer(groups)
        compute_factor = schedule.compute_learning_rate_factor
    completed_steps = 0
    if checkpoint is not None:
        checkpoint.restore_state(optimizer)
        completed_steps = checkpoint.step
    # The factor depends only on the step, so a resumed run needs no saved scheduler state.
    scheduler = LambdaLR(
        optimizer,
        lambda step: compute_factor(step, max(steps, 1)),
        last_epoch=completed_steps - 1,
    )
    loss_module: nn.Module = _LossModule(parameters, compute_losses)
    if distributed.world_size > 1:
        loss_module = DistributedDataParallel(loss_module)
    with join_run(log_dir) as run:
        stage = run.begin_stage(name)
        remaining_steps = steps - completed_steps
        batches = track_progress(islice(batches, remaining_steps), name, remaining_steps)
        for step, batch in enumerate(batches, start=completed_steps + 1):
            with torch.enable_grad():
                with runtime.autocast():
                    losses = loss_module(batch)
                values = torch.stack(list(losses.values()))
                # DDP averages gradients; scaling by the world size makes that a sum.
                (distributed.world_size * values.sum()).backward(inputs=parameters)
            values = distributed.all_reduce_sum(values.detach())
            gradient_norm = nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
            if not (values.sum() + gradient_norm).isfinite():
                non_finite_names = [
                    key for key, value in zip(losses, values, strict=True) if not value.isfinite()
                ]
                raise TrainingError(
                    f"The loss is not finite at step {step} of {steps} "
                    f"({', '.join(non_finite_names) or 'its gradient'}). Lower the learning rate, "
                    "or set precision=fp32."
                )
            learning_rate = float(max(scheduler.get_last_lr()))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if checkpoint is not None:
                checkpoint.save_if_due(optimizer, step, is_last_step=step == steps)
            if run.is_enabled and (step % LOG_INTERVAL == 0 or step == steps):
                scalars = dict(zip(losses, values.tolist(), strict=True))
                scalars |= {"total": values.sum().item(), "learning_rate": learning_rate}
                run.add_scalars(stage, scalars, step)
            run.validate_if_due(name, step, steps)
