"""Distillation: training a small convolutional student on a detector's own detections."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from detfs.bundle.gpu_memory import translate_memory_errors
from detfs.bundle.input_scale import InputScale, read_image_size
from detfs.bundle.model import Model, build_model
from detfs.data.augmentation import AllowedFlips, MosaicAugmentation, MosaicTarget
from detfs.data.images import load_labeled_image
from detfs.data.resizing import get_image_size
from detfs.data.tiling import MAX_TILE_TOKENS
from detfs.data.validation_issues import format_list
from detfs.errors import ConfigError, DatasetError
from detfs.export import teacher_labels
from detfs.inference.image_check import extend_image_statistics
from detfs.inference.postprocessing import detect_objects
from detfs.metrics.calibration import ClassCalibration, fit_validation_calibration
from detfs.metrics.matching import match_dataset
from detfs.modeling.backbones.frozen_vit import PATCH, Features
from detfs.modeling.backbones.resnet import load_imagenet_weights
from detfs.modeling.student import STUDENT_STAGES, StudentNetwork
from detfs.modeling.targets import Targets
from detfs.settings import (
    MIN_TOKEN_COUNT,
    TARGET_KEY,
    BackboneSettings,
    ComponentSettings,
)
from detfs.structures import Dataset, Detections, LabeledImage
from detfs.training.fingerprinting import add_fingerprints
from detfs.training.loop import optimize_parameters, track_progress
from detfs.training.losses import build_targets
from detfs.training.run_log import start_run

log = logging.getLogger(__name__)

STUDENT_CHANNELS = 64
MIN_RECALL = 0.5  # of the teacher's detections of a class; a lower one is reported
MIN_OBJECT_SIDE = 24  # input pixels that the smaller objects should span
MIN_STUDENT_TOKENS = 18 * 18
MIN_MOSAIC_SIZE, MAX_MOSAIC_SIZE = 256, 448
MIN_CONTEXT_SIDE = 64  # input pixels around a mosaic's target
BATCH_SIZE = 8
HEAD_LEARNING_RATE, EXTRACTOR_LEARNING_RATE = 4e-3, 1e-3
BACKGROUND_FRACTION = 0.25  # of the mosaics' cells, which are cropped at random positions


@translate_memory_errors()
def distill_model(
    teacher: Model,
    paths: Sequence[Path],
    *,
    steps: int,
    tokens: int | None,
    backbone: str,
    backbone_directory: str | None,
) -> Model:
    """See `Detector.distill` for the arguments."""
    _check_arguments(teacher, steps, tokens)
    student = build_student(teacher, backbone, backbone_directory)
    rng = np.random.default_rng(teacher.settings.seed)
    order = rng.permutation(len(paths)).tolist()
    images = teacher_labels.label_images(teacher, [paths[index] for index in order])
    supports = teacher_labels.label_supports(teacher)
    accepted = [teacher_labels.select_accepted_boxes(teacher, image) for image in images]
    _check_classes(teacher, [*accepted, *supports])
    flips = teacher_labels.find_allowed_flips(teacher, images)

    scale = choose_student_scale(teacher.scale, accepted) if tokens is None else InputScale(tokens)
    size = read_image_size(images[0])
    support_scale = InputScale(
        MAX_TILE_TOKENS, _compute_zoom(scale, size) / _compute_zoom(teacher.scale, size)
    )
    tiles = [tile for image in images for tile in teacher_labels.crop_tiles(image, scale)]
    tiles += [tile for crop in supports for tile in teacher_labels.crop_tiles(crop, support_scale)]
    student = replace(student, scale=scale)
    with start_run(student, "distill", steps=steps):
        _train_student(student, tiles, flips, steps, rng)

    dataset = Dataset(images, teacher.classes)
    student = add_fingerprints(extend_image_statistics(student, dataset), dataset)
    provenance = teacher.provenance.add_run(
        "distill", student.settings, steps=steps, image_count=len(images)
    )
    calibrations = _calibrate_on_teacher(student, teacher, tiles)
    return replace(student, provenance=provenance, calibrations=calibrations)


def _check_arguments(teacher: Model, steps: int, tokens: int | None) -> None:
    if steps < 1:
        raise ConfigError(f"`steps` must be at least 1, not {steps}.")
    if tokens is not None and not MIN_TOKEN_COUNT <= tokens <= 100_000:
        raise ConfigError(f"`tokens` must be from {MIN_TOKEN_COUNT} to 100000, not {tokens}.")
    if teacher.detects_anomalies:
        raise ConfigError(
            "The model has an anomaly check, which a student cannot learn: it would pass parts "
            "that the model fails. To distill only the classes, set predict.anomalies=false."
        )


def _check_classes(teacher: Model, images: list[LabeledImage]) -> None:
    box_counts = Dataset(images, teacher.classes).count_boxes_per_class()
    if names := [name for name, n in zip(teacher.classes, box_counts, strict=True) if not n]:
        raise DatasetError(
            f"The teacher finds no {format_list(names)} in these images and has no supports of "
            "them, so the student would never detect them. Add images that contain them, or "
            "remove them with `detfs classes`."
        )


def build_student(teacher: Model, backbone: str, directory: str | None) -> Model:
    """An untrained student with ImageNet weights, and the classes and the rules of `teacher`."""
    settings = replace(
        teacher.settings,
        backbone=BackboneSettings(backbone, directory, True, list(STUDENT_STAGES)),
        network=replace(
            teacher.settings.network,
            student=True,
            map_channels=STUDENT_CHANNELS,
            modes=1,
            deformable=False,
        ),
        components=ComponentSettings(*({TARGET_KEY: None} for _ in range(3))),
    )
    student = build_model(settings, device=str(teacher.runtime.device))
    network = cast(StudentNetwork, student.network)
    load_imagenet_weights(network.extractor, backbone, STUDENT_STAGES, directory)
    network.reset_classes(class_count=len(teacher.classes), background_count=0)
    generator = torch.Generator().manual_seed(settings.seed)
    modes = torch.randn(network.classifier.representatives.shape, generator=generator)
    modes = F.normalize(modes, dim=-1).to(student.runtime.device)
    shot_counts = torch.tensor(teacher.get_shot_counts(), device=modes.device)
    network.classifier.set_classes(modes, modes.any(-1), shot_counts)
    return replace(
        student,
        classes=list(teacher.classes),
        category_ids=teacher.category_ids,
        rules=teacher.rules,
        preset_settings=teacher.preset_settings,
        replay_buffer=teacher.replay_buffer.drop_crops(),
    )


def _compute_zoom(scale: InputScale, size: tuple[int, int]) -> float:
    return scale.zoom or PATCH * math.sqrt(scale.tokens / math.prod(size))


def choose_student_scale(scale: InputScale, images: Sequence[LabeledImage]) -> InputScale:
    """Shrink the teacher's `scale` until the smaller objects span MIN_OBJECT_SIDE pixels."""
    sides = [
        math.sqrt(np.prod(box[2:] - box[:2])) * _compute_zoom(scale, read_image_size(image))
        for image in images
        for box in image.boxes
    ]
    factor = min(1, MIN_OBJECT_SIDE / float(np.quantile(sides, 0.25))) if sides else 1
    if scale.zoom is not None:
        return replace(scale, zoom=max(0.01, scale.zoom * factor))
    min_tokens = min(scale.tokens, MIN_STUDENT_TOKENS)
    return replace(scale, tokens=max(min_tokens, round(scale.tokens * factor**2)))


def _build_mosaic_targets(
    tiles: Sequence[LabeledImage], rng: np.random.Generator
) -> list[MosaicTarget]:
    """Sample each box by its score, and rare classes more often. Add one random box per tile."""
    class_totals = np.bincount(
        np.concatenate([tile.labels for tile in tiles]),
        np.concatenate([tile.get_scores() ** 2 for tile in tiles]),
    )
    background_weight = BACKGROUND_FRACTION * np.sqrt(class_totals).sum() / len(tiles)
    targets = []
    for index, tile in enumerate(tiles):
        size = get_image_size(load_labeled_image(tile)[0])
        weights = (1 - BACKGROUND_FRACTION) * tile.get_scores() ** 2
        weights = np.append(weights / np.sqrt(class_totals[tile.labels]), background_weight)
        corners = np.vstack([tile.boxes, np.tile(rng.random(2) * size, 2)]).reshape(-1, 2, 2)
        centers, sizes = corners.mean(1), corners[:, 1] - corners[:, 0]
        half_sizes = sizes.clip(MIN_CONTEXT_SIDE) / 2
        low, high = centers - half_sizes, centers + half_sizes
        boxes = np.hstack([low, high])
        boxes = boxes.clip(0, size * 2).astype(np.float32)
        targets += [
            MosaicTarget(index, *pair) for pair in zip(boxes, weights.tolist(), strict=True)
        ]
    return targets


def _iter_batches(
    tiles: Sequence[LabeledImage], flips: AllowedFlips, rng: np.random.Generator
) -> Iterator[tuple[Tensor, Targets, Tensor]]:
    """Yield the pixels, the targets and the (B, N) scores of random mosaics, without end."""
    boxes = np.concatenate([tile.boxes for tile in tiles])
    labels = np.concatenate([tile.labels for tile in tiles])
    scores = np.concatenate([tile.get_scores() for tile in tiles])
    long_side = np.quantile(
        (boxes[:, 2:] - boxes[:, :2]).max(1), 0.9, weights=scores, method="inverted_cdf"
    )
    augmentation = MosaicAugmentation(
        [load_labeled_image(tile)[0] for tile in tiles],
        _build_mosaic_targets(tiles, rng),
        size=int(np.clip(32 * math.ceil(long_side / 32), MIN_MOSAIC_SIZE, MAX_MOSAIC_SIZE)),
        allowed_flips=flips,
    )
    # A mosaic retains only labels, so these are each box's index into `labels` and `scores`.
    offsets = np.cumsum([0, *(len(tile.labels) for tile in tiles)])
    indexed_tiles = [
        replace(tile, labels=offset + np.arange(len(tile.labels)))
        for tile, offset in zip(tiles, offsets, strict=False)
    ]
    while True:
        pixels, layouts = zip(
            *(augmentation.sample_mosaic(rng) for _ in range(BATCH_SIZE)), strict=True
        )
        mosaics = [layout.transform_labels(indexed_tiles) for layout in layouts]
        targets = build_targets([replace(m, labels=labels[m.labels]) for m in mosaics], 1)
        rows = [torch.from_numpy(scores[mosaic.labels]) for mosaic in mosaics]
        padded_scores = pad_sequence([*rows, torch.zeros(1)], batch_first=True)[:-1]
        yield torch.from_numpy(np.stack(pixels)), targets, padded_scores


def _train_student(
    student: Model,
    tiles: Sequence[LabeledImage],
    flips: AllowedFlips,
    steps: int,
    rng: np.random.Generator,
) -> None:
    network, device = cast(StudentNetwork, student.network), student.runtime.device

    def compute_losses(batch: tuple[Tensor, Targets, Tensor]) -> dict[str, Tensor]:
        pixels, targets, scores = batch
        features: Features = student.backbone(pixels).to(device)
        return network.compute_losses(features, targets.to(device), scores.to(device))

    head_parameters = network.get_localization_parameters() + network.get_class_parameters()
    extractor_parameters = [p for p in network.extractor.parameters() if p.requires_grad]
    network.train()
    optimize_parameters(
        [(head_parameters, HEAD_LEARNING_RATE), (extractor_parameters, EXTRACTOR_LEARNING_RATE)],
        _iter_batches(tiles, flips, rng),
        compute_losses,
        steps=steps,
        runtime=student.runtime,
        name="distill",
        log_dir=student.settings.log_dir,
    )
    network.fold_batch_norms()


def _calibrate_on_teacher(
    student: Model, teacher: Model, tiles: Sequence[LabeledImage]
) -> dict[str, ClassCalibration]:
    """Select the thresholds at which `student` agrees best with the thresholded `teacher`."""
    results = []
    for tile in track_progress(tiles, "calibrating"):
        (raw,) = detect_objects(student, student.extract_features(load_labeled_image(tile)[0]))
        names = [student.classes[label] for label in raw.labels.tolist()]
        results.append(Detections(raw.boxes.numpy(), raw.scores.numpy(), names))
    accepted = [teacher_labels.select_accepted_boxes(teacher, tile) for tile in tiles]
    matches = match_dataset(Dataset(accepted, student.classes), results, student.classes)
    calibrations, missed_names = {}, []
    for name, curve in matches.compute_curves().items():
        calibration, recall = fit_validation_calibration(curve, ClassCalibration(), None)
        calibrations[name] = replace(calibration, source="teacher")
        if recall < MIN_RECALL:
            missed_names.append(name)
    if missed_names:
        log.warning(
            "The student misses most of the teacher's detections of %s, even in its training "
            "images. Raise `steps` or `tokens`.",
            format_list(missed_names),
        )
    return calibrations
