"""The adapter that lets the user's module replace the hidden layers of a box head."""

import torch
from torch import Tensor, nn

from detfs.errors import ConfigError
from detfs.modeling.roi_heads.box_head import BINS


class CustomHead(nn.Module):
    """Calls `module` on (N, channels, BINS, BINS) regions, from which it returns (N, width).

    It is in eval mode, except in a training forward pass.
    """

    def __init__(
        self, *, module: nn.Module, channels: int, width: int, is_channels_last: bool
    ) -> None:
        super().__init__()
        self.module, self._channels, self._is_channels_last = module, channels, is_channels_last
        self.eval()
        with torch.no_grad():
            output = module(torch.zeros(2, channels, BINS, BINS))
        if not isinstance(output, Tensor) or output.shape != (2, width):
            raise ConfigError(
                f"components.head must map a tensor of shape (N, {channels}, {BINS}, {BINS}) to "
                f"one of shape (N, {width})."
            )

    def forward(self, pooled: Tensor) -> Tensor:
        """Map (B, R, BINS * BINS * channels) to (B, R, width)."""
        if self._is_channels_last:
            regions = pooled.reshape(-1, BINS, BINS, self._channels).permute(0, 3, 1, 2)
        else:
            regions = pooled.reshape(-1, self._channels, BINS, BINS)
        return self.module(regions.contiguous()).unflatten(0, pooled.shape[:2])
