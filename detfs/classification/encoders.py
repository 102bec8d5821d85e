"""Encoders from a small square image to a unit vector, and conv4's augmentation."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling.backbones.frozen_vit import FrozenBackbone
from detfs.modeling.repmet import Embedding

CHANNELS = 64
WIDE_CHANNELS = (3, 64, 96, 128, 256)
WIDE_DROPOUTS = (0, 0, 0.4, 0.5)
WIDE_DIM = 128
ROTATION_STD = 0.15  # radians
LOG_SCALE_STD = 0.1
SHEAR_STD = 0.12
TRANSLATION_STD = 0.08  # as a fraction of half the side


class FrozenEncoder(nn.Module):
    """The detector's backbone and embedding, averaged over the image."""

    def __init__(self, *, backbone: FrozenBackbone, embedding: Embedding) -> None:
        super().__init__()
        self.backbone, self.embedding = backbone, embedding.requires_grad_(False)
        self.dim = backbone.width

    def extract_tokens(self, pixels: Tensor) -> Tensor:
        """The last block's (B, H, W, D) output for (B, side, side, 3) uint8 images."""
        return self.backbone(pixels).tokens[..., -self.dim :]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.embedding.embed_frozen(self.extract_tokens(pixels).float().mean((1, 2)))


class Conv4(nn.Module):
    """Four blocks of convolution, batch normalization, pooling and ReLU."""

    def __init__(self, *, side: int) -> None:
        super().__init__()
        self.dim = CHANNELS * (side // 16) ** 2
        self.blocks = nn.Sequential()
        for input_channels in (3, CHANNELS, CHANNELS, CHANNELS):
            convolution = nn.Conv2d(input_channels, CHANNELS, 3, padding=1, bias=False)
            self.blocks.extend([convolution, nn.BatchNorm2d(CHANNELS), nn.MaxPool2d(2), nn.ReLU()])
        del self.blocks[-1]  # Cosines can then be negative.

    def forward(self, pixels: Tensor) -> Tensor:
        maps = self.blocks(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
        return F.normalize(maps.flatten(1).float(), dim=1)


class WideConv4(Conv4):
    """EGNN's encoder: four widening blocks with dropout, and a linear layer to 128 dimensions."""

    def __init__(self, *, side: int) -> None:
        super().__init__(side=side)
        self.dim, self.blocks = WIDE_DIM, nn.Sequential()
        for (input_channels, channels), dropout in zip(
            pairwise(WIDE_CHANNELS), WIDE_DROPOUTS, strict=True
        ):
            convolution = nn.Conv2d(input_channels, channels, 3, padding=1, bias=False)
            self.blocks.extend([convolution, nn.BatchNorm2d(channels), nn.MaxPool2d(2)])
            self.blocks.extend([nn.LeakyReLU(0.2), nn.Dropout2d(dropout)])
        projection = nn.Linear(WIDE_CHANNELS[-1] * (side // 16) ** 2, WIDE_DIM)
        self.blocks.extend([nn.Flatten(), projection, nn.BatchNorm1d(WIDE_DIM)])


def apply_random_affine(pixels: Tensor, orientations: Tensor, generator: torch.Generator) -> Tensor:
    """Slightly warp (B, side, side, 3) `pixels` at random.

    `orientations` is (B,): the number of 90-degree rotations, plus 4 for a horizontal flip.
    """
    noise = torch.randn(len(pixels), 7, generator=generator)
    angle = ROTATION_STD * noise[:, 0] + orientations * math.pi / 2
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    deformation = torch.diag_embed((LOG_SCALE_STD * noise[:, 1:3]).exp())
    deformation = deformation + torch.diag_embed(SHEAR_STD * noise[:, 3:5]).flip(2)
    deformation[:, :, 0] *= torch.where(orientations < 4, 1, -1)[:, None]
    matrix = torch.cat([rotation @ deformation, TRANSLATION_STD * noise[:, 5:, None]], dim=2).to(
        pixels.device
    )
    planes = pixels.permute(0, 3, 1, 2).float()
    with torch.autocast(pixels.device.type, enabled=False):
        grid = F.affine_grid(matrix.float(), list(planes.shape), align_corners=False)
        warped = F.grid_sample(planes, grid, padding_mode="border", align_corners=False)
    return warped.permute(0, 2, 3, 1).contiguous()
