from dataclasses import replace

import numpy as np
import pytest
import torch

from detfs import Detector, dataset_from_memory
from detfs.bundle.input_scale import InputScale, choose_scale
from detfs.config import compose_settings
from detfs.data.sampling import exclude_classes
from detfs.errors import DatasetError, ModelError, TrainingError
from detfs.fewshot import finetuning, support_set
from detfs.training.imprinting import filter_background_prototypes, imprint_classes

FAST_OVERRIDES = ["learn.effort=0.03", "learn.tokens=100"]


@pytest.fixture
def detector(tiny_model):
    return Detector.load(tiny_model, device="cpu", overrides=FAST_OVERRIDES)


def make_single_box_dataset(size=(200, 150), box=(40, 30, 100, 90), name="thing"):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = (0, 60, 255)
    return dataset_from_memory([pixels], [[box]], [[name]])


def predict_classes(detector, image, class_names):
    detections = detector.predict(image, threshold=0)
    detections = detections[np.isin(detections.labels, class_names)]
    return detections.boxes.tolist(), detections.scores.tolist(), detections.labels


@pytest.mark.parametrize("finetune", [False, True])
def test_learn_accepts_single_class_with_single_box(detector, finetune):
    dataset = make_single_box_dataset()

    detector.learn(dataset, only_new=True, finetune=finetune)

    assert detector.classes == ["thing"]
    assert set(detector.predict(dataset.images[0].source, threshold=0).labels) == {"thing"}


def test_learn_counts_shots_in_boxes(detector, make_dataset):
    detector.learn(make_dataset(6), shots=2, only_new=True, finetune=False)

    classifier = detector.model.network.classifier
    assert classifier.shots.tolist() == classifier.active.sum(1).tolist() == [2, 2, 2]


def test_learn_gives_identical_file_for_same_seed(tiny_model, make_dataset, tmp_path):
    def learn_to_bytes(seed):
        detector = Detector.load(tiny_model, device="cpu", overrides=FAST_OVERRIDES)
        detector.learn(make_dataset(4), shots=2, seed=seed, only_new=True)
        detector.save(tmp_path / "model")
        return (tmp_path / "model").read_bytes()

    assert learn_to_bytes(0) == learn_to_bytes(0) != learn_to_bytes(1)


def test_learn_preserves_existing_detections_when_adding_network(detector, make_dataset, tmp_path):
    base_classes, image = detector.classes, make_dataset(1, seed=5).images[0].source
    expected = predict_classes(detector, image, base_classes)

    detector.learn(make_single_box_dataset())
    detector.save(tmp_path / "updated")

    assert detector.classes == [*base_classes, "thing"]
    assert predict_classes(detector, image, base_classes) == expected
    loaded = Detector.load(tmp_path / "updated", device="cpu")
    assert predict_classes(loaded, image, loaded.classes) == predict_classes(
        detector, image, loaded.classes
    )


def test_learn_appends_class_to_network_that_already_localizes_it(detector, make_dataset):
    base_representatives = detector.model.network.classifier.representatives
    supports = exclude_classes(make_dataset(2), ["rust", "scratch"])

    detector.learn(replace(supports, classes=["pit"]))

    (network,) = detector.model.networks
    assert network.classifier.representatives[:3].equal(base_representatives)
    assert network.is_imprinted.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("excluded", "brightness_divisor", "is_retained"),
    [(["dent", "rust"], 1, True), (["dent", "rust"], 4, False), (["rust"], 1, False)],
)
def test_finetune_retains_imprinted_classifier_only_for_single_in_distribution_class(
    detector, make_dataset, shrink_boxes, excluded, brightness_divisor, is_retained
):
    imprinted = Detector(detector.model)
    supports = shrink_boxes(exclude_classes(make_dataset(2), excluded))
    for image in supports.images:
        image.source[:] //= brightness_divisor

    imprinted.learn(supports, only_new=True, finetune=False)
    detector.learn(supports, only_new=True)

    before, after = imprinted.model.network, detector.model.network
    assert after.classifier.representatives.equal(before.classifier.representatives) == is_retained
    assert not after.box_head.output.weight.equal(before.box_head.output.weight)


def test_learn_moves_only_representatives_of_class_with_new_supports(detector, make_dataset):
    classes, before = detector.classes, detector.model.network.classifier
    dents = exclude_classes(make_dataset(2, seed=3), ["rust", "scratch"])

    detector.learn(replace(dents, classes=["Dent"]))

    after = detector.model.network.classifier
    has_moved = (after.representatives != before.representatives).flatten(1).any(1)
    assert detector.classes == classes
    assert has_moved.tolist() == [name == "dent" for name in classes]


def test_learn_leaves_detector_unchanged_on_error(tiny_model, make_dataset):
    detector = Detector.load(tiny_model, overrides=[*FAST_OVERRIDES, "learn.learning_rate=1e30"])
    classes, image = detector.classes, make_dataset(1).images[0].source
    expected = predict_classes(detector, image, classes)

    with pytest.raises(TrainingError, match=r"at step \d"):
        detector.learn(make_single_box_dataset(), only_new=True)
    with pytest.raises(DatasetError, match="too few boxes"):
        detector.learn(make_single_box_dataset(), shots=2)

    assert predict_classes(detector, image, classes) == expected


def test_learn_uses_supports_of_all_chunks(detector, make_dataset, monkeypatch):
    monkeypatch.setattr(support_set, "MAX_CHUNK_TOKENS", 250)

    detector.learn(make_dataset(7), only_new=True)

    assert detector.model.network.classifier.shots.tolist() == [7, 7, 7]


def test_filter_background_prototypes_removes_base_class_that_matches_supports():
    prototypes = torch.tensor([[1.0, 0], [0.8, 0.6], [0, 1]])
    matching, different = torch.tensor([[1.0, 0]] * 10), torch.tensor([[0.6, -0.8]] * 10)

    assert filter_background_prototypes(prototypes, [matching]).tolist() == [[0, 1]]
    assert filter_background_prototypes(prototypes, [different]).equal(prototypes)


def test_imprint_classes_assigns_representatives_to_each_mode(detector):
    network = detector.model.network
    modes = torch.eye(len(network.embedding.mean))[:2]
    noise = torch.randn(10, modes.shape[1], generator=torch.Generator().manual_seed(0))
    examples = torch.nn.functional.normalize(modes.repeat(5, 1) + 0.03 * noise, dim=1)

    imprint_classes(network, [examples], is_imprinted=True)

    # The mean of both modes would be at a squared distance of 0.59 from each.
    assert network.classifier.compute_distances(modes).max() < 0.05
    assert filter_background_prototypes(modes, [examples]).shape[0] == 0


@pytest.mark.parametrize(
    ("image_size", "box_side", "expected"),
    [
        ((600, 600), 300, InputScale(768)),  # as in base training
        ((200, 200), 100, InputScale(459)),  # upscaled by at most 1.5
        ((800, 800), 50, InputScale(1600)),  # 2.5 patches across the object
        ((4000, 4000), 35, InputScale(2304, zoom=1.0)),  # tiled
    ],
)
def test_choose_scale_depends_on_support_size(image_size, box_side, expected):
    settings = compose_settings("default")
    dataset = make_single_box_dataset(image_size, (0, 0, box_side, box_side))

    assert choose_scale(dataset, settings.learn, base_tokens=settings.train.tokens) == expected


def test_predict_raises_model_error_without_classes(detector):
    with pytest.raises(ModelError, match="no classes yet"):
        Detector(detector.model.drop_classes()).predict(np.zeros((9, 9, 3), np.uint8))


def test_finetune_network_averages_runs_from_same_weights_when_effort_exceeds_one(
    tiny_model, monkeypatch
):
    initial_weights, step_counts = [], []

    def add_run_number(parameter_groups, *_, steps, **__):
        """A stub for training: the nth run adds n to every weight."""
        initial_weights.append(parameter_groups[0][0][0].clone())
        step_counts.append(steps)
        for parameters, _ in parameter_groups:
            for parameter in parameters:
                parameter.add_(len(initial_weights))

    monkeypatch.setattr(finetuning, "optimize_parameters", add_run_number)
    model = Detector.load(tiny_model, overrides=["learn.effort=2.5"]).model
    weight = model.network.classifier.representatives
    config = finetuning.FinetuneConfig([([weight], 0.1)], steps=120, dropout=0, flips=None)

    finetuning.finetune_network(model, None, config, rng=None)

    assert step_counts == [100] * 3
    assert all(initial.equal(initial_weights[0]) for initial in initial_weights)
    torch.testing.assert_close(weight, initial_weights[0] + 2)


def test_finetune_does_not_shrink_supports_that_exceed_the_mosaic_side(detector, monkeypatch):
    forward_train_batch, lengths = finetuning.forward_train_batch, []

    def record_lengths(model, features, images, *arguments):
        for image in images:
            sizes = (image.boxes[:, 2:] - image.boxes[:, :2])[~image.ignored]
            lengths.extend(sizes.max(1)[sizes.min(1) < 6])  # Pseudo-labels are thicker.
        return forward_train_batch(model, features, images, *arguments)

    monkeypatch.setattr(finetuning, "forward_train_batch", record_lengths)

    # At 100 tokens, the input is 224 by 84 pixels, and an ordinary mosaic has a side of 140.
    detector.learn(make_single_box_dataset((224, 84), (30, 40, 190, 44)), only_new=True)

    assert np.median(lengths) == pytest.approx(160, abs=15)
