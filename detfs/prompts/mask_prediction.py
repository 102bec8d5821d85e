"""Adding masks to detections, and dropping the objects that measure less than a minimum."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from detfs.data.pixels import Pixels
from detfs.errors import ConfigError
from detfs.inference.result_pipeline import MaskFunction
from detfs.prompts.segmenter import load_segmenter
from detfs.structures import Detections


@dataclass(frozen=True)
class MaskPredictor:
    """The minimums are in millimeters if there is a `pixel_size`, and otherwise in pixels."""

    device: torch.device
    pixel_size: float | None = None
    min_length: float | None = None
    min_area: float | None = None

    def __post_init__(self) -> None:
        for name in ("pixel_size", "min_length", "min_area"):
            if (value := getattr(self, name)) is not None and not 1e-12 < value < 1e12:
                raise ConfigError(f"`{name}` must be between 1e-12 and 1e12, not {value}.")
        load_segmenter(self.device)  # A missing extra or model fails before the first image.

    def add_masks(self, detections: Detections, pixels: Pixels) -> Detections:
        masks = load_segmenter(self.device).segment_boxes(pixels, detections.boxes)
        masks = [replace(mask, pixel_size=self.pixel_size) for mask in masks]
        is_large = [
            _is_at_least(mask.length, self.min_length) and _is_at_least(mask.area, self.min_area)
            for mask in masks
        ]
        return replace(detections, masks=masks).select_boxes(np.array(is_large, np.bool_))


def _is_at_least(value: float, minimum: float | None) -> bool:
    """A rounding error must not drop an object of exactly the minimum size."""
    return minimum is None or value >= minimum or math.isclose(value, minimum, rel_tol=1e-6)


def create_mask_function(
    device: torch.device, masks: bool, **sizes: float | None
) -> MaskFunction | None:
    """Any of the `sizes` of `MaskPredictor` implies `masks`."""
    is_needed = masks or any(size is not None for size in sizes.values())
    return MaskPredictor(device, **sizes).add_masks if is_needed else None
