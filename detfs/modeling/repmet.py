"""The RepMet subnet (Karlinsky et al. 2019): classes are mixtures in an embedding space."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling.backbones.frozen_vit import PATCH, Features
from detfs.modeling.roi_heads.roi_pooling import pool_center_weighted
from detfs.modeling.targets import ReduceSum, reduce_single_process

POSTERIOR_SCALE = 15.0  # converts posteriors to logits
WHITENING_EXPONENT = 0.25  # the transform is the covariance to the power of minus this


class Embedding(nn.Module):
    """Maps a region to a unit vector.

    The backbone's pooled features are centered and partly whitened, which generalizes to novel
    classes. The box head's features are added through a zero-initialized residual layer, so they
    contribute only after fine-tuning.
    """

    mean: Tensor

    def __init__(self, *, width: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.transform = nn.Parameter(torch.eye(width))
        self.residual_weight = nn.Parameter(torch.zeros(hidden, width))

    @torch.no_grad()
    def fit(self, class_samples: Sequence[Tensor], background: Tensor) -> None:
        """Center on all (R, D) samples, and attenuate the directions of within-class variance."""
        self.mean.copy_(torch.cat([*class_samples, background]).float().mean(0))
        samples = [rows.cpu().double() for rows in class_samples]  # MPS has no float64.
        residuals = torch.cat([rows - rows.mean(0) for rows in samples])
        variance, eigenvectors = torch.linalg.eigh(residuals.T @ residuals)
        # The constant bounds the gain of directions whose variance few samples underestimate.
        relative_variance = variance / variance.mean().clamp_min(1e-9) + 0.01
        transform = eigenvectors * relative_variance**-WHITENING_EXPONENT @ eigenvectors.T
        self.transform.copy_(transform.float())

    def get_last_block_tokens(self, features: Features) -> Tensor:
        return features.tokens[..., -len(self.mean) :]

    def pool_tokens(self, features: Features, boxes: Tensor) -> Tensor:
        """(B, R, D) features of (B, R, 4) boxes, pooled from the backbone's last block."""
        return pool_center_weighted(self.get_last_block_tokens(features), boxes / PATCH)

    def embed_frozen(self, features: Tensor) -> Tensor:
        """Embed (..., D) backbone `features` of regions or tokens, without the residual layer."""
        return F.normalize(((features.float() - self.mean) @ self.transform).float(), dim=-1)

    def forward(self, pooled: Tensor, hidden: Tensor) -> Tensor:
        """Embed regions from their (..., D) `pooled` and (..., hidden) box head features."""
        frozen_embeddings = self.embed_frozen(pooled)
        residual = hidden @ self.residual_weight / len(self.residual_weight)
        return F.normalize(frozen_embeddings + residual, dim=-1)


class RepMet(nn.Module):
    """Scores embeddings by the nearest of up to M representatives in each of C classes.

    The background has separate representatives.
    """

    active: Tensor  # (C, M) mask of the slots that contain a representative
    shots: Tensor  # (C,) the number of supports of each class

    def __init__(self, *, dim: int, modes: int, sigma: float, margin: float) -> None:
        super().__init__()
        self.sigma, self.margin = sigma, margin
        self.representatives = nn.Parameter(torch.zeros(0, modes, dim))
        self.register_buffer("active", torch.zeros(0, modes, dtype=torch.bool))
        self.register_buffer("shots", torch.zeros(0, dtype=torch.long))
        self.background = nn.Parameter(torch.zeros(0, dim))

    @property
    def class_count(self) -> int:
        return len(self.shots)

    def set_classes(self, representatives: Tensor, active: Tensor, shots: Tensor) -> None:
        self.representatives = nn.Parameter(representatives.detach().clone())
        self.active, self.shots = active.clone(), shots.clone()

    @torch.no_grad()
    def add_supports(self, label: int, embeddings: Tensor) -> None:
        """Shift the representatives of `label` as (R, D) `embeddings` shift its running mean."""
        if len(embeddings):
            modes = F.normalize(self.representatives[label, self.active[label]], dim=-1)
            self.shots[label] += len(embeddings)
            difference = F.normalize(embeddings.mean(0), dim=0) - modes.mean(0)
            modes += difference * len(embeddings) / self.shots[label]
            self.representatives[label, self.active[label]] = modes

    def set_background(self, representatives: Tensor) -> None:
        self.background = nn.Parameter(representatives.detach().clone())

    def project_representatives(self) -> None:
        """Apply the classifier's constraints to imprinted representatives. RepMet has none."""

    def _compute_cosines(self, embeddings: Tensor) -> Tensor:
        """(..., C, M) from (..., D) unit vectors to each representative; -1 for an empty slot."""
        modes = self.representatives.flatten(0, 1)
        cosines = F.linear(embeddings, modes) / modes.norm(dim=1).clamp_min(1e-12)
        return cosines.unflatten(-1, self.active.shape).masked_fill(~self.active, -1)

    def compute_distances(self, embeddings: Tensor) -> Tensor:
        """(R, C) squared distances from (R, D) unit vectors to each class's nearest mode."""
        return (2 - 2 * self._compute_cosines(embeddings).amax(-1)).clamp_min(0)

    def find_nearest_mode(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The label and the (..., D) unit vector of the mode nearest to each of `embeddings`."""
        index = self._compute_cosines(embeddings).flatten(-2).max(-1).indices
        modes = self.representatives.flatten(0, 1)[index]
        return index // self.active.shape[1], F.normalize(modes, dim=-1)

    def _apply_gaussian(self, squared_distances: Tensor) -> Tensor:
        return torch.exp(-squared_distances / (2 * self.sigma**2))

    def _compute_logits(self, embeddings: Tensor, distances: Tensor) -> Tensor:
        posteriors = self._apply_gaussian(distances)
        background_distances = 2 - 2 * embeddings @ F.normalize(self.background, dim=-1).T
        background = torch.cat(
            [1 - posteriors.amax(1, keepdim=True), self._apply_gaussian(background_distances)], 1
        )
        return POSTERIOR_SCALE * torch.cat([posteriors, background.amax(1, keepdim=True)], dim=1)

    def forward(self, embeddings: Tensor) -> Tensor:
        """(R, C) class probabilities. The background's is 1 minus the sum of a row."""
        with torch.autocast(embeddings.device.type, enabled=False):
            logits = self._compute_logits(embeddings, self.compute_distances(embeddings))
            return logits.softmax(1)[:, :-1]

    def compute_region_losses(self, embeddings: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """(R,) cross-entropy and margin loss. The label C is the background, with no margin."""
        with torch.autocast(embeddings.device.type, enabled=False):
            distances = self.compute_distances(embeddings)
            logits = self._compute_logits(embeddings, distances)
        is_foreground = labels < distances.shape[1]
        gt_labels = labels.where(is_foreground, 0)[:, None]
        negative_distances = distances.scatter(1, gt_labels, torch.inf).amin(1)
        margin_loss = F.relu(
            distances.gather(1, gt_labels)[:, 0] - negative_distances + self.margin
        )
        return {
            "class": F.cross_entropy(logits, labels, reduction="none"),
            "margin": margin_loss * is_foreground,
        }

    def compute_losses(
        self,
        embeddings: Tensor,
        labels: Tensor,
        weights: Tensor,
        reduce_sum: ReduceSum = reduce_single_process,
    ) -> dict[str, Tensor]:
        """The weighted sums of `compute_region_losses`, per foreground region."""
        foreground_count = reduce_sum((labels < self.active.shape[0]).sum()).clamp_min(1)
        return {
            name: (weights * losses).sum() / foreground_count
            for name, losses in self.compute_region_losses(embeddings, labels).items()
        }


def cluster_embeddings(embeddings: Tensor, count: int) -> Tensor:
    """At most `count` unit centroids of (R, D) unit vectors, by deterministic spherical k-means."""
    count = min(count, len(embeddings))
    if count == 0:
        return embeddings
    # Farthest-point initialization, starting at the vector nearest to the mean.
    seed_indices = [(embeddings @ embeddings.mean(0)).argmax()]
    max_similarity = embeddings @ embeddings[seed_indices[0]]
    while len(seed_indices) < count:
        seed_indices.append(max_similarity.argmin())
        max_similarity = max_similarity.maximum(embeddings @ embeddings[seed_indices[-1]])
    centroids = embeddings[torch.stack(seed_indices)]
    for _ in range(20):
        previous, assignments = centroids, (embeddings @ centroids.T).argmax(1)
        # The small multiple of the previous centroid keeps that of an empty cluster unchanged.
        centroids = F.normalize((1e-3 * centroids).index_add(0, assignments, embeddings), dim=-1)
        if torch.allclose(centroids, previous, atol=1e-6):
            break
    return centroids
