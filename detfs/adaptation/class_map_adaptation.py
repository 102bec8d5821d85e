"""Adapting the class maps, by averaging them with those that are solved from the target's boxes."""

from collections.abc import Iterable, Sequence

import torch

from detfs.adaptation.fafrcnn.adversarial_training import iter_network_models
from detfs.adaptation.fafrcnn.batches import Example
from detfs.bundle.model import Model
from detfs.fewshot.class_map_learner import build_support_labels, solve_classes
from detfs.modeling.class_maps.branch import ClassMapBranch
from detfs.modeling.token_rcnn import TokenRCNN

SOURCE_SHOT_COUNT = 10  # the number of target boxes that weigh as much as the source's maps


def adapt_class_maps(model: Model, target_examples: Iterable[Example], *, complete: bool) -> None:
    """Update every network of `model` in place. A class with no box is unchanged.

    `target_examples` is consumed once, and only if a network has class maps.
    """
    branches = [
        (class_offset, network_model, network.class_maps)
        for class_offset, network_model in iter_network_models(model)
        if isinstance(network := network_model.network, TokenRCNN) and network.class_maps
    ]
    examples = list(target_examples) if branches else []
    for class_offset, network_model, branch in branches:
        selected = [e.select_classes(class_offset, len(network_model.classes)) for e in examples]
        _blend_target_classes(network_model, branch, selected, complete=complete)


def _blend_target_classes(
    model: Model, branch: ClassMapBranch, examples: Sequence[Example], *, complete: bool
) -> None:
    class_count = len(model.classes)
    labels = [label for e in examples for label in e.labels.labels[~e.labels.ignored].tolist()]
    if not labels:
        return
    solved = solve_classes(
        model,
        (example.features for example in examples),
        [build_support_labels(e.labels, class_count, complete=complete) for e in examples],
        token_mean=branch.models.token_mean[0],
        class_count=class_count,
    )
    counts = torch.tensor(labels).bincount(minlength=class_count).to(model.runtime.device)
    shares = counts / (counts + SOURCE_SHOT_COUNT)
    branch.blend_classes(solved, shares.clamp_max(1 - model.settings.adapt.retreat))
