"""NMS, RoIAlign and the GIoU loss. Prediction on a CPU runs them without torchvision.

Importing torchvision loads `torch._dynamo`, which takes longer than importing PyTorch. Modules
therefore import it inside the functions that train, export, or run on a GPU.
"""

import cv2
import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling import box_ops

SAMPLING_RATIO = 2  # RoIAlign's samples along one side of a bin


def find_nms_indices(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    """Return the indices of the boxes that NMS within `labels` keeps, by descending score."""
    is_exporting = torch.compiler.is_exporting()
    if boxes.is_cpu and not is_exporting:
        order = scores.argsort(descending=True, stable=True)
        rectangles = torch.cat([boxes[:, :2], box_ops.compute_sizes(boxes)], dim=1)[order]
        groups = torch.zeros_like(order) if labels is None else labels[order]
        # OpenCV drops scores of 0, and keeps the order of equal ones.
        kept = cv2.dnn.NMSBoxesBatched(
            rectangles.tolist(), [1.0] * len(order), groups.int().tolist(), 0, iou_threshold
        )
        return order[torch.as_tensor(kept, dtype=torch.long)]

    from torchvision import ops

    if labels is not None:
        if not is_exporting:  # `batched_nms` selects its algorithm by the number of boxes.
            return ops.batched_nms(boxes, scores, labels, iou_threshold)
        boxes = boxes + labels[:, None] * (F.pad(boxes.flatten(), (0, 1)).max() + 1)
    keep_indices: Tensor = ops.nms(boxes, scores, iou_threshold)
    torch._check(keep_indices.shape[0] < 2**31)  # Without a bound, symbolic sizes overflow.
    return keep_indices


def align_indexed_rois(maps: Tensor, map_indices: Tensor, boxes: Tensor, *, bins: int) -> Tensor:
    """RoIAlign (R, 4) `boxes`, in cells, each from one of (N, H, W, C) float32 `maps`.

    The result is (R, C, bins, bins).
    """
    if not maps.is_cpu or torch.compiler.is_exporting():
        from torchvision.ops import roi_align

        rois = torch.cat([map_indices[:, None].float(), boxes], dim=1)
        return roi_align(maps.permute(0, 3, 1, 2), rois, bins, 1, SAMPLING_RATIO, aligned=True)

    _, height, width, channels = maps.shape
    size = boxes.new_tensor([[width], [height]])
    steps = (torch.arange(SAMPLING_RATIO * bins) + 0.5) / (SAMPLING_RATIO * bins)
    points = boxes[:, :2, None].lerp(boxes[:, 2:, None], steps) - 0.5  # (R, 2, samples) x and y
    scale = ((points >= -1) & (points <= size)) / SAMPLING_RATIO
    points = points.nan_to_num().clamp_min(0).minimum(size - 1)
    # Along each axis, a bin is a weighted sum of the two neighbors of each of its samples.
    shape = len(boxes), 2, bins, 2 * SAMPLING_RATIO
    columns, rows = torch.stack([points.floor(), points.ceil()], 3).int().view(shape).unbind(1)
    weights = torch.stack([1 - points.frac(), points.frac()], 3) * scale[..., None]
    column_weights, row_weights = weights.view(shape).unbind(1)
    row_starts = (rows + height * map_indices.int()[:, None, None]) * width
    pooled = F.embedding_bag(
        (row_starts[:, :, None, :, None] + columns[:, None, :, None]).flatten(3).flatten(0, 2),
        maps.reshape(-1, channels),
        per_sample_weights=(row_weights[:, :, None, :, None] * column_weights[:, None, :, None])
        .flatten(3)
        .flatten(0, 2),
        mode="sum",
    )
    return pooled.view(-1, bins, bins, channels).permute(0, 3, 1, 2)


def compute_giou_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Return 1 minus the generalized IoU of each pair."""
    from torchvision.ops import generalized_box_iou_loss

    loss: Tensor = generalized_box_iou_loss(boxes, gt_boxes)
    return loss
