"""Agglomerative clustering of unknown objects by embedding similarity."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detfs.errors import ConfigError
from detfs.structures import UNKNOWN, Detections

MIN_CLUSTER_SIMILARITY = 0.3  # the minimum mean cosine similarity for merging two clusters
MAX_LINKAGE_SIZE = 4000  # Further embeddings get the cluster of their nearest neighbor.


def group_unknowns(results: Sequence[Detections]) -> list[NDArray[np.int64]]:
    """Return each image's cluster ids: 0 for a known class, then from 1 by descending size."""
    rows: list[NDArray[np.float32]] = []
    for detections in results:
        if detections.embeddings is None:
            raise ConfigError("`results` have no embeddings. Predict with unknown=True.")
        rows.extend(detections.embeddings[get_unknown_mask(detections)])
    return assign_group_ids(results, cluster_by_linkage(np.array(rows)))


def get_unknown_mask(detections: Detections) -> NDArray[np.bool_]:
    return np.array([name == UNKNOWN for name in detections.labels], np.bool_)


def assign_group_ids(
    results: Sequence[Detections], clusters: NDArray[np.int64]
) -> list[NDArray[np.int64]]:
    """Number the `clusters` of the unknown objects of `results`, as `group_unknowns` returns."""
    _, indices, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    group_ids = iter((np.argsort(np.argsort(-sizes, kind="stable"))[indices] + 1).tolist())
    return [
        np.array([next(group_ids) if is_unknown else 0 for is_unknown in mask], np.int64)
        for mask in map(get_unknown_mask, results)
    ]


def cluster_by_linkage(embeddings: NDArray[np.float32]) -> NDArray[np.int64]:
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(embeddings) < 2:
        return np.ones(len(embeddings), np.int64)
    stride = -(-len(embeddings) // MAX_LINKAGE_SIZE)
    linkage_sample = embeddings[::stride]
    clusters = fcluster(
        linkage(linkage_sample, "average", "cosine"), 1 - MIN_CLUSTER_SIMILARITY, "distance"
    )
    if stride > 1:
        chunks = np.array_split(embeddings, stride)
        clusters = clusters[
            np.concatenate([(chunk @ linkage_sample.T).argmax(1) for chunk in chunks])
        ]
    return np.asarray(clusters, np.int64)
