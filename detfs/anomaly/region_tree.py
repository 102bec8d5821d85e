"""Training a Deep Tree on good parts and known defects, and applying it to an image's regions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detfs.anomaly.coreset import create_empty_bank
from detfs.bundle.model import Model
from detfs.bundle.runtime import use_seed
from detfs.data.images import load_image, load_labeled_image
from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size
from detfs.errors import ConfigError, DatasetError
from detfs.inference.unknown_clustering import assign_group_ids, get_unknown_mask
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.deep_tree import (
    GRID_SIZE,
    MASK_SIZE,
    DeepTree,
    DeepTreeOutput,
    compute_tree_losses,
)
from detfs.modeling.memory_bank import MemoryBank
from detfs.modeling.roi_heads.roi_pooling import roi_align
from detfs.structures import Dataset, Detections
from detfs.training.loop import Losses, optimize_parameters, track_progress

CONTEXT_SCALE = 1.5  # the side length of a crop, relative to that of its box
VIEW_COUNT = 3  # jittered crops of each training box
JITTER_STD = 0.15  # relative to a box's side length
MAX_BOX_COUNT = 256  # of the defects that are trained on
MAX_GOOD_IMAGE_COUNT = 64
WIDTH = 24
STEPS = 120
BATCH_SIZE = 16  # of defects, and the same number of good regions
LEARNING_RATE = 0.01
ROUTING_START = 1 / 3  # the fraction of the steps before the routers' losses apply


@dataclass(frozen=True)
class RegionTree:
    """A trained Deep Tree, with the model whose backbone and input scale it reads."""

    model: Model
    subspace: MemoryBank  # has no entries; it only projects tokens
    network: DeepTree

    @torch.no_grad()
    def predict_regions(self, pixels: Pixels, boxes: NDArray[np.float32]) -> DeepTreeOutput:
        """Route (N, 4) `boxes`. A mask spans its box enlarged by `CONTEXT_SCALE`."""
        crops = _crop_tokens(self.model, pixels, add_context(boxes))
        output: DeepTreeOutput = self.network(_project_crops(self.subspace, crops))
        return output

    def group_unknowns(self, results: Sequence[Detections]) -> list[NDArray[np.int64]]:
        """Like `detfs.group_unknowns`, with each leaf as a group. It reads the images again."""
        leaf_indices = []
        for detections in results:
            if not (mask := get_unknown_mask(detections)).any():
                continue
            if detections.source is None or detections.frame_index is not None:
                raise ConfigError("`results` must be of image files or arrays, not video frames.")
            output = self.predict_regions(load_image(detections.source), detections.boxes[mask])
            leaf_indices += output.leaf_indices.tolist()
        return assign_group_ids(results, np.array(leaf_indices, np.int64))


@torch.no_grad()
def train_region_tree(
    model: Model,
    defects: Dataset,
    good: Dataset,
    *,
    masks: Mapping[str, NDArray[np.bool_]] | None = None,
) -> RegionTree:
    """Train on the boxes of `defects`, whose classes are unused, and on regions of `good`.

    `masks` has the defective pixels by image name. By default they are the pixels in the boxes.
    """
    if not model.has_frozen_backbone:
        raise ConfigError("A Deep Tree needs a frozen backbone, but backbone.trainable is true.")
    if not defects.count_boxes_per_class().any() or not good.images:
        raise DatasetError("A Deep Tree needs a box in `defects`, and an image in `good`.")
    rng, device = np.random.default_rng(model.settings.seed), model.runtime.device
    crops, gt_masks, boxes = _sample_defects(model, defects, masks or {}, rng)
    crops = torch.cat([crops, _sample_good_regions(model, good, boxes, rng)])
    defect_count = len(gt_masks)
    gt_masks = torch.cat([gt_masks, torch.zeros(len(crops) - defect_count, MASK_SIZE, MASK_SIZE)])
    subspace = create_empty_bank([crops.flatten(0, 2)], block_count=model.backbone.block_count)
    regions = _project_crops(subspace, crops)
    with use_seed(model.settings.seed):
        network = DeepTree(in_channels=regions.shape[-1], width=WIDTH).to(device)
    is_defective = torch.arange(2 * BATCH_SIZE, device=device) < BATCH_SIZE

    def iter_batches() -> Iterator[tuple[int, Tensor]]:
        for step in count():
            ranges = (0, defect_count), (defect_count, len(crops))
            yield step, torch.from_numpy(np.hstack([rng.integers(*r, BATCH_SIZE) for r in ranges]))

    def compute_losses(batch: tuple[int, Tensor]) -> Losses:
        step, indices = batch
        return compute_tree_losses(
            network(regions[indices], is_defective),
            is_defective,
            gt_masks[indices].to(device),
            trains_routers=step >= ROUTING_START * steps,
        )

    steps = max(1, round(STEPS * model.settings.learn.effort))
    optimize_parameters(
        [(network.parameters(), LEARNING_RATE)],
        iter_batches(),
        compute_losses,
        steps=steps,
        runtime=replace(model.runtime, dtype=torch.float32),
        name="deep tree",
        log_dir=model.settings.log_dir,
    )
    return RegionTree(model, subspace, network)


def add_context(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Enlarge (N, 4) `boxes` by `CONTEXT_SCALE` around their centers."""
    margins = (CONTEXT_SCALE - 1) / 2 * (boxes[:, 2:] - boxes[:, :2])
    return np.asarray(boxes + np.hstack([-margins, margins]), np.float32)


def crop_masks(mask: NDArray[np.bool_], boxes: NDArray[np.float32]) -> Tensor:
    """Resample (N, 4) `boxes` of an (H, W) `mask` to (N, MASK_SIZE, MASK_SIZE)."""
    values = torch.from_numpy(mask).float()[None, :, :, None]
    return roi_align(values, torch.from_numpy(boxes)[None], bins=MASK_SIZE)[0, ..., 0]


def _sample_defects(
    model: Model, defects: Dataset, masks: Mapping[str, NDArray[np.bool_]], rng: np.random.Generator
) -> tuple[Tensor, Tensor, NDArray[np.float64]]:
    """Return jittered crops, their masks, and their boxes as fractions of the image's size."""
    crops, gt_masks, relative_boxes, remaining_count = [], [], [], MAX_BOX_COUNT
    for index in track_progress(rng.permutation(len(defects.images)).tolist(), "defects"):
        if defects.images[index].ignored.all() or remaining_count <= 0:
            continue
        pixels, image = load_labeled_image(defects.images[index])
        if (mask := masks.get(image.name)) is None:
            mask = np.zeros(pixels.shape[:2], np.bool_)
            for left, top, right, bottom in image.boxes.round().astype(int):
                mask[top:bottom, left:right] = True
        boxes = image.boxes[~image.ignored][:remaining_count]
        remaining_count -= len(boxes)
        boxes = add_context(boxes).repeat(VIEW_COUNT, 0)
        sizes = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        boxes += (rng.normal(0, JITTER_STD / CONTEXT_SCALE, boxes.shape) * sizes).astype(np.float32)
        crops.append(_crop_tokens(model, pixels, boxes))
        gt_masks.append(crop_masks(mask, boxes))
        relative_boxes.append(boxes / (2 * get_image_size(pixels)))
    return torch.cat(crops), torch.cat(gt_masks), np.concatenate(relative_boxes)


def _sample_good_regions(
    model: Model, good: Dataset, relative_boxes: NDArray[np.float64], rng: np.random.Generator
) -> Tensor:
    """Crop good images at the defects' boxes, so that a crop's geometry reveals nothing."""
    indices = rng.permutation(len(good.images))[: min(MAX_GOOD_IMAGE_COUNT, len(relative_boxes))]
    chunks, crops = np.array_split(rng.permutation(relative_boxes), len(indices)), []
    for index, chunk in zip(track_progress(indices.tolist(), "good parts"), chunks, strict=True):
        pixels = load_labeled_image(good.images[index])[0]
        boxes = (chunk * (2 * get_image_size(pixels))).astype(np.float32)
        crops.append(_crop_tokens(model, pixels, boxes))
    return torch.cat(crops)


def _crop_tokens(model: Model, pixels: Pixels, boxes: NDArray[np.float32]) -> Tensor:
    """Return (N, GRID_SIZE, GRID_SIZE, D) tokens from the tile that covers the whole image."""
    tile = model.scale.compute_tiles(get_image_size(pixels))[-1]
    tokens = model.extract_features(model.enhance_image(tile.crop_tile(pixels))).tokens
    cell_boxes = torch.from_numpy(tile.to_input_coordinates(boxes) / PATCH)[None]
    device = model.runtime.device
    return roi_align(tokens.to(device).float(), cell_boxes.to(device), bins=GRID_SIZE)[0]


def _project_crops(subspace: MemoryBank, crops: Tensor) -> Tensor:
    """Project `crops`, and scale the coordinates of unit-norm tokens to about unit variance."""
    coordinates = subspace.project_tokens(crops.flatten(0, 2))[0]
    return coordinates.unflatten(0, crops.shape[:3]) * coordinates.shape[1] ** 0.5
