"""The architecture of the `paper` models that were trained for model formats 2 to 4.

Their weights need layer norms on the stages, other anchors, and a box head that predicts IoU.
They are fine-tuned and adapted by the procedures of `PyramidRCNN`.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.anchor_rpn import AnchorPredictions, AnchorRPN, compute_anchor_shapes
from detfs.modeling.faster_rcnn import Candidates, FasterRCNN
from detfs.modeling.pyramid_rcnn import PyramidBoxHead, PyramidRCNN
from detfs.modeling.roi_heads.box_head import BINS, BoxRefiner
from detfs.modeling.rpn import DenseBoxes, compute_cell_centers, select_proposals
from detfs.modeling.targets import OBJECT_IOU
from detfs.modeling.vision_ops import compute_giou_loss

ANCHOR_CELLS = 4  # the side length of an anchor, in cells of its pyramid level


class _LegacyRPN(AnchorRPN):
    def generate_anchors(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        return [
            box_ops.build_boxes(
                compute_cell_centers(level, stride)[:, None],
                compute_anchor_shapes(ANCHOR_CELLS * stride).to(level.device),
            ).flatten(0, 1)
            for level, stride in zip(feature_maps, self.strides, strict=True)
        ]

    def select_proposals(
        self, predictions: AnchorPredictions, size: tuple[int, int], count: int
    ) -> tuple[Tensor, Tensor]:
        boxes = box_ops.apply_deltas(predictions.anchors, predictions.deltas)
        dense = DenseBoxes(box_ops.compute_centers(predictions.anchors), boxes, predictions.logits)
        return select_proposals(dense, size=size, count=count, max_count=count)


class _LegacyBoxHead(PyramidBoxHead):
    def __init__(self, *, in_features: int, width: int) -> None:
        super().__init__(in_features=in_features, width=width)
        refiner = BoxRefiner(in_features=in_features, width=width)
        self.hidden, self.output = refiner.hidden, refiner.output

    def _predict_boxes(self, hidden: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The refined boxes, and the logit of the IoU of `boxes` with the ground truth."""
        output = self.output(hidden).float()
        return box_ops.apply_deltas(boxes, 0.2 * output[..., :4]), output[..., 4]

    def decode_regions(
        self, hidden: Tensor, proposals: Tensor, objectness: Tensor
    ) -> tuple[Tensor, Tensor]:
        boxes, iou_logits = self._predict_boxes(hidden, proposals)
        return boxes, iou_logits.sigmoid()

    def compute_region_losses(
        self, hidden: Tensor, boxes: Tensor, gt_boxes: Tensor, iou: Tensor
    ) -> dict[str, Tensor]:
        refined_boxes, iou_logits = self._predict_boxes(hidden, boxes)
        return {
            "box": compute_giou_loss(refined_boxes, gt_boxes) * (iou >= OBJECT_IOU),
            "quality": F.binary_cross_entropy_with_logits(iou_logits, iou, reduction="none"),
        }


class LegacyPyramidRCNN(PyramidRCNN):
    def __init__(self, *, resnet: Any, channels: int, width: int, **arguments: Any) -> None:
        super().__init__(resnet=resnet, channels=channels, width=width, **arguments)
        self.norms = nn.ModuleList(map(nn.LayerNorm, resnet.feature_info.channels()))
        self.rpn = _LegacyRPN(channels=channels, strides=self.rpn.strides)
        self.roi_align.sampling_ratio = 1
        self.box_head = _LegacyBoxHead(in_features=BINS * BINS * channels, width=width)

    def extract_stages(self, pixels: Tensor) -> list[Tensor]:
        return [
            norm(stage.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for norm, stage in zip(self.norms, super().extract_stages(pixels), strict=True)
        ]

    def score_regions(self, candidates: Candidates) -> Tensor:
        return FasterRCNN.score_regions(self, candidates)
