"""The class-agnostic second stage: box regression and IoU prediction."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.neck import STRIDE
from detfs.modeling.roi_heads.roi_pooling import roi_align
from detfs.modeling.targets import ReduceSum, reduce_single_process
from detfs.modeling.vision_ops import compute_giou_loss

BINS = 7
REGRESSION_IOU = 0.3  # regions with at least this IoU are regressed to their ground-truth box
CONTEXT_FACTOR = 1.3  # boxes are expanded by this before pooling, to include the object's edges


@dataclass(frozen=True)
class BoxHeadOutput:
    boxes: Tensor  # (B, R, 4) refined
    quality: Tensor  # (B, R) logit of the input box's IoU with the ground truth
    hidden: Tensor  # (B, R, width)


class BoxRefiner(nn.Module):
    """An MLP from each region's pooled features to its `BoxHeadOutput`."""

    def __init__(self, *, in_features: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            nn.Linear(in_features, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
        )
        self.output = nn.Linear(width, 5)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def refine_boxes(self, pooled: Tensor, boxes: Tensor) -> BoxHeadOutput:
        hidden = self.hidden(pooled)
        output = self.output(hidden).float()
        return BoxHeadOutput(
            box_ops.apply_deltas(boxes, 0.2 * output[..., :4]), output[..., 4], hidden
        )


class BoxHead(BoxRefiner):
    """Refines boxes from the neck's feature map."""

    def __init__(self, *, channels: int, width: int) -> None:
        super().__init__(in_features=BINS * BINS * channels, width=width)

    def forward(self, feature_map: Tensor, boxes: Tensor) -> BoxHeadOutput:
        expanded_boxes = box_ops.expand_boxes(boxes, CONTEXT_FACTOR) / STRIDE
        return self.refine_boxes(
            roi_align(feature_map, expanded_boxes, bins=BINS).flatten(2), boxes
        )


def compute_refinement_losses(
    regions: BoxHeadOutput,
    gt_boxes: Tensor,
    iou: Tensor,
    weight: Tensor | None = None,
    reduce_sum: ReduceSum = reduce_single_process,
) -> dict[str, Tensor]:
    """The GIoU loss of regions with `iou` >= REGRESSION_IOU, and the IoU prediction loss of all."""
    is_regressed = iou >= REGRESSION_IOU
    box_loss = compute_giou_loss(regions.boxes[is_regressed], gt_boxes[is_regressed]).sum()
    quality_loss = F.binary_cross_entropy_with_logits(regions.quality, iou, weight, reduction="sum")
    return {
        "box": 2 * box_loss / reduce_sum(is_regressed.sum()).clamp_min(1),
        "quality": 2 * quality_loss / reduce_sum(torch.ones_like(is_regressed).sum()),
    }
