"""A mask for each box, from SAM 2.1 (Ravi et al. 2024)."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size, resize_image
from detfs.masks import Mask
from detfs.modeling.backbones.frozen_vit import normalize_imagenet
from detfs.prompts.checkpoints import SAM, find_checkpoint, load_pretrained

INPUT_SIDE = 512  # half of SAM's: a quarter of the time, for 0.02 less IoU on COCO
FEATURE_STRIDES = (4, 8, 16)
MIN_WINDOW_SIDE = 640  # in image pixels
MAX_WINDOW_TO_BOX_RATIO = 16  # in a larger window, a box spans too few cells of the mask
BOXES_PER_BATCH = 4

type IntegerBoxes = NDArray[np.int64]


class Segmenter:
    def __init__(self, network: Any) -> None:
        """`network` is a `transformers.Sam2Model`, which is reconfigured for `INPUT_SIDE`."""
        self._network = network
        self._side = min(INPUT_SIDE, network.prompt_encoder.input_image_size)
        network.backbone_feature_sizes = [(self._side // stride,) * 2 for stride in FEATURE_STRIDES]
        network.prompt_encoder.image_embedding_size = network.backbone_feature_sizes[-1]
        network.prompt_encoder.input_image_size = self._side

    def segment_boxes(self, pixels: Pixels, boxes: NDArray[np.float32]) -> list[Mask]:
        """Return a mask inside each of (N, 4) `boxes`: the whole box, if SAM finds no object."""
        size = get_image_size(pixels)
        integer_boxes = round_boxes(boxes, size)
        masks = {}
        for window, indices in plan_windows(integer_boxes, size):
            left, top, right, bottom = window.tolist()
            window_boxes = integer_boxes[indices] - np.tile(window[:2], 2)
            crops = self._segment_window(pixels[top:bottom, left:right], window_boxes)
            for index, crop in zip(indices.tolist(), crops, strict=True):
                x, y = integer_boxes[index, :2].tolist()
                masks[index] = Mask(crop if crop.any() else ~crop, (x, y), size)
        return [masks[index] for index in range(len(boxes))]

    @torch.no_grad()
    def _segment_window(self, pixels: Pixels, boxes: IntegerBoxes) -> list[NDArray[np.bool_]]:
        network, size = self._network, np.array(get_image_size(pixels))
        inputs = torch.from_numpy(resize_image(pixels, (self._side, self._side)).copy())
        embeddings = network.get_image_embeddings(
            normalize_imagenet(inputs[None].to(network.device))
        )
        prompts = torch.from_numpy(boxes * np.tile(self._side / size, 2)).float().to(network.device)
        outputs = (
            network(image_embeddings=embeddings, input_boxes=batch[None], multimask_output=False)
            for batch in prompts.split(BOXES_PER_BATCH)
        )
        logits = (row for output in outputs for row in output.pred_masks[0, :, 0].cpu().numpy())
        return [resample_box(row, box, size) > 0 for row, box in zip(logits, boxes, strict=True)]


def resample_box(
    grid: NDArray[np.float32], box: IntegerBoxes, size: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Interpolate `grid`, which spans an image of `size`, at the pixels of `box` alone."""
    scale = np.array(grid.shape[::-1]) / size
    transform = np.column_stack([np.diag(scale), (box[:2] + 0.5) * scale - 0.5])
    values = cv2.warpAffine(
        grid,
        transform,
        (box[2:] - box[:2]).tolist(),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return np.asarray(values, np.float32)


def round_boxes(boxes: NDArray[np.float32], size: tuple[int, int]) -> IntegerBoxes:
    """Round `boxes` to at least one pixel inside an image of `size`."""
    start = boxes[:, :2].round().clip(0, np.subtract(size, 1))
    return np.hstack([start, boxes[:, 2:].round().clip(start + 1, size)]).astype(np.int64)


def plan_windows(
    boxes: IntegerBoxes, size: tuple[int, int]
) -> Iterator[tuple[IntegerBoxes, NDArray[np.intp]]]:
    """Yield regions of an image of `size`, each with the indices of the boxes to segment in it."""
    sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
    is_pending = np.ones(len(boxes), np.bool_)
    while is_pending.any():
        largest = np.argmax(sides * is_pending)
        window_size = np.minimum(max(MIN_WINDOW_SIDE, 4 * sides[largest]), size)
        centered_start = (boxes[largest, :2] + boxes[largest, 2:] - window_size) // 2
        start = centered_start.clip(0, size - window_size)
        is_member = is_pending & (boxes[:, :2] >= start).all(1)
        is_member &= (boxes[:, 2:] <= start + window_size).all(1)
        if window_size.max() > MIN_WINDOW_SIDE:
            is_member &= sides * MAX_WINDOW_TO_BOX_RATIO >= window_size.max()
        is_pending &= ~is_member
        yield np.concatenate([start, start + window_size]), np.flatnonzero(is_member)


def load_segmenter(device: torch.device) -> Segmenter:
    """Return the segmenter, which is loaded once for each process."""
    return _load_segmenter(find_checkpoint(SAM), device)


@lru_cache(maxsize=1)
def _load_segmenter(directory: Path, device: torch.device) -> Segmenter:
    return Segmenter(load_pretrained("Sam2Model", directory).to(device))
