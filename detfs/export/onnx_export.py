"""Exporting a detector as one ONNX file, which is verified against PyTorch before it is written."""

import copy
import json
import logging
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, replace
from numbers import Integral
from pathlib import Path

import numpy as np
import onnx
import torch

from detfs.bundle.model import Model, build_model
from detfs.data.image_geometry import Size
from detfs.errors import ConfigError, ModelError
from detfs.export import onnx_quantization
from detfs.export.onnx_graphs import (
    THRESHOLDS_NAME,
    BatchedWindowViT,
    DetectionGraph,
    FixedSizePreprocessingGraph,
    PreprocessingGraph,
)
from detfs.export.onnx_runner import OUTPUT_NAMES, Pixels, build_input, create_session
from detfs.export.onnx_tracing import export_graph, fold_constants
from detfs.export.onnx_verification import verify_export
from detfs.files import check_output, write_output
from detfs.inference.anomalies import get_anomaly_threshold
from detfs.modeling.backbones.frozen_vit import PATCH, FrozenViT
from detfs.modeling.backbones.low_rank import apply_adapter, get_adapter
from detfs.modeling.exportable_ops import use_static_shapes
from detfs.modeling.nms import MIN_SCORE
from detfs.structures import UNKNOWN, Dataset

log = logging.getLogger(__name__)

INTERMEDIATE_NAMES = ["tile", "size"]
ANOMALY_MAP_NAME = "anomaly_map"
MAX_SIDE = 16_384


def export_onnx(
    model: Model,
    path: Path,
    *,
    threshold: float | None,
    images: Iterable[Pixels],
    size: Size | None = None,
    int8_validation: Dataset | None = None,
    force: bool = False,
) -> onnx_quantization.QuantizationLoss | None:
    """Write `path`, after comparing the outputs on generated images and on `images`.

    With `size`, every shape in the graph is fixed. With `int8_validation`, the backbone is
    quantized, and the result is the AP on that dataset before and after.
    """
    _check_exportable(model, size)
    size = size and (int(size[0]), int(size[1]))
    if int8_validation is not None:
        onnx_quantization.check_validation(model, int8_validation)
    check_output(path, "onnx", force=force)
    model = _copy_to_cpu_fp32(model)
    thresholds = _get_label_thresholds(model, threshold)
    with nullcontext() if size is None else use_static_shapes():
        preprocessing_graph, onnx_model = _trace_model(model, size)
    compared_count = verify_export(
        model,
        create_session(preprocessing_graph.SerializeToString()),
        create_session(onnx_model.SerializeToString()),
        images,
        size,
    )
    log.info("ONNX Runtime agrees with PyTorch, compared on %d detections.", compared_count)

    # The thresholds were an input for the verification, and are a constant in the file.
    onnx_model.graph.input.pop()
    onnx_model.graph.initializer.add(name=THRESHOLDS_NAME)
    labels = model.classes + [UNKNOWN] * model.detects_anomalies
    metadata = {"classes": labels, "threshold": min(thresholds), "thresholds": thresholds}
    metadata |= {"nms_iou": model.settings.predict.nms_iou, **asdict(model.scale)}
    metadata |= {"patch_size": PATCH, "size": size}
    onnx.helper.set_model_props(onnx_model, {k: json.dumps(v) for k, v in metadata.items()})
    loss = None
    if int8_validation is not None:
        _set_thresholds(onnx_model, [0] * len(thresholds))  # AP needs every detection.
        onnx_model, loss = onnx_quantization.quantize_model(
            onnx_model, model, int8_validation, size
        )
    _set_thresholds(onnx_model, thresholds)
    serialized = onnx_model.SerializeToString()
    onnx.checker.check_model(serialized)
    with write_output(path, "onnx", force=force) as temporary_path:
        temporary_path.write_bytes(serialized)
    return loss


def _check_exportable(model: Model, size: Size | None) -> None:
    remedy = "Run this model with `detfs serve` or in Python"
    if not isinstance(model.backbone, FrozenViT) and model.has_frozen_backbone:
        raise ModelError(
            "Nothing was exported: of the frozen backbones, only DINOv2 with registers can be "
            f"exported to ONNX. {remedy}."
        )
    if model.settings.network.deformable and not model.has_frozen_backbone:
        raise ModelError(
            f"Nothing was exported: deformable convolutions cannot be exported. {remedy}, or "
            "train with network.deformable=false."
        )
    if size is None:
        return
    if not (len(size) == 2 and all(isinstance(n, Integral) and 1 <= n <= MAX_SIDE for n in size)):
        raise ConfigError(f"`size` must be a width and a height from 1 to {MAX_SIDE}, not {size}.")
    if model.scale.zoom is not None and len(tiles := model.scale.compute_tiles(size)) > 1:
        _, _, width, height = tiles[0].region
        raise ModelError(
            f"Nothing was exported: the model splits an image of {size[0]}x{size[1]} into "
            f"{len(tiles)} tiles, and a fixed-size file takes one, such as {width}x{height}. Pass "
            "that as `size`, or omit it and run the file with detfs.export.onnx_runner."
        )


def _get_label_thresholds(model: Model, threshold: float | None) -> list[float]:
    """Return the threshold of each class, and last that of the anomalous regions if it applies."""
    thresholds = [
        model.get_threshold(name) if threshold is None else threshold for name in model.classes
    ]
    return thresholds + [get_anomaly_threshold(model, threshold)] * model.detects_anomalies


def _copy_to_cpu_fp32(model: Model) -> Model:
    settings = replace(model.settings, precision="fp32")
    cpu_model = build_model(settings, device="cpu", checksum=model.backbone.checksum)
    networks = [copy.deepcopy(network).cpu().requires_grad_(False) for network in model.networks]
    for network in networks:  # A trace cannot branch on the mask's values.
        network.may_suppress_parts = bool(network.part_suppression_mask.any())
    enhancer = model.enhancer and copy.deepcopy(model.enhancer).cpu().requires_grad_(False)
    ood_scorer = model.ood_scorer and copy.deepcopy(model.ood_scorer).cpu()
    model = replace(model, networks=networks, enhancer=enhancer, ood_scorer=ood_scorer)
    model = replace(
        model, memory_bank=model.memory_bank and model.memory_bank.to(torch.device("cpu"))
    )
    adapter = get_adapter(model.backbone)
    backbone = apply_adapter(cpu_model.backbone, adapter) if adapter else cpu_model.backbone
    return replace(model, settings=settings, runtime=cpu_model.runtime, backbone=backbone)


def _set_thresholds(onnx_model: onnx.ModelProto, thresholds: list[float]) -> None:
    (tensor,) = (item for item in onnx_model.graph.initializer if item.name == THRESHOLDS_NAME)
    values = np.array([MIN_SCORE, *thresholds], np.float32)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, THRESHOLDS_NAME))


def _trace_model(model: Model, size: Size | None) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Return the graph that resizes an image, and the whole detector."""
    width, height = size or (500, 375)
    pixels = np.zeros((height, width, 3), np.uint8)
    inputs = build_input(pixels, is_fixed_size=size is not None)
    preprocessing: torch.nn.Module
    if size is None:
        preprocessing, grid = PreprocessingGraph(model.scale), (24, 32)
        image_dimensions = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        tile_dimensions = dict.fromkeys((0, 2), torch.export.Dim.DYNAMIC)
    else:
        fixed = FixedSizePreprocessingGraph(model.scale, size)
        preprocessing, grid, image_dimensions, tile_dimensions = fixed, fixed.grid, {}, {}
    if isinstance(model.backbone, FrozenViT):
        backbone = BatchedWindowViT(vit=model.backbone.vit, grid=None if size is None else grid)
        model = replace(model, backbone=backbone)
    preprocessing_graph = export_graph(
        preprocessing,
        {name: torch.from_numpy(array) for name, array in inputs.items()},
        image_dimensions,
        INTERMEDIATE_NAMES,
    )
    detection_graph = export_graph(
        DetectionGraph(model),
        {
            "tile": torch.zeros(grid[0], PATCH, grid[1], PATCH, 3),
            "size": torch.ones(2),
            THRESHOLDS_NAME: torch.zeros(1 + len(model.classes) + model.detects_anomalies),
        },
        tile_dimensions,
        OUTPUT_NAMES + [ANOMALY_MAP_NAME] * model.detects_anomalies,
    )
    prefixed = onnx.compose.add_prefix(preprocessing_graph, "preprocessing/", rename_inputs=False)
    io_map = [(f"preprocessing/{name}", name) for name in INTERMEDIATE_NAMES]
    merged = onnx.compose.merge_models(
        prefixed, detection_graph, io_map, name="detfs", producer_name="detfs"
    )
    if size is None:
        _name_dimensions(merged.graph)
    return preprocessing_graph, fold_constants(merged)


def _name_dimensions(graph: onnx.GraphProto) -> None:
    for axis, name in enumerate(("height", "width")):
        graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    for output in graph.output:
        names = ("rows", "columns") if output.name == ANOMALY_MAP_NAME else ("objects",)
        for dimension, name in zip(output.type.tensor_type.shape.dim, names, strict=False):
            dimension.dim_param = name
