"""The anchor-free region proposal network (RPN): each cell predicts one box and its IoU."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.exportable_ops import (
    MAX_STATIC_BOX_COUNT,
    has_static_shapes,
    stack_proposals,
    suppress_scores,
)
from detfs.modeling.neck import STRIDE, ChannelsLastConv
from detfs.modeling.targets import Targets
from detfs.modeling.vision_ops import compute_giou_loss, find_nms_indices

CENTER_RADIUS = 0.25  # cells within this fraction of a box's size from its center are positive
EXTRA_PROPOSAL_SCORE = 0.45  # proposals above this score may exceed the requested count
PROPOSAL_NMS_IOU = 0.7
STATIC_PROPOSAL_FACTOR = 3  # With static shapes, the count is at most this times the requested one.
REFERENCE_CENTER_CELLS = 16  # positive cells per object; a negative cell has the weight of one
INITIAL_SIDE_DISTANCE = 4 * STRIDE  # pixels from a cell to each side of its box, before training


@dataclass(frozen=True)
class DenseBoxes:
    """One box for each of L cells."""

    points: Tensor  # (L, 2) cell centers
    boxes: Tensor  # (B, L, 4)
    logits: Tensor  # (B, L)


def compute_cell_centers(feature_map: Tensor, stride: float) -> Tensor:
    """(H * W, 2) x and y, in input pixels, of the cells of a (B, H, W, C) `feature_map`."""
    rows, columns = (torch.arange(n, device=feature_map.device) for n in feature_map.shape[1:3])
    cells = torch.stack(torch.broadcast_tensors(columns, rows[:, None]), dim=2)
    return (cells.flatten(0, 1) + 0.5) * stride


class AnchorFreeRPN(nn.Module):
    def __init__(self, *, channels: int) -> None:
        super().__init__()
        self.tower = nn.Sequential(ChannelsLastConv(channels, channels), nn.ReLU())
        self.output = nn.Linear(channels, 5)
        with torch.no_grad():
            self.output.weight.mul_(0.1)
            self.output.bias.copy_(torch.tensor([0, 0, 0, 0, -4.0]))

    def forward(self, feature_map: Tensor) -> DenseBoxes:
        output = self.output(self.tower(feature_map)).flatten(1, 2).float()
        points = compute_cell_centers(feature_map, STRIDE)
        distances = output[..., :4].clamp(-5, 5).exp() * INITIAL_SIDE_DISTANCE
        boxes = box_ops.build_boxes_from_distances(points, distances)
        return DenseBoxes(points, boxes, output[..., 4])


@torch.no_grad()
def select_proposals(
    dense: DenseBoxes, *, size: tuple[int, int], count: int, max_count: int
) -> tuple[Tensor, Tensor]:
    """Each image's top (B, R, 4) boxes after NMS, and their scores, which are 0 for padding.

    An image has `count` boxes, or up to `max_count` if more exceed EXTRA_PROPOSAL_SCORE.
    """
    if has_static_shapes():
        return _select_static_proposals(dense, size, count, max_count)
    proposals = []
    for boxes, scores in zip(dense.boxes, dense.logits.sigmoid(), strict=True):
        scores, indices = scores.topk(torch.sym_min(10 * max_count, scores.shape[0]))
        pre_nms_mask = _select_top_scores(scores, 10 * count, 10 * max_count)
        boxes, scores = box_ops.clip_boxes(boxes[indices[pre_nms_mask]], size), scores[pre_nms_mask]
        keep_indices = find_nms_indices(boxes, scores, PROPOSAL_NMS_IOU)
        keep_indices = keep_indices[_select_top_scores(scores[keep_indices], count, max_count)]
        proposals.append((boxes[keep_indices], scores[keep_indices]))
    return stack_proposals(proposals, count)


def _select_static_proposals(
    dense: DenseBoxes, size: tuple[int, int], count: int, max_count: int
) -> tuple[Tensor, Tensor]:
    """`select_proposals` for one image. Only in a crowd does it return fewer boxes."""
    cell_count = min(20 * count, dense.logits.shape[1], MAX_STATIC_BOX_COUNT)
    scores, indices = dense.logits[0].sigmoid().topk(cell_count)
    boxes = box_ops.clip_boxes(dense.boxes[0][indices], size)
    scores = scores * _select_top_scores(scores, 10 * count, 10 * max_count)
    scores = suppress_scores(boxes, scores, None, PROPOSAL_NMS_IOU)
    scores, indices = scores.topk(min(STATIC_PROPOSAL_FACTOR * count, cell_count))
    return boxes[indices][None], (scores * _select_top_scores(scores, count, max_count))[None]


def _select_top_scores(scores: Tensor, count: int, max_count: int) -> Tensor:
    """Mask the first `count` descending `scores`, and high ones among the first `max_count`."""
    rank = torch.arange(scores.shape[0], device=scores.device)
    return (rank < count) | ((scores > EXTRA_PROPOSAL_SCORE) & (rank < max_count))


def compute_rpn_losses(dense: DenseBoxes, targets: Targets) -> dict[str, Tensor]:
    """The GIoU loss of the cells at an object's center, and the quality focal loss of all cells."""
    sizes = box_ops.compute_sizes(targets.boxes)[:, :, None]  # (B, N, 1, 2)
    centers = box_ops.compute_centers(targets.boxes)[:, :, None]
    offsets = (dense.points - centers).abs()  # (B, N, L, 2)
    is_inside = (offsets < (sizes / 2).clamp_min(STRIDE)).all(-1)
    is_central = (offsets <= (sizes * CENTER_RADIUS).clamp_min(0.75 * STRIDE)).all(-1)
    is_central &= targets.object_mask[..., None]
    # A cell at the center of several objects is matched to the smallest.
    areas = box_ops.compute_area(targets.boxes)[..., None]
    min_area, matched_gt_index = torch.where(is_central, areas, torch.inf).min(1)
    is_positive = min_area.isfinite()  # (B, L)

    # Each object has a total weight of 1, whatever its number of cells.
    cell_counts = torch.zeros_like(targets.labels).scatter_add(
        1, matched_gt_index, is_positive.long()
    )
    positive_weight = 1 / cell_counts.gather(1, matched_gt_index)[is_positive]
    object_count = targets.reduce_sum((cell_counts > 0).sum()).clamp_min(1)
    predicted_boxes = dense.boxes[is_positive]
    gt_boxes = targets.gather_boxes(matched_gt_index)[is_positive]
    box_loss = (compute_giou_loss(predicted_boxes, gt_boxes) * positive_weight).sum()

    quality = torch.zeros_like(dense.logits)
    quality[is_positive] = box_ops.compute_iou(predicted_boxes.detach(), gt_boxes)
    # Off-center cells of an object are certain negatives. Other cells may be unlabeled objects.
    is_in_object = (is_inside & targets.object_mask[..., None]).any(1)
    is_ignored = (is_inside & targets.ignored_mask[..., None]).any(1)
    weight = torch.where(is_in_object, 1, targets.background_weight)
    weight = weight * ~is_ignored / REFERENCE_CENTER_CELLS
    weight[is_positive] = positive_weight
    focal_weight = (dense.logits.sigmoid() - quality).square()
    cross_entropy = F.binary_cross_entropy_with_logits(dense.logits, quality, reduction="none")
    return {
        "proposal_box": box_loss / object_count,
        "proposal_score": 2 * (weight * focal_weight * cross_entropy).sum() / object_count,
    }
