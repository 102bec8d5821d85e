"""A domain's photometric model: fitted to a few of its images, and applied to another domain's.

The model is independent of the scene. It has a gain and an offset that vary slowly across the
image (haze, exposure, color cast), and sensor noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detfs.data.pixels import Pixels
from detfs.modeling.enhancer import THUMBNAIL_SIZE

FloatArray = NDArray[np.floating[Any]]

GRID_SIZE = 8  # cells per side of the gain and offset maps
EXTREMA_WINDOW = (13, 33)  # thumbnail rows and columns for the local minimum and maximum
BLOCK_SIZE = 8  # wavelet coefficients per side of a block whose energy is measured
NOISE_QUANTILE = 0.2  # the fraction of the blocks that is assumed to contain only noise
BLUR_STDS = np.linspace(0.1, 1.6, 16)  # candidate Gaussian blurs of the noise, in pixels
MAX_GAIN = 2
PER_IMAGE_WEIGHT = 0.4  # of an image's deviation from the mean, which is largely scene content
# Luminance and two color differences. Noise is mostly independent between them.
COLOR_AXES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]], np.float32)
COLOR_AXES /= np.sqrt([[3], [2], [6]]).astype(np.float32)


@dataclass(frozen=True)
class PhotometricModel:
    gain: FloatArray  # (GRID_SIZE, GRID_SIZE)
    offset: FloatArray  # (GRID_SIZE, GRID_SIZE, 3), for intensities in [0, 1]
    noise_std: FloatArray  # (3,) along each of COLOR_AXES
    blur_std: FloatArray  # (3,) the Gaussian blur of the noise along each axis, in pixels

    def sample_variation(self, rng: np.random.Generator) -> PhotometricModel:
        """A random variation, since a few images cover only part of a domain's range."""
        gain = self.gain ** rng.uniform(0.6, 1.25)
        gray_level = (self.offset + self.gain[..., None] / 2) * np.exp(rng.normal(0, 0.12))
        gray_level *= np.exp(rng.normal(0, 0.02, 3))
        offset = gray_level.clip(max=1 - gain.clip(max=1)[..., None] / 2) - gain[..., None] / 2
        column_order = slice(None, None, rng.choice([-1, 1]))
        return PhotometricModel(
            gain[:, column_order].astype(np.float32),
            offset[:, column_order].astype(np.float32),
            self.noise_std * np.float32(np.exp(rng.uniform(-0.4, 0.4))),
            self.blur_std * np.float32(rng.uniform(0.7, 1.2)),
        )

    def apply_gain_and_offset(self, intensity: FloatArray) -> FloatArray:
        """Transform an (H, W, 3) `intensity` image, without adding noise."""
        size = intensity.shape[1::-1]
        gain, offset = np.exp(cv2.resize(np.log(self.gain), size)), cv2.resize(self.offset, size)
        return np.asarray(intensity * gain[..., None] + offset, np.float32).clip(0, 1)

    def add_sensor_noise(self, intensity: FloatArray, rng: np.random.Generator) -> Pixels:
        """Add this model's noise to `intensity`, and quantize it to 8 bits."""
        planes = [_generate_noise(intensity.shape[:2], blur_std, rng) for blur_std in self.blur_std]
        # Whether noise grows or falls with the intensity depends on the camera's tone curve.
        relative_intensity = (intensity + 0.02) / (intensity.mean() + 0.02)
        noise = (
            np.dstack(planes)
            @ (self.noise_std[:, None] * COLOR_AXES)
            * relative_intensity ** rng.uniform(-0.3, 0.4)
        )
        return quantize_intensity(intensity + noise)

    def render_image(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        return self.add_sensor_noise(self.apply_gain_and_offset(normalize_pixels(pixels)), rng)


def normalize_pixels(pixels: Pixels) -> FloatArray:
    return pixels / np.float32(255)


def quantize_intensity(intensity: FloatArray) -> Pixels:
    return (255 * intensity).round().clip(0, 255).astype(np.uint8)


def _compute_thumbnail(pixels: Pixels) -> FloatArray:
    thumbnail = cv2.resize(
        normalize_pixels(pixels), (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA
    )
    return np.asarray(thumbnail, np.float32)


def sample_photometric_model(
    models: Sequence[PhotometricModel], rng: np.random.Generator
) -> PhotometricModel:
    return models[int(rng.integers(len(models)))].sample_variation(rng)


def fit_photometric_models(
    target: Sequence[Pixels], source: Sequence[Pixels]
) -> list[PhotometricModel]:
    """For each `target` image, the model that maps the median `source` image to it."""
    reference_low, reference_high = np.median(
        [_compute_local_extrema(pixels) for pixels in source], axis=0
    )
    reference_energy = np.median(
        [_estimate_noise_energy(_project_to_color_axes(pixels)) for pixels in source], axis=0
    )
    low, high = np.stack([_compute_local_extrema(pixels) for pixels in target], axis=1)
    gains = ((high - low).mean(-1) / (reference_high - reference_low).mean(-1)).clip(max=MAX_GAIN)
    # The output for a mid-gray input.
    gray_levels = (low + high + gains[..., None] * (1 - reference_low - reference_high)) / 2
    brightness = gray_levels.mean(-1, keepdims=True).clip(min=1e-3)
    gains = np.exp(_shrink_to_mean_pattern(np.log(gains)))
    tints = gray_levels / brightness
    tints = tints.mean((0, 1, 2)) + PER_IMAGE_WEIGHT * (
        tints.mean((1, 2), keepdims=True) - tints.mean((0, 1, 2))
    )
    offsets = np.exp(_shrink_to_mean_pattern(np.log(brightness))) * tints - gains[..., None] / 2
    models = []
    for pixels, gain, offset in zip(target, gains, offsets, strict=True):
        energy = (
            _estimate_noise_energy(_project_to_color_axes(pixels))
            - reference_energy * np.median(gain) ** 2
        )
        models.append(PhotometricModel(gain, offset, *_fit_noise(energy.clip(min=1e-12))))
    return models


def _shrink_to_mean_pattern(maps: FloatArray) -> FloatArray:
    """Shrink (N, H, W, ...) `maps` toward their mean pattern, preserving each map's mean."""
    means = maps.mean((1, 2), keepdims=True)
    mean_pattern = (maps - means).mean(0)
    return means + mean_pattern + PER_IMAGE_WEIGHT * (maps - means - mean_pattern)


def _compute_local_extrema(pixels: Pixels) -> FloatArray:
    """(2, GRID_SIZE, GRID_SIZE, 3) the minimum and maximum intensity near each cell."""
    thumbnail, kernel = _compute_thumbnail(pixels), np.ones(EXTREMA_WINDOW, np.uint8)
    half_step = np.float32(0.5 / 255)  # keeps the range of a uniform image positive
    extremes = cv2.erode(thumbnail, kernel) - half_step, cv2.dilate(thumbnail, kernel) + half_step
    return np.stack(
        [
            cv2.resize(plane, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA)
            for plane in extremes
        ]
    )


def _project_to_color_axes(pixels: Pixels) -> FloatArray:
    return np.asarray(normalize_pixels(pixels) @ COLOR_AXES.T, np.float32)


def _estimate_noise_energy(planes: FloatArray) -> FloatArray:
    """(2, C) the variance of the two finest diagonal Haar bands, in flat regions of `planes`."""
    padding = np.maximum(4 * BLOCK_SIZE - np.array(planes.shape[:2]), 0)
    planes = np.pad(planes, [(0, padding[0]), (0, padding[1]), (0, 0)], "symmetric")
    energies = []
    for _ in range(2):
        a, b, c, d = (_split_into_blocks(planes, 2)[:, y, :, x] for y in (0, 1) for x in (0, 1))
        blocks = _split_into_blocks(((a - b - c + d) / 2) ** 2, BLOCK_SIZE).mean((1, 3))
        energies.append(np.quantile(blocks, NOISE_QUANTILE, axis=(0, 1)))
        planes = (a + b + c + d) / 2
    return np.array(energies, np.float32)


def _split_into_blocks(planes: FloatArray, side: int) -> FloatArray:
    rows, columns = planes.shape[0] // side, planes.shape[1] // side
    return planes[: rows * side, : columns * side].reshape(rows, side, columns, side, -1)


def _fit_noise(energy: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The noise and blur stds for which `_estimate_noise_energy` is about the (2, 3) `energy`."""
    fine, coarse = _compute_unit_energies()
    blur_std = np.interp(np.log(energy[1] / energy[0]), np.log(coarse / fine), BLUR_STDS)
    std = np.sqrt(energy[1] / np.interp(blur_std, BLUR_STDS, coarse))
    return std.astype(np.float32), blur_std.astype(np.float32)


@cache
def _compute_unit_energies() -> FloatArray:
    samples = [
        _generate_noise((256, 256), blur_std, np.random.default_rng(0)) for blur_std in BLUR_STDS
    ]
    return _estimate_noise_energy(np.dstack(samples))


def _generate_noise(
    shape: tuple[int, ...], blur_std: float, rng: np.random.Generator
) -> FloatArray:
    """Blurred Gaussian noise with unit standard deviation."""
    kernel = cv2.getGaussianKernel(9, float(blur_std))
    kernel = kernel / np.linalg.norm(kernel)
    white_noise = rng.standard_normal(shape, np.float32)
    return np.asarray(cv2.sepFilter2D(white_noise, -1, kernel, kernel), np.float32)
