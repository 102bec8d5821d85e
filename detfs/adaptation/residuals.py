"""A domain's high-frequency residuals, such as rain streaks, snowflakes and compression artifacts.

They are cut from the smoothest regions of its images, where they contain little of the scene.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from detfs.adaptation.photometric_model import FloatArray, normalize_pixels
from detfs.data.pixels import Pixels

PATCH_SIDE = 40  # pixels
MEDIAN_SIDE = 11  # pixels; smaller structures are part of the residual
SMOOTH_FRACTION = 0.15  # of an image's patches
HEADROOM_OFFSET = 0.1


@dataclass(frozen=True)
class ResidualPatches:
    """The residuals of one image."""

    patches: FloatArray  # (N, PATCH_SIDE, PATCH_SIDE, 3) relative to the distance from white

    def add_residuals(self, intensity: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Cover the (H, W, 3) `intensity` with random patches."""
        height, width, _ = intensity.shape
        rows, columns = height // PATCH_SIDE + 2, width // PATCH_SIDE + 2
        grid = self.patches[rng.integers(len(self.patches), size=(rows, columns))]
        layer = grid.swapaxes(1, 2).reshape(rows * PATCH_SIDE, columns * PATCH_SIDE, 3)
        layer = layer[:: rng.choice([-1, 1]), :: rng.choice([-1, 1])]
        y, x = rng.integers(PATCH_SIDE, size=2)
        layer = layer[y : y + height, x : x + width] * np.float32(rng.uniform(0.8, 1.3))
        return intensity + layer * _compute_headroom(intensity)


def _compute_headroom(intensity: FloatArray) -> FloatArray:
    """A bright particle has less contrast on a brighter background."""
    return 1 + HEADROOM_OFFSET - intensity


def extract_residuals(images: Sequence[Pixels]) -> list[ResidualPatches]:
    """The residuals of each of `images` that is at least one patch wide and high."""
    return [_extract_patches(pixels) for pixels in images if min(pixels.shape[:2]) >= PATCH_SIDE]


def _extract_patches(pixels: Pixels) -> ResidualPatches:
    backgrounds, patches = (
        _cut_patches(normalize_pixels(np.asarray(image, np.uint8)))
        for image in (cv2.medianBlur(pixels, MEDIAN_SIDE), pixels)
    )
    headroom = _compute_headroom(backgrounds)
    roughness = (backgrounds.std((1, 2)).mean(1) + 1 / 255) / headroom.mean((1, 2, 3))
    indices = np.argsort(roughness)[: math.ceil(SMOOTH_FRACTION * len(roughness))]
    residuals = (patches[indices] - backgrounds[indices]) / headroom[indices]
    return ResidualPatches(residuals - residuals.mean((1, 2), keepdims=True))


def _cut_patches(intensity: FloatArray) -> FloatArray:
    windows = np.lib.stride_tricks.sliding_window_view(intensity, (PATCH_SIDE, PATCH_SIDE, 3))
    return windows[:: PATCH_SIDE // 2, :: PATCH_SIDE // 2].reshape(-1, PATCH_SIDE, PATCH_SIDE, 3)
