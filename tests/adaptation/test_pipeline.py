from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detfs import Detector, shift_dataset
from detfs.adaptation.domain_sampling import ScaledSample, build_mosaic, estimate_relative_size
from detfs.adaptation.fafrcnn import adversarial_training
from detfs.config import quote_override_value
from detfs.data.in_memory import create_unlabeled_dataset
from detfs.data.sampling import exclude_classes, subsample_dataset
from detfs.errors import DatasetError, ModelError
from detfs.modeling.targets import Targets
from detfs.structures import LabeledImage

FAST_OVERRIDES = ["adapt.effort=0.005"]
ALL_LOSSES_OVERRIDES = [*FAST_OVERRIDES, "adapt.image_weight=0.1", "adapt.instance_weight=0.1"]


def darken_dataset(dataset):
    """A shift that none of the simulators renders."""
    images = [replace(image, source=image.source // 4 + 12) for image in dataset.images]
    return replace(dataset, images=images)


def drop_labels(dataset):
    return create_unlabeled_dataset([image.source for image in dataset.images])


@pytest.mark.parametrize("is_labeled", [True, False])
def test_adapt_recovers_target_accuracy_and_preserves_source_accuracy(
    tiny_model, make_dataset, is_labeled
):
    detector = Detector.load(tiny_model, overrides=["adapt.effort=0.15"])
    held_out = make_dataset(16, seed=1)
    source_ap50, shifted_ap50 = (
        detector.evaluate(data).ap50 for data in (held_out, darken_dataset(held_out))
    )
    target, scale = darken_dataset(make_dataset(8, seed=2)), detector.model.scale

    detector.adapt(target if is_labeled else drop_labels(target), source=make_dataset(24))

    assert shifted_ap50 < source_ap50 - 20
    assert detector.evaluate(darken_dataset(held_out)).ap50 > (source_ap50 + shifted_ap50) / 2
    assert detector.evaluate(held_out).ap50 > source_ap50 - 5
    assert detector.model.scale == scale


@pytest.mark.usefixtures("real_backbone")
def test_adapt_recovers_accuracy_in_fog_with_real_backbone(make_dataset):
    overrides = ["learn.tokens=120", "learn.effort=0.07", "adapt.effort=0.04"]
    detector, source = Detector.pretrained(overrides=overrides), make_dataset(5)
    detector.learn(source, complete=True)
    held_out = make_dataset(6, seed=1)
    shifted_held_out = shift_dataset(held_out, "fog:3")
    source_ap50, shifted_ap50 = (
        detector.evaluate(data).ap50 for data in (held_out, shifted_held_out)
    )

    detector.adapt(shift_dataset(make_dataset(4, seed=2), "fog:3"), source=source)

    assert shifted_ap50 < source_ap50 - 20
    assert detector.evaluate(shifted_held_out).ap50 > (source_ap50 + shifted_ap50) / 2
    assert detector.evaluate(held_out).ap50 > source_ap50 - 5


def test_adapt_adds_only_enhancer_tensors_to_saved_model(tiny_model, make_dataset, tmp_path):
    detector = Detector.load(tiny_model, overrides=ALL_LOSSES_OVERRIDES)
    pixels = make_dataset(1, 5).images[0].source
    detector.adapt(shift_dataset(make_dataset(2, seed=2), "fog:2"), source=make_dataset(4))

    detector.save(tmp_path / "adapted")

    added_keys = load_file(tmp_path / "adapted").keys() - load_file(tiny_model).keys()
    assert {name.partition(".")[0] for name in added_keys} == {"enhancer"}
    detections = [
        instance.predict(pixels, threshold=0)
        for instance in (detector, Detector.load(tmp_path / "adapted"))
    ]
    assert np.array_equal(detections[0].scores, detections[1].scores)


def test_adapt_is_deterministic_and_leaves_original_model_unchanged(
    tiny_model, make_dataset, tmp_path
):
    original = Detector.load(tiny_model, device="cpu", overrides=ALL_LOSSES_OVERRIDES)
    rng_state = torch.get_rng_state()

    def adapt_and_serialize(seed=None):
        detector = Detector(original.model)
        if seed is not None:
            detector.adapt(
                darken_dataset(make_dataset(2, seed=2)), source=make_dataset(3), seed=seed
            )
        detector.save(tmp_path / "model")
        return (tmp_path / "model").read_bytes()

    assert adapt_and_serialize(0) == adapt_and_serialize(0) != adapt_and_serialize(1)
    assert adapt_and_serialize() == tiny_model.read_bytes()
    assert torch.get_rng_state().equal(rng_state)


@pytest.mark.parametrize(
    ("setting", "disabled_terms"),
    [
        ("seed=0", set()),
        ("adapt.image_weight=0", {"image"}),
        ("adapt.instance_weight=0", {"instance"}),
        ("adapt.regularisation=0", {"regularisation"}),
        ("adapt.target_weight=0", {"target"}),
        ("adapt.render=false", {"rendered"}),
        ("adapt.restorer=false", {"light", "detail"}),
        ("adapt.labels=false", {"target", "instance"}),
    ],
)
def test_adapt_omits_loss_terms_that_settings_disable(
    tiny_model, make_dataset, tmp_path, setting, disabled_terms
):
    overrides = [*ALL_LOSSES_OVERRIDES, setting, f"log_dir={quote_override_value(str(tmp_path))}"]

    Detector.load(tiny_model, overrides=overrides).adapt(
        make_dataset(2, seed=2), source=make_dataset(3)
    )

    log_directory = next(tmp_path.rglob("events.*")).parent
    tags = EventAccumulator(str(log_directory)).Reload().Tags()["scalars"]
    terms = {
        "total",
        "learning_rate",
        "source",
        "rendered",
        "target",
        "image",
        "instance",
        "regularisation",
    }
    assert {tag.partition("/")[2] for tag in tags} == (terms | {"light", "detail"}) - disabled_terms


@pytest.mark.parametrize(("complete", "expected_weights"), [(False, {0, 0.5}), (True, {1, 0.5})])
def test_adapt_weights_target_background_only_if_complete(
    tiny_model, make_dataset, monkeypatch, complete, expected_weights
):
    recorded_weights, forward_train_batch = set(), adversarial_training.forward_train_batch

    def record_weight(model, features, images, weight, generator):
        recorded_weights.add(weight)
        return forward_train_batch(model, features, images, weight, generator)

    monkeypatch.setattr(adversarial_training, "forward_train_batch", record_weight)
    Detector.load(tiny_model, overrides=FAST_OVERRIDES).adapt(
        make_dataset(1, 2), source=make_dataset(2), complete=complete
    )

    assert recorded_weights == expected_weights  # 0.5 is the source's


def test_match_boxes_weights_only_foreground_if_background_weight_is_zero():
    targets = Targets.from_sequences([torch.tensor([[0.0, 0, 10, 10]])], [torch.tensor([0])], 0)
    regions = torch.tensor([[[0.0, 0, 10, 12], [6, 0, 16, 10], [50, 50, 60, 60]]])

    assert targets.match_boxes(regions)[2].tolist() == [[1, 0, 0]]


def test_adapt_and_learn_can_alternate_on_one_model(tiny_overrides, make_dataset):
    overrides = [*tiny_overrides, *ALL_LOSSES_OVERRIDES, "adapt.effort=0.02"]
    overrides += ["train.epochs=8", "learn.effort=0.8"]
    # Heads trained on dents alone miss the scratches, so the new classes get a second network.
    detector = Detector.train(make_dataset(16), exclude=["rust", "scratch"], overrides=overrides)
    detector.adapt(drop_labels(darken_dataset(make_dataset(4, seed=2))), source=make_dataset(8))

    detector.learn(exclude_classes(darken_dataset(make_dataset(8, seed=3)), detector.classes))
    held_out = exclude_classes(darken_dataset(make_dataset(8, seed=1)), ["scratch", "dent"])
    ap50_after_learning = detector.evaluate(held_out).ap50
    detector.adapt(darken_dataset(make_dataset(4, seed=2)), source=make_dataset(8))

    assert detector.classes == ["dent", "rust", "scratch"] and len(detector.model.networks) == 2
    assert ap50_after_learning > 70 and detector.evaluate(held_out).ap50 > 70


def test_adapt_rejects_invalid_input_and_leaves_model_unchanged(tiny_model, make_dataset):
    detector = Detector.load(tiny_model, overrides=FAST_OVERRIDES)
    model, mismatched_dataset = (
        detector.model,
        replace(make_dataset(1), classes=["Scratch", "crack", "rust"]),
    )

    with pytest.raises(DatasetError, match=r"boxes of '?crack'?, which the model does not detect"):
        detector.adapt(mismatched_dataset, source=make_dataset(1))
    with pytest.raises(DatasetError, match="no images to adapt to"):
        detector.adapt(replace(make_dataset(1), images=[]), source=make_dataset(1))
    with pytest.raises(DatasetError, match="no boxes of the model's classes"):
        detector.adapt(make_dataset(1), source=replace(make_dataset(1), classes=["a", "b", "c"]))
    with pytest.raises(DatasetError, match="Cannot sample 8 of the 2 images"):
        detector.adapt(make_dataset(2), source=make_dataset(1), pictures=8)
    with pytest.raises(ModelError, match="no classes yet"):
        Detector(model.drop_classes()).adapt(make_dataset(1), source=make_dataset(1))
    assert detector.model is model


def test_subsample_dataset_limits_boxes_per_class(make_dataset):
    dataset = make_dataset(5)
    images = [replace(image, labels=np.array([0, 0, 1])) for image in dataset.images]

    subsampled = subsample_dataset(replace(dataset, images=images), 2, 1, np.random.default_rng(0))

    assert [image.labels.tolist() for image in subsampled.images] == [[0, 1], [0, 1]]


def make_square_sample(side):
    pixels = np.zeros((100, 100, 3), np.uint8)
    pixels[30 : 30 + side, 40 : 40 + side] = 255
    box = np.float32([[40, 30, 40 + side, 30 + side]])
    return ScaledSample(
        pixels, LabeledImage(pixels, "square", (100, 100), box, np.int64([0]), np.bool_([0]))
    )


def test_build_mosaic_keeps_boxes_aligned_with_objects():
    mosaic = build_mosaic([make_square_sample(30)] * 4, (140, 112), np.random.default_rng(0))

    box_mask = np.zeros((112, 140), bool)
    for left, top, right, bottom in mosaic.labels.boxes.round().astype(int):
        box_mask[top:bottom, left:right] = True
    assert len(mosaic.labels.boxes) == 4
    assert (box_mask != (mosaic.pixels[..., 0] > 127)).sum() < 0.05 * box_mask.sum()


def test_estimate_relative_size_ignores_small_differences_and_clamps_ratio():
    ratios = [
        estimate_relative_size([make_square_sample(side)], [make_square_sample(40)])
        for side in (60, 32, 20, 4)
    ]

    assert ratios == pytest.approx([1, 1, 0.5, 0.4])
