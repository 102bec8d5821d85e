from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from detfs import Detector
from detfs.bundle.input_scale import InputScale
from detfs.bundle.model import build_model
from detfs.bundle.pyramid_builder import build_pyramid_network
from detfs.config import compose_settings
from detfs.modeling.anchor_rpn import AnchorPredictions, AnchorRPN
from detfs.modeling.backbones.deformable import DeformableConv
from detfs.modeling.backbones.resnet import build_resnet
from detfs.modeling.legacy_pyramid_rcnn import LegacyPyramidRCNN
from detfs.modeling.pyramid_rcnn import match_proposals
from detfs.modeling.targets import IGNORED, Targets
from detfs.training.step_schedule import build_detection_schedule

SMALL_OVERRIDES = ["backbone.name=timm/test_resnet", "network.map_channels=8", "precision=fp32"]


def build_paper_model(*overrides):
    """An untrained model with two random classes."""
    settings = compose_settings("paper", overrides=[*SMALL_OVERRIDES, *overrides])
    model = replace(build_model(settings, device="cpu"), classes=["a", "b"])
    model.network.reset_classes(class_count=2, background_count=0)
    modes = F.normalize(torch.randn(2, 5, 256, generator=torch.Generator().manual_seed(0)), dim=2)
    model.network.classifier.set_classes(modes, modes.any(-1), torch.tensor([1, 1]))
    return model


def generate_pixels():
    return np.random.default_rng(0).integers(256, size=(84, 112, 3), dtype=np.uint8)


def test_paper_preset_has_published_head():
    network = build_paper_model().network

    layers = [layer for layer in network.box_head.hidden if isinstance(layer, nn.Linear)]
    assert [layer.out_features for layer in (*layers, network.embedding)] == [1024, 1024, 256]
    assert network.box_head.output.out_features == 4  # class-agnostic
    assert (network.classifier.sigma, network.classifier.margin) == (0.5, 0.5)


def test_generate_anchors_spans_32_to_512_pixels_on_five_levels():
    rpn = AnchorRPN(channels=1, strides=[4, 8, 16, 32, 64])

    anchors = rpn.generate_anchors([torch.zeros(1, 1, 2, 1)] * 5)

    assert [level[1].tolist() for level in anchors] == [
        [-half, -half, half, half] for half in (16, 32, 64, 128, 256)
    ]
    assert (anchors[4][3:] - anchors[4][:3]).tolist() == [[64, 0, 64, 0]] * 3


def test_rpn_losses_skip_anchors_of_intermediate_iou_and_on_ignored_boxes():
    # The IoU with the object is 0.8, 0.5, 0 and 0. The last anchor is on the ignored box.
    anchors = torch.tensor([[0.0, 0, 10, 8], [0, 0, 10, 5], [50, 50, 60, 60], [80, 0, 90, 10]])
    logits = torch.zeros(1, 4, requires_grad=True)
    boxes, labels = torch.tensor([[0.0, 0, 10, 10], [80, 0, 90, 10]]), torch.tensor([0, IGNORED])

    losses = AnchorRPN(channels=1, strides=[8]).compute_losses(
        AnchorPredictions(anchors, [4], logits, torch.zeros(1, 4, 4)),
        Targets.from_sequences([boxes], [labels], 1),
        [torch.Generator()],
    )
    losses["proposal_score"].backward()

    assert logits.grad.sign().tolist() == [[-1, 0, 1, 0]]
    # dy is 1/8 and dh is log(10/8); both are in the linear range of the smooth L1 loss.
    assert losses["proposal_box"] == pytest.approx((1 / 8 + np.log(10 / 8) - 1 / 9) / 256)


def test_forward_roi_train_averages_losses_of_hardest_regions():
    model = build_paper_model("network.head_width=16", "network.hard_examples=2")
    network, features = model.network, model.extract_features(generate_pixels())
    gt_box = torch.tensor([[10.0, 10, 50, 50]])
    proposals = torch.tensor([[[60.0, 0, 100, 40], [10, 10, 50, 45], [20, 10, 50, 42]]])
    targets = Targets.from_sequences([gt_box], [torch.tensor([1])], 1)
    maps = network.compute_feature_maps(features)

    def compute_total_loss(hard_examples, objectness):
        network.hard_examples = hard_examples
        output = network.forward_roi_train(maps, features.size, proposals, objectness, targets)
        return hard_examples * sum(output.losses.values()).item(), output

    gt_loss, _ = compute_total_loss(4, torch.zeros(1, 3))
    region_losses = [compute_total_loss(4, row[None])[0] - gt_loss for row in torch.eye(3)]
    total_loss, output = compute_total_loss(2, torch.ones(1, 3))

    assert total_loss == pytest.approx(sum(sorted([gt_loss, *region_losses])[-2:]), rel=1e-4)
    assert (output.iou > 0.7).sum() == 2  # FAFRCNN's instances, whether or not they are hard


def test_match_proposals_returns_top_matching_proposal_or_original_box():
    proposals = torch.tensor([[0.0, 0, 10, 6], [0, 0, 10, 8], [0, 0, 10, 9]])
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30]])

    assert match_proposals(proposals, boxes).tolist() == [[0, 0, 10, 8], [20, 20, 30, 30]]


def test_deformable_convolution_starts_as_plain_convolution_and_learns_offsets():
    convolution, maps = nn.Conv2d(8, 4, 3, 2, 1, bias=False), torch.randn(1, 8, 7, 6)
    deformable = DeformableConv(convolution)

    (output := deformable(maps)).square().sum().backward()

    torch.testing.assert_close(output, convolution(maps), atol=1e-5, rtol=0)
    assert deformable.offset.weight.grad.any()
    resnet = build_resnet("timm/test_resnet", [2, 3, 4], deformable=True)
    assert sum(isinstance(module, DeformableConv) for module in resnet.modules()) == 3


def test_untiled_scale_keeps_full_size_image_whole():
    (tile,) = InputScale(2450, tiled=False).compute_tiles((500, 375))

    assert tile.input_size == (798, 602) and len(InputScale(2450).compute_tiles((500, 375))) > 1


def test_detection_schedule_warms_up_and_decays_in_steps():
    schedule = build_detection_schedule(10_000, [0.2, 0.3])

    factors = [schedule.compute_learning_rate_factor(s, 10_000) for s in (0, 250, 1999, 2000, 3000)]

    assert factors == pytest.approx([0.1, 1, 1, 0.1, 0.01])


def test_load_restores_legacy_architecture_from_its_tensors(tmp_path):
    model = build_paper_model("network.head_width=16", "train.tokens=48")
    legacy = build_pyramid_network(model.settings, model.network.classifier, LegacyPyramidRCNN)
    legacy.is_imprinted = model.network.is_imprinted
    detector = Detector(replace(model, networks=[legacy]))
    detector.save(tmp_path / "model")

    loaded = Detector.load(tmp_path / "model", device="cpu", overrides=["precision=fp32"])

    assert type(loaded.model.network) is LegacyPyramidRCNN
    assert {"norms.0.weight", "box_head.hidden.3.weight"} < loaded.model.network.state_dict().keys()
    features = model.extract_features(generate_pixels())
    with torch.no_grad():
        expected, actual = (d.model.network(features, count=5) for d in (detector, loaded))
    torch.testing.assert_close(actual.boxes, expected.boxes, atol=0.01, rtol=0)
