"""Weighted ridge regression."""

from collections.abc import Sequence

import torch
from torch import Tensor


def solve_ridge(
    features: Tensor, targets: Tensor, weights: Tensor, penalties: Sequence[float]
) -> Tensor:
    """Regress (N, T) `targets` on (N, F) `features` and a bias, which is not penalized.

    Returns (len(penalties), T, F + 1) solutions. `weights` are normalized to sum to 1. The Gram
    matrix is in float32, since rounding it to bf16 can shift an eigenvalue by more than a penalty.
    """
    weights = weights / weights.sum()
    feature_mean, target_mean = (weights.to(features.dtype) @ features).float(), weights @ targets
    root = weights.sqrt()[:, None]
    scaled, targets = (features - feature_mean).mul_(root), (targets - target_mean) * root
    if is_dual := len(features) < features.shape[1]:
        gram, right_side = scaled @ scaled.T, targets
    else:
        gram, right_side = scaled.T @ scaled, scaled.T @ targets
    identity = torch.eye(len(gram), device=gram.device)
    factors = [torch.linalg.cholesky_ex(gram + penalty * identity).L for penalty in penalties]
    slopes = torch.stack([torch.cholesky_solve(right_side, factor).T for factor in factors])
    if is_dual:
        slopes = slopes @ scaled
    return torch.cat([slopes, (target_mean - slopes @ feature_mean)[..., None]], dim=2)
