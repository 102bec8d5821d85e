"""The neck: from the backbone's tokens to the feature map of the RPN and the box head."""

import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling.backbones.frozen_vit import PATCH, Features

STRIDE = PATCH // 2  # input pixels per cell of the feature map


class ChannelsLastConv(nn.Conv2d):
    """A 3x3 convolution on (B, H, W, C) feature maps."""

    def __init__(
        self, in_channels: int, out_channels: int, *, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__(in_channels, out_channels, 3, stride, padding=dilation, dilation=dilation)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Neck(nn.Module):
    """Dilated convolutions add context, and a small stem on the pixels localizes edges."""

    def __init__(self, *, in_channels: int, width: int, out_channels: int) -> None:
        super().__init__()
        self.token_width = in_channels
        self.project = nn.Sequential(nn.Linear(in_channels, width), nn.LayerNorm(width))
        self.context = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.ReLU(), ChannelsLastConv(width, width, dilation=dilation)
            )
            for dilation in (1, 2, 4, 8)
        )
        self.upsample = nn.Sequential(
            nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, 4 * out_channels)
        )
        self.stem = nn.Sequential(
            ChannelsLastConv(3, 16, stride=2),
            nn.ReLU(),
            ChannelsLastConv(16, 32, stride=2),
            nn.LayerNorm(32),
            nn.ReLU(),
            ChannelsLastConv(32, out_channels),
        )
        self.fuse = nn.Sequential(
            nn.ReLU(), ChannelsLastConv(out_channels, out_channels), nn.LayerNorm(out_channels)
        )

    def forward(self, features: Features) -> Tensor:
        """Return a (B, 2H, 2W, out_channels) feature map."""
        coarse = self.project(features.tokens)
        for block in self.context:
            coarse = coarse + block(coarse)
        batch_size, height, width, _ = coarse.shape
        subpixels = self.upsample(coarse).view(batch_size, height, width, 2, 2, -1)
        fine = subpixels.transpose(2, 3).reshape(batch_size, 2 * height, 2 * width, -1)
        fine = fine + self.stem((features.pixels.to(fine.dtype) - 120) / 60)
        return F.relu(fine + self.fuse(fine))
