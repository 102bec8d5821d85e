"""Evaluating LaSO by image retrieval and by few-shot multi-label classification."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from detfs.classification.episodes import check_classes_unseen
from detfs.classification.laso import OPERATIONS, BinaryOperator, LaSO
from detfs.classification.laso_training import train_laso
from detfs.classification.model import ClassifierModel
from detfs.classification.multi_label import fit_logistic_regression, sample_support_pairs
from detfs.classification.multi_label_samples import (
    MultiLabelSamples,
    encode_multi_label_samples,
    sample_support_rows,
)
from detfs.classification.samples import get_sample_images
from detfs.data.merging import remap_classes
from detfs.data.validation_issues import format_list
from detfs.errors import DatasetError
from detfs.structures import Dataset

MAX_RETRIEVAL_PAIRS = 2000
RETRIEVAL_TOP_K = 5

RetrievalScores = dict[str, dict[str, tuple[float, float]]]  # by operation, then by operator


@dataclass(frozen=True)
class LabelSetScores:
    """In percent."""

    retrieval: RetrievalScores
    few_shot_map: dict[int, dict[str, list[float]]]  # each draw's mAP, by shots and augmentation


def evaluate_laso(
    model: ClassifierModel,
    train_dataset: Dataset,
    test_dataset: Dataset,
    *,
    base: Sequence[str],
    novel: Sequence[str],
    shots: Sequence[int],
    draw_count: int,
) -> LabelSetScores:
    """Evaluate on the test images with `novel` objects.

    If `model` has no LaSO networks, they are trained on the images without such objects.
    """
    if model.laso is not None:
        check_classes_unseen(novel, model.training_classes, test_dataset.origin)
    classes = [*base, *novel]
    train_samples, test_samples = (
        encode_multi_label_samples(
            model, get_sample_images(remap_classes(dataset, classes)), len(classes)
        )
        for dataset in (train_dataset, test_dataset)
    )
    base_columns, novel_columns = slice(len(base)), slice(len(base), None)
    support_pool, queries = (
        samples[samples.labels[:, novel_columns].any(1)].select_classes(novel_columns)
        for samples in (train_samples, test_samples)
    )
    is_usable = (support_pool.labels.sum(0) >= max(shots)) & queries.labels.any(0)
    if rare_classes := [name for index, name in enumerate(novel) if not is_usable[index]]:
        raise DatasetError(
            f"These novel classes are in fewer than {max(shots)} images of {train_dataset.origin}, "
            f"or in no image of {test_dataset.origin}: {format_list(rare_classes)}. "
            "Reduce `shots`, or select other classes with `novel`."
        )
    is_base_only = ~train_samples.labels[:, novel_columns].any(1)
    if len(novel) < 2 or (model.laso is None and not is_base_only.any()):
        raise DatasetError("LaSO needs at least 2 novel classes, and images without any of them.")
    settings = model.settings
    laso = model.laso or train_laso(model, train_samples[is_base_only].select_classes(base_columns))
    support_pool, queries, test_samples = (
        samples.rectify(laso.median) for samples in (support_pool, queries, test_samples)
    )
    rng, few_shot_map = np.random.default_rng(settings.seed), {}
    for shot_count in shots:
        draws = [
            _evaluate_few_shot(laso, support_pool, queries, shot_count, rng)
            for _ in range(draw_count)
        ]
        few_shot_map[shot_count] = {name: [draw[name] for draw in draws] for name in draws[0]}
    return LabelSetScores(_evaluate_retrieval(laso, test_samples, rng), few_shot_map)


def _get_operators(laso: LaSO, operation_name: str) -> dict[str, BinaryOperator]:
    analytic = OPERATIONS[operation_name].analytic
    return {"analytic": analytic, "learned": laso.networks[operation_name]}


@torch.no_grad()
def _evaluate_retrieval(
    laso: LaSO, samples: MultiLabelSamples, rng: np.random.Generator
) -> RetrievalScores:
    """The IoU of an operation's label set with the nearest other image's, and the top-k best.

    A pair is skipped if that label set is empty, or equal to the first image's.
    """
    features, labels = samples.features, samples.labels
    gallery, scores = F.normalize(features, dim=1), RetrievalScores()
    for name, operation in OPERATIONS.items():
        pairs = torch.from_numpy(rng.integers(len(labels), size=(2, 100 * MAX_RETRIEVAL_PAIRS)))
        target_labels = operation.analytic(*labels[pairs])
        is_valid = target_labels.any(1) & (target_labels != labels[pairs[0]]).any(1)
        rows = is_valid.nonzero()[:MAX_RETRIEVAL_PAIRS, 0]
        pairs, target_labels = pairs[:, rows.cpu()], target_labels[rows, None]

        scores[name] = {}
        if not len(rows):
            continue
        operators = {"first image": lambda first, _: first, **_get_operators(laso, name)}
        for operator_name, operator in operators.items():
            similarity = operator(*features[pairs]) @ gallery.T
            similarity.scatter_(1, pairs.T.to(similarity.device), -torch.inf)
            retrieved_labels = labels[similarity.topk(min(RETRIEVAL_TOP_K, len(labels))).indices]
            intersection = retrieved_labels.minimum(target_labels).sum(2)
            iou = 100 * intersection / retrieved_labels.maximum(target_labels).sum(2)
            scores[name][operator_name] = float(iou[:, 0].mean()), float(iou.amax(1).mean())
    return scores


@torch.no_grad()
def _evaluate_few_shot(
    laso: LaSO,
    support_pool: MultiLabelSamples,
    queries: MultiLabelSamples,
    shots: int,
    rng: np.random.Generator,
) -> dict[str, float]:
    """For each augmentation, the mAP of a linear classifier fitted to one draw of supports."""
    from sklearn.metrics import average_precision_score

    supports = support_pool[
        sample_support_rows(support_pool.labels.bool().cpu().numpy(), shots, rng)
    ]
    features, labels = sample_support_pairs(supports, rng)
    mixup_ratio = torch.from_numpy(rng.beta(0.4, 0.4, (labels.shape[1], 1))).to(features)
    augmentations = {
        "none": supports,
        "mixup": MultiLabelSamples(
            *(first.lerp(second, mixup_ratio) for first, second in (features, labels))
        ),
    }
    for name, operation in OPERATIONS.items():
        for operator_name, operator in _get_operators(laso, name).items():
            synthetic_samples = MultiLabelSamples(operator(*features), operation.analytic(*labels))
            augmentations[f"{operator_name} {name}"] = synthetic_samples
    scores = {}
    for name, synthetic_samples in augmentations.items():
        weights = fit_logistic_regression(supports, synthetic_samples)
        logits = (queries.features @ weights[1:]).cpu()
        scores[name] = 100 * average_precision_score(queries.labels.cpu(), logits)
    return scores
