"""Running a classifier's encoder on crops: batched, in parallel, and through the feature cache."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, chain

import numpy as np
import torch
from torch import Tensor

from detfs.bundle.gpu_memory import run_in_fitting_batches
from detfs.classification.encoders import FrozenEncoder
from detfs.classification.model import ClassifierModel
from detfs.classification.samples import iter_crops, replace_boxes_with_full_image
from detfs.data.cache import compute_cache_key
from detfs.data.pixels import Pixels
from detfs.inference.thread_pool import map_parallel
from detfs.structures import LabeledImage
from detfs.training.data_loader import open_feature_cache
from detfs.training.loop import track_progress

CONV4_BATCH_SIZE = 64

type BatchEncoder = Callable[[list[Pixels]], Tensor]


def iter_all_crops(images: list[LabeledImage], side: int) -> Iterator[Pixels]:
    """The square crop of every box of `images`, with a progress bar."""
    return chain.from_iterable(
        iter_crops(image, side) for image in track_progress(images, "images")
    )


def encode_crops(
    model: ClassifierModel,
    crops: Iterable[Pixels],
    *,
    prefetch: bool = True,
    use_cache: bool = False,
    return_tokens: bool = False,
) -> Iterator[Tensor]:
    """The (D,) vector of each square crop or, with `return_tokens`, its (H, W, D) tokens."""

    @torch.no_grad()
    def encode_batch(batch: list[Pixels]) -> Tensor:
        pixels = torch.from_numpy(np.stack(batch)).to(model.runtime.device)
        if return_tokens:
            return model.frozen_encoder.extract_tokens(pixels)
        return model.encoder(pixels)

    is_frozen = isinstance(model.encoder, FrozenEncoder)
    encode: BatchEncoder = encode_batch
    if use_cache and is_frozen:
        encode = _wrap_with_cache(model, encode_batch, return_tokens=return_tokens)
    batch_size = max(4, model.runtime.batch_size) if is_frozen else CONV4_BATCH_SIZE
    batches = map(list, batched(crops, batch_size if prefetch else 1, strict=False))
    encode_rows = partial(run_in_fitting_batches, encode)
    return chain.from_iterable(
        map_parallel(encode_rows, batches) if prefetch else map(encode_rows, batches)
    )


def iter_image_embedding_maps(
    model: ClassifierModel, images: list[LabeledImage]
) -> Iterator[Tensor]:
    """The (H, W, D) frozen embeddings of the tokens of each full image."""
    embed = model.frozen_encoder.embedding.embed_frozen
    crops = iter_all_crops(replace_boxes_with_full_image(images), model.crop_side)
    return map(embed, encode_crops(model, crops, use_cache=True, return_tokens=True))


def _wrap_with_cache(
    model: ClassifierModel, encode_batch: BatchEncoder, *, return_tokens: bool
) -> BatchEncoder:
    cache, encoder = open_feature_cache(model.settings), model.frozen_encoder
    transform_bytes = encoder.embedding.transform.cpu().numpy().view(np.uint8)
    output_key = "tokens" if return_tokens else compute_cache_key(transform_bytes, "")
    namespace = f"{encoder.backbone.fingerprint} {output_key}"

    def encode_cached(batch: list[Pixels]) -> Tensor:
        keys = [compute_cache_key(pixels, namespace) for pixels in batch]
        cached_features = [entry["features"] for entry in map(cache.get, keys) if entry]
        if len(cached_features) == len(batch):
            return torch.stack(cached_features).to(model.runtime.device)
        features = encode_batch(batch)
        for key, row in zip(keys, features, strict=True):
            cache.put(key, {"features": row.cpu().contiguous()})
        return features

    return encode_cached
