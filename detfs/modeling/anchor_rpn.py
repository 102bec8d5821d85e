"""Faster R-CNN's anchor-based region proposal network (RPN), assembled from torchvision's parts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from detfs.modeling import box_ops
from detfs.modeling.exportable_ops import suppress_scores
from detfs.modeling.targets import Targets

if TYPE_CHECKING:
    from torchvision.models.detection.rpn import RegionProposalNetwork

ASPECT_RATIOS = (0.5, 1.0, 2.0)
SMALLEST_ANCHOR_SIDE = 32  # pixels, on the finest level; it doubles with each level
POSITIVE_IOU, NEGATIVE_IOU = 0.7, 0.3
SAMPLED_ANCHOR_COUNT = 256  # per image, at most half of them positive
NMS_IOU = 0.7
SMOOTH_L1_BETA = 1 / 9


def compute_anchor_shapes(side: float) -> Tensor:
    """(3, 2) width and height for each aspect ratio, with an area of `side` squared pixels."""
    roots = torch.tensor(ASPECT_RATIOS).sqrt()
    return side * torch.stack([roots, 1 / roots], dim=1)


@dataclass(frozen=True)
class AnchorPredictions:
    """The RPN's output for the L anchors of all levels, in each of B images."""

    anchors: Tensor  # (L, 4)
    level_counts: list[int]  # the number of anchors on each level
    logits: Tensor  # (B, L) objectness
    deltas: Tensor  # (B, L, 4)


class AnchorRPN(nn.Module):
    """Adds ignored regions, per-image seeds and ONNX export to torchvision's RPN."""

    def __init__(self, *, channels: int, strides: Sequence[int]) -> None:
        from torchvision.models.detection.rpn import RPNHead  # slow to import

        super().__init__()
        self.strides = list(strides)
        self.head = RPNHead(channels, len(ASPECT_RATIOS))

    def _create_torchvision_rpn(self, proposal_count: int = 0) -> RegionProposalNetwork:
        """A stateless wrapper of `head`, created for each call because the count varies."""
        from torchvision.models.detection.anchor_utils import AnchorGenerator
        from torchvision.models.detection.rpn import RegionProposalNetwork

        sides = [(SMALLEST_ANCHOR_SIDE * 2**level,) for level in range(len(self.strides))]
        counts = {"training": proposal_count, "testing": proposal_count}
        return RegionProposalNetwork(
            AnchorGenerator(sides, ASPECT_RATIOS),
            self.head,
            fg_iou_thresh=POSITIVE_IOU,
            bg_iou_thresh=NEGATIVE_IOU,
            batch_size_per_image=SAMPLED_ANCHOR_COUNT,
            positive_fraction=0.5,
            pre_nms_top_n=counts,  # on each level
            post_nms_top_n=counts,
            nms_thresh=NMS_IOU,
        )

    def generate_anchors(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """The (H * W * 3, 4) anchors of each of the (B, H, W, C) `feature_maps`."""
        generator = self._create_torchvision_rpn().anchor_generator
        generator.set_cell_anchors(torch.float32, feature_maps[0].device)
        # The generator's `forward` infers the strides, which is exact only for padded images.
        anchors: list[Tensor] = generator.grid_anchors(
            [level.shape[1:3] for level in feature_maps],
            [(stride, stride) for stride in self.strides],
        )
        return anchors

    def forward(self, feature_maps: Sequence[Tensor]) -> AnchorPredictions:
        from torchvision.models.detection.rpn import concat_box_prediction_layers

        logits, deltas = concat_box_prediction_layers(
            *self.head([level.permute(0, 3, 1, 2) for level in feature_maps])
        )
        anchors, batch_size = self.generate_anchors(feature_maps), feature_maps[0].shape[0]
        return AnchorPredictions(
            torch.cat(anchors),
            [level.shape[0] for level in anchors],
            logits.float().view(batch_size, -1),
            deltas.float().view(batch_size, -1, 4),
        )

    @torch.no_grad()
    def select_proposals(
        self, predictions: AnchorPredictions, size: tuple[int, int], count: int
    ) -> tuple[Tensor, Tensor]:
        """Up to `count` (B, R, 4) boxes by descending objectness, which is 0 for padding."""
        rpn, batch_size = self._create_torchvision_rpn(count), predictions.logits.shape[0]
        boxes = rpn.box_coder.decode_single(
            predictions.deltas.flatten(0, 1), predictions.anchors.repeat(batch_size, 1)
        ).view(batch_size, -1, 4)
        if torch.compiler.is_exporting():
            boxes, scores = _filter_proposals_for_export(rpn, boxes[0], predictions, size)
        else:
            per_image = rpn.filter_proposals(
                boxes, predictions.logits, [size[::-1]] * batch_size, predictions.level_counts
            )
            boxes, scores = (pad_sequence(rows, batch_first=True) for rows in per_image)
        return box_ops.clip_boxes(boxes, size), scores

    def compute_losses(
        self,
        predictions: AnchorPredictions,
        targets: Targets,
        generators: Iterable[torch.Generator],
    ) -> dict[str, Tensor]:
        """The losses of sampled anchors. Each image uses the next of `generators`."""
        rpn, anchors = self._create_torchvision_rpn(), predictions.anchors
        objects = [
            {"boxes": boxes[mask]}
            for boxes, mask in zip(targets.boxes, targets.object_mask, strict=True)
        ]
        labels, gt_boxes = map(
            torch.stack, rpn.assign_targets_to_anchors([anchors] * len(objects), objects)
        )
        weights = targets.match_boxes(anchors.expand_as(gt_boxes))[2].where(labels != 1, 1)
        sampled_masks = [
            _sample_anchors(rpn, image_labels, generator)
            for image_labels, generator in zip(
                labels.where(weights > 0, -1).cpu(), generators, strict=False
            )
        ]
        is_sampled = torch.stack(sampled_masks).to(anchors.device)
        is_positive = is_sampled & (labels == 1)
        target_deltas = rpn.box_coder.encode_single(
            gt_boxes[is_positive], anchors.expand_as(gt_boxes)[is_positive]
        )
        box_loss = F.smooth_l1_loss(
            predictions.deltas[is_positive], target_deltas, beta=SMOOTH_L1_BETA, reduction="sum"
        )
        score_loss = F.binary_cross_entropy_with_logits(
            predictions.logits[is_sampled], labels[is_sampled], weights[is_sampled], reduction="sum"
        )
        normalizer = SAMPLED_ANCHOR_COUNT * targets.reduce_sum(anchors.new_tensor(len(objects)))
        return {"proposal_box": box_loss / normalizer, "proposal_score": score_loss / normalizer}


def _sample_anchors(
    rpn: RegionProposalNetwork, labels: Tensor, generator: torch.Generator
) -> Tensor:
    """Mask the sampled anchors of one image. torchvision's sampler takes no generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(torch.randint(2**31, (), generator=generator)))
        (positive,), (negative,) = rpn.fg_bg_sampler([labels])
    return torch.logical_or(positive, negative)


def _filter_proposals_for_export(
    rpn: RegionProposalNetwork, boxes: Tensor, predictions: AnchorPredictions, size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """`rpn.filter_proposals` for the (L, 4) `boxes` of one image, with symbolic sizes."""
    count, level_counts, rows = rpn.post_nms_top_n(), predictions.level_counts, []
    for level, (level_boxes, logits) in enumerate(
        zip(boxes.split(level_counts), predictions.logits[0].split(level_counts), strict=True)
    ):
        logits, indices = logits.topk(torch.sym_min(count, logits.shape[0]))
        rows.append((level_boxes[indices], logits.sigmoid(), torch.full_like(indices, level)))
    boxes, scores, levels = map(torch.cat, zip(*rows, strict=True))
    boxes = boxes.clamp_min(0).minimum(torch.tensor(size).repeat(2))
    has_area = (box_ops.compute_sizes(boxes) >= rpn.min_size).all(1)
    scores = suppress_scores(boxes, scores * has_area, levels, NMS_IOU)
    scores, indices = scores.topk(torch.sym_min(count, scores.shape[0]))
    return boxes[indices][None], scores[None]
