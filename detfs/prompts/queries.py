"""Scoring the regions of an index against a name, a sketch or an example. Scores are logits."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.data.pixels import Pixels
from detfs.prompts.doodle.network import DoodleNetwork
from detfs.prompts.random_doodles import generate_doodles
from detfs.prompts.region_index import RegionIndex
from detfs.prompts.siglip import SiglipEncoder

MAX_QUERY_SKETCHES = 8  # of a stroke file with several drawings; their embeddings are averaged
RANDOM_DOODLE_COUNT = 8
EXPANSION_COUNT, EXPANSION_WEIGHT = 5, 0.5  # of the best matches, which are added to a sketch
ROWS_PER_CHUNK = 256
OBJECTNESS_WEIGHT = 3.0  # of its logarithm, in a region's rank
# A visual similarity has no absolute scale, so its z-score is mapped to the range of text logits.
LOGITS_PER_STD, MEAN_LOGIT = 3.0, -12.0


def score_names(index: RegionIndex, encoder: SiglipEncoder, names: Sequence[str]) -> Tensor:
    """Return SigLIP's (R, len(names)) logits."""
    cosines = _multiply(index.embeddings, encoder.embed_names(names))
    return encoder.logit_scale * cosines + encoder.logit_bias


def score_example(index: RegionIndex, encoder: SiglipEncoder, pixels: Pixels) -> Tensor:
    """Return the (R,) scores for an image that shows one object."""
    mean = _compute_mean(index.embeddings)
    return _score_centered(index.embeddings, mean, embed_whole_images(encoder, [pixels])[0] - mean)


@torch.no_grad()
def score_sketches(
    index: RegionIndex,
    encoder: SiglipEncoder,
    sketches: Sequence[Pixels],
    network: DoodleNetwork | None,
) -> Tensor:
    """Return the (R,) scores for `sketches` of one class. `network` is that of the index."""
    if network is None:
        embeddings, mean = index.embeddings, _compute_mean(index.embeddings)
        query = embed_whole_images(encoder, sketches).mean(0) - embed_random_doodles(encoder)
    else:
        embeddings, mean = index.photo_embeddings, torch.zeros(encoder.width)
        query = torch.cat([network.embed_sketch(encoder, pixels) for pixels in sketches]).mean(0)
    regions, _ = rank_regions(index, _score_centered(embeddings, mean, query), EXPANSION_COUNT)
    return _score_centered(embeddings, mean, expand_query(query, embeddings[regions] - mean))


def rank_regions(index: RegionIndex, logits: Tensor, count: int) -> tuple[list[int], Tensor]:
    """Return the `count` best distinct regions, and the (R,) `logits` plus their objectness."""
    logits = logits + OBJECTNESS_WEIGHT * index.log_objectness
    ranking = logits.argsort(descending=True, stable=True)
    return index.select_distinct_regions(ranking, count), logits


def expand_query(query: Tensor, matches: Tensor) -> Tensor:
    """Move a (..., D) sketch `query` toward its (..., K, D) `matches`, which are photos."""
    direction = F.normalize(F.normalize(matches, dim=-1).sum(-2), dim=-1)
    return F.normalize(query, dim=-1) + EXPANSION_WEIGHT * direction


def embed_whole_images(encoder: SiglipEncoder, images: Sequence[Pixels]) -> Tensor:
    grids = map(encoder.extract_tokens, images)
    return torch.cat([encoder.pool_regions(grid, torch.ones(1, *grid.shape[:2])) for grid in grids])


@lru_cache(maxsize=1)
def embed_random_doodles(encoder: SiglipEncoder) -> Tensor:
    """Return an estimate of the (D,) mean embedding of all sketches."""
    doodles = generate_doodles(RANDOM_DOODLE_COUNT, np.random.default_rng(0))
    return embed_whole_images(encoder, doodles).mean(0)


def _score_centered(embeddings: Tensor, mean: Tensor, query: Tensor) -> Tensor:
    """Score by the cosine of `query` to the unit `embeddings` minus `mean`."""
    query = F.normalize(query, dim=0)
    products, mean_products = _multiply(embeddings, torch.stack([query, mean])).T
    norms = (1 - 2 * mean_products + mean @ mean).clamp_min(1e-3).sqrt()
    return _convert_to_logits((products - mean @ query) / norms)


def _multiply(embeddings: Tensor, queries: Tensor) -> Tensor:
    """Return (R, Q) dot products, without a float32 copy of all the float16 `embeddings`."""
    return torch.cat([rows.float() @ queries.T for rows in embeddings.split(ROWS_PER_CHUNK)])


def _compute_mean(embeddings: Tensor) -> Tensor:
    """Return the float32 mean row. `Tensor.mean` converts all rows at once, ten times slower."""
    sums = [rows.float().sum(0) for rows in embeddings.split(ROWS_PER_CHUNK)]
    return torch.stack(sums).sum(0) / len(embeddings)


def _convert_to_logits(cosines: Tensor) -> Tensor:
    deviations = cosines - cosines.mean()
    std = deviations.square().mean().sqrt().clamp_min(1e-6)
    return MEAN_LOGIT + LOGITS_PER_STD * deviations / std
