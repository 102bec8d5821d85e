"""Class-agnostic object proposals of whole images, from the heads of a model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from detfs.bundle.model import Model
from detfs.data.pixels import Pixels
from detfs.inference.predictor import TileProposals, map_tiles
from detfs.metrics.iou import compute_pairwise_iou
from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.vision_ops import find_nms_indices

NMS_IOU = 0.5
MIN_SIDE_PIXELS = 4
# A member of a group is inside its box, much smaller, and of similar appearance.
MIN_MEMBER_IOA, MAX_MEMBER_AREA_RATIO, MIN_MEMBER_COSINE = 0.8, 0.5, 0.5
GROUP_PENALTY = 0.6


class Proposals(NamedTuple):
    """The regions of one image."""

    boxes: Tensor  # (R, 4) in image pixels
    log_objectness: Tensor  # (R,) the log score of being exactly one object


def propose_objects(model: Model, images: Iterable[Pixels], *, count: int) -> Iterator[Proposals]:
    """Yield at most `count` proposals for each image, whatever the classes of `model`."""
    model = replace(model.drop_classes(), ood_scorer=None)

    def process_tile(tile_proposals: TileProposals, features: Features) -> list[Tensor]:
        (candidates,), tile = tile_proposals.proposals, tile_proposals.tile
        boxes = tile.to_image_coordinates(candidates.boxes[0].float().cpu().numpy())
        is_valid = tile.is_assigned_to_tile(boxes)
        is_valid &= (boxes[:, 2:] - boxes[:, :2]).min(1) >= MIN_SIDE_PIXELS
        embeddings = model.embed_boxes(features, candidates.boxes)[0]
        fields = torch.from_numpy(boxes), candidates.quality[0], embeddings
        return [field.float().cpu()[torch.from_numpy(is_valid)] for field in fields]

    for tiles in map_tiles(model, images, process_tile, prefetch=True):
        fields = [torch.cat(chunks) for chunks in zip(*tiles, strict=True)]
        keep_indices = find_nms_indices(fields[0], fields[1], NMS_IOU)[:count]
        boxes, objectness, embeddings = (field[keep_indices] for field in fields)
        objectness = objectness.clamp_min(1e-4)
        group_scores = compute_group_scores(boxes, objectness, embeddings)
        yield Proposals(boxes, objectness.log() - GROUP_PENALTY * group_scores)


def compute_group_scores(boxes: Tensor, objectness: Tensor, embeddings: Tensor) -> Tensor:
    """For each box, the objectness of its best member, relative to its own. 0 without members."""
    if not len(boxes):
        return objectness
    areas = box_ops.compute_area(boxes)
    ioas = torch.from_numpy(compute_pairwise_iou(boxes.numpy(), boxes.numpy(), is_crowd=True)).T
    is_member = (ioas > MIN_MEMBER_IOA) & (areas < MAX_MEMBER_AREA_RATIO * areas[:, None])
    is_member &= embeddings @ embeddings.T > MIN_MEMBER_COSINE
    return (is_member * objectness).amax(1) / objectness
