"""Incremental learning: which network learns which classes, and how the result is merged.

A network is retrained only for more supports of its own classes, and only if the replay buffer
has enough of the earlier ones. New classes that the existing heads cannot localize get a separate
network on the same backbone.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np
import torch

from detfs.bundle.input_scale import update_scale
from detfs.bundle.model import Model
from detfs.data.merging import remap_classes
from detfs.data.sampling import exclude_classes
from detfs.data.validation_issues import format_list
from detfs.errors import ConfigError
from detfs.fewshot import ood_examples, replay
from detfs.fewshot.class_map_learner import update_class_maps
from detfs.fewshot.learner import TokenLearner
from detfs.fewshot.repmet_baseline import RepMetLearner, embed_supports
from detfs.fewshot.support_set import SupportSet, SupportTile, select_support_tiles
from detfs.fewshot.tfa_baseline import TFALearner
from detfs.modeling.faster_rcnn import FasterRCNN
from detfs.modeling.repmet import cluster_embeddings
from detfs.modeling.token_rcnn import TokenRCNN
from detfs.structures import Dataset

log = logging.getLogger(__name__)

MAX_REJECTED_REPRESENTATIVES = 64


@dataclass(frozen=True)
class NetworkUpdate:
    """The planned change to one network of a model.

    Modes:
        add: Learn new classes, starting from a copy of the last network.
        retrain: Learn the network's classes again, from the supports and the replay buffer.
        update_means: Only move the network's representatives toward the new supports.
        tfa: Extend and fine-tune the single network of a cosine-classifier model.
    """

    mode: Literal["add", "retrain", "update_means", "tfa"]
    network_index: int
    classes: list[str]  # the network's existing classes, followed by new ones


class Learner(Protocol):
    """Fits `model.network` in place to a support set."""

    model: Model

    def solve(self) -> None:
        """Set the class representatives from the supports, without gradients."""

    def finetune(self, rng: np.random.Generator) -> bool:
        """Train after `solve`. Return whether any weights besides the classifier's changed."""


@dataclass
class MeanUpdateLearner:
    """Moves each class's representatives to the mean of its previous and new supports."""

    model: Model
    support_set: SupportSet

    def solve(self) -> None:
        network = self.model.network
        embeddings, labels = embed_supports(self.model, self.support_set)
        for label in range(network.class_count):
            network.add_supports(label, embeddings[labels == label])
        if isinstance(network, TokenRCNN) and network.class_maps is not None:
            update_class_maps(self.model, network.class_maps, self.support_set)

    def finetune(self, rng: np.random.Generator) -> bool:
        return False


def prepare_model(model: Model, dataset: Dataset, *, finetune: bool) -> Model:
    """Set the input scale, category ids and OOD scorer with which `dataset` will be learned."""
    if finetune or model.settings.learn.memory:
        model.replay_buffer.warn_if_crops_missing(
            "its heads cannot be fine-tuned again, and the updated model will lack those crops"
        )
    category_ids = {**dataset.get_category_ids(), **model.category_ids}
    model = replace(model, category_ids=category_ids, support_scores={})
    if not model.classes:
        model = replace(model, scale=update_scale(model.scale, dataset, model.settings))
    return ood_examples.initialize_ood_scorer(model)


def plan_update(
    model: Model, network_index: int, dataset: Dataset, *, finetune: bool
) -> NetworkUpdate | None:
    """Plan the update of one network, or return None if `dataset` has nothing for it.

    `dataset.classes` starts with `model.classes`. A `network_index` past the last network
    receives the new classes that the last network did not.
    """
    if model.settings.network.classifier == "cosine":
        if len(model.networks) > 1:
            raise ConfigError(
                f"This model has {len(model.networks)} sets of heads, but the cosine classifier "
                "supports only one. Start from a base model, or pass `only_new=True`."
            )
        return NetworkUpdate("tfa", 0, dataset.classes) if network_index == 0 else None

    new_classes = dataset.classes[len(model.classes) :]
    if network_index == len(model.networks):
        return NetworkUpdate("add", network_index, new_classes) if new_classes else None

    class_offset, network = list(model.iter_networks_with_class_offsets())[network_index]
    classes = model.classes[class_offset : class_offset + network.class_count]
    box_counts = dict(zip(dataset.classes, dataset.count_boxes_per_class().tolist(), strict=True))
    if not any(box_counts[name] for name in classes):
        return None
    if not (finetune and _can_retrain(model, network, classes, box_counts)):
        return NetworkUpdate("update_means", network_index, classes)
    is_last = network_index == len(model.networks) - 1
    return NetworkUpdate("retrain", network_index, classes + new_classes if is_last else classes)


def _can_retrain(
    model: Model, network: FasterRCNN, classes: Sequence[str], box_counts: Mapping[str, int]
) -> bool:
    """Whether replay crops and new boxes number at least the shots that `network` learned from."""
    if not model.has_frozen_backbone:
        return False
    crop_counts = Counter(crop.name for crop in model.replay_buffer.crops)
    available_count = sum(crop_counts[name] + box_counts[name] for name in classes)
    if (
        available_count >= int(network.shot_counts.sum())
        and all(crop_counts[name] for name in classes)
        and model.enhancer is None
    ):
        return True
    log.info(
        "The model was adapted, or has too few replay crops, so the heads that detect %s are not "
        "fine-tuned again. Learning from all labels at once would be more accurate.",
        format_list(classes),
    )
    return False


def build_support_set(
    model: Model,
    update: NetworkUpdate,
    dataset: Dataset,
    pseudo_labeled: Dataset | None,
    *,
    complete: bool,
    rng: np.random.Generator,
) -> SupportSet:
    """Collect the tiles for `update`. Labels index `update.classes`; other boxes are ignored."""
    classes = update.classes
    dataset = _restrict_classes(dataset, classes)
    pseudo_labeled_images = []
    if pseudo_labeled is not None and update.mode != "update_means":
        pseudo_labeled_images = _restrict_classes(pseudo_labeled, classes).images

    def sample_support_set(replay_tiles: Sequence[SupportTile]) -> SupportSet:
        pseudo_labeled_tiles = [
            replace(tile, origin="pseudo_label")
            for image in pseudo_labeled_images
            for tile in select_support_tiles(image, model.scale, complete=False, rng=rng)
        ]
        extra_tiles = [*replay_tiles, *pseudo_labeled_tiles]
        return SupportSet(model, dataset, complete=complete, rng=rng, extra_tiles=extra_tiles)

    support_set = sample_support_set([])
    if update.mode != "retrain":
        return support_set
    replay_buffer = replay.remove_superseded_crops(model.replay_buffer, support_set.tiles, classes)
    return sample_support_set(replay.build_replay_tiles(replay_buffer, classes))


def _restrict_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    dataset = remap_classes(dataset, classes)
    return exclude_classes(dataset, dataset.classes[len(classes) :])


def create_learner(model: Model, update: NetworkUpdate, support_set: SupportSet) -> Learner:
    """Create the learner for `update`, on a single-network model of only `update.classes`."""
    if update.mode != "add":
        model = replace(model, networks=[model.networks[update.network_index]])
    if update.mode in ("add", "retrain"):
        model = model.drop_classes()
    model = replace(model, classes=update.classes)
    match update.mode:
        case "update_means":
            return MeanUpdateLearner(model, support_set)
        case "tfa":
            return TFALearner(model, support_set)
        case _ if not model.has_frozen_backbone:
            return RepMetLearner(model, support_set)
        case _:
            return TokenLearner(model, support_set)


def apply_update(
    model: Model,
    update: NetworkUpdate,
    network: FasterRCNN,
    support_set: SupportSet,
    *,
    heads_changed: bool,
) -> Model:
    """Merge the learned `network` into `model`, and store its supports for later use."""
    networks = list(model.networks)
    if update.mode != "add":
        networks[update.network_index] = network
    elif not model.classes:
        networks = [network]
    elif heads_changed:
        networks.append(network)
    else:
        networks[-1].append_classes(network)
    new_classes = [name for name in update.classes if name not in model.classes]
    updated = replace(model, networks=networks, classes=model.classes + new_classes)
    _add_rejected_background(updated, updated.get_class_network(update.classes[0]), support_set)
    updated = ood_examples.add_support_examples(updated, support_set, update.classes, new_classes)
    return replay.add_replay_crops(updated, support_set.tiles, update.classes)


def _add_rejected_background(model: Model, network: FasterRCNN, support_set: SupportSet) -> None:
    """Add background representatives for the detections that the user rejected."""
    if not any(len(tile.rejected_boxes) for tile in support_set.tiles):
        return
    embeddings, device = [], model.runtime.device
    for chunk in support_set.iter_chunks_cached_first():
        for tile, features in zip(chunk.tiles, chunk.features, strict=True):
            if len(tile.rejected_boxes):
                features, boxes = features.to(device), tile.rejected_boxes[None].to(device)
                with model.runtime.autocast():
                    embeddings.append(network.embed_boxes(features, boxes)[0])
    centers = cluster_embeddings(torch.cat(embeddings).float(), MAX_REJECTED_REPRESENTATIVES)
    network.add_background(centers)
