"""An RoI head: --set components.head._target_=custom_head.ConvHead"""

from torch import Tensor, nn


class ConvHead(nn.Module):
    """detfs passes `channels` and `width`. Other arguments come from `components.head`."""

    def __init__(self, *, channels: int, width: int, depth: int = 1, dropout: float = 0) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(depth):
            self.layers.extend([nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU()])
        self.layers.extend([nn.Flatten(), nn.Dropout(dropout), nn.Linear(channels * 7 * 7, width)])
        self.layers.extend([nn.LayerNorm(width), nn.ReLU()])

    def forward(self, regions: Tensor) -> Tensor:
        """Map (N, channels, 7, 7) pooled regions to (N, width) features."""
        return self.layers(regions)
