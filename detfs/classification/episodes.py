"""The sample pool that episodes are drawn from, and evaluation on episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.classification.encoding import encode_crops, iter_all_crops
from detfs.classification.episode_sampling import (
    EpisodeConfig,
    Episodes,
    EpisodeSampler,
    IndexArray,
)
from detfs.classification.methods.base import Method, Supports
from detfs.classification.model import ClassifierModel
from detfs.classification.samples import assign_groups, get_sample_images
from detfs.data.class_names import match_classes
from detfs.data.validation_issues import format_list
from detfs.errors import DatasetError
from detfs.metrics.accuracy import Accuracy
from detfs.structures import Dataset, LabeledImage

MAX_SAMPLES_PER_BATCH = 4000  # summed over the episodes of one evaluation batch


@dataclass(frozen=True)
class SamplePool:
    """The samples of a dataset: one for each box that is not ignored."""

    dataset: Dataset
    images: list[LabeledImage]
    labels: IndexArray
    groups: IndexArray

    @staticmethod
    def from_dataset(dataset: Dataset, group: str | None) -> SamplePool:
        if not (images := get_sample_images(dataset)):
            raise DatasetError(f"{dataset.origin} has no samples of the selected classes.")
        labels = np.concatenate([image.labels for image in images])
        return SamplePool(dataset, images, labels, assign_groups(images, group))

    @property
    def class_names(self) -> list[str]:
        """The names of the classes that have samples."""
        return [self.dataset.classes[label] for label in np.unique(self.labels)]

    def build_sampler(self, config: EpisodeConfig) -> EpisodeSampler:
        return EpisodeSampler(
            self.labels, self.groups, self.dataset.classes, config, self.dataset.origin
        )

    def compute_features(self, model: ClassifierModel) -> Tensor:
        crops = iter_all_crops(self.images, model.crop_side)
        return torch.stack(list(encode_crops(model, crops, use_cache=True)))


def check_classes_unseen(names: Sequence[str], training_classes: list[str], origin: str) -> None:
    matches = zip(names, match_classes(names, training_classes), strict=True)
    if seen_classes := [name for name, index in matches if index is not None]:
        raise DatasetError(
            f"The model was trained on these classes of {origin}: "
            f"{format_list(seen_classes)}. Evaluate it on other classes, which `novel=` selects "
            "in the evaluation tools."
        )


def build_supports(features: Tensor, shots: int) -> Supports:
    """Supports from (E, N, K, D) `features`, of which each class's first `shots` are labeled."""
    episode_count, ways, supports_per_class, _ = features.shape
    one_hot_labels = torch.eye(ways).repeat_interleave(supports_per_class, 0)
    one_hot_labels *= (torch.arange(supports_per_class) < shots).repeat(ways)[:, None]
    one_hot_labels = one_hot_labels.to(features).expand(episode_count, -1, -1)
    return Supports(features.flatten(1, 2), one_hot_labels)


@torch.no_grad()
def predict_episodes(
    method: Method, features: Tensor, episodes: Episodes, shots: int
) -> IndexArray:
    """The (E, Q) predicted labels of the queries, as indices into each episode's classes."""
    samples_per_episode = episodes.supports[0].size + episodes.queries.shape[1]
    batch_size = max(1, MAX_SAMPLES_PER_BATCH // samples_per_episode)
    support_batches, query_batches = (
        torch.from_numpy(indices).to(features.device).split(batch_size)
        for indices in (episodes.supports, episodes.queries)
    )
    predictions = []
    for support_indices, query_indices in zip(support_batches, query_batches, strict=True):
        supports = build_supports(F.embedding(support_indices, features), shots)
        logits = method(method.fit_supports(supports), F.embedding(query_indices, features))
        predictions.append(logits.argmax(2))
    return torch.cat(predictions).cpu().numpy()


def compute_accuracy(
    method: Method, features: Tensor, episodes: Episodes, shots: int, class_names: list[str]
) -> Accuracy:
    is_correct = predict_episodes(method, features, episodes, shots) == episodes.query_labels
    query_classes = np.take_along_axis(episodes.classes, episodes.query_labels, 1)
    return Accuracy.from_episodes(is_correct, query_classes, class_names)
