"""Drawings of random shapes, whose mean embedding is what sketches of any class have in common."""

import numpy as np
from numpy.typing import NDArray

from detfs.data.pixels import Pixels
from detfs.prompts.sketch_files import render_strokes

CORNER_COUNTS = (2, 3, 4, 12, 12)  # a line, a triangle, a rectangle and, twice, an ellipse
POINTS_PER_SHAPE = 13
OPEN_SHAPE_PROBABILITY = 0.3
JITTER_STD = 0.04  # of each step of the pen, relative to the shape's radius


def generate_doodles(count: int, rng: np.random.Generator) -> list[Pixels]:
    """Draw `count` sketches, each of one large shape and two to six smaller ones."""
    doodles = []
    for _ in range(count):
        strokes = [_generate_shape(rng)]
        for _ in range(rng.integers(2, 7)):
            center = rng.uniform(-0.8, 0.8, (2, 1))
            strokes.append(center + rng.uniform(0.1, 0.6) * _generate_shape(rng))
        doodles.append(render_strokes([stroke.tolist() for stroke in strokes]))
    return doodles


def _generate_shape(rng: np.random.Generator) -> NDArray[np.float64]:
    """Return the (2, N) x and y values of a stroke around the origin, of radius at most about 1."""
    corner_count = int(rng.choice(CORNER_COUNTS))
    phase = 0.5 if corner_count == 4 else rng.uniform(0, corner_count)  # Rectangles are upright.
    corner_indices = np.arange(corner_count + 1)
    corners = np.exp(2j * np.pi * (corner_indices + phase) / corner_count)
    is_open = corner_count == 2 or rng.random() < OPEN_SHAPE_PROBABILITY
    positions = np.linspace(0, corner_count / (2 if is_open else 1), POINTS_PER_SHAPE)
    points = np.interp(positions, corner_indices, corners)
    jitter = rng.normal(0, JITTER_STD, (2, POINTS_PER_SHAPE)).cumsum(1)
    stroke = np.stack([points.real, points.imag]) + jitter
    return stroke * rng.uniform(0.5, 1, (2, 1))
