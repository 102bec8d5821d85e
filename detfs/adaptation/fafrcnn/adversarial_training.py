"""FAFRCNN's schedule: the discriminators warm up, then alternate with the detector."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat

import numpy as np
import torch
from torch import Tensor

from detfs.adaptation.fafrcnn.batches import Example, ExamplePair
from detfs.adaptation.fafrcnn.discriminators import DomainDiscriminators, DomainFeatures
from detfs.adaptation.fafrcnn.feature_regularization import (
    compute_feature_distance,
    compute_foreground_mask,
)
from detfs.adaptation.fafrcnn.split_pooling import sample_split_cells
from detfs.bundle.model import Model
from detfs.bundle.runtime import use_seed
from detfs.modeling.faster_rcnn import FasterRCNN, TrainingOutput
from detfs.training.loop import ParameterGroups, optimize_parameters, track_progress
from detfs.training.losses import forward_train_batch

WARMUP_FRACTION = 0.08  # additional steps in which only the discriminators are updated
RENDERED_BATCH_SIZE = 2
INSTANCE_IOU = 0.7
CELLS_PER_SCALE = 24  # pooled from one image in one step
CHANNEL_DROPOUT = 0.3  # on the rendered examples, since each is sampled several times
EMBEDDING_LEARNING_RATE_FACTOR = 0.1  # relative to the other heads


@dataclass(frozen=True)
class AdaptationData:
    iter_pairs: Callable[[], Iterator[ExamplePair]]  # one for each step, from an epoch's start
    rendered: Sequence[Example]  # source images in the target's appearance; all of one size
    steps: int
    is_labeled: bool  # the target has boxes
    complete: bool  # every object in the target has a box

    def select_classes(self, class_offset: int, count: int) -> AdaptationData:
        """Apply `Example.select_classes` to every example."""
        select = partial(Example.select_classes, class_offset=class_offset, count=count)

        def iter_pairs() -> Iterator[ExamplePair]:
            return ((select(source), select(target)) for source, target in self.iter_pairs())

        return replace(self, iter_pairs=iter_pairs, rendered=list(map(select, self.rendered)))


def iter_network_models(model: Model) -> Iterator[tuple[int, Model]]:
    """Yield the index of each network's first class, and a model with only that network."""
    for class_offset, network in model.iter_networks_with_class_offsets():
        classes = model.classes[class_offset : class_offset + network.class_count]
        yield class_offset, replace(model, networks=[network], classes=classes)


def align_domains(model: Model, data: AdaptationData, rng: np.random.Generator) -> None:
    """Train the only network of `model` in place."""
    settings, network, steps = model.settings.adapt, model.network, data.steps
    if not (groups := _select_parameter_groups(network, settings.learning_rate)):
        return
    trainer = AdversarialTrainer(model, is_labeled=data.is_labeled, complete=data.complete, rng=rng)
    run_step = partial(trainer.run_step, rendered=data.rendered)
    if trainer.adversarial_weights:
        warmup_steps = math.ceil(WARMUP_FRACTION * steps)
        warmup_pairs = islice(data.iter_pairs(), warmup_steps)
        for pair in track_progress(warmup_pairs, "discriminators", warmup_steps):
            with model.runtime.autocast():
                run_step(pair)
    optimize_parameters(
        groups,
        data.iter_pairs(),
        run_step,
        steps=steps,
        runtime=model.runtime,
        name="adapt",
        log_dir=model.settings.log_dir,
    )
    for adapted, source_network in zip(
        network.parameters(), trainer.source_network.parameters(), strict=True
    ):
        adapted.lerp_(source_network, settings.retreat)


def _select_parameter_groups(network: FasterRCNN, learning_rate: float) -> ParameterGroups:
    groups = []
    # Without a second class as a negative, a trained class would match any object.
    is_multiclass = network.class_count > 1
    if is_multiclass:
        groups.append((network.get_class_parameters(), learning_rate))
    if not network.is_imprinted.any():  # Class-agnostic heads would overfit to a few boxes.
        groups.append((network.get_localization_parameters(), learning_rate))
        if is_multiclass and (embedding_parameters := network.get_embedding_parameters()):
            groups.append((embedding_parameters, EMBEDDING_LEARNING_RATE_FACTOR * learning_rate))
    return groups


class AdversarialTrainer:
    """Computes the detector's losses step by step, and updates the discriminators."""

    def __init__(
        self, model: Model, *, is_labeled: bool, complete: bool, rng: np.random.Generator
    ) -> None:
        self._model, self._complete, self._rng = model, complete, rng
        self._generator = torch.Generator().manual_seed(model.settings.seed)
        self.source_network: FasterRCNN = copy.deepcopy(model.network).requires_grad_(False)
        settings = model.settings.adapt
        self._target_weight = settings.target_weight * is_labeled
        adversarial_weights = {
            "image": settings.image_weight,
            "instance": settings.instance_weight * is_labeled,
        }
        self.adversarial_weights = {
            term: weight for term, weight in adversarial_weights.items() if weight
        }
        self._discriminators: DomainDiscriminators | None = None

    def run_step(self, pair: ExamplePair, rendered: Sequence[Example]) -> dict[str, Tensor]:
        """`compute_losses` with a sample of the `rendered` pool, which may be empty."""
        batch = [
            replace(
                example,
                features=example.features.drop_channels(CHANNEL_DROPOUT, self._generator),
            )
            for example in self._sample_examples(rendered, RENDERED_BATCH_SIZE if rendered else 0)
        ]
        return self.compute_losses(pair, batch)

    def compute_losses(self, pair: ExamplePair, rendered: Sequence[Example]) -> dict[str, Tensor]:
        """Update the discriminators, and return the detector's losses."""
        settings = self._model.settings
        source_example, target_example = pair
        source = self._forward_train([source_example], settings.train.background_weight)
        terms = {"source": _sum_losses(source)}
        if settings.adapt.regularisation:
            terms["regularisation"] = (
                settings.adapt.regularisation
                * self._compute_regularization_loss(source_example, source)
            )
        if rendered:
            terms["rendered"] = _sum_losses(
                self._forward_train(rendered, settings.train.background_weight)
            )
        if self._target_weight or self.adversarial_weights:
            target = self._forward_train([target_example], float(self._complete))
            if self._target_weight:
                terms["target"] = self._target_weight * _sum_losses(target)
            if self.adversarial_weights:
                source_features = self._extract_domain_features(source_example, source)
                terms |= self._compute_adversarial_losses(
                    source_features, self._extract_domain_features(target_example, target)
                )
        return terms

    def _sample_examples(self, pool: Sequence[Example], count: int) -> list[Example]:
        return [pool[index] for index in self._rng.integers(len(pool), size=count).tolist()]

    def _forward_train(self, batch: Sequence[Example], background_weight: float) -> TrainingOutput:
        features, labels = (
            [example.features for example in batch],
            [example.labels for example in batch],
        )
        return forward_train_batch(
            self._model, features, labels, background_weight, repeat(self._generator)
        )

    def _compute_regularization_loss(self, example: Example, output: TrainingOutput) -> Tensor:
        features = example.features.to(self._model.runtime.device)
        boxes = torch.from_numpy(example.labels.boxes[~example.labels.ignored])
        distances = [
            compute_feature_distance(
                maps, source_maps, compute_foreground_mask(maps, boxes, features.size)
            )
            for maps, source_maps in zip(
                output.feature_maps, self.source_network.compute_feature_maps(features), strict=True
            )
        ]
        return torch.stack(distances).mean()

    def _extract_domain_features(self, example: Example, output: TrainingOutput) -> DomainFeatures:
        size, cells = example.features.size, []
        if "image" in self.adversarial_weights:
            grids = [
                grid[torch.randperm(len(grid), generator=self._generator)[:CELLS_PER_SCALE]]
                for grid in sample_split_cells(size, self._generator)
            ]
            boxes = torch.cat(grids)[None].to(output.hidden.device)
            pooled = self._model.network.align_rois(output.feature_maps, boxes, size)[0]
            cells = list(pooled.split([len(grid) for grid in grids]))
        is_foreground = (output.iou > INSTANCE_IOU) & ("instance" in self.adversarial_weights)
        return DomainFeatures(cells, output.hidden[is_foreground], output.labels[is_foreground])

    def _compute_adversarial_losses(
        self, source: DomainFeatures, target: DomainFeatures
    ) -> dict[str, Tensor]:
        if self._discriminators is None:
            with use_seed(self._model.settings.seed):
                self._discriminators = DomainDiscriminators(
                    template=source, class_count=len(self._model.classes)
                )
        losses = self._discriminators.compute_adversarial_losses(source, target, self._generator)
        return {term: self.adversarial_weights[term] * loss for term, loss in losses.items()}


def _sum_losses(output: TrainingOutput) -> Tensor:
    return torch.stack(list(output.losses.values())).sum()
