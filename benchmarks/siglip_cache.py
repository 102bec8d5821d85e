"""Caching SigLIP's tokens on disk, across the runs of a benchmark."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from torch import Tensor

from detfs.data.cache import FeatureCache, compute_cache_key
from detfs.data.pixels import Pixels
from detfs.prompts.siglip import SiglipEncoder


@contextmanager
def cache_siglip_tokens(work_directory: Path) -> Iterator[None]:
    cache = FeatureCache(directory=work_directory / "features", max_bytes=20 * 10**9)
    extract_tokens = SiglipEncoder.extract_tokens

    def extract_cached_tokens(encoder: SiglipEncoder, pixels: Pixels) -> Tensor:
        key = compute_cache_key(pixels, encoder.fingerprint)
        if (tensors := cache.get(key)) is None:
            cache.put(key, tensors := {"tokens": extract_tokens(encoder, pixels)})
        return tensors["tokens"]

    with mock.patch.object(SiglipEncoder, "extract_tokens", extract_cached_tokens):
        yield
