"""Episodic training of a classifier's method and, for conv4, of its encoder."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.bundle.runtime import use_seed
from detfs.classification.encoders import Conv4, apply_random_affine
from detfs.classification.encoding import iter_all_crops
from detfs.classification.episode_sampling import (
    EpisodeConfig,
    Episodes,
    EpisodeSampler,
    IndexArray,
)
from detfs.classification.episodes import SamplePool, build_supports
from detfs.classification.model import ClassifierModel
from detfs.errors import ConfigError
from detfs.training.loop import optimize_parameters
from detfs.training.step_schedule import StepSchedule

ADAM_WEIGHT_DECAY = 1e-6
MAX_NOISE_NORM = 2.0  # of the noise that is added to frozen features

type TrainingBatch = tuple[Episodes, IndexArray]  # with the (E, N) orientation of each class


def train_on_episodes(model: ClassifierModel, pool: SamplePool) -> ClassifierModel:
    """A copy of `model` with a trained method, and a trained encoder if that is conv4."""
    settings, seed = model.settings.classify, model.settings.seed
    is_end_to_end = isinstance(model.encoder, Conv4)
    method, encoder = copy.deepcopy(model.method).train(), model.encoder
    parameter_groups = []
    if method_parameters := list(method.parameters()):
        parameter_groups.append((method_parameters, settings.method_rate))
    if is_end_to_end:
        encoder = copy.deepcopy(encoder).train()
        parameter_groups.append((list(encoder.parameters()), settings.learning_rate))
    if not parameter_groups:
        raise ConfigError(
            f"The method {model.method_name!r} has no parameters to train on frozen features."
        )
    samplers = [
        pool.build_sampler(EpisodeConfig(settings.ways, shots, settings.queries))
        for shots in settings.shots
    ]
    if is_end_to_end:
        samples = torch.from_numpy(np.stack(list(iter_all_crops(pool.images, settings.side))))
    else:
        samples = pool.compute_features(model)
    generator = torch.Generator().manual_seed(seed)

    def encode_augmented(crops: Tensor, batch: TrainingBatch) -> Tensor:
        """(E, R, D) features of the (E, R, side, side, 3) `crops` of `batch`."""
        episodes, class_orientations = batch
        support_orientations = class_orientations.repeat(episodes.supports.shape[2], 1)
        query_orientations = np.take_along_axis(class_orientations, episodes.query_labels, 1)
        orientations = torch.from_numpy(
            np.hstack([support_orientations, query_orientations]).ravel()
        )
        if not settings.symbols:  # Only flip, and each sample independently.
            orientations = 4 * torch.randint(2, orientations.shape, generator=generator)
        features = encoder(apply_random_affine(crops.flatten(0, 1), orientations, generator))
        return features.view(*crops.shape[:2], -1)

    def compute_losses(batch: TrainingBatch) -> dict[str, Tensor]:
        episodes, _ = batch
        episode_count, ways, shots = episodes.supports.shape
        indices = np.hstack([episodes.supports.reshape(episode_count, -1), episodes.queries])
        labeled_count = max(1, round(settings.labeled_fraction * shots))
        inputs = samples[indices].to(model.runtime.device)
        if is_end_to_end:
            inputs = encode_augmented(inputs, batch)
        with torch.autocast(inputs.device.type, enabled=False):
            features = inputs if is_end_to_end else _augment_features(inputs, generator)
            support_features, queries = features.tensor_split([ways * shots], dim=1)
            supports = build_supports(support_features.unflatten(1, (ways, shots)), labeled_count)
            labels = torch.from_numpy(episodes.query_labels).to(features.device)
            return {"episodes": method.compute_loss(supports, queries, labels)}

    batches = _iter_batches(
        samplers,
        pool.class_names,
        episode_count=settings.episodes,
        ways=settings.ways,
        rng=np.random.default_rng(seed),
    )
    schedule = None
    if interval := settings.halving_steps:
        points = [step / settings.steps for step in range(interval, settings.steps, interval)]
        schedule = StepSchedule("adam", ADAM_WEIGHT_DECAY, points, decay_factor=0.5)
    with use_seed(seed):  # for dropout
        optimize_parameters(
            parameter_groups,
            batches,
            compute_losses,
            steps=settings.steps,
            runtime=model.runtime,
            name="classifier",
            log_dir=model.settings.log_dir,
            schedule=schedule,
        )
    return replace(
        model.drop_supports() if is_end_to_end else model,  # The previous encoder computed them.
        encoder=encoder.eval(),
        method=method.eval(),
        is_method_trained=True,
        training_classes=list(dict.fromkeys([*model.training_classes, *pool.class_names])),
    )


def _iter_batches(
    samplers: list[EpisodeSampler],
    class_names: list[str],
    *,
    episode_count: int,
    ways: int,
    rng: np.random.Generator,
) -> Iterator[TrainingBatch]:
    """In half of the episodes, the classes have one parent directory and one orientation."""
    parent_names = [name.rpartition("/")[0] for name in class_names]
    parent_indices = np.unique(parent_names, return_inverse=True)[1]
    while True:
        is_related = rng.random((episode_count, 1)) < 0.5
        parent_ranks = rng.random((episode_count, parent_indices.max() + 1)).argsort(1)
        class_ranks = parent_ranks[:, parent_indices] * is_related
        class_indices = (class_ranks + rng.random(class_ranks.shape)).argsort(1)[:, :ways]
        orientations = rng.integers(8, size=class_indices.shape)
        sampler = samplers[rng.integers(len(samplers))]
        episodes = sampler.sample(episode_count, rng, sampler.classes[class_indices])
        yield episodes, np.where(is_related, orientations[:, :1], orientations)


def _augment_features(features: Tensor, generator: torch.Generator) -> Tensor:
    """Permute the channels of (E, R, D) `features`, and add noise and a per-episode offset.

    A method must then learn to compare features, and cannot memorize the base classes.
    """
    episode_count, _, dim = features.shape
    signs = torch.randint(2, (episode_count, 1, dim), generator=generator) * 2 - 1
    noise_norms = MAX_NOISE_NORM * torch.rand(2, episode_count, 1, 1, generator=generator)
    sample_std, offset_std = noise_norms / math.sqrt(dim)
    noise = sample_std * torch.randn(features.shape, generator=generator)
    noise += offset_std * torch.randn(episode_count, 1, dim, generator=generator)
    permuted = features[..., torch.randperm(dim, generator=generator)] * signs.to(features)
    return F.normalize(permuted + noise.to(features), dim=2)
