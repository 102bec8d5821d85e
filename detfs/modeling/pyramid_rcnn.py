"""RepMet's detector: a trainable ResNet, an FPN, anchors, and an RoI head with an embedding."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.anchor_rpn import AnchorRPN
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.backbones.resnet import extract_stages
from detfs.modeling.exportable_ops import align_pyramid_rois
from detfs.modeling.faster_rcnn import Candidates, FasterRCNN, FeatureMaps, TrainingOutput
from detfs.modeling.repmet import RepMet
from detfs.modeling.roi_heads.box_head import BINS
from detfs.modeling.targets import OBJECT_IOU, Targets

EMBEDDING_DIM = 256
SUPPORT_PROPOSAL_COUNT = 2000
SUPPORT_IOU = 0.7
BOX_DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)


def match_proposals(proposals: Tensor, boxes: Tensor) -> Tensor:
    """Replace each of (N, 4) `boxes` by the first proposal with IoU >= SUPPORT_IOU, if any.

    Two such proposals have an IoU of at least 0.4, so RepMet's NMS at 0.3 keeps only the first.
    """
    is_match = box_ops.compute_iou(boxes[:, None], proposals) >= SUPPORT_IOU
    return torch.where(is_match.any(1, keepdim=True), proposals[is_match.int().argmax(1)], boxes)


class PyramidBoxHead(nn.Module):
    """Two hidden layers, and class-agnostic box regression."""

    def __init__(self, *, in_features: int, width: int) -> None:
        from torchvision.models.detection._utils import BoxCoder  # slow to import

        super().__init__()
        self.box_coder = BoxCoder(BOX_DELTA_WEIGHTS)
        self.hidden = nn.Sequential(
            nn.Linear(in_features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.output = nn.Linear(width, 4)
        nn.init.normal_(self.output.weight, std=0.001)
        nn.init.zeros_(self.output.bias)

    def decode_regions(
        self, hidden: Tensor, proposals: Tensor, objectness: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The refined (B, R, 4) boxes of `proposals`, and their (B, R) quality."""
        deltas = self.output(hidden).float().flatten(0, 1)
        boxes = self.box_coder.decode_single(deltas, proposals.flatten(0, 1))
        return boxes.view_as(proposals), objectness

    def compute_region_losses(
        self, hidden: Tensor, boxes: Tensor, gt_boxes: Tensor, iou: Tensor
    ) -> dict[str, Tensor]:
        """(R,) losses of (R, 4) `boxes`, given the `iou` of each with its matched `gt_boxes`."""
        is_foreground = iou >= OBJECT_IOU
        deltas = self.box_coder.encode_single(gt_boxes.where(is_foreground[:, None], boxes), boxes)
        errors = F.smooth_l1_loss(self.output(hidden).float(), deltas, reduction="none")
        return {"box": errors.sum(1) * is_foreground}


class PyramidRCNN(FasterRCNN):
    has_frozen_backbone = False
    embedding: nn.Linear
    auxiliary_classifier: nn.Linear | None  # on the hidden features, only during base training

    def __init__(
        self,
        *,
        resnet: Any,
        channels: int,
        width: int,
        classifier: RepMet,
        training_proposals: int,
        hard_examples: int,
    ) -> None:
        """`resnet` is from `build_resnet`. The last two arguments are counts per image."""
        from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign  # slow to import
        from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
        from torchvision.ops.poolers import LevelMapper

        super().__init__(classifier)
        self.training_proposals, self.hard_examples = training_proposals, hard_examples
        self.resnet = resnet
        stages, strides = resnet.feature_info.channels(), resnet.feature_info.reduction()
        self.pyramid = FeaturePyramidNetwork(stages, channels, LastLevelMaxPool())
        self.rpn = AnchorRPN(channels=channels, strides=[*strides, 2 * strides[-1]])
        self.roi_align = MultiScaleRoIAlign([str(level) for level in range(len(stages))], BINS, 2)
        # Left unset, these are inferred from the first image, wrongly if it is very small.
        self.roi_align.scales = [1 / stride for stride in strides]
        self.roi_align.map_levels = LevelMapper(*(strides[i].bit_length() - 1 for i in (0, -1)))
        self.box_head = PyramidBoxHead(in_features=BINS * BINS * channels, width=width)
        self.embedding = nn.Linear(width, EMBEDDING_DIM)
        self.auxiliary_classifier = None

    def get_localization_parameters(self) -> list[nn.Parameter]:
        return [
            parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and not name.startswith("classifier.")
        ]

    def extract_stages(self, pixels: Tensor) -> list[Tensor]:
        """The ResNet's (B, C, H, W) maps for (B, H, W, 3) RGB `pixels` in [0, 255]."""
        return extract_stages(self.resnet, pixels)

    def compute_feature_maps(self, features: Features) -> FeatureMaps:
        stages = self.extract_stages(features.pixels)
        levels = self.pyramid(OrderedDict((str(i), stage) for i, stage in enumerate(stages)))
        return [level.permute(0, 2, 3, 1) for level in levels.values()]

    def align_rois(self, feature_maps: FeatureMaps, boxes: Tensor, size: tuple[int, int]) -> Tensor:
        levels = [level.permute(0, 3, 1, 2).float() for level in feature_maps]
        return align_pyramid_rois(self.roi_align, levels, self.rpn.strides[:-1], boxes, size)

    def _embed_rois(
        self, feature_maps: FeatureMaps, boxes: Tensor, size: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """The hidden features and the unit embeddings of (B, R, 4) `boxes`."""
        hidden = self.box_head.hidden(self.align_rois(feature_maps, boxes, size))
        return hidden, F.normalize(self.embedding(hidden).float(), dim=-1)

    def embed_boxes(self, features: Features, boxes: Tensor) -> Tensor:
        return self._embed_rois(self.compute_feature_maps(features), boxes, features.size)[1]

    def embed_supports(self, features: Features, boxes: Tensor) -> Tensor:
        """Embed the best proposal on each box, because the embedding was trained on proposals."""
        feature_maps = self.compute_feature_maps(features)
        proposals, _ = self.generate_proposals(feature_maps, features.size, SUPPORT_PROPOSAL_COUNT)
        boxes = match_proposals(proposals[0], boxes)
        return self._embed_rois(feature_maps, boxes[None], features.size)[1][0]

    def generate_proposals(
        self, feature_maps: FeatureMaps, size: tuple[int, int], count: int
    ) -> tuple[Tensor, Tensor]:
        """Up to `count` (B, R, 4) boxes by descending objectness, which is 0 for padding."""
        return self.rpn.select_proposals(self.rpn(feature_maps), size, count)

    def forward(self, features: Features, *, count: int) -> Candidates:
        feature_maps = self.compute_feature_maps(features)
        proposals, objectness = self.generate_proposals(feature_maps, features.size, count)
        hidden, embeddings = self._embed_rois(feature_maps, proposals, features.size)
        boxes, quality = self.box_head.decode_regions(hidden, proposals, objectness)
        return Candidates(box_ops.clip_boxes(boxes, features.size), quality, embeddings)

    def score_regions(self, candidates: Candidates) -> Tensor:
        """The class probabilities alone, as published. Padding has the score 0."""
        return super().score_regions(replace(candidates, quality=candidates.quality.sign()))

    def forward_train(
        self, features: Features, targets: Targets, generators: Iterable[torch.Generator]
    ) -> TrainingOutput:
        feature_maps = self.compute_feature_maps(features)
        predictions = self.rpn(feature_maps)
        proposals = self.rpn.select_proposals(predictions, features.size, self.training_proposals)
        output = self.forward_roi_train(feature_maps, features.size, *proposals, targets)
        rpn_losses = self.rpn.compute_losses(predictions, targets, generators)
        return replace(output, losses=rpn_losses | output.losses)

    def forward_roi_train(
        self,
        feature_maps: FeatureMaps,
        size: tuple[int, int],
        proposals: Tensor,
        objectness: Tensor,
        targets: Targets,
    ) -> TrainingOutput:
        """The RoI head's losses, with online hard example mining (Shrivastava et al. 2016).

        Besides the hard examples, the output has every region with IoU > SUPPORT_IOU, which
        FAFRCNN's instance level needs. Those add nothing to the losses.
        """
        boxes = torch.cat([proposals, box_ops.clip_boxes(targets.boxes, size)], dim=1)
        is_valid = torch.cat([objectness > 0, targets.object_mask], dim=1)
        with torch.no_grad():
            mined = self._compute_region_losses(feature_maps, size, boxes, targets)
        torch.clear_autocast_cache()  # Its copies of the weights have no gradient.
        difficulty = torch.stack(list(mined.losses.values())).sum(0).where(is_valid, -1)
        hard_indices = difficulty.topk(min(self.hard_examples, boxes.shape[1])).indices
        is_hard = torch.zeros_like(is_valid).scatter(1, hard_indices, True) & is_valid
        is_selected = is_hard | (is_valid & (mined.iou > SUPPORT_IOU))
        order = is_selected.int().argsort(dim=1, descending=True, stable=True)
        order = order[:, : max(1, int(is_selected.sum(1).max()))]

        boxes = boxes.take_along_dim(order[..., None], dim=1)
        output = self._compute_region_losses(feature_maps, size, boxes, targets)
        normalizer = self.hard_examples * targets.reduce_sum(boxes.new_tensor(len(boxes)))
        weights = is_hard.gather(1, order) / normalizer
        losses = {name: (weights * loss).sum() for name, loss in output.losses.items()}
        return replace(output, losses=losses)

    def _compute_region_losses(
        self, feature_maps: FeatureMaps, size: tuple[int, int], boxes: Tensor, targets: Targets
    ) -> TrainingOutput:
        """The output for (B, R, 4) `boxes`, with unreduced (B, R) losses."""
        hidden, embeddings = self._embed_rois(feature_maps, boxes, size)
        iou, matched_gt_index, weights = targets.match_boxes(boxes)
        matched_labels = targets.labels.gather(1, matched_gt_index)
        labels = matched_labels.where(iou >= OBJECT_IOU, self.class_count).flatten()
        rows = hidden, boxes, targets.gather_boxes(matched_gt_index), iou
        losses = self.box_head.compute_region_losses(*(tensor.flatten(0, 1) for tensor in rows))
        losses |= self.classifier.compute_region_losses(embeddings.flatten(0, 1), labels)
        if self.auxiliary_classifier is not None:
            logits = self.auxiliary_classifier(hidden.flatten(0, 1)).float()
            losses["auxiliary"] = F.cross_entropy(logits, labels, reduction="none")
        losses = {name: weights * loss.view_as(weights) for name, loss in losses.items()}
        return TrainingOutput(losses, feature_maps, hidden, iou, matched_labels)
