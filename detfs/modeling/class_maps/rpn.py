"""An RPN that all classes share. It reads one class's maps at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.class_maps.class_models import PRIOR_COUNT, ClassModels
from detfs.modeling.class_maps.features import (
    BLOCK_COUNT,
    apply_linear,
    compute_rival_max,
)
from detfs.modeling.class_maps.samples import MAP_COUNT, RIDGE_COUNT
from detfs.modeling.class_maps.trunk import COARSE_WIDTH, FINE_WIDTH, SharedMaps
from detfs.modeling.exportable_ops import suppress_scores
from detfs.modeling.neck import STRIDE, ChannelsLastConv
from detfs.modeling.rpn import DenseBoxes, compute_cell_centers

ROI_WIDTH = FINE_WIDTH + RIDGE_COUNT  # channels of each class that the RoI head pools
DILATIONS = (1, 2, 4, 8, 3, 1)
PROPOSAL_NMS_IOU = 0.5


def compute_occupancy(tokens: Tensor, models: ClassModels) -> Tensor:
    """Return the (B, H * W, C) occupancy of each class, as the mean over the ridges."""
    weights = models.map_weights.unflatten(2, (RIDGE_COUNT, MAP_COUNT))[:, :, :, :4].mean((2, 3))
    return apply_linear(tokens.flatten(1, 2), weights)


def upsample_channels(maps: Tensor) -> Tensor:
    """Rearrange (B, H, W, 4 * C) to (B, 2 * H, 2 * W, C)."""
    return maps.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


@dataclass(frozen=True)
class RPNOutput:
    """The proposals of the first S classes in each of B images."""

    dense: DenseBoxes  # with a batch of B * S
    maps: Tensor  # (B, S, 2H, 2W, ROI_WIDTH)


class ClassRPN(nn.Module):
    """Predicts a box and its IoU for each cell of stride STRIDE, as an object of one class."""

    def __init__(self) -> None:
        super().__init__()
        input_width = RIDGE_COUNT * (MAP_COUNT + 1) + 2 * BLOCK_COUNT + 6 + PRIOR_COUNT
        self.input = ChannelsLastConv(input_width, COARSE_WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(COARSE_WIDTH),
                ChannelsLastConv(COARSE_WIDTH, COARSE_WIDTH, dilation=dilation),
                nn.ReLU(),
                nn.Linear(COARSE_WIDTH, COARSE_WIDTH),
            )
            for dilation in DILATIONS
        )
        self.upsample = nn.Sequential(
            nn.LayerNorm(COARSE_WIDTH), nn.Linear(COARSE_WIDTH, 4 * FINE_WIDTH)
        )
        self.fuse = nn.Sequential(
            nn.ReLU(), ChannelsLastConv(FINE_WIDTH, FINE_WIDTH), nn.LayerNorm(FINE_WIDTH), nn.ReLU()
        )
        self.output = ChannelsLastConv(FINE_WIDTH, 5)
        with torch.no_grad():
            self.output.weight.mul_(0.1)
            self.output.bias = nn.Parameter(torch.tensor([0, 0, 0, 0, -4.0]))

    def forward(self, shared: SharedMaps, models: ClassModels, *, slot_count: int) -> RPNOutput:
        """Run on the first `slot_count` classes of `models`. The others are only their rivals."""
        batch, height, width, _ = shared.tokens.shape
        inputs = _compute_inputs(shared.tokens.flatten(1, 2), models)[:, :, :slot_count]
        inputs = inputs.transpose(1, 2).reshape(batch * slot_count, height, width, -1)
        hidden = self.input(inputs).unflatten(0, (batch, slot_count)) + shared.coarse[:, None]
        hidden = hidden.flatten(0, 1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        hidden = upsample_channels(self.upsample(hidden)).unflatten(0, (batch, slot_count))
        hidden = self.fuse((hidden + shared.fine[:, None]).flatten(0, 1))
        output = self.output(hidden).flatten(1, 2).float()

        # The distances to a box's sides are predicted relative to its class's mean size.
        log_size = models.priors[:, :slot_count, :2].flatten(0, 1).repeat(1, 2)[:, None]
        distances = (output[..., :4] + log_size).clamp(-4, 4).exp() * 2 * PATCH
        points = compute_cell_centers(hidden, STRIDE)
        boxes = box_ops.build_boxes_from_distances(points, distances)
        maps = inputs[..., : RIDGE_COUNT * MAP_COUNT].unflatten(3, (RIDGE_COUNT, MAP_COUNT))
        maps = torch.cat([hidden.float(), upsample_channels(maps[..., :4].mT.flatten(3))], dim=3)
        return RPNOutput(
            DenseBoxes(points, boxes, output[..., 4]), maps.unflatten(0, (batch, slot_count))
        )


def _compute_inputs(tokens: Tensor, models: ClassModels) -> Tensor:
    """Return (B, L, C, channels) inputs for (B, L, F) `tokens`, scaled to about unit variance."""
    maps = apply_linear(tokens, models.map_weights.flatten(1, 2))
    maps = maps.unflatten(2, (-1, RIDGE_COUNT, MAP_COUNT))
    mode_cosines, average = models.compute_cosines(tokens)
    nearest = mode_cosines.amax(3)
    occupancy, geometry = maps[..., :4].mean(4), maps[..., 4:7].mean(3)  # centerness and offsets
    responses = torch.cat([occupancy, geometry[..., :1], nearest[..., -1:]], dim=3)
    rivals = compute_rival_max(responses.mT).mT
    summary = torch.cat([occupancy.mean(3, keepdim=True), geometry], dim=3)
    total = summary.sum(2, keepdim=True).expand_as(summary)
    priors = models.priors[:, None].expand(-1, tokens.shape[1], -1, -1)
    inputs = [2 * maps.flatten(3), 3 * nearest, 3 * average, 2 * rivals, total, priors]
    return torch.cat(inputs, dim=3)


@torch.no_grad()
def select_class_proposals(
    output: RPNOutput, *, size: tuple[int, int], count: int, pre_nms_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the boxes, slots and scores of each image's `count` best proposals.

    NMS runs within each class. If it leaves fewer than `count`, the rest have score 0.
    """
    batch, slot_count, height, width, _ = output.maps.shape
    scores = output.dense.logits.sigmoid().view(batch, -1)
    scores, indices = scores.topk(torch.sym_min(pre_nms_count, scores.shape[1]))
    boxes = box_ops.gather_boxes(output.dense.boxes.view(batch, -1, 4), indices)
    boxes, slots = box_ops.clip_boxes(boxes, size), indices // (height * width)
    groups = slots + slot_count * torch.arange(batch, device=slots.device)[:, None]
    scores = suppress_scores(
        boxes.flatten(0, 1), scores.flatten(), groups.flatten(), PROPOSAL_NMS_IOU
    ).view_as(scores)
    scores, indices = scores.topk(torch.sym_min(count, scores.shape[1]))
    return box_ops.gather_boxes(boxes, indices), slots.gather(1, indices), scores
