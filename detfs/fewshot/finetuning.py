"""Fine-tuning on mosaics of the supports, with pseudo-labels that are updated in rounds."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, repeat

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from detfs.bundle.model import Model
from detfs.data.augmentation import AllowedFlips, MosaicAugmentation, MosaicLayout, MosaicTarget
from detfs.fewshot.pseudo_labels import PseudoLabeler
from detfs.fewshot.support_set import SupportChunk, SupportSet
from detfs.modeling.backbones.frozen_vit import PATCH, Features
from detfs.modeling.nms import DetectionTensors
from detfs.structures import LabeledImage
from detfs.training.loop import Losses, ParameterGroups, optimize_parameters
from detfs.training.losses import compute_class_map_losses, forward_train_batch

BATCH_SIZE = 4
MOSAIC_SIDE, MAX_MOSAIC_SIDE = 24, 32  # patches; the second is for supports that do not fit
MAX_MOSAICS = 600  # in memory at once: 0.9 GB with the default backbone
STAGE_STEPS = 1200
INITIAL_BACKGROUND_WEIGHT = 0.1  # in the first round, before pseudo-labels are accepted
MAX_DISTRACTORS_PER_TILE = 6
DISTRACTOR_RATIO = 0.4  # mosaic cells with a distractor, per cell with a support

type Batch = tuple[list[Features], list[LabeledImage], float]  # the float is the background weight


@dataclass(frozen=True)
class BranchRecipe:
    """What differs between fine-tuning the two branches of a network."""

    name: str
    compute_losses: Callable[[Model, Batch, torch.Generator], Losses]
    steps_per_mosaic: float
    pseudo_label_rounds: int
    has_reliable_scores: bool  # before the first step, so that its pseudo-labels are accepted


CLASS_AGNOSTIC_RECIPE = BranchRecipe(
    "learn",
    lambda model, batch, generator: forward_train_batch(model, *batch, repeat(generator)).losses,
    steps_per_mosaic=3.5,
    pseudo_label_rounds=8,
    has_reliable_scores=False,
)
CLASS_MAP_RECIPE = BranchRecipe(
    "learn class maps",
    lambda model, batch, generator: compute_class_map_losses(model, *batch, generator),
    steps_per_mosaic=1.5,
    pseudo_label_rounds=1,
    has_reliable_scores=True,
)


@dataclass(frozen=True)
class FinetuneConfig:
    parameter_groups: ParameterGroups
    steps: int  # at learn.effort=1
    dropout: float  # the probability of dropping a token channel in each step
    flips: AllowedFlips
    recipe: BranchRecipe = CLASS_AGNOSTIC_RECIPE


@dataclass
class _Mosaic:
    features: Features
    layout: MosaicLayout
    tile_labels: list[LabeledImage]  # shared with its chunk's `PseudoLabeler`, which updates it


@torch.no_grad()
def finetune_network(
    model: Model, support_set: SupportSet, config: FinetuneConfig, *, rng: np.random.Generator
) -> None:
    """Train `model` in place.

    With `learn.effort` > 1, the steps are divided among several runs from the same initial
    weights, and the results are averaged. One longer run would overfit the supports.
    """
    generator = torch.Generator().manual_seed(model.settings.seed)
    effort = model.settings.learn.effort
    run_count = math.ceil(effort)
    config = replace(config, steps=math.ceil(config.steps * effort / run_count))

    def train_run(name: str) -> None:
        optimize_parameters(
            config.parameter_groups,
            _generate_batches(model, support_set, config, rng, generator),
            lambda batch: config.recipe.compute_losses(model, batch, generator),
            steps=config.steps,
            runtime=model.runtime,
            name=name,
            log_dir=model.settings.log_dir,
        )

    if run_count == 1:
        train_run(config.recipe.name)
        return
    parameters = nn.ParameterList(
        parameter for group, _ in config.parameter_groups for parameter in group
    )
    initial_state = {key: tensor.clone() for key, tensor in parameters.state_dict().items()}
    average = AveragedModel(parameters)
    for run_number in range(1, run_count + 1):
        parameters.load_state_dict(initial_state)
        train_run(f"{config.recipe.name} {run_number} of {run_count}")
        average.update_parameters(parameters)
    parameters.load_state_dict(average.module.state_dict())


def _generate_batches(
    model: Model,
    support_set: SupportSet,
    config: FinetuneConfig,
    rng: np.random.Generator,
    generator: torch.Generator,
) -> Iterator[Batch]:
    side, full_detail_side = (
        min(MOSAIC_SIDE, round(math.sqrt(model.scale.tokens / detail))) * PATCH
        for detail in (1, model.settings.learn.detail)
    )
    side = _enlarge_mosaic_side(side, support_set[0])
    count_factor = (full_detail_side / side) ** 2  # Smaller mosaics are used in larger numbers.
    batch_size = max(1, round(count_factor * BATCH_SIZE))
    recipe = config.recipe
    # A stage adds mosaics of one chunk to the pool, and trains on the whole pool.
    stages_per_chunk = math.ceil(config.steps / STAGE_STEPS / len(support_set))
    stage_steps = config.steps / stages_per_chunk / len(support_set)
    rounds_per_stage = math.ceil(recipe.pseudo_label_rounds / stages_per_chunk / len(support_set))
    pool: deque[_Mosaic] = deque(maxlen=round(count_factor * MAX_MOSAICS))
    accept_pseudo_labels = recipe.has_reliable_scores
    for chunk_index in range(len(support_set)):
        chunk = support_set[chunk_index]
        labeler = PseudoLabeler(model, chunk)
        for _, round_index in product(range(stages_per_chunk), range(rounds_per_stage)):
            if round_index == 0:
                detections = labeler.update_labels(accept_pseudo_labels=accept_pseudo_labels)
                targets = _build_mosaic_targets(chunk, detections)
                augmentation = MosaicAugmentation(
                    chunk.pixels, targets, size=side, allowed_flips=config.flips
                )
                for _ in range(math.ceil(count_factor * stage_steps / recipe.steps_per_mosaic)):
                    pixels, layout = augmentation.sample_mosaic(rng)
                    pool.append(_Mosaic(model.extract_features(pixels), layout, labeler.labels))
            elif not all(tile.complete for tile in chunk.tiles):
                labeler.update_labels(accept_pseudo_labels=accept_pseudo_labels)
            for _ in range(math.ceil(stage_steps / rounds_per_stage)):
                batch = [pool[index] for index in rng.integers(len(pool), size=batch_size)]
                yield (
                    [mosaic.features.drop_channels(config.dropout, generator) for mosaic in batch],
                    [mosaic.layout.transform_labels(mosaic.tile_labels) for mosaic in batch],
                    1.0 if accept_pseudo_labels else INITIAL_BACKGROUND_WEIGHT,
                )
            accept_pseudo_labels = True


def _enlarge_mosaic_side(side: int, chunk: SupportChunk) -> int:
    """Return `side` in pixels, or a larger one if most supports of `chunk` exceed it.

    A box that is shrunk to fit spans its mosaic, so the heads would never see where it ends.
    """
    boxes = np.concatenate([tile.supports.boxes for tile in chunk.tiles])
    if not len(boxes) or np.median((boxes[:, 2:] - boxes[:, :2]).max(1)) <= side:
        return side
    return min(MAX_MOSAIC_SIDE * PATCH, max(max(pixels.shape[:2]) for pixels in chunk.pixels))


def _build_mosaic_targets(
    chunk: SupportChunk, detections: Sequence[DetectionTensors]
) -> list[MosaicTarget]:
    """Return the support boxes and the distractors: unmatched detections and rejected boxes."""
    supports, labels, distractors = [], [], []
    for tile_index, (tile, unmatched) in enumerate(zip(chunk.tiles, detections, strict=True)):
        supports += [(tile_index, box) for box in tile.supports.boxes]
        labels += tile.supports.labels.tolist()
        boxes = torch.cat([unmatched.boxes[:MAX_DISTRACTORS_PER_TILE], tile.rejected_boxes])
        distractors += [(tile_index, box) for box in boxes.numpy()]
    weights = np.bincount(labels)[labels] ** -0.5  # oversamples rare classes
    weights /= weights.sum()
    return [
        *(MosaicTarget(*pair, weight) for pair, weight in zip(supports, weights, strict=True)),
        *(MosaicTarget(*pair, DISTRACTOR_RATIO / len(distractors)) for pair in distractors),
    ]
