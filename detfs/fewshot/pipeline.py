"""The few-shot learning pipeline: read, sample, extract, imprint, fine-tune, solve, calibrate."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch

from detfs.anomaly.learning import learn_good_parts
from detfs.bundle.input_scale import choose_scale
from detfs.bundle.model import Model
from detfs.data.in_memory import create_unlabeled_dataset
from detfs.data.merging import remap_classes
from detfs.data.sampling import drop_empty_classes, sample_shots
from detfs.errors import ConfigError
from detfs.fewshot import calibration
from detfs.fewshot import incremental_learning as incremental
from detfs.fewshot.class_map_learner import add_class_maps
from detfs.fewshot.self_training import generate_pseudo_labels
from detfs.fewshot.support_set import preload_images
from detfs.inference.image_check import extend_image_statistics
from detfs.io.inputs import DatasetInput, PathLike, find_image_paths, load_dataset
from detfs.structures import Dataset
from detfs.training.fingerprinting import add_fingerprints


@torch.no_grad()
def learn(
    model: Model,
    data: DatasetInput | None,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    shots: int | None = None,
    finetune: bool = True,
    good: Iterable[PathLike] | PathLike | None = None,
    complete: bool = False,
    unlabeled: PathLike | None = None,
    validation: DatasetInput | None = None,
    recall: Mapping[str, float] | None = None,
    is_preview: bool = False,
) -> Model:
    """Return a copy of `model` that has also learned the classes of `data`, and `good` parts.

    See `Detector.learn` for the arguments. `is_preview` skips the image statistics and
    the report of missed supports, for a model rebuilt after every edit.
    """
    good_dataset = None if good is None else create_unlabeled_dataset(find_image_paths(good))
    can_detect_anomalies = model.has_frozen_backbone and model.settings.predict.anomalies
    if good and not can_detect_anomalies and (data is None or not finetune):
        raise ConfigError(
            "With a trainable backbone or predict.anomalies=false, `good` images are only for "
            "fine-tuning on labels. Use the default preset and settings to detect anomalies."
        )
    if data is None:
        if good_dataset is None:
            raise ConfigError("There is nothing to learn. Pass labels, `good` parts, or both.")
        options: dict[str, object]
        options = {"images": images, "split": split, "shots": shots, "complete": complete}
        options |= {"unlabelled": unlabeled, "validation": validation, "recall": recall}
        if names := [name for name, value in options.items() if value]:
            raise ConfigError(f"`{names[0]}` applies only to labels. Pass labels, or omit it.")
        return _learn_good_parts_alone(model, good_dataset)
    if unlabeled and not finetune:
        raise ConfigError("`unlabelled` images are only for fine-tuning. Omit them, or fine-tune.")
    seed = model.settings.seed

    # 1. Read every input, so that invalid ones fail before training.
    dataset = load_dataset(data, images, split, "train")
    ground_truth = None if validation is None else load_dataset(validation, None, None, "eval")
    unlabeled_paths = [] if unlabeled is None else find_image_paths(unlabeled)

    # 2. Sample the supports, and decode their images.
    if shots is not None:
        dataset = sample_shots(dataset, shots, np.random.default_rng(seed))
    dataset = drop_empty_classes(dataset)
    if good_dataset is not None:
        dataset = replace(dataset, images=[*dataset.images, *good_dataset.images])
    dataset = remap_classes(dataset, model.classes)
    target_recall = calibration.resolve_target_recall(recall or {}, dataset.classes)
    if ground_truth is not None:
        calibration.check_validation_dataset(ground_truth, dataset.classes, target_recall)
    provenance = model.provenance.add_supports(dataset, model.get_box_counts()).add_run(
        "learn", model.settings, shots=shots, finetune=bool(finetune), complete=bool(complete)
    )
    dataset = preload_images(dataset)
    initial = incremental.prepare_model(model, dataset, finetune=finetune)
    if model.memory_bank is not None:  # Its tokens are comparable only at their own scale.
        initial = replace(initial, scale=model.scale)

    pseudo_labeled = None
    while True:  # Self-training repeats steps 3 to 7 once, from `initial`, with pseudo-labels.
        learned = replace(initial, networks=copy.deepcopy(initial.networks))
        rng = np.random.default_rng(seed)
        for network_index in range(len(initial.networks) + 1):  # The last index is a new network.
            update = incremental.plan_update(learned, network_index, dataset, finetune=finetune)
            if update is None:
                continue

            # 3. Extract the backbone features of the supports, one chunk at a time.
            support_set = incremental.build_support_set(
                learned, update, dataset, pseudo_labeled, complete=complete, rng=rng
            )

            # 4. Solve for the class representatives, without gradients.
            learner = incremental.create_learner(learned, update, support_set)
            learner.solve()

            # 5. Fine-tune, and merge the result into the model.
            heads_changed = finetune and learner.finetune(rng)
            learned = incremental.apply_update(
                learned, update, learner.model.network, support_set, heads_changed=heads_changed
            )

            # 6. Solve the class maps, unless fine-tuning has done so.
            if update.mode in ("add", "retrain") and not heads_changed:
                add_class_maps(learned, update.classes, support_set)

            # 7. Calibrate on the supports, and after the loop on the validation images.
            curves = calibration.match_supports(learned, support_set, update.classes)
            learned = calibration.record_support_scores(learned, curves)
            if update.mode != "update_means":
                learned = calibration.calibrate_on_supports(learned, curves, target_recall)

        if pseudo_labeled is not None or not unlabeled_paths:
            break
        pseudo_labeled = generate_pseudo_labels(learned, unlabeled_paths, dataset, seed=seed)
        if not pseudo_labeled.images:
            break

    learned = add_fingerprints(replace(learned, provenance=provenance), dataset)
    if not is_preview and _can_extend_statistics(model):
        chunk = next(support_set.iter_chunks_cached_first())
        encoded_tiles = zip(chunk.pixels, chunk.features, strict=True)
        learned = extend_image_statistics(learned, dataset, encoded_tiles)
    if ground_truth is not None:
        learned = calibration.calibrate_on_validation(learned, ground_truth, target_recall)
    else:
        calibration.report_unapplied_recall(model, learned, target_recall)
    if not is_preview:
        calibration.report_missed_supports(learned)
    if good_dataset is not None and can_detect_anomalies:
        learned = learn_good_parts(learned, good_dataset, extends_statistics=False)
    return learned


def _can_extend_statistics(model: Model) -> bool:
    """Statistics of the new images alone would send those of the earlier classes to review."""
    return model.image_statistics is not None or not model.classes


def _learn_good_parts_alone(model: Model, good: Dataset) -> Model:
    settings = model.settings
    if not model.classes and model.memory_bank is None:
        scale = choose_scale(good, settings.learn, base_tokens=settings.train.tokens)
        model = replace(model, scale=scale)
    model = learn_good_parts(model, good, extends_statistics=_can_extend_statistics(model))
    model = add_fingerprints(model, good)
    provenance = model.provenance.add_run("learn", settings, good_image_count=len(good.images))
    return replace(model, provenance=provenance)
