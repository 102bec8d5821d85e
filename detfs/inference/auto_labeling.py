"""Combining the user's boxes with a model's detections, and with other label files."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from detfs.data.images import apply_exif_orientation
from detfs.data.merging import concatenate_datasets
from detfs.data.validation_issues import format_count, format_list
from detfs.metrics.iou import compute_pairwise_iou
from detfs.metrics.matching import MATCH_IOU
from detfs.structures import Dataset, Detections, LabeledImage

log = logging.getLogger(__name__)

MIN_DUPLICATE_IOU = 0.95  # formats round coordinates differently


def build_model_labels(results: Iterable[Detections], classes: Sequence[str]) -> Dataset:
    """Convert the `results` for image files to unreviewed labels. Other classes are dropped."""
    labels_by_name = {name: label for label, name in enumerate(classes)}
    images, review_names = [], []
    for result in results:
        if result.error or not isinstance(path := result.source, Path):
            continue
        if result.review_reason:
            review_names.append(path)
        result = result.select_classes(classes)
        labels = np.array([labels_by_name[name] for name in result.labels], np.int64)
        mask = np.ones(len(labels), np.bool_)
        image = LabeledImage(path, path.name, result.image_size, result.boxes, labels, mask)
        images.append(replace(image, incomplete=True, unreviewed=mask, scores=result.scores))
    if review_names:
        log.warning(
            "Check the labels of %s unlike the model's training images: %s.",
            format_count(len(review_names), "image"),
            format_list(review_names),
        )
    return Dataset(images, list(classes), "the model's detections")


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Merge classes by name and images by file. See `merge_labels` for an image's boxes."""
    if len(datasets) == 1:
        return datasets[0]
    dataset = reduce(concatenate_datasets, datasets)
    images: dict[str | int, LabeledImage] = {}
    for index, image in enumerate(dataset.images):
        key = os.path.realpath(image.source) if isinstance(image.source, Path) else index
        images[key] = merge_labels(images[key], image) if key in images else image
    return replace(dataset, images=list(images.values()))


def merge_labels(first: LabeledImage, second: LabeledImage) -> LabeledImage:
    """Unite the boxes of two records of one image. A person's box replaces a model's."""
    first, second = apply_exif_orientation(first), apply_exif_orientation(second)
    first = _remove_superseded_boxes(first, second)
    second = _remove_superseded_boxes(second, first)
    ious = compute_pairwise_iou(second.boxes, first.boxes)
    min_ious = np.where(second.get_model_mask(), MATCH_IOU, MIN_DUPLICATE_IOU)[:, None]
    is_duplicate = (ious > min_ious) & (second.labels[:, None] == first.labels)
    records = first, second.select_boxes(~is_duplicate.any(1))
    rejected = [image.rejected_boxes for image in records if image.rejected_boxes is not None]
    return replace(
        first,
        boxes=np.concatenate([image.boxes for image in records]),
        labels=np.concatenate([image.labels for image in records]),
        ignored=np.concatenate([image.ignored for image in records]),
        unreviewed=np.concatenate([image.get_unreviewed_mask() for image in records]),
        scores=np.concatenate([image.get_scores() for image in records]),
        rejected_boxes=np.concatenate(rejected) if rejected else None,
        incomplete=_is_incomplete(first, second),
    )


def _is_incomplete(*records: LabeledImage) -> bool:
    """A record without a person's boxes does not make the other record incomplete."""
    return all(image.incomplete for image in records) or any(
        image.incomplete and not image.get_model_mask().all() for image in records
    )


def _remove_superseded_boxes(image: LabeledImage, other: LabeledImage) -> LabeledImage:
    """Remove a model's boxes on objects that a person labeled, ignored or rejected in `other`."""
    manual = other.select_boxes(~other.get_model_mask())
    rejected_boxes = other.get_rejected_boxes()
    ious = compute_pairwise_iou(image.boxes, np.concatenate([manual.boxes, rejected_boxes]))
    ioas = compute_pairwise_iou(image.boxes, manual.boxes, is_crowd=True)
    is_inside = (ioas > MATCH_IOU) & (
        (image.labels[:, None] == manual.labels) | (manual.labels < 0)
    )
    is_superseded = (ious > MATCH_IOU).any(1) | is_inside.any(1)
    return image.select_boxes(~(is_superseded & image.get_model_mask()))
