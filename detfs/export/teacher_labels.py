"""A teacher's detections on unlabeled images and on its supports, as a student's training tiles."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detfs.bundle.input_scale import InputScale
from detfs.bundle.model import Model
from detfs.data.augmentation import AllowedFlips
from detfs.data.image_geometry import has_positive_area
from detfs.data.images import load_image, load_labeled_image
from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size
from detfs.data.tiling import MAX_TILE_TOKENS, Tile
from detfs.data.validation_issues import format_count, format_list
from detfs.errors import DatasetError, ImageError
from detfs.inference.predictor import PredictOptions, predict_images
from detfs.metrics.iou import compute_pairwise_iou
from detfs.metrics.matching import MATCH_IOU
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.structures import Detections, LabeledImage
from detfs.training.loop import track_progress

log = logging.getLogger(__name__)

MIN_TEACHER_SCORE = 0.05  # Detections below a threshold still teach the ranking.
MAX_TEACHER_TOKENS = 1000 * 768  # over all images; it bounds the time and the memory


def _detect_objects(teacher: Model, images: Iterable[Pixels]) -> Iterator[Detections]:
    options = PredictOptions(threshold=min(MIN_TEACHER_SCORE, float(teacher.thresholds.min())))
    return predict_images(teacher, images, options, prefetch=True)


def _build_labels(source: Path | Pixels, name: str, detections: Detections) -> LabeledImage:
    labels, ignored = detections.class_id.astype(np.int64), np.zeros(len(detections), np.bool_)
    return LabeledImage(
        source, name, None, detections.boxes, labels, ignored, scores=detections.scores
    )


def select_accepted_boxes(teacher: Model, image: LabeledImage) -> LabeledImage:
    """Keep the boxes that reach the thresholds of `teacher`."""
    return image.select_boxes(image.get_scores() >= teacher.thresholds.numpy()[image.labels])


def label_images(teacher: Model, paths: Sequence[Path]) -> list[LabeledImage]:
    """Label the first of `paths` that fit MAX_TEACHER_TOKENS, except those sent to review."""
    sizes: list[tuple[Path, tuple[int, int]]] = []

    def iter_pixels() -> Iterator[Pixels]:
        token_count = 0.0
        for index, path in enumerate(track_progress(paths, "labeling")):
            if token_count >= MAX_TEACHER_TOKENS:
                log.info("Labeled a random sample of %d of the %d images.", index, len(paths))
                return
            try:
                pixels = load_image(path)
            except ImageError as error:
                log.warning("An image was excluded from distillation. %s", error)
                continue
            sizes.append((path, size := get_image_size(pixels)))
            tiles = teacher.scale.compute_tiles(size)
            token_count += sum(math.prod(tile.input_size) for tile in tiles) / PATCH**2
            yield pixels

    images, review_paths = [], []
    for index, detections in enumerate(_detect_objects(teacher, iter_pixels())):
        path, size = sizes[index]
        if detections.review_reason:
            review_paths.append(path)
        else:
            images.append(replace(_build_labels(path, path.name, detections), size=size))
    if review_paths:
        log.warning(
            "Excluded %s that the teacher sends to review: %s.",
            format_count(len(review_paths), "image"),
            format_list(review_paths),
        )
    if not images:
        raise DatasetError(
            "There is no image to distill on. Pass readable images that are like the teacher's "
            "training images."
        )
    return images


def label_supports(teacher: Model) -> list[LabeledImage]:
    """Return the replay crops, at the teacher's scale. A support replaces the detections on it."""
    teacher.replay_buffer.warn_if_crops_missing("the student does not learn from the supports")
    crops = [
        crop.to_labeled_image(teacher.classes.index(crop.name)).select_boxes([0])
        for crop in teacher.replay_buffer.crops
    ]
    unscaled = replace(teacher, scale=InputScale(MAX_TILE_TOKENS, zoom=1), enhancer=None)
    pixels = (load_labeled_image(crop)[0] for crop in track_progress(crops, "labeling supports"))
    images = []
    for crop, detections in zip(crops, _detect_objects(unscaled, pixels), strict=True):
        iou = compute_pairwise_iou(detections.boxes, crop.boxes)[:, 0]
        others = _build_labels(crop.source, crop.name, detections).select_boxes(iou < MATCH_IOU)
        images.append(
            replace(
                crop,
                boxes=np.concatenate([crop.boxes, others.boxes]),
                labels=np.concatenate([crop.labels, others.labels]),
                ignored=np.concatenate([crop.ignored, others.ignored]),
                scores=np.concatenate([np.ones(1, np.float32), others.get_scores()]),
            )
        )
    return images


def crop_tiles(image: LabeledImage, scale: InputScale) -> Iterator[LabeledImage]:
    """Yield each tile of `image` at `scale`, with the boxes that intersect it in input pixels."""
    pixels = load_labeled_image(image)[0]
    for tile in scale.compute_tiles(get_image_size(pixels)):
        yield _crop_labeled_tile(image, pixels, tile)


def _crop_labeled_tile(image: LabeledImage, pixels: Pixels, tile: Tile) -> LabeledImage:
    boxes = tile.to_input_coordinates(image.boxes)
    clipped = boxes.clip(0, tile.input_size * 2).astype(np.float32)
    is_truncated = np.abs(boxes - clipped).max(1, initial=0) > 1
    labeled = replace(
        image, source=tile.crop_tile(pixels), size=None, boxes=clipped, ignored=is_truncated
    )
    return labeled.select_boxes(has_positive_area(clipped))


def find_allowed_flips(teacher: Model, images: Sequence[LabeledImage]) -> AllowedFlips:
    """Allow each flip unless `teacher` gives most flipped objects of a class another label."""
    accepted = [select_accepted_boxes(teacher, image) for image in images]
    sample = list(
        dict.fromkeys(
            max(accepted, key=lambda image: image.get_scores()[image.labels == label].sum())
            for label in range(len(teacher.classes))
        )
    )

    def preserves_labels(matrix: list[list[int]]) -> bool:
        votes: Counter[int] = Counter()
        for image in sample:
            pixels, boxes = _flip_image(image, np.array(matrix))
            (detections,) = _detect_objects(teacher, [pixels])
            is_match = compute_pairwise_iou(boxes, detections.boxes) >= MATCH_IOU
            for label, matches in zip(image.labels.tolist(), is_match, strict=True):
                if matches.any():  # The first match has the highest score.
                    votes[label] += 1 if detections.class_id[matches.argmax()] == label else -1
        return all(vote >= 0 for vote in votes.values())

    horizontal, vertical = preserves_labels([[-1, 0], [0, 1]]), preserves_labels([[1, 0], [0, -1]])
    diagonal = horizontal and vertical and preserves_labels([[0, 1], [1, 0]])
    return AllowedFlips(horizontal, vertical, diagonal)


def _flip_image(image: LabeledImage, matrix: np.ndarray) -> tuple[Pixels, np.ndarray]:
    """Apply a (2, 2) reflection `matrix` of x and y to the pixels and the boxes of `image`."""
    pixels = load_labeled_image(image)[0]
    corners = image.boxes.reshape(-1, 2, 2) @ matrix.T - np.minimum(
        matrix @ get_image_size(pixels), 0
    )
    pixels = pixels[:: matrix[1, 1], :: matrix[0, 0]] if matrix[0, 0] else pixels.swapaxes(0, 1)
    return np.ascontiguousarray(pixels), np.sort(corners, axis=1).reshape(-1, 4)
