"""TTNet's meta-network, its losses and its two training modes."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from detfs.bundle.runtime import Runtime
from detfs.modeling.repmet import POSTERIOR_SCALE
from detfs.task_transfer.tasks import Tasks
from detfs.training.loop import optimize_parameters

TEMPERATURE = 0.1  # of the softmax of a task's correlations
RIDGE = 0.1  # added to the eigenvalues of the correlation matrix
BRANCH_LEARNING_RATE_FACTOR = 0.02  # for the parameters that belong to one branch


@dataclass(frozen=True)
class TransferConfig:
    steps: Annotated[int, Meta(ge=1)] = 100
    learning_rate: Annotated[float, Meta(gt=0)] = 0.05
    consistency_weight: Annotated[float, Meta(ge=0)] = 10.0  # the paper's lambda
    # Once in so many steps, a task's own head is among the inputs.
    self_mode_period: Annotated[int, Meta(ge=1)] = 4


class BranchInputs(NamedTuple):
    """What the K branches read, besides their heads, to predict each of T tasks."""

    correlations: Tensor  # (T, K) -inf for a task that is not an input
    features: Tensor  # (T, K, 3) of the correlations


def compute_branch_inputs(known: Tensor, targets: Tensor | None) -> BranchInputs:
    """Describe the (T, K) correlations of `targets`, given the (K, K) ones of the `known` tasks.

    If `targets` is None, each known task is a target, and has only the others as its inputs.
    The first feature is the weight of ordinary kriging, which discounts a head whose correlation
    with the target the other heads already explain.
    """
    identity = torch.eye(len(known), device=known.device)
    # A user's matrix need not be symmetric or positive definite.
    eigenvalues, eigenvectors = torch.linalg.eigh((known + known.T).cpu() / 2)
    precision = (eigenvectors / (eigenvalues.clamp_min(0) + RIDGE) @ eigenvectors.T).to(known)
    mean_weights = precision.sum(1) / precision.sum()
    precision = precision - torch.outer(precision.sum(1), mean_weights)
    if targets is None:
        targets, is_input = known.T, identity == 0
        kriging = identity - precision / precision.diagonal()[:, None]
    else:
        is_input = torch.ones_like(targets, dtype=torch.bool)
        kriging = targets @ precision + mean_weights
    uniform = is_input / is_input.sum(1, keepdim=True)
    correlations = targets.masked_fill(~is_input, -torch.inf)
    features = [kriging - uniform, (correlations / TEMPERATURE).softmax(1) - uniform, uniform]
    return BranchInputs(correlations, torch.stack(features, dim=2))


class MetaNetwork(nn.Module):
    """Regresses a task's head from those of K known tasks, and its correlations with them.

    Branch i scales head i by a learned function of its correlation. The shared block sums the
    branches, and attenuates the directions that many known heads have in common. Dense layers
    would have far more parameters than K tasks can determine.
    """

    def __init__(self, task_count: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.tensor([1.0, 0.0, 0.0]))
        self.branch_gains = nn.Parameter(torch.zeros(task_count))
        self.decorrelation = nn.Parameter(torch.zeros(()))

    def forward(self, heads: Tensor, inputs: BranchInputs) -> Tensor:
        """Return the (T, D) heads of T tasks, from the (K, D) known `heads`."""
        merged = (inputs.features @ self.gate * self.branch_gains.exp()) @ heads
        common = (merged @ heads.T * inputs.correlations.isfinite()) @ heads
        return F.normalize(merged - 0.1 * self.decorrelation * common, dim=1)


def compute_parameter_loss(predicted: Tensor, heads: Tensor) -> Tensor:
    """The mean squared distance between (K, D) heads."""
    return (predicted - heads).square().sum(1).mean()


def compute_task_logits(predicted: Tensor, tasks: Tasks, *, sigma: float) -> Tensor:
    """Return RepMet's (R, K) logits for the tasks' boxes, with head j replaced in column j."""

    def compute_likelihoods(representatives: Tensor) -> Tensor:
        return torch.exp((tasks.embeddings @ representatives.T - 1) / sigma**2)

    own = compute_likelihoods(predicted)  # (R, K)
    best, best_indices = compute_likelihoods(torch.cat([tasks.heads, tasks.background])).topk(2)
    task_indices = torch.arange(len(predicted), device=predicted.device)
    rival = torch.where(best_indices[:, :1] == task_indices, best[:, 1:], best[:, :1])
    return POSTERIOR_SCALE * (own - rival.maximum(1 - own))


def compute_consistency_loss(predicted: Tensor, tasks: Tasks, *, sigma: float) -> Tensor:
    """The cross-entropy of ranking each box of task j above the boxes of all other tasks.

    A classification loss would favor a copy of a known head, which scores task j high, but its own
    class higher still.
    """
    logits = compute_task_logits(predicted, tasks, sigma=sigma)
    is_own = F.one_hot(tasks.labels, len(predicted)).bool()
    margins = logits.masked_fill(is_own, -torch.inf).logsumexp(0) - logits
    return (F.softplus(margins) * is_own / is_own.sum(0)).sum(0).mean()


def train_meta_network(
    tasks: Tasks,
    correlations: Tensor,
    config: TransferConfig,
    *,
    sigma: float,
    log_dir: str | None = None,
) -> MetaNetwork:
    """Train on the K known tasks. Column j of the (K, K) `correlations` describes task j."""
    heads, device = tasks.heads, tasks.heads.device
    network = MetaNetwork(len(heads)).to(device)
    self_inputs = compute_branch_inputs(correlations, correlations.T)
    transfer_inputs = compute_branch_inputs(correlations, None)

    def compute_losses(step: int) -> dict[str, Tensor]:
        is_self_mode = step % config.self_mode_period == 0
        predicted = network(heads, self_inputs if is_self_mode else transfer_inputs)
        consistency = compute_consistency_loss(predicted, tasks, sigma=sigma)
        return {
            "parameters": compute_parameter_loss(predicted, heads),
            "consistency": config.consistency_weight * consistency,
        }

    optimize_parameters(
        [
            ([network.gate, network.decorrelation], config.learning_rate),
            ([network.branch_gains], BRANCH_LEARNING_RATE_FACTOR * config.learning_rate),
        ],
        range(config.steps),
        compute_losses,
        steps=config.steps,
        runtime=Runtime(device, torch.float32),
        name="ttnet",
        log_dir=log_dir,
    )
    return network.requires_grad_(False)
