"""The interface of every detection network: feature maps, RPN, RoI heads and class state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.repmet import RepMet
from detfs.modeling.roi_heads.box_head import BoxHeadOutput, BoxRefiner, compute_refinement_losses
from detfs.modeling.rpn import DenseBoxes, select_proposals
from detfs.modeling.targets import Targets

TRAINING_PROPOSALS = 24  # per image
TRAINING_JITTERED_BOXES = 16  # jittered ground-truth boxes per image
SAME_CLASS_DISTANCE = 0.5  # squared distance between representatives

FeatureMaps = list[Tensor]  # (B, H, W, C) each, the finest first


@dataclass(frozen=True)
class Candidates:
    """R regions in each of B images, before classification and NMS."""

    boxes: Tensor  # (B, R, 4) in input pixels
    quality: Tensor  # (B, R) class-agnostic localization quality in [0, 1]
    embeddings: Tensor  # (B, R, D)
    class_scores: Tensor | None = None  # (B, R, C) the class-map branch's part of the scores
    frozen_embeddings: Tensor | None = None  # (B, R, D) the input of `OutOfDistributionScorer`
    ood_margins: Tensor | None = None  # (B, R, C) its output
    transductive_scores: Tensor | None = None  # (B, R, C) score factors in [0, 1]
    tokens: Tensor | None = None  # (B, H, W, token_dim) of a network that has a `token_dim`

    @property
    def max_scores(self) -> Tensor:
        """(B, R) about the score that each region would have with a class probability of 1."""
        if self.class_scores is None:
            return self.quality
        return self.quality.maximum(self.class_scores.amax(2))

    def select_classes(self, classes: slice) -> Candidates:
        ood_margins, transductive_scores = (
            None if tensor is None else tensor[..., classes]
            for tensor in (self.ood_margins, self.transductive_scores)
        )
        return replace(self, ood_margins=ood_margins, transductive_scores=transductive_scores)

    def select_image(self, image_index: int) -> Candidates:
        rows = slice(image_index, image_index + 1)
        return replace(self, **{k: v[rows] for k, v in vars(self).items() if v is not None})


@dataclass(frozen=True)
class TrainingOutput:
    """The result of a training forward pass over B images, with R regions in each."""

    losses: dict[str, Tensor]
    feature_maps: FeatureMaps
    hidden: Tensor  # (B, R, width) box head features
    iou: Tensor  # (B, R) with the matched ground-truth box
    labels: Tensor  # (B, R) of the matched ground-truth box


class FasterRCNN(nn.Module, ABC):
    """All trainable parts of a detector. The input is `Features`, which can be cached.

    The class state is RepMet's. A subclass with more of it overrides `score_regions`,
    `reset_classes`, `append_classes`, `retain_classes` and `resize_state`.
    """

    has_frozen_backbone: ClassVar[bool]
    token_dim = 0  # above 0 if the network, and not a frozen backbone, describes the image
    may_suppress_parts = True  # An export clears it if `part_suppression_mask` is all false.
    embedding: nn.Module
    base_prototypes: Tensor  # (N, D) embeddings of the objects and backgrounds of base training
    is_imprinted: Tensor  # (C,) true for classes that the RPN and box head were not trained on

    def __init__(self, classifier: RepMet) -> None:
        super().__init__()
        self.classifier = classifier
        embedding_dim = classifier.representatives.shape[2]
        self.register_buffer("base_prototypes", torch.zeros(0, embedding_dim))
        self.register_buffer("is_imprinted", torch.zeros(0, dtype=torch.bool))

    @abstractmethod
    def forward(self, features: Features, *, count: int) -> Candidates:
        """Predict about `count` regions in each image."""

    @abstractmethod
    def get_localization_parameters(self) -> list[nn.Parameter]:
        """The parameters of the feature maps, the RPN and the box head."""

    @abstractmethod
    def compute_feature_maps(self, features: Features) -> FeatureMaps:
        """The common input of the RPN and the box head."""

    @abstractmethod
    def align_rois(self, feature_maps: FeatureMaps, boxes: Tensor, size: tuple[int, int]) -> Tensor:
        """Pool (B, R, 4) boxes of an input of `size` (width, height) to (B, R, 7 * 7 * C)."""

    @abstractmethod
    def embed_boxes(self, features: Features, boxes: Tensor) -> Tensor:
        """(B, R, D) embeddings of (B, R, 4) boxes."""

    @abstractmethod
    def forward_train(
        self, features: Features, targets: Targets, generators: Iterable[torch.Generator]
    ) -> TrainingOutput:
        """Compute the losses, with random draws from `generators`."""

    @property
    def part_suppression_mask(self) -> Tensor:
        """The (C,) classes of which the heads would detect parts, such as the wheel of a bus."""
        return self.is_imprinted

    @property
    def class_count(self) -> int:
        return self.classifier.class_count

    @property
    def shot_counts(self) -> Tensor:
        """(C,) the number of boxes that each class was learned from."""
        return self.classifier.shots

    @property
    def is_embedding_frozen(self) -> bool:
        """Whether the embedding depends only on the frozen backbone, and is not fine-tuned."""
        return False

    def get_class_parameters(self) -> list[nn.Parameter]:
        """The representatives of the classes and of the background."""
        return list(self.classifier.parameters())

    def get_embedding_parameters(self) -> list[nn.Parameter]:
        """The parameters that project a frozen backbone's tokens to embeddings."""
        return []

    def score_regions(self, candidates: Candidates) -> Tensor:
        """(B, R, C) raw scores of this network's `candidates`: class probability times quality."""
        probabilities = self.classifier(candidates.embeddings.flatten(0, 1))
        return probabilities.unflatten(0, candidates.quality.shape) * candidates.quality[..., None]

    def embed_supports(self, features: Features, boxes: Tensor) -> Tensor:
        """(N, D) embeddings to imprint for the (N, 4) ground-truth boxes of one image."""
        return self.embed_boxes(features, boxes[None])[0]

    def add_supports(self, label: int, embeddings: Tensor) -> None:
        """Update the existing class `label` with more (N, D) support `embeddings`."""
        self.classifier.add_supports(label, embeddings)

    def add_background(self, prototypes: Tensor) -> None:
        """Append (N, D) `prototypes` to the background representatives."""
        self.classifier.set_background(torch.cat([self.classifier.background, prototypes]))

    def reset_classes(self, *, class_count: int, background_count: int) -> None:
        """Replace the class and background representatives by zeros."""
        _, mode_count, embedding_dim = self.classifier.representatives.shape
        zeros = self.base_prototypes.new_zeros(class_count, mode_count, embedding_dim)
        self.classifier.set_classes(zeros, zeros[..., 0].bool(), zeros[:, 0, 0].long())
        self.classifier.set_background(zeros.new_zeros(background_count, embedding_dim))
        self.is_imprinted = zeros[:, 0, 0].bool()

    def resize_and_load_state(self, state: Mapping[str, Tensor]) -> None:
        """`load_state_dict`, after resizing the tensors whose shapes depend on the classes."""
        self.resize_state(state)
        self.load_state_dict(state)

    def resize_state(self, state: Mapping[str, Tensor]) -> None:
        self.base_prototypes = state["base_prototypes"].to(self.base_prototypes)
        self.reset_classes(
            class_count=len(state["is_imprinted"]),
            background_count=len(state["classifier.background"]),
        )

    def append_classes(self, other: FasterRCNN) -> None:
        """Append the classes of `other`, whose remaining weights equal this network's."""
        classifier, added = self.classifier, other.classifier
        # `retain_classes` may have moved an added class to the background.
        distances = added.compute_distances(F.normalize(classifier.background, dim=-1))
        classifier.set_background(classifier.background[(distances > SAME_CLASS_DISTANCE).all(1)])
        classifier.set_classes(
            torch.cat([classifier.representatives, added.representatives]),
            torch.cat([classifier.active, added.active]),
            torch.cat([classifier.shots, added.shots]),
        )
        self.is_imprinted = torch.cat([self.is_imprinted, other.is_imprinted])

    def retain_classes(self, keep_mask: Tensor) -> None:
        """Move the classes that are false in the (C,) `keep_mask` to the background."""
        classifier = self.classifier
        self.add_background(classifier.representatives[~keep_mask][classifier.active[~keep_mask]])
        classifier.set_classes(
            classifier.representatives[keep_mask],
            classifier.active[keep_mask],
            classifier.shots[keep_mask],
        )
        self.is_imprinted = self.is_imprinted[keep_mask]


class ClassAgnosticRCNN(FasterRCNN):
    """A network whose RPN and box head do not depend on the class."""

    box_head: BoxRefiner

    @abstractmethod
    def embed_rois(
        self, features: Features, feature_maps: FeatureMaps, boxes: Tensor
    ) -> tuple[BoxHeadOutput, Tensor]:
        """The box head's output for (B, R, 4) boxes, and their (B, R, D) embeddings."""

    @abstractmethod
    def _forward_rpn_train(
        self, features: Features, feature_maps: FeatureMaps, targets: Targets
    ) -> tuple[DenseBoxes, dict[str, Tensor]]:
        """The RPN's boxes and losses."""

    def embed_boxes(self, features: Features, boxes: Tensor) -> Tensor:
        return self.embed_rois(features, self.compute_feature_maps(features), boxes)[1]

    def forward_train(
        self, features: Features, targets: Targets, generators: Iterable[torch.Generator]
    ) -> TrainingOutput:
        """Compute the losses. Each image uses the next of `generators`."""
        feature_maps = self.compute_feature_maps(features)
        dense, rpn_losses = self._forward_rpn_train(features, feature_maps, targets)
        proposals, _ = select_proposals(
            dense, size=features.size, count=TRAINING_PROPOSALS, max_count=TRAINING_PROPOSALS
        )
        jittered_boxes = targets.sample_jittered_boxes(TRAINING_JITTERED_BOXES, 0.22, generators)
        boxes = torch.cat([proposals, box_ops.clip_boxes(jittered_boxes, features.size)], dim=1)
        regions, embeddings = self.embed_rois(features, feature_maps, boxes)

        iou, matched_gt_index, weight = targets.match_boxes(boxes)
        target_labels, label_weight = targets.assign_labels(
            iou, matched_gt_index, weight, background_label=self.class_count
        )
        class_losses = self.classifier.compute_losses(
            embeddings.flatten(0, 1),
            target_labels.flatten(),
            label_weight.flatten(),
            targets.reduce_sum,
        )
        box_losses = compute_refinement_losses(
            regions, targets.gather_boxes(matched_gt_index), iou, weight, targets.reduce_sum
        )
        matched_labels = targets.labels.gather(1, matched_gt_index)
        losses = rpn_losses | box_losses | class_losses
        return TrainingOutput(losses, feature_maps, regions.hidden, iou, matched_labels)
