"""Solving the class maps of a network from the supports, and fine-tuning their heads."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.bundle.model import Model
from detfs.bundle.shipped_heads import has_class_map_heads, load_class_map_heads
from detfs.data.augmentation import AllowedFlips
from detfs.fewshot.finetuning import CLASS_MAP_RECIPE, FinetuneConfig, finetune_network
from detfs.fewshot.support_set import SupportSet
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.class_maps.branch import ClassMapBranch
from detfs.modeling.class_maps.class_models import ClassModels
from detfs.modeling.class_maps.samples import SupportLabels
from detfs.modeling.class_maps.solver import SolverConfig, solve_class_models
from detfs.modeling.targets import IGNORED, PADDING
from detfs.modeling.token_rcnn import TokenRCNN
from detfs.structures import LabeledImage

# The class maps' share of a score, beside class-agnostic heads that are frozen or fine-tuned.
FROZEN_WEIGHT, FINETUNED_WEIGHT = 0.8, 0.55
LEARNING_RATE = 7e-4
RETREAT = 0.5  # the share of the initial weights in the fine-tuned heads


def add_class_maps(model: Model, classes: Sequence[str], support_set: SupportSet) -> None:
    """Solve `classes` in place, as the last ones of their network in `model`.

    The labels of `support_set` index `classes`.
    """
    class_count, network = len(classes), model.get_class_network(classes[0])
    if not (
        model.settings.learn.class_maps
        and isinstance(network, TokenRCNN)
        and has_class_map_heads(model.backbone.checksum, model.settings.backbone.blocks)
    ):
        return
    if network.class_maps is None:
        means = [f.tokens.mean((0, 1, 2), dtype=torch.float32) for f in support_set[0].features]
        token_mean = torch.stack(means).mean(0).to(model.runtime.device)
    else:
        token_mean = network.class_maps.models.token_mean[0]
    branch = network.class_maps or _create_branch(model, network.class_count, token_mean)

    solved = _solve_support_set(model, support_set, token_mean, class_count)
    current, offset = vars(branch.models), network.class_count - class_count
    branch.set_classes(
        solved.map_classes(lambda name, x: torch.cat([current[name][:, :offset], x], dim=1)),
        F.pad(branch.weights[:offset], (0, class_count), value=FROZEN_WEIGHT),
    )
    network.class_maps = branch


def finetune_class_maps(
    model: Model,
    support_set: SupportSet,
    *,
    steps: int,
    flips: AllowedFlips,
    rng: np.random.Generator,
) -> ClassMapBranch | None:
    """Return a solved and fine-tuned branch for the only network of `model`, which is unchanged.

    Return None if `add_class_maps` adds none. The heads overfit a few supports, so they are
    interpolated with their initial weights (Wortsman et al. 2022).
    """
    model = replace(model, networks=copy.deepcopy(model.networks))
    add_class_maps(model, model.classes, support_set)
    if (branch := model.token_network.class_maps) is None:
        return None
    parameters = list(branch.heads.parameters())
    initial_parameters = [parameter.clone() for parameter in parameters]
    config = FinetuneConfig([(parameters, LEARNING_RATE)], steps, 0, flips, CLASS_MAP_RECIPE)
    finetune_network(model, support_set, config, rng=rng)
    for parameter, initial in zip(parameters, initial_parameters, strict=True):
        parameter.lerp_(initial, RETREAT)
    branch.weights.fill_(FINETUNED_WEIGHT)
    return branch


def _create_branch(model: Model, class_count: int, token_mean: Tensor) -> ClassMapBranch:
    mode_count = model.settings.network.modes
    branch = ClassMapBranch(class_count=class_count, mode_count=mode_count, token_mean=token_mean)
    load_class_map_heads(branch.heads)
    return branch


def update_class_maps(model: Model, branch: ClassMapBranch, support_set: SupportSet) -> None:
    """Average each class's model in `branch` with that of its new supports, by their counts.

    `model.network` has `branch`, and its shot counts already include the new supports.
    """
    shot_counts, token_mean = model.network.shot_counts, branch.models.token_mean[0]
    labels = np.concatenate([tile.supports.labels for tile in support_set.tiles])
    counts = torch.from_numpy(labels).bincount(minlength=len(shot_counts)).to(shot_counts)
    added = _solve_support_set(model, support_set, token_mean, len(shot_counts))
    branch.blend_classes(added, counts / shot_counts)


def _solve_support_set(
    model: Model, support_set: SupportSet, token_mean: Tensor, class_count: int
) -> ClassModels:
    supports = [
        build_support_labels(
            tile.labels,
            class_count,
            complete=tile.complete,
            is_pseudo_labeled=tile.origin == "pseudo_label",
        )
        for tile in chain.from_iterable(support_set.chunk_tiles)
    ]
    features = chain.from_iterable(support_set[i].features for i in range(len(support_set)))
    return solve_classes(model, features, supports, token_mean=token_mean, class_count=class_count)


def solve_classes(
    model: Model,
    features: Iterable[Features],
    supports: Sequence[SupportLabels],
    *,
    token_mean: Tensor,
    class_count: int,
) -> ClassModels:
    """Run the solver with the settings and on the device of `model`."""
    device = model.runtime.device
    return solve_class_models(
        (batch.tokens.to(device) for batch in features),
        [labels.to(device) for labels in supports],
        token_mean=token_mean,
        class_count=class_count,
        config=SolverConfig(model.settings.network.modes),
        generator=torch.Generator().manual_seed(model.settings.seed),
    )


def build_support_labels(
    image: LabeledImage, class_count: int, *, complete: bool, is_pseudo_labeled: bool = False
) -> SupportLabels:
    """The boxes of `image`, its rejected ones as class `class_count`, and a padding box."""
    rejected = image.get_rejected_boxes()
    boxes = np.concatenate([image.boxes, rejected, np.zeros((1, 4))], dtype=np.float32)
    box_labels = np.where(image.ignored, IGNORED, image.labels).tolist()
    labels = torch.tensor([*box_labels, *[class_count] * len(rejected), PADDING])
    is_shot = (labels >= 0) & (labels < class_count) & (not is_pseudo_labeled)
    tensors = torch.from_numpy(boxes), labels, is_shot, torch.tensor(complete)
    return SupportLabels(*(tensor[None] for tensor in tensors))
