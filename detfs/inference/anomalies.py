"""An image's anomaly map from those of its tiles, and the anomalous regions as detections."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from detfs.bundle.model import Model
from detfs.data.tiling import Tile
from detfs.inference.verdicts import Region
from detfs.modeling.anomaly_regions import find_unknown_regions
from detfs.modeling.backbones.frozen_vit import Features
from detfs.structures import ANOMALY_THRESHOLD, UNKNOWN, Detections

type Map = NDArray[np.float32]  # (h, w) values on a regular grid that spans an image or a tile


def is_finest_tile(tile: Tile) -> bool:
    """Whether `tile` is in the first level of the pyramid, the only one that is checked."""
    return tile.object_size_range[0] == 0


def stitch_maps(tile_maps: Sequence[tuple[Tile, Map]]) -> Map:
    """Merge the maps of tiles that cover an image. Overlapping values are averaged."""
    regions = np.array([tile.region for tile, _ in tile_maps]).reshape(-1, 2, 2)
    cell_size = (regions[0, 1] - regions[0, 0]) / tile_maps[0][1].shape[::-1]
    cell_ranges = (regions / cell_size).round().astype(int)
    sums, counts = np.zeros((2, *cell_ranges.max((0, 1))[::-1]), np.float32)
    for ((left, top), (right, bottom)), (_, tile_map) in zip(cell_ranges, tile_maps, strict=True):
        sums[top:bottom, left:right] += cv2.resize(tile_map, (right - left, bottom - top))
        counts[top:bottom, left:right] += 1
    return np.asarray(sums / counts, np.float32)


def get_anomaly_threshold(model: Model, threshold: float | None) -> float:
    """`threshold` applies only if `model` has no classes, since it is chosen for their scores."""
    threshold = model.settings.predict.threshold if threshold is None else threshold
    return ANOMALY_THRESHOLD if threshold is None or model.classes else threshold


def add_anomalies(
    model: Model,
    detections: Detections,
    anomaly_map: Map,
    image_tile: Tile,
    *,
    threshold: float | None,
    region: Region | None,
    features: Features | None,
) -> Detections:
    """Add the map, its maximum, and the regions of it that no detection accounts for.

    `image_tile` covers the whole image. Its `features` are needed if `detections` has embeddings.
    """
    image_size = np.array(image_tile.region[2:])
    cell_size = image_size / anomaly_map.shape[::-1]
    bounds = np.reshape(image_tile.region if region is None else region, (2, 2)).clip(0, image_size)
    (left, top), (right, bottom) = np.floor(bounds[0] / cell_size), np.ceil(bounds[1] / cell_size)
    rows, columns = np.arange(len(anomaly_map))[:, None], np.arange(anomaly_map.shape[1])
    is_in_region = (columns >= left) & (columns < right) & (rows >= top) & (rows < bottom)
    anomaly_map = anomaly_map * is_in_region

    threshold = get_anomaly_threshold(model, threshold)
    class_thresholds = np.float32([model.get_threshold(name) for name in detections.labels])
    known_boxes = detections.boxes[detections.scores >= class_thresholds] / np.tile(cell_size, 2)
    arrays = anomaly_map, (anomaly_map >= threshold) & is_in_region, known_boxes
    cell_boxes, scores = (x.numpy() for x in find_unknown_regions(*map(torch.from_numpy, arrays)))
    boxes = (cell_boxes.reshape(-1, 2, 2) * cell_size).clip(*bounds)
    boxes = boxes.reshape(-1, 4).astype(np.float32)

    embeddings = detections.embeddings
    if embeddings is not None and features is not None and len(boxes):
        new_embeddings = _embed_boxes(model, features, image_tile.to_input_coordinates(boxes))
        embeddings = np.concatenate(
            [embeddings.reshape(-1, new_embeddings.shape[1]), new_embeddings]
        )
    merged = replace(
        detections,
        boxes=np.concatenate([detections.boxes, boxes]),
        scores=np.concatenate([detections.scores, scores]),
        labels=detections.labels + [UNKNOWN] * len(boxes),
        embeddings=embeddings,
        classes=tuple(dict.fromkeys([*model.classes, UNKNOWN])),
        anomaly_score=float(anomaly_map.max()),
        anomaly_map=anomaly_map,
    )
    return merged.select_boxes(np.argsort(-merged.scores, kind="stable"))


def _embed_boxes(
    model: Model, features: Features, boxes: NDArray[np.float32]
) -> NDArray[np.float32]:
    embeddings = model.embed_boxes(features, torch.from_numpy(boxes)[None])[0]
    if model.ood_scorer is not None:
        embeddings = model.ood_scorer.center_embeddings(embeddings)
    return embeddings.float().cpu().numpy()
