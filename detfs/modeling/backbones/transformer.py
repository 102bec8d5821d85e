"""DINOv2 with registers, on the weights of a timm checkpoint.

The input normalization, the attention scale and LayerScale are folded into the linear layers.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling.backbones.fused_ops import LN2, FrozenLinear, compute_attention

PATCH = 14  # the side length of a patch, in input pixels
HEAD_WIDTH = 64
IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))  # mean, std
PIXEL_OFFSET = 128

Weights = Mapping[str, Tensor]


def _load_layer_norm(weights: Weights, name: str) -> nn.LayerNorm:
    norm = nn.LayerNorm(len(weights[f"{name}.weight"]), eps=1e-6)
    norm.load_state_dict({key: weights[f"{name}.{key}"] for key in ("weight", "bias")})
    return norm.requires_grad_(False)


def _load_scaled_linear(weights: Weights, name: str, scale: Tensor) -> FrozenLinear:
    return FrozenLinear(weights[f"{name}.weight"] * scale[:, None], weights[f"{name}.bias"] * scale)


class Block(nn.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        self.first_norm = _load_layer_norm(weights, f"{name}.norm1")
        self.second_norm = _load_layer_norm(weights, f"{name}.norm2")
        width = len(self.first_norm.weight)
        qkv_scale = torch.tensor([HEAD_WIDTH**-0.5 / LN2, 1, 1]).repeat_interleave(width)
        attention_scale, mlp_scale = weights[f"{name}.ls1.gamma"], weights[f"{name}.ls2.gamma"]
        self.qkv = _load_scaled_linear(weights, f"{name}.attn.qkv", qkv_scale)
        self.projection = _load_scaled_linear(weights, f"{name}.attn.proj", attention_scale)
        self.mlp_input = FrozenLinear(
            weights[f"{name}.mlp.fc1.weight"], weights[f"{name}.mlp.fc1.bias"], gelu=True
        )
        self.mlp_output = _load_scaled_linear(weights, f"{name}.mlp.fc2", mlp_scale)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        qkv = self.qkv(self.first_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = self.projection(compute_attention(qkv, mask).transpose(1, 2).flatten(2), x)
        return self.mlp_output(self.mlp_input(self.second_norm(x)), x)


class Transformer(nn.Module):
    """Returns the normalized outputs of `blocks`, which are 1-based indices."""

    position_grid: Tensor  # (S, S, C) the learned position embeddings
    prefix: Tensor  # (P, C) the class token and the registers

    def __init__(self, weights: Weights, blocks: Sequence[int]) -> None:
        super().__init__()
        _, position_count, width = weights["pos_embed"].shape
        position_grid = weights["pos_embed"].view(round(position_count**0.5), -1, width)
        prefix = torch.cat([weights["cls_token"], weights["reg_token"]], 1)[0]
        self.register_buffer("position_grid", position_grid)
        self.register_buffer("prefix", prefix)
        mean, std = torch.tensor(IMAGENET_STATISTICS) * 255
        kernel = weights["patch_embed.proj.weight"].permute(0, 2, 3, 1) / std
        bias = weights["patch_embed.proj.bias"] + (kernel * (PIXEL_OFFSET - mean)).sum((1, 2, 3))
        self.patch_embedding = FrozenLinear(kernel.reshape(width, 3 * PATCH**2), bias)
        self.layers = nn.ModuleList(Block(weights, f"blocks.{i}") for i in range(max(blocks)))
        self.norm = _load_layer_norm(weights, "norm")
        self.blocks = sorted(set(blocks))

    def embed_patches(self, pixels: Tensor) -> Tensor:
        """(B, H, W, C) patch embeddings of (B, H * PATCH, W * PATCH, 3) uint8 RGB."""
        batch_size, height, width, _ = pixels.shape
        patches = pixels.reshape(batch_size, height // PATCH, PATCH, width // PATCH, 3 * PATCH)
        patches = patches.transpose(2, 3).flatten(3).to(self.position_grid.dtype)
        return self.patch_embedding(patches - PIXEL_OFFSET)

    def compute_resampling_weights(self, indices: Tensor, length: Tensor | int) -> Tensor:
        """(..., S) antialiased bicubic weights at `indices`, to resize the grid to `length`."""
        step = torch.ones_like(indices) * len(self.position_grid) / length
        source_centers = torch.arange(len(self.position_grid), device=indices.device) + 0.5
        target_centers = ((indices + 0.5) * step)[..., None]
        distance = ((source_centers - target_centers) / step.clamp_min(1)[..., None]).abs()
        inner_lobe = (1.5 * distance - 2.5) * distance * distance + 1
        outer_lobe = ((2.5 - distance / 2) * distance - 4) * distance + 2
        weights = torch.where(distance < 1, inner_lobe, outer_lobe * (distance < 2))
        return weights / weights.sum(-1, keepdim=True).clamp_min(1e-6)

    def interpolate_positions(self, rows: Tensor, columns: Tensor) -> Tensor:
        """(..., H, W, C) position embeddings, from (..., H, S) and (..., W, S) weights."""
        grid = self.position_grid
        resampled_rows = (rows @ grid.float().flatten(1)).unflatten(-1, grid.shape[1:])
        return (columns[..., None, :, :] @ resampled_rows).to(grid.dtype)

    def forward(self, patches: Tensor, valid_mask: Tensor | None = None) -> Tensor:
        """Encode (B, N, C) position-embedded `patches`. `valid_mask` (B, N) excludes padding."""
        prefix_length = len(self.prefix)
        x = torch.cat([self.prefix.expand(patches.shape[0], -1, -1), patches], dim=1)
        mask = None
        if valid_mask is not None:
            mask = F.pad(~valid_mask * -1e9, (prefix_length, 0))[:, None, None]
        outputs = []
        for block_index, layer in enumerate(self.layers, start=1):
            x = layer(x, mask)
            if block_index in self.blocks:
                outputs.append(self.norm(x[:, prefix_length:]))
        return torch.cat(outputs, dim=-1)
