"""Predictions for the directory's images. A change of thresholds does not run the model again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from detfs.bundle.model import Model
from detfs.data.fingerprints import compute_fingerprint
from detfs.data.images import load_image
from detfs.data.pixels import Pixels
from detfs.detector import Detector
from detfs.errors import ImageError
from detfs.inference.predictor import (
    PredictOptions,
    TileDetections,
    TileProposals,
    map_tiles,
    postprocess_image,
    postprocess_tile,
)
from detfs.inference.verdicts import Verdict, apply_rules, filter_detections, verdict
from detfs.metrics.calibration import apply_platt_scaling
from detfs.structures import Detections
from detfs.ui.image_rendering import load_displayed_image
from detfs.ui.preview_store import Preview

MIN_THRESHOLD = 0.05  # the lowest that the page sets


@dataclass(frozen=True)
class ImageResult:
    candidates: Detections  # down to `MIN_THRESHOLD`, for the sliders
    detections: Detections  # as `/predict` returns them
    verdict: Verdict


@dataclass(frozen=True)
class CachedPrediction:
    """It refers to its model by version, since retaining each model would exhaust memory."""

    weights_version: int
    version: int
    tiles: list[TileDetections]  # empty if the image is unreadable
    fingerprint: bytes
    result: ImageResult


def detect_tiles(model: Model, pixels: Pixels) -> list[TileDetections]:
    """Run `model`, and keep only what `build_result` needs."""
    options = PredictOptions(min(MIN_THRESHOLD, Detector(model).threshold))

    def process_tile(tile_proposals: TileProposals, _: object) -> TileDetections:
        tile = postprocess_tile(model, tile_proposals, options)
        return tile._replace(tile_proposals=replace(tile_proposals, proposals=[]))

    (tiles,) = map_tiles(model, [pixels], process_tile, prefetch=False, propose=bool(model.classes))
    return tiles


def build_result(
    model: Model, tiles: Sequence[TileDetections], anomaly_shift: float
) -> ImageResult:
    """`model` is that of `detect_tiles`, with other thresholds and after `anomaly_shift`."""
    tiles = [_shift_anomaly_map(tile, anomaly_shift) for tile in tiles]
    options = PredictOptions(anomalies=True, region=model.rules.region)
    candidates = apply_rules(postprocess_image(model, tiles, options), model.rules)
    detections = filter_detections(candidates, thresholds=Detector(model).thresholds)
    return ImageResult(candidates, detections, verdict(detections))


def _shift_anomaly_map(tile: TileDetections, shift: float) -> TileDetections:
    if not shift or (anomaly_map := tile.tile_proposals.anomaly_map) is None:
        return tile
    anomaly_map = apply_platt_scaling(anomaly_map, slope=1, bias=-shift)
    return tile._replace(tile_proposals=replace(tile.tile_proposals, anomaly_map=anomaly_map))


class PredictionCache:
    """The latest prediction for each image, which may be that of an earlier model."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.entries: dict[str, CachedPrediction] = {}
        self.update_count = 0

    def get_current(self, preview: Preview, name: str) -> CachedPrediction | None:
        """Return the prediction of `preview`, or None if that needs to run the model."""
        entry = self.entries.get(name)
        if entry is None or entry.weights_version != preview.weights_version:
            return None
        if entry.version != preview.version:
            result = entry.result
            if entry.tiles:
                result = build_result(preview.model, entry.tiles, preview.anomaly_shift)
            entry = self.entries[name] = replace(entry, version=preview.version, result=result)
        return entry

    def predict_image(
        self, preview: Preview, name: str, *, is_displayed: bool = False, use_cache: bool = True
    ) -> CachedPrediction:
        """Without `use_cache`, the image's backbone features are neither read nor stored."""
        if entry := self.get_current(preview, name):
            return entry
        model = preview.learned_model if use_cache else replace(preview.learned_model, cache=None)
        try:
            pixels = (load_displayed_image if is_displayed else load_image)(self._directory / name)
        except ImageError as error:
            empty = Detections(np.zeros((0, 4), "f4"), np.zeros(0, "f4"), [], error=str(error))
            tiles, fingerprint, result = [], b"", ImageResult(empty, empty, verdict(empty))
        else:
            tiles, fingerprint = detect_tiles(model, pixels), bytes(compute_fingerprint(pixels))
            result = build_result(preview.model, tiles, preview.anomaly_shift)
        versions = preview.weights_version, preview.version
        entry = self.entries[name] = CachedPrediction(*versions, tiles, fingerprint, result)
        self.update_count += 1
        return entry
