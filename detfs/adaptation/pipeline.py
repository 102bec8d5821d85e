"""Few-shot domain adaptation: an image enhancer, an adapter in the backbone, then the heads."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
import torch

from detfs.adaptation.adapter_training import AdapterBatch, train_adapter
from detfs.adaptation.class_map_adaptation import adapt_class_maps
from detfs.adaptation.conditions import (
    Condition,
    balance_photometric_models,
    encode_conditions,
    fit_condition,
    read_conditions,
)
from detfs.adaptation.domain_sampling import (
    ScaledSample,
    estimate_relative_size,
    iter_shuffled,
    list_tiles,
    sample_mosaic,
    sample_tiles,
)
from detfs.adaptation.enhancer_training import train_enhancer
from detfs.adaptation.fafrcnn.adversarial_training import (
    AdaptationData,
    align_domains,
    iter_network_models,
)
from detfs.adaptation.fafrcnn.batches import (
    Example,
    ExamplePair,
    iter_epoch_examples,
    iter_pool_pairs,
)
from detfs.anomaly.adaptation import adapt_memory_bank
from detfs.bundle.model import Model
from detfs.data.fingerprints import compute_pixel_checksum
from detfs.data.merging import remap_classes
from detfs.data.resizing import get_image_size
from detfs.data.sampling import exclude_classes
from detfs.data.validation_issues import format_list
from detfs.errors import ConfigError, DatasetError
from detfs.fewshot import ood_examples
from detfs.fewshot.pseudo_labels import add_pseudo_labels
from detfs.fewshot.support_set import SupportTile
from detfs.inference.image_check import extend_image_statistics
from detfs.inference.postprocessing import detect_objects, embed_image
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.structures import Dataset
from detfs.training.fingerprinting import add_fingerprints
from detfs.training.loop import track_progress

STEPS = 1300  # without `adapt.epochs`
# The numbers of samples held in memory at REFERENCE_TOKENS each; fewer for larger inputs.
SOURCE_TILE_COUNT = 400
RENDERED_MOSAIC_COUNT = 600
TARGET_TILE_COUNT = 64
TARGET_MOSAIC_COUNT = 40
REFERENCE_TOKENS = 768
OOD_RENDERED_COUNT = 100  # rendered mosaics whose objects are added to the OOD scorer
PHOTOMETRIC_REFERENCE_COUNT = 40  # source tiles that define the reference levels and noise


def map_to_model_classes(
    model: Model, *, source: Dataset, target: Dataset
) -> tuple[Dataset, Dataset]:
    """`source` and `target` with the model's classes. The source's other classes are ignored."""
    if not target.images:
        raise DatasetError(f"{target.origin} has no images to adapt to.")
    class_count = len(model.classes)
    source, target = remap_classes(source, model.classes), remap_classes(target, model.classes)
    box_counts = list(zip(target.classes, target.count_boxes_per_class(), strict=True))
    if unknown_classes := [name for name, count in box_counts[class_count:] if count]:
        raise DatasetError(
            f"{target.origin} has boxes of {format_list(unknown_classes)}, which the model does "
            f"not detect. Its classes are {format_list(model.classes, 30)}. Match the names with "
            "`rename`, remove those boxes, or add the classes with `detfs learn --model`."
        )
    if not source.count_boxes_per_class()[:class_count].any():
        raise DatasetError(
            f"{source.origin} has no boxes of the model's classes ({format_list(model.classes)}). "
            "Pass the dataset that the model was trained on as `source`."
        )
    return (
        exclude_classes(source, source.classes[class_count:]),
        exclude_classes(target, target.classes[class_count:]),
    )


@torch.no_grad()
def adapt_model(
    model: Model, source: Dataset, target: Dataset, *, complete: bool, good: Dataset | None = None
) -> Model:
    """A copy of `model` adapted to `target`. Both datasets must have the model's classes.

    `good` has good parts of the target domain, for the anomaly check.
    """
    if good is not None and model.memory_bank is None:
        raise ConfigError(
            "`good` parts adapt the anomaly check, which this model lacks. Omit them, and add "
            "them afterwards with `detfs learn --model --good`."
        )
    settings, rng = model.settings.adapt, np.random.default_rng(model.settings.seed)
    source_model, training_target = model, target
    is_labeled = bool(settings.labels and target.count_boxes_per_class().any())
    if not is_labeled:
        images = [image.select_boxes(np.zeros_like(image.ignored)) for image in target.images]
        training_target = replace(target, images=images)

    # 1. Sample tiles of both domains.
    sample_fraction = min(1, settings.effort * 2, REFERENCE_TOKENS / model.scale.tokens)
    is_target_class = training_target.count_boxes_per_class() > 0
    source_tiles, target_tiles = (
        sample_tiles(
            dataset, scale=model.scale, max_count=count, is_target_class=is_target_class, rng=rng
        )
        for dataset, count in (
            (source, math.ceil(sample_fraction * SOURCE_TILE_COUNT)),
            (training_target, TARGET_TILE_COUNT),
        )
    )
    if not target_tiles:
        raise DatasetError(
            f"Every image of {target.origin} is incomplete or has only ignored boxes. Pass other "
            "images, with boxes or without labels."
        )

    # 2. Train the enhancer on this condition and all earlier ones.
    model = add_fingerprints(replace(model, networks=copy.deepcopy(model.networks)), target)
    source_pixels = [tile.pixels for tile in source_tiles]
    condition = fit_condition(
        [tile.pixels for tile in target_tiles],
        source_pixels[:PHOTOMETRIC_REFERENCE_COUNT],
        has_residuals=settings.adapter_steps > 0,
    )
    conditions = [*read_conditions(model.enhancer), condition]
    if settings.restorer:
        enhancer = train_enhancer(
            source_pixels,
            balance_photometric_models(conditions),
            initial=model.enhancer,
            effort=settings.effort,
            seed=model.settings.seed,
            runtime=model.runtime,
            log_dir=model.settings.log_dir,
            rng=rng,
        )
        model = replace(model, enhancer=enhancer)
    target_tiles = [replace(tile, pixels=model.enhance_image(tile.pixels)) for tile in target_tiles]

    # 3. Train the adapter on mosaics of the source, of its renderings, and of the target.
    median_size = np.median([get_image_size(tile.pixels) for tile in target_tiles], axis=0)
    width, height = map(int, median_size // PATCH * PATCH)
    sample = partial(sample_mosaic, size=(width, height), rng=rng)
    if settings.render:
        labeled_tiles = target_tiles if is_labeled else _pseudo_label_tiles(model, target_tiles)
        conditions[-1] = replace(
            condition, size_ratio=estimate_relative_size(labeled_tiles, source_tiles)
        )
    if settings.restorer:
        enhancer.conditions = encode_conditions(conditions).to(model.runtime.device)
    sample_target = partial(
        sample, iter_shuffled(target_tiles, rng), math.sqrt(conditions[-1].size_ratio)
    )
    iter_renderings = partial(_iter_renderings, model, conditions, sample, rng)
    batches = (AdapterBatch(*pair, sample_target()) for pair in iter_renderings(source_tiles))
    # Mosaics mix the images, so one incomplete image makes them all incomplete.
    complete = complete and not any(image.incomplete for image in target.images)
    model = train_adapter(model, batches, is_labeled=is_labeled, complete=complete, rng=rng)

    # 4. Extract the source, and mosaics of its renderings and of the target.
    extract_source = partial(_extract_example, model, pseudo_label=settings.pseudo_labels)
    source_examples = list(map(extract_source, track_progress(source_tiles, "source")))
    source_tiles = [
        replace(tile, labels=example.labels)
        for tile, example in zip(source_tiles, source_examples, strict=True)
    ]
    renderings = iter_renderings(source_tiles)
    rendered_count = math.ceil(sample_fraction * RENDERED_MOSAIC_COUNT) if settings.render else 0
    rendered_examples = [
        _extract_example(model, next(renderings)[1])
        for _ in track_progress(range(rendered_count), "features")
    ]
    target_count = max(len(target_tiles), math.ceil(sample_fraction * TARGET_MOSAIC_COUNT))
    target_examples = [
        _extract_example(model, sample_target())
        for _ in track_progress(range(target_count), "features")
    ]

    # 5. Train each network.
    iter_pairs: Callable[[], Iterator[ExamplePair]]
    if settings.epochs is None:
        iter_pairs, steps = partial(iter_pool_pairs, source_examples, target_examples, rng), STEPS
    else:
        all_source = list_tiles(source.images, model.scale, rng)
        all_target = list_tiles(training_target.images, model.scale, rng)
        iter_pairs = partial(_iter_epoch_pairs, model, all_source, all_target, extract_source, rng)
        steps = settings.epochs * max(len(all_source), len(all_target))
    steps = math.ceil(settings.effort * steps)
    data = AdaptationData(iter_pairs, rendered_examples, steps, is_labeled, complete)
    for class_offset, network_model in iter_network_models(model):
        class_count = len(network_model.classes)
        align_domains(network_model, data.select_classes(class_offset, class_count), rng)
    if is_labeled:
        tile_examples = (_extract_example(model, tile) for tile in target_tiles)
        adapt_class_maps(model, tile_examples, complete=complete)

    # 6. Extend the image, out-of-distribution and anomaly checks to the target.
    # A new enhancer also changes the tokens of the source images, so their statistics are updated.
    if settings.restorer or model.image_statistics is None:
        model = extend_image_statistics(model, source)
    model = extend_image_statistics(model, target)
    model = _add_ood_examples(model, [*target_examples, *rendered_examples[:OOD_RENDERED_COUNT]])
    rendered_pairs = ((pixels, condition.render_image(pixels, rng)) for pixels in source_pixels)
    return adapt_memory_bank(source_model, model, rendered_pairs, good)


def _iter_renderings(
    model: Model,
    conditions: Sequence[Condition],
    sample: Callable[[Iterator[ScaledSample], float], ScaledSample],
    rng: np.random.Generator,
    source_tiles: Sequence[ScaledSample],
) -> Iterator[tuple[ScaledSample, ScaledSample]]:
    """Yield a mosaic of `source_tiles` and its enhanced rendering, for each condition in turn."""
    shuffled_tiles = iter_shuffled(source_tiles, rng)
    for condition in cycle(conditions):
        mosaic = sample(shuffled_tiles, condition.size_ratio)
        pixels = model.enhance_image(condition.render_image(mosaic.pixels, rng))
        yield mosaic, replace(mosaic, pixels=pixels)


def _iter_epoch_pairs(
    model: Model,
    source_tiles: Sequence[SupportTile],
    target_tiles: Sequence[SupportTile],
    extract_source: Callable[[ScaledSample], Example],
    rng: np.random.Generator,
) -> Iterator[ExamplePair]:
    def extract_target(tile: ScaledSample) -> Example:
        return _extract_example(model, replace(tile, pixels=model.enhance_image(tile.pixels)))

    return zip(
        iter_epoch_examples(source_tiles, extract_source, rng),
        iter_epoch_examples(target_tiles, extract_target, rng),
        strict=True,
    )


def _add_ood_examples(model: Model, examples: Sequence[Example]) -> Model:
    """Add target-domain objects to the OOD scorer, which would otherwise suppress them."""
    if not (class_examples := ood_examples.get_class_examples(model)):
        return model
    rows = []
    for example in examples:
        objects = example.labels.select_boxes(~example.labels.ignored)
        labels = torch.from_numpy(objects.labels).to(model.runtime.device)
        embeddings = model.embed_boxes(example.features, torch.from_numpy(objects.boxes)[None])[0]
        # The scorer replaces examples with the same id, so an index would drop earlier conditions.
        image_id = compute_pixel_checksum(example.features.pixels.cpu().numpy())
        rows.append((embeddings, torch.full_like(labels, image_id), labels))
    embeddings, image_ids, labels = map(torch.cat, zip(*rows, strict=True))
    masks = {name: labels == model.classes.index(name) for name in class_examples}
    new_examples = {
        name: (embeddings[mask], image_ids[mask]) for name, mask in masks.items() if mask.any()
    }
    image_embeddings = torch.stack(
        [embed_image(model, example.features) for example in examples[:TARGET_MOSAIC_COUNT]]
    )
    return ood_examples.update_ood_scorer(model, class_examples, new_examples, image_embeddings)


def _extract_example(model: Model, tile: ScaledSample, *, pseudo_label: bool = False) -> Example:
    """With `pseudo_label`, detections that match no label become labels or ignored regions."""
    features, labels = model.extract_features(tile.pixels), tile.labels
    if pseudo_label:
        detections = detect_objects(model, features)[0]
        labels = add_pseudo_labels(labels, detections, accept_pseudo_labels=True)
    return Example(features, labels)


def _pseudo_label_tiles(model: Model, tiles: Sequence[ScaledSample]) -> list[ScaledSample]:
    return [
        replace(tile, labels=_extract_example(model, tile, pseudo_label=True).labels)
        for tile in tiles
    ]
