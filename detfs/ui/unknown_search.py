"""Searching unfinished images for objects of no class, and grouping the similar ones."""

from collections import defaultdict
from dataclasses import replace

import msgspec
import numpy as np

from detfs.data.images import load_image
from detfs.detector import Detector
from detfs.errors import ImageError
from detfs.inference.unknown_clustering import group_unknowns
from detfs.metrics.iou import compute_pairwise_iou
from detfs.structures import ANOMALY_THRESHOLD, UNKNOWN, Detections
from detfs.training.loop import track_progress
from detfs.ui.annotations import Box, round_box
from detfs.ui.label_store import LabelStore
from detfs.ui.next_image import sample_names
from detfs.ui.predictions import PredictionCache
from detfs.ui.preview_store import Preview

MAX_IMAGE_COUNT = 100
MAX_GROUP_COUNT = 12
MAX_DISPLAYED_COUNT = 24  # of a group; only what the user has seen can be named
MAX_LABELED_IOA = 0.3  # the fraction of an unknown that the user's boxes may cover


class UnknownGroup(msgspec.Struct):
    size: int
    members: list[tuple[str, Box]]  # image names and boxes, by descending score


class UnknownSearch:
    """The results of a search remain available if it is cancelled."""

    def __init__(self, label_store: LabelStore, predictions: PredictionCache) -> None:
        self._label_store, self._predictions = label_store, predictions
        self._results: dict[str, Detections] = {}

    @property
    def searched_count(self) -> int:
        return len(self._results)

    def search_images(self, preview: Preview) -> None:
        """Search a sample, in which the images with an anomalous region so far come first."""
        self._results, detector = {}, Detector(preview.model)
        images, entries = self._label_store.labels.images, self._predictions.entries
        paths = self._label_store.image_paths
        names = [name for name in paths if not (name in images and images[name].complete)]
        names = sorted(
            sample_names(names, len(names)),
            key=lambda name: (
                not (name in entries and UNKNOWN in entries[name].result.verdict.counts)
            ),
        )
        for name in track_progress(names[:MAX_IMAGE_COUNT], "images"):
            try:
                pixels = load_image(paths[name])
            except ImageError:
                continue
            unknowns = detector.predict(pixels, unknown=True)[UNKNOWN]
            unknowns = replace(unknowns, source=None)  # to release the pixels
            self._results = self._results | {name: _select_anomalous(unknowns, pixels.shape[1::-1])}

    def build_groups(self) -> list[UnknownGroup]:
        """Return the largest groups of the unknowns that the user has not boxed or rejected."""
        results = {name: self._omit_labeled(name, result) for name, result in self._results.items()}
        results = {name: result for name, result in results.items() if len(result)}
        members = defaultdict(list)
        cluster_ids = group_unknowns(list(results.values()))
        for (name, result), image_cluster_ids in zip(results.items(), cluster_ids, strict=True):
            for detection, cluster_id in zip(result, image_cluster_ids.tolist(), strict=True):
                members[cluster_id].append((-detection.score, name, round_box(detection.box)))
        return [
            UnknownGroup(len(rows), [row[1:] for row in sorted(rows)[:MAX_DISPLAYED_COUNT]])
            for rows in sorted(members.values(), key=len, reverse=True)[:MAX_GROUP_COUNT]
        ]

    def _omit_labeled(self, name: str, unknowns: Detections) -> Detections:
        if (image := self._label_store.labels.images.get(name)) is None:
            return unknowns
        boxes = np.array([box.box for box in image.annotations], np.float32).reshape(-1, 4)
        ioas = compute_pairwise_iou(unknowns.boxes, boxes, is_crowd=True)
        return unknowns[(ioas <= MAX_LABELED_IOA).all(1) & (not image.complete)]


def _select_anomalous(unknowns: Detections, image_size: tuple[int, ...]) -> Detections:
    """With an anomaly map, omit the objects that good parts have too."""
    if (anomaly_map := unknowns.anomaly_map) is None:
        return unknowns
    cells = unknowns.boxes.reshape(-1, 2, 2) / image_size * anomaly_map.shape[::-1]
    cell_boxes = np.hstack([np.floor(cells[:, 0]), np.ceil(cells[:, 1])]).astype(int)
    scores = [anomaly_map[y0:y1, x0:x1].max(initial=0) for x0, y0, x1, y1 in cell_boxes]
    return unknowns[np.array(scores, np.float32) >= ANOMALY_THRESHOLD]
