"""Predicting the heads of classes without labels, and adding them to a model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.bundle.model import Model
from detfs.data.class_names import match_classes
from detfs.errors import ConfigError
from detfs.fewshot.ood_examples import get_class_examples, update_ood_scorer
from detfs.metrics.calibration import ClassCalibration
from detfs.task_transfer.meta_network import (
    BranchInputs,
    TransferConfig,
    compute_branch_inputs,
    compute_task_logits,
    train_meta_network,
)
from detfs.task_transfer.tasks import Tasks
from detfs.training.imprinting import imprint_classes

Method = Literal["ttnet", "nearest", "mean"]
METHODS = get_args(Method)


class PredictedHeads(NamedTuple):
    novel: Tensor  # (N, D)
    held_out: Tensor  # (K, D) of each known task, from the others


@torch.no_grad()
def predict_heads(
    model: Model, tasks: Tasks, correlations: Tensor, method: Method, config: TransferConfig
) -> PredictedHeads:
    """Predict the heads of N novel tasks, given the (K, K + N) `correlations` of known ones."""
    correlations, settings = correlations.to(tasks.heads), model.settings
    known, novel = correlations[:, : len(correlations)], correlations[:, len(correlations) :].T
    regress: Callable[[Tensor, BranchInputs], Tensor]
    if method == "ttnet":
        regress = train_meta_network(
            tasks, known, config, sigma=settings.network.sigma, log_dir=settings.log_dir
        )
    else:
        regress = _copy_nearest_head if method == "nearest" else _average_heads
    return PredictedHeads(
        regress(tasks.heads, compute_branch_inputs(known, novel)),
        regress(tasks.heads, compute_branch_inputs(known, None)),
    )


def _copy_nearest_head(heads: Tensor, inputs: BranchInputs) -> Tensor:
    return heads[inputs.correlations.argmax(1)]


def _average_heads(heads: Tensor, inputs: BranchInputs) -> Tensor:
    """Weight each head by its correlation, if that is positive."""
    return F.normalize(inputs.correlations.clamp_min(1e-6) @ heads, dim=1)


def estimate_calibration(held_out: Tensor, tasks: Tasks, *, sigma: float) -> ClassCalibration:
    """Shift the logits so that the median box has 0 under the `held_out` head of its task."""
    logits = compute_task_logits(held_out, tasks, sigma=sigma)
    return ClassCalibration(bias=-float(logits.gather(1, tasks.labels[:, None]).median()))


@torch.no_grad()
def add_classes(model: Model, names: Sequence[str], heads: PredictedHeads, tasks: Tasks) -> Model:
    """Return `model` with one more network, which detects `names` with their `heads`.

    The known tasks are its background, and the existing networks are unchanged.
    """
    for name, index in zip(names, match_classes(names, model.classes), strict=True):
        if index is not None:
            raise ConfigError(f"The model already has the class {name!r}. Omit it from novel.")
    network = model.drop_classes().network
    imprint_classes(network, heads.novel[:, None].unbind(), is_imprinted=True)
    network.classifier.set_background(torch.cat([tasks.heads, tasks.background]))
    provenance = model.provenance.add_run("transfer", model.settings, class_count=len(names))
    calibration = estimate_calibration(heads.held_out, tasks, sigma=model.settings.network.sigma)
    extended = replace(
        model,
        networks=[*model.networks, network] if model.classes else [network],
        classes=[*model.classes, *names],
        calibrations={**model.calibrations, **dict.fromkeys(names, calibration)},
        provenance=replace(provenance, box_counts=provenance.box_counts | {n: {} for n in names}),
    )
    return update_ood_scorer(extended, get_class_examples(model), {}, None)
