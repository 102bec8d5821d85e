"""Images for the browser, which supports neither TIFF nor 16 bits: EXIF-oriented JPEGs."""

import io
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from detfs.data.images import load_image
from detfs.data.pixels import Pixels
from detfs.errors import DatasetError
from detfs.ui.annotations import Box

MAX_IMAGE_SIDE = 8192
CROP_CONTEXT = 1.5  # the side of a crop, relative to the longer side of its box
MIN_CROP_SIDE = 64  # image pixels, so that a tiny box has recognizable surroundings


def load_displayed_image(path: Path) -> Pixels:
    """Like `load_image`, but the image that is being edited is decoded only once."""
    return _load_image_version(path, path.stat().st_mtime_ns if path.exists() else 0)


@lru_cache(maxsize=1)
def _load_image_version(path: Path, modification_time: int) -> Pixels:
    return load_image(path)


def render_jpeg(path: Path, max_size: int, box: Box | None) -> bytes:
    """Return the image within `max_size`, or a square of that size with `box` outlined."""
    load = load_displayed_image if max_size == MAX_IMAGE_SIDE else load_image
    image, buffer = Image.fromarray(load(path)), io.BytesIO()
    if box is not None:
        image = _render_crop(image, box, max_size)
    image.thumbnail((max_size, max_size))
    image.save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


def _render_crop(image: Image.Image, box: Box, size: int) -> Image.Image:
    corners = np.reshape(box, (2, 2)).clip(0, image.size)
    if not (corners[1] > corners[0]).all():
        raise DatasetError(f"box={list(box)} has no area inside the image.")
    side = CROP_CONTEXT * np.ptp(corners, axis=0).max()
    side = min(max(side, MIN_CROP_SIDE), max(image.size))
    max_origin = [max(0, length - side) for length in image.size]
    origin = (corners.mean(0) - side / 2).clip(0, max_origin)
    left, top = origin.tolist()
    crop = image.crop((left, top, left + side, top + side)).resize((size, size))
    outline = ((corners - origin) * size / side).flatten().tolist()
    ImageDraw.Draw(crop).rectangle(outline, outline="white")
    return crop
