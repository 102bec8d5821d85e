"""The Python interface for classifying whole images."""

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from detfs.classification import episodes, prediction
from detfs.classification.all_way_evaluation import evaluate_all_way
from detfs.classification.episode_sampling import EpisodeConfig, check_integer
from detfs.classification.episode_training import train_on_episodes
from detfs.classification.methods.registry import DEFAULT_METHOD, get_method_class
from detfs.classification.model import ClassifierModel, build_conv4_classifier, build_from_detector
from detfs.classification.samples import load_samples
from detfs.classification.serialization import load_classifier, save_classifier
from detfs.config import compose_settings, get_preset_settings
from detfs.data.images import ImageInput, find_images, load_image
from detfs.data.paths import normalize_name
from detfs.data.sampling import drop_empty_classes, sample_shots
from detfs.detector import Detector
from detfs.errors import ConfigError, DatasetError, ModelError
from detfs.inference.predictor import MIN_PARALLEL_IMAGES
from detfs.io.inputs import DatasetInput, PathLike
from detfs.metrics.accuracy import Accuracy
from detfs.modeling.ood_scorer import OutOfDistributionScorer
from detfs.structures import UNKNOWN, Prediction
from detfs.training.run_log import start_run


class Classifier:
    """Learns classes from a few support images, and classifies images or crops.

    Every `data` parameter accepts a directory of class directories, or detection labels, whose
    boxes are cropped. `device` and `overrides` are as in `Detector`.
    """

    def __init__(self, model: ClassifierModel) -> None:
        self.model = model
        self._blank_features_cache: tuple[object, Tensor] | None = None  # keyed by the encoder
        self._ood_scorer_cache: tuple[ClassifierModel, OutOfDistributionScorer] | None = None

    @classmethod
    def pretrained(
        cls,
        method: str | None = None,
        *,
        preset: str = "default",
        device: str | None = None,
        overrides: Sequence[str] = (),
    ) -> Classifier:
        """Build on the frozen backbone or, with `classify.encoder=conv4`, an untrained network."""
        get_method_class(method := method or DEFAULT_METHOD)
        settings = compose_settings(preset, overrides=overrides)
        if settings.classify.encoder != "frozen":
            model = build_conv4_classifier(settings, device, method)
            return cls(replace(model, preset_settings=get_preset_settings(preset)))
        detector = Detector.pretrained(preset, device=device, overrides=overrides)
        return cls(build_from_detector(detector.model, method))

    @classmethod
    def load(
        cls,
        path: PathLike,
        method: str | None = None,
        *,
        device: str | None = None,
        overrides: Sequence[str] = (),
    ) -> Classifier:
        """Load a classifier file, or a detector file's embedding. `method` replaces the method."""
        model = load_classifier(Path(path).expanduser(), device=device, overrides=overrides)
        return cls(model if method is None else model.replace_method(method))

    @property
    def classes(self) -> list[str]:
        return list(self.model.classes)

    def learn(
        self,
        data: DatasetInput,
        *,
        images: PathLike | None = None,
        split: str | None = None,
        shots: int | None = None,
        seed: int | None = None,
        only_new: bool = False,
    ) -> None:
        """Add supports: all of `data`, or `shots` of each class. Nothing is trained."""
        model = self.model
        model.check_trained()
        if only_new:
            model = model.drop_supports()
        dataset = load_samples(data, images, split, "train")
        if shots is not None:
            rng = np.random.default_rng(model.settings.seed if seed is None else seed)
            dataset = sample_shots(dataset, shots, rng, unit="image")
        dataset = drop_empty_classes(dataset)
        if UNKNOWN in map(normalize_name, dataset.classes):
            raise DatasetError(
                f"{dataset.origin} has a class named 'unknown', which is the label reserved for "
                "images of no class. Rename the class."
            )
        self.model = prediction.add_supports(model, dataset)

    def predict(self, picture: ImageInput) -> Prediction:
        """Classify one image: a path, an RGB array or a PIL image."""
        return next(self.stream([picture]))

    def stream(
        self, pictures: Iterable[ImageInput] | PathLike, *, ahead: bool | None = None
    ) -> Iterator[Prediction]:
        """Classify each image in order. `ahead` is as in `Detector.stream`."""
        model = self.model
        model.check_trained()
        if model.support_labels is None:
            if model.probe is not None:
                raise ModelError(
                    "This classifier's classes are multi-label. Pass --multi-label, or load it "
                    "with `MultiLabelClassifier`."
                )
            raise ModelError("This classifier has no classes yet. Add supports with `learn`.")
        prediction.check_support_count(model, len(model.support_labels))
        if isinstance(pictures, str | os.PathLike):
            pictures = find_images([Path(pictures).expanduser()])
        if ahead is None:
            ahead = isinstance(pictures, Sized) and len(pictures) >= MIN_PARALLEL_IMAGES
        if self._blank_features_cache is None or self._blank_features_cache[0] is not model.encoder:
            self._blank_features_cache = model.encoder, prediction.encode_blank_images(model)
        if self._ood_scorer_cache is None or self._ood_scorer_cache[0] is not model:
            self._ood_scorer_cache = (
                model,
                prediction.build_ood_scorer(model, self._blank_features_cache[1]),
            )
        loaded_images = map(load_image, pictures)
        return prediction.classify_images(
            model, self._ood_scorer_cache[1], loaded_images, prefetch=ahead
        )

    def train(self, data: DatasetInput, *, group: str | None = None) -> None:
        """Train the method, and conv4 if that is the encoder, on episodes of base classes.

        `group` is a regular expression that matches the object or batch in an image's name.
        Images of one group are never both support and query.
        """
        pool = episodes.SamplePool.from_dataset(load_samples(data, None, None, "train"), group)
        with start_run(self.model, "classify"):
            self.model = train_on_episodes(self.model, pool)

    def evaluate_episodes(
        self,
        data: DatasetInput,
        *,
        count: int = 1000,
        ways: int = 5,
        shots: int = 1,
        queries: int = 15,
        balance: str = "balanced",
        unlabelled: int = 0,
        group: str | None = None,
    ) -> Accuracy:
        """Accuracy over `count` episodes of classes that the classifier was not trained on.

        Args:
            queries: The mean number of queries per class.
            balance: The class distribution of the queries: "balanced", "unbalanced" or
                "one-class".
            unlabelled: Additional supports per class, whose labels are withheld.
        """
        model, config = self.model, EpisodeConfig(ways, shots, queries, balance, unlabelled)
        model.check_trained()
        check_integer("count", count, 1)
        prediction.check_support_count(model, ways * config.supports_per_class)
        pool = episodes.SamplePool.from_dataset(load_samples(data, None, None, "eval"), group)
        episodes.check_classes_unseen(pool.class_names, model.training_classes, pool.dataset.origin)
        sampled_episodes = pool.build_sampler(config).sample(
            count, np.random.default_rng(model.settings.seed)
        )
        return episodes.compute_accuracy(
            model.method,
            pool.compute_features(model),
            sampled_episodes,
            shots,
            pool.dataset.classes,
        )

    def evaluate_all_way(self, data: DatasetInput, *, draws: int = 10) -> dict[str, Accuracy]:
        """Each pooling's accuracy among all classes, with 20% of the images as supports."""
        check_integer("draws", draws, 1)
        if self.model.method.needs_training:
            raise ConfigError(
                "Each pooling has a different dimension, so `method` must need no training."
            )
        dataset = load_samples(data, None, None, "eval")
        pool = episodes.SamplePool.from_dataset(dataset, None)
        episodes.check_classes_unseen(pool.class_names, self.model.training_classes, dataset.origin)
        return evaluate_all_way(self.model, dataset, draws)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write one safetensors file, with the supports' features and no pixels.

        `force` replaces an existing file that is not an unmodified detfs classifier.
        """
        save_classifier(self.model, Path(path).expanduser(), force=force)
