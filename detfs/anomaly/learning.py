"""Learning good parts: the memory bank from one backbone pass per image, and its threshold."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detfs.anomaly.coreset import CoresetBuilder, create_empty_bank
from detfs.anomaly.generated_defects import compute_defect_distances
from detfs.anomaly.threshold import choose_max_distance, find_outliers
from detfs.bundle.model import Model
from detfs.data.images import load_labeled_image
from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size
from detfs.data.validation_issues import format_count, format_list
from detfs.inference.anomalies import is_finest_tile
from detfs.inference.image_check import MAX_IMAGES, compute_descriptor
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.image_statistics import ImageDescriptor, extend_statistics
from detfs.structures import Dataset
from detfs.training.loop import track_progress

log = logging.getLogger(__name__)

MAX_BUFFERED_TOKENS = 32_768  # of the first images, to which the subspace is fitted
MIN_RELIABLE_IMAGE_COUNT = 10
# Defects are generated on a tile of each of the first images, until one of these limits is reached.
GENERATED_TOKEN_COUNT = 2500
MAX_GENERATED_TILE_COUNT = 4


class _GoodImage(NamedTuple):
    name: str
    checksum: int
    tokens: Tensor  # (T, D)
    tile: Pixels  # the middle one of its finest tiles, not enhanced


@torch.no_grad()
def learn_good_parts(model: Model, good: Dataset, *, extends_statistics: bool) -> Model:
    """Return a copy of `model` whose memory bank also covers the images of `good`.

    An existing bank keeps its threshold unless the new images outnumber its own. Additions are
    usually false rejects, whose distances would raise the threshold. `extends_statistics` also
    adds the images to those of the image-level check.
    """
    bank = model.memory_bank
    previous_count = 0 if bank is None else len(bank.checksums)
    descriptors: list[ImageDescriptor] = []
    images = _iter_new_images(model, good, descriptors if extends_statistics else None)
    buffer: list[_GoodImage] = []
    if bank is None:
        for image in images:
            buffer.append(image)
            if sum(len(buffered.tokens) for buffered in buffer) >= MAX_BUFFERED_TOKENS:
                break
        block_count = len(set(model.settings.backbone.blocks))
        bank = create_empty_bank([image.tokens for image in buffer], block_count=block_count)
    builder, names, tiles = CoresetBuilder(bank), [], list[Pixels]()
    for image in chain(buffer, images):
        builder.add_image(image.tokens, image.checksum)
        names.append(image.name)
        token_count = sum(tile[::PATCH, ::PATCH, 0].size for tile in tiles)
        if token_count < GENERATED_TOKEN_COUNT and len(tiles) < MAX_GENERATED_TILE_COUNT:
            tiles.append(image.tile)
    model = replace(model, image_statistics=extend_statistics(model.image_statistics, descriptors))
    if not names:
        log.info("The model has already learned every image of `good`.")
        return model
    if model.classes and len(builder.bank.checksums) == 1:
        log.warning(
            "One good image cannot show how good parts vary, so the model reports only its "
            "classes. Pass %d or more to detect other defects too.",
            MIN_RELIABLE_IMAGE_COUNT,
        )
        return model

    chooses_threshold = len(names) > previous_count
    distances = builder.compute_held_out_distances(fits_baseline=chooses_threshold)
    if chooses_threshold:
        defect_distances = compute_defect_distances(model, builder, tiles) if names[1:] else []
        max_distance = choose_max_distance(
            distances, defect_distances, has_classes=bool(model.classes)
        )
        _report_threshold(len(names), is_replacement=previous_count > 0)
        _report_outliers(names, find_outliers(distances).tolist())
    else:
        max_distance = float(bank.max_distance)
        _report_outliers(names, find_outliers(distances, reference=max_distance).tolist())
    return replace(model, memory_bank=builder.build_bank(max_distance))


def _iter_new_images(
    model: Model, good: Dataset, descriptors: list[ImageDescriptor] | None
) -> Iterator[_GoodImage]:
    """Yield images in a random order, and append the first ones' descriptors to `descriptors`.

    A duplicate is skipped, because its distance to the other images would not be a held-out one.
    """
    checksums = set() if model.memory_bank is None else set(model.memory_bank.checksums.tolist())
    order = np.random.default_rng(model.settings.seed).permutation(len(good.images))
    for index in track_progress(order.tolist(), "good parts"):
        pixels = load_labeled_image(good.images[index])[0]
        if (checksum := zlib.crc32(pixels.tobytes())) in checksums:
            continue
        checksums.add(checksum)
        tiles = model.scale.compute_tiles(get_image_size(pixels))
        finest_tiles = list(filter(is_finest_tile, tiles))
        inputs = (model.enhance_image(tile.crop_tile(pixels)) for tile in finest_tiles)
        tokens = torch.cat([model.extract_features(tile).tokens.flatten(0, 2) for tile in inputs])
        if descriptors is not None and len(descriptors) < MAX_IMAGES:
            descriptors.append(compute_descriptor(model, pixels, None if tiles[1:] else tokens))
        tile = finest_tiles[len(finest_tiles) // 2].crop_tile(pixels)
        yield _GoodImage(good.images[index].name, checksum, tokens.to(model.runtime.device), tile)


def _report_threshold(image_count: int, *, is_replacement: bool) -> None:
    if image_count < MIN_RELIABLE_IMAGE_COUNT:
        log.warning(
            "With %s, the anomaly threshold is a guess, and many defects may pass. Learn from %d "
            "or more different good parts, or set it with `detfs calibrate`.",
            *(format_count(image_count, "good image"), MIN_RELIABLE_IMAGE_COUNT),
        )
    elif is_replacement:
        log.warning(
            "Most of the good images are new, so the anomaly threshold was chosen again, from "
            "them. If it was calibrated, repeat `detfs calibrate`."
        )


def _report_outliers(names: Sequence[str], is_outlier: Sequence[bool]) -> None:
    if outlier_names := sorted(compress(names, is_outlier)):
        log.warning(
            "These good images are far from all the others: %s. If one shows a defect, remove it "
            "and learn again, because the model passes whatever resembles a good image.",
            format_list(outlier_names, 10),
        )
