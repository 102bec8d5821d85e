"""Episodes: partly labeled supports and completely labeled queries of one task."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.class_maps.samples import SupportLabels
from detfs.modeling.targets import IGNORED, PADDING
from detfs.training.episodic.domains import Domain, DomainTask, Sample
from detfs.training.episodic.synthetic import SyntheticTask, choose_one

GRIDS = ((32, 24), (32, 24), (22, 22))  # (width, height) of an episode's images, in tokens
MAX_WAYS = 5
MAX_SUPPORT_IMAGES = 36
MAX_BOXES = 100  # in one image
SUPPORT_QUERY_INTERVAL = 10  # one query in this many is a completely labeled support image


@dataclass(frozen=True)
class Episode:
    pixels: Tensor  # (S + Q, H, W, 3) the supports, then the queries
    supports: SupportLabels
    query_boxes: Tensor  # (Q, MAX_BOXES, 4)
    query_labels: Tensor  # (Q, MAX_BOXES)
    class_count: int


class EpisodeSampler(Dataset[Episode]):
    """Episode `index` depends on `seed` and `index` alone.

    `probabilities` has an entry for each of `domains`, and a last one for generated tasks.
    """

    def __init__(
        self,
        domains: Sequence[Domain],
        probabilities: Sequence[float],
        *,
        query_count: int,
        seed: int,
    ) -> None:
        self._domains, self._probabilities = domains, probabilities
        self._query_count, self._seed = query_count, seed

    def __getitem__(self, index: int) -> Episode:
        rng = np.random.default_rng([self._seed, index])
        while (episode := self._sample_episode(rng)) is None:
            pass
        return episode

    def _sample_episode(self, rng: np.random.Generator) -> Episode | None:
        width, height = choose_one(rng, GRIDS)
        size, source = (
            (width * PATCH, height * PATCH),
            rng.choice(len(self._probabilities), p=self._probabilities),
        )
        task = (
            SyntheticTask(self._domains, size, rng)
            if source == len(self._domains)
            else DomainTask(self._domains[source], size, rng)
        )
        classes = task.classes[: rng.integers(1, MAX_WAYS + 1)].tolist()
        if not classes:
            return None
        shot_count = choose_one(rng, [1, 1, 2, 3, 5, 5, 10, 10, 10, 10])
        shots_per_image = choose_one(rng, [1, 1, 1, 3])
        image_count = min(-(-shot_count // shots_per_image), MAX_SUPPORT_IMAGES // len(classes))
        anchors = np.repeat(classes, image_count).tolist()
        # One query in five shows any class, so that those outside the episode are hard negatives.
        query_anchors = [
            choose_one(rng, task.classes.tolist() if rng.random() < 0.2 else classes)
            for _ in range(self._query_count)
        ]
        supports = [task.render(label, is_query=False) for label in anchors]
        queries = [task.render(label, is_query=True) for label in query_anchors]
        pixels = augment_colors(np.stack([sample.pixels for sample in supports + queries]), rng)
        # The maps of a support image are sharper than any other's, and must be detected too.
        for index in range(0, len(queries), SUPPORT_QUERY_INTERVAL):
            source = int(rng.integers(len(supports)))
            queries[index], pixels[len(supports) + index] = supports[source], pixels[source]

        boxes, labels = _pad_boxes(supports, classes)
        anchor_labels = torch.arange(len(classes)).repeat_interleave(image_count)
        labeled = _hide_labels(boxes, labels, anchor_labels, shots_per_image, rng)
        if len(labeled.labels[labeled.is_shot].unique()) < len(classes):
            return None
        return Episode(
            torch.from_numpy(pixels), labeled, *_pad_boxes(queries, classes), len(classes)
        )


def _pad_boxes(samples: Sequence[Sample], classes: list[int]) -> tuple[Tensor, Tensor]:
    """Return (B, MAX_BOXES, 4) boxes of `classes`, and their indices in `classes`."""
    indices = {IGNORED: IGNORED} | {label: index for index, label in enumerate(classes)}
    boxes, labels = [torch.zeros(MAX_BOXES, 4)], [torch.full([MAX_BOXES], PADDING)]
    for sample in samples:
        rows = np.flatnonzero(np.isin(sample.labels, list(indices)))[:MAX_BOXES]
        boxes.append(torch.from_numpy(sample.boxes[rows]))
        labels.append(
            torch.tensor([indices[label] for label in sample.labels[rows]], dtype=torch.long)
        )
    return pad_sequence(boxes, True)[1:], pad_sequence(labels, True, PADDING)[1:]


def _hide_labels(
    boxes: Tensor,
    labels: Tensor,
    anchor_labels: Tensor,
    shots_per_image: int,
    rng: np.random.Generator,
) -> SupportLabels:
    """Keep the shots. The other boxes are hidden, imperfect pseudo-labels, or all labeled."""
    is_anchor_class = labels == anchor_labels[:, None]
    is_shot = is_anchor_class & (is_anchor_class.cumsum(1) <= shots_per_image)
    mode = choose_one(rng, ["hidden"] * 4 + ["pseudo"] * 3 + ["complete"])
    if mode == "complete":
        is_shot = labels >= 0
    else:
        draws = torch.from_numpy(rng.random(labels.shape))
        found, noticed = np.sort(rng.random(2)) if mode == "pseudo" else (0, 0)
        others = labels.where(draws < found, IGNORED).where(draws < noticed, PADDING)
        labels = labels.where(is_shot | (labels == PADDING), others)
        noise = torch.from_numpy(rng.normal(0, 0.06, boxes.shape)).float()
        sides = (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2)
        boxes = boxes + noise * sides * ~is_shot[..., None]
    # Drop the columns that hold padding alone.
    order = (labels == PADDING).byte().argsort(dim=1, stable=True)
    order = order[:, : max(1, int((labels != PADDING).sum(1).max()))]
    return SupportLabels(
        boxes.take_along_dim(order[..., None], dim=1),
        labels.gather(1, order),
        is_shot.gather(1, order),
        torch.full([len(boxes)], mode == "complete"),
    )


def augment_colors(pixels: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Apply one color transform and blur to all (B, H, W, 3) `pixels`, and vary their lighting."""
    mixing = np.eye(3)[rng.permutation(3) if rng.random() < 0.3 else [0, 1, 2]]
    mixing += choose_one(rng, [0, 0, 0, 0.5, 1]) * (1 / 3 - mixing)
    contrast = choose_one(rng, [1] * 6 + [-1, 0.6, 0.35])
    tint = rng.normal(0, 25, 3) * (abs(contrast) < 1)
    variation, blur = rng.uniform(0, 0.3), choose_one(rng, [0, 0, 0, 0, 0.8, 1.6])
    for image in pixels:
        gain = contrast * np.exp(variation * (rng.uniform(-1, 1) + 0.15 * rng.uniform(-1, 1, 3)))
        bias = 128 * (1 - gain) + tint + 80 * variation * rng.uniform(-1, 1)
        image[:] = cv2.transform(image, np.column_stack([gain[:, None] * mixing, bias]))
        if blur:
            image[:] = cv2.GaussianBlur(image, (0, 0), blur * rng.uniform(0.6, 1.3))
    return pixels
