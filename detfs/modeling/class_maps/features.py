"""The token and region features on which class models are solved and evaluated."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import PATCH

BLOCK_COUNT = 3  # of the backbone, whose outputs are concatenated in a token


def normalize_blocks(features: Tensor) -> Tensor:
    """Scale (..., F) `features` to unit vectors in which every block has the same norm."""
    blocks = features.unflatten(-1, (BLOCK_COUNT, -1))
    scale = math.sqrt(BLOCK_COUNT) * blocks.norm(dim=-1, keepdim=True).clamp_min(1e-3)
    return (blocks / scale).flatten(-2)


def center_tokens(tokens: Tensor, mean: Tensor) -> Tensor:
    """Center (B, H, W, F) tokens on each image's (B, F) `mean`, and normalize them."""
    return normalize_blocks(tokens - mean[:, None, None])


def apply_linear(features: Tensor, weights: Tensor) -> Tensor:
    """Apply (B, K, F + 1) `weights`, whose last column is the bias, to (B, N, F) `features`."""
    return (features @ weights[..., :-1].mT).float() + weights[:, None, :, -1]


def compute_cell_coverage(boxes: Tensor, grid: tuple[int, int], stride: float = PATCH) -> Tensor:
    """Return the (..., H, W) fraction of each cell of `grid` inside each of (..., 4) `boxes`."""
    fractions = []
    for axis, length in ((1, grid[0]), (0, grid[1])):
        start = torch.arange(length, device=boxes.device)
        low, high = boxes[..., axis, None] / stride, boxes[..., axis + 2, None] / stride
        fractions.append((high.minimum(start + 1) - low.maximum(start)).clamp_min(0))
    return fractions[0][..., :, None] * fractions[1][..., None, :]


def pad_boxes(boxes: Tensor, factor: float, margin: float) -> Tensor:
    """Scale `boxes` about their centers by `factor`, and add `margin` pixels on every side."""
    return box_ops.expand_boxes(boxes, factor) + boxes.new_tensor([-1, -1, 1, 1]) * margin


def compute_log_size(boxes: Tensor) -> Tensor:
    """Return the (..., 2) log width and height of `boxes`, relative to four patches."""
    return (box_ops.compute_sizes(boxes).clamp_min(2) / (4 * PATCH)).log()


def pool_regions(tokens: Tensor, boxes: Tensor) -> Tensor:
    """Return (B, R, 2, F) unit vectors: the mean token in, then around, (B, R, 4) `boxes`."""
    grid = tokens.shape[1], tokens.shape[2]
    inside = compute_cell_coverage(boxes, grid)
    ring = compute_cell_coverage(pad_boxes(boxes, 1.3, PATCH / 2), grid) - inside
    masks = torch.stack([inside, ring], dim=2).flatten(3).flatten(1, 2)
    pooled = (masks.to(tokens.dtype) @ tokens.flatten(1, 2)).float()
    return normalize_blocks(pooled).unflatten(1, (-1, 2))


def compute_block_cosines(embeddings: Tensor, references: Tensor) -> Tensor:
    """Return (B, N, K, BLOCK_COUNT) cosines between (B, N, F) and (B, K, F) unit vectors."""
    left, right = (
        x.unflatten(2, (BLOCK_COUNT, -1)).transpose(1, 2) for x in (embeddings, references)
    )
    return BLOCK_COUNT * (left @ right.mT).permute(0, 2, 3, 1).float()


def compute_rival_max(scores: Tensor) -> Tensor:
    """For each class on the last axis, return the highest score of any other class, or 0."""
    best = F.pad(scores, (0, 1)).topk(2).values
    return torch.where(scores >= best[..., :1], best[..., 1:], best[..., :1])
