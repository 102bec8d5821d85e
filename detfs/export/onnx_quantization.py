"""Static int8 quantization of an exported detector's backbone, and its loss of AP."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from detfs.bundle.model import Model
from detfs.data.image_geometry import Size
from detfs.data.images import load_labeled_image
from detfs.data.resizing import get_image_size, resize_image, scale_boxes
from detfs.errors import ModelError
from detfs.evaluation.metrics import compute_metrics
from detfs.export.onnx_runner import OnnxDetector, build_input, create_session
from detfs.export.onnx_tracing import remove_annotations, suppress_warnings
from detfs.export.onnx_verification import fit_to_graph
from detfs.fewshot.calibration import check_validation_dataset
from detfs.structures import Dataset
from detfs.training.loop import track_progress

CALIBRATION_IMAGE_COUNT = 8
BACKBONE_NODE_NAME = re.compile(r"\.(vit\.layers|resnet|extractor)\.")

type Inputs = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class QuantizationLoss:
    """The AP of an exported detector on the validation images, before and after quantization."""

    float_ap: float
    int8_ap: float

    def __str__(self) -> str:
        loss = self.float_ap - self.int8_ap
        return (
            f"AP is {self.float_ap:.1f} in float32 and {self.int8_ap:.1f} in int8: "
            f"a {'gain' if loss < 0 else 'loss'} of {abs(loss):.1f}."
        )


def check_validation(model: Model, validation: Dataset) -> None:
    if model.detects_anomalies:
        raise ModelError(
            "Nothing was exported: quantization would shift the scores of the anomaly check, "
            "which AP does not measure. Omit `int8`, or set predict.anomalies=false."
        )
    check_validation_dataset(validation, model.classes, {})


def quantize_model(
    float_model: onnx.ModelProto, model: Model, validation: Dataset, size: Size | None
) -> tuple[onnx.ModelProto, QuantizationLoss]:
    """Quantize `float_model`, the export of `model`, whose thresholds must be 0."""
    from onnxruntime import quantization  # only after `onnx_runner` has disabled telemetry

    step = max(1, len(validation.images) // CALIBRATION_IMAGE_COUNT)
    samples = [
        build_input(
            fit_to_graph(load_labeled_image(image)[0], model.scale, size),
            is_fixed_size=size is not None,
        )
        for image in validation.images[::step][:CALIBRATION_IMAGE_COUNT]
    ]
    float_ap = _compute_ap(float_model, validation, size)
    constants = {tensor.name for tensor in float_model.graph.initializer}
    nodes = [
        node
        for node in float_model.graph.node
        if node.op_type in ("MatMul", "Conv")
        and node.input[1] in constants
        and BACKBONE_NODE_NAME.search(node.name)
    ]
    node_names = [node.name for node in nodes]
    _equalize_channels(float_model, [node for node in nodes if node.op_type == "MatMul"], samples)

    class SampleReader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Inputs | None:
            return samples.pop() if samples else None

    with tempfile.TemporaryDirectory() as directory, suppress_warnings():
        onnx.save(float_model, float_path := Path(directory, "float32.onnx"))
        quantization.quantize_static(
            float_path,
            int8_path := Path(directory, "int8.onnx"),
            SampleReader(),
            op_types_to_quantize=["MatMul", "Conv"],
            nodes_to_quantize=node_names,
            per_channel=True,
            reduce_range=True,  # Without VNNI, x86 kernels saturate on 8-bit weights.
            extra_options={
                "ActivationSymmetric": model.has_frozen_backbone,
                "OpTypesToExcludeOutputQuantization": ["MatMul"],
            },
        )
        int8_model = onnx.load(int8_path)
    remove_annotations(int8_model)
    _prevent_gemm_fusion(int8_model, node_names)
    return int8_model, QuantizationLoss(float_ap, _compute_ap(int8_model, validation, size))


def _equalize_channels(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], samples: Sequence[Inputs]
) -> None:
    """Move half of each input channel's range into the weights of the MatMul `nodes`.

    A transformer has a few large channels, which would take the whole range of int8. This is
    SmoothQuant (Xiao et al. 2023).
    """
    if not nodes:
        return
    graph, input_names = model.graph, [node.input[0] for node in nodes]
    graph.output.extend(map(helper.make_empty_tensor_value_info, input_names))
    session = create_session(model.SerializeToString())
    del graph.output[-len(nodes) :]
    ranges = [
        [np.abs(x).reshape(-1, x.shape[-1]).max(0) for x in session.run(input_names, sample)]
        for sample in samples
    ]
    tensors, scalings = {tensor.name: tensor for tensor in graph.initializer}, {}
    for node, channel_ranges in zip(nodes, zip(*ranges, strict=True), strict=True):
        weights = numpy_helper.to_array(tensor := tensors[node.input[1]])
        scales = np.sqrt((np.max(channel_ranges, axis=0) + 1e-3) / (np.abs(weights).max(1) + 1e-5))
        tensor.CopyFrom(numpy_helper.from_array(weights * scales[:, None], tensor.name))
        factors = numpy_helper.from_array(1 / scales, f"{node.name}/factors")
        graph.initializer.append(factors)
        name = f"{node.name}/equalized"
        scalings[node.name] = helper.make_node("Mul", [node.input[0], factors.name], [name], name)
        node.input[0] = name
    for index, node in reversed(list(enumerate(graph.node))):
        if node.name in scalings:
            graph.node.insert(index, scalings[node.name])


def _prevent_gemm_fusion(model: onnx.ModelProto, node_names: Sequence[str]) -> None:
    """Give each bias rank 3, or ONNX Runtime fuses it with its MatMul into a float32 Gemm."""
    nodes = model.graph.node
    products = {n.output[0] for n in nodes if n.op_type == "MatMul" and n.name in node_names}
    biases = {n.input[1] for n in nodes if n.op_type == "Add" and n.input[0] in products}
    for tensor in model.graph.initializer:
        if tensor.name in biases and len(tensor.dims) == 1:
            tensor.dims[:] = [1, 1, *tensor.dims]


def _compute_ap(model: onnx.ModelProto, validation: Dataset, size: Size | None) -> float:
    detector, results = OnnxDetector(create_session(model.SerializeToString())), []
    for image in track_progress(validation.images, "validating"):
        pixels = load_labeled_image(image)[0]
        detections = detector.predict(pixels if size is None else resize_image(pixels, size))
        image_size = get_image_size(pixels)
        boxes = scale_boxes(detections.boxes, size or image_size, image_size)
        results.append(replace(detections, boxes=boxes, image_size=image_size))
    return compute_metrics(validation, results, detector.classes).ap
