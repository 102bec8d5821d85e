"""The memory bank of good parts: a token's anomaly score from its distance to their tokens.

This is the nearest-neighbor score of AnomalyDINO (Damm et al. 2025). The search runs in the
principal subspace of the good tokens, and a token's squared residual is added to the distance.
Part of the tile's mean distance is subtracted, since lighting and texture shift all its tokens.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.structures import ANOMALY_THRESHOLD

SCORE_EXPONENT = 4  # the slope of a score's logit over the logarithm of the distance
QUERY_CHUNK_SIZE = 256
PEAK_TOKEN_COUNT = 4  # The mean of this many largest distances is less noisy than the maximum.
BASELINE_WEIGHT = 0.5  # of the mean distance


def normalize_blocks(tokens: Tensor, block_count: int) -> Tensor:
    """Scale each block of (..., D) `tokens` to the same norm, so that the whole has norm 1."""
    blocks = F.normalize(tokens.float().unflatten(-1, (block_count, -1)), dim=-1)
    return blocks.flatten(-2) / math.sqrt(block_count)


def compute_nearest_distances(queries: Tensor, entries: Tensor, offsets: Tensor) -> Tensor:
    """(Q,) the minimum over (N, K) `entries` of the squared distance plus its (N,) `offsets`."""
    if not len(entries):
        return torch.full_like(queries[:, 0], math.inf)
    biases = entries.square().sum(1) + offsets
    chunks = [queries] if torch.compiler.is_exporting() else queries.split(QUERY_CHUNK_SIZE)
    minima = [torch.addmm(biases, chunk, entries.T, alpha=-2).amin(1) for chunk in chunks]
    return torch.cat(minima) + queries.square().sum(1)


def compute_peak_distance(distances: Tensor) -> Tensor:
    """() the mean of the largest of (T,) `distances`, which are padded with their mean."""
    padded = torch.cat([distances, distances.mean().expand(PEAK_TOKEN_COUNT)])
    return padded.topk(PEAK_TOKEN_COUNT).values.mean()


@dataclass(frozen=True, eq=False)
class MemoryBank:
    """N projected tokens of M good images. It contains no pixels and no token positions."""

    mean: Tensor  # (B, C) of the tokens of B blocks
    components: Tensor  # (B * C, K) orthonormal
    entries: Tensor  # (N, K)
    offsets: Tensor  # (N,) <= 0; negative where a good token's residual alone would fail it
    priorities: Tensor  # (N,) the distance to the earlier entries; the lowest is evicted first
    max_distance: Tensor  # () the distance whose score is ANOMALY_THRESHOLD
    max_mean_distance: Tensor  # () limits the baseline, so that a large defect cannot hide in it
    checksums: Tensor  # (M,) of the images' pixels, so that each image is learned once

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        return {prefix + name: tensor for name, tensor in vars(self).items()}

    @staticmethod
    def from_state_dict(tensors: Mapping[str, Tensor], *, token_dim: int) -> MemoryBank:
        dtypes = dict.fromkeys(tensors, torch.float32) | {"checksums": torch.int64}
        bank = MemoryBank(**{name: tensor.to(dtypes[name]) for name, tensor in tensors.items()})
        entry_count, dim = bank.entries.shape
        is_valid = (
            min(entry_count, dim) > 0
            and (bank.mean.ndim, bank.checksums.ndim, bank.max_distance.ndim) == (2, 1, 0)
            and bank.max_mean_distance.ndim == 0
            and bank.mean.numel() == token_dim
            and bank.components.shape == (token_dim, dim)
            and bank.offsets.shape == bank.priorities.shape == (entry_count,)
            and all(tensor.isfinite().all() for tensor in vars(bank).values())
            and bank.max_distance > 0
        )
        if not is_valid:
            raise ValueError("The memory bank has inconsistent shapes or invalid values.")
        return bank

    def to(self, device: torch.device) -> MemoryBank:
        return MemoryBank(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def project_tokens(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (T, K) coordinates and (T,) squared residuals of (T, D) backbone `tokens`."""
        centered = normalize_blocks(tokens.to(self.mean.device), len(self.mean))
        centered -= self.mean.flatten()
        coordinates = centered @ self.components
        return coordinates, (centered.square().sum(1) - coordinates.square().sum(1)).clamp_min(0)

    def compute_baseline(self, mean_distance: Tensor) -> Tensor:
        """Return the amount to subtract from the distances of a tile with this mean."""
        return BASELINE_WEIGHT * mean_distance.minimum(self.max_mean_distance)

    def compute_scores(self, tokens: Tensor) -> Tensor:
        """Map one image's (H, W, D) backbone `tokens` to (H, W) anomaly scores from 0 to 1."""
        coordinates, residuals = self.project_tokens(tokens.flatten(0, 1))
        distances = compute_nearest_distances(coordinates, self.entries, self.offsets) + residuals
        baseline = self.compute_baseline(distances.mean())
        distances = distances.minimum(compute_peak_distance(distances)) - baseline
        logits = SCORE_EXPONENT * (distances.clamp_min(0) / self.max_distance).log()
        threshold_logit = math.log(ANOMALY_THRESHOLD / (1 - ANOMALY_THRESHOLD))
        return (logits + threshold_logit).sigmoid().view(tokens.shape[:2])

    def shift_threshold(self, logit_shift: float) -> MemoryBank:
        """Return a copy in which the logit of every score is lower by `logit_shift`."""
        return replace(
            self, max_distance=self.max_distance * math.exp(logit_shift / SCORE_EXPONENT)
        )
