from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
from omegaconf import OmegaConf

from detfs import Detector
from detfs.adaptation import pipeline
from detfs.adaptation.conditions import read_conditions
from detfs.adaptation.fafrcnn import adversarial_training
from detfs.data.images import save_image


def transform_dataset(dataset, gain, offset):
    images = [
        replace(image, source=np.uint8(gain * image.source + offset)) for image in dataset.images
    ]
    return replace(dataset, images=images)


def read_fafrcnn_overrides():
    config = OmegaConf.create(
        files("detfs_configs.experiment").joinpath("fafrcnn.yaml").read_text()
    )
    return [f"adapt.{key}={value}" for key, value in config.adapt.items()]


def test_adapt_to_second_condition_keeps_first_and_sends_neither_to_review(
    tiny_model, make_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(pipeline, "STEPS", 1)
    monkeypatch.setattr(pipeline, "RENDERED_MOSAIC_COUNT", 10)
    shifts, source, path = ((0.25, 12), (0.25, 170)), make_dataset(8), tiny_model
    clear = make_dataset(4, seed=1)
    held_out = [transform_dataset(clear, *shift).images for shift in shifts]

    def compute_restoration_error(images):
        restored = [detector.model.enhance_image(image.source) for image in images]
        return np.abs(np.int16(restored) - [image.source for image in clear.images]).mean()

    errors = []
    for index, shift in enumerate(shifts):
        detector = Detector.load(path, overrides=["adapt.effort=0.07"])
        detector.adapt(transform_dataset(make_dataset(8, seed=2), *shift), source=source)
        detector.save(path := tmp_path / str(index))
        errors.append(list(map(compute_restoration_error, held_out)))

    (first, second_before), (first_after, second) = errors
    assert first_after < first + 5 < 25 and second < second_before / 2  # in gray levels
    conditions = read_conditions(Detector.load(path).model.enhancer)
    assert [len(condition.photometric_models) for condition in conditions] == [8, 8]
    images = [image.source for images in held_out for image in images]
    assert [detections.review_reason for detections in detector.stream(images)] == [None] * 8


@pytest.mark.parametrize(("source_count", "target_count"), [(5, 2), (2, 5)])
def test_fafrcnn_config_trains_on_every_image_in_each_epoch_with_published_terms(
    tiny_model, make_dataset, monkeypatch, source_count, target_count
):
    steps, optimize_parameters = [], adversarial_training.optimize_parameters

    def record_steps(groups, pairs, run_step, **options):
        def record_step(pair):
            steps.append((pair, losses := run_step(pair)))
            return losses

        optimize_parameters(groups, pairs, record_step, **options)

    monkeypatch.setattr(adversarial_training, "optimize_parameters", record_steps)
    detector = Detector.load(tiny_model, overrides=read_fafrcnn_overrides())
    source, target = make_dataset(source_count), make_dataset(target_count, seed=2)

    detector.adapt(target, source=source)

    assert len(steps) == detector.model.settings.adapt.epochs * 5
    for domain_index, dataset in enumerate((source, target)):
        labels = [pair[domain_index].labels for pair, _ in steps]
        assert {image.name for image in labels} == {image.name for image in dataset.images}
        assert {len(image.boxes) for image in labels} == {3}  # no pseudo-labels
    assert set(steps[-1][1]) == {"source", "regularisation", "image", "instance"}
    assert detector.model.enhancer is None


def test_adapt_extends_anomaly_check(tiny_model, make_dataset, tmp_path):
    for index, image in enumerate(make_dataset(4, seed=3).images):
        save_image(image.source, tmp_path / f"{index}.png")
    detector = Detector.load(tiny_model, overrides=["adapt.effort=0.005"])
    detector.learn(None, good=tmp_path)
    source_state = detector.model.memory_bank.state_dict()

    detector.adapt(transform_dataset(make_dataset(2), 0.5, 0), source=make_dataset(3, seed=3))

    adapted_state = detector.model.memory_bank.state_dict()
    assert detector.detects_anomalies
    assert any(not tensor.equal(source_state[name]) for name, tensor in adapted_state.items())
