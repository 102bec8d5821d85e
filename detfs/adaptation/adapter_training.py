"""Training a low-rank adapter in the frozen backbone, while the heads stay fixed.

The consistency loss gives a rendered image the tokens that its source image had before, so the
heads, class maps and stored embeddings apply to both. FAFRCNN's terms can be added to it.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.adaptation.domain_sampling import ScaledSample
from detfs.adaptation.fafrcnn.adversarial_training import AdversarialTrainer, iter_network_models
from detfs.adaptation.fafrcnn.batches import Example
from detfs.bundle.model import Model
from detfs.bundle.runtime import use_seed
from detfs.modeling.backbones.frozen_vit import PATCH, FrozenViT
from detfs.modeling.backbones.low_rank import LowRankAdapter, apply_adapter, get_adapter
from detfs.training.loop import Losses, optimize_parameters

log = logging.getLogger(__name__)

LEARNING_RATE = 0.001
CROP_SIDE = 12 * PATCH  # pixels; the gain depends more on the steps than on the tokens in each
SOURCE_INTERVAL = 2  # steps between losses on the source crop, each of which doubles the cost
SOURCE_CONSISTENCY_WEIGHT = 10
VALIDATION_FRACTION = 0.08  # pairs of crops for each training step


class AdapterBatch(NamedTuple):
    """Three images of one size. The last two are enhanced."""

    source: ScaledSample
    rendered: ScaledSample  # `source` in a target condition
    target: ScaledSample


def train_adapter(
    model: Model,
    batches: Iterator[AdapterBatch],
    *,
    is_labeled: bool,
    complete: bool,
    rng: np.random.Generator,
) -> Model:
    """`model` with a backbone whose adapter is new, or is trained further.

    Return `model` itself if its backbone takes no adapter or, without FAFRCNN's terms, if the
    adapter moves the source's tokens by more than it corrects those of the rendered images.
    """
    settings, teacher = model.settings.adapt, model.backbone
    if not (settings.adapter_steps and isinstance(teacher, FrozenViT)):
        return model
    with use_seed(model.settings.seed):
        adapter = get_adapter(teacher) or LowRankAdapter.create_identity(
            teacher, rank=settings.adapter_rank
        )
    student = apply_adapter(teacher, adapter)
    trainers = {
        class_offset: AdversarialTrainer(
            network_model, is_labeled=is_labeled, complete=complete, rng=rng
        )
        for class_offset, network_model in iter_network_models(model)
        if settings.adapter_detection_weight
    }

    def compute_losses(indexed_batch: tuple[int, AdapterBatch]) -> Losses:
        step, batch = indexed_batch
        student.merge_adapter()
        crops, has_source = _sample_crops(batch, rng), step % SOURCE_INTERVAL == 0
        tokens = student.encode_images(crops if has_source else crops[1:]).tokens
        distances = _compute_distances(tokens, teacher(crops[:1]).tokens)
        losses = {"consistency": settings.consistency_weight * distances[-1]}
        if has_source:
            losses["source_consistency"] = SOURCE_CONSISTENCY_WEIGHT * distances[0]
        for term, loss in _compute_fafrcnn_losses(student, trainers, batch).items():
            losses[term] = settings.adapter_detection_weight * loss
        return losses

    steps = math.ceil(settings.effort * settings.adapter_steps)
    optimize_parameters(
        [(student.adapter.parameters(), LEARNING_RATE)],
        enumerate(batches),
        compute_losses,
        steps=steps,
        runtime=model.runtime,
        name="adapter",
        log_dir=model.settings.log_dir,
    )
    adapted = apply_adapter(teacher, student.adapter)
    validation_batches = islice(batches, math.ceil(VALIDATION_FRACTION * steps))
    if trainers or _is_more_consistent(adapted, teacher, validation_batches, rng):
        return replace(model, backbone=adapted)
    return model


def _compute_fafrcnn_losses(
    student: FrozenViT, trainers: dict[int, AdversarialTrainer], batch: AdapterBatch
) -> Losses:
    """The sum of each term over `trainers`, whose keys are their networks' class offsets."""
    if not trainers:
        return {}
    features = student.encode_images(torch.from_numpy(np.stack([s.pixels for s in batch])))
    examples = [Example(features.select_image(i), sample.labels) for i, sample in enumerate(batch)]
    losses: Losses = {}
    for class_offset, trainer in trainers.items():
        source, rendered, target = (
            example.select_classes(class_offset, trainer.source_network.class_count)
            for example in examples
        )
        for term, loss in trainer.compute_losses((source, target), [rendered]).items():
            losses[term] = losses.get(term, 0) + loss
    return losses


def _is_more_consistent(
    adapted: FrozenViT,
    teacher: FrozenViT,
    batches: Iterator[AdapterBatch],
    rng: np.random.Generator,
) -> bool:
    """Whether `adapted` has a lower total distance from `teacher`'s source tokens on new crops."""
    distances = []
    for crops in (_sample_crops(batch, rng) for batch in batches):
        tokens = torch.cat([teacher(crops).tokens, adapted(crops).tokens])
        distances.append(_compute_distances(tokens[1:], tokens[:1]))
    before, source_after, after = torch.stack(distances).mean(0).tolist()
    is_lower = after + source_after < before
    log.info(
        "The adapter changes the token distance of rendered images from %.3f to %.3f, and that of "
        "source images from 0 to %.3f, so it is %s.",
        *(before, after, source_after, "kept" if is_lower else "discarded"),
    )
    return is_lower


def _sample_crops(batch: AdapterBatch, rng: np.random.Generator) -> Tensor:
    """(2, H, W, 3) the same random region of the source and the rendered image."""
    images = np.stack([batch.source.pixels, batch.rendered.pixels])
    y, x = rng.integers((np.array(images.shape[1:3]) - CROP_SIDE).clip(min=0) + 1)
    return torch.from_numpy(images[:, y : y + CROP_SIDE, x : x + CROP_SIDE])


def _compute_distances(tokens: Tensor, reference: Tensor) -> Tensor:
    """(B,) the mean cosine distance of (B, H, W, C) `tokens` to the (1, H, W, C) `reference`."""
    return 1 - F.cosine_similarity(tokens.float(), reference.float(), dim=-1).mean((1, 2))
