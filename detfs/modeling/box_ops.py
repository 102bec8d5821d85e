"""Operations on tensors of xyxy boxes. Leading dimensions broadcast."""

import math

import torch
from torch import Tensor

MAX_LOG_SCALE = math.log(8)


def compute_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def compute_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_area(boxes: Tensor) -> Tensor:
    width, height = compute_sizes(boxes).clamp_min(0).unbind(-1)
    return width * height


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    # One axis at a time: ONNX Runtime is slow on pairwise tensors with a short last dimension.
    width, height = (
        a[..., axis + 2].minimum(b[..., axis + 2]) - a[..., axis].maximum(b[..., axis])
        for axis in (0, 1)
    )
    return width.clamp_min(0) * height.clamp_min(0)


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    intersection = compute_intersection(a, b)
    return intersection / (compute_area(a) + compute_area(b) - intersection).clamp_min(1e-6)


def compute_ioa(inner: Tensor, outer: Tensor) -> Tensor:
    """Intersection over area: the fraction of `inner` that is inside `outer`."""
    return compute_intersection(inner, outer) / compute_area(inner).clamp_min(1e-6)


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Select (B, R) `indices` from (B, N, 4) `boxes`."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def build_boxes(centers: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centers - sizes / 2, centers + sizes / 2], dim=-1)


def build_boxes_from_distances(points: Tensor, distances: Tensor) -> Tensor:
    """The boxes whose left, top, right and bottom sides are at `distances` from `points`."""
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=-1)


def expand_boxes(boxes: Tensor, factor: float) -> Tensor:
    return build_boxes(compute_centers(boxes), compute_sizes(boxes) * factor)


def clip_boxes(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Clip `boxes` to an image of `size` (width, height), keeping width and height >= 1."""
    limit = torch.tensor(size).to(boxes)
    top_left = boxes[..., :2].clamp_min(0).minimum(limit - 1)
    return torch.cat([top_left, boxes[..., 2:].maximum(top_left + 1).minimum(limit)], dim=-1)


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Translate `boxes` by (dx, dy) times their sizes, and scale them by exp(dw, dh)."""
    scale = deltas[..., 2:].clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
    sizes = compute_sizes(boxes)
    return build_boxes(compute_centers(boxes) + deltas[..., :2] * sizes, sizes * scale)


def jitter_boxes(boxes: Tensor, max_std: float, generator: torch.Generator) -> Tensor:
    """Apply random deltas to (..., R, 4) boxes. Their std rises from 0.01 to `max_std` along R."""
    deltas = torch.randn(boxes.shape, generator=generator) * torch.tensor([1, 1, 2, 2])
    deltas *= torch.linspace(0.01, max_std, boxes.shape[-2])[:, None]
    return apply_deltas(boxes, deltas.to(boxes.device))


def sample_random_boxes(size: tuple[int, int], count: int, generator: torch.Generator) -> Tensor:
    """(count, 4) boxes inside an image of `size`, with about 1/12 to 1 times its side lengths."""
    limit = torch.tensor(size)
    sizes = limit * 12 ** -(torch.rand(count, 1, generator=generator))
    sizes = (sizes * 1.5 ** (2 * torch.rand(count, 2, generator=generator) - 1)).minimum(limit)
    centers = sizes / 2 + (limit - sizes) * torch.rand(count, 2, generator=generator)
    return build_boxes(centers, sizes)
