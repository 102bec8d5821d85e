"""The detector as two modules that can be exported for images of any size, or of one size.

They call the model's modules. Only Python loops and OpenCV calls are reimplemented with tensors.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.bundle.input_scale import InputScale
from detfs.bundle.model import Model
from detfs.data.resizing import AREA_INTERPOLATION_MAX_SCALE
from detfs.inference.postprocessing import generate_proposals, postprocess_detections
from detfs.modeling.anomaly_regions import find_unknown_regions
from detfs.modeling.backbones.frozen_vit import (
    PATCH,
    Features,
    FrozenViT,
    compute_attention_windows,
)
from detfs.modeling.backbones.transformer import Transformer
from detfs.modeling.exportable_ops import has_static_shapes
from detfs.modeling.nms import DetectionTensors, apply_nms
from detfs.modeling.rpn import STATIC_PROPOSAL_FACTOR

THRESHOLDS_NAME = "thresholds"


class PreprocessingGraph(nn.Module):
    """Resizes an image to one tile at the model's input scale."""

    def __init__(self, scale: InputScale) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return (H, PATCH, W, PATCH, 3) pixels, and the width and height of the input `image`."""
        size = torch.tensor([image.shape[1], image.shape[0]]).double()
        tokens = size.new_full([1], self.scale.tokens)
        if self.scale.zoom is not None:
            tokens = size[:1] * size[1:] * size.new_tensor([(self.scale.zoom / PATCH) ** 2])
        grid = (tokens * size / size.flip(0)).sqrt().minimum(tokens).round().clamp_min(1)
        use_area = grid[0] * PATCH < size.new_tensor(AREA_INTERPOLATION_MAX_SCALE) * size[0]
        columns, rows = (to_positive_int(side) for side in grid.long())
        filters = [
            _BoxFilter(length, count * PATCH, use_area)
            for length, count in zip(image.shape, (rows, columns), strict=False)
        ]
        pixels = _resize_planes(image.float().permute(2, 0, 1), filters)
        return pixels.reshape(rows, PATCH, columns, PATCH, 3), size.float()


class FixedSizePreprocessingGraph(nn.Module):
    """`PreprocessingGraph` for (1, 3, height, width) float RGB in [0, 255], of one `size`."""

    def __init__(self, scale: InputScale, size: tuple[int, int]) -> None:
        super().__init__()
        (tile,) = replace(scale, tiled=False).compute_tiles(size)
        self.size, (width, height) = size, tile.input_size
        self.grid = height // PATCH, width // PATCH
        use_area = torch.tensor(width < AREA_INTERPOLATION_MAX_SCALE * size[0])
        self.filters = _BoxFilter(size[1], height, use_area), _BoxFilter(size[0], width, use_area)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        pixels = _resize_planes(image[0], self.filters)
        size = torch.tensor(self.size, dtype=torch.float32)
        return pixels.reshape(self.grid[0], PATCH, self.grid[1], PATCH, 3), size


def to_positive_int(count: Tensor) -> int:
    value = count.item()
    torch._check(value >= 1)
    return value  # type: ignore[return-value]


class _BoxFilter:
    """Resizes an axis from `length` to `count`, by area interpolation or else bilinearly.

    Both are box filters: over an output pixel if `use_area`, else over one input pixel.
    """

    def __init__(self, length: int, count: int, use_area: Tensor) -> None:
        stop = torch.tensor([length]).float()
        step = stop / torch.tensor([count])
        centers, radius = (torch.arange(count) + 0.5) * step, step.where(use_area, 1) / 2
        low, high = (centers - radius).clamp_min(0), (centers + radius).minimum(stop)
        tap_count = to_positive_int((2 * radius).ceil().long()[0] + 1)
        taps = low.floor() + torch.arange(tap_count)[:, None]  # (K, count)
        self.weights = (high.minimum(taps + 1) - low.maximum(taps)).clamp_min(0) / (high - low)
        self.indices = taps.minimum(stop - 1).long().flatten()

    def resample_rows(self, planes: Tensor) -> Tensor:
        """Map (3, length, N) to (3, count, N)."""
        taps = planes.index_select(1, self.indices).unflatten(1, self.weights.shape)
        return (taps * self.weights[..., None]).sum(1)


def _resize_planes(planes: Tensor, filters: Sequence[_BoxFilter]) -> Tensor:
    """Resize (3, H, W) `planes` with the `filters` of both axes to rounded (h, w, 3) pixels."""
    transposed = filters[1].resample_rows(filters[0].resample_rows(planes).mT)
    return transposed.permute(2, 1, 0).round().clamp(0, 255)


class BatchedWindowViT(FrozenViT):
    """Encodes all attention windows in one batch, padded to the same size."""

    def __init__(self, *, vit: Transformer, grid: tuple[int, int] | None) -> None:
        """With a `grid` of rows and columns, the windows are constants."""
        super().__init__(vit=vit, checksum="")
        self.fixed_windows = None if grid is None else self._build_windows(grid)
        self.needs_mask = not self.fixed_windows or not all(
            windows.valid_mask.all() for windows in self.fixed_windows
        )

    def _build_windows(self, grid: Sequence[int]) -> list[_PaddedWindows]:
        axes = compute_attention_windows(torch.tensor([grid[0], grid[1]]))
        return [_PaddedWindows(self.vit, *axis) for axis in zip(axes, grid, strict=True)]

    def encode_patches(self, patches: Tensor) -> Tensor:
        rows, columns = self.fixed_windows or self._build_windows(patches.shape[1:3])
        indices = rows.indices[:, None, :, None] * patches.shape[2] + columns.indices[:, None]
        padded = F.embedding(indices, patches[0].flatten(0, 1))
        padded = padded + self.vit.interpolate_positions(
            rows.resampling_weights[:, None], columns.resampling_weights[None]
        )
        valid_mask = rows.valid_mask[:, None, :, None] & columns.valid_mask[None, :, None, :]
        valid_mask = valid_mask.flatten(2).flatten(0, 1)
        encoded = self.vit(
            padded.flatten(2, 3).flatten(0, 1), valid_mask if self.needs_mask else None
        )
        window_index = rows.window_index[:, None] * columns.indices.shape[0] + columns.window_index
        offset = rows.offset[:, None] * columns.indices.shape[1] + columns.offset
        return F.embedding(window_index * encoded.shape[1] + offset, encoded.flatten(0, 1))[None]


class _PaddedWindows:
    """The P attention windows along an axis of `length` tokens, each padded to N tokens."""

    def __init__(self, vit: Transformer, windows: Tensor, length: int) -> None:
        start, _, inner_stop, stop = windows.unbind(1)
        sizes = (stop - start)[:, None]
        offsets = torch.arange(to_positive_int(sizes.max()))
        self.valid_mask = offsets < sizes  # (P, N)
        self.indices = (start[:, None] + offsets) * self.valid_mask  # (P, N) on the axis
        self.resampling_weights = vit.compute_resampling_weights(offsets.float(), sizes)
        # (length,) for each token: the window whose inner range has it, and its index there.
        self.window_index = (torch.arange(length)[:, None] >= inner_stop).sum(1)
        self.offset = torch.arange(length) - start[self.window_index]


class DetectionGraph(nn.Module):
    """From the output of `PreprocessingGraph` to boxes, scores and labels, by descending score.

    For a model with the anomaly check, the anomaly map follows, and its regions have label C.
    With static shapes, the outputs are padded with zeros and the label -1.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.submodules = nn.ModuleList([model.backbone, *model.networks])
        self.enhancer, self.ood_scorer = model.enhancer, model.ood_scorer
        # Evaluate the cached property now, or tracing would cache a fake tensor.
        self.calibration_parameters = model.calibration_parameters

    def forward(self, tile: Tensor, size: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
        """`thresholds` has the minimum raw score, followed by each label's threshold."""
        pixels = tile.flatten(2, 3).flatten(0, 1)[None]
        if self.enhancer is not None:
            pixels = self.enhancer.enhance_pixels(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        features = self.model.backbone(pixels)
        detections, anomaly_map = detect_in_features(self.model, features, thresholds)
        boxes = detections.boxes * (size / torch.tensor(features.size)).repeat(2)
        detections = detections._replace(boxes=boxes.minimum(size.repeat(2)))
        if has_static_shapes():
            count = STATIC_PROPOSAL_FACTOR * self.model.settings.predict.proposals
            boxes, scores, labels = detections.select_top(count)
            labels = (labels + 1.0) * (scores > 0) - 1
            detections = DetectionTensors(boxes * (scores > 0)[:, None], scores, labels.long())
        outputs = tuple(detections)
        return outputs if anomaly_map is None else (*outputs, anomaly_map)


def detect_in_features(
    model: Model, features: Features, thresholds: Tensor
) -> tuple[DetectionTensors, Tensor | None]:
    """Return one tile's detections in input pixels, and its anomaly map. See `DetectionGraph`."""
    detections = DetectionTensors(torch.zeros(1, 4), torch.zeros(1), torch.zeros(1).long())
    if model.classes:
        candidates = generate_proposals(model, features)
        detections = postprocess_detections(model, candidates, thresholds[0])
        detections = detections.filter_boxes(detections.scores >= thresholds[1:][detections.labels])
        detections = apply_nms(detections, nms_iou=model.settings.predict.nms_iou)
    if model.memory_bank is None or not model.detects_anomalies:
        return detections, None
    anomaly_map = model.memory_bank.compute_scores(features.tokens[0])
    known_boxes = (detections.boxes / PATCH).where(detections.scores[:, None] > 0, -PATCH)
    boxes, scores = find_unknown_regions(anomaly_map, anomaly_map >= thresholds[-1], known_boxes)
    labels = torch.full_like(scores, len(model.classes), dtype=torch.long)
    regions = DetectionTensors(boxes * PATCH, scores, labels)
    detections = DetectionTensors.concatenate([detections, regions]) if model.classes else regions
    if has_static_shapes():
        return detections, anomaly_map
    return detections.select_boxes(detections.scores.argsort(descending=True)), anomaly_map
