"""Generated defects: blobs and strokes on tiles of good parts, and their distances."""

from collections.abc import Callable, Iterator
from itertools import pairwise, product, starmap

import cv2
import numpy as np
from numpy.typing import NDArray

from detfs.anomaly.coreset import CoresetBuilder
from detfs.bundle.model import Model
from detfs.data.pixels import Pixels
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.memory_bank import compute_peak_distance

CELL_TOKENS = (
    8  # Each defect is rendered in a separate cell of a grid, with about this side length.
)
MIN_DEFECT_AREA = 0.25  # in tokens, of the pixels that changed
MIN_PIXEL_CHANGE = 12  # of 255; a smaller change is not labeled as a defect

type FloatImage = NDArray[np.float32]


def compute_defect_distances(
    model: Model, builder: CoresetBuilder, tiles: list[Pixels]
) -> list[float]:
    """Render defects on `tiles`, and return each defect's peak distance.

    Tile i belongs to image i of `builder`, which is held out from the search.
    """
    rng, defect_distances = np.random.default_rng(model.settings.seed), []
    for image_index, tile in enumerate(tiles):
        pixels, coverage = render_defects(tile, rng)
        tokens = model.extract_features(model.enhance_image(pixels)).tokens.flatten(0, 2)
        distances = builder.compute_token_distances(
            *builder.bank.project_tokens(tokens), image_index
        )
        distances = (distances - builder.bank.compute_baseline(distances.mean())).view(
            coverage.shape
        )
        defect_distances += [
            float(compute_peak_distance(distances[cell].flatten()))
            for cell in _iter_cells(coverage.shape, 1)
            if coverage[cell].sum() >= MIN_DEFECT_AREA
        ]
    return defect_distances


def _iter_cells(grid_shape: tuple[int, ...], scale: int) -> Iterator[tuple[slice, ...]]:
    """Yield the rows and columns of each cell of a token grid, multiplied by `scale`."""
    edges = (
        scale * np.linspace(0, length, max(1, length // CELL_TOKENS) + 1).astype(int)
        for length in grid_shape
    )
    return product(*(starmap(slice, pairwise(axis_edges.tolist())) for axis_edges in edges))


def render_defects(pixels: Pixels, rng: np.random.Generator) -> tuple[Pixels, FloatImage]:
    """Return `pixels` with defects, and for each token the fraction of its pixels that changed."""
    height, width, _ = pixels.shape
    result = pixels.astype(np.float32)
    for index in _iter_cells((height // PATCH, width // PATCH), PATCH):
        cell = result[index]
        alpha = _draw_shape(cell.shape[:2], rng)[..., None]
        fill = FILL_RENDERERS[rng.integers(len(FILL_RENDERERS))](cell, rng)
        cell += alpha * (fill.clip(0, 255) - cell)
    is_changed = np.abs(result - pixels).max(2) >= MIN_PIXEL_CHANGE
    coverage = is_changed.reshape(height // PATCH, PATCH, -1, PATCH).mean((1, 3), np.float32)
    return result.round().astype(np.uint8), coverage


def _draw_shape(shape: tuple[int, ...], rng: np.random.Generator) -> FloatImage:
    """Return the opacity of one irregular blob or one stroke, near the center of a cell."""
    mask, size = np.zeros(shape, np.uint8), np.array(shape[::-1])
    center = size * rng.uniform(0.3, 0.7, 2)
    if rng.random() < 1 / 3:
        angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.3, 8).cumsum()
        points = (rng.uniform(0.2, 0.6) * PATCH * np.exp(1j * angles)).cumsum()
        points = points - points.mean()
        vertices = center + np.stack([points.real, points.imag], 1)
        cv2.polylines(mask, [vertices.astype(np.int32)], False, 255, int(rng.integers(1, 4)))
    else:
        angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
        radii = PATCH * np.exp(rng.uniform(-1.3, 0.5) + rng.normal(0, 0.15, len(angles)))
        stretch = rng.uniform(1, 1.6)
        points = radii * (stretch * np.cos(angles) + 1j * np.sin(angles) / stretch)
        points = points * np.exp(1j * rng.uniform(0, np.pi))
        vertices = center + np.stack([points.real, points.imag], 1)
        cv2.fillPoly(mask, [vertices.astype(np.int32)], 255)
    blurred = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), rng.uniform(0.5, 2))
    return np.asarray(blurred / max(float(blurred.max()), 1), np.float32)


def _darken_pixels(cell: FloatImage, rng: np.random.Generator) -> FloatImage:
    return cell * np.float32(rng.uniform(0.1, 0.7))


def _brighten_pixels(cell: FloatImage, rng: np.random.Generator) -> FloatImage:
    return 255 - _darken_pixels(255 - cell, rng)


def _tint_pixels(cell: FloatImage, rng: np.random.Generator) -> FloatImage:
    color = rng.uniform(0, 255) + rng.normal(0, 30, 3) + rng.normal(0, 15, (*cell.shape[:2], 1))
    return np.asarray(cell + rng.uniform(0.4, 1) * (color - cell), np.float32)


def _displace_pixels(cell: FloatImage, rng: np.random.Generator) -> FloatImage:
    """Transpose and shift the cell's own texture."""
    transposed = cv2.resize(cell.transpose(1, 0, 2), cell.shape[1::-1])
    return np.roll(
        np.asarray(transposed, np.float32),
        rng.integers(CELL_TOKENS * PATCH, size=2).tolist(),
        (0, 1),
    )


FILL_RENDERERS: tuple[Callable[[FloatImage, np.random.Generator], FloatImage], ...] = (
    _darken_pixels,
    _brighten_pixels,
    _tint_pixels,
    _displace_pixels,
)
