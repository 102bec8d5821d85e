from dataclasses import replace

import numpy as np
import pytest
import torch

from detfs import Detector, shift_dataset
from detfs.adaptation import adapter_training, pipeline
from detfs.adaptation.adapter_training import AdapterBatch, train_adapter
from detfs.adaptation.domain_sampling import ScaledSample, build_mosaic
from detfs.adaptation.residuals import extract_residuals
from detfs.classification.model import build_from_detector
from detfs.data.cache import FeatureCache
from detfs.modeling.backbones.low_rank import LowRankAdapter, apply_adapter, get_adapter


def add_random_adapter(model):
    torch.manual_seed(0)
    adapter = LowRankAdapter.create_identity(model.backbone, rank=2)
    for factor in adapter.up:
        factor.data.normal_(0, 0.2)
    return replace(model, backbone=apply_adapter(model.backbone, adapter))


def iter_batches(dataset, render):
    rng = np.random.default_rng(0)
    while True:
        image = dataset.images[rng.integers(len(dataset.images))]
        source = build_mosaic([ScaledSample(image.source, image)], (112, 112), rng)
        rendered = replace(source, pixels=render(source.pixels))
        yield AdapterBatch(source, rendered, rendered)


def run_training(model, batches):
    rng = np.random.default_rng(0)
    with torch.no_grad():
        return train_adapter(model, batches, is_labeled=True, complete=False, rng=rng)


def add_stripes(pixels):
    striped = pixels.copy()
    striped[:, ::2] //= 2
    return striped


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(256, size=(56, 56, 3), dtype=np.uint8)


def test_adapter_changes_tokens_and_cache_key_but_not_pretrained_backbone(
    tiny_model, pixels, tmp_path
):
    cache = FeatureCache(directory=tmp_path, max_bytes=10**7)
    model = replace(Detector.load(tiny_model).model, cache=cache)
    tokens = model.extract_features(pixels).tokens

    adapted = add_random_adapter(model)

    assert not adapted.extract_features(pixels).tokens.allclose(tokens, atol=0.01)
    assert replace(model, cache=None).extract_features(pixels).tokens.equal(tokens)
    assert build_from_detector(adapted, "nearest").encoder.backbone is model.backbone


def test_adapter_is_kept_by_save_load_and_learn(tiny_model, make_dataset, pixels, tmp_path):
    adapted = add_random_adapter(Detector.load(tiny_model).model)
    Detector(adapted).save(tmp_path / "adapted")

    detector = Detector.load(tmp_path / "adapted")
    detector.learn(make_dataset(1, seed=3), finetune=False, only_new=True)

    assert detector.model.extract_features(pixels).tokens.equal(
        adapted.extract_features(pixels).tokens
    )


def test_train_adapter_moves_rendered_tokens_towards_source_tokens(tiny_model, make_dataset):
    model = Detector.load(tiny_model, overrides=["adapt.adapter_steps=40"]).model
    source, rendered, _ = next(iter_batches(make_dataset(1, seed=1), add_stripes))
    reference = model.extract_features(source.pixels).tokens

    adapted = run_training(model, iter_batches(make_dataset(4), add_stripes))

    (_, before), (source_after, after) = (
        (m.extract_features(source.pixels, rendered.pixels).tokens - reference)
        .square()
        .mean((1, 2, 3))
        for m in (model, adapted)
    )
    assert after < before / 2 and source_after < before / 4


def test_train_adapter_discards_adapter_without_domain_shift(tiny_model, make_dataset):
    model = Detector.load(tiny_model, overrides=["adapt.adapter_steps=4"]).model

    assert run_training(model, iter_batches(make_dataset(2), np.copy)) is model


@pytest.mark.parametrize("term", ["image", "instance"])
def test_adversarial_term_has_gradient_in_first_adapter_layer(
    tiny_model, make_dataset, monkeypatch, term
):
    gradients = []

    def record_gradient(groups, batches, compute_losses, **_):
        first_factor = next(groups[0][0])
        with torch.enable_grad():
            losses = [compute_losses(next(batches)) for _ in range(2)]
            gradients.extend(torch.autograd.grad(losses[-1][term], first_factor))

    monkeypatch.setattr(adapter_training, "optimize_parameters", record_gradient)
    overrides = ["adapt.adapter_steps=1", "adapt.adapter_detection_weight=1"]
    model = Detector.load(tiny_model, overrides=[*overrides, f"adapt.{term}_weight=1"]).model

    run_training(model, iter_batches(make_dataset(1), add_stripes))

    assert gradients[0].abs().sum() > 0


def test_adapt_continues_earlier_adapter_and_leaves_input_model_unchanged(
    tiny_model, make_dataset, monkeypatch
):
    monkeypatch.setattr(pipeline, "RENDERED_MOSAIC_COUNT", 1)
    overrides = ["adapt.effort=0.002", "adapt.adapter_steps=1", "adapt.adapter_detection_weight=1"]
    earlier = add_random_adapter(Detector.load(tiny_model, overrides=overrides).model)
    factor, detector = get_adapter(earlier.backbone).up[0].clone(), Detector(earlier)

    detector.adapt(shift_dataset(make_dataset(1, seed=2), "rain:2"), source=make_dataset(2))

    assert 0 < (get_adapter(detector.model.backbone).up[0] - factor).abs().max() < 0.01
    assert get_adapter(earlier.backbone).up[0].equal(factor)


def test_residuals_transfer_streaks_without_scene_edges():
    rng = np.random.default_rng(0)
    scene = np.full((200, 200, 3), 60, np.uint8)
    scene[130:] = 160
    streaked = scene.copy()
    streaked[:, ::7] += 60
    gray = np.full((50, 90, 3), 0.3, np.float32)

    clear, rainy = (r.add_residuals(gray, rng) for r in extract_residuals([scene, streaked]))

    assert np.allclose(clear, gray)
    assert np.abs(np.diff(rainy, axis=1)).mean() > 5 * np.abs(np.diff(rainy, axis=0)).mean() > 0
    assert extract_residuals([scene[:20]]) == []
