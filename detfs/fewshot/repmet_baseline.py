"""RepMet's K-shot learning (Karlinsky et al. 2019), for a network with a trained embedding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from detfs.bundle.model import Model
from detfs.fewshot.support_set import SupportSet
from detfs.modeling.faster_rcnn import FeatureMaps
from detfs.modeling.pyramid_rcnn import PyramidRCNN
from detfs.modeling.targets import Targets
from detfs.training.data_loader import flip_boxes
from detfs.training.imprinting import imprint_supports
from detfs.training.loop import optimize_parameters
from detfs.training.losses import build_targets, compute_weighted_losses
from detfs.training.step_schedule import build_detection_schedule

EPOCHS = 5
MIN_EPOCH_STEPS = 40  # fewer views are repeated, as RepMet does to balance its classes
MAX_CACHED_TOKENS = 64_000  # of pyramids in memory at once: 1 GB at full size

# The arguments of `PyramidRCNN.forward_roi_train`.
type _View = tuple[FeatureMaps, tuple[int, int], Tensor, Tensor, Targets]


@dataclass
class RepMetLearner:
    """Learns `model.classes` on a network without classes, and fine-tunes its RoI layers."""

    model: Model
    support_set: SupportSet

    def solve(self) -> None:
        imprint_supports(self.model.network, *embed_supports(self.model, self.support_set))
        self.model.network.classifier.project_representatives()

    def finetune(self, rng: np.random.Generator) -> bool:
        network = self.model.network
        modules = network.get_submodule("box_head"), network.embedding, network.classifier
        finetune_roi_head(self.model, self.support_set, rng, *modules)
        return True


def embed_supports(model: Model, support_set: SupportSet) -> tuple[Tensor, Tensor]:
    """Return the (R, D) embeddings and (R,) labels of all support boxes."""
    network, device, batches = model.network, model.runtime.device, []
    for chunk_index in range(len(support_set)):
        for features, boxes, labels in support_set[chunk_index].iter_supports():
            features, boxes = features.to(device), boxes.to(device)
            with model.runtime.autocast():
                batches.append((network.embed_supports(features, boxes), labels))
    embeddings, labels = map(torch.cat, zip(*batches, strict=True))
    return embeddings, labels


def finetune_roi_head(
    model: Model, support_set: SupportSet, rng: np.random.Generator, *modules: nn.Module
) -> None:
    """Train `modules` of a `PyramidRCNN` by SGD on the supports and their horizontal flips.

    Every region outside the boxes is background, and the hardest ones are mined. The pyramid and
    the proposals do not change, so they are cached.
    """
    network, settings = cast(PyramidRCNN, model.network), model.settings.learn

    @lru_cache(maxsize=max(1, MAX_CACHED_TOKENS // model.scale.tokens))
    @torch.no_grad()
    def prepare_view(chunk_index: int, tile_index: int, flipped: bool) -> _View:
        chunk = support_set[chunk_index]
        features, labels = chunk.features[tile_index], chunk.tiles[tile_index].labels
        if flipped:
            features = replace(features, pixels=features.pixels.flip(2))
            labels = replace(labels, boxes=flip_boxes(labels.boxes, features.size[0]))
        size, device = features.size, model.runtime.device
        with model.runtime.autocast():
            feature_maps = network.compute_feature_maps(features.to(device))
            proposals = network.generate_proposals(feature_maps, size, network.training_proposals)
        return feature_maps, size, *proposals, build_targets([labels], 1).to(device)

    def generate_views() -> Iterator[_View]:
        while True:
            for chunk_index, tiles in enumerate(support_set.chunk_tiles):
                keys = list(product(range(len(tiles)), (False, True)))
                for index in rng.permutation(len(keys)):
                    yield prepare_view(chunk_index, *keys[index])

    steps = math.ceil(settings.effort * EPOCHS * max(MIN_EPOCH_STEPS, 2 * len(support_set.tiles)))
    optimize_parameters(
        [(module.parameters(), settings.learning_rate) for module in modules],
        generate_views(),
        lambda view: compute_weighted_losses(model, network.forward_roi_train(*view)),
        steps=steps,
        runtime=model.runtime,
        name="learn",
        log_dir=model.settings.log_dir,
        schedule=build_detection_schedule(steps),
    )
