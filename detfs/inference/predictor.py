"""Tiled, batched prediction on a stream of images."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detfs.bundle.gpu_memory import run_in_fitting_batches
from detfs.bundle.model import Model
from detfs.data.resizing import get_image_size
from detfs.data.tiling import Tile
from detfs.inference.anomalies import Map, add_anomalies, is_finest_tile, stitch_maps
from detfs.inference.image_check import check_image, get_image_tokens
from detfs.inference.open_set import apply_open_set_margin, find_unknown_objects, get_box_embeddings
from detfs.inference.postprocessing import (
    find_muted_detections,
    generate_proposals,
    postprocess_detections,
)
from detfs.inference.thread_pool import map_parallel
from detfs.inference.verdicts import Region
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.faster_rcnn import Candidates
from detfs.modeling.nms import DetectionTensors
from detfs.modeling.vision_ops import find_nms_indices
from detfs.structures import UNKNOWN, Detections

MIN_PARALLEL_IMAGES = 8  # with fewer, starting worker threads costs more than it saves


@dataclass(frozen=True)
class TileProposals:
    """The proposals in one tile of an image."""

    image_index: int  # in the input stream
    tile: Tile
    proposals: list[Candidates]  # of each network
    review_reason: str | None = None  # set only for the tile that covers the whole image
    anomaly_map: Map | None = None  # set only for the finest tiles, by a model with that check


@dataclass(frozen=True)
class PredictOptions:
    """The options that apply to every image of one call."""

    threshold: float | None = None  # overrides the per-class thresholds
    unknown: bool = False
    anomalies: bool = False  # also run the anomaly check, if the model has one
    region: Region | None = None  # restricts the anomaly check


class TileDetections(NamedTuple):
    """The detections that are assigned to one tile, in image coordinates."""

    detections: DetectionTensors
    embeddings: Tensor | None
    muted: DetectionTensors  # down-weighted by the OOD check, at their original scores
    classes: tuple[str, ...]  # every label that the options allow
    tile_proposals: TileProposals
    features: Features | None = None  # retained only to embed anomalous regions


class _TileInput(NamedTuple):
    pixels: NDArray[np.uint8]
    image_index: int
    tile: Tile
    image: NDArray[np.uint8] | None  # the original; set only for the last, full-image tile


def predict_images(
    model: Model, images: Iterable[NDArray[np.uint8]], options: PredictOptions, *, prefetch: bool
) -> Iterator[Detections]:
    """Yield the detections of each image, in input order."""

    def process_tile(tile_proposals: TileProposals, features: Features) -> TileDetections:
        tile_detections = postprocess_tile(model, tile_proposals, options)
        is_last_tile = tile_proposals.tile.object_size_range[1] == math.inf
        if options.unknown and model.detects_anomalies and is_last_tile:
            return tile_detections._replace(features=features)
        return tile_detections

    image_results = map_tiles(
        model, images, process_tile, prefetch=prefetch, propose=bool(model.classes)
    )
    return (postprocess_image(model, tiles, options) for tiles in image_results)


def map_tiles[Result](
    model: Model,
    images: Iterable[NDArray[np.uint8]],
    process_tile: Callable[[TileProposals, Features], Result],
    *,
    prefetch: bool,
    propose: bool = True,
) -> Iterator[list[Result]]:
    """Yield the results of `process_tile` for the tiles of each image, in constant memory.

    Without `prefetch`, an image's results are yielded before the next image is read.
    Without `propose`, the networks do not run, and every tile has an empty list of proposals.
    """
    process_batch = partial(
        run_in_fitting_batches, partial(_process_batch, model, process_tile, propose=propose)
    )
    batch_size = model.runtime.batch_size
    tile_inputs = (
        _iter_tile_inputs(model, image_index, pixels) for image_index, pixels in enumerate(images)
    )
    if prefetch:
        results = map_parallel(
            process_batch, batched(chain.from_iterable(tile_inputs), batch_size, strict=False)
        )
    else:
        results = (
            process_batch(batch)
            for image_tiles in tile_inputs
            for batch in batched(image_tiles, batch_size, strict=False)
        )
    image_results = []
    for result, is_last_tile in chain.from_iterable(results):
        image_results.append(result)
        if is_last_tile:
            yield image_results
            image_results = []


def _iter_tile_inputs(
    model: Model, image_index: int, pixels: NDArray[np.uint8]
) -> Iterator[_TileInput]:
    tiles = model.scale.compute_tiles(get_image_size(pixels))
    return (
        _TileInput(tile.crop_tile(pixels), image_index, tile, pixels if tile is tiles[-1] else None)
        for tile in tiles
    )


@torch.no_grad()
def _process_batch[Result](
    model: Model,
    process_tile: Callable[[TileProposals, Features], Result],
    tile_inputs: Sequence[_TileInput],
    *,
    propose: bool,
) -> list[tuple[Result, bool]]:
    indices_by_size: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, tile_input in enumerate(tile_inputs):
        indices_by_size[tile_input.tile.input_size].append(index)
    results = {}
    for indices in indices_by_size.values():
        features = model.extract_features(
            *(model.enhance_image(tile_inputs[index].pixels) for index in indices)
        )
        proposals = generate_proposals(model, features) if propose else []
        for row, index in enumerate(indices):
            image_proposals = [candidates.select_image(row) for candidates in proposals]
            _, image_index, tile, image = tile_inputs[index]
            tokens = get_image_tokens(features, proposals)[row]
            reason = None if image is None else check_image(model, image, tokens)
            anomaly_map = None
            if model.memory_bank is not None and model.detects_anomalies and is_finest_tile(tile):
                anomaly_map = model.memory_bank.compute_scores(features.tokens[row]).cpu().numpy()
            tile_proposals = TileProposals(image_index, tile, image_proposals, reason, anomaly_map)
            results[index] = process_tile(tile_proposals, features.select_image(row))
    return [
        (results[index], tile_input.image is not None)
        for index, tile_input in enumerate(tile_inputs)
    ]


@torch.no_grad()
def postprocess_tile(
    model: Model, tile_proposals: TileProposals, options: PredictOptions
) -> TileDetections:
    proposals, tile, classes = tile_proposals.proposals, tile_proposals.tile, tuple(model.classes)
    if not classes:
        empty = DetectionTensors(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0).long())
        no_embeddings = torch.zeros(0, 0) if options.unknown else None
        return TileDetections(empty, no_embeddings, empty, classes, tile_proposals)
    if options.unknown:
        proposals = apply_open_set_margin(proposals)
    all_detections = postprocess_detections(model, proposals)
    detections = _apply_threshold(model, all_detections, options.threshold)
    if options.unknown:
        accepted = _apply_threshold(model, all_detections, None)
        unknown_objects = find_unknown_objects(model, proposals, accepted, options.threshold)
        detections = DetectionTensors.concatenate([detections, unknown_objects])
        classes += (UNKNOWN,)
    assigned, is_assigned = _map_to_image(detections, tile)
    embeddings = None
    if options.unknown:
        embeddings = get_box_embeddings(model, proposals, detections.boxes[is_assigned])
    muted = _apply_threshold(model, find_muted_detections(model, proposals), options.threshold)
    muted, _ = _map_to_image(muted, tile)
    return TileDetections(assigned, embeddings, muted, classes, tile_proposals)


def _apply_threshold(
    model: Model, detections: DetectionTensors, threshold: float | None
) -> DetectionTensors:
    """Filter by `threshold`, or by the per-class thresholds if it is None."""
    min_scores = model.thresholds[detections.labels] if threshold is None else threshold
    return detections.select_boxes(detections.scores >= min_scores)


def _map_to_image(detections: DetectionTensors, tile: Tile) -> tuple[DetectionTensors, Tensor]:
    """Return the `detections` that are assigned to `tile` in image coordinates, and their mask."""
    boxes = tile.to_image_coordinates(detections.boxes.numpy())
    is_assigned = torch.from_numpy(tile.is_assigned_to_tile(boxes))
    return detections._replace(boxes=torch.from_numpy(boxes)).select_boxes(is_assigned), is_assigned


def postprocess_image(
    model: Model, tile_detections: Sequence[TileDetections], options: PredictOptions
) -> Detections:
    """Merge one image's `tile_detections`, and add its anomalies if `options` asks for them."""
    detections = merge_tile_detections(tile_detections, nms_iou=model.settings.predict.nms_iou)
    if not (options.anomalies and model.detects_anomalies):
        return detections
    tiles = [tile.tile_proposals for tile in tile_detections]
    tile_maps = [(tile.tile, tile.anomaly_map) for tile in tiles if tile.anomaly_map is not None]
    return add_anomalies(
        model,
        detections,
        stitch_maps(tile_maps),
        tiles[-1].tile,
        threshold=options.threshold,
        region=options.region,
        features=tile_detections[-1].features,
    )


def merge_tile_detections(
    tile_detections: Sequence[TileDetections], *, nms_iou: float
) -> Detections:
    """Merge one image's `tile_detections` with NMS. The last tile covers the whole image."""
    classes = tile_detections[-1].classes

    def apply_nms(detections: DetectionTensors) -> tuple[Detections, Tensor]:
        keep_indices = find_nms_indices(*detections[:2], nms_iou, detections.labels)
        boxes, scores, labels = detections.select_boxes(keep_indices)
        names = [classes[label] for label in labels.tolist()]
        return Detections(boxes.numpy(), scores.numpy(), names, classes=classes), keep_indices

    detections, keep_indices = apply_nms(
        DetectionTensors.concatenate(tile.detections for tile in tile_detections)
    )
    muted, _ = apply_nms(DetectionTensors.concatenate(tile.muted for tile in tile_detections))
    review_reason = tile_detections[-1].tile_proposals.review_reason
    detections = replace(detections, muted=muted, review_reason=review_reason)
    if embeddings := [tile.embeddings for tile in tile_detections if tile.embeddings is not None]:
        return replace(detections, embeddings=torch.cat(embeddings)[keep_indices].numpy())
    return detections
