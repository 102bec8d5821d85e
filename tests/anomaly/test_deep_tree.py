"""Deep Tree's routing, and each of its losses against hand-computed values."""

import math

import pytest
import torch

from detfs.modeling.deep_tree import (
    DeepTree,
    DeepTreeOutput,
    Router,
    RouterOutput,
    compute_route_loss,
    compute_tree_losses,
    compute_unique_loss,
)

# Rows 0 and 1 are visiting defects. Row 2 is a visiting good region, and row 3 another defect.
IS_DEFECTIVE = torch.tensor([True, True, False, True])
FEATURES = torch.tensor([[30.0, 4], [-10, -4], [11, 0], [7, 9]], dtype=torch.float64)
ROUTER = RouterOutput(
    features=FEATURES,
    direction=torch.tensor([1.0, 0], dtype=torch.float64),
    projections=torch.tensor([20.0, -20, 1, -3]),
    is_visiting=torch.tensor([True, True, True, False]),
)
ROUTE_LOSS = math.exp(-0.001 * 400) + 0.01 * (400 + 16)  # The variances are 400 and 16.
UNIQUE_LOSS = (1 + 9) / 2 - 400


def test_compute_route_loss_uses_covariance_of_visiting_defects():
    assert compute_route_loss(ROUTER, IS_DEFECTIVE).item() == pytest.approx(ROUTE_LOSS)


def test_compute_unique_loss_contrasts_visiting_defects_with_all_others():
    assert compute_unique_loss(ROUTER, IS_DEFECTIVE).item() == pytest.approx(UNIQUE_LOSS)


def test_router_losses_are_finite_without_visiting_defects():
    is_defective = torch.zeros(4, dtype=torch.bool)

    assert compute_route_loss(ROUTER, is_defective) == 1
    assert compute_unique_loss(ROUTER, is_defective) == (400 + 400 + 1 + 9) / 4


@pytest.mark.parametrize("trains_routers", [False, True])
def test_compute_tree_losses_applies_published_weights(trains_routers):
    logits = torch.tensor([0, math.log(3), math.log(3), 0])  # probabilities 1/2, 3/4, 3/4 and 1/2
    output = DeepTreeOutput(torch.zeros(4), logits, torch.full((4, 32, 32), 0.25), [ROUTER] * 7)
    gt_masks = torch.zeros(4, 32, 32)
    gt_masks[0] = 1

    losses = compute_tree_losses(output, IS_DEFECTIVE, gt_masks, trains_routers=trains_routers)

    expected = {
        "mask": (0.75 + 3 * 0.25) / 4,
        "class": 0.001 * -math.log(1 / 2 * 3 / 4 * 1 / 4 * 1 / 2) / 4,
    }
    if trains_routers:
        expected |= {"route": 2 * ROUTE_LOSS, "unique": 0.001 * UNIQUE_LOSS}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected)


def test_router_projects_on_unit_direction_and_tracks_mean_of_visiting_defects():
    router, x = Router(1), torch.eye(4).view(4, 1, 2, 2)
    router.direction.data = torch.tensor([3.0, 0, 4, 0])

    output = router(x, ROUTER.is_visiting, IS_DEFECTIVE)

    assert router.mean.tolist() == pytest.approx([0.05, 0.05, 0, 0])
    assert output.projections.tolist() == pytest.approx([0.57, -0.03, 0.77, -0.03], abs=1e-6)


@pytest.mark.parametrize("region_count", [0, 1, 20])
def test_deep_tree_follows_signs_of_projections_to_leaf(region_count):
    torch.manual_seed(0)

    output = DeepTree(in_channels=5, width=4)(torch.randn(region_count, 8, 8, 5))

    assert (len(output.routers), output.masks.shape) == (7, (region_count, 32, 32))
    for row in range(region_count):
        node_index = 0
        while node_index < 7:
            assert output.routers[node_index].is_visiting[row]
            node_index = 2 * node_index + 1 + int(output.routers[node_index].projections[row] >= 0)
        assert output.leaf_indices[row] == node_index - 7
