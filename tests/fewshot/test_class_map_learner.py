"""The class-map learner with the real backbone and its shipped heads, at a low resolution."""

import copy
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from detfs import Detector
from detfs.data.augmentation import AllowedFlips
from detfs.data.sampling import exclude_classes
from detfs.errors import ModelError
from detfs.fewshot.class_map_learner import finetune_class_maps
from detfs.fewshot.support_set import SupportSet
from detfs.metrics.iou import compute_pairwise_iou

OVERRIDES = ["learn.tokens=256"]


def test_learn_solves_no_class_maps_on_a_backbone_without_shipped_heads(tiny_model, make_dataset):
    detector = Detector.load(tiny_model)

    detector.learn(make_dataset(1), only_new=True, finetune=False)

    assert detector.model.network.class_maps is None


@pytest.fixture(scope="module")
def solved_model(real_backbone, make_dataset):
    detector = Detector.pretrained(overrides=OVERRIDES)
    detector.learn(exclude_classes(make_dataset(5), ["rust"]), finetune=False)
    return detector.model


@pytest.fixture(scope="module")
def queries(make_dataset):
    return make_dataset(4, seed=1)


def test_learn_detects_defects_without_finetuning(solved_model, queries):
    assert Detector(solved_model).evaluate(exclude_classes(queries, ["rust"])).ap50 > 70


def test_saved_model_predicts_the_same(solved_model, queries, tmp_path):
    detector, pixels = Detector(solved_model), queries.images[0].source
    detector.save(tmp_path / "model")

    expected = detector.predict(pixels, threshold=0.01)
    actual = Detector.load(tmp_path / "model").predict(pixels, threshold=0.01)

    assert len(expected) > 0
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)


def select_class(dataset, name):
    label = dataset.classes.index(name)
    return replace(dataset, images=[i.select_boxes(i.labels == label) for i in dataset.images])


def test_learn_adds_class_and_keeps_existing_class_models(solved_model, make_dataset, queries):
    detector = Detector(solved_model)

    detector.learn(select_class(make_dataset(4, seed=2), "rust"), finetune=False)

    (network,) = detector.model.networks
    expected = solved_model.network.class_maps.models.map_weights
    assert torch.equal(network.class_maps.models.map_weights[:, :2], expected)
    assert detector.evaluate(queries).per_class["rust"].ap50 > 70
    detector.remove_classes("dent")
    assert torch.equal(detector.model.network.class_maps.models.map_weights[:, 0], expected[:, 1])


def test_learn_updates_only_the_class_that_gains_a_box(solved_model, make_dataset):
    detector = Detector(solved_model)

    detector.learn(select_class(make_dataset(1, seed=2), "dent"), finetune=False)

    before, after = (
        m.network.class_maps.models.map_weights[0] for m in (solved_model, detector.model)
    )
    assert detector.model.get_shot_counts() == [6, 5]
    assert not torch.equal(after[0], before[0])
    assert torch.equal(after[1], before[1])


def test_adapt_moves_only_class_maps_with_target_boxes(solved_model, make_dataset):
    overrides = {"effort": 0.002, "restorer": False, "render": False}
    settings = replace(
        solved_model.settings, adapt=replace(solved_model.settings.adapt, **overrides)
    )
    detector = Detector(replace(solved_model, settings=settings))
    target = select_class(make_dataset(2, seed=2), "dent")

    detector.adapt(replace(target, classes=target.classes[:1]), source=make_dataset(1))

    before, after = (
        m.network.class_maps.models.map_weights[0] for m in (solved_model, detector.model)
    )
    assert not torch.equal(after[0], before[0])
    assert torch.equal(after[1], before[1])


def test_load_rejects_invalid_branch_weights(solved_model, tmp_path):
    networks = copy.deepcopy(solved_model.networks)
    networks[0].class_maps.weights.zero_()
    Detector(replace(solved_model, networks=networks)).save(tmp_path / "damaged")

    with pytest.raises(ModelError, match="do not fit"):
        Detector.load(tmp_path / "damaged")


@pytest.mark.usefixtures("real_backbone")
def test_learn_adds_solved_class_to_classes_without_class_maps(make_dataset, queries, tmp_path):
    detector = Detector.pretrained(overrides=[*OVERRIDES, "learn.class_maps=false"])
    detector.learn(select_class(make_dataset(2), "dent"), finetune=False)
    detector.save(tmp_path / "model")
    detector = Detector.load(tmp_path / "model")

    detector.learn(select_class(make_dataset(4, seed=2), "rust"), finetune=False)

    assert (detector.model.network.class_maps.weights > 0).tolist() == [False, True]
    assert detector.evaluate(queries).per_class["rust"].ap50 > 70
    detector.remove_classes("rust")
    assert detector.model.network.class_maps is None


@pytest.mark.parametrize("noise", [0, 60])
def test_solved_model_detects_nothing_in_blank_and_noise_images(solved_model, noise):
    pixels = np.random.default_rng(0).normal(128, noise, (240, 320, 3)).clip(0, 255)

    assert len(Detector(solved_model).predict(pixels.astype(np.uint8))) == 0


def generate_crowd(seed):
    """Return an image of 36 touching disks, and their boxes."""
    rng = np.random.default_rng(seed)
    pixels = np.full((300, 300, 3), 40, np.uint8)
    centers = 25 + 50 * np.indices((6, 6)).reshape(2, -1).T + rng.integers(-3, 4, (36, 2))
    for center in centers.tolist():
        cv2.circle(
            pixels, center, 22, (rng.uniform(0.7, 1) * np.array([230, 190, 130])).tolist(), -1
        )
    pixels = rng.normal(pixels, 8).clip(0, 255).astype(np.uint8)
    return pixels, np.hstack([centers - 22, centers + 22]).astype(np.float32)


@pytest.mark.usefixtures("real_backbone")
def test_learn_finds_crowded_objects_of_which_few_are_labeled():
    (support, support_boxes), (query, query_boxes) = generate_crowd(0), generate_crowd(1)
    detector = Detector.pretrained(overrides=["learn.tokens=400"])

    detector.learn(support, boxes=support_boxes[[7, 16, 26]], labels=["disk"] * 3, finetune=False)

    is_match = compute_pairwise_iou(query_boxes, detector.predict(query).boxes) > 0.5
    assert is_match.any(1).sum() >= 34
    assert is_match.any(0).all()


def test_learn_encodes_each_support_image_once(tiny_model, make_dataset):
    detector, inputs = Detector.load(tiny_model), []
    detector.model.backbone.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))

    detector.learn(make_dataset(3), only_new=True, finetune=False)

    assert detector.model.image_statistics is not None
    assert len({pixels.numpy().tobytes() for pixels in inputs}) == len(inputs) >= 3


@pytest.mark.usefixtures("real_backbone")
def test_finetune_class_maps_learns_box_margins_without_changing_the_model(make_dataset):
    def add_margins(dataset):
        margins = np.float32([-12, -12, 12, 12])
        images = [replace(i, boxes=(i.boxes + margins).clip(0, i.size * 2)) for i in dataset.images]
        return select_class(exclude_classes(replace(dataset, images=images), ["rust"]), "dent")

    detector, rng = Detector.pretrained(overrides=["learn.tokens=144"]), np.random.default_rng(0)
    supports, queries = add_margins(make_dataset(4)), add_margins(make_dataset(6, seed=1))
    detector.learn(supports, finetune=False)
    model, solved_ap = detector.model, detector.evaluate(queries).ap
    support_set = SupportSet(model, supports, complete=False, rng=rng)

    with torch.no_grad():
        branch = finetune_class_maps(
            model, support_set, steps=10, flips=AllowedFlips(True, True, True), rng=rng
        )

    assert detector.evaluate(queries).ap == solved_ap
    model.network.class_maps = branch
    assert detector.evaluate(queries).ap > solved_ap + 5
