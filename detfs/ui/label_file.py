"""`detfs-labels.json`: a COCO file, with the page's own data under keys that other tools skip.

Its `annotations` contain only what a person labeled, and its `images` no held-out image.
"""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from detfs.data.formats import coco
from detfs.data.formats.coco.schema import Category
from detfs.data.formats.common.parsing import read_json
from detfs.data.formats.discovery.splits import is_held_out
from detfs.data.images import read_image_geometry
from detfs.files import atomic_write
from detfs.ui.annotations import (
    AnnotationState,
    Box,
    BoxAnnotation,
    ImageAnnotations,
    build_rejected_annotations,
    round_box,
)


@dataclass(frozen=True)
class Labels:
    """The content of the file. Instances are never modified, so readers need no lock."""

    images: dict[str, ImageAnnotations] = field(default_factory=dict)  # ordered by edit time
    classes: list[str] = field(default_factory=list)
    colors: dict[str, str] = field(default_factory=dict)  # by class name
    splits: dict[str, str] = field(default_factory=dict)  # by image name
    import_checksums: dict[str, str] = field(default_factory=dict)  # of other files' labels

    def is_held_out(self, name: str) -> bool:
        return name in self.splits and is_held_out(self.splits[name])


class _Image(coco.Image):
    complete: bool = False
    good: bool = False
    # In `rejected_boxes`, these would make `detfs learn` treat an empty image as partly labeled.
    background_rejected_boxes: tuple[Box, ...] = ()
    unreviewed_boxes: tuple[tuple[Box, str], ...] = ()  # (bbox, class name)


class _Section(msgspec.Struct):
    images: list[_Image]
    annotations: list[coco.Annotation]


class _LabelFile(_Section):
    categories: list[Category]
    held_out: _Section | None = None
    colors: dict[str, str] = {}
    splits: dict[str, str] = {}
    import_checksums: dict[str, str] = {}


def read_label_file(path: Path) -> Labels:
    content = read_json(path, _LabelFile, "COCO labels")
    class_names = {category.id: str(category.name) for category in content.categories}
    images = _read_section(path, content, class_names)
    if content.held_out:
        images |= _read_section(path, content.held_out, class_names)
    labels = [box.label for image in images.values() for box in image.annotations if box.label]
    classes = list(dict.fromkeys([*class_names.values(), *labels]))
    return Labels(images, classes, content.colors, content.splits, content.import_checksums)


def write_label_file(path: Path, labels: Labels) -> None:
    held_out = {name: image for name, image in labels.images.items() if labels.is_held_out(name)}
    if len(held_out) == len(labels.images):  # There is no training split to separate them from.
        held_out = {}
    others = {name: image for name, image in labels.images.items() if name not in held_out}
    content = _build_coco(others, labels.classes, include_review_marks=True)
    if held_out:
        content["held_out"] = _build_coco(held_out, labels.classes, include_review_marks=True)
    for key in ("colors", "splits", "import_checksums"):
        if values := getattr(labels, key):
            content[key] = values
    with atomic_write(path) as temporary_path:  # No stamp: no output may replace manual labels.
        temporary_path.write_bytes(_encode_coco(content))


def write_label_archive(path: Path, labels: Labels, image_paths: Mapping[str, Path]) -> None:
    """Write a ZIP file of the labeled images, with one COCO file of accepted boxes per split."""
    default_split = "train" if labels.splits else "labels"
    images_by_split: dict[str, dict[str, ImageAnnotations]] = {}
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for name, image in labels.images.items():
            if name in image_paths and (image.objects or image.empty):
                split = Path(labels.splits.get(name, default_split)).name
                images_by_split.setdefault(split, {})[name] = image
                archive.write(image_paths[name], name)
        for split, images in images_by_split.items():
            content = _build_coco(images, labels.classes, include_review_marks=False)
            archive.writestr(f"{split}.json", _encode_coco(content))


def _encode_coco(content: Mapping[str, Any]) -> bytes:
    """`annotations` contain no text to escape, so they can take the much faster encoder."""
    return msgspec.json.encode(
        {
            key: value if key == "annotations" else msgspec.Raw(coco.encode_record(value))
            for key, value in content.items()
        }
    )


def _read_section(
    path: Path, section: _Section, class_names: Mapping[coco.Id, str]
) -> dict[str, ImageAnnotations]:
    boxes_by_image_id = {image.id: list[BoxAnnotation]() for image in section.images}
    for index, record in enumerate(section.annotations):
        boxes, label = coco.resolve_annotation_ids(
            path, index, record, boxes_by_image_id, class_names
        )
        state: AnnotationState = "ignored" if record.iscrowd or record.ignore else "accepted"
        box = round_box(coco.parse_bbox(path, index, record))
        boxes.append(BoxAnnotation(box, "unreviewed" if record.unreviewed else state, label))
    images, is_suggestions_file = {}, coco.contains_suggestions(path)
    for image in section.images:
        image_record, boxes = image.to_record(path), boxes_by_image_id[image.id]
        rejected_bboxes = (*image.rejected_boxes, *image.background_rejected_boxes)
        boxes += build_rejected_annotations(map(coco.convert_to_corners, rejected_bboxes))
        boxes += [
            BoxAnnotation(round_box(coco.convert_to_corners(bbox)), "unreviewed", label)
            for bbox, label in image.unreviewed_boxes
        ]
        size = image_record.size or read_image_geometry(path.parent / image.name).size
        complete: bool | None = None
        if is_suggestions_file or image_record.incomplete:
            complete = False
        elif image.complete or not boxes:  # In COCO, an image without boxes is background.
            complete = True
        elif not ImageAnnotations(size, tuple(boxes)).objects:
            complete = False
        if boxes or complete:
            is_good = image.good and ImageAnnotations(size, tuple(boxes), complete).empty
            images[image.name] = ImageAnnotations(size, tuple(boxes), complete, is_good)
    return images


def _build_coco(
    images: Mapping[str, ImageAnnotations], classes: list[str], *, include_review_marks: bool
) -> dict[str, Any]:
    category_ids: dict[str | None, int] = {name: id for id, name in enumerate(classes, start=1)}
    image_records, box_records = [], list[dict[str, Any]]()
    for image_id, (name, image) in enumerate(images.items(), start=1):
        width, height = image.size
        fields = {
            "complete": image.complete,
            "incomplete": image.complete is False,
            "good": image.good,
        }
        image_records.append(
            {"id": image_id, "file_name": name, "width": width, "height": height}
            | {key: True for key, value in fields.items() if value}
            | (_build_review_marks(image) if include_review_marks else {})
        )
        for annotation in image.objects:
            bbox = _convert_to_xywh(annotation.box)
            box_records.append(
                {
                    "id": len(box_records) + 1,
                    "image_id": image_id,
                    "category_id": category_ids[annotation.label],
                    "bbox": bbox,
                    "area": round(100 * bbox[2] * bbox[3]) / 100,
                    "iscrowd": int(annotation.state == "ignored"),
                }
            )
    return {
        "info": {"description": "Labels made in detfs ui."},
        "categories": [{"id": id, "name": name} for name, id in category_ids.items()],
        "images": image_records,
        "annotations": box_records,
    }


def _build_review_marks(image: ImageAnnotations) -> dict[str, Any]:
    rejected_key = "background_rejected_boxes" if image.empty else "rejected_boxes"
    marks = {
        rejected_key: list(map(_convert_to_xywh, image.rejected_boxes)),
        "unreviewed_boxes": [
            (_convert_to_xywh(annotation.box), annotation.label)
            for annotation in image.annotations
            if annotation.state == "unreviewed"
        ],
    }
    return {key: boxes for key, boxes in marks.items() if boxes}


def _convert_to_xywh(box: Box) -> Box:
    """Corners have two decimals. Rounding to an integer is faster than to decimals."""
    left, top, right, bottom = box
    return left, top, round(100 * (right - left)) / 100, round(100 * (bottom - top)) / 100
