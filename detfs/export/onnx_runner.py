"""Running an exported detector, with tiling. It needs only NumPy, OpenCV and ONNX Runtime."""

import json
import os
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads this once, when it is imported.

import cv2
import numpy as np
import onnxruntime
from numpy.typing import NDArray

from detfs.data.resizing import get_image_size, resize_image, scale_boxes
from detfs.data.tiling import Tile, compute_tiles
from detfs.errors import ImageError
from detfs.structures import Detections

INPUT_NAME, FIXED_SIZE_INPUT_NAME = "picture", "image"
OUTPUT_NAMES = ["boxes", "scores", "labels"]

type Pixels = NDArray[np.uint8]
type Outputs = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int64]]


def create_session(
    model: str | os.PathLike[str] | bytes, options: Any = None, **settings: Any
) -> onnxruntime.InferenceSession:
    if options is None:
        options = onnxruntime.SessionOptions()
        # Spinning threads would take the cores from the work between two runs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], **settings
    )


def build_input(pixels: Pixels, *, is_fixed_size: bool) -> dict[str, NDArray[Any]]:
    """Convert (H, W, 3) RGB `pixels` to the input of an exported detector."""
    if not is_fixed_size:
        return {INPUT_NAME: pixels}
    return {FIXED_SIZE_INPUT_NAME: pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")}


class OnnxDetector:
    """Detects objects with a file from `detfs export`, or with a session that has loaded one."""

    def __init__(self, model: str | os.PathLike[str] | onnxruntime.InferenceSession) -> None:
        self._session = create_session(model) if isinstance(model, str | os.PathLike) else model
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.classes: list[str] = json.loads(metadata["classes"])
        self._zoom, self._nms_iou = json.loads(metadata["zoom"]), json.loads(metadata["nms_iou"])
        self._patch_size = json.loads(metadata.get("patch_size", "14"))
        self._size = json.loads(metadata.get("size", "null"))
        has_anomaly_map = len(self._session.get_outputs()) > len(OUTPUT_NAMES)
        self._anomaly_label = len(self.classes) - 1 if has_anomaly_map else -1

    def predict(self, pixels: Pixels) -> Detections:
        """Detect objects in (H, W, 3) uint8 RGB `pixels`."""
        size = self._check_pixels(pixels)
        tiles = []
        if self._zoom is not None:
            token_count = size[0] * size[1] * (self._zoom / self._patch_size) ** 2
            tiles = compute_tiles(size, token_count=token_count, patch_size=self._patch_size)
        outputs = self._run_tiles(pixels, tiles) if len(tiles) > 1 else self._run_graph(pixels)
        boxes, scores, labels = outputs
        names = [self.classes[label] for label in labels]
        return Detections(boxes, scores, names, classes=tuple(self.classes), image_size=size)

    def _check_pixels(self, pixels: Pixels) -> tuple[int, int]:
        is_uint8 = isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8
        if not (is_uint8 and pixels.shape[2:] == (3,) and pixels.size):
            raise ImageError("Expected a uint8 RGB array of shape (height, width, 3).")
        width, height = get_image_size(pixels)
        if self._size not in (None, [width, height]):
            raise ImageError(
                f"The image is {width}x{height}, but the model was exported for "
                f"{self._size[0]}x{self._size[1]}. Export it for this size, or for any size."
            )
        return width, height

    def _run_graph(self, pixels: Pixels) -> Outputs:
        inputs = build_input(pixels, is_fixed_size=self._size is not None)
        boxes, scores, labels = self._session.run(OUTPUT_NAMES, inputs)
        is_object = labels >= 0
        return boxes[is_object], scores[is_object], labels[is_object]

    def _run_tiles(self, pixels: Pixels, tiles: list[Tile]) -> Outputs:
        outputs = [self._run_tile(pixels, tile) for tile in tiles]
        boxes, scores, labels = map(np.concatenate, zip(*outputs, strict=True))
        xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        indices = cv2.dnn.NMSBoxesBatched(xywh, scores, labels, 0, self._nms_iou)  # type: ignore[arg-type]
        keep_indices = np.array(indices, np.int64)
        return boxes[keep_indices], scores[keep_indices], labels[keep_indices]

    def _run_tile(self, pixels: Pixels, tile: Tile) -> Outputs:
        left, top, right, bottom = tile.region
        crop, is_finest = pixels[top:bottom, left:right], tile.object_size_range[0] == 0
        # The graph scales its input by `zoom`, and rounds that to whole patches.
        zoomed_size = np.multiply(get_image_size(crop), self._zoom)
        if np.abs(zoomed_size - tile.input_size).max() >= self._patch_size / 2:
            width, height = (max(1, round(side / self._zoom)) for side in tile.input_size)
            crop = resize_image(crop, (width, height))
        boxes, scores, labels = self._run_graph(np.ascontiguousarray(crop))
        boxes = tile.to_image_coordinates(scale_boxes(boxes, get_image_size(crop), tile.input_size))
        # As in `detfs predict`, only the finest tiles have anomalies, and these have any size.
        keep_mask = np.where(
            labels == self._anomaly_label, is_finest, tile.is_assigned_to_tile(boxes)
        )
        return boxes[keep_mask], scores[keep_mask], labels[keep_mask]
