import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.class_maps.branch import fuse_regions
from detfs.modeling.class_maps.class_models import ClassModels
from detfs.modeling.class_maps.features import (
    center_tokens,
    compute_cell_coverage,
    compute_rival_max,
)
from detfs.modeling.class_maps.heads import ScoredRegions
from detfs.modeling.class_maps.posterior import MARGIN, RepresentativePosterior, compute_margin_loss
from detfs.modeling.class_maps.ridge import solve_ridge
from detfs.modeling.class_maps.rpn import compute_occupancy, upsample_channels
from detfs.modeling.class_maps.samples import SupportLabels
from detfs.modeling.class_maps.solver import SolverConfig, solve_class_models

OBJECT_CELLS = [(1, 1), (1, 6), (6, 1), (6, 6)]  # (row, column) of 2x2 objects


@pytest.mark.parametrize("shape", [(60, 5), (5, 60)], ids=["primal", "dual"])
def test_solve_ridge_matches_scikit_learn(shape):
    torch.manual_seed(0)
    features, targets = torch.randn(shape) + 3, torch.randn(shape[0], 2)
    weights = torch.rand(shape[0])

    solutions = solve_ridge(features, targets, weights, [0.1, 1])

    for penalty, solution in zip([0.1, 1], solutions, strict=True):
        arrays = (tensor.numpy() for tensor in (features, targets, weights / weights.sum()))
        expected = Ridge(alpha=penalty).fit(*arrays)
        np.testing.assert_allclose(solution[:, :-1], expected.coef_, atol=1e-4)
        np.testing.assert_allclose(solution[:, -1], expected.intercept_, atol=1e-3)


def test_solve_ridge_fits_low_rank_bf16_features_under_a_small_penalty():
    torch.manual_seed(0)
    factors = torch.randn(200, 2)
    features = (factors @ torch.randn(2, 48)).bfloat16()

    (solution,) = solve_ridge(features, factors, torch.ones(200), [2e-4])

    predictions = features.float() @ solution[:, :-1].T + solution[:, -1]
    torch.testing.assert_close(predictions, factors, atol=0.02, rtol=0)


def test_compute_cell_coverage_returns_fraction_of_each_cell():
    coverage = compute_cell_coverage(torch.tensor([7.0, 0, 28, 3.5]), (2, 3))

    assert coverage.tolist() == [[0.125, 0.25, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("scores", "expected"), [([0.5, 0.25, 1], [1, 1, 0.5]), ([0.5], [0]), ([-1.0, 2], [2, 0])]
)
def test_compute_rival_max_excludes_own_class(scores, expected):
    assert compute_rival_max(torch.tensor(scores)).tolist() == expected


def test_upsample_channels_inverts_pixel_unshuffle():
    fine = torch.arange(24.0).view(1, 1, 4, 6)

    upsampled = upsample_channels(F.pixel_unshuffle(fine, 2).permute(0, 2, 3, 1))

    assert torch.equal(upsampled[..., 0], fine[:, 0])


def test_fuse_regions_averages_with_the_best_overlapping_box_of_the_same_class():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 14], [50, 50, 60, 60]]])
    scores = torch.tensor([[[0.1, 0.9], [0.3, 0], [0.8, 0]]])
    regions = ScoredRegions(
        torch.tensor([[[0.0, 0, 10, 10], [50, 50, 60, 60]]]),
        labels=torch.tensor([[0, 1]]),
        scores=torch.tensor([[0.1, 0.5]]),
    )

    fused, indices, is_matched = fuse_regions(regions, boxes, scores)

    # (0.1 * 10 + 0.3 * 14) / 0.4 = 13
    torch.testing.assert_close(fused[0], torch.tensor([[0.0, 0, 10, 13], [50, 50, 60, 60]]))
    assert indices[0, 0] == 1
    assert is_matched.tolist() == [[True, False]]


def generate_tokens(image_count, directions):
    """Each image has objects of classes 0, 1, 0 and 1 at OBJECT_CELLS."""
    tokens = 0.3 * torch.randn(image_count, 9, 9, 48) + directions[2]
    for index, (row, column) in enumerate(OBJECT_CELLS):
        tokens[:, row : row + 2, column : column + 2] += directions[index % 2]
    return tokens


@pytest.mark.parametrize("token_count", [24_000, 1])
def test_solved_maps_find_objects_that_were_unlabeled_in_the_supports(token_count):
    torch.manual_seed(0)
    directions = torch.randn(3, 48)
    tokens, query = generate_tokens(4, directions), generate_tokens(1, directions)
    boxes = torch.tensor([[1.0, 1, 3, 3], [6, 1, 8, 3]]).expand(4, -1, -1) * PATCH
    labels = torch.tensor([0, 1]).expand(4, -1)
    is_complete = torch.zeros(4, dtype=torch.bool)

    models = solve_class_models(
        [tokens],
        [SupportLabels(boxes, labels, labels >= 0, is_complete)],
        token_mean=tokens.mean((0, 1, 2)),
        class_count=2,
        config=SolverConfig(mode_count=3, token_count=token_count),
        generator=torch.Generator().manual_seed(0),
    )

    expected = torch.zeros(9, 9, 2, dtype=torch.bool)
    for index, (row, column) in enumerate(OBJECT_CELLS):
        expected[row : row + 2, column : column + 2, index % 2] = True
    occupancy = compute_occupancy(center_tokens(query, models.token_mean), models)
    assert occupancy.shape == (1, 81, 2)
    assert ((occupancy > 0.5) == expected.view(81, 2)).all()
    assert models.priors[0, :, :2].exp().flatten().tolist() == pytest.approx([0.5] * 4)


def test_priors_report_more_unlabeled_objects_in_a_crowd():
    def solve_object_share(object_cells):
        torch.manual_seed(0)
        directions = torch.randn(2, 48)
        tokens = 0.3 * torch.randn(4, 9, 9, 48) + directions[0]
        tokens[:, object_cells, object_cells] += directions[1]
        boxes = torch.tensor([[2.0, 2, 4, 4]]).expand(4, -1, -1) * PATCH
        labels = torch.zeros(4, 1, dtype=torch.long)
        models = solve_class_models(
            [tokens],
            [SupportLabels(boxes, labels, labels >= 0, torch.zeros(4, dtype=torch.bool))],
            token_mean=tokens.mean((0, 1, 2)),
            class_count=1,
            config=SolverConfig(mode_count=3),
            generator=torch.Generator().manual_seed(0),
        )
        return (models.priors[0, 0, 5].item() + 1) / 4

    assert solve_object_share(slice(2, 4)) == pytest.approx(0, abs=0.05)
    # Objects cover 20 of the 65 cells outside the box's 4x4 surroundings.
    assert solve_object_share(slice(0, 6)) == pytest.approx(20 / 65, abs=0.05)


def test_posterior_and_margin_loss_match_hand_computed_values():
    axes = torch.eye(2).repeat(1, 3) / 3**0.5  # The three blocks are equal.
    models = ClassModels.create_zeros(class_count=2, mode_count=2, width=6)
    models.representatives[0, 0, 1:] = torch.stack([axes[0], -axes[1]])
    models.representatives[0, 1, 1:] = torch.stack([-axes[0], axes[1]])
    embeddings = (0.8 * axes[0] + 0.6 * axes[1]).expand(1, 2, -1)
    posterior = RepresentativePosterior()
    posterior.log_variance.data.fill_(math.log(0.2))

    distances = posterior(models.compute_cosines(embeddings)[0], torch.tensor([[0, 1]]))

    torch.testing.assert_close(distances[0], torch.tensor([[0.4, 0.8], [0.8, 0.4]]))
    expected = [math.exp(-1), math.exp(-2), 1 - math.exp(-1)]
    assert posterior.compute_posteriors(distances)[0, 0].tolist() == pytest.approx(expected)
    assert compute_margin_loss(distances)[0].tolist() == pytest.approx([0, 0.4 + MARGIN])
