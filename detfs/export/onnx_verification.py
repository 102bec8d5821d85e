"""Comparing an exported detector with the PyTorch model."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from detfs.bundle.input_scale import InputScale
from detfs.bundle.model import Model
from detfs.data.resizing import get_image_size, resize_image
from detfs.data.synthetic import generate_defect_dataset
from detfs.data.tiling import Tile
from detfs.errors import ModelError
from detfs.export.onnx_graphs import THRESHOLDS_NAME, detect_in_features
from detfs.export.onnx_runner import Pixels, build_input, onnxruntime
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.nms import DetectionTensors

CHECKED_SIZES = ((320, 240), (333, 801))
COMPARED_DETECTION_COUNT = 20  # the top detections of each image, in each direction
MIN_AGREEMENT = 0.9  # Rounding may change which of two nearly tied boxes NMS keeps.
BOX_TOLERANCE = 0.5  # input pixels
SCORE_TOLERANCE = 0.02  # relative
ANOMALY_MAP_TOLERANCE = 0.01


def verify_export(
    model: Model,
    preprocessing_session: onnxruntime.InferenceSession,
    session: onnxruntime.InferenceSession,
    images: Iterable[Pixels],
    size: tuple[int, int] | None,
) -> int:
    """Return the number of compared detections. Thresholds are 0: an image may have no object."""
    generated = np.asarray(generate_defect_dataset(1, np.random.default_rng(0)).images[0].source)
    generated_sizes = CHECKED_SIZES if size is None else [size]
    thresholds = np.zeros(1 + len(model.classes) + model.detects_anomalies, np.float32)
    compared_count = 0
    for pixels in chain((resize_image(generated, side) for side in generated_sizes), images):
        pixels = fit_to_graph(pixels, model.scale, size)
        inputs = build_input(pixels, is_fixed_size=size is not None)
        # OpenCV rounds differently, so PyTorch also receives the pixels that ONNX Runtime resized.
        resized = preprocessing_session.run(None, inputs)[0].astype(np.uint8)
        resized = resized.reshape(len(resized) * PATCH, -1, 3)
        tile = _verify_resizing(model.scale, pixels, resized)

        features = model.extract_features(model.enhance_image(resized))
        expected, expected_map = detect_in_features(model, features, torch.from_numpy(thresholds))
        boxes, scores, labels, *maps = session.run(None, inputs | {THRESHOLDS_NAME: thresholds})
        if expected_map is not None and not np.allclose(
            maps[0], expected_map, rtol=0, atol=ANOMALY_MAP_TOLERANCE
        ):
            raise _build_mismatch_error("the anomaly map")
        outputs = tile.to_input_coordinates(boxes), scores, labels
        actual = DetectionTensors(*map(torch.from_numpy, outputs))
        matches = torch.cat(
            [_match_detections(expected, actual), _match_detections(actual, expected)]
        )
        if not len(matches) or matches.sum() < MIN_AGREEMENT * len(matches):
            raise _build_mismatch_error(
                f"the detections (only {int(matches.sum())} of {len(matches)} match)"
            )
        compared_count += min(COMPARED_DETECTION_COUNT, int((scores > 0).sum()))
    return compared_count


def fit_to_graph(pixels: Pixels, scale: InputScale, size: tuple[int, int] | None) -> Pixels:
    """Resize `pixels` to a fixed `size`. Without one, return the first tile of a tiled model."""
    if size is not None:
        return resize_image(pixels, size)
    if scale.zoom is None:
        return pixels
    left, top, right, bottom = scale.compute_tiles(get_image_size(pixels))[0].region
    return np.ascontiguousarray(pixels[top:bottom, left:right])


def _verify_resizing(scale: InputScale, pixels: Pixels, resized: Pixels) -> Tile:
    """Check that `resized` is OpenCV's result for `pixels`. Return the tile that covers them."""
    (width, height), input_size = get_image_size(pixels), get_image_size(resized)
    tiles = scale.compute_tiles((width, height))
    tile = tiles[0] if len(tiles) == 1 else Tile((0, 0, width, height), input_size)
    if (
        tile.input_size != input_size
        or np.abs(tile.crop_tile(pixels) - resized.astype(int)).mean() > 1
    ):
        raise _build_mismatch_error(f"the resizing of a {width}x{height} image")
    return tile


def _match_detections(queries: DetectionTensors, references: DetectionTensors) -> Tensor:
    """For each of the top `queries`, whether `references` contains the same detection."""
    queries = queries.select_boxes(queries.scores > 0)  # A fixed-size graph pads its outputs.
    top_indices = queries.scores.argsort(descending=True)[:COMPARED_DETECTION_COUNT]
    boxes, scores, labels = queries.select_boxes(top_indices)
    is_same_box = (boxes[:, None] - references.boxes).abs().amax(2) <= BOX_TOLERANCE
    is_same_score = references.scores.isclose(scores[:, None], rtol=SCORE_TOLERANCE, atol=1e-20)
    return (is_same_box & is_same_score & (labels[:, None] == references.labels)).any(1)


def _build_mismatch_error(subject: str) -> ModelError:
    return ModelError(
        f"Nothing was exported: ONNX Runtime and PyTorch differ in {subject}. "
        "Upgrade torch, onnxscript and onnxruntime, and try again."
    )
