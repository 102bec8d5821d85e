"""Connects the image-level check to a model: its input scale, its backbone and its statistics."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from detfs.bundle.model import Model
from detfs.data.images import load_labeled_image
from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size
from detfs.errors import ImageError
from detfs.inference.postprocessing import generate_proposals
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.faster_rcnn import Candidates
from detfs.modeling.image_statistics import (
    ImageDescriptor,
    compute_image_descriptor,
    extend_statistics,
    find_review_reason,
)
from detfs.structures import Dataset, LabeledImage
from detfs.training.loop import track_progress

log = logging.getLogger(__name__)

MAX_IMAGES = 32  # per dataset; each may cost one backbone forward pass


def get_image_tokens(features: Features, proposals: Sequence[Candidates]) -> Tensor:
    """Return the tokens of a network that computes its own, or else those of the backbone."""
    return next((item.tokens for item in proposals if item.tokens is not None), features.tokens)


def _extract_tokens(model: Model, tile: Pixels) -> Tensor:
    features = model.extract_features(tile)
    proposals = generate_proposals(model, features) if model.network.token_dim else []
    return get_image_tokens(features, proposals)


def check_image(model: Model, pixels: Pixels, tokens: Tensor) -> str | None:
    """Return the reason to review an image, or None. `tokens` are of its full-image tile."""
    if not model.settings.predict.check_images:
        return None
    return find_review_reason(compute_descriptor(model, pixels, tokens), model.image_statistics)


@torch.no_grad()
def extend_image_statistics(
    model: Model, dataset: Dataset, encoded_tiles: Iterable[tuple[Pixels, Features]] = ()
) -> Model:
    """Return a copy of `model` whose image statistics also cover a sample of `dataset`.

    The backbone is not run again on the input pixels of `encoded_tiles`.
    """
    known_tokens = {(tile.shape, tile.tobytes()): f.tokens for tile, f in encoded_tiles}
    descriptors = []
    for image in track_progress(sample_images(dataset), "image statistics"):
        try:
            pixels = load_labeled_image(image)[0]
            tile = _crop_full_image_tile(model, pixels)
            if (tokens := known_tokens.get((tile.shape, tile.tobytes()))) is None:
                tokens = _extract_tokens(model, tile)
            descriptors.append(compute_descriptor(model, pixels, tokens))
        except ImageError as error:  # Raising here would discard the trained model.
            log.warning("An image was excluded from the image statistics. %s", error)
    return replace(model, image_statistics=extend_statistics(model.image_statistics, descriptors))


def compute_descriptor(
    model: Model, pixels: Pixels, tokens: Tensor | None = None
) -> ImageDescriptor:
    """`tokens` are of the full-image tile. Without them, the backbone is run."""
    tiles = model.scale.compute_tiles(get_image_size(pixels))
    if tokens is None:
        tokens = _extract_tokens(model, _crop_full_image_tile(model, pixels))
    finest_tile = tiles[0]
    left, top, right, bottom = finest_tile.region
    zoom = math.sqrt(math.prod(finest_tile.input_size) / ((right - left) * (bottom - top)))
    block_count = len(set(model.settings.backbone.blocks)) if model.has_frozen_backbone else 1
    shape = math.prod(tokens.shape[:-1]), block_count, tokens.shape[-1] // block_count
    return compute_image_descriptor(pixels, tokens.reshape(shape), zoom=zoom)


def _crop_full_image_tile(model: Model, pixels: Pixels) -> Pixels:
    tiles = model.scale.compute_tiles(get_image_size(pixels))
    return model.enhance_image(tiles[-1].crop_tile(pixels))


def sample_images(dataset: Dataset) -> list[LabeledImage]:
    """Return about `MAX_IMAGES` evenly spaced images, stratified by their rarest class."""
    if len(dataset.images) <= MAX_IMAGES:
        return dataset.images
    class_counts = dataset.count_boxes_per_class()
    groups: dict[int | None, list[LabeledImage]] = {}
    for image in dataset.images:
        labels = image.labels[~image.ignored].tolist()
        rarest_label = min(labels, key=class_counts.__getitem__, default=None)
        groups.setdefault(rarest_label, []).append(image)
    sample: list[LabeledImage] = []
    for index, group in enumerate(sorted(groups.values(), key=len)):
        count = min(len(group), max(1, (MAX_IMAGES - len(sample)) // (len(groups) - index)))
        sample += [group[row] for row in np.linspace(0, len(group) - 1, count, dtype=int)]
    return sample
