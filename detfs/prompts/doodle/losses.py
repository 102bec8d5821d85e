"""The triplet, domain and semantic losses."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

TRIPLET_MARGIN = 1.0
NEGATIVE_REVERSAL = 0.5  # lambda of the semantic loss
REVERSAL_START, REVERSAL_END = 5, 25  # the epochs between which the domain loss's lambda rises

type Head = Callable[[Tensor], Tensor]


def reverse_gradient(inputs: Tensor, strength: float) -> Tensor:
    """The identity, whose gradient is multiplied by `-strength`."""
    return inputs.detach() - strength * (inputs - inputs.detach())


def compute_reversal_strength(epoch: float) -> float:
    return min(1.0, max(0.0, (epoch - REVERSAL_START) / (REVERSAL_END - REVERSAL_START)))


def compute_triplet_loss(sketches: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """The mean of [d(s, p) - d(s, n) + margin]+ over (B, D) embeddings, with Euclidean d."""
    return F.triplet_margin_loss(sketches, positives, negatives, margin=TRIPLET_MARGIN)


def compute_domain_loss(
    classifier: Head, sketches: Tensor, positives: Tensor, negatives: Tensor, *, strength: float
) -> Tensor:
    """The cross-entropy of telling sketches (0) from photos (1), behind gradient reversal."""
    embeddings = torch.stack([sketches, positives, negatives])
    logits = classifier(reverse_gradient(embeddings, strength))[..., 0]
    is_photo = logits.new_tensor([0, 1, 1])[:, None].expand_as(logits)
    return F.binary_cross_entropy_with_logits(logits, is_photo)


def compute_semantic_loss(
    decoder: Head, sketches: Tensor, positives: Tensor, negatives: Tensor, *, word_vectors: Tensor
) -> Tensor:
    """The mean of (1 - cosine) / 2 between each decoded embedding and the sketch's word vector.

    The gradient of `negatives` is reversed, so the encoder moves them away from that word.
    """
    embeddings = torch.stack([sketches, positives, reverse_gradient(negatives, NEGATIVE_REVERSAL)])
    return ((1 - F.cosine_similarity(decoder(embeddings), word_vectors, dim=-1)) / 2).mean()
