"""Computing the detection losses of a batch of labeled images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from detfs.bundle.model import Model
from detfs.bundle.runtime import use_seed
from detfs.errors import ConfigError
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.faster_rcnn import FasterRCNN, TrainingOutput
from detfs.modeling.roi_heads.custom_head import CustomHead
from detfs.modeling.targets import IGNORED, ReduceSum, Targets, reduce_single_process
from detfs.structures import LabeledImage

CLASS_MAP_SLOT_COUNT = 2  # classes that are trained in one image


def build_targets(
    images: Sequence[LabeledImage],
    background_weight: float,
    reduce_count: ReduceSum = reduce_single_process,
) -> Targets:
    return Targets.from_sequences(
        [torch.from_numpy(image.boxes) for image in images],
        [torch.from_numpy(np.where(image.ignored, IGNORED, image.labels)) for image in images],
        background_weight,
        reduce_count,
    )


def forward_train_batch(
    model: Model,
    features: Sequence[Features],
    images: Sequence[LabeledImage],
    background_weight: float,
    generators: Iterable[torch.Generator],
    reduce_count: ReduceSum = reduce_single_process,
) -> TrainingOutput:
    """Run a training forward pass on `images` of one size, whose boxes are in input pixels."""
    targets = build_targets(images, background_weight, reduce_count).to(model.runtime.device)
    batch = _concatenate_features(model, features)
    with _enter_training_mode(model.network, generators):
        output = model.network.forward_train(batch, targets, generators)
    return replace(output, losses=compute_weighted_losses(model, output))


def compute_class_map_losses(
    model: Model,
    features: Sequence[Features],
    images: Sequence[LabeledImage],
    background_weight: float,
    generator: torch.Generator,
) -> dict[str, Tensor]:
    """`forward_train_batch` for the class-map branch, which the network must have."""
    branch = model.token_network.class_maps
    assert branch is not None
    targets = build_targets(images, background_weight).to(model.runtime.device)
    batch = _concatenate_features(model, features)
    return branch.heads.compute_losses(
        batch, branch.models, targets, generator, slot_count=CLASS_MAP_SLOT_COUNT
    )


def _concatenate_features(model: Model, features: Sequence[Features]) -> Features:
    return Features.concatenate([part.to(model.runtime.device) for part in features])


def compute_weighted_losses(model: Model, output: TrainingOutput) -> dict[str, Tensor]:
    """Add the terms of `components.loss`, which may replace others, and apply `loss.*_weight`."""
    weights, losses = vars(model.settings.loss), dict(output.losses)
    if model.custom_loss is not None:
        losses |= _check_custom_terms(model.custom_loss(output))

    def get_weight(name: str) -> float:
        if name not in output.losses:
            return model.settings.loss.custom_weight
        return weights.get(f"{name}_weight", 1)

    return {name: get_weight(name) * loss for name, loss in losses.items()}


def _check_custom_terms(terms: object) -> Mapping[str, Tensor]:
    if isinstance(terms, Mapping) and all(
        isinstance(term, Tensor) and term.ndim == 0 for term in terms.values()
    ):
        return terms
    raise ConfigError('components.loss must return scalar tensors by name, as in {"name": loss}.')


@contextmanager
def _enter_training_mode(
    network: FasterRCNN, generators: Iterable[torch.Generator]
) -> Iterator[None]:
    """Enable a custom head's dropout and batch statistics. No other module has modes."""
    head = getattr(getattr(network, "box_head", None), "hidden", None)
    if not isinstance(head, CustomHead):
        yield
        return
    seed = torch.randint(2**62, (), generator=next(iter(generators)))
    head.train()
    try:
        with use_seed(int(seed)):
            yield
    finally:
        head.eval()
