"""The forms of the detector's operations that a fixed-size export uses, run eagerly."""

from dataclasses import replace

import pytest
import torch

from detfs import Detector
from detfs.export.onnx_graphs import BatchedWindowViT, detect_in_features
from detfs.modeling import box_ops
from detfs.modeling.anomaly_regions import find_unknown_regions
from detfs.modeling.exportable_ops import suppress_scores, use_static_shapes


@pytest.mark.parametrize("class_count", [None, 3])
def test_static_nms_equals_greedy_nms(class_count):
    generator = torch.Generator().manual_seed(0)
    boxes = box_ops.sample_random_boxes((200, 200), 400, generator)
    scores = torch.rand(400, generator=generator)
    labels = class_count and torch.randint(class_count, (400,), generator=generator)

    with use_static_shapes():
        actual = suppress_scores(boxes, scores, labels, 0.5)

    assert 0 < actual.count_nonzero() < 400
    torch.testing.assert_close(actual, suppress_scores(boxes, scores, labels, 0.5))


def test_static_nms_keeps_no_overlapping_boxes_of_a_long_chain_of_equal_scores():
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(40)[:, None] * torch.tensor([3, 0, 3, 0])

    with use_static_shapes():
        kept_boxes = boxes[suppress_scores(boxes, torch.ones(40), None, 0.5) > 0]

    assert len(kept_boxes) > 1
    assert box_ops.compute_iou(kept_boxes[:, None], kept_boxes).fill_diagonal_(0).max() <= 0.5


def test_static_anomaly_regions_equal_the_selected_ones():
    anomaly_map = torch.rand(12, 16, generator=torch.Generator().manual_seed(0))
    arguments = anomaly_map, anomaly_map > 0.8, torch.tensor([[0.0, 0, 5, 5]])

    with use_static_shapes():
        boxes, scores = find_unknown_regions(*arguments)

    assert len(scores) == anomaly_map.numel() and scores.count_nonzero() > 1
    actual = boxes[scores > 0], scores[scores > 0]
    torch.testing.assert_close(actual, find_unknown_regions(*arguments))


def test_constant_attention_windows_give_the_tokens_of_separate_windows(tiny_model):
    backbone = Detector.load(tiny_model, device="cpu", overrides=["precision=fp32"]).model.backbone
    pixels = torch.randint(256, (1, 14 * 29, 14 * 39, 3), dtype=torch.uint8)

    actual = BatchedWindowViT(vit=backbone.vit, grid=(29, 39))(pixels)

    torch.testing.assert_close(actual.tokens, backbone(pixels).tokens, atol=1e-4, rtol=1e-4)


def test_static_shapes_keep_the_top_detections_of_two_networks(tiny_model, make_dataset):
    model = Detector.load(tiny_model, device="cpu", overrides=["precision=fp32"]).model
    model = replace(model, networks=model.networks * 2, classes=[*model.classes, "a", "b", "c"])
    (tile,) = model.scale.compute_tiles((320, 240))
    features = model.extract_features(tile.crop_tile(make_dataset(1).images[0].source))
    thresholds = torch.full([7], 0.01)

    with use_static_shapes():
        actual, _ = detect_in_features(model, features, thresholds)

    expected, _ = detect_in_features(model, features, thresholds)
    assert len(expected.scores) >= 6 and actual.scores.count_nonzero() == len(expected.scores)
    torch.testing.assert_close(actual.select_top(len(expected.scores)).scores, expected.scores)
