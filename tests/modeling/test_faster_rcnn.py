"""The contract of `FasterRCNN`, for every network."""

import copy

import pytest
import torch
import torch.nn.functional as F

from detfs.bundle.model import build_model
from detfs.config import compose_settings
from detfs.errors import ConfigError
from detfs.modeling.targets import Targets

SHOT_COUNTS = [3, 1, 2]
BOXES = torch.tensor([[4.0, 6, 30, 40], [20, 10, 60, 50]])


@pytest.fixture(params=["default", "paper"])
def model(request):
    """An untrained model with three random classes."""
    fixture_name = {"default": "tiny_overrides", "paper": "tiny_resnet"}[request.param]
    overrides = [*request.getfixturevalue(fixture_name), "precision=fp32"]
    model = build_model(compose_settings(request.param, overrides=overrides), device="cpu")
    model.network.reset_classes(class_count=len(SHOT_COUNTS), background_count=0)
    classifier = model.network.classifier
    modes = torch.randn(
        classifier.representatives.shape, generator=torch.Generator().manual_seed(0)
    )
    classifier.set_classes(F.normalize(modes, dim=-1), modes.any(-1), torch.tensor(SHOT_COUNTS))
    return model


@pytest.fixture
def features(model):
    generator = torch.Generator().manual_seed(0)
    return model.backbone(torch.randint(256, (1, 56, 70, 3), generator=generator).byte())


@torch.no_grad()
def test_score_regions_returns_class_scores_bounded_by_quality(model, features):
    candidates = model.network(features, count=5)

    scores = model.network.score_regions(candidates)

    assert scores.shape == (*candidates.quality.shape, model.network.class_count)
    max_total = candidates.quality if model.has_frozen_backbone else 1  # RepMet omits the quality.
    assert (scores > 0).all() and (scores.sum(-1) <= max_total).all()


@torch.no_grad()
def test_add_supports_counts_shots_and_moves_only_that_class(model, features):
    network = model.network
    embeddings = network.embed_supports(features, BOXES)
    previous_distances = network.classifier.compute_distances(embeddings)

    network.add_supports(1, embeddings)

    distances = network.classifier.compute_distances(embeddings)
    assert network.shot_counts.tolist() == [3, 3, 2]
    assert (distances[:, 1] < previous_distances[:, 1]).all()
    assert distances[:, [0, 2]].equal(previous_distances[:, [0, 2]])


@torch.no_grad()
def test_append_classes_restores_scores_of_class_that_retain_classes_removed(model, features):
    network, last_class = model.network, copy.deepcopy(model.network)
    candidates = network(features, count=5)
    expected = network.score_regions(candidates)
    last_class.retain_classes(torch.tensor([False, False, True]))
    network.retain_classes(torch.tensor([True, True, False]))
    assert network.shot_counts.tolist() == SHOT_COUNTS[:2]

    network.append_classes(last_class)

    assert network.shot_counts.tolist() == SHOT_COUNTS
    assert len(network.classifier.background) == 0
    assert network.score_regions(candidates).equal(expected)


def test_forward_train_treats_image_without_objects_as_background(model, features):
    targets = Targets.from_sequences([BOXES[:0]], [torch.zeros(0, dtype=torch.long)], 0.5)

    losses = model.network.forward_train(features, targets, [torch.Generator()]).losses
    sum(losses.values()).backward()

    assert losses["box"] == losses["proposal_box"] == losses["margin"] == 0
    assert losses["proposal_score"] > 0
    assert all(p.grad.isfinite().all() for p in model.network.get_localization_parameters())


@pytest.mark.parametrize("model", ["paper"], indirect=True)
def test_token_network_raises_config_error_for_trainable_backbone(model):
    assert not model.has_frozen_backbone
    with pytest.raises(ConfigError, match=r"backbone\.trainable"):
        _ = model.token_network
