"""The Python interface of LaSO: several labels for an image, and retrieval by set operations."""

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from detfs.classification.episode_sampling import check_integer
from detfs.classification.laso import OPERATIONS, LaSO
from detfs.classification.laso_training import train_laso
from detfs.classification.model import ClassifierModel
from detfs.classification.multi_label import compute_retrieval_scores, fit_probe
from detfs.classification.multi_label_samples import (
    build_label_sets,
    encode_multi_label_samples,
    iter_image_features,
    sample_support_rows,
)
from detfs.classification.samples import load_samples
from detfs.classifier import Classifier
from detfs.data.images import ImageInput, load_image
from detfs.data.sampling import drop_empty_classes
from detfs.data.validation_issues import format_list
from detfs.errors import ConfigError, DatasetError, ModelError
from detfs.inference.predictor import MIN_PARALLEL_IMAGES
from detfs.io.inputs import DatasetInput, PathLike, find_image_paths
from detfs.training.run_log import start_run

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class LabelSet:
    """A multi-label classifier's result for one image."""

    labels: list[str]  # the classes that reach the threshold, the most probable first
    probabilities: dict[str, float]  # of every class


@dataclass(frozen=True)
class Match:
    """A retrieved image."""

    index: int  # in the gallery
    score: float  # the cosine to the synthesized feature
    path: Path | None  # if the gallery's item is a path


class MultiLabelClassifier:
    """Assigns any number of labels to an image, from a few support images of each class.

    Every `data` parameter accepts detection labels, where an image has the classes of its boxes,
    or a directory of class directories. `device` and `overrides` are as in `Detector`.
    """

    def __init__(self, model: ClassifierModel) -> None:
        self.model = model

    @classmethod
    def pretrained(
        cls, *, preset: str = "default", device: str | None = None, overrides: Sequence[str] = ()
    ) -> MultiLabelClassifier:
        """Build on the frozen backbone, without LaSO's networks."""
        return cls(Classifier.pretrained(preset=preset, device=device, overrides=overrides).model)

    @classmethod
    def load(
        cls, path: PathLike, *, device: str | None = None, overrides: Sequence[str] = ()
    ) -> MultiLabelClassifier:
        """Load a classifier file, or a detector file's embedding."""
        return cls(Classifier.load(path, device=device, overrides=overrides).model)

    @property
    def classes(self) -> list[str]:
        return [] if self.model.probe is None else list(self.model.probe.classes)

    def train(
        self, data: DatasetInput, *, images: PathLike | None = None, split: str | None = None
    ) -> None:
        """Train the union, intersection and subtraction networks on images of base classes."""
        dataset = drop_empty_classes(load_samples(data, images, split, "train"))
        if len(dataset.classes) < 2:
            raise DatasetError(f"LaSO needs at least 2 classes, and {dataset.origin} has 1.")
        samples = encode_multi_label_samples(self.model, dataset.images, len(dataset.classes))
        with start_run(self.model, "classify"):
            laso = train_laso(self.model, samples)
        training_classes = list(dict.fromkeys([*self.model.training_classes, *dataset.classes]))
        self.model = replace(self.model, laso=laso, training_classes=training_classes)

    def learn(
        self,
        data: DatasetInput,
        *,
        images: PathLike | None = None,
        split: str | None = None,
        shots: int | None = None,
        seed: int | None = None,
        augmentation: str | None = "union",
    ) -> None:
        """Replace the classes by those of `data`, whose images must have all their labels.

        Args:
            shots: Sample this many images of each class, and as many without a label.
            augmentation: The operation that synthesizes more supports if LaSO is trained, or None.
        """
        if augmentation is not None:
            _check_operation("augmentation", augmentation)
        model = self.model
        rng = np.random.default_rng(model.settings.seed if seed is None else seed)
        dataset = drop_empty_classes(load_samples(data, images, split, "train"))
        classes, labels = dataset.classes, build_label_sets(dataset.images, len(dataset.classes))
        rows = np.arange(len(labels))
        if shots is not None:
            check_integer("shots", shots, 1)
            rows = sample_support_rows(np.column_stack([labels, ~labels.any(1)]), shots, rng)
        if universal_classes := [classes[label] for label in np.flatnonzero(labels[rows].all(0))]:
            raise DatasetError(
                f"Every support image of {dataset.origin} has {format_list(universal_classes)}, so "
                "its absence cannot be learned. Add images without it."
            )
        support_images = [dataset.images[row] for row in rows]
        supports = encode_multi_label_samples(model, support_images, len(classes), use_cache=False)
        self.model = replace(
            model, probe=fit_probe(supports, classes, model.laso, augmentation, rng)
        )

    def predict(self, image: ImageInput, *, threshold: float | None = None) -> LabelSet:
        """Label one image: a path, an RGB array or a PIL image."""
        return next(self.stream([image], threshold=threshold))

    def stream(
        self,
        images: Iterable[ImageInput] | PathLike,
        *,
        threshold: float | None = None,
        ahead: bool | None = None,
    ) -> Iterator[LabelSet]:
        """Label each image in order. `ahead` is as in `Detector.stream`."""
        if (probe := self.model.probe) is None:
            raise ModelError(
                "This classifier has no multi-label classes yet. Add some with `learn`."
            )
        min_probability = DEFAULT_THRESHOLD if threshold is None else threshold
        if not 0 <= min_probability <= 1:
            raise ConfigError(f"Invalid threshold={threshold!r}: expected a number from 0 to 1.")
        if isinstance(images, str | os.PathLike):
            images = find_image_paths(images)
        if ahead is None:
            ahead = isinstance(images, Sized) and len(images) >= MIN_PARALLEL_IMAGES

        def build_label_set(features: torch.Tensor) -> LabelSet:
            values = probe.compute_logits(features).sigmoid().tolist()
            probabilities = dict(zip(probe.classes, values, strict=True))
            ranking = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
            labels = [name for name in ranking if probabilities[name] >= min_probability]
            return LabelSet(labels, probabilities)

        features = iter_image_features(self.model, map(load_image, images), prefetch=ahead)
        return map(build_label_set, features)

    def retrieve(
        self,
        gallery: Iterable[ImageInput] | PathLike,
        operation: str,
        first: ImageInput,
        second: ImageInput,
        *,
        count: int = 10,
    ) -> list[Match]:
        """The `count` images of `gallery` whose labels are nearest to the operation's result.

        `operation` is "union", "intersection", or "subtraction": `first` without `second`.
        """
        _check_operation("operation", operation)
        check_integer("count", count, 1)
        laso, paths = self._require_laso(), list[Path | None]()
        if isinstance(gallery, str | os.PathLike):
            gallery = find_image_paths(gallery)

        def load_gallery_image(image: ImageInput) -> np.ndarray:
            paths.append(Path(image) if isinstance(image, str | os.PathLike) else None)
            return load_image(image)

        pair = iter_image_features(self.model, map(load_image, (first, second)), prefetch=False)
        features = iter_image_features(self.model, map(load_gallery_image, gallery))
        scores = compute_retrieval_scores(laso, operation, torch.stack(list(pair)), features)
        ranking = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        return [Match(index, scores[index], paths[index]) for index in ranking[:count]]

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write one classifier file, with no pixels. `force` is as in `Classifier.save`."""
        Classifier(self.model).save(path, force=force)

    def _require_laso(self) -> LaSO:
        if self.model.laso is None:
            raise ModelError(
                "Retrieval needs LaSO's networks. Train them with tools/train_laso.py or "
                "`MultiLabelClassifier.train`, and pass that model."
            )
        return self.model.laso


def _check_operation(parameter: str, name: str) -> None:
    if name not in OPERATIONS:
        raise ConfigError(f"Invalid {parameter}={name!r}: expected one of {tuple(OPERATIONS)}.")
