"""Reading sketches, from images or Quick, Draw! strokes, as black lines on a white square."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from detfs.data.formats.common.parsing import read_text
from detfs.data.images import load_image
from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size, resize_image
from detfs.errors import DatasetError
from detfs.filesystem import get_path_type

STROKE_SUFFIXES = (".ndjson", ".json")
MAX_STROKE_FILE_BYTES = 20_000_000
CANVAS_SIDE, MARGIN, LINE_WIDTH = 448, 40, 7  # in pixels
MAX_WORKING_SIDE = 1024  # to which a photo is reduced
PAPER_KERNEL_FRACTION = 0.06  # of the image's side; a wider line is treated as paper
MIN_INK_CONTRAST = 0.15  # relative to the brightness of the paper
MIN_COMPONENT_FRACTION = 0.02  # of the largest component's area; smaller ones do not set the crop

type Stroke = list[list[float]]  # x values, y values and optionally times


class _Drawing(msgspec.Struct):
    drawing: list[Stroke]


def read_sketches(path: Path, *, max_count: int | None = None) -> list[Pixels]:
    """Return the first `max_count` sketches of a stroke file, or the one of an image file."""
    if path.suffix.lower() not in STROKE_SUFFIXES:
        return [normalize_sketch_image(load_image(path), path)]
    if get_path_type(path) == "file" and path.stat().st_size > MAX_STROKE_FILE_BYTES:
        raise DatasetError(
            f"{path} exceeds the limit of {MAX_STROKE_FILE_BYTES:,} bytes for a stroke file. "
            "Pass a file with only a few of its lines."
        )
    text = read_text(path)
    try:
        drawings = _parse_drawings(text)
        return [render_strokes(strokes) for strokes in drawings[:max_count]]
    except (ValueError, RecursionError) as error:
        raise DatasetError(
            f"{path} has invalid Quick, Draw! strokes: {error}. Expected JSON such as "
            '{"drawing": [[[x0, x1, ...], [y0, y1, ...]], ...]}, with one drawing a line.'
        ) from None


def _parse_drawings(text: str) -> list[list[Stroke]]:
    """Each JSON value is a record, an array of records, or the strokes of one drawing."""
    drawings = []
    for value in msgspec.json.Decoder(_Drawing | list[Stroke | _Drawing]).decode_lines(text):
        items = [value] if isinstance(value, _Drawing) else value
        drawings += [item.drawing for item in items if isinstance(item, _Drawing)]
        if strokes := [item for item in items if not isinstance(item, _Drawing)]:
            drawings.append(strokes)
    if not drawings:
        raise ValueError("the file has no drawing")
    return drawings


def render_strokes(strokes: Sequence[Stroke]) -> Pixels:
    """Draw `strokes`, in any coordinate range, at the center of the canvas."""
    if not all(len(stroke) >= 2 and len(stroke[0]) == len(stroke[1]) > 0 for stroke in strokes):
        raise ValueError("a stroke needs as many x values as y values, and at least one")
    lines = [np.array(stroke[:2]).T for stroke in strokes]
    points = np.concatenate([np.zeros((0, 2)), *lines])
    if not len(points) or not 1e-9 < (extent := np.ptp(points, axis=0).max()) < 1e9:
        raise ValueError("a drawing needs an extent between 1e-9 and 1e9")
    center, scale = (points.min(0) + points.max(0)) / 2, (CANVAS_SIDE - 2 * MARGIN) / extent
    canvas = np.full((CANVAS_SIDE, CANVAS_SIDE, 3), 255, np.uint8)
    for line in lines:
        vertices = ((line - center) * scale + CANVAS_SIDE / 2).round().astype(np.int32)
        vertices = np.vstack([vertices, vertices[-1]])  # A single point is then drawn as a dot.
        cv2.polylines(canvas, [vertices], False, (0, 0, 0), LINE_WIDTH, cv2.LINE_AA)
    return canvas


def normalize_sketch_image(pixels: Pixels, name: object) -> Pixels:
    """Remove the paper's shading and margins, and thicken thin lines to those of strokes."""
    size = np.array(get_image_size(pixels))
    size = np.ceil(size * min(1, MAX_WORKING_SIDE / size.max())).astype(int)
    ink = _find_ink(cv2.cvtColor(resize_image(pixels, (size[0], size[1])), cv2.COLOR_RGB2GRAY))
    if not ink.any():
        raise DatasetError(f"{name} shows no lines. Pass a drawing on a plain background.")
    _, components, statistics, _ = cv2.connectedComponentsWithStats(ink)
    areas = statistics[1:, cv2.CC_STAT_AREA]
    is_large = np.concatenate([[False], areas >= MIN_COMPONENT_FRACTION * areas.max()])
    left, top, width, height = cv2.boundingRect(
        is_large[np.asarray(components, np.intp)].astype(np.uint8)
    )
    scale = (CANVAS_SIDE - 2 * MARGIN + LINE_WIDTH) / max(width, height)
    width, height, crop = (
        max(1, round(width * scale)),
        max(1, round(height * scale)),
        255 * ink[top : top + height, left : left + width],
    )
    canvas = np.zeros((CANVAS_SIDE, CANVAS_SIDE), np.uint8)
    x, y = (CANVAS_SIDE - width) // 2, (CANVAS_SIDE - height) // 2
    canvas[y : y + height, x : x + width] = resize_image(crop, (width, height)) > 64
    contours, _ = cv2.findContours(canvas, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    line_width = 2 * canvas.sum() / max(1, sum(map(len, contours)))
    diameter = max(1, round(LINE_WIDTH - line_width) + 1)
    lines = cv2.dilate(canvas, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter)))
    return np.repeat(255 * (1 - lines[..., None]), 3, axis=2).astype(np.uint8)


def _find_ink(gray: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Return the 0 or 1 mask of the lines, which are dark on light paper or light on dark."""
    side = max(9, round(PAPER_KERNEL_FRACTION * max(gray.shape))) | 1
    values = np.asarray(gray, np.uint8)
    if (values - cv2.medianBlur(values, side).astype(np.float32)).mean() > 0:
        values = 255 - values
    paper = cv2.morphologyEx(values, cv2.MORPH_CLOSE, np.ones((side, side), np.uint8))
    contrast = 255 - cv2.divide(values, np.maximum(paper, 1), scale=255)
    threshold, _ = cv2.threshold(contrast, 0, 1, cv2.THRESH_OTSU)
    is_ink = (contrast > max(threshold, 255 * MIN_INK_CONTRAST)) & (paper > 0)
    return np.asarray(is_ink, np.uint8)
