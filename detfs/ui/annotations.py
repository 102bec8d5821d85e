"""The page's annotation types."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import msgspec

from detfs.data.image_geometry import Size

Box = tuple[float, float, float, float]
AnnotationState = Literal["accepted", "rejected", "unreviewed", "ignored"]
ImageState = Literal["untouched", "begun", "labeled", "complete"]


class BoxAnnotation(msgspec.Struct, frozen=True):
    """One box. Annotations are identified by value, so they need no ids."""

    box: Box
    state: AnnotationState
    label: str | None = None  # a rejected box has none


class ImageAnnotations(msgspec.Struct, frozen=True, dict=True):
    """The annotations of one image."""

    size: Size
    annotations: tuple[BoxAnnotation, ...] = ()
    complete: bool | None = False  # whether every object has a box; None if its source did not say
    good: bool = False  # a good part, which anomalies are measured against; implies `empty`

    @cached_property
    def objects(self) -> list[BoxAnnotation]:
        """The accepted and ignored boxes."""
        return [box for box in self.annotations if box.state in ("accepted", "ignored")]

    @property
    def empty(self) -> bool:
        """Whether the whole image is background."""
        return bool(self.complete) and not self.objects

    @cached_property
    def accepted_labels(self) -> list[str]:
        return [box.label or "" for box in self.annotations if box.state == "accepted"]

    @property
    def rejected_boxes(self) -> list[Box]:
        return [box.box for box in self.annotations if box.state == "rejected"]

    @cached_property
    def state(self) -> ImageState:
        if self.complete:
            return "complete"
        if self.objects and self.complete is None:
            return "labeled"
        return "begun" if self.objects or self.rejected_boxes else "untouched"

    @cached_property
    def tags(self) -> list[str]:
        """What the image list can filter by, besides `state`."""
        has_suggestions = any(box.state == "unreviewed" for box in self.annotations)
        return ["good"] * self.good + ["suggested"] * has_suggestions

    @cached_property
    def checksum(self) -> str:
        """Identifies the boxes, in any order, and whether the image is `empty` and `good`."""
        records = sorted((round_box(box.box), box.state, box.label) for box in self.annotations)
        content = [records, "good" if self.good else self.empty]
        return hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:16]

    def normalize_annotations(self) -> ImageAnnotations:
        """Return a copy with only what learning uses, and the boxes in a fixed order."""
        boxes = [box for box in self.annotations if box.state != "unreviewed"]
        boxes.sort(key=lambda box: (box.box, box.state, box.label or ""))
        return ImageAnnotations(self.size, tuple(boxes), bool(self.complete), self.good)


def build_rejected_annotations(boxes: Iterable[Iterable[float]] | None) -> list[BoxAnnotation]:
    return [] if boxes is None else [BoxAnnotation(round_box(box), "rejected") for box in boxes]


def round_box(box: Iterable[float]) -> Box:
    left, top, right, bottom = (round(float(value), 2) for value in box)
    return left, top, right, bottom
