"""The interface of a frozen backbone, the optimized DINOv2, and loading its weights."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from detfs.errors import ModelError
from detfs.files import compute_file_checksum
from detfs.filesystem import get_path_type
from detfs.modeling.backbones.timm_models import find_architecture, select_default_blocks
from detfs.modeling.backbones.transformer import IMAGENET_STATISTICS, PATCH, Transformer

PIXELS_PER_TOKEN = 8  # along one side, in the downscaled image for the neck's stem
MAX_GLOBAL_ATTENTION_TOKENS = 1024  # a larger input is encoded in attention windows
ATTENTION_WINDOW_SIZE = 25  # the maximum side length in tokens, without the margin
ATTENTION_WINDOW_MARGIN = 1
WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class Features:
    """The input of a network: B images of H by W tokens each."""

    tokens: Tensor  # (B, H, W, C)
    pixels: Tensor  # (B, H * PIXELS_PER_TOKEN, W * PIXELS_PER_TOKEN, 3) uint8

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of the input in pixels."""
        return self.tokens.shape[2] * PATCH, self.tokens.shape[1] * PATCH

    @staticmethod
    def concatenate(batches: Sequence[Features]) -> Features:
        return Features(
            torch.cat([batch.tokens for batch in batches]),
            torch.cat([batch.pixels for batch in batches]),
        )

    def select_image(self, image_index: int) -> Features:
        return Features(
            self.tokens[image_index : image_index + 1], self.pixels[image_index : image_index + 1]
        )

    def to(self, device: torch.device | str) -> Features:
        return Features(self.tokens.to(device), self.pixels.to(device))

    def drop_channels(self, probability: float, generator: torch.Generator) -> Features:
        """Apply dropout to the tokens' channels, with one mask for the whole batch."""
        keep_mask = torch.rand(self.tokens.shape[-1], generator=generator) >= probability
        return Features(self.tokens * (keep_mask / (1 - probability)).to(self.tokens), self.pixels)


def normalize_imagenet(pixels: Tensor) -> Tensor:
    """Convert (B, H, W, 3) RGB in [0, 255] to (B, 3, H, W), normalized by ImageNet's statistics."""
    mean, std = torch.tensor(IMAGENET_STATISTICS, device=pixels.device) * 255
    return ((pixels - mean) / std).permute(0, 3, 1, 2)


class FrozenBackbone(nn.Module, ABC):
    """Maps images to tokens, which concatenate `width` channels for each of `blocks`."""

    def __init__(self, *, width: int, blocks: Sequence[int], checksum: str) -> None:
        super().__init__()
        self.width, self.blocks, self.checksum = width, list(blocks), checksum
        self.block_count = len(blocks)
        self.token_dim = self.block_count * width

    @abstractmethod
    def _get_reference_tensor(self) -> Tensor:
        """A tensor with the device and the dtype of the tokens."""

    @abstractmethod
    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        """The (B, H, W, token_dim) tokens of (B, H * PATCH, W * PATCH, 3) uint8 RGB."""

    @property
    def fingerprint(self) -> str:
        """Identifies everything that the features depend on, except the pixels."""
        tensor = self._get_reference_tensor()
        return (
            f"{self.checksum} {self.blocks} {tensor.dtype} {tensor.device.type} {PIXELS_PER_TOKEN}"
        )

    @property
    def bytes_per_token(self) -> int:
        element_size = self._get_reference_tensor().element_size()
        return self.token_dim * element_size + 3 * PIXELS_PER_TOKEN**2

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Features:
        """Encode (B, H, W, 3) uint8 RGB, whose height and width are multiples of PATCH."""
        return self.encode_images(pixels)

    def encode_images(self, pixels: Tensor) -> Features:
        """`forward`, with gradients if they are enabled."""
        pixels = pixels.to(self._get_reference_tensor().device)
        with torch.autocast(pixels.device.type, enabled=False):
            tokens = self._encode_pixels(pixels)
        size = [side * PIXELS_PER_TOKEN for side in tokens.shape[1:3]]
        downscaled = F.interpolate(pixels.permute(0, 3, 1, 2).float(), size, mode="bilinear")
        # The exact values are multiples of 1/64. ONNX Runtime's error would decide their ties.
        downscaled = downscaled.mul_(64).round_().div_(64)
        return Features(tokens, downscaled.round().byte().permute(0, 2, 3, 1).contiguous())


class FrozenViT(FrozenBackbone):
    """Maps images to the normalized outputs of the selected blocks of DINOv2 with registers."""

    def __init__(self, *, vit: Transformer, checksum: str) -> None:
        super().__init__(width=vit.position_grid.shape[2], blocks=vit.blocks, checksum=checksum)
        self.vit = vit

    def _get_reference_tensor(self) -> Tensor:
        return self.vit.position_grid

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.encode_patches(self.vit.embed_patches(pixels))

    def encode_patches(self, patches: Tensor) -> Tensor:
        row_windows, column_windows = (
            [
                (slice(start, stop), slice(inner_start - start, inner_stop - start))
                for start, inner_start, inner_stop, stop in windows.tolist()
            ]
            for windows in compute_attention_windows(torch.tensor(patches.shape[1:3]))
        )
        encoded_windows = [
            [
                self._encode_window(patches[:, rows, columns])[:, inner_rows, inner_columns]
                for columns, inner_columns in column_windows
            ]
            for rows, inner_rows in row_windows
        ]
        return torch.cat([torch.cat(row, dim=2) for row in encoded_windows], dim=1)

    def _encode_window(self, patches: Tensor) -> Tensor:
        grid = patches.shape[1:3]
        resampling_weights = (
            self.vit.compute_resampling_weights(torch.arange(length, device=patches.device), length)
            for length in grid
        )
        patches = patches + self.vit.interpolate_positions(*resampling_weights)
        return self.vit(patches.flatten(1, 2)).unflatten(1, grid)


def compute_attention_windows(grid: Tensor) -> list[Tensor]:
    """For each axis of the (2,) token `grid`, (P, 4) windows: start, inner start, inner stop, stop.

    The inner ranges partition the axis. Tokens depend on the grid size, so windows keep it near
    that of base training. They also make the cost of attention linear in the image area.
    """
    is_windowed = grid[0] * grid[1] > MAX_GLOBAL_ATTENTION_TOKENS
    counts = torch.where(
        is_windowed, (grid + ATTENTION_WINDOW_SIZE - 1) // ATTENTION_WINDOW_SIZE, 1
    )
    windows = []
    for length, count in zip(grid, counts, strict=True):
        edges = (torch.arange(count.item() + 1) * length / count).round().long()
        inner_start, inner_stop = edges[:-1], edges[1:]
        start = (inner_start - ATTENTION_WINDOW_MARGIN).clamp_min(0)
        stop = (inner_stop + ATTENTION_WINDOW_MARGIN).minimum(length)
        windows.append(torch.stack([start, inner_start, inner_stop, stop], dim=1))
    return windows


def find_weights(name: str, directory: str | None) -> Path:
    """The weights file in `directory` or, without one, in the Hugging Face cache or hub."""
    return find_verified_weights(name, directory, None)[0]


def find_verified_weights(
    name: str, directory: str | None, checksum: str | None
) -> tuple[Path, str]:
    """The weights file and its SHA-256, which must equal `checksum` unless that is None."""
    if directory:
        path = Path(directory).expanduser() / WEIGHTS_FILE
        if get_path_type(path, error_class=ModelError) != "file":
            raise ModelError(
                f"{path} does not exist. The backbone directory must contain {WEIGHTS_FILE} "
                f"from https://huggingface.co/{name}."
            )
        actual_checksum = compute_file_checksum(path)
    else:
        from detfs.modeling.backbones.download import download_backbone_file  # slow to import

        path, actual_checksum = download_backbone_file(name, WEIGHTS_FILE)
    if checksum not in (None, actual_checksum):
        raise ModelError(
            f"{path} is not the backbone that the heads were trained on (SHA-256 "
            f"{actual_checksum[:12]}, expected {checksum[:12]}). Replace it with {WEIGHTS_FILE} "
            f"of {name}."
        )
    return path, actual_checksum


def is_optimized_backbone(name: str) -> bool:
    """Whether `load_backbone` reads `name`. A name that timm lacks may be a copy of DINOv2."""
    is_dinov2 = re.search(r"(^|/)vit_(small|base|large)_patch14_reg4_dinov2(\.|$)", name)
    return bool(is_dinov2) or find_architecture(name) is None


def load_backbone(
    *,
    name: str,
    directory: str | None,
    checksum: str | None,
    blocks: Sequence[int],
    dtype: torch.dtype,
) -> FrozenViT:
    """Load a timm DINOv2 checkpoint with registers, of any width and depth."""
    path, actual_checksum = find_verified_weights(name, directory, checksum)
    try:
        # Without a memory map, a later change to the file cannot affect the weights.
        weights = {k: v.float() for k, v in load_file(path, backend="pread").items()}
        depth = sum(key.endswith("attn.qkv.weight") for key in weights)
        blocks = blocks or select_default_blocks(depth)
        if depth and not all(1 <= block <= depth for block in blocks):
            raise ModelError(
                f"backbone.blocks is {list(blocks)}, but {name} has blocks 1 to {depth}."
            )
        vit = Transformer(weights, blocks)
    except (SafetensorError, KeyError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"{path} is corrupt, or is not a timm checkpoint of DINOv2 with registers. "
            f"Replace it with {WEIGHTS_FILE} of {name}. Any other model needs timm's name for its "
            "architecture in backbone.name."
        ) from error
    return FrozenViT(vit=vit.to(dtype), checksum=actual_checksum)
