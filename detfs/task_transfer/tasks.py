"""The known tasks: each class's head, and the data on which it is scored."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.bundle.model import Model
from detfs.errors import ConfigError
from detfs.fewshot.support_set import SupportSet
from detfs.metrics.iou import compute_pairwise_iou
from detfs.modeling.repmet import cluster_embeddings
from detfs.structures import Dataset

RANDOM_BOXES_PER_TILE, BACKGROUND_COUNT = 16, 32
RANDOM_BOX_SIDES = (0.1, 0.4)  # as fractions of the tile's
MAX_BACKGROUND_IOA = 0.05


@dataclass(frozen=True)
class Tasks:
    """K classes. A head is a RepMet representative, so all heads are aligned in one space."""

    heads: Tensor  # (K, D) the unit mean of each class's embeddings
    embeddings: Tensor  # (R, D) of the boxes
    labels: Tensor  # (R,)
    background: Tensor  # (M, D) representatives of regions without a box


@torch.no_grad()
def build_tasks(model: Model, dataset: Dataset) -> Tasks:
    """Embed the boxes of `dataset`, each of whose classes must have one, with `model.network`."""
    if not model.has_frozen_backbone:
        raise ConfigError("Task transfer needs a frozen backbone, but backbone.trainable is true.")
    rng, device = np.random.default_rng(model.settings.seed), model.runtime.device
    parts = []
    for chunk in SupportSet(model, dataset, complete=False, rng=rng).iter_chunks_cached_first():
        for tile, features in zip(chunk.tiles, chunk.features, strict=True):
            sides = rng.uniform(*RANDOM_BOX_SIDES, (RANDOM_BOXES_PER_TILE, 2))
            starts = rng.uniform(0, 1 - sides)
            boxes = np.hstack([starts, starts + sides]) * np.tile(features.size, 2)
            ioas = compute_pairwise_iou(boxes, tile.labels.boxes, is_crowd=True)
            boxes = np.vstack([tile.supports.boxes, boxes[(ioas < MAX_BACKGROUND_IOA).all(1)]])
            labels = (
                np.pad(tile.supports.labels + 1, (0, len(boxes) - len(tile.supports.boxes))) - 1
            )
            if len(boxes):
                with model.runtime.autocast():
                    inputs = features.to(device), torch.from_numpy(boxes).float().to(device)
                    rows = model.network.embed_supports(*inputs)
                parts.append((rows.float(), torch.from_numpy(labels).to(device)))
    embeddings, all_labels = map(torch.cat, zip(*parts, strict=True))
    is_object = all_labels >= 0
    membership = F.one_hot(all_labels[is_object], len(dataset.classes)).T.float()
    return Tasks(
        F.normalize(membership @ embeddings[is_object], dim=1),
        embeddings[is_object],
        all_labels[is_object],
        cluster_embeddings(embeddings[~is_object], BACKGROUND_COUNT),
    )
