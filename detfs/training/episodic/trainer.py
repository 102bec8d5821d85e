"""Training the class-map heads on a replay buffer of solved episodes."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched, count

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from detfs.bundle.runtime import Runtime
from detfs.modeling.backbones.frozen_vit import Features, FrozenViT
from detfs.modeling.class_maps.heads import ClassMapHeads
from detfs.modeling.class_maps.solver import SolverConfig, solve_class_models
from detfs.modeling.targets import Targets
from detfs.training.episodic.episodes import MAX_WAYS, Episode, EpisodeSampler
from detfs.training.episodic.muon import MuonSchedule
from detfs.training.episodic.solved_queries import SolvedQueries
from detfs.training.loop import optimize_parameters

ROTATION_PROBABILITY = 0.25  # of a vertical flip, and of a transposition


@dataclass(frozen=True)
class EpisodicConfig:
    steps: int
    learning_rate: float = 3e-3
    episodes_per_batch: int = 32
    queries_per_episode: int = 5  # in one batch
    episodes_per_step: int = 2  # newly solved ones
    buffer_size: int = 220  # episodes of each image size
    slot_count: int = 3  # classes that are trained in one image
    worker_count: int = 0
    seed: int = 0


@torch.no_grad()
def solve_episode(
    episode: Episode,
    backbone: FrozenViT,
    solver: SolverConfig,
    generator: torch.Generator,
    device: torch.device,
) -> SolvedQueries:
    """Extract an episode's features and solve its classes, padded to a common count."""
    features, split = backbone(episode.pixels), len(episode.supports.boxes)
    # Varying the penalties makes the heads tolerate better and worse fits than the default's.
    factor = 2 ** float(torch.empty(1).uniform_(-1, 1, generator=generator))
    first, weak, strong = solver.map_penalties
    models = solve_class_models(
        [features.tokens[:split]],
        [episode.supports.to(device)],
        token_mean=features.tokens[:split].mean((0, 1, 2), dtype=torch.float32),
        class_count=episode.class_count,
        config=replace(
            solver,
            map_penalties=(factor * first, factor * weak, factor * strong),
            region_penalty=factor * solver.region_penalty,
        ),
        generator=generator,
    )
    return SolvedQueries(
        Features(features.tokens[split:].clone(), features.pixels[split:].clone()),
        models.append_empty_classes(MAX_WAYS - models.priors.shape[1]),
        episode.query_boxes.to(device),
        episode.query_labels.to(device),
    )


def _iterate_batches(
    episodes: Iterable[SolvedQueries], config: EpisodicConfig
) -> Iterator[SolvedQueries]:
    rng, size = np.random.default_rng(config.seed), config.queries_per_episode
    buffers = defaultdict[tuple[int, int], deque[SolvedQueries]](
        lambda: deque(maxlen=config.buffer_size)
    )
    for new_episodes in batched(episodes, config.episodes_per_step, strict=False):
        for episode in new_episodes:
            (buffer := buffers[episode.features.size]).append(episode)
        indices = rng.integers(len(buffer), size=config.episodes_per_batch).tolist()
        starts = size * rng.integers(len(episode.boxes) // size, size=len(indices))
        batch = SolvedQueries.concatenate(
            [
                buffer[index].select_queries(slice(start, start + size))
                for index, start in zip(indices, starts.tolist(), strict=True)
            ]
        )
        if rng.random() < ROTATION_PROBABILITY:
            batch = batch.transpose().flip_horizontally().transpose()
        if rng.random() < 0.5:
            batch = batch.flip_horizontally()
        yield batch.transpose() if rng.random() < ROTATION_PROBABILITY else batch


def train_heads(
    heads: ClassMapHeads,
    backbone: FrozenViT,
    sampler: EpisodeSampler,
    *,
    solver: SolverConfig,
    config: EpisodicConfig,
    runtime: Runtime,
    log_dir: str | None = None,
) -> None:
    """Train `heads` in place. The backbone and the solver have nothing to learn."""
    generator = torch.Generator().manual_seed(config.seed)
    loader = DataLoader(sampler, batch_size=None, sampler=count(), num_workers=config.worker_count)
    episodes = (solve_episode(e, backbone, solver, generator, runtime.device) for e in loader)

    def compute_losses(batch: SolvedQueries) -> dict[str, Tensor]:
        targets = Targets(batch.boxes, batch.labels, background_weight=1)
        return heads.compute_losses(
            batch.features, batch.models, targets, generator, slot_count=config.slot_count
        )

    optimize_parameters(
        [(heads.parameters(), config.learning_rate)],
        _iterate_batches(episodes, config),
        compute_losses,
        steps=config.steps,
        runtime=runtime,
        name="episodes",
        log_dir=log_dir,
        schedule=MuonSchedule(),
    )
