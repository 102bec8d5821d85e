"""Class models in closed form: ridge regressions and RepMet representatives of the supports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling import box_ops
from detfs.modeling.class_maps.class_models import ClassModels
from detfs.modeling.class_maps.features import (
    center_tokens,
    compute_log_size,
    normalize_blocks,
    pool_regions,
)
from detfs.modeling.class_maps.ridge import solve_ridge
from detfs.modeling.class_maps.samples import (
    Samples,
    SupportLabels,
    sample_regions,
    sample_tokens,
)
from detfs.modeling.repmet import cluster_embeddings

TOKEN_SHARES = (0.3, 0.2, 0.5)  # of the total weight: boxes, their surroundings, background
REGION_SHARES = (0.6, 0.08, 0.32)
OBJECT_RESPONSE = 0.45  # relative to the supports', from which a sample may be an unlabeled object


@dataclass(frozen=True)
class SolverConfig:
    mode_count: int
    map_penalties: tuple[float, float, float] = (2e-4, 5e-4, 8e-3)
    object_penalty: float = 2e-2
    region_penalty: float = 1e-3
    pseudo_label_share: float = 1.0  # the most that they weigh in a class, relative to its shots
    token_count: int = 12_000  # samples in all, but at least 64 an image
    region_count: int = 2_400  # likewise, but at least 24 an image


@torch.no_grad()
def solve_class_models(
    token_batches: Iterable[Tensor],
    supports: Sequence[SupportLabels],
    *,
    token_mean: Tensor,
    class_count: int,
    config: SolverConfig,
    generator: torch.Generator,
) -> ClassModels:
    """Solve the models of `class_count` classes, with a batch size of 1.

    `token_batches` has the (B, H, W, F) tokens of each of `supports`. `token_mean` is (F,).

    Each regression is first solved with all background as negatives, and then without the part
    that may show unlabeled objects. The first solution rejects look-alikes better, and the second
    misses fewer objects in crowds. The heads read both.
    """
    mean = token_mean[None]
    shot_labels = torch.cat([support.labels[support.is_shot] for support in supports])
    shot_boxes = torch.cat([support.boxes[support.is_shot] for support in supports])
    membership = F.one_hot(shot_labels, class_count).T.float()  # (C, S)
    priors = _compute_priors(membership, shot_boxes)
    image_count = sum(len(support.boxes) for support in supports)
    token_parts, region_parts, embeddings = [], [], []
    all_weights = _compute_box_weights(supports, class_count, config.pseudo_label_share)
    for raw, support, box_weights in zip(token_batches, supports, all_weights, strict=True):
        tokens = center_tokens(raw, mean).to(raw.dtype)
        token_parts.append(
            sample_tokens(
                tokens,
                support,
                box_weights=box_weights,
                mean_log_size=priors[:, :2],
                max_count=max(64, config.token_count // image_count),
                generator=generator,
            )
        )
        region_parts.append(
            sample_regions(
                tokens,
                support,
                box_weights=box_weights,
                shot_sizes=box_ops.compute_sizes(shot_boxes),
                class_count=class_count,
                count=min(max(24, config.region_count // image_count), 300),
                generator=generator,
            )
        )
        pooled = pool_regions(tokens, support.boxes)[:, :, 0]
        embeddings.append(pooled[support.is_shot])

    token_samples, regions = Samples.concatenate(token_parts), Samples.concatenate(region_parts)
    del token_parts, region_parts
    shots = torch.cat(embeddings)
    map_weights, map_priors, object_weights = _solve_maps(token_samples, config)
    reference = _average(_predict(shots, object_weights), membership.T)
    responses = _predict(regions.features[:, : shots.shape[1]], object_weights) / reference
    region_weights = _solve_regions(regions, responses, config.region_penalty)
    priors = torch.cat([priors, map_priors], dim=1)
    representatives = torch.stack(
        [_compute_representatives(shots[mask > 0], config.mode_count) for mask in membership]
    )
    per_class = map_weights.flatten(1, 2), region_weights.flatten(1, 2), representatives, priors
    return ClassModels(mean, *(tensor[None] for tensor in per_class))


def _compute_priors(membership: Tensor, boxes: Tensor) -> Tensor:
    counts, sizes = membership.sum(1, keepdim=True).clamp_min(1), compute_log_size(boxes)
    mean = membership @ sizes / counts
    std = (membership @ sizes**2 / counts - mean**2).clamp_min(1e-4).sqrt()
    return torch.cat([mean, std, counts.clamp_max(10).log() - 1.5], dim=1)


def _compute_box_weights(
    supports: Sequence[SupportLabels], class_count: int, pseudo_label_share: float
) -> list[Tensor]:
    """Return (B, M) weights under which every class, and the rejected boxes, sum to 1."""
    # One bin for each class and origin. Padding and ignored boxes fall in the first four.
    bins = [2 * (support.labels + 2) + support.is_shot for support in supports]
    counts = torch.cat([b.flatten() for b in bins]).bincount(minlength=2 * (class_count + 3))
    pseudo_count, shot_count = counts.view(-1, 2).float().unbind(1)
    pseudo_weight = pseudo_label_share * shot_count.clamp_min(1) / pseudo_count.clamp_min(1)
    pseudo_weight = pseudo_weight.clamp_max(0.5)
    total = (shot_count + pseudo_weight * pseudo_count).clamp_min(1)
    table = torch.stack([pseudo_weight, torch.ones_like(total)], dim=1) / total[:, None]
    table[:2] = 0
    return [table.flatten()[index] for index in bins]


def _solve_maps(tokens: Samples, config: SolverConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (C, RIDGE_COUNT, MAP_COUNT, F + 1) maps and their (C, 1 + RIDGE_COUNT) priors.

    Also return the (C, F + 1) weights of a strongly regularized map that finds unlabeled objects.
    """
    first_penalty, *penalties = config.map_penalties
    occupancy = tokens.targets[..., :4].mean(2) * tokens.weights[:, :1]
    first = _solve(tokens, None, TOKEN_SHARES, [first_penalty, config.object_penalty])
    object_weights = first[:, 1, :4].mean(1)
    responses = _predict(tokens.features, object_weights)
    responses = responses / _average(responses, occupancy)
    solutions = torch.cat([first[:, :1], _solve(tokens, responses, TOKEN_SHARES, penalties)], dim=1)
    fits = _compute_response(solutions[:, :, :4], tokens, occupancy)
    prevalence = _average(_estimate_object_probability(responses), tokens.weights[:, 2:])
    priors = torch.cat([4 * prevalence[:, None] - 1, 4 * fits - 2], dim=1)
    return solutions / fits[..., None, None], priors, object_weights


def _solve_regions(regions: Samples, responses: Tensor, penalty: float) -> Tensor:
    """Return (C, REGION_RIDGE_COUNT, 3, 2 * F + 1) solutions."""
    parts = [_solve(regions, part, REGION_SHARES, [penalty]) for part in (None, responses)]
    solutions = torch.cat(parts, dim=1)
    closeness = regions.targets[..., 0] ** 8 * regions.weights[:, :1]
    return solutions / _compute_response(solutions[:, :, :1], regions, closeness)[..., None, None]


def _estimate_object_probability(responses: Tensor) -> Tensor:
    return 0.99 * ((responses - OBJECT_RESPONSE) / 0.07).sigmoid()


def _predict(features: Tensor, solution: Tensor) -> Tensor:
    return (features @ solution[:, :-1].T.to(features.dtype)).float() + solution[:, -1]


def _average(responses: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of each column, bounded away from 0 for use as a divisor."""
    return ((responses * weights).sum(0) / weights.sum(0).clamp_min(1e-9)).clamp_min(0.02)


def _solve(
    samples: Samples, responses: Tensor | None, shares: Sequence[float], penalties: Sequence[float]
) -> Tensor:
    """Return (C, len(penalties), T, F + 1) solutions.

    High (N, C) `responses` down-weight the background samples of partly labeled images.
    """
    weights = (
        samples.weights
        * samples.weights.new_tensor(shares)
        / samples.weights.sum(0).clamp_min(1e-6)
    )
    if responses is not None:
        purity = 1 - _estimate_object_probability(responses.amax(1)) * ~samples.is_complete
        background = weights[:, 2] * purity
        weights[:, 1] *= purity
        weights[:, 2] = shares[2] * background / background.sum().clamp_min(1e-9)
    weights = weights.sum(1)
    solutions = solve_ridge(samples.features, samples.targets.flatten(1), weights, penalties)
    return solutions.unflatten(1, samples.targets.shape[1:]).transpose(0, 1)


def _compute_response(solutions: Tensor, samples: Samples, weights: Tensor) -> Tensor:
    """Return the (C, K) mean output of (C, K, T, F + 1) `solutions` under (N, C) `weights`."""
    weights = weights / weights.sum(0).clamp_min(1e-9)
    class_mean = (weights.T.to(samples.features.dtype) @ samples.features).float()
    class_mean = F.pad(class_mean, (0, 1), value=1)
    return (solutions.mean(2) * class_mean[:, None]).sum(2).clamp_min(0.02)


def _compute_representatives(shots: Tensor, mode_count: int) -> Tensor:
    """Return (1 + `mode_count`, F): the mean of one class's `shots`, then their cluster centers."""
    if not len(shots):
        return shots.new_zeros(1 + mode_count, shots.shape[1])
    centers = normalize_blocks(cluster_embeddings(shots, mode_count))
    indices = torch.arange(mode_count, device=shots.device) % len(centers)
    return torch.cat([shots.mean(0, keepdim=True), centers[indices]])
