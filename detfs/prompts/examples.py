"""Example boxes for classes that are given by a name or a sketch, from unlabeled images."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from detfs.bundle.model import Model
from detfs.data.class_names import match_classes
from detfs.data.formats.coco import write_coco
from detfs.data.images import apply_exif_orientation, get_image_path, load_image
from detfs.data.paths import collapse_whitespace, normalize_name
from detfs.data.validation_issues import format_count, format_list
from detfs.errors import ConfigError
from detfs.inference.auto_labeling import merge_datasets
from detfs.io.inputs import PathLike
from detfs.metrics.iou import compute_pairwise_iou
from detfs.prompts.doodle.network import load_doodle_network
from detfs.prompts.part_completion import complete_parts
from detfs.prompts.queries import MAX_QUERY_SKETCHES, score_names, score_sketches
from detfs.prompts.region_index import RegionIndex, build_region_index, overlaps_any
from detfs.prompts.segmenter import load_segmenter
from detfs.prompts.siglip import load_siglip
from detfs.prompts.sketch_files import read_sketches
from detfs.structures import Dataset, LabeledImage
from detfs.training.data_loader import open_feature_cache
from detfs.training.loop import track_progress

log = logging.getLogger(__name__)

MAX_IMAGE_COUNT, EXAMPLES_PER_CLASS = 60, 8
BACKGROUND_NAMES = (
    *("background", "ground", "wall", "sky", "water"),
    *("rock", "plant", "person", "light", "texture"),
)
MIN_MATCH_LOGIT = -6.5  # of a name's best region; names of unrelated objects reach about -8
# Of a name's best example. A name that only describes the scene matches no distinct object.
MIN_MATCH_CONFIDENCE = 0.3
NAME_PRIOR_WEIGHT = 0.5  # of a name's mean logit, which is subtracted: rare words score lower
POSTERIOR_WEIGHT, OBJECTNESS_WEIGHT = 2.0, 8.0  # of their logarithms, in a region's score
MAX_SCORE_GAP = 10.0  # below a class's best region
MIN_TIGHTENED_IOU = 0.4  # with the proposal; a mask that is smaller shows only a part


@dataclass(frozen=True)
class Examples:
    dataset: Dataset  # the boxes that were found, each marked as unreviewed
    unmatched_names: list[str]
    labels: Dataset | None = None  # the user's boxes

    def to_supports(self) -> Dataset:
        """Return `labels` and the examples as one dataset to learn from."""
        images = [
            replace(image, ignored=np.zeros_like(image.ignored), unreviewed=None)
            for image in self.dataset.images
        ]
        return self._add_labels(replace(self.dataset, images=images))

    def count_boxes(self) -> list[int]:
        """Return the number of examples of each of `dataset.classes`."""
        counts = Counter(label for image in self.dataset.images for label in image.labels.tolist())
        return [counts[label] for label in range(len(self.dataset.classes))]

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write `labels` and the unreviewed examples as a COCO file, to correct and learn from."""
        write_coco(self._add_labels(self.dataset), Path(path).expanduser(), force=force)

    def _add_labels(self, dataset: Dataset) -> Dataset:
        return dataset if self.labels is None else merge_datasets([self.labels, dataset])


def find_examples(
    model: Model,
    image_paths: Sequence[Path],
    names: Sequence[str] = (),
    sketches: Mapping[str, PathLike] | None = None,
    *,
    labels: Dataset | None = None,
    max_image_count: int = MAX_IMAGE_COUNT,
    examples_per_class: int = EXAMPLES_PER_CLASS,
    sketch_model: PathLike | None = None,
) -> Examples:
    """Find boxes of `names` and `sketches` in a sample of `image_paths`.

    No box overlaps one of `labels`. `sketch_model` is the file of a `DoodleNetwork`.
    """
    sketches = sketches or {}
    classes = _check_class_names([*names, *sketches])
    if min(max_image_count, examples_per_class) < 1:
        raise ConfigError("`max_images` and `shots` must be at least 1.")
    drawings = [
        read_sketches(Path(path).expanduser(), max_count=MAX_QUERY_SKETCHES)
        for path in sketches.values()
    ]
    encoder, network = load_siglip(model.runtime.device), None
    if sketch_model is not None:
        network = load_doodle_network(Path(sketch_model).expanduser(), width=encoder.width)
    paths = _sample_paths(image_paths, max_image_count, model.settings.seed)
    model = replace(model, cache=model.cache or open_feature_cache(model.settings))
    index = build_region_index(model, encoder, paths, network)

    columns = [score_sketches(index, encoder, pixels, network)[:, None] for pixels in drawings]
    known_names = [*model.classes, *(labels.classes if labels else ()), *BACKGROUND_NAMES]
    matches = zip(known_names, match_classes(known_names, classes), strict=True)
    rivals = [name for name, match in matches if match is None]
    name_logits = score_names(index, encoder, [*classes[: len(names)], *rivals])
    logits = torch.cat([name_logits[:, : len(names)], *columns, name_logits[:, len(names) :]], 1)
    is_available = ~_find_labeled_regions(index, labels)
    regions, scores = select_examples(index, logits, len(classes), is_available, examples_per_class)

    regions_by_name = {name: rows for name, rows in zip(classes, regions, strict=True) if rows}
    unmatched_names = [name for name in classes if name not in regions_by_name]
    if unmatched_names:
        log.warning(
            "Nothing in %s matches %s. Try a more common word, or label a few boxes.",
            format_count(len(index.paths), "image"),
            format_list(map(repr, unmatched_names), 30),
        )
    if example_names := {row: name for name, rows in regions_by_name.items() for row in rows}:
        completed = replace(index, boxes=complete_parts(model, index, example_names))
        is_labeled = _find_labeled_regions(completed, labels)
        index = replace(index, boxes=index.boxes.where(is_labeled[:, None], completed.boxes))
    # Two parts may have become the same object.
    regions = [
        index.select_distinct_regions(torch.tensor(rows), len(rows))
        for rows in regions_by_name.values()
    ]
    images = _build_images(model, index, regions, scores)
    return Examples(Dataset(images, list(regions_by_name), "the examples"), unmatched_names, labels)


def select_examples(
    index: RegionIndex, logits: Tensor, class_count: int, is_available: Tensor, max_count: int
) -> tuple[list[list[int]], Tensor]:
    """Return the regions of each class, and the (R,) confidence in each region's class.

    The first `class_count` columns of the (R, K) `logits` are the classes, and the rest rivals.
    """
    centered = logits - NAME_PRIOR_WEIGHT * logits.mean(0)
    evidence, labels = centered[:, :class_count].max(1)
    log_posterior = evidence - centered.logsumexp(1)
    scores = evidence + POSTERIOR_WEIGHT * log_posterior + OBJECTNESS_WEIGHT * index.log_objectness
    confidences = (log_posterior + index.log_objectness).exp().clamp(0.001, 0.999)
    ranking, regions = scores.argsort(descending=True, stable=True), []
    for label in range(class_count):
        rows, selected = ranking[(is_available & (labels == label))[ranking]], []
        if len(rows) and logits[rows, label].max() >= MIN_MATCH_LOGIT:
            rows = rows[scores[rows] >= scores[rows[0]] - MAX_SCORE_GAP]
            selected = index.select_distinct_regions(rows, max_count)
        regions.append(selected if (confidences[selected] >= MIN_MATCH_CONFIDENCE).any() else [])
    return regions, confidences


def _check_class_names(names: Sequence[str]) -> list[str]:
    keys = list(map(normalize_name, names))
    if not keys or not all(keys) or len(set(keys)) < len(keys):
        raise ConfigError(
            f"Invalid class names {list(names)}: `names` and `sketches` need at least one, and "
            "none may be empty or repeated."
        )
    return list(map(collapse_whitespace, names))


def _sample_paths(paths: Sequence[Path], max_count: int, seed: int) -> list[Path]:
    if len(paths) > max_count:
        log.info("Looking for examples in %d of the %s images.", max_count, f"{len(paths):,}")
    indices = np.random.default_rng(seed).permutation(len(paths))[:max_count]
    return [paths[index] for index in sorted(indices.tolist())]


def _find_labeled_regions(index: RegionIndex, labels: Dataset | None) -> Tensor:
    """Mask the regions that are mostly inside a box of the user's, or mostly cover one."""
    is_labeled = torch.zeros(len(index.boxes), dtype=torch.bool)
    image_indices = {os.path.realpath(path): row for row, path in enumerate(index.paths)}
    for image in labels.images if labels else ():
        if (
            image_index := image_indices.get(os.path.realpath(get_image_path(image) or ""))
        ) is None:
            continue
        image, rows = apply_exif_orientation(image), index.image_indices == image_index
        pair = index.boxes[rows].numpy(), image.boxes[~image.get_unreviewed_mask()]
        is_labeled[rows] = torch.from_numpy(overlaps_any(*pair))
    return is_labeled


def _build_images(
    model: Model, index: RegionIndex, regions: Sequence[Sequence[int]], scores: Tensor
) -> list[LabeledImage]:
    """Group the `regions` of each class by image, and fit their boxes to SAM's masks."""
    rows = np.array([region for group in regions for region in group], np.int64)
    labels = np.repeat(np.arange(len(regions)), [len(group) for group in regions])
    image_indices, images = index.image_indices.numpy()[rows], []
    for image_index in track_progress(np.unique(image_indices).tolist(), "fitting boxes"):
        is_member, path = image_indices == image_index, index.paths[image_index]
        boxes = index.boxes.numpy()[rows[is_member]]
        masks = load_segmenter(model.runtime.device).segment_boxes(load_image(path), boxes)
        fitted = np.array([mask.box for mask in masks], np.float32)
        is_plausible = compute_pairwise_iou(boxes, fitted).diagonal() >= MIN_TIGHTENED_IOU
        is_unreviewed = np.ones(len(boxes), np.bool_)
        image = LabeledImage(
            path,
            path.name,
            masks[0].image_size,
            np.where(is_plausible[:, None], fitted, boxes),
            labels[is_member],
            ignored=is_unreviewed,
            incomplete=True,
            unreviewed=is_unreviewed,
            scores=scores.numpy()[rows[is_member]],
        )
        images.append(image)
    return images
