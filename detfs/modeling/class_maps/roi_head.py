"""An RoI head that all classes share. It refines and scores a region as an object of one class."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.class_maps.class_models import PRIOR_COUNT, ClassModels
from detfs.modeling.class_maps.features import (
    BLOCK_COUNT,
    apply_linear,
    compute_block_cosines,
    compute_log_size,
    compute_rival_max,
    pad_boxes,
    pool_regions,
)
from detfs.modeling.class_maps.posterior import RepresentativePosterior
from detfs.modeling.class_maps.rpn import ROI_WIDTH, RPNOutput
from detfs.modeling.class_maps.samples import REGION_RIDGE_COUNT
from detfs.modeling.class_maps.trunk import PIXEL_WIDTH, SharedMaps
from detfs.modeling.vision_ops import align_indexed_rois

BINS = 14
HIDDEN_WIDTH = 256


class RoIOutput(NamedTuple):
    boxes: Tensor  # (B, R, 4) refined
    logits: Tensor  # (B, R) of the quality of the input boxes
    distances: Tensor  # (B, R, 2) see `RepresentativePosterior`


class ClassRoIHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.posterior = RepresentativePosterior()
        self.convolutions = nn.Sequential(
            nn.Conv2d(BLOCK_COUNT + PIXEL_WIDTH + ROI_WIDTH, 32, 1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 48, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(48 * (BINS // 2) ** 2, HIDDEN_WIDTH),
        )
        scalar_count = 4 * REGION_RIDGE_COUNT + 2 * BLOCK_COUNT + PRIOR_COUNT + 8
        self.scalars = nn.Sequential(
            nn.Linear(scalar_count, 128), nn.ReLU(), nn.Linear(128, HIDDEN_WIDTH)
        )
        self.hidden = nn.Sequential(
            nn.LayerNorm(HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH), nn.ReLU()
        )
        self.output = nn.Linear(HIDDEN_WIDTH, 5)
        with torch.no_grad():
            self.output.weight.mul_(0.1)
            self.output.bias.copy_(torch.tensor([0, 0, 0, 0, -1.0]))

    def forward(
        self, shared: SharedMaps, rpn: RPNOutput, models: ClassModels, boxes: Tensor, slots: Tensor
    ) -> RoIOutput:
        """Refine and score (B, R, 4) `boxes` as objects of the (B, R) classes `slots`."""
        pooled = pool_regions(shared.tokens, boxes)
        grids = _pool_grids(shared, rpn, pooled[:, :, 0], boxes, slots)
        mode_cosines, average = models.compute_cosines(pooled[:, :, 0])
        distances = self.posterior(mode_cosines, slots)
        posteriors = 3 * self.posterior.compute_posteriors(distances) - 1
        scalars = _compute_scalars(pooled, (mode_cosines.amax(3), average), models, boxes, slots)
        scalars = torch.cat([scalars, posteriors], dim=2)
        hidden = self.convolutions(grids).unflatten(0, slots.shape) + self.scalars(scalars)
        output = self.output(self.hidden(hidden)).float()
        refined = box_ops.apply_deltas(boxes, 0.2 * output[..., :4])
        return RoIOutput(refined, output[..., 4], distances)


def _compute_scalars(
    pooled: Tensor,
    cosines: tuple[Tensor, Tensor],
    models: ClassModels,
    boxes: Tensor,
    slots: Tensor,
) -> Tensor:
    """Return (B, R, channels): the region ridge, the cosines to the class, and the box's size.

    `cosines` are those to each class's nearest mode and to its mean.
    """
    overlaps = apply_linear(pooled.flatten(2), models.region_weights.flatten(1, 2))
    overlaps = overlaps.unflatten(2, (-1, 3 * REGION_RIDGE_COUNT))
    nearest, average = cosines
    responses = torch.cat([overlaps[..., ::3], nearest.mean(3, keepdim=True)], dim=3)
    rivals = compute_rival_max(responses.mT).mT
    per_class = 3 * torch.cat([overlaps, nearest, average, rivals], dim=3)
    own_class = per_class.gather(2, slots[..., None, None].expand(-1, -1, 1, per_class.shape[3]))
    priors = models.priors.gather(1, slots[..., None].expand(-1, -1, models.priors.shape[2]))
    size = compute_log_size(boxes)
    relative = size - priors[..., :2]
    standardized = (relative / (priors[..., 2:4] + 0.15)).clamp(-5, 5) / 2
    return torch.cat([own_class[:, :, 0], size, relative, standardized, priors[..., 2:]], dim=2)


def _pool_grids(
    shared: SharedMaps, rpn: RPNOutput, embeddings: Tensor, boxes: Tensor, slots: Tensor
) -> Tensor:
    """Return (B * R, channels, BINS, BINS) of a window around each box."""
    windows = pad_boxes(boxes, 1.5, 3).flatten(0, 1) / PATCH
    batch, height, width, _ = shared.tokens.shape
    similarity = compute_block_cosines(embeddings, shared.tokens.flatten(1, 2))
    similarity = 3 * similarity.flatten(0, 1).unflatten(1, (height, width))
    image_indices = torch.arange(batch, device=slots.device)[:, None].expand_as(slots)

    def align_windows(maps: Tensor, indices: Tensor, cells_per_token: int) -> Tensor:
        boxes = cells_per_token * windows
        return align_indexed_rois(maps.float(), indices.flatten(), boxes, bins=BINS)

    grids = [
        align_windows(similarity, torch.arange(windows.shape[0], device=slots.device), 1),
        align_windows(shared.pixels, image_indices, 4),
        align_windows(rpn.maps.flatten(0, 1), image_indices * rpn.maps.shape[1] + slots, 2),
    ]
    return torch.cat(grids, dim=1)
