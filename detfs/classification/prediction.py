"""Adding supports to a classifier, and classifying images."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from detfs.classification.encoding import encode_crops, iter_all_crops
from detfs.classification.methods.egnn import MIN_JOINT_QUERIES, TransductiveEGNN
from detfs.classification.model import ClassifierModel
from detfs.classification.samples import get_sample_images
from detfs.data.merging import remap_classes
from detfs.data.pixels import Pixels
from detfs.data.resizing import resize_image
from detfs.data.synthetic import generate_background_images
from detfs.data.validation_issues import format_count
from detfs.errors import DatasetError
from detfs.modeling.ood_scorer import OutOfDistributionScorer
from detfs.modeling.repmet import Embedding
from detfs.structures import UNKNOWN, Dataset, Prediction
from detfs.training.imprinting import filter_background_prototypes

log = logging.getLogger(__name__)

MAX_OOD_SUPPORTS_PER_CLASS = 200  # that the open-set check compares an image with
TRANSDUCTIVE_BATCH_SIZE = 100  # queries that a transductive method classifies jointly


def add_supports(model: ClassifierModel, dataset: Dataset) -> ClassifierModel:
    """Add the boxes of `dataset` to the supports. Each of its classes must have a box."""
    dataset = remap_classes(dataset, model.classes)
    images = get_sample_images(dataset)
    labels = torch.from_numpy(np.concatenate([image.labels for image in images]))
    labels = labels.to(model.runtime.device)
    if model.support_labels is not None:
        labels = torch.cat([model.support_labels, labels])
    check_support_count(model, len(labels))
    previous_features = [] if model.support_features is None else list(model.support_features)
    new_features = encode_crops(model, iter_all_crops(images, model.crop_side))
    features = torch.stack([*previous_features, *new_features])
    return replace(model, classes=dataset.classes, support_features=features, support_labels=labels)


def check_support_count(model: ClassifierModel, support_count: int) -> None:
    if support_count > model.method.max_supports:
        raise DatasetError(
            f"The method {model.method_name!r} accepts at most {model.method.max_supports:,} "
            f"supports, not {support_count:,}. Reduce `shots`."
        )


def encode_blank_images(model: ClassifierModel) -> Tensor:
    images = generate_background_images(model.crop_side, np.random.default_rng(0))
    return torch.stack(list(encode_crops(model, images)))


def build_ood_scorer(model: ClassifierModel, blank_features: Tensor) -> OutOfDistributionScorer:
    assert model.support_features is not None and model.support_labels is not None
    support_indices = [
        (model.support_labels == label).nonzero()[:, 0] for label in range(len(model.classes))
    ]
    support_indices = [
        rows[:: math.ceil(len(rows) / MAX_OOD_SUPPORTS_PER_CLASS)] for rows in support_indices
    ]
    class_features = [model.support_features[rows] for rows in support_indices]
    return OutOfDistributionScorer(
        embedding=Embedding(width=0, hidden=0).to(blank_features.device),
        support_embeddings=pad_sequence(class_features, batch_first=True),
        image_ids=pad_sequence(support_indices, batch_first=True, padding_value=-1),
        negative_prototypes=filter_background_prototypes(model.base_prototypes, class_features),
        blank_prototypes=filter_background_prototypes(blank_features, class_features),
        network_indices=model.support_labels.new_zeros(len(class_features)),
    )


def _compute_logits(model: ClassifierModel, queries: Tensor) -> Tensor:
    """The (Q, N) logits of one batch of (Q, D) `queries`."""
    if not isinstance(model.method, TransductiveEGNN):
        return model.method(model.support_state, queries[None])[0]
    logits, is_joint = model.method.classify_batch(model.support_state, queries[None])
    if not is_joint and len(queries) > 1:
        is_small = len(queries) < MIN_JOINT_QUERIES
        log.info(
            "The method %r classified a batch of %s inductively, because %s.",
            model.method_name,
            format_count(len(queries), "image"),
            f"it has fewer than {MIN_JOINT_QUERIES}" if is_small else "its classes are unbalanced",
        )
    return logits[0]


@torch.no_grad()
def classify_images(
    model: ClassifierModel,
    ood_scorer: OutOfDistributionScorer,
    images: Iterable[Pixels],
    *,
    prefetch: bool,
) -> Iterator[Prediction]:
    side, tolerance = model.crop_side, model.settings.classify.tolerance
    features = encode_crops(
        model, (resize_image(pixels, (side, side)) for pixels in images), prefetch=prefetch
    )
    for rows in batched(
        features, TRANSDUCTIVE_BATCH_SIZE if model.method.is_transductive else 1, strict=False
    ):
        queries = torch.stack(rows)
        confidences, labels = _compute_logits(model, queries).softmax(1).max(1)
        known_mask = ood_scorer(queries, tolerance).amax(1) >= 0
        for confidence, label, is_known in zip(
            confidences.tolist(), labels, known_mask, strict=True
        ):
            nearest = model.classes[label]
            yield Prediction(nearest if is_known else UNKNOWN, confidence, nearest)
