"""Base training: all heads from scratch, on completely labeled images.

A step's batch and random draws depend only on the seed and the step index. The weights are
therefore the same whether or not the run was interrupted, and for any number of processes.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from detfs.bundle.model import Model
from detfs.errors import ConfigError
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.pyramid_rcnn import PyramidRCNN
from detfs.structures import Dataset
from detfs.training.batch_sampler import BatchSampler, BatchShard
from detfs.training.checkpoints import Checkpoint
from detfs.training.data_loader import (
    PYRAMID_VIEWS,
    TOKEN_VIEWS,
    FeatureLoader,
    TrainingView,
    build_training_views,
)
from detfs.training.distributed import DistributedContext
from detfs.training.fingerprinting import add_fingerprints
from detfs.training.initialization import initialize_pyramid_network, initialize_token_network
from detfs.training.loop import Losses, optimize_parameters, track_progress
from detfs.training.losses import forward_train_batch
from detfs.training.run_hash import compute_run_hash
from detfs.training.step_schedule import StepSchedule, build_detection_schedule
from detfs.training.transfer_training import train_transfer_stage

TRANSFER_VIEWS = 3000


def train_base_model(
    model: Model,
    dataset: Dataset,
    *,
    checkpoint_directory: Path | None,
    distributed: DistributedContext,
) -> Model:
    """Train the network of a newly built `model`. Every class of `dataset` must have boxes."""
    settings, world_size = model.settings, distributed.world_size
    if settings.train.batch_size < world_size:
        raise ConfigError(
            f"train.batch_size is {settings.train.batch_size}, but each batch is sharded across "
            f"{world_size} processes. Set it to at least {world_size}."
        )
    if not distributed.is_main_process:
        settings = replace(settings, log_dir=None)
    model = replace(add_fingerprints(model, dataset), classes=dataset.classes, settings=settings)
    generator = torch.Generator().manual_seed(settings.seed)
    order = np.random.default_rng(settings.seed).permutation(len(dataset.images))
    view_types = TOKEN_VIEWS if model.has_frozen_backbone else PYRAMID_VIEWS
    views = [
        view
        for index in track_progress(order, "images")
        for view in build_training_views(dataset.images[index], model.scale.tokens, view_types)
    ]
    loader = FeatureLoader(model, views, distributed)
    learning_rate = settings.train.learning_rate

    if isinstance(network := model.network, PyramidRCNN):
        shot_counts = torch.from_numpy(dataset.count_boxes_per_class()).to(model.runtime.device)
        initialize_pyramid_network(network, settings.backbone, shot_counts, generator)
        _train_network(model, views, loader, learning_rate, checkpoint_directory, distributed)
        network.auxiliary_classifier = None
        # They are the background of novel classes, which would otherwise attract base objects.
        classifier = network.classifier
        prototypes = [classifier.representatives[classifier.active], classifier.background]
        network.base_prototypes = F.normalize(torch.cat(prototypes).detach(), dim=-1)
        return replace(model, scale=replace(model.scale, tiled=False))

    class_embeddings = initialize_token_network(
        model.token_network, views, loader, len(model.classes), generator
    )
    # The embedding is not trained: on a few base classes it would lose its generality.
    _train_network(model, views, loader, learning_rate / 20, checkpoint_directory, distributed)
    transfer_views = [view for view in views if not view.scaled.ignored.all()][:TRANSFER_VIEWS]
    samples = (
        (features, view.scaled) for view, features in loader.iter_views(transfer_views, "proposals")
    )
    train_transfer_stage(model, samples, class_embeddings, generator)
    return model


def _train_network(
    model: Model,
    views: list[TrainingView],
    loader: FeatureLoader,
    class_learning_rate: float,
    checkpoint_directory: Path | None,
    distributed: DistributedContext,
) -> None:
    """Train the localization and class parameters, resuming from any matching checkpoint."""
    seed, settings, network = model.settings.seed, model.settings.train, model.network
    sampler = BatchSampler(views, settings.batch_size, seed, distributed)

    def generate_batches(completed_steps: int) -> Iterator[tuple[BatchShard, list[Features]]]:
        for shards in sampler.iter_epochs(settings.epochs, completed_steps):
            yield from zip(shards, loader([shard.views for shard in shards]), strict=True)

    def compute_losses(batch: tuple[BatchShard, list[Features]]) -> Losses:
        shard, features = batch
        weight = int(bool(shard.batch_indices))  # 0 for a placeholder shard
        image_seeds = [
            np.random.SeedSequence([seed, shard.step, batch_index]).generate_state(1).item()
            for batch_index in shard.batch_indices or [0]
        ]
        output = forward_train_batch(
            model,
            features,
            [view.scaled for view in shard.views],
            settings.background_weight,
            [torch.Generator().manual_seed(image_seed) for image_seed in image_seeds],
            lambda count: distributed.all_reduce_sum(weight * count),
        )
        return {name: weight * loss for name, loss in output.losses.items()}

    steps = settings.epochs * sampler.steps_per_epoch
    schedule: StepSchedule | None = None
    if isinstance(network, PyramidRCNN):
        schedule = build_detection_schedule(steps, settings.decay_points)
    with distributed.join_process_group(model.runtime.device):
        checkpoint = None
        if checkpoint_directory is not None:
            checkpoint = Checkpoint(
                checkpoint_directory,
                compute_run_hash(model.settings, model.backbone.checksum, model.classes, views),
                interval_seconds=settings.checkpoint_seconds,
                distributed=distributed,
            )
        optimize_parameters(
            [
                (network.get_localization_parameters(), settings.learning_rate),
                (network.get_class_parameters(), class_learning_rate),
            ],
            generate_batches(checkpoint.step if checkpoint else 0),
            compute_losses,
            steps=steps,
            runtime=model.runtime,
            name="train",
            log_dir=model.settings.log_dir,
            checkpoint=checkpoint,
            schedule=schedule,
            distributed=distributed,
        )
