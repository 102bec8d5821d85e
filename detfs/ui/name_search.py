"""Suggesting boxes for a class from its name, in images that the user has not labeled."""

from pathlib import Path

from detfs.bundle.model import Model
from detfs.data.images import apply_exif_orientation
from detfs.data.validation_issues import format_count
from detfs.errors import DatasetError
from detfs.ui.annotations import BoxAnnotation, round_box
from detfs.ui.label_store import AnnotationEdit, LabelStore


def suggest_named_boxes(label_store: LabelStore, model: Model, class_name: str) -> str:
    """Store the best matches of `class_name` as unreviewed boxes, and return a summary."""
    from detfs.prompts.examples import find_examples

    def is_untouched(name: str) -> bool:
        image = label_store.labels.images.get(name)
        return image is None or image.state == "untouched"

    names = {path: name for name, path in label_store.image_paths.items() if is_untouched(name)}
    if not names:
        raise DatasetError("Every image has labels. Add images, or draw the boxes.")
    edits = {}
    dataset = find_examples(model, list(names), names=[class_name], labels=None).dataset
    for image in map(apply_exif_orientation, dataset.images):
        boxes = (BoxAnnotation(round_box(box), "unreviewed", class_name) for box in image.boxes)
        if isinstance(image.source, Path) and is_untouched(name := names[image.source]):
            edits[name] = AnnotationEdit(add=tuple(boxes))
    if not edits:
        return f"Nothing resembles {class_name!r}. Draw a box instead."
    label_store.apply_edits(edits)
    box_count = sum(len(edit.add) for edit in edits.values())
    return f"{class_name}: {box_count} to review, in {format_count(len(edits), 'image')}."
