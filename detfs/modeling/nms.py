"""From scored regions to detections, by non-maximum suppression (NMS)."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling import box_ops
from detfs.modeling.exportable_ops import (
    MAX_STATIC_BOX_COUNT,
    has_static_shapes,
    is_branch_needed,
    suppress_scores,
)
from detfs.modeling.vision_ops import find_nms_indices
from detfs.structures import select_box_fields

MIN_SCORE = 1e-4
CLASSES_PER_REGION = 3
DUPLICATE_IOU = 0.4
CONTAINMENT_PENALTY = 0.5  # the largest fraction of its score that a contained box loses


class DetectionTensors(NamedTuple):
    boxes: Tensor  # (N, 4)
    scores: Tensor  # (N,)
    labels: Tensor  # (N,) class indices

    def select_boxes(self, index: Tensor) -> DetectionTensors:
        """Select rows with a mask or with indices."""
        return select_box_fields(self, self._fields, index)

    def filter_boxes(self, keep_mask: Tensor) -> DetectionTensors:
        """Remove the other rows or, with static shapes, set their scores to 0."""
        if has_static_shapes():
            return self._replace(scores=self.scores * keep_mask)
        return self.select_boxes(keep_mask)

    def select_top(self, count: int) -> DetectionTensors:
        """Select at most `count` rows, by descending score."""
        count = min(count, MAX_STATIC_BOX_COUNT, len(self.scores))
        return self.select_boxes(self.scores.topk(count).indices)

    @staticmethod
    def concatenate(chunks: Iterable[DetectionTensors]) -> DetectionTensors:
        return DetectionTensors(*map(torch.cat, zip(*chunks, strict=True)))


def select_detections(
    boxes: Tensor, scores: Tensor, *, nms_iou: float, min_score: Tensor | float = MIN_SCORE
) -> DetectionTensors:
    """Convert (R, 4) `boxes` and their (R, C) `scores` to detections."""
    top_scores, labels = scores.topk(min(CLASSES_PER_REGION, scores.shape[1]))
    detections = DetectionTensors(
        boxes.repeat_interleave(top_scores.shape[1], 0), top_scores.flatten(), labels.flatten()
    )
    return apply_nms(detections.filter_boxes(detections.scores >= min_score), nms_iou=nms_iou)


def apply_nms(detections: DetectionTensors, *, nms_iou: float) -> DetectionTensors:
    """Apply NMS within each class. Without static shapes, scores descend in the result."""
    if has_static_shapes():
        detections = detections.select_top(MAX_STATIC_BOX_COUNT)
        return detections._replace(scores=suppress_scores(*detections, nms_iou))
    boxes, scores, labels = detections
    return detections.select_boxes(find_nms_indices(boxes, scores, nms_iou, labels))


def select_unmatched_detections(
    detections: DetectionTensors, known_boxes: Tensor
) -> DetectionTensors:
    """After class-agnostic NMS, the detections with a low IoU and IoA with all `known_boxes`."""
    keep_indices = find_nms_indices(detections.boxes, detections.scores, DUPLICATE_IOU)
    detections = detections.select_boxes(keep_indices)
    boxes = detections.boxes[:, None]
    iou = box_ops.compute_iou(boxes, known_boxes)
    ioa = box_ops.compute_ioa(boxes, known_boxes).maximum(box_ops.compute_ioa(known_boxes, boxes))
    return detections.select_boxes(((iou < 0.3) & (ioa < 0.7)).all(1))


def penalize_contained_boxes(detections: DetectionTensors, class_mask: Tensor) -> DetectionTensors:
    """Lower the score of a box inside a high-scoring box of its class, for a (C,) `class_mask`.

    A part of an object, such as the wheel of a bus, has too low an IoU with it for NMS.
    """
    boxes, scores, labels = detections
    is_penalized = class_mask[labels]
    if not is_branch_needed(is_penalized):
        return detections
    ioa = box_ops.compute_ioa(boxes[:, None], boxes)
    indices = torch.arange(scores.shape[0])
    is_other_box_of_class = (labels == labels[:, None]) & (indices != indices[:, None])
    relative_scores = (scores / scores[:, None].clamp_min(1e-30)).clamp_max(1).sqrt()
    containment = F.pad(ioa.square() * relative_scores * is_other_box_of_class, (0, 1)).amax(1)
    factors = 1 - CONTAINMENT_PENALTY * containment * is_penalized
    return detections._replace(scores=scores * factors)
