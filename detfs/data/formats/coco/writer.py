"""Writing labels, detections and suggestions as COCO JSON."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from detfs.data.class_names import assign_category_ids
from detfs.data.formats.coco.provenance import (
    DETECTIONS_DESCRIPTION,
    LABELS_DESCRIPTION,
    MIXED_LABELS_DESCRIPTION,
    SUGGESTIONS_DESCRIPTION,
    contains_only_suggestions,
)
from detfs.data.image_geometry import Size
from detfs.data.images import apply_exif_orientation, get_image_path, read_image_geometry
from detfs.data.paths import get_relative_path
from detfs.files import get_base_directory, write_output
from detfs.stamps import OutputKind
from detfs.structures import NO_CLASS, Dataset, Detections, Suggestion


def write_coco(dataset: Dataset, path: Path, *, force: bool = False) -> None:
    """Write the labels, with file names relative to `path`.

    Unreviewed boxes keep their mark, and the other ignored boxes are written as crowds.
    """
    awaits_review = contains_only_suggestions(dataset)
    description = SUGGESTIONS_DESCRIPTION if awaits_review else _choose_description(dataset)
    category_ids = assign_category_ids(dataset.classes, dataset.get_category_ids())
    with _open_writer(path, category_ids, description, "labels", force=force) as writer:
        for image in map(apply_exif_orientation, dataset.images):
            image = image.select_boxes(image.labels != NO_CLASS)
            fields: dict[str, object] = {}
            if image.incomplete and not (awaits_review and image.ignored.all()):
                fields["incomplete"] = True
            if image.rejected_boxes is not None:
                fields["rejected_boxes"] = [_convert_to_bbox(box) for box in image.rejected_boxes]
            writer.add_image(get_image_path(image) or image.name, image.size, **fields)
            for box_index, box in enumerate(image.boxes):
                class_name = dataset.classes[image.labels[box_index]]
                box_fields: dict[str, float] = {"iscrowd": int(image.ignored[box_index])}
                if image.unreviewed is not None and image.unreviewed[box_index]:
                    box_fields = {"iscrowd": 0, "unreviewed": True}
                if (score := image.get_score(box_index)) is not None:
                    box_fields["score"] = score
                writer.add_box(box, class_name, **box_fields)


def _choose_description(dataset: Dataset) -> str:
    """Return the description that tells `is_model_output` whether all model boxes are marked."""
    is_marked = [image.get_unreviewed_mask()[image.get_model_mask()] for image in dataset.images]
    if any(mask.any() for mask in is_marked) and all(mask.all() for mask in is_marked):
        return MIXED_LABELS_DESCRIPTION
    return LABELS_DESCRIPTION


@contextmanager
def open_detections_writer(
    classes: Sequence[str],
    path: Path,
    category_ids: Mapping[str, int] | None = None,
    *,
    force: bool = False,
) -> Iterator[Callable[..., None]]:
    """Yield a function that adds an image or video frame, with a `score` on every box.

    Classes that are not in `category_ids` get unused ids.
    """

    def add_image(
        image: Path | str,
        size: Size,
        detections: Detections,
        frame: int | None,
        groups: Sequence[int] | None = None,
        *,
        ranks: Sequence[int] = (),
    ) -> None:
        fields: dict[str, object] = {} if frame is None else {"frame": frame}
        if detections.review_reason:
            fields["review_reason"] = detections.review_reason
        if muted := detections.muted:
            rows = zip(muted.boxes, muted.labels, _to_shortest_floats(muted.scores), strict=True)
            fields["muted_detections"] = [
                {"category_id": assigned_ids[name], "bbox": _convert_to_bbox(box), "score": score}
                for box, name, score in rows
            ]
        writer.add_image(image, size, **fields)
        extra_fields: list[dict[str, object]] = [
            {"group": group} if group else {} for group in groups or [0] * len(detections)
        ]
        for box_fields, rank in zip(extra_fields, ranks, strict=False):
            box_fields["rank"] = rank
        for box_fields, mask in zip(extra_fields, detections.masks or (), strict=False):
            box_fields |= {"area": mask.pixel_count, **mask.get_measurements()}
            box_fields["segmentation"] = mask.to_rle()
        writer.add_detections(detections, extra_fields)

    assigned_ids = assign_category_ids(classes, category_ids or {})
    with _open_writer(
        path, assigned_ids, DETECTIONS_DESCRIPTION, "detections", force=force
    ) as writer:
        yield add_image


def write_suggestions(
    suggestions: Sequence[Suggestion],
    category_ids: Mapping[str, int],
    path: Path,
    *,
    force: bool = False,
) -> None:
    """Write the images in labelling order. Every box is marked as unreviewed."""
    with _open_writer(
        path, category_ids, SUGGESTIONS_DESCRIPTION, "suggestions", force=force
    ) as writer:
        for suggestion in suggestions:
            writer.add_image(suggestion.picture, read_image_geometry(suggestion.picture).size)
            writer.add_detections(suggestion.found, [{"unreviewed": True}] * len(suggestion.found))


@dataclass
class _CocoWriter:
    """Streams the records to disk, so that memory use is constant."""

    base_directory: Path
    category_ids: Mapping[str, int]
    images_stream: TextIO
    annotations_stream: TextIO
    image_count: int = 0
    box_count: int = 0

    def add_image(self, image: Path | str, size: Size | None, **extra_fields: object) -> None:
        self.image_count += 1
        name = get_relative_path(image, self.base_directory) if isinstance(image, Path) else image
        name = name.encode(errors="replace").decode()  # JSON cannot encode surrogates
        size_fields = {"width": size[0], "height": size[1]} if size else {}
        record = {"id": self.image_count, "file_name": name, **size_fields, **extra_fields}
        self.images_stream.write("," * (self.image_count > 1) + encode_record(record))

    def add_detections(
        self, detections: Detections, extra_fields: Sequence[Mapping[str, object]]
    ) -> None:
        rows = zip(
            detections.boxes,
            detections.labels,
            _to_shortest_floats(detections.scores),
            extra_fields,
            strict=True,
        )
        for box, name, score, fields in rows:
            self.add_box(box, name, iscrowd=0, score=score, **fields)

    def add_box(self, box: NDArray[np.float32], class_name: str, **extra_fields: object) -> None:
        """Add a box to the most recently added image."""
        self.box_count += 1
        bbox = _convert_to_bbox(box)
        record = {
            "id": self.box_count,
            "image_id": self.image_count,
            "category_id": self.category_ids[class_name],
            "bbox": bbox,
            "area": round(bbox[2] * bbox[3], 2),
        }
        self.annotations_stream.write(
            "," * (self.box_count > 1) + encode_record(record | extra_fields)
        )


@contextmanager
def _open_writer(
    path: Path,
    category_ids: Mapping[str, int],
    description: str,
    output_kind: OutputKind,
    *,
    force: bool,
) -> Iterator[_CocoWriter]:
    categories = [{"id": id, "name": name} for name, id in category_ids.items()]
    header = {"info": {"description": description}, "licenses": [], "categories": categories}
    with (
        write_output(path, output_kind, force=force) as temporary_path,
        temporary_path.open("w") as file,
        tempfile.TemporaryFile("w+", dir=temporary_path.parent) as annotations,
    ):
        file.write(encode_record(header).removesuffix("}") + ',"images":[')
        yield _CocoWriter(get_base_directory(path), category_ids, file, annotations)
        file.write('],"annotations":[')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}")


def _convert_to_bbox(box: NDArray[np.float32]) -> list[float]:
    x, y, right, bottom = _to_shortest_floats(box)
    return [x, y, round(right - x, 9), round(bottom - y, 9)]


def encode_record(record: Mapping[str, object]) -> str:
    # Escaped to ASCII, because pycocotools opens files in the encoding of the locale.
    return json.dumps(record, separators=(",", ":"))


def _to_shortest_floats(values: NDArray[np.float32]) -> list[float]:
    """Return the shortest decimals that round-trip to the same float32 values."""
    return [float(str(value)) for value in values.astype(np.float32)]
