"""RepMet's class posterior and margin loss, for representatives that are solved, not trained."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling.class_maps.features import BLOCK_COUNT, compute_rival_max

MARGIN = 0.1  # between squared distances


class RepresentativePosterior(nn.Module):
    """Learns the metric, as a weight for each of the backbone's blocks, and the modes' variance."""

    def __init__(self) -> None:
        super().__init__()
        self.block_logits = nn.Parameter(torch.zeros(BLOCK_COUNT))
        self.log_variance = nn.Parameter(torch.tensor([-0.7]))

    def forward(self, mode_cosines: Tensor, slots: Tensor) -> Tensor:
        """Return (B, R, 2) squared distances to the nearest mode, from `compute_cosines`.

        The first is in the (B, R) class `slots`, and the second in any other class.
        """
        nearest = (mode_cosines * self.block_logits.softmax(0)).sum(4).amax(3)
        pairs = [x.gather(2, slots[..., None]) for x in (nearest, compute_rival_max(nearest))]
        return 2 - 2 * torch.cat(pairs, dim=2)

    def compute_posteriors(self, distances: Tensor) -> Tensor:
        """Return the (B, R, 3) posteriors of the own class, its rival, and the background."""
        posteriors = torch.exp(-distances / (2 * self.log_variance.exp()))
        return torch.cat([posteriors, 1 - posteriors.amax(2, keepdim=True)], dim=2)


def compute_margin_loss(distances: Tensor) -> Tensor:
    """Return (B, R) losses: 0 if the own class is nearer than its rival by MARGIN."""
    return F.relu(distances[..., 0] - distances[..., 1] + MARGIN)
