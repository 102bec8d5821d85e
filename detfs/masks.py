"""An object's mask, its measurements and its run-length encoding."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """Only the crop around the object is stored, so memory does not grow with the image.

    `area`, `length` and `width` are in `unit`. The last two are the sides of the smallest rotated
    rectangle that contains the object.
    """

    crop: NDArray[np.bool_]  # (h, w), with at least one true pixel
    origin: tuple[int, int]  # (x, y) of the crop's top left corner in the image
    image_size: tuple[int, int]  # (width, height)
    pixel_size: float | None = None  # in millimeters

    def __repr__(self) -> str:
        sizes = f"area={self.area:g}, length={self.length:g}, width={self.width:g}"
        return f"Mask({sizes}, unit={self.unit!r})"

    @property
    def unit(self) -> Literal["px", "mm"]:
        return "px" if self.pixel_size is None else "mm"

    @property
    def pixel_count(self) -> int:
        return int(np.count_nonzero(self.crop))

    @property
    def area(self) -> float:
        return self.pixel_count * (self.pixel_size or 1.0) ** 2

    @property
    def length(self) -> float:
        return max(self._rectangle_sides) * (self.pixel_size or 1.0)

    @property
    def width(self) -> float:
        return min(self._rectangle_sides) * (self.pixel_size or 1.0)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of the image that `crop` covers."""
        (x, y), (height, width) = self.origin, self.crop.shape
        return slice(y, y + height), slice(x, x + width)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The smallest xyxy box that contains the object."""
        columns = np.flatnonzero(self.crop.any(0)) + self.origin[0]
        rows = np.flatnonzero(self.crop.any(1)) + self.origin[1]
        return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1

    @cached_property
    def _rectangle_sides(self) -> tuple[float, float]:
        import cv2  # slow to import

        contours, _ = cv2.findContours(
            self.crop.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )
        _, (first, second), _ = cv2.minAreaRect(np.concatenate(contours))
        return first + 1, second + 1  # Contours pass through the centers of pixels.

    def get_measurements(self) -> dict[str, float]:
        """Return the measurements under keys that name their unit, such as `area_mm2`."""
        unit = self.unit
        keys = (f"area_{unit}{'2' * (unit == 'mm')}", f"length_{unit}", f"width_{unit}")
        values = (self.area, self.length, self.width)
        return {key: float(f"{value:.7g}") for key, value in zip(keys, values, strict=True)}

    def to_array(self) -> NDArray[np.bool_]:
        """Return the (H, W) mask of the whole image."""
        array = np.zeros(self.image_size[::-1], np.bool_)
        array[self.slices] = self.crop
        return array

    def to_rle(self) -> dict[str, Any]:
        """Return COCO's compressed run-length encoding of the whole image."""
        from pycocotools import mask as coco_mask

        (x, y), (width, height) = self.origin, self.image_size
        columns, rows = np.nonzero(np.diff(self.crop.T, prepend=False, append=False))
        edges = (columns + x) * height + rows + y
        # A run that ends at the bottom of a column may continue at the top of the next one.
        edges, multiplicities = np.unique(edges, return_counts=True)
        counts = np.trim_zeros(np.diff([0, *edges[multiplicities == 1], width * height]), "b")
        rle = {"size": [height, width], "counts": counts.tolist()}
        return rle | {"counts": coco_mask.frPyObjects(rle, height, width)["counts"].decode()}
