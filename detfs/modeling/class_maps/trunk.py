"""The class-agnostic layers, which run once for each image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.class_maps.features import BLOCK_COUNT, center_tokens
from detfs.modeling.neck import ChannelsLastConv

COARSE_WIDTH, FINE_WIDTH, PIXEL_WIDTH = 64, 40, 24
NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1), (0, 2), (2, 0), (0, 4), (4, 0))


@dataclass(frozen=True)
class SharedMaps:
    """The class-agnostic maps of B images of H by W tokens."""

    tokens: Tensor  # (B, H, W, F) centered unit vectors
    coarse: Tensor  # (B, H, W, COARSE_WIDTH)
    fine: Tensor  # (B, 2H, 2W, FINE_WIDTH)
    pixels: Tensor  # (B, 4H, 4W, PIXEL_WIDTH)


class SharedTrunk(nn.Module):
    """Computes `SharedMaps` from the pixels, and from the tokens' similarity to their neighbors.

    No layer reads a token's channels, so the weights are independent of the backbone's width.
    """

    def __init__(self) -> None:
        super().__init__()
        self.similarity = ChannelsLastConv(BLOCK_COUNT * len(NEIGHBOR_OFFSETS), COARSE_WIDTH)
        self.pixel_stem = nn.Sequential(
            ChannelsLastConv(6, 16),
            nn.ReLU(),
            ChannelsLastConv(16, PIXEL_WIDTH, stride=2),
            nn.LayerNorm(PIXEL_WIDTH),
            nn.ReLU(),
        )
        self.fine_stem = nn.Sequential(
            ChannelsLastConv(PIXEL_WIDTH, FINE_WIDTH, stride=2),
            nn.ReLU(),
            ChannelsLastConv(FINE_WIDTH, FINE_WIDTH),
        )
        self.coarse_stem = ChannelsLastConv(FINE_WIDTH, COARSE_WIDTH, stride=2)

    def forward(self, features: Features, mean: Tensor) -> SharedMaps:
        tokens = center_tokens(features.tokens, mean).to(features.tokens.dtype)
        pixels = self.pixel_stem(_normalize_pixels(features.pixels))
        fine = self.fine_stem(pixels)
        coarse = self.similarity(_compute_similarity(tokens)) + self.coarse_stem(fine)
        return SharedMaps(tokens, coarse, fine, pixels)


def _compute_similarity(tokens: Tensor) -> Tensor:
    """Return each block's cosine to the token at each of NEIGHBOR_OFFSETS."""
    height, width = tokens.shape[1:3]
    padded = F.pad(tokens, (0, 0, 1, 4, 0, 4))
    cosines = [
        (tokens * padded.narrow(1, dy, height).narrow(2, 1 + dx, width))
        .unflatten(3, (BLOCK_COUNT, -1))
        .sum(4)
        for dy, dx in NEIGHBOR_OFFSETS
    ]
    return 3 * (BLOCK_COUNT * torch.cat(cosines, dim=3) - 0.5)


def _normalize_pixels(pixels: Tensor) -> Tensor:
    """Return (B, H, W, 6): the colors, and their contrast-normalized high-pass component."""
    colors = pixels.permute(0, 3, 1, 2) / 64 - 2
    smooth = F.interpolate(F.avg_pool2d(colors, 8), scale_factor=8.0, mode="bilinear")
    detail = colors - smooth
    detail = detail / (1.7 * detail.abs().mean((1, 2, 3), keepdim=True) + 0.08)
    return torch.cat([colors, detail], dim=1).permute(0, 2, 3, 1)
