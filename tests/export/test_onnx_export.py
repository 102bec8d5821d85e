"""Exports of a tiled model with class maps, an enhancer and good parts, at a low resolution."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from detfs import Detector
from detfs.bundle.input_scale import InputScale
from detfs.bundle.runtime import use_seed
from detfs.cli.main import main
from detfs.data import tiling
from detfs.data.images import save_image
from detfs.data.resizing import resize_image
from detfs.errors import ConfigError, ImageError, ModelError
from detfs.export import onnx_export
from detfs.export.onnx_graphs import FixedSizePreprocessingGraph, PreprocessingGraph
from detfs.export.onnx_runner import OnnxDetector, build_input, create_session, onnxruntime
from detfs.files import is_unmodified_output
from detfs.metrics.iou import compute_pairwise_iou
from detfs.modeling.backbones import frozen_vit
from detfs.modeling.backbones.low_rank import LowRankAdapter, apply_adapter
from detfs.modeling.enhancer import ImageEnhancer

ROOT = Path(__file__).parents[2]
UNUSUAL_CLASS_NAME = 'rost "é", =1'
FIXED_GRID = (12, 9)
OUTPUT_NAMES = ["boxes", "scores", "labels", "anomaly_map"]
RUNTIME_SHAPE_OPERATORS = {"Shape", "Range", "NonZero", "NonMaxSuppression", "If", "Loop"}


@pytest.fixture(scope="module")
def detector(real_backbone, make_dataset, tmp_path_factory):
    """Encodes an image of more than 150 tokens in attention windows."""
    directory = tmp_path_factory.mktemp("good")
    detector = Detector.pretrained(device="cpu", overrides=["precision=fp32", "learn.zoom=0.5"])
    with use_seed(0):
        adapter = LowRankAdapter.create_identity(detector.model.backbone, rank=1)
        adapter.up[0].data.normal_(0, 0.3)
    backbone = apply_adapter(detector.model.backbone, adapter)
    detector.model = replace(detector.model, backbone=backbone)
    detector.learn(replace(make_dataset(1), classes=["a", "b", UNUSUAL_CLASS_NAME]), finetune=False)
    detector.set_thresholds(dict.fromkeys(detector.classes, 0.01) | {"b": 0.02})
    enhancer = ImageEnhancer()
    enhancer.gain_offset_predictor.output[-1].bias.data[:2] = 0.2
    detector.model = replace(detector.model, enhancer=enhancer)
    for index, image in enumerate(make_dataset(2, seed=5).images):
        save_image(image.source, directory / f"{index}.png")
    detector.learn(good=directory)
    assert detector.model.network.class_maps is not None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frozen_vit, "MAX_GLOBAL_ATTENTION_TOKENS", 150)
        patch.setattr(frozen_vit, "ATTENTION_WINDOW_SIZE", 10)
        yield detector


@pytest.fixture(scope="module")
def make_pixels(make_dataset):
    """Generates an image of a token grid, which halving does not round."""
    source = make_dataset(1, seed=3).images[0].source
    return lambda grid: resize_image(source, np.multiply(grid, 14)).repeat(2, 0).repeat(2, 1)


@pytest.fixture(scope="module")
def any_size_path(detector, tmp_path_factory):
    detector.export(path := tmp_path_factory.mktemp("any_size") / "defects.onnx")
    return path


@pytest.fixture(scope="module")
def session(any_size_path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return create_session(any_size_path, options)


@pytest.fixture(scope="module")
def fixed_size_path(detector, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fixed_size")
    detector.save(directory / "model")
    options = ["--model", directory / "model", "--out", directory / "fixed.onnx"]
    assert main(["export", *map(str, options), "--size", "336x252", "--set", "precision=fp32"]) == 0
    return directory / "fixed.onnx"


def assert_same_detections(outputs, expected):
    boxes, scores, labels, anomaly_map = outputs
    assert len(expected) >= 3 and len(scores) == pytest.approx(len(expected), rel=0.05)
    assert scores.min() >= 0.01 and (scores[labels == 1] >= 0.02).all()
    assert (np.diff(scores) <= 0).all() and labels[:5].tolist() == expected.class_id[:5].tolist()
    np.testing.assert_allclose(boxes[:5], expected.boxes[:5], atol=1)
    np.testing.assert_allclose(scores[:5], expected.scores[:5], rtol=0.02)
    np.testing.assert_allclose(anomaly_map, expected.anomaly_map, atol=0.01)


@pytest.mark.parametrize("grid", [(12, 9), (9, 21), (41, 4)])
def test_exported_model_matches_detector_predictions(detector, session, make_pixels, grid):
    pixels = make_pixels(grid)

    outputs = session.run(None, {"picture": pixels})

    assert_same_detections(outputs, detector.predict(pixels))
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["a", "b", UNUSUAL_CLASS_NAME, "unknown"]


def test_exported_model_returns_empty_outputs_for_image_without_objects(any_size_path):
    graph = onnx.load(any_size_path)
    (thresholds,) = (tensor for tensor in graph.graph.initializer if tensor.name == "thresholds")
    thresholds.raw_data = np.float32([0.99] * 4 + [1.1]).tobytes()
    session = create_session(graph.SerializeToString())

    for shape in [(1, 1, 3), (240, 320, 3)]:
        boxes, scores, labels, _ = session.run(None, {"picture": np.zeros(shape, np.uint8)})
        assert (boxes.shape, scores.shape, labels.shape) == ((0, 4), (0,), (0,))


def test_export_writes_replaceable_file_without_local_paths(any_size_path):
    content = any_size_path.read_bytes()

    assert is_unmodified_output(any_size_path, "onnx")
    assert b".py" + b'", line' not in content and str(ROOT).encode() not in content


@pytest.mark.parametrize("keyword", ["InferenceSession", "OnnxDetector"])
def test_manual_example_runs_without_torch(detector, any_size_path, make_pixels, keyword):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S)
    (example,) = (text for text in examples if keyword in text)
    save_image(make_pixels(FIXED_GRID), any_size_path.with_name("part.jpg"))
    epilogue = "import sys; assert not {'torch', 'onnx', 'PIL', 'msgspec'} & set(sys.modules)"

    stdout = subprocess.check_output(
        [sys.executable, "-Xutf8", "-c", example + epilogue], cwd=any_size_path.parent
    ).decode()

    assert len(example.splitlines()) <= 10 and UNUSUAL_CLASS_NAME in stdout


def test_onnx_detector_matches_tiled_prediction(detector, session, make_pixels, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_TILE_TOKENS", 15 * 15)
    monkeypatch.setattr(tiling, "TILE_SIZE_PATCHES", 18)
    pixels = np.tile(make_pixels((12, 9)), (2, 2, 1))[:480]

    actual = OnnxDetector(session).predict(pixels)

    expected = detector.predict(pixels).select_classes(detector.classes)[:8]
    assert len(detector.model.scale.compute_tiles((672, 480))) == 3 and len(expected) == 8
    indices = compute_pairwise_iou(expected.boxes, actual.boxes).argmax(1)
    assert actual.labels[indices] == expected.labels and (np.diff(actual.scores) <= 0).all()
    np.testing.assert_allclose(actual.boxes[indices], expected.boxes, atol=3)


def run_onnxruntime(path, inputs):
    return create_session(path).run(OUTPUT_NAMES, inputs)


def run_opencv(path, inputs):
    network = cv2.dnn.readNetFromONNX(path)
    network.setInput(inputs["image"])
    return network.forward(OUTPUT_NAMES)


def run_openvino(path, inputs):
    openvino = pytest.importorskip("openvino")
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(model(inputs).values())


@pytest.mark.parametrize("run_graph", [run_onnxruntime, run_opencv, run_openvino])
def test_fixed_size_export_matches_detector(detector, fixed_size_path, make_pixels, run_graph):
    pixels = make_pixels(FIXED_GRID)

    *rows, anomaly_map = run_graph(fixed_size_path, build_input(pixels, is_fixed_size=True))

    is_object = rows[2] >= 0
    assert_same_detections([*(x[is_object] for x in rows), anomaly_map], detector.predict(pixels))
    assert len(is_object) == 300 and not any(x[~is_object].any() for x in rows[:2])


def test_fixed_size_export_has_standard_operators_and_static_shapes(fixed_size_path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(fixed_size_path), strict_mode=True).graph

    types = [value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)]
    assert len(types) > len(graph.node) and {node.domain for node in graph.node} == {""}
    assert not RUNTIME_SHAPE_OPERATORS & {node.op_type for node in graph.node}
    assert all(item.HasField("shape") for item in types)
    assert all(dimension.dim_value > 0 for item in types for dimension in item.shape.dim)
    assert onnx.TensorProto.UINT8 not in {item.elem_type for item in types}


def test_onnx_detector_drops_padding_and_rejects_other_sizes(
    detector, fixed_size_path, make_pixels
):
    onnx_detector, pixels = OnnxDetector(fixed_size_path), make_pixels(FIXED_GRID)

    assert onnx_detector.predict(pixels).labels == detector.predict(pixels).labels
    with pytest.raises(ImageError, match="exported for 336x252"):
        onnx_detector.predict(pixels[:100])
    with pytest.raises(ImageError, match="uint8 RGB"):
        onnx_detector.predict(pixels[..., 0])


@pytest.mark.parametrize(
    ("options", "error_class", "message"),
    [
        ({"size": (4000, 3000)}, ModelError, r"into \d+ tiles"),
        ({"size": (0, 100)}, ConfigError, "from 1 to"),
        ({"size": (10.5, 100)}, ConfigError, "from 1 to"),
        ({"int8": True}, ConfigError, "validation"),
    ],
)
def test_export_rejects_invalid_options(detector, tmp_path, options, error_class, message):
    with pytest.raises(error_class, match=message):
        detector.export(tmp_path / "model.onnx", **options)

    assert not list(tmp_path.iterdir())


def test_export_has_the_similarity_head_only_for_imprinted_classes_without_class_maps(
    fixed_size_path, tiny_model, make_dataset, tmp_path
):
    detector, dataset = Detector.load(tiny_model, device="cpu"), make_dataset(1)
    detector.learn(dataset, finetune=False, only_new=True)
    height, width, _ = dataset.images[0].source.shape

    detector.export(tmp_path / "imprinted.onnx", size=(width, height))

    assert b"similarity_head" in (tmp_path / "imprinted.onnx").read_bytes()
    assert b"similarity_head" not in fixed_size_path.read_bytes()


def test_export_accepts_paper_preset_and_rejects_mismatching_graph(
    tiny_resnet, make_dataset, tmp_path, monkeypatch
):
    detector = Detector.train(make_dataset(2), preset="paper", overrides=tiny_resnet, device="cpu")
    graphs, export_graph = [], onnx_export.export_graph
    monkeypatch.setattr(
        onnx_export,
        "export_graph",
        lambda *arguments: graphs.append(export_graph(*arguments)) or graphs[-1],
    )
    detector.export(tmp_path / "matching.onnx", threshold=0)

    monkeypatch.setattr(onnx_export, "export_graph", lambda *_: graphs.pop(0))
    detector.model.network.box_head.output.bias.data[0] += 5
    with pytest.raises(ModelError, match="differ in the detections"):
        detector.export(tmp_path / "mismatching.onnx")

    assert (tmp_path / "matching.onnx").exists()
    assert not (tmp_path / "mismatching.onnx").exists()


def test_onnxruntime_is_imported_only_after_telemetry_is_disabled():
    script = (
        "import os, sys, detfs.detector, detfs.cli.hydra_tools;"
        "assert 'onnxruntime' not in sys.modules;"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'onnxruntime'"
        " and print(os.environ['ORT_DISABLE_TELEMETRY']));"
        "import detfs.export.onnx_export"
    )
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0", "CI": "true"}

    assert subprocess.check_output([sys.executable, "-c", script], env=environment).strip() == b"1"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(20, 700),
    st.integers(20, 700),
    st.sampled_from([InputScale(100), InputScale(2304, 0.8)]),
)
def test_preprocessing_graph_matches_opencv_resizing(width, height, scale):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)

    actual, _ = PreprocessingGraph(scale)(torch.from_numpy(pixels))
    planes = torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    fixed_size_actual, _ = FixedSizePreprocessingGraph(scale, (width, height))(planes)

    (expected,) = (tile.crop_tile(pixels) for tile in scale.compute_tiles((width, height)))
    assert np.abs(actual.flatten(2, 3).flatten(0, 1).numpy() - expected.astype(int)).max() <= 1
    torch.testing.assert_close(fixed_size_actual, actual)
