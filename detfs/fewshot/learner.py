"""K-shot learning on a frozen backbone: imprinting, then fine-tuning chosen by support metrics."""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.bundle.model import Model
from detfs.data.augmentation import AllowedFlips
from detfs.fewshot.class_map_learner import finetune_class_maps
from detfs.fewshot.finetuning import FinetuneConfig, finetune_network
from detfs.fewshot.flip_selection import find_label_preserving_flips
from detfs.fewshot.support_set import SupportChunk, SupportSet
from detfs.inference.postprocessing import detect_objects
from detfs.modeling import box_ops
from detfs.modeling.token_rcnn import TokenRCNN
from detfs.training.imprinting import imprint_supports

# The steps for REFERENCE_SHOT_COUNT boxes. They scale with the square root of the box count.
REFERENCE_STEPS, CLASS_MAP_STEPS = 900, 120
REFERENCE_SHOT_COUNT = 60
# Heads that reach both this support IoU and this class separation are not retrained.
GOOD_SUPPORT_IOU = 0.45
GOOD_CLASS_SEPARATION = 0.9
MIN_DETECTION_SCORE = 0.1
PHOTOGRAPH_SUPPORT_IOU = 0.25  # in-distribution images at or above it are upright photographs
DOMAIN_SHIFT_THRESHOLD = 0.78  # everyday photographs have about 0.55, steel and blood smears 0.85
# The localization learning rate decays exponentially with the support IoU, up to MAX_DECAY_IOU:
# heads that already fit have more to lose.
LEARNING_RATE_DECAY = 3
MAX_DECAY_IOU = 0.55
DROPOUT = 0.3  # each mosaic is sampled many times, and the heads would overfit to it


class TokenLearner:
    """Learns `model.classes` on a `TokenRCNN` without classes."""

    def __init__(self, model: Model, support_set: SupportSet) -> None:
        self.model, self._support_set = model, support_set
        self._pooled, self._hidden, self._labels = _extract_support_features(model, support_set)

    def solve(self) -> None:
        imprint_supports(self.model.token_network, self._embed_supports(), self._labels)

    def finetune(self, rng: np.random.Generator) -> bool:
        """Train both branches independently, since their fusion gains from different errors."""
        model, support_set = self.model, self._support_set
        network, first_chunk = model.token_network, support_set[0]
        support_iou = _compute_support_iou(model, first_chunk)
        separation = _compute_class_separation(network, self._embed_supports(), self._labels)
        is_in_distribution = (
            network.is_embedding_frozen
            and _compute_domain_shift(network, first_chunk) < DOMAIN_SHIFT_THRESHOLD
        )
        # On so few boxes, heads that fit them would lose more generality than they would gain.
        is_fitting = (
            is_in_distribution
            and separation >= GOOD_CLASS_SEPARATION
            and support_iou >= GOOD_SUPPORT_IOU
        )
        if is_fitting and not model.settings.learn.gentle_rate:
            return False

        is_upright = is_in_distribution and support_iou >= PHOTOGRAPH_SUPPORT_IOU
        flips = find_label_preserving_flips(model, first_chunk, is_upright=is_upright)
        step_factor = max(0.4, math.sqrt(len(self._labels) / REFERENCE_SHOT_COUNT))
        steps = math.ceil(step_factor * REFERENCE_STEPS)
        branch = finetune_class_maps(
            model, support_set, steps=math.ceil(step_factor * CLASS_MAP_STEPS), flips=flips, rng=rng
        )
        if is_fitting:
            self._finetune_gently(math.ceil(steps / 3), flips, rng)
        else:
            initial_modules = copy.deepcopy((network.embedding, network.classifier))
            self._finetune_heads(steps, support_iou, flips, rng)
            if is_in_distribution and len(model.classes) == 1:
                # Fine-tuned without a second class, the classifier would accept any object.
                network.embedding, network.classifier = initial_modules
        network.class_maps = branch
        return True

    def _embed_supports(self) -> Tensor:
        embeddings: Tensor = self.model.token_network.embedding(self._pooled, self._hidden)
        return embeddings

    def _finetune_gently(self, steps: int, flips: AllowedFlips, rng: np.random.Generator) -> None:
        """Train the representatives, and the localization layers at `learn.gentle_rate`."""
        network, settings = self.model.token_network, self.model.settings.learn
        parameter_groups = [
            ([network.classifier.representatives], settings.learning_rate / 4),
            (network.get_localization_parameters(), settings.gentle_rate),
        ]
        config = FinetuneConfig(parameter_groups, steps, dropout=0, flips=flips)
        finetune_network(self.model, self._support_set, config, rng=rng)

    def _finetune_heads(
        self, steps: int, support_iou: float, flips: AllowedFlips, rng: np.random.Generator
    ) -> None:
        network, learning_rate = self.model.token_network, self.model.settings.learn.learning_rate
        # Under domain shift all embeddings have a common offset that hides class differences.
        tokens = [
            network.embedding.get_last_block_tokens(features).flatten(0, 2)
            for features in self._support_set[0].features
        ]
        network.embedding.mean.copy_(torch.cat(tokens).mean(0, dtype=torch.float32))
        self.solve()
        network.is_imprinted.fill_(False)
        decay = math.exp(-LEARNING_RATE_DECAY * min(support_iou, MAX_DECAY_IOU))
        parameter_groups = [
            (network.get_localization_parameters(), learning_rate * decay),
            (network.get_class_parameters(), learning_rate),
            ([network.embedding.transform], learning_rate / 7),
            ([network.embedding.residual_weight], learning_rate * 5),
        ]
        config = FinetuneConfig(parameter_groups, steps, DROPOUT, flips)
        finetune_network(self.model, self._support_set, config, rng=rng)


def _extract_support_features(
    model: Model, support_set: SupportSet
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pooled tokens, box head features and label of every support box."""
    network, batches = model.token_network, []
    for chunk_index in reversed(range(len(support_set))):  # so that chunk 0 stays cached
        for features, boxes, labels in support_set[chunk_index].iter_supports():
            boxes = boxes[None].to(model.runtime.device)
            with model.runtime.autocast():
                hidden = network.box_head(network.neck(features), boxes).hidden
            batches.append(
                (network.embedding.pool_tokens(features, boxes)[0], hidden[0].float(), labels)
            )
    pooled, hidden, labels = map(torch.cat, zip(*batches, strict=True))
    return pooled, hidden, labels


def _compute_class_separation(network: TokenRCNN, embeddings: Tensor, labels: Tensor) -> float:
    """Return the minimum over classes of the mean true-class probability of their supports."""
    probabilities = F.normalize(network.classifier(embeddings), p=1, dim=1)
    class_count = probabilities.shape[1]
    return min(float(probabilities[labels == label, label].mean()) for label in range(class_count))


def _compute_domain_shift(network: TokenRCNN, chunk: SupportChunk) -> float:
    """Return the mean norm, in [0, 1], of the tiles' mean token embeddings."""
    means = [network.embed_tokens(features).mean((0, 1, 2)) for features in chunk.features]
    return float(torch.stack(means).norm(dim=1).mean())


def _compute_support_iou(model: Model, chunk: SupportChunk) -> float:
    """Return the mean IoU of each support with the best overlapping detection of its class."""
    matched_ious = []
    for features, boxes, labels in chunk.iter_supports():
        (detections,) = detect_objects(model, features)
        detections = detections.select_boxes(detections.scores >= MIN_DETECTION_SCORE)
        is_same_class = labels[:, None] == detections.labels
        iou = box_ops.compute_iou(boxes[:, None], detections.boxes) * is_same_class
        iou, scores = F.pad(iou, (1, 0)), F.pad(detections.scores, (1, 0))  # index 0: no match
        matched_ious.append(iou.gather(1, (scores * (iou > 0.1)).argmax(1, keepdim=True)))
    return float(torch.cat(matched_ious).mean())
