import numpy as np
import pytest
import torch

from detfs import Detector
from detfs.modeling.backbones.frozen_vit import PATCH, Features
from detfs.modeling.class_maps.heads import ClassMapHeads
from detfs.modeling.class_maps.samples import SupportLabels
from detfs.modeling.class_maps.solver import SolverConfig, solve_class_models
from detfs.modeling.targets import IGNORED
from detfs.training.episodic import episodes
from detfs.training.episodic.domains import Domain, DomainTask, Sample
from detfs.training.episodic.episodes import EpisodeSampler
from detfs.training.episodic.solved_queries import SolvedQueries
from detfs.training.episodic.trainer import EpisodicConfig, train_heads


@pytest.fixture(scope="module")
def domain():
    """Black images with a red square of class 0, or a green one of class 1."""
    rng, samples = np.random.default_rng(0), []
    for index in range(24):
        pixels, (left, top) = np.zeros((120, 160, 3), np.uint8), rng.integers(10, 70, 2)
        pixels[top : top + 40, left : left + 30, index % 2] = 255
        box = np.array([[left, top, left + 30, top + 40]], np.float32)
        samples.append(Sample(pixels, box, np.array([index % 2])))
    return Domain(samples)


@pytest.fixture
def small_episodes(monkeypatch):
    monkeypatch.setattr(episodes, "GRIDS", [(8, 6)])
    monkeypatch.setattr(episodes, "MAX_SUPPORT_IMAGES", 5)


@pytest.mark.parametrize("seed", range(12))
def test_domain_task_keeps_boxes_on_their_objects(domain, seed):
    sample = DomainTask(domain, (168, 140), np.random.default_rng(seed)).render(1, is_query=False)

    assert sample.labels[0] == 1
    for box, label in zip(sample.boxes, sample.labels, strict=True):
        if label != IGNORED:
            x, y = ((box[:2] + box[2:]) / 2).astype(int)
            assert sample.pixels[y, x].argmax() == label
            assert sample.pixels[y, x, label] == 255


@pytest.mark.usefixtures("small_episodes")
@pytest.mark.parametrize("probabilities", [[1, 0], [0, 1]])
def test_episode_is_reproducible_and_has_shots_of_every_class(domain, probabilities):
    sampler = EpisodeSampler([domain], probabilities, query_count=3, seed=0)

    for index in range(6):
        episode, supports = sampler[index], sampler[index].supports
        assert torch.equal(episode.pixels, sampler[index].pixels)
        assert len(episode.pixels) == len(supports.boxes) + 3
        assert supports.labels[supports.is_shot].unique().tolist() == [*range(episode.class_count)]
        assert episode.query_labels.max() < episode.class_count


def solve_own_queries(features, boxes):
    labels = torch.zeros(boxes.shape[:2], dtype=torch.long)
    models = solve_class_models(
        [features.tokens],
        [SupportLabels(boxes, labels, labels == 0, torch.zeros(len(boxes), dtype=torch.bool))],
        token_mean=features.tokens.mean((0, 1, 2)),
        class_count=1,
        config=SolverConfig(mode_count=1),
        generator=torch.Generator().manual_seed(0),
    )
    return SolvedQueries(features, models, boxes, labels)


@pytest.mark.parametrize(
    ("reflect", "expected_box"),
    [
        (SolvedQueries.flip_horizontally, [7 * PATCH - 50, 20, 7 * PATCH - 10, 45]),
        (SolvedQueries.transpose, [20, 10, 45, 50]),
    ],
)
def test_reflected_maps_equal_those_solved_from_reflected_supports(reflect, expected_box):
    torch.manual_seed(0)
    pixels = torch.zeros(2, 40, 56, 3, dtype=torch.uint8)
    boxes = torch.tensor([[[10.0, 20, 50, 45]], [[30, 5, 90, 24]]])

    reflected = reflect(solve_own_queries(Features(torch.randn(2, 5, 7, 24), pixels), boxes))

    assert reflected.boxes[0, 0].tolist() == expected_box
    assert reflected.features.pixels.shape[1] == 8 * reflected.features.tokens.shape[1]
    expected = solve_own_queries(reflected.features, reflected.boxes).models
    for name in ("map_weights", "priors"):
        actual = getattr(reflected.models, name)
        torch.testing.assert_close(actual, getattr(expected, name), atol=1e-3, rtol=1e-3)


@pytest.mark.usefixtures("small_episodes", "real_backbone")
def test_train_heads_updates_every_parameter(domain):
    model = Detector.pretrained().model
    heads = ClassMapHeads()
    initial = {name: parameter.clone() for name, parameter in heads.named_parameters()}

    train_heads(
        heads,
        model.backbone,
        EpisodeSampler([domain], [0.5, 0.5], query_count=5, seed=0),
        solver=SolverConfig(mode_count=2),
        config=EpisodicConfig(steps=3, episodes_per_batch=1, episodes_per_step=1),
        runtime=model.runtime,
    )

    # Weight decay alone would move a parameter by less than 1e-4.
    changes = {name: (p - initial[name]).abs().max() for name, p in heads.named_parameters()}
    assert [name for name, change in changes.items() if change < 5e-4] == []
