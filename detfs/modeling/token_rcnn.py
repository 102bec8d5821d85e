"""A Faster R-CNN with small heads on the tokens of a frozen vision transformer."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.class_maps.branch import ClassMapBranch, fuse_regions
from detfs.modeling.exportable_ops import is_branch_needed
from detfs.modeling.faster_rcnn import Candidates, ClassAgnosticRCNN, FasterRCNN, FeatureMaps
from detfs.modeling.neck import STRIDE, Neck
from detfs.modeling.repmet import Embedding, RepMet
from detfs.modeling.roi_heads.box_head import BINS, BoxHead, BoxHeadOutput
from detfs.modeling.roi_heads.roi_pooling import roi_align
from detfs.modeling.roi_heads.similarity_head import SimilarityHead, compute_similarity_grids
from detfs.modeling.rpn import AnchorFreeRPN, DenseBoxes, compute_rpn_losses, select_proposals
from detfs.modeling.targets import Targets

SIMILARITY_PASSES = 2
POSTERIOR_EXPONENT = 0.3  # of an imprinted class's probability, in the score of a class-map region


class TokenRCNN(ClassAgnosticRCNN):
    """Regions come from the class-agnostic heads, and from `class_maps` if it is set."""

    has_frozen_backbone = True
    embedding: Embedding

    def __init__(
        self,
        *,
        neck: Neck,
        rpn: AnchorFreeRPN,
        box_head: BoxHead,
        similarity_head: SimilarityHead,
        embedding: Embedding,
        classifier: RepMet,
    ) -> None:
        super().__init__(classifier)
        self.neck = neck
        self.rpn = rpn
        self.box_head = box_head
        self.similarity_head = similarity_head
        self.embedding = embedding
        self.class_maps: ClassMapBranch | None = None

    @property
    def is_embedding_frozen(self) -> bool:
        return not self.embedding.residual_weight.any()

    @property
    def part_suppression_mask(self) -> Tensor:
        if self.class_maps is None:
            return self.is_imprinted
        return self.is_imprinted & (self.class_maps.weights == 0)

    def get_localization_parameters(self) -> list[nn.Parameter]:
        return [p for module in (self.neck, self.rpn, self.box_head) for p in module.parameters()]

    def get_embedding_parameters(self) -> list[nn.Parameter]:
        return [self.embedding.transform]

    def compute_feature_maps(self, features: Features) -> FeatureMaps:
        return [self.neck(features)]

    def align_rois(self, feature_maps: FeatureMaps, boxes: Tensor, size: tuple[int, int]) -> Tensor:
        return roi_align(feature_maps[0], boxes / STRIDE, bins=BINS).flatten(2)

    def embed_rois(
        self, features: Features, feature_maps: FeatureMaps, boxes: Tensor
    ) -> tuple[BoxHeadOutput, Tensor]:
        regions = self.box_head(feature_maps[0], boxes)
        return regions, self.embedding(self.embedding.pool_tokens(features, boxes), regions.hidden)

    def forward(self, features: Features, *, count: int) -> Candidates:
        candidates = self._propose_class_agnostic(features, count)
        if self.class_maps is None:
            return candidates
        return self._add_class_map_regions(features, candidates, self.class_maps)

    def score_regions(self, candidates: Candidates) -> Tensor:
        scores = super().score_regions(candidates)
        if self.class_maps is None:
            return scores
        scores = scores * (1 - self.class_maps.weights)
        return scores if candidates.class_scores is None else scores + candidates.class_scores

    def _add_class_map_regions(
        self, features: Features, candidates: Candidates, branch: ClassMapBranch
    ) -> Candidates:
        """Append the regions of `branch`, with the quality and embedding of their matches.

        A matched region so has the sum of both scores, and NMS removes its match. The class maps
        know only the supports' background, so the classifier's rejects other kinds of object.
        """
        regions, scores = branch(features), self.score_regions(candidates)
        regions = replace(regions, scores=regions.scores * branch.weights[regions.labels])
        boxes, indices, is_matched = fuse_regions(regions, candidates.boxes, scores)
        own = self.embedding.embed_frozen(self.embedding.pool_tokens(features, boxes))
        matched = candidates.embeddings.gather(1, indices[..., None].expand_as(own))
        is_own = regions.labels[..., None] == torch.arange(self.class_count, device=boxes.device)
        posteriors = self.classifier(own.flatten(0, 1)).unflatten(0, own.shape[:2])
        factors = (posteriors**POSTERIOR_EXPONENT).where(self.is_imprinted, 1) * is_own
        return Candidates(
            torch.cat([candidates.boxes, boxes], dim=1),
            torch.cat([candidates.quality, candidates.quality.gather(1, indices) * is_matched], 1),
            torch.cat([candidates.embeddings, matched.where(is_matched[..., None], own)], dim=1),
            class_scores=torch.cat([0 * scores, regions.scores[..., None] * factors], dim=1),
        )

    def reset_classes(self, *, class_count: int, background_count: int) -> None:
        super().reset_classes(class_count=class_count, background_count=background_count)
        self.class_maps = None

    def resize_state(self, state: Mapping[str, Tensor]) -> None:
        super().resize_state(state)
        if (weights := state.get("class_maps.weights")) is not None:
            self.class_maps = ClassMapBranch(
                class_count=self.class_count,
                mode_count=self.classifier.representatives.shape[1],
                token_mean=self.base_prototypes.new_zeros(self.neck.token_width),
            )
            weights = weights.reshape(self.class_count).to(self.base_prototypes)
            if not (weights.any() and weights.min() >= 0 and weights.max() <= 1):
                raise ValueError("class_maps.weights must be in [0, 1], and not all 0.")
            self.class_maps.set_classes(self.class_maps.models, weights)

    def append_classes(self, other: FasterRCNN) -> None:
        """Append the classes of `other`, without class maps until they are solved."""
        super().append_classes(other)
        if self.class_maps is not None:
            self.class_maps.append_empty_classes(other.class_count)

    def retain_classes(self, keep_mask: Tensor) -> None:
        super().retain_classes(keep_mask)
        if (branch := self.class_maps) is not None:
            models = branch.models.map_classes(lambda _, tensor: tensor[:, keep_mask])
            branch.set_classes(models, branch.weights[keep_mask])
            self.class_maps = branch if branch.weights.any() else None

    def _propose_class_agnostic(self, features: Features, count: int) -> Candidates:
        feature_map = self.neck(features)
        boxes, objectness = select_proposals(
            self.rpn(feature_map), size=features.size, count=count, max_count=10 * count
        )
        # The first pass of the box head refines the boxes, and the second scores the result.
        boxes = box_ops.clip_boxes(self.box_head(feature_map, boxes).boxes, features.size)
        regions, embeddings = self.embed_rois(features, [feature_map], boxes)
        quality = objectness**0.4 * regions.quality.sigmoid() ** 0.6
        if self.may_suppress_parts and is_branch_needed(self.part_suppression_mask):
            labels, modes = self.classifier.find_nearest_mode(embeddings)
            refined_boxes, refined_quality = self._refine_by_similarity(features, boxes, modes)
            is_refined = self.part_suppression_mask[labels]
            boxes = refined_boxes.where(is_refined[..., None], boxes)
            quality = quality * refined_quality.where(is_refined, 1)
            embeddings = self.embedding(self.embedding.pool_tokens(features, boxes), regions.hidden)
        return Candidates(boxes, quality, embeddings)

    def embed_tokens(self, features: Features) -> Tensor:
        return self.embedding.embed_frozen(self.embedding.get_last_block_tokens(features))

    def compute_similarity_inputs(
        self, features: Features, tokens: Tensor, boxes: Tensor, class_embeddings: Tensor
    ) -> Tensor:
        """The similarity head's grids for (B, R, 4) `boxes` and (B, R, D) `class_embeddings`."""
        region_embeddings = self.embedding.embed_frozen(self.embedding.pool_tokens(features, boxes))
        images = zip(tokens, boxes, class_embeddings, region_embeddings, strict=False)
        return torch.stack([compute_similarity_grids(*inputs) for inputs in images])

    def _refine_by_similarity(
        self, features: Features, boxes: Tensor, class_embeddings: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens = self.embed_tokens(features)
        for _ in range(SIMILARITY_PASSES):
            grids = self.compute_similarity_inputs(features, tokens, boxes, class_embeddings)
            regions = self.similarity_head(grids, boxes)
            boxes = box_ops.clip_boxes(regions.boxes, features.size)
        return boxes, regions.quality.sigmoid()

    def _forward_rpn_train(
        self, features: Features, feature_maps: FeatureMaps, targets: Targets
    ) -> tuple[DenseBoxes, dict[str, Tensor]]:
        dense = self.rpn(feature_maps[0])
        return dense, compute_rpn_losses(dense, targets)
