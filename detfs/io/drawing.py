"""Drawing detections on an image."""

import colorsys
import zlib
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from detfs.io.text_rendering import render_text_line
from detfs.masks import Mask
from detfs.structures import Detections

Color = tuple[int, int, int]

HEAT_MAP_RANGE = (0.3, 0.8)  # the anomaly scores at which the overlay starts and saturates
HEAT_MAP_OPACITY = 0.6
MASK_OPACITY = 0.5


def draw(
    pixels: NDArray[np.uint8], detections: Detections, track_ids: Sequence[int | None] = ()
) -> NDArray[np.uint8]:
    """Return a copy of (H, W, 3) RGB `pixels` with each box, mask, class name and score.

    A detection that has an entry in `track_ids` shows that instead of its score.
    """
    canvas = _overlay_anomaly_map(pixels, detections.anomaly_map)
    image_height, image_width = canvas.shape[:2]
    font_size = max(12, round(max(image_height, image_width) / 55))
    order = np.argsort(detections.scores, kind="stable")  # The highest score is drawn on top.
    boxes = detections.boxes.round().astype(int).tolist()
    for index in order if detections.masks else ():
        assert detections.masks is not None
        _overlay_mask(canvas, detections.masks[index], _get_class_color(detections.labels[index]))
    for index in order:
        color = _get_class_color(detections.labels[index])
        cv2.rectangle(canvas, boxes[index][:2], boxes[index][2:], color, max(2, font_size // 7))
    for index in order:
        left, top, _, _ = boxes[index]
        track_id = track_ids[index] if track_ids else None
        detail = f"{detections.scores[index]:.2f}" if track_id is None else f"#{track_id}"
        label = _render_label(detections.labels[index], detail, font_size)
        label = label[:image_height, :image_width]
        height, width = label.shape[:2]
        x = min(max(left, 0), image_width - width)
        y = min(max(top - height, 0), image_height - height)
        canvas[y : y + height, x : x + width] = label
    return canvas


def draw_line(pixels: NDArray[np.uint8], line: Sequence[float]) -> None:
    """Draw the segment (x1, y1, x2, y2) on `pixels`, in place."""
    x1, y1, x2, y2 = map(round, line)
    cv2.line(pixels, (x1, y1), (x2, y2), (255, 255, 0), max(2, max(pixels.shape) // 400))


def _overlay_mask(canvas: NDArray[np.uint8], mask: Mask, color: Color) -> None:
    """Tint the pixels of `mask` in place. `canvas` may be smaller than the mask's image."""
    window = canvas[mask.slices]
    is_object = mask.crop[: window.shape[0], : window.shape[1]]
    window[is_object] = (1 - MASK_OPACITY) * window[is_object] + MASK_OPACITY * np.array(color)


def _overlay_anomaly_map(
    pixels: NDArray[np.uint8], anomaly_map: NDArray[np.float32] | None
) -> NDArray[np.uint8]:
    """Return a copy of `pixels` with a heat map, from yellow to red, where the scores are high."""
    if anomaly_map is None:
        return pixels.copy()
    low, high = HEAT_MAP_RANGE
    heat = ((cv2.resize(anomaly_map, pixels.shape[1::-1]) - low) / (high - low)).clip(0, 1)
    colors = np.full(pixels.shape, (255, 0, 0), np.uint8)
    colors[..., 1] = 255 * (1 - heat)
    alpha = (HEAT_MAP_OPACITY * heat).astype(np.float32)
    canvas = cv2.blendLinear(np.ascontiguousarray(pixels), colors, 1 - alpha, alpha)
    return np.asarray(canvas, np.uint8)


def _render_label(class_name: str, detail: str, font_size: int) -> NDArray[np.uint8]:
    """Render `class_name` and `detail` in black on the class color."""
    text_alphas = [render_text_line(text, font_size) for text in (class_name, detail)]
    padding = ((0, 0), (font_size // 5, font_size // 5))
    alpha = np.hstack([np.pad(text_alpha, padding) for text_alpha in text_alphas])
    return ((1 - alpha[..., None] / 255) * _get_class_color(class_name)).astype(np.uint8)


def _get_class_color(class_name: str) -> Color:
    """Return a bright color that depends only on `class_name`, and so is equal in all images."""
    checksum = zlib.crc32(class_name.encode(errors="replace"))
    hue, saturation = checksum % 360 / 360, (0.4, 0.55, 0.7)[checksum // 360 % 3]
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(hue, saturation, 1))
    return red, green, blue
