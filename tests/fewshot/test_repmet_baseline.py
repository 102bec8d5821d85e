import colorsys

import cv2
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from detfs import Detector
from detfs.config import quote_override_value
from detfs.errors import ConfigError, ModelError
from detfs.modeling.backbones.frozen_vit import normalize_imagenet
from detfs.structures import Dataset, LabeledImage

WIDTH, HEIGHT = 126, 98
HUES = {f"hue{index}": index / 9 for index in range(9)}
NOVEL_CLASSES = ["hue1", "hue4", "hue7"]
BASE_CLASSES = [name for name in HUES if name not in NOVEL_CLASSES]


def generate_ellipses(classes, image_count, seed):
    """Each image has an outlined ellipse in each half, whose hue is the class."""
    rng, images = np.random.default_rng(seed), []
    for index in range(image_count):
        pixels = rng.normal(120, 8, (HEIGHT, WIDTH, 3)).clip(0, 255).astype(np.uint8)
        labels, boxes = np.arange(2 * index, 2 * index + 2) % len(classes), []
        for label, column in zip(rng.permutation(2), (32, 94), strict=True):
            center = np.array([column + rng.integers(-8, 9), rng.integers(25, HEIGHT - 25)])
            radii = rng.integers(14, 22, 2)
            color = 255 * np.array(colorsys.hsv_to_rgb(HUES[classes[labels[label]]], 1, 0.9))
            for fill, axes in (((0, 0, 0), radii), (color.tolist(), radii - 4)):
                cv2.ellipse(pixels, center.tolist(), axes.tolist(), 0, 0, 360, fill, -1)
            boxes.append([*(center - radii), *(center + radii), labels[label]])
        boxes, labels = np.float32(boxes)[:, :4], np.int64(boxes)[:, 4]
        images.append(LabeledImage(pixels, str(index), (WIDTH, HEIGHT), boxes, labels, labels < 0))
    return Dataset(images, list(classes))


@pytest.fixture(scope="module")
def paper_model(build_shared_file):
    """A base model on timm's smallest ResNet: random weights, with the images' batch statistics."""

    def train(path):
        dataset = generate_ellipses(BASE_CLASSES, 48, seed=0)
        torch.manual_seed(0)
        resnet = timm.create_model("test_resnet")
        pixels = torch.from_numpy(np.stack([image.source for image in dataset.images[:12]]))
        torch.optim.swa_utils.update_bn([normalize_imagenet(pixels)], resnet)
        save_file(resnet.state_dict(), path.with_name("model.safetensors"))
        overrides = [
            "backbone.name=timm/test_resnet",
            f"backbone.folder={quote_override_value(str(path.parent))}",
            *("network.map_channels=16", "network.head_width=64", "predict.proposals=64"),
            *("network.training_proposals=64", "network.hard_examples=32", "precision=fp32"),
            *("train.tokens=63", "train.epochs=4", "train.batch_size=1"),
        ]
        Detector.train(dataset, preset="paper", overrides=overrides, device="cpu").save(path)

    return build_shared_file("paper/base.safetensors", train)


def load_detector(path, *overrides):
    return Detector.load(path, device="cpu", overrides=["precision=fp32", *overrides])


def test_learn_detects_novel_classes_among_base_objects(paper_model):
    held_out = generate_ellipses(list(HUES), 18, seed=1)
    base_only = generate_ellipses(BASE_CLASSES, 6, seed=3)
    detector = load_detector(paper_model, "learn.effort=0.3")
    base_ap50 = detector.evaluate(base_only).ap50

    detector.learn(generate_ellipses(NOVEL_CLASSES, 3, seed=2))

    assert detector.classes == [*BASE_CLASSES, *NOVEL_CLASSES]
    assert base_ap50 > 60
    assert detector.evaluate(base_only).ap50 == base_ap50
    per_class = detector.evaluate(held_out).per_class
    assert np.mean([per_class[name].ap50 for name in NOVEL_CLASSES]) > 50


def test_learn_only_new_keeps_input_scale_and_changes_only_roi_head(paper_model):
    detector = load_detector(paper_model, "learn.effort=0.02")
    scale, initial_state = detector.model.scale, detector.model.network.state_dict()

    detector.learn(generate_ellipses(NOVEL_CLASSES, 3, seed=2), only_new=True)

    network = detector.model.network
    changed_modules = {
        name.partition(".")[0]
        for name, tensor in network.named_parameters()
        if not tensor.equal(initial_state[name])
    }
    assert changed_modules == {"box_head", "embedding", "classifier"}
    assert detector.model.scale == scale
    assert network.classifier.active.sum(1).tolist() == [2, 2, 2]
    assert len(network.classifier.background) > 0  # base representatives


def test_evaluate_episodes_finetunes_a_copy_of_the_roi_head(paper_model):
    detector = load_detector(paper_model, "learn.effort=0.05")
    initial_weight = detector.model.network.embedding.weight.clone()

    before, after = detector.evaluate_episodes(
        generate_ellipses(NOVEL_CLASSES, 12, seed=4), count=2, ways=2, shots=[1], queries=2
    )

    assert (before.finetuned, after.finetuned) == (False, True)
    assert before.strict.value > 30 and after.strict.value > 30
    assert detector.model.network.embedding.weight.equal(initial_weight)


def test_adapt_backpropagates_adversarial_losses_to_resnet(paper_model):
    def adapt_resnet(weight):
        overrides = [f"adapt.{term}_weight={weight}" for term in ("image", "instance")]
        detector = load_detector(paper_model, "adapt.effort=0.003", *overrides)
        target, source = (generate_ellipses(BASE_CLASSES, 2, seed) for seed in (5, 6))
        detector.adapt(target, source=source)
        return detector.model.network.resnet

    weak, strong = adapt_resnet(0.01), adapt_resnet(10)

    assert weak.layer1[0].conv1.weight.equal(strong.layer1[0].conv1.weight)
    assert weak.layer2[0].bn1.weight.equal(strong.layer2[0].bn1.weight)
    assert not weak.layer2[0].downsample[1].weight.equal(strong.layer2[0].downsample[1].weight)


def test_paper_preset_rejects_pretrained_and_unsupported_backbone():
    dataset = generate_ellipses(BASE_CLASSES, 3, seed=0)
    with pytest.raises(ConfigError, match="no shipped heads"):
        Detector.pretrained("paper")
    with pytest.raises(ModelError, match="none of timm's"):
        Detector.train(dataset, preset="paper", overrides=["backbone.name=timm/resnet19"])
    with pytest.raises(ModelError, match="deformable=true needs a ResNet"):
        overrides = ["backbone.name=timm/test_convnext", "network.deformable=true"]
        Detector.train(dataset, preset="paper", overrides=overrides)
