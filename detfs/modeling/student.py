"""The student of distillation: a small convolutional detector with one stage and one level.

Each class has a heatmap whose peaks are the objects' centers, and each cell predicts one box. As in
TTFNet (Liu et al. 2020), every cell near a center is trained on that object's box.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from detfs.errors import ConfigError
from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.backbones.resnet import extract_stages
from detfs.modeling.faster_rcnn import Candidates, FasterRCNN, FeatureMaps
from detfs.modeling.repmet import RepMet
from detfs.modeling.rpn import compute_cell_centers
from detfs.modeling.targets import Targets
from detfs.modeling.vision_ops import compute_giou_loss

STUDENT_STAGES = (2, 3, 4)
STRIDE = 8  # input pixels per cell of the heatmaps
INITIAL_SIDE_DISTANCE = 3 * STRIDE
LOGIT_SCALE, LOGIT_OFFSET = 12.0, -4.5  # from a cosine to a logit
CELLS_PER_PROPOSAL = 3  # Cells need no second stage, so crowds cost little.
PEAK_PRIORITY = 4  # multiplies a local maximum's score when cells are selected
HEATMAP_STD_RATIO = 0.1  # of a box's side length
BOX_LOSS_WEIGHT = 3.0


def raise_student_error() -> NoReturn:
    raise ConfigError(
        "A distilled model cannot learn or adapt. Apply this to its teacher, and distill that "
        "again."
    )


class SigmoidClassifier(RepMet):
    """Scores each class on its own, by the cosine to its representative."""

    def compute_class_logits(self, embeddings: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            representatives = F.normalize(self.representatives[:, 0], dim=-1)
            return LOGIT_SCALE * F.linear(embeddings, representatives) + LOGIT_OFFSET

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.compute_class_logits(embeddings).sigmoid()


@dataclass(frozen=True)
class _DenseOutput:
    points: Tensor  # (L, 2) the centers of the H * W cells
    boxes: Tensor  # (B, L, 4)
    embeddings: Tensor  # (B, L, D) unit vectors
    logits: Tensor  # (B, H, W, C)
    tokens: Tensor  # (B, h, w, token_dim) the last stage


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, 1, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def select_cells(heatmap: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the scores and flat indices of up to `count` cells of each (B, H, W) `heatmap`.

    Cells that are no local maximum add boxes for overlapping objects. They rank lower, so that in
    a crowd the neighbors of some peaks do not displace the other peaks.
    """
    is_peak = heatmap >= F.max_pool2d(heatmap[:, None], 3, 1, 1)[:, 0]
    priorities = (PEAK_PRIORITY * heatmap).where(is_peak, heatmap).flatten(1)
    indices = priorities.topk(torch.sym_min(count, priorities.shape[1])).indices
    return heatmap.flatten(1).gather(1, indices), indices


class StudentNetwork(FasterRCNN):
    """It is trained with batch norms, and stored with them folded into its convolutions."""

    has_frozen_backbone = False

    def __init__(self, *, extractor: Any, channels: int, classifier: SigmoidClassifier) -> None:
        """`extractor` is from `build_resnet`, with the STUDENT_STAGES."""
        super().__init__(classifier)
        self.extractor = extractor
        widths = extractor.feature_info.channels()
        self.token_dim = widths[-1]
        self.laterals = nn.ModuleList(_build_conv_block(width, channels, 1) for width in widths)
        self.mergers = nn.ModuleList(_build_conv_block(channels, channels, 3) for _ in widths)
        self.tower = _build_conv_block(channels, channels, 3)
        self.embedding = nn.Linear(channels, classifier.representatives.shape[2])
        self.box_regressor = nn.Linear(channels, 4)
        nn.init.normal_(self.box_regressor.weight, std=0.01)
        self.eval()

    def fold_batch_norms(self) -> None:
        """Merge each batch norm into the convolution that precedes it in the same module."""
        for parent in list(self.eval().modules()):
            for (name, layer), (norm_name, norm) in pairwise(list(parent.named_children())):
                if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    parent.register_module(name, fuse_conv_bn_eval(layer, norm))
                    # timm's batch norms contain their activation.
                    parent.register_module(norm_name, getattr(norm, "act", nn.Identity()))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def resize_state(self, state: Mapping[str, Tensor]) -> None:
        super().resize_state(state)
        self.fold_batch_norms()

    def get_localization_parameters(self) -> list[nn.Parameter]:
        """The parameters of all layers but the extractor and the classifier."""
        modules = self.laterals, self.mergers, self.tower, self.embedding, self.box_regressor
        return [parameter for module in modules for parameter in module.parameters()]

    def compute_feature_maps(self, features: Features) -> FeatureMaps:
        """Return the map of stride STRIDE, and the extractor's last stage."""
        stages = extract_stages(self.extractor, features.pixels)
        merged = self.mergers[-1](self.laterals[-1](stages[-1]))
        for index in reversed(range(len(stages) - 1)):
            lateral = self.laterals[index](stages[index])
            merged = self.mergers[index](lateral + F.interpolate(merged, lateral.shape[2:]))
        return [level.permute(0, 2, 3, 1) for level in (self.tower(merged), stages[-1])]

    def _predict_dense(self, features: Features) -> _DenseOutput:
        assert isinstance(self.classifier, SigmoidClassifier)
        feature_map, tokens = self.compute_feature_maps(features)
        embeddings = F.normalize(self.embedding(feature_map).float(), dim=-1)
        log_distances = self.box_regressor(feature_map).flatten(1, 2).float().clamp(-5, 5)
        distances = log_distances.exp() * INITIAL_SIDE_DISTANCE
        points = compute_cell_centers(feature_map, STRIDE)
        boxes = box_ops.build_boxes_from_distances(points, distances)
        logits = self.classifier.compute_class_logits(embeddings)
        return _DenseOutput(points, boxes, embeddings.flatten(1, 2), logits, tokens)

    def forward(self, features: Features, *, count: int) -> Candidates:
        dense = self._predict_dense(features)
        quality, indices = select_cells(dense.logits.amax(3).sigmoid(), CELLS_PER_PROPOSAL * count)
        boxes = box_ops.clip_boxes(box_ops.gather_boxes(dense.boxes, indices), features.size)
        indices = indices[..., None].expand(-1, -1, dense.embeddings.shape[2])
        return Candidates(boxes, quality, dense.embeddings.gather(1, indices), tokens=dense.tokens)

    def score_regions(self, candidates: Candidates) -> Tensor:
        """The class probabilities alone."""
        scores: Tensor = self.classifier(candidates.embeddings)
        return scores

    def embed_boxes(self, features: Features, boxes: Tensor) -> Tensor:
        """Return the embedding of the cell that is nearest to each box's center."""
        dense = self._predict_dense(features)
        indices = torch.cdist(box_ops.compute_centers(boxes), dense.points[None]).argmin(2)
        return dense.embeddings.take_along_dim(indices[..., None], dim=1)

    def compute_losses(
        self, features: Features, targets: Targets, scores: Tensor
    ) -> dict[str, Tensor]:
        """The losses for the teacher's boxes in `targets`, whose (B, N) `scores` are the peaks."""
        dense = self._predict_dense(features)
        sizes = box_ops.compute_sizes(targets.boxes)[:, :, None]  # (B, N, 1, 2)
        offsets = dense.points - box_ops.compute_centers(targets.boxes)[:, :, None]
        stds = (HEATMAP_STD_RATIO * sizes).clamp_min(STRIDE / 2)
        exponents = (offsets / stds).square().sum(3) / 2  # (B, N, L)
        # The cell nearest to a center has the value 1. The clamp avoids slow denormal numbers.
        gaussians = (exponents.amin(2, keepdim=True) - exponents).clamp_min(-20).exp()
        heat = gaussians * (scores * targets.object_mask)[..., None]

        logits = dense.logits.flatten(1, 2).mT  # (B, C, L)
        class_indices = targets.labels.clamp_min(0)[..., None].expand_as(heat)
        heatmaps = torch.zeros_like(logits).scatter_reduce(1, class_indices, heat, "amax")
        is_inside = (offsets.abs() < sizes / 2).all(3)
        ignored = (is_inside * (scores * targets.ignored_mask)[..., None]).amax(1, keepdim=True)
        weights = (1 - ignored).maximum(heatmaps) * (logits.sigmoid() - heatmaps).square()
        cross_entropy = F.binary_cross_entropy_with_logits(logits, heatmaps, reduction="none")

        cell_heat, matched_gt_index = heat.max(1)
        is_positive = cell_heat > 0.01
        # Each object's weight is about its score, whatever its number of cells.
        box_weights = (cell_heat / gaussians.sum(2).gather(1, matched_gt_index))[is_positive]
        box_losses = compute_giou_loss(
            dense.boxes[is_positive], targets.gather_boxes(matched_gt_index)[is_positive]
        )
        box_loss = (box_weights * box_losses).sum() / box_weights.sum().clamp_min(1)
        class_loss = (weights * cross_entropy).sum() / heatmaps.square().sum().clamp_min(1)
        return {"class": class_loss, "box": BOX_LOSS_WEIGHT * box_loss}

    def embed_supports(self, features: Features, boxes: Tensor) -> NoReturn:
        raise_student_error()

    def align_rois(
        self, feature_maps: FeatureMaps, boxes: Tensor, size: tuple[int, int]
    ) -> NoReturn:
        raise_student_error()

    def forward_train(
        self, features: Features, targets: Targets, generators: Iterable[torch.Generator]
    ) -> NoReturn:
        raise_student_error()
