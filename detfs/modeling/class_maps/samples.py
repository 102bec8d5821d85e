"""The regression samples of the supports: tokens and regions, with targets and weights."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.class_maps.features import (
    compute_cell_coverage,
    compute_log_size,
    pad_boxes,
    pool_regions,
)
from detfs.modeling.targets import PADDING

MAP_COUNT = 9  # occupancy of a token's four quarters, centerness, x and y offset, width and height
RIDGE_COUNT, REGION_RIDGE_COUNT = 3, 2  # solutions of each regression; see `solve_class_models`
MAX_JITTER = 0.6  # standard deviation of a region's log size around its box's


@dataclass(frozen=True)
class SupportLabels:
    """The boxes of B support images, padded to M >= 1 each, in input pixels."""

    boxes: Tensor  # (B, M, 4)
    labels: Tensor  # (B, M) a class index, IGNORED, PADDING, or the class count for a rejected box
    is_shot: Tensor  # (B, M) boxed by the user, and not a pseudo-label
    is_complete: Tensor  # (B,) the image has no unlabeled object

    def to(self, device: torch.device) -> SupportLabels:
        return SupportLabels(*(tensor.to(device) for tensor in vars(self).values()))


@dataclass(frozen=True)
class Samples:
    """N rows of a ridge regression. Weights are not normalized."""

    features: Tensor  # (N, F)
    targets: Tensor  # (N, C, T)
    weights: Tensor  # (N, 3) as a part of a box, of its surroundings, and of the background
    is_complete: Tensor  # (N,)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, f.name) for part in parts]) for f in fields(cls)))


def _flatten_samples(
    features: Tensor, targets: Tensor, weights: Tensor, support: SupportLabels
) -> Samples:
    is_complete = support.is_complete.repeat_interleave(features.shape[1])
    return Samples(
        features.flatten(0, 1), targets.flatten(0, 1), weights.flatten(0, 1), is_complete
    )


def _encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    return (labels[..., None] == torch.arange(class_count, device=labels.device)).float()


def sample_tokens(
    tokens: Tensor,
    support: SupportLabels,
    *,
    box_weights: Tensor,
    mean_log_size: Tensor,
    max_count: int,
    generator: torch.Generator,
) -> Samples:
    """Sample at most `max_count` of each image's (B, H, W, F) centered `tokens`.

    `box_weights` is (B, M), and `mean_log_size` is (C, 2).
    """
    boxes, grid = support.boxes, (tokens.shape[1], tokens.shape[2])
    one_hot = _encode_one_hot(support.labels, len(mean_log_size))
    per_box = _compute_map_targets(boxes, compute_log_size(boxes) - one_hot @ mean_log_size, grid)
    inside = compute_cell_coverage(boxes, grid).flatten(2)  # (B, M, L)
    near = compute_cell_coverage(pad_boxes(boxes, 1.2, PATCH), grid).flatten(2)
    is_box, is_ignored = support.labels != PADDING, (support.labels != PADDING) & (box_weights == 0)
    inside_weight, ring_weight = (
        (mask * (box_weights / mask.sum(2).clamp_min(1e-2))[..., None]).sum(1)
        for mask in (inside, near - inside)
    )
    ring_weight = ring_weight * (1 - (inside * is_ignored[..., None]).amax(1))
    background_weight = 1 - (near * is_box[..., None]).amax(1)
    weights = torch.stack([inside_weight, ring_weight, background_weight], dim=2).clamp_min(0)
    features = tokens.flatten(1, 2)
    if max_count < features.shape[1]:
        indices, weights = _sample_by_priority(weights, max_count, generator)
        features = features.take_along_dim(indices[..., None], dim=1)
        per_box = per_box.take_along_dim(indices[:, None, None], dim=3)
    targets = torch.einsum("bmc,bmtl->blct", one_hot, per_box).clamp(-1.5, 1.2)
    return _flatten_samples(features, targets, weights, support)


def _sample_by_priority(
    weights: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Priority sampling (Duffield et al. 2007): `count` indices, and their unbiased weights."""
    priority = (weights / weights.sum(1, keepdim=True).clamp_min(1e-9)).sum(2)
    noise = torch.rand(priority.shape, generator=generator).to(priority).clamp_min(1e-6)
    keys, indices = (priority / noise).topk(count + 1)
    indices = indices[:, :-1]
    scale = (keys[:, -1:] / priority.gather(1, indices).clamp_min(1e-9)).clamp_min(1)
    return indices, weights.take_along_dim(indices[..., None], dim=1) * scale[..., None]


def _compute_map_targets(boxes: Tensor, relative_size: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return the (B, M, MAP_COUNT, H * W) targets of each box."""
    quarters = compute_cell_coverage(boxes, (2 * grid[0], 2 * grid[1]), PATCH / 2)
    quarters = F.pixel_unshuffle(quarters[:, :, None], 2)  # (B, M, 4, H, W)
    coverage = quarters.mean(2)
    radius = (box_ops.compute_sizes(boxes) / 2).clamp_min(0.7 * PATCH)[..., None, None]
    center = box_ops.compute_centers(boxes)[..., None, None]
    ys, xs = ((torch.arange(length, device=boxes.device) + 0.5) * PATCH for length in grid)
    dx = ((xs - center[:, :, 0]) / radius[:, :, 0]).clamp(-3, 3)
    dy = ((ys[:, None] - center[:, :, 1]) / radius[:, :, 1]).clamp(-3, 3)
    width, height = relative_size[..., None, None].unbind(2)
    others = [(-2 * (dx**2 + dy**2)).exp(), *(v * coverage for v in (dx, dy, width, height))]
    return torch.cat([quarters, torch.stack(others, dim=2)], dim=2).flatten(3)


def sample_regions(
    tokens: Tensor,
    support: SupportLabels,
    *,
    box_weights: Tensor,
    shot_sizes: Tensor,
    class_count: int,
    count: int,
    generator: torch.Generator,
) -> Samples:
    """Sample `count` regions an image: jittered boxes, then random ones of (S, 2) `shot_sizes`.

    The targets are each class's best IoU, precision and recall.
    """
    batch, device, near_count = len(tokens), tokens.device, 2 * count // 3
    size = tokens.shape[2] * PATCH, tokens.shape[1] * PATCH
    drawn = torch.multinomial(box_weights.cpu() + 1e-12, near_count, True, generator=generator)
    anchors = support.boxes.take_along_dim(drawn.to(device)[..., None], dim=1)
    random_count = count - near_count
    centers = torch.rand(batch, random_count, 2, generator=generator) * torch.tensor(size)
    picks = torch.randint(len(shot_sizes), (batch, random_count), generator=generator)
    anchors = torch.cat(
        [anchors, box_ops.build_boxes(centers.to(device), shot_sizes[picks])], dim=1
    )
    std = F.pad(torch.linspace(0, MAX_JITTER, near_count), (0, random_count), value=MAX_JITTER / 2)
    deltas = torch.randn(batch, count, 4, generator=generator) * torch.tensor([0.7, 0.7, 1, 1])
    regions = box_ops.clip_boxes(
        box_ops.apply_deltas(anchors, (deltas * std[:, None]).to(device)), size
    )

    pairs = regions[:, :, None], support.boxes[:, None]
    iou, precision = box_ops.compute_iou(*pairs), box_ops.compute_ioa(*pairs)  # (B, R, M)
    overlaps = [((iou - 0.25) / 0.75).clamp_min(0), precision, box_ops.compute_ioa(*pairs[::-1])]
    # Column 0 collects the boxes of no class.
    columns = (support.labels + 1).where(support.labels < class_count, 0).clamp_min(0)
    stacked = torch.stack(overlaps, dim=3)
    targets = stacked.new_zeros(batch, count, class_count + 1, 3).scatter_reduce(
        2, columns[:, None, :, None].expand_as(stacked), stacked, "amax"
    )[:, :, 1:]
    is_ignored = ((support.labels != PADDING) & (box_weights == 0))[:, None]
    is_on_box = (stacked[..., 1:].amax(3) * (box_weights > 0)[:, None]).amax(2) > 0.4
    is_valid = is_on_box | ((iou * is_ignored).amax(2) < 0.2)
    is_near = torch.arange(count, device=device) < near_count
    near_weight = is_near * box_weights.sum(1, keepdim=True) / near_count
    weights = [near_weight * is_on_box, near_weight * ~is_on_box, ~is_near & ~is_on_box]
    features = pool_regions(tokens, regions).flatten(2).to(tokens.dtype)
    return _flatten_samples(
        features, targets, torch.stack(weights, dim=2) * is_valid[..., None], support
    )
