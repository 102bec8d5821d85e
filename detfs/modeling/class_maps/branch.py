"""The class-map branch of a network: its heads, its solved classes, and fusing its regions."""

from dataclasses import fields, replace

import torch
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.class_maps.class_models import ClassModels
from detfs.modeling.class_maps.features import normalize_blocks
from detfs.modeling.class_maps.heads import ClassMapHeads, ScoredRegions

MAX_ACTIVE_CLASSES = 12  # for which the RPN runs on one image; those whose maps respond most
FUSION_IOU = 0.5  # above which regions of the two branches are one object


class ClassMapBranch(nn.Module):
    """Has a row for each class of its network. A class that was not solved has weight 0."""

    weights: Tensor  # (C,) this branch's share of each class's score

    def __init__(self, *, class_count: int, mode_count: int, token_mean: Tensor) -> None:
        """Create random heads and empty classes, on the device of the (F,) `token_mean`."""
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            self.heads = ClassMapHeads()
        models = ClassModels.create_zeros(
            class_count=class_count, mode_count=mode_count, width=len(token_mean)
        )
        self.set_classes(replace(models, token_mean=token_mean[None]), torch.zeros(class_count))
        self.to(token_mean.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def models(self) -> ClassModels:
        return ClassModels(*(getattr(self, field.name) for field in fields(ClassModels)))

    def set_classes(self, models: ClassModels, weights: Tensor) -> None:
        for name, tensor in {**vars(models), "weights": weights}.items():
            self.register_buffer(name, tensor.detach().clone())
        # A list, so that the shapes in `forward` do not depend on a tensor's values.
        self._solved_labels = weights.nonzero()[:, 0].tolist()

    def append_empty_classes(self, count: int) -> None:
        weights = torch.cat([self.weights, self.weights.new_zeros(count)])
        self.set_classes(self.models.append_empty_classes(count), weights)

    def blend_classes(self, other: ClassModels, shares: Tensor) -> None:
        """Move each solved class, except its priors, its (C,) share of the way to `other`."""
        shares = (shares * (self.weights > 0)).view(-1, 1, 1)
        blended = self.models.map_classes(
            lambda name, x: x if name == "priors" else x.lerp(getattr(other, name), shares)
        )
        mean, modes = blended.representatives.tensor_split([1], dim=2)
        modes = normalize_blocks(modes).where(shares > 0, modes)
        blended = replace(blended, representatives=torch.cat([mean, modes], dim=2))
        self.set_classes(blended, self.weights)

    def forward(self, features: Features) -> ScoredRegions:
        labels = torch.tensor(self._solved_labels, device=self.weights.device)
        models = self.models
        if len(self._solved_labels) < len(self.weights):
            models = models.take_classes(labels[None])
        regions: ScoredRegions = self.heads(
            features,
            models,
            slot_count=min(MAX_ACTIVE_CLASSES, len(self._solved_labels)),
        )
        return ScoredRegions(regions.boxes, labels[regions.labels], regions.scores)


def fuse_regions(
    regions: ScoredRegions, boxes: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Match each of `regions` to the best overlapping one of the other branch's (B, N, 4) `boxes`.

    Those have (B, N, C) `scores`. Both branches' scores are already weighted. Return the
    score-weighted mean of each pair's boxes, the index of the match, and whether there is one.
    """
    is_overlapping = box_ops.compute_iou(regions.boxes[:, :, None], boxes[:, None]) > FUSION_IOU
    class_scores = scores.mT.gather(1, regions.labels[..., None].expand(-1, -1, boxes.shape[1]))
    matched_scores, indices = (class_scores * is_overlapping).max(2)
    matched_boxes = box_ops.gather_boxes(boxes, indices)
    share = matched_scores / (matched_scores + regions.scores).clamp_min(1e-12)
    fused = regions.boxes + share[..., None] * (matched_boxes - regions.boxes)
    return fused, indices, matched_scores > 0
