"""The image enhancer: denoising and contrast correction towards the source domain.

An `intensity` is (B, 3, H, W) RGB in [0, 1].
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling.exportable_ops import is_branch_needed

THUMBNAIL_SIZE = 64  # side length in pixels; downsampling to it averages out the noise
CELL_SIZE = 4  # side length, in thumbnail pixels, of a cell with one gain and one offset
MAX_LOG_GAIN = 4
INITIAL_PIVOT_LOGITS = (-3, 3, 0, 0, -3)  # black, local mean, local max, local min, global min
PIVOT_COUNT = len(INITIAL_PIVOT_LOGITS)
DCT_BLOCK_SIZE = 16
SHRINKAGE_THRESHOLD = 1.45  # times the noise std of one channel, or 2.5 times that of their mean
CHROMA_NOISE_STD = 4 / 255  # at this noise std, half of the high-frequency chroma is removed
NOISE_QUANTILE = 0.2  # the fraction of an image that is assumed to contain only noise
RESIDUAL_NOISE_FRACTION = 0.35  # the backbone is less accurate on fully smoothed images
QUANTIZATION_NOISE_STD = 0.3 / 255
MAX_NOISE_STD = 7 / 255  # the gain is limited so that the amplified noise stays below this


def _build_conv_block(in_channels: int, out_channels: int, *, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, 1, dilation, dilation), nn.ReLU())


def _build_zero_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _resize_like(maps: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(maps, reference.shape[2:], mode="bilinear")


class GainOffsetPredictor(nn.Module):
    """Predicts a spatially varying gain and offset from the thumbnail of an image."""

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.local_encoder = nn.Sequential(
            _build_conv_block(9, width), _build_conv_block(width, width, dilation=2)
        )
        self.global_encoder = nn.Sequential(nn.Conv2d(3 * width, width, 1), nn.ReLU())
        self.output = nn.Sequential(
            _build_conv_block(width, width, dilation=3), _build_zero_conv(width, 4 + PIVOT_COUNT)
        )

    def forward(self, intensity: Tensor, max_gain: Tensor | None = None) -> Tensor:
        """Scale `intensity` about a pivot, such as black or the haze color, and add a bias."""
        thumbnails = intensity
        if intensity.shape[2:] != (THUMBNAIL_SIZE, THUMBNAIL_SIZE):
            oversampled = F.interpolate(intensity, [4 * THUMBNAIL_SIZE] * 2, mode="bilinear")
            thumbnails = F.avg_pool2d(oversampled, 4)
        log_gain, pivot, bias = self._predict_parameters(thumbnails).split([1, 3, 3], 1)
        extra_gain = log_gain.exp() - 1
        offset = bias - pivot * extra_gain
        if max_gain is not None:
            attenuation = (max_gain - 1) / extra_gain.maximum(max_gain - 1)
            extra_gain, offset = attenuation * extra_gain, attenuation * offset
        return torch.addcmul(
            _resize_like(offset, intensity), intensity, _resize_like(1 + extra_gain, intensity)
        )

    def _predict_parameters(self, thumbnails: Tensor) -> Tensor:
        """(B, 7, H, W) for each cell: the log gain, the RGB pivot and the RGB bias."""
        mean = F.avg_pool2d(thumbnails, CELL_SIZE)
        high, low = (sign * F.max_pool2d(sign * thumbnails, CELL_SIZE) for sign in (1, -1))
        ranges = torch.stack([high - low, high.amax((2, 3), True) - low], 1).mean(2)
        y_coordinates = torch.linspace(-1, 1, mean.shape[2], device=mean.device)[:, None]
        inputs = [
            4 * torch.cat([mean, low.amin(1, True), high.amax(1, True)], 1) - 2,
            (ranges + 0.003).log() + 2,
            y_coordinates.expand_as(mean[:, :1]),
            torch.ones_like(mean[:, :1]),  # with zero padding, this marks the image border
        ]
        local = self.local_encoder(torch.cat(inputs, 1))
        context = local.mean(3, True), local.mean((2, 3), True), local.amax((2, 3), True)
        hidden = local + self.global_encoder(torch.cat(torch.broadcast_tensors(*context), 1))
        log_gain, bias, pivot_logits = self.output(hidden).float().split([1, 3, PIVOT_COUNT], 1)
        local_extrema = [
            sign * F.max_pool2d(sign * x, (3, 9), 1, (1, 4)) for sign, x in ((1, high), (-1, low))
        ]
        pivots = torch.broadcast_tensors(0 * mean, mean, *local_extrema, low.amin((2, 3), True))
        # The initial pivot is the local mean, the only one that allows a high gain untrained.
        initial_logits = pivot_logits.new_tensor(INITIAL_PIVOT_LOGITS)[:, None, None]
        pivot_weights = (3 * pivot_logits + initial_logits).softmax(1)
        pivot = (torch.stack(pivots, 1) * pivot_weights[:, :, None]).sum(1)
        parameters = torch.cat([log_gain.clamp(-1, MAX_LOG_GAIN), pivot, bias / 4], 1)
        return F.avg_pool2d(F.pad(parameters, (1, 1, 1, 1), "replicate"), 3, 1)


def estimate_noise_std(intensity: Tensor) -> Tensor:
    """(B, 1, 1, 1) noise std, estimated from the diagonal differences in the smoothest blocks."""
    downsampled = F.avg_pool2d(intensity, 2)  # Resizing and JPEG attenuate the finest scale.
    energy = F.pad(downsampled.diff(dim=2).diff(dim=3), (0, 1, 0, 1)).square().mean(1, True)
    blocks = F.avg_pool2d(energy, 8, ceil_mode=True).flatten(1)
    rank = NOISE_QUANTILE * (torch.tensor([blocks.shape[1]], device=intensity.device) - 1)
    low, high = blocks.sort(1).values[:, torch.cat([rank.floor(), rank.ceil()]).long()].unbind(1)
    return (low + (high - low) * (rank - rank.floor())).sqrt()[:, None, None, None]  # a quantile


def estimate_noise(intensity: Tensor, noise_std: Tensor) -> Tensor:
    """The noise component of `intensity`, given `noise_std` from `estimate_noise_std`.

    Luminance noise is the small DCT coefficients of overlapping blocks. Chroma noise is a
    fraction of all high frequencies.
    """
    luminance, (height, width) = intensity.mean(1, True), intensity.shape[2:]
    stride, indices = DCT_BLOCK_SIZE // 2, torch.arange(DCT_BLOCK_SIZE, device=intensity.device)
    phases = (indices + 0.5) * torch.pi / DCT_BLOCK_SIZE
    basis = F.normalize((indices[:, None] * phases).cos(), dim=1)
    padding = stride, stride + -width % stride, stride, stride + -height % stride
    padded = F.pad(luminance, padding, "replicate")
    row_spectra = padded.unfold(3, DCT_BLOCK_SIZE, stride).contiguous() @ basis.T
    spectra = row_spectra.unfold(2, DCT_BLOCK_SIZE, stride).contiguous() @ basis.T
    threshold = SHRINKAGE_THRESHOLD * noise_std[..., None, None] + 1e-6
    shrinkage = (spectra / threshold).square_().square_().add_(1)
    windowed_basis = basis * phases.sin().square()  # Hann windows with 50% overlap sum to 1.
    row_spectra = _overlap_add(spectra.div_(shrinkage) @ windowed_basis, 2)
    row_blocks = row_spectra @ (windowed_basis * (1 - RESIDUAL_NOISE_FRACTION))
    luminance_noise = _overlap_add(row_blocks, 3)[..., :height, :width]

    chroma = F.avg_pool2d(intensity, 2, ceil_mode=True)
    chroma = (chroma - chroma.mean(1, True)).contiguous(memory_format=torch.channels_last)
    smooth_chroma = F.avg_pool2d(chroma, 5, 1, 2, count_include_pad=False).contiguous()
    fraction = noise_std.square() / (noise_std.square() + CHROMA_NOISE_STD**2)
    smoothed = _resize_like(smooth_chroma, intensity).add_(luminance)
    return smoothed.sub_(intensity).mul_(-fraction).add_(luminance_noise)


def _overlap_add(blocks: Tensor, dim: int) -> Tensor:
    """Sum half-overlapping blocks along `dim`. The last dimension has each block's samples."""
    first_half, second_half = blocks.chunk(2, -1)
    count = blocks.shape[dim] - 1
    sums = first_half.narrow(dim, 1, count) + second_half.narrow(dim, 0, count)
    return sums.movedim(-1, dim + 1).flatten(dim, dim + 1)


class ImageEnhancer(nn.Module):
    reference_noise_std: Tensor  # of the source domain; noise up to it is not removed
    reference_correction: Tensor  # a mean absolute correction up to this is not applied
    conditions: Tensor  # (N, F) what it was trained to invert; see `adaptation.conditions`

    def __init__(self) -> None:
        super().__init__()
        self.gain_offset_predictor = GainOffsetPredictor()
        self.register_buffer("reference_noise_std", torch.zeros(()))
        self.register_buffer("reference_correction", torch.zeros(()))
        self.register_buffer("conditions", torch.zeros(0, 0))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """`conditions` has any number of rows, and model format 4 lacks it."""
        conditions = state_dict.setdefault(f"{prefix}conditions", torch.zeros(0, 0))
        self.conditions = self.conditions.new_empty(conditions.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def compute_correction(self, intensity: Tensor) -> Tensor:
        variance = estimate_noise_std(intensity).square() - self.reference_noise_std.square()
        noise_std = variance.clamp_min(0).sqrt()
        residual_std = RESIDUAL_NOISE_FRACTION * noise_std + QUANTIZATION_NOISE_STD
        max_gain = 1.01 + MAX_NOISE_STD / residual_std
        denoised = intensity
        if is_branch_needed(noise_std):
            denoised = intensity - estimate_noise(intensity, noise_std)
        return self.gain_offset_predictor(denoised, max_gain).sub_(intensity)

    def forward(self, intensity: Tensor) -> Tensor:
        """Correct the images whose correction exceeds the reference. Others are unchanged."""
        correction = self.compute_correction(intensity)
        magnitude = correction.abs().mean((1, 2, 3), True)
        weight = (magnitude / (self.reference_correction + 1e-6) - 1).clamp(0, 1)
        return intensity.addcmul(correction, weight)

    def enhance_pixels(self, planes: Tensor) -> Tensor:
        """`forward` for (B, 3, H, W) uint8."""
        return self(planes.float().div_(255)).mul_(255).round_().clamp_(0, 255).byte()
