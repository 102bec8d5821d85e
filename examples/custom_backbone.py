"""A frozen backbone: --set components.backbone._target_=custom_backbone.FilterBank"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FilterBank(nn.Module):
    """Color, and the energy of oriented edges. A learned backbone loads its weights here."""

    def __init__(self, orientations: int = 8) -> None:
        super().__init__()
        y, x = torch.meshgrid(*[torch.linspace(-2, 2, 7)] * 2, indexing="ij")
        angles = torch.arange(orientations).view(-1, 1, 1, 1) * math.pi / orientations
        filters = (x * angles.cos() + y * angles.sin()) * torch.exp(-(x**2 + y**2) / 2)
        self.filters = nn.Parameter(filters)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (B, 3, H, W) RGB in [0, 1] to (B, C, h, w) feature maps, of any strides."""
        edges = F.conv2d(images.mean(1, keepdim=True), self.filters, padding="same").abs()
        features = torch.cat([images, edges], dim=1)
        return [F.avg_pool2d(features, stride) for stride in (32, 16)]
