"""A frozen backbone around any module that returns feature maps: timm's, or the user's own."""

import hashlib
import math
from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.errors import ConfigError
from detfs.modeling.backbones import timm_models
from detfs.modeling.backbones.frozen_vit import PATCH, FrozenBackbone, find_verified_weights

TOKEN_STRIDE = 16  # the pixels of the extractor's input per token, unless it is a plain ViT
MAX_STRIDE = 32
WINDOW_OVERLAP = 0.25  # the minimum, for an extractor with a fixed input size
PROBE_TOKENS = 4  # along one side of the image that reveals the shapes of the feature maps


class FrozenExtractor(FrozenBackbone):
    """Resamples each feature map to the token grid, normalizes it, and zero-pads it to one width.

    `extractor` maps (B, 3, H, W) RGB in [0, 1] to a list of (B, C, h, w) feature maps. An image
    is resized to `token_stride` pixels per token, and padded to a multiple of `max_stride`. With a
    `fixed_size`, it is encoded in overlapping windows of that (height, width).
    """

    def __init__(
        self,
        *,
        extractor: nn.Module,
        checksum: str,
        dtype: torch.dtype,
        blocks: Sequence[int] = (),
        token_stride: int = TOKEN_STRIDE,
        max_stride: int = MAX_STRIDE,
        fixed_size: tuple[int, int] | None = None,
    ) -> None:
        extractor = extractor.eval().requires_grad_(False)
        size = fixed_size or (PROBE_TOKENS * max_stride,) * 2
        probe = torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0))
        feature_maps = _check_feature_maps(extractor(probe))
        super().__init__(
            width=max(feature_map.shape[1] for feature_map in feature_maps),
            blocks=blocks or range(1, len(feature_maps) + 1),
            checksum=checksum,
        )
        self.extractor = extractor
        self.register_buffer("reference", torch.zeros(0, dtype=dtype))
        self._token_stride, self._fixed_size = token_stride, fixed_size
        self._grid_multiple = max(1, max_stride // token_stride)
        # Cached features become stale when the extractor's code changes, which the weights miss.
        self._output_checksum = compute_tensor_checksum(feature_maps)

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} {self._output_checksum}"

    def _get_reference_tensor(self) -> Tensor:
        return self.get_buffer("reference")

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 3, 1, 2) / 255
        grid = [side // PATCH for side in images.shape[2:]]
        if self._fixed_size is None:
            window = [math.ceil(side / self._grid_multiple) * self._grid_multiple for side in grid]
        else:
            window = [round(side / self._token_stride) for side in self._fixed_size]
        rows, columns = map(max, grid, window, strict=True)
        padding = 0, (columns - grid[1]) * PATCH, 0, (rows - grid[0]) * PATCH
        images = F.pad(images, padding, mode="replicate")
        totals = images.new_zeros(len(images), rows, columns, self.token_dim)
        counts = images.new_zeros(rows, columns, 1)
        starts = map(_compute_window_starts, (rows, columns), window, strict=True)
        for top, left in product(*starts):
            bottom, right = top + window[0], left + window[1]
            crop = images[..., top * PATCH : bottom * PATCH, left * PATCH : right * PATCH]
            totals[:, top:bottom, left:right] += self._encode_window(crop, window)
            counts[top:bottom, left:right] += 1
        tokens = (totals / counts)[:, : grid[0], : grid[1]]
        return tokens.to(self._get_reference_tensor().dtype).contiguous()

    def _encode_window(self, images: Tensor, grid: list[int]) -> Tensor:
        size = self._fixed_size or [side * self._token_stride for side in grid]
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
        is_bf16 = self._get_reference_tensor().dtype == torch.bfloat16
        with torch.autocast(images.device.type, torch.bfloat16, is_bf16):
            feature_maps = self.extractor(images)
        blocks = []
        for feature_map in feature_maps:
            resampled = F.interpolate(feature_map.float(), grid, mode="bilinear", antialias=True)
            tokens = F.layer_norm(resampled.permute(0, 2, 3, 1), feature_map.shape[1:2])
            blocks.append(F.pad(tokens, (0, self.width - tokens.shape[3])))
        return torch.cat(blocks, dim=3)


def _compute_window_starts(length: int, window: int) -> list[int]:
    count = 1 + math.ceil((length - window) / (window * (1 - WINDOW_OVERLAP)))
    return [round(start) for start in torch.linspace(0, length - window, count).tolist()]


def _check_feature_maps(output: object) -> Sequence[Tensor]:
    if (
        isinstance(output, list | tuple)
        and output
        and all(isinstance(item, Tensor) and item.ndim == 4 for item in output)
    ):
        return output
    raise ConfigError("A backbone must return a list of feature maps of shape (B, C, H, W).")


def compute_tensor_checksum(tensors: Sequence[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()


class _TimmExtractor(nn.Module):
    """Applies the checkpoint's input normalization, and returns channels-first feature maps."""

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("statistics", torch.tensor([mean, std])[..., None, None])

    def forward(self, images: Tensor) -> list[Tensor]:
        mean, std = self.get_buffer("statistics")
        feature_maps = self.network((images - mean) / std)
        if getattr(self.network, "output_fmt", None) == "NHWC":
            return [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        return list(feature_maps)


def load_timm_backbone(
    *,
    name: str,
    directory: str | None,
    checksum: str | None,
    blocks: Sequence[int],
    dtype: torch.dtype,
) -> FrozenExtractor:
    blocks = timm_models.resolve_blocks(name, blocks)
    path, checksum = find_verified_weights(name, directory, checksum)
    network = timm_models.create_timm_extractor(name, blocks, path)
    strides = {int(info["reduction"]) for info in network.feature_info.info}
    config = network.pretrained_cfg
    return FrozenExtractor(
        extractor=_TimmExtractor(network, config["mean"], config["std"]),
        checksum=checksum,
        dtype=dtype,
        blocks=blocks,
        token_stride=TOKEN_STRIDE if len(strides) > 1 else max(strides),
        max_stride=max(strides),
        fixed_size=timm_models.get_fixed_input_size(network),
    )
