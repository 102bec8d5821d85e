"""The proposals of many image files with their embeddings, cached on disk."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from detfs.bundle.model import Model
from detfs.data.images import load_image
from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size
from detfs.data.validation_issues import format_count
from detfs.errors import DatasetError, ImageError
from detfs.metrics.iou import compute_pairwise_iou
from detfs.prompts.doodle.network import DoodleNetwork
from detfs.prompts.proposals import propose_objects
from detfs.prompts.siglip import SiglipEncoder, compute_token_coverage
from detfs.training.data_loader import open_feature_cache
from detfs.training.loop import track_progress

log = logging.getLogger(__name__)

INDEX_VERSION = 1  # of the cached entries; increment it when their content changes
REGIONS_PER_IMAGE = 40
MAX_DUPLICATE_IOA = 0.5  # of the smaller of two selected regions


@dataclass(frozen=True)
class RegionIndex:
    """R regions of N images."""

    paths: list[Path]
    image_sizes: Tensor  # (N, 2) width and height
    image_indices: Tensor  # (R,) into `paths`
    boxes: Tensor  # (R, 4)
    log_objectness: Tensor  # (R,)
    embeddings: Tensor  # (R, D) float16 unit vectors of SigLIP
    photo_embeddings: Tensor  # (R, D) of a `DoodleNetwork`, or (R, 0) without one

    def select_distinct_regions(self, ranking: Tensor, count: int) -> list[int]:
        """Return the first `count` regions of `ranking` that overlap no earlier result."""
        selected: list[int] = []
        boxes, image_indices = self.boxes.numpy(), self.image_indices.numpy()
        regions_by_image: dict[int, list[int]] = {}
        for region in ranking.tolist():
            if len(selected) == count:
                break
            neighbors = regions_by_image.setdefault(int(image_indices[region]), [])
            if not overlaps_any(boxes[[region]], boxes[neighbors])[0]:
                neighbors.append(region)
                selected.append(region)
        return selected


def overlaps_any(boxes: NDArray[np.float32], others: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Mask the `boxes` that are mostly inside one of `others`, or contain most of one."""
    inside = compute_pairwise_iou(boxes, others, is_crowd=True)
    around = compute_pairwise_iou(others, boxes, is_crowd=True).T
    return np.asarray((np.maximum(inside, around) > MAX_DUPLICATE_IOA).any(1))


def build_region_index(
    model: Model,
    encoder: SiglipEncoder,
    paths: Sequence[Path],
    sketch_network: DoodleNetwork | None = None,
) -> RegionIndex:
    """Index `paths`. Only new and changed files are encoded, and unreadable ones are skipped."""
    cache = open_feature_cache(model.settings)
    fingerprint = _hash_text(
        f"{INDEX_VERSION} {encoder.fingerprint} {model.backbone.fingerprint} {model.scale} "
        f"{model.settings.predict.proposals} "
        f"{_hash_weights(model.drop_classes().network, model.enhancer, sketch_network)}"
    )
    keys = {path: _hash_text(f"{fingerprint} {_describe_file(path)}") for path in paths}
    # One entry for all the images loads several times faster than an entry for each.
    if (tensors := cache.get(_hash_text(" ".join(keys.values())))) is not None:
        return RegionIndex(list(keys), **tensors)
    entries = {path: entry for path, key in keys.items() if (entry := cache.get(key)) is not None}
    new_paths = [path for path in keys if path not in entries]
    if new_paths:
        log.info("Indexing %s.", format_count(len(new_paths), "image"))
    for path, entry in _encode_images(model, encoder, new_paths, sketch_network):
        cache.put(keys[path], entry)
        entries[path] = entry
    if not entries:
        raise DatasetError(f"None of the {format_count(len(keys), 'image')} could be read.")
    indexed_paths = [path for path in keys if path in entries]
    rows = [entries[path] for path in indexed_paths]
    tensors = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    region_counts = torch.tensor([len(row["boxes"]) for row in rows])
    tensors["image_indices"] = torch.repeat_interleave(region_counts)
    if len(indexed_paths) == len(keys) > 1:
        cache.put(_hash_text(" ".join(keys.values())), tensors)
    return RegionIndex(indexed_paths, **tensors)


@torch.no_grad()
def _encode_images(
    model: Model,
    encoder: SiglipEncoder,
    paths: Sequence[Path],
    sketch_network: DoodleNetwork | None,
) -> Iterator[tuple[Path, dict[str, Tensor]]]:
    pending_images: deque[tuple[Path, Pixels]] = deque()

    def iter_pixels() -> Iterator[Pixels]:
        for path in track_progress(paths, "indexing"):
            try:
                pending_images.append((path, pixels := load_image(path)))
            except ImageError as error:
                log.warning("Skipped: %s", error)
            else:
                yield pixels

    for boxes, log_objectness in propose_objects(model, iter_pixels(), count=REGIONS_PER_IMAGE):
        path, pixels = pending_images.popleft()
        size, tokens = get_image_size(pixels), encoder.extract_tokens(pixels)
        coverage = compute_token_coverage(tokens, boxes, size)
        embeddings = encoder.pool_regions(tokens, coverage)
        photo_embeddings = embeddings[:, :0]
        if sketch_network is not None:
            token_embeddings = encoder.embed_tokens(tokens)[None]
            photo_embeddings = sketch_network.photo_encoder(token_embeddings, coverage, embeddings)
        entry = {
            "image_sizes": torch.tensor([size]),
            "boxes": boxes,
            "log_objectness": log_objectness,
            "embeddings": embeddings.half(),
            "photo_embeddings": photo_embeddings.half(),
        }
        yield path, entry


def _describe_file(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:  # `load_image` reports it.
        return str(path)
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _hash_weights(*modules: nn.Module | None) -> str:
    digest = hashlib.sha256()
    for module in modules:
        for tensor in () if module is None else module.state_dict().values():
            digest.update(tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()
