"""Operations that need a second implementation, free of data-dependent branches, for export."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling import box_ops
from detfs.modeling.vision_ops import find_nms_indices

if TYPE_CHECKING:
    from torchvision.ops import MultiScaleRoIAlign

MAX_STATIC_BOX_COUNT = 3840  # TensorRT's limit on the K of a TopK
# The length of the longest chain of overlapping boxes that is resolved as greedy NMS does. After an
# odd number of rounds, no two kept boxes overlap in a longer chain either.
STATIC_NMS_ROUND_COUNT = 9

_HAS_STATIC_SHAPES = ContextVar("has_static_shapes", default=False)


@contextmanager
def use_static_shapes() -> Iterator[None]:
    """In this block no shape depends on a tensor's values: a removed box gets the score 0."""
    token = _HAS_STATIC_SHAPES.set(True)
    try:
        yield
    finally:
        _HAS_STATIC_SHAPES.reset(token)


def has_static_shapes() -> bool:
    return _HAS_STATIC_SHAPES.get()


def is_branch_needed(mask: Tensor) -> bool:
    """Whether to run code that has no effect if `mask` is all zero. An export always runs it."""
    return torch.compiler.is_exporting() or bool(mask.any())


def suppress_scores(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float
) -> Tensor:
    """Return the (N,) `scores`, with 0 for the (N, 4) `boxes` that NMS within `labels` removes."""
    if not has_static_shapes():
        keep_indices = find_nms_indices(boxes, scores, iou_threshold, labels)
        return torch.zeros_like(scores).scatter(0, keep_indices, scores[keep_indices])
    # Cluster-NMS (Zheng et al. 2020): a box is kept unless a kept box of a lower rank overlaps it.
    count = len(scores)
    ranks = (-scores.topk(count).indices.float()).topk(count).indices.float()
    intersection = box_ops.compute_intersection(boxes[:, None], boxes)
    # IoU > t is equivalent to: intersection > t / (1 + t) * the sum of the areas.
    limits = box_ops.compute_area(boxes) * (iou_threshold / (1 + iou_threshold))
    suppresses = (intersection > limits[:, None] + limits) & (ranks[:, None] < ranks)
    if labels is not None:
        suppresses = suppresses & (labels.float()[:, None] == labels.float())
    suppression_matrix, keep_mask = suppresses.float(), torch.ones_like(scores)[None]
    for _ in range(STATIC_NMS_ROUND_COUNT):
        keep_mask = F.relu(1 - keep_mask @ suppression_matrix)
    return scores * keep_mask[0]


def stack_proposals(
    proposals: Sequence[tuple[Tensor, Tensor]], min_count: int
) -> tuple[Tensor, Tensor]:
    """Stack each image's (N, 4) boxes and (N,) scores, padded by its last box with score 0."""
    if torch.compiler.is_exporting():  # The batch size is 1, so no padding is needed.
        boxes, scores = proposals[0]
        return boxes[None], scores[None]
    count = max(min_count, *(len(scores) for _, scores in proposals))
    padded_boxes = [
        torch.cat([boxes, boxes[-1:].expand(count - len(boxes), 4)]) for boxes, _ in proposals
    ]
    padded_scores = [F.pad(scores, (0, count - len(scores))) for _, scores in proposals]
    return torch.stack(padded_boxes), torch.stack(padded_scores)


def align_pyramid_rois(
    pooler: MultiScaleRoIAlign,
    levels: Sequence[Tensor],
    strides: Sequence[int],
    boxes: Tensor,
    size: tuple[int, int],
) -> Tensor:
    """Pool (B, R, 4) boxes of an image of `size` from (B, C, H, W) `levels` to (B, R, features)."""
    if not torch.compiler.is_exporting():
        named_levels = {str(index): level for index, level in enumerate(levels)}
        pooled = pooler(named_levels, list(boxes), [size[::-1]] * len(boxes))
        return pooled.flatten(1).unflatten(0, boxes.shape[:2])

    from torchvision.ops import roi_align  # slow to import
    from torchvision.ops.poolers import LevelMapper

    # `pooler` cannot be exported, so pool from every level and mask the result.
    mapper = LevelMapper(strides[0].bit_length() - 1, strides[-1].bit_length() - 1)
    level_indices, rois = mapper([boxes[0]]), F.pad(boxes[0], (1, 0))
    pooled_by_level = [
        roi_align(levels[index], rois, pooler.output_size, 1 / stride, pooler.sampling_ratio)
        * (level_indices == index)[:, None, None, None]
        for index, stride in enumerate(strides)
    ]
    return torch.stack(pooled_by_level).sum(0).flatten(1)[None]
