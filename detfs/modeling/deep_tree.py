"""The Deep Tree Network (Liu et al. 2019), on the backbone's tokens of a region.

A binary tree of convolutional blocks partitions defects without their class labels. Each of seven
routers splits along the direction of largest variance, and each of eight leaves predicts whether
the region is defective, and the defect's mask.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEPTH = 3
LEAF_COUNT = 2**DEPTH
GRID_SIZE = 8  # the side length of the input, in RoI bins
MASK_SIZE = 32
MEAN_MOMENTUM = 0.1

VARIANCE_WEIGHT = 0.001  # alpha in the route loss
TRACE_WEIGHT = 0.01  # beta in the route loss
LOSS_WEIGHTS = {"mask": 1.0, "class": 0.001, "route": 2.0, "unique": 0.001}


class RouterOutput(NamedTuple):
    features: Tensor  # (N, F) the compressed features x
    direction: Tensor  # (F,) the unit vector v
    projections: Tensor  # (N,) phi(x) = v . (x - mu)
    is_visiting: Tensor  # (N,) whether the region's path includes this node


class DeepTreeOutput(NamedTuple):
    leaf_indices: Tensor  # (N,) from 0 to LEAF_COUNT - 1
    class_logits: Tensor  # (N,) of being defective, from the region's leaf
    masks: Tensor  # (N, MASK_SIZE, MASK_SIZE) from the region's leaf; trained towards 0 or 1
    routers: list[RouterOutput]  # in breadth-first order


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.GroupNorm(1, width)
        nn.init.zeros_(self.norm.weight)  # Every path starts as the identity.

    def forward(self, x: Tensor) -> Tensor:
        return x + self.norm(self.convolution(F.relu(x)))


class Router(nn.Module):
    """Sends a region right if its projection is at least 0, and otherwise left."""

    mean: Tensor  # (F,) mu, the running mean of the defects that visit this node

    def __init__(self, width: int) -> None:
        super().__init__()
        self.direction = nn.Parameter(torch.randn(4 * width) / width)
        self.register_buffer("mean", torch.zeros(4 * width))

    def forward(self, x: Tensor, is_visiting: Tensor, is_defective: Tensor | None) -> RouterOutput:
        """Compress (N, C, H, W) `x` to 2x2 bins. `is_defective` updates `mean` during training."""
        features = F.normalize(F.adaptive_avg_pool2d(x, 2).flatten(1), dim=1)
        if is_defective is not None and (mask := is_visiting & is_defective).any():
            self.mean = self.mean.lerp(features[mask].detach().mean(0), MEAN_MOMENTUM)
        direction = F.normalize(self.direction, dim=0)
        return RouterOutput(features, direction, (features - self.mean) @ direction, is_visiting)


class Leaf(nn.Module):
    """Its head is added to one that all leaves share, because a leaf may get few regions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = ResidualBlock(width)
        self.head = nn.Conv2d(width, 2, 1, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor, shared_head: nn.Module) -> tuple[Tensor, Tensor]:
        """Return (N,) class logits and (N, MASK_SIZE, MASK_SIZE) masks."""
        x = self.block(x)
        logits, masks = (shared_head(x) + self.head(x)).split(1, dim=1)
        masks = F.interpolate(masks, size=MASK_SIZE, mode="bilinear")
        return logits.mean((1, 2, 3)), masks[:, 0]


class DeepTree(nn.Module):
    def __init__(self, *, in_channels: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Linear(in_channels, width)
        self.blocks = nn.ModuleList(ResidualBlock(width) for _ in range(LEAF_COUNT - 1))
        self.routers = nn.ModuleList(Router(width) for _ in range(LEAF_COUNT - 1))
        self.leaves = nn.ModuleList(Leaf(width) for _ in range(LEAF_COUNT))
        self.shared_head = nn.Conv2d(width, 2, 1)

    def forward(self, regions: Tensor, is_defective: Tensor | None = None) -> DeepTreeOutput:
        """Route (N, GRID_SIZE, GRID_SIZE, C) `regions`. Pass `is_defective` only for training.

        Every router projects every region, because the unique loss needs those that do not visit.
        """
        x = self.stem(regions).permute(0, 3, 1, 2)
        # The input and the visitors of each node. The children of node i are 2i + 1 and 2i + 2.
        nodes = [(x, torch.ones(len(x), dtype=torch.bool, device=x.device))]
        routers = []
        for index, (block, router) in enumerate(zip(self.blocks, self.routers, strict=True)):
            x, is_visiting = block(nodes[index][0]), nodes[index][1]
            routers.append(router(x, is_visiting, is_defective))
            is_right = routers[-1].projections >= 0
            nodes += [(x, is_visiting & ~is_right), (x, is_visiting & is_right)]
        leaf_indices = torch.zeros(len(x), dtype=torch.long, device=x.device)
        class_logits, masks = x.new_zeros(len(x)), x.new_zeros(len(x), MASK_SIZE, MASK_SIZE)
        for index, (x, is_visiting) in enumerate(nodes[-LEAF_COUNT:]):
            leaf_indices[is_visiting] = index
            class_logits[is_visiting], masks[is_visiting] = self.leaves[index](
                x[is_visiting], self.shared_head
            )
        return DeepTreeOutput(leaf_indices, class_logits, masks, routers)


def compute_route_loss(router: RouterOutput, is_defective: Tensor) -> Tensor:
    """exp(-alpha v' Cov v) + beta trace(Cov), for the covariance of the visiting defects."""
    features = router.features[router.is_visiting & is_defective]
    count = max(1, len(features))
    centered = features - features.sum(0) / count
    variance = (centered @ router.direction).square().sum() / count
    return torch.exp(-VARIANCE_WEIGHT * variance) + TRACE_WEIGHT * centered.square().sum() / count


def compute_unique_loss(router: RouterOutput, is_defective: Tensor) -> Tensor:
    """The mean of phi^2 over all other regions, minus its mean over the visiting defects."""
    mask, squares = router.is_visiting & is_defective, router.projections.square()
    others, defects = (rows.sum() / max(1, len(rows)) for rows in (squares[~mask], squares[mask]))
    return others - defects


def compute_tree_losses(
    output: DeepTreeOutput, is_defective: Tensor, gt_masks: Tensor, *, trains_routers: bool
) -> dict[str, Tensor]:
    """Return the weighted losses. The routers' terms are means over the nodes."""
    losses = {
        "mask": F.l1_loss(output.masks, gt_masks),
        "class": F.binary_cross_entropy_with_logits(output.class_logits, is_defective.float()),
    }
    if trains_routers:
        for name, compute_loss in (("route", compute_route_loss), ("unique", compute_unique_loss)):
            losses[name] = torch.stack(
                [compute_loss(r, is_defective) for r in output.routers]
            ).mean()
    return {name: LOSS_WEIGHTS[name] * loss for name, loss in losses.items()}
