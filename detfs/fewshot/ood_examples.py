"""Maintaining the support embeddings of the out-of-distribution (OOD) scorer for open-set use."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from detfs.bundle.model import Model
from detfs.data.fingerprints import compute_pixel_checksum
from detfs.data.synthetic import generate_background_images
from detfs.fewshot.support_set import SupportSet
from detfs.inference.postprocessing import embed_image
from detfs.modeling.backbones.frozen_vit import PATCH, Features
from detfs.modeling.ood_scorer import OutOfDistributionScorer
from detfs.modeling.repmet import Embedding, cluster_embeddings
from detfs.training.imprinting import filter_background_prototypes

MAX_EXAMPLES_PER_CLASS = 24
MAX_IMAGE_EMBEDDINGS = 64
FEATURELESS_SIDE = 12 * PATCH
FEATURELESS_BOXES = [[0, 0, 12, 12], [0, 0, 4, 4], [4, 4, 8, 8], [0, 3, 2, 10], [3, 9, 10, 12]]

type ClassExamples = tuple[Tensor, Tensor]  # (K, D) embeddings, and (K,) checksums of their images

_featureless_cache: dict[str, Features] = {}  # of the latest backbone, by its fingerprint


def initialize_ood_scorer(model: Model) -> Model:
    """Add an empty scorer with a copy of the embedding, before fine-tuning changes that."""
    if model.ood_scorer is not None or not model.has_frozen_backbone:
        return model
    source = model.frozen_embedding
    embedding = Embedding(width=len(source.mean), hidden=0).to(source.mean.device)
    embedding.mean, embedding.transform = source.mean.clone(), copy.deepcopy(source.transform)
    return replace(model, ood_scorer=OutOfDistributionScorer.create_empty(embedding))


def add_support_examples(
    model: Model, support_set: SupportSet, classes: Sequence[str], new_classes: Collection[str]
) -> Model:
    """Add the user's supports, whose labels index `classes`, to the scorer if there is one."""
    if model.ood_scorer is None:
        return model
    previous_examples = get_class_examples(model)
    examples_by_label, image_embeddings = _embed_support_examples(model, support_set)
    # Base classes have no examples, and a few would not represent their variety.
    new_examples = {
        classes[label]: examples
        for label, examples in examples_by_label.items()
        if classes[label] in previous_examples or classes[label] in new_classes
    }
    return update_ood_scorer(model, previous_examples, new_examples, image_embeddings)


def _embed_support_examples(
    model: Model, support_set: SupportSet
) -> tuple[dict[int, ClassExamples], Tensor]:
    """Return the user's supports by label, and the (S, D) embeddings of their tiles."""
    batches, image_embeddings = [], []
    for chunk in support_set.iter_chunks_cached_first():
        for tile, pixels, features in zip(chunk.tiles, chunk.pixels, chunk.features, strict=True):
            if tile.origin != "user":
                continue
            image_embeddings.append(embed_image(model, features))
            if len(tile.supports.boxes):
                boxes = torch.from_numpy(tile.supports.boxes)
                embeddings = model.embed_boxes(features, boxes[None])[0]
                labels = torch.from_numpy(tile.supports.labels).to(embeddings.device)
                image_ids = torch.full_like(labels, compute_pixel_checksum(pixels))
                batches.append((embeddings, image_ids, labels))
    embeddings, image_ids, labels = map(torch.cat, zip(*batches, strict=True))
    examples_by_label = {
        label: (embeddings[labels == label], image_ids[labels == label])
        for label in labels.unique().tolist()
    }
    return examples_by_label, torch.stack(image_embeddings)


def get_class_examples(model: Model) -> dict[str, ClassExamples]:
    """Return the scorer's examples by class name, omitting classes that have none."""
    if (scorer := model.ood_scorer) is None:
        return {}
    rows = zip(model.classes, scorer.support_embeddings, scorer.image_ids, strict=False)
    return {
        name: (embeddings[image_ids >= 0], image_ids[image_ids >= 0])
        for name, embeddings, image_ids in rows
        if image_ids[0] >= 0
    }


def update_ood_scorer(
    model: Model,
    previous_examples: Mapping[str, ClassExamples],
    new_examples: Mapping[str, ClassExamples],
    image_embeddings: Tensor | None,
) -> Model:
    """Rebuild the scorer from both sets of examples, adding any (S, D) `image_embeddings`."""
    if (scorer := model.ood_scorer) is None:
        return model
    negatives, blanks = scorer.negative_prototypes, scorer.blank_prototypes
    if not previous_examples and new_examples:
        negatives, blanks = model.networks[0].base_prototypes, _embed_featureless_images(model)
    new_embeddings = [embeddings for embeddings, _ in new_examples.values()]
    # A class without examples gets one padding row, so that K is never 0.
    padding = negatives.new_zeros(1, negatives.shape[1]), scorer.image_ids.new_full([1], -1)
    examples = [
        _merge_examples(previous_examples.get(name), new_examples.get(name)) or padding
        for name in model.classes
    ]
    all_image_embeddings = scorer.image_embeddings
    if image_embeddings is not None:
        all_image_embeddings = torch.cat([image_embeddings, all_image_embeddings])
    stride = max(1, -(-len(all_image_embeddings) // MAX_IMAGE_EMBEDDINGS))
    scorer = OutOfDistributionScorer(
        embedding=scorer.embedding,
        support_embeddings=pad_sequence([rows for rows, _ in examples], batch_first=True),
        image_ids=pad_sequence([ids for _, ids in examples], batch_first=True, padding_value=-1),
        negative_prototypes=filter_background_prototypes(negatives, new_embeddings).clone(),
        blank_prototypes=filter_background_prototypes(blanks, new_embeddings),
        image_embeddings=all_image_embeddings[::stride].clone(),
        network_indices=model.get_network_indices(),
    )
    return replace(model, ood_scorer=scorer)


def _merge_examples(
    previous: ClassExamples | None, new: ClassExamples | None
) -> ClassExamples | None:
    """Concatenate examples, preferring `new` for the same image, and cluster any excess away."""
    if previous is None or new is None:
        merged = previous or new
    else:
        keep_mask = ~torch.isin(previous[1], new[1])
        merged = (
            torch.cat([previous[0][keep_mask], new[0]]),
            torch.cat([previous[1][keep_mask], new[1]]),
        )
    if merged is None or len(merged[1]) <= MAX_EXAMPLES_PER_CLASS:
        return merged
    embeddings, image_ids = merged
    centers = cluster_embeddings(embeddings, MAX_EXAMPLES_PER_CLASS)
    keep_indices = (centers @ embeddings.T).argmax(1).unique()
    return embeddings[keep_indices], image_ids[keep_indices]


def _embed_featureless_images(model: Model) -> Tensor:
    if (features := _featureless_cache.get(model.backbone.fingerprint)) is None:
        images = generate_background_images(FEATURELESS_SIDE, np.random.default_rng(0))
        features = model.extract_features(*images).to("cpu")
        _featureless_cache.clear()
        _featureless_cache[model.backbone.fingerprint] = features
    boxes = torch.tensor(FEATURELESS_BOXES).expand(len(features.tokens), -1, -1) * float(PATCH)
    return model.embed_boxes(features, boxes).flatten(0, 1)
