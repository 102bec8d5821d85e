"""The class-map heads' forward pass and losses: trunk, RPN, and passes of the RoI head."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.class_maps.class_models import ClassModels
from detfs.modeling.class_maps.posterior import compute_margin_loss
from detfs.modeling.class_maps.roi_head import ClassRoIHead, RoIOutput
from detfs.modeling.class_maps.rpn import (
    ClassRPN,
    RPNOutput,
    compute_occupancy,
    select_class_proposals,
)
from detfs.modeling.class_maps.trunk import SharedTrunk
from detfs.modeling.rpn import compute_rpn_losses
from detfs.modeling.targets import PADDING, Targets
from detfs.modeling.vision_ops import compute_giou_loss

ROI_PASSES, TRAINING_ROI_PASSES = 3, 2
TOKENS_PER_REGION, MIN_TOKENS_PER_REGION = 9, 6  # the second applies in a crowd
CROWD_REGION_SCORE = 0.25  # above which a region is kept in addition to the usual count
PRE_NMS_FACTOR = 12  # cells that enter NMS, for each proposal
OBJECTNESS_EXPONENT = 0.4  # of the RPN's score in a detection's; the RoI head has the rest
TRAINING_PROPOSALS, TRAINING_JITTERS = 40, 8
MIN_MATCH_IOU = 0.3


@dataclass(frozen=True)
class ScoredRegions:
    """R regions of each of B images, each scored as an object of one class."""

    boxes: Tensor  # (B, R, 4)
    labels: Tensor  # (B, R)
    scores: Tensor  # (B, R)


class ClassMapHeads(nn.Module):
    """Everything that episodic training learns. No weight belongs to a class."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.rpn, self.roi_head = SharedTrunk(), ClassRPN(), ClassRoIHead()

    def forward(self, features: Features, models: ClassModels, *, slot_count: int) -> ScoredRegions:
        """Return regions of the `slot_count` classes that respond most in each image."""
        shared = self.trunk(features, models.token_mean)
        classes = compute_occupancy(shared.tokens, models).amax(1).topk(slot_count).indices
        models = models.take_classes(classes)
        rpn = self.rpn(shared, models, slot_count=slot_count)
        token_count = features.tokens.shape[1] * features.tokens.shape[2]
        count = token_count // TOKENS_PER_REGION + 1
        boxes, slots, objectness = select_class_proposals(
            rpn,
            size=features.size,
            count=token_count // MIN_TOKENS_PER_REGION + 1,
            pre_nms_count=PRE_NMS_FACTOR * count,
        )
        scores, min_counts = objectness, (count, (count + 1) // 2)
        for index in range(ROI_PASSES):
            if index < len(min_counts):  # Only the better half is refined more than once.
                indices, keep_mask = _select_regions(scores, min_counts[index])
                boxes, slots = box_ops.gather_boxes(boxes, indices), slots.gather(1, indices)
                objectness = objectness.gather(1, indices) * keep_mask
            boxes, logits, _ = self.roi_head(shared, rpn, models, boxes, slots)
            boxes = box_ops.clip_boxes(boxes, features.size)
            scores = objectness**OBJECTNESS_EXPONENT * logits.sigmoid() ** (1 - OBJECTNESS_EXPONENT)
        return ScoredRegions(boxes, classes.gather(1, slots), scores)

    def compute_losses(
        self,
        features: Features,
        models: ClassModels,
        targets: Targets,
        generator: torch.Generator,
        *,
        slot_count: int,
    ) -> dict[str, Tensor]:
        """Train on `slot_count` classes an image: those in it, then those that respond most."""
        shared = self.trunk(features, models.token_mean)
        order = _order_classes(compute_occupancy(shared.tokens, models), targets, generator)
        models, classes = models.take_classes(order), order[:, :slot_count]
        rpn = self.rpn(shared, models, slot_count=classes.shape[1])
        losses = _compute_slot_losses(rpn, classes, targets)
        boxes, slots, _ = select_class_proposals(
            rpn,
            size=features.size,
            count=TRAINING_PROPOSALS,
            pre_nms_count=PRE_NMS_FACTOR * TRAINING_PROPOSALS,
        )
        jittered, jittered_slots = _jitter_objects(targets, classes, generator)
        boxes = box_ops.clip_boxes(torch.cat([boxes, jittered], dim=1), features.size)
        slots = torch.cat([slots, jittered_slots], dim=1)
        for index in range(TRAINING_ROI_PASSES):
            output = self.roi_head(shared, rpn, models, boxes, slots)
            roi_losses = _compute_roi_losses(boxes, output, classes.gather(1, slots), targets)
            losses |= {f"roi_{name}_{index}": loss for name, loss in roi_losses.items()}
            boxes = box_ops.clip_boxes(output.boxes.detach(), features.size)
        return losses


def _select_regions(scores: Tensor, min_count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the top `min_count` (B, R) `scores` and of all high ones.

    Also return a mask that is false for padding. An export pads to R, so that shapes are static.
    """
    scores, indices = scores.topk(scores.shape[1])
    ranks = torch.arange(scores.shape[1], device=scores.device)
    keep_mask = (ranks < min_count) | (scores > CROWD_REGION_SCORE)
    if torch.compiler.is_exporting():
        return indices, keep_mask
    column_mask = keep_mask.any(0)
    return indices[:, column_mask], keep_mask[:, column_mask]


def _order_classes(occupancy: Tensor, targets: Targets, generator: torch.Generator) -> Tensor:
    """Return (B, C) classes: those present in a random order, then the strongest responses."""
    responses = occupancy.amax(1)
    class_indices = torch.arange(responses.shape[1], device=responses.device)
    is_present = (targets.labels[..., None] == class_indices).any(1)
    noise = torch.rand(responses.shape, generator=generator).to(responses.device)
    priority = torch.where(is_present, 1 + noise, responses.clamp_max(1) + 0.5 * noise)
    return priority.argsort(descending=True)


def _compute_slot_losses(rpn: RPNOutput, classes: Tensor, targets: Targets) -> dict[str, Tensor]:
    labels = targets.labels.repeat_interleave(classes.shape[1], dim=0)
    labels = labels.where((labels < 0) | (labels == classes.reshape(-1, 1)), PADDING)
    boxes = targets.boxes.repeat_interleave(classes.shape[1], dim=0)
    losses = compute_rpn_losses(rpn.dense, replace(targets, boxes=boxes, labels=labels))
    return {name: 2 * loss for name, loss in losses.items()}


def _jitter_objects(
    targets: Targets, classes: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return jittered boxes of objects of the (B, S) `classes`, and the slot of each."""
    is_match = targets.labels[..., None] == classes[:, None]  # (B, N, S)
    noise = torch.rand(len(classes), TRAINING_JITTERS, is_match.shape[1], generator=generator)
    indices = (noise.to(classes.device) + is_match.any(2)[:, None]).argmax(2)
    slots = is_match.float().argmax(2).gather(1, indices)
    return box_ops.jitter_boxes(targets.gather_boxes(indices), 0.15, generator), slots


def _compute_roi_losses(
    boxes: Tensor, output: RoIOutput, labels: Tensor, targets: Targets
) -> dict[str, Tensor]:
    """Return the GIoU and margin losses of matched `boxes`, and all boxes' cross-entropy."""
    is_own = labels[..., None] == targets.labels[:, None]
    iou, matched = (box_ops.compute_iou(boxes[:, :, None], targets.boxes[:, None]) * is_own).max(2)
    weights = iou * (iou > MIN_MATCH_IOU)
    weights = weights / weights.sum().clamp_min(1)
    box_loss = compute_giou_loss(output.boxes, targets.gather_boxes(matched))
    quality = ((iou - MIN_MATCH_IOU) / (0.95 - MIN_MATCH_IOU)).clamp(0, 1)
    score_weights = targets.match_boxes(boxes)[2]
    return {
        "box": 2 * (weights * box_loss).sum(),
        "score": 2 * F.binary_cross_entropy_with_logits(output.logits, quality, score_weights),
        "margin": (weights * compute_margin_loss(output.distances)).sum(),
    }
