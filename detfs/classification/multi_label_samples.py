"""Full images as feature vectors with label sets, which is the input of LaSO."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from detfs.classification.encoding import encode_crops
from detfs.classification.laso import rectify_features
from detfs.classification.model import ClassifierModel
from detfs.data.images import load_labeled_image
from detfs.data.pixels import Pixels
from detfs.data.resizing import resize_image
from detfs.structures import LabeledImage
from detfs.training.loop import track_progress


@dataclass(frozen=True)
class MultiLabelSamples:
    features: Tensor  # (P, D) non-negative
    labels: Tensor  # (P, C) multi-hot

    def __getitem__(self, rows: Tensor | np.ndarray) -> MultiLabelSamples:
        return MultiLabelSamples(self.features[rows], self.labels[rows])

    def select_classes(self, columns: slice) -> MultiLabelSamples:
        return MultiLabelSamples(self.features, self.labels[:, columns])

    def rectify(self, median: Tensor) -> MultiLabelSamples:
        return MultiLabelSamples(rectify_features(self.features, median), self.labels)


def build_label_sets(images: Sequence[LabeledImage], class_count: int) -> NDArray[np.bool_]:
    """(P, C) whether each image has a box of each class that is not ignored."""
    rows = [np.isin(np.arange(class_count), image.labels[~image.ignored]) for image in images]
    return np.array(rows, bool).reshape(len(images), class_count)


def sample_support_rows(
    labels: NDArray[np.bool_], shots: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """The rows of up to `shots` images of each class. Each image keeps all its labels."""
    return np.unique(
        np.concatenate([rng.permutation(np.flatnonzero(column))[:shots] for column in labels.T])
    )


@torch.no_grad()
def iter_image_features(
    model: ClassifierModel,
    images: Iterable[Pixels],
    *,
    prefetch: bool = True,
    use_cache: bool = False,
) -> Iterator[Tensor]:
    """A feature is the maximum over the 3x3 means of an embedding channel, or of its negation."""
    embedding, size = model.frozen_encoder.embedding, (model.crop_side, model.crop_side)
    crops = (resize_image(pixels, size) for pixels in images)
    for tokens in encode_crops(
        model, crops, prefetch=prefetch, use_cache=use_cache, return_tokens=True
    ):
        maps = F.avg_pool2d(embedding.embed_frozen(tokens).permute(2, 0, 1), 3, 1, 1)
        yield torch.cat([maps, -maps]).amax((1, 2)).relu() * len(maps) ** 0.5


def encode_multi_label_samples(
    model: ClassifierModel,
    images: Sequence[LabeledImage],
    class_count: int,
    *,
    use_cache: bool = True,
) -> MultiLabelSamples:
    pixels = (load_labeled_image(image)[0] for image in track_progress(images, "images"))
    features = torch.stack(list(iter_image_features(model, pixels, use_cache=use_cache)))
    labels = torch.from_numpy(build_label_sets(images, class_count))
    return MultiLabelSamples(features, labels.to(features))
