"""The public Python API for detection: a facade over the subject packages."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from numpy.typing import ArrayLike

from detfs.bundle.components import ComponentClasses
from detfs.bundle.hub import resolve_model_path
from detfs.bundle.model import Model
from detfs.bundle.model_summary import summarize_model
from detfs.bundle.pretrained import load_pretrained_model
from detfs.bundle.serialization import load_model, save_model
from detfs.classification.egnn_rescoring import get_refiner
from detfs.data.class_names import assign_category_ids
from detfs.data.images import ChannelOrder, ImageInput, load_image
from detfs.data.in_memory import (
    add_background_images,
    build_support_dataset,
)
from detfs.errors import ConfigError, ModelError
from detfs.evaluation import episodic_evaluation
from detfs.evaluation.anomaly_evaluation import AnomalyMetrics, evaluate_anomalies
from detfs.evaluation.metrics import DEFAULT_RULE, Metrics
from detfs.evaluation.operating_point import calibrate_model
from detfs.evaluation.parts import ErrorRates, read_parts
from detfs.export.distillation import distill_model
from detfs.fewshot import class_editing
from detfs.fewshot.active_learning import suggest_images
from detfs.inference.result_pipeline import list_result_labels, predict_one_or_many, stream_results
from detfs.inference.verdicts import resolve_model_rules
from detfs.io.inputs import DatasetInput, PathLike, find_image_paths, load_dataset
from detfs.io.search_results import SearchResult
from detfs.metrics.episodic import EpisodicMetrics
from detfs.modeling.student import raise_student_error
from detfs.prompts.mask_prediction import create_mask_function
from detfs.prompts.search import search_regions
from detfs.settings import STUDENT_BACKBONE, STUDENT_STEPS
from detfs.structures import Detections, Suggestion, format_items
from detfs.verdict_rules import Region, VerdictRules
from detfs.workflows.adaptation import run_adaptation
from detfs.workflows.evaluation import evaluate_model
from detfs.workflows.learning import run_learning
from detfs.workflows.runs import load_validation, override_seed, record_run
from detfs.workflows.training import create_base_model, run_base_training

if TYPE_CHECKING:
    from detfs.export.onnx_quantization import QuantizationLoss


class Detector:
    """Learns classes from a few boxes and detects them.

    Create one with `pretrained`, `load` or `train`. These accept `device` ("cpu", "cuda", "cuda:N"
    or "mps"; by default CUDA if available) and settings `overrides`, such as `["learn.effort=2"]`.
    `components` has your own classes for "backbone", "head" or "loss", and `preset` may be a file.
    Every `data` argument is a label file, a directory or a `Dataset`; `images` and `split` are
    passed to `read_dataset`.
    """

    def __init__(
        self, model: Model | PathLike, *, device: str | None = None, overrides: Sequence[str] = ()
    ) -> None:
        """`Detector(path)` is the same as `Detector.load(path)`."""
        if not isinstance(model, Model):
            model = load_model(resolve_model_path(model), device=device, overrides=overrides)
        self.model = model

    def __len__(self) -> int:
        return len(self.model.classes)

    def __bool__(self) -> bool:
        return True  # `if detector` tests for None, even without classes.

    def __repr__(self) -> str:
        names = format_items([repr(name) for name in self.classes])
        preset, device = self.model.settings.preset, str(self.model.runtime.device)
        return f"Detector(classes=[{names}], preset={preset!r}, device={device!r})"

    @classmethod
    def pretrained(
        cls,
        preset: PathLike = "default",
        *,
        device: str | None = None,
        overrides: Sequence[str] = (),
        components: ComponentClasses | None = None,
    ) -> Detector:
        """Load the shipped heads, which have no classes yet."""
        return cls(
            load_pretrained_model(preset, device=device, overrides=overrides, components=components)
        )

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: str | None = None,
        overrides: Sequence[str] = (),
        components: ComponentClasses | None = None,
    ) -> Detector:
        """Load a model file that `save` wrote, or `hf://OWNER/NAME[@REVISION][/FILE]`."""
        path = resolve_model_path(path)
        return cls(load_model(path, device=device, overrides=overrides, components=components))

    @classmethod
    def train(
        cls,
        data: DatasetInput,
        *,
        images: PathLike | None = None,
        split: str | None = None,
        exclude: Iterable[str] = (),
        checkpoints: PathLike | None = None,
        validation: DatasetInput | None = None,
        preset: PathLike = "default",
        device: str | None = None,
        overrides: Sequence[str] = (),
        components: ComponentClasses | None = None,
    ) -> Detector:
        """Train heads from scratch on completely labeled images.

        Boxes of the classes in `exclude` become ignored regions. With a `checkpoints` directory,
        repeating an interrupted call resumes it. Under torchrun, each batch is sharded across the
        processes, and every process returns the detector. `validation` is scored at intervals.
        """
        dataset = load_dataset(data, images, split, "train")
        model = create_base_model(preset, device, overrides, components)
        return cls(run_base_training(model, dataset, exclude, checkpoints, validation))

    @property
    def classes(self) -> list[str]:
        return list(self.model.classes)

    @property
    def category_ids(self) -> dict[str, int]:
        """For each class, the COCO category id that it had in the labels, or an unused one."""
        return assign_category_ids(self.classes, self.model.category_ids)

    @property
    def thresholds(self) -> dict[str, float]:
        """For each class, the default minimum score of a returned detection."""
        return {name: self.model.get_threshold(name) for name in self.classes}

    @property
    def threshold(self) -> float:
        """The minimum of `thresholds`."""
        return min(self.thresholds.values(), default=self.model.get_threshold(""))

    @property
    def rules(self) -> VerdictRules:
        """The verdict rules, which `save` stores and every prediction applies."""
        return self.model.rules

    def set_rules(self, rules: VerdictRules) -> None:
        """Replace all the verdict rules. `VerdictRules()` removes them."""
        self.model = replace(self.model, rules=resolve_model_rules(rules, self.model))

    @property
    def detects_anomalies(self) -> bool:
        """Whether the detector learned good parts, and returns what differs as "unknown"."""
        return self.model.detects_anomalies

    def select_class_names(
        self, classes: Iterable[str] | None, exclude: Iterable[str] | None, *, unknown: bool = False
    ) -> list[str]:
        """Return the labels that `stream` can yield with these options."""
        return list_result_labels(self.model, classes, exclude, unknown=unknown)

    def info(self) -> dict[str, Any]:
        """Return the versions, seeds, settings, box counts and calibration of the model."""
        return summarize_model(self.model)

    def table(self) -> str:
        """Format a text table of the classes, with their box counts and thresholds."""
        return class_editing.format_class_table(self.model)

    def rename_classes(self, names: Mapping[str, str]) -> None:
        self.model = class_editing.rename_classes(self.model, names)

    def remove_classes(self, names: Iterable[str]) -> None:
        class_names = [names] if isinstance(names, str) else list(names)
        self.model = class_editing.remove_classes(self.model, class_names)

    def set_thresholds(self, thresholds: Mapping[str, float]) -> None:
        self.model = class_editing.set_thresholds(self.model, thresholds)

    def forget_pictures(self) -> None:
        """Drop the replay crops, so that `save` writes no crops file."""
        self.model = replace(self.model, replay_buffer=self.model.replay_buffer.drop_crops())

    def learn(
        self,
        data: DatasetInput | ImageInput | Sequence[ImageInput] | None = None,
        *,
        boxes: ArrayLike | Sequence[ArrayLike] | None = None,
        labels: Sequence[str] | Sequence[Sequence[str]] | None = None,
        channel_order: ChannelOrder = "rgb",
        names: Iterable[str] = (),
        sketches: Mapping[str, PathLike] | None = None,
        images: PathLike | None = None,
        split: str | None = None,
        shots: int | None = None,
        seed: int | None = None,
        finetune: bool = True,
        good: Iterable[PathLike] | PathLike | None = None,
        only_new: bool = False,
        complete: bool = False,
        unlabelled: PathLike | None = None,
        validation: DatasetInput | None = None,
        recall: Mapping[str, float] | None = None,
    ) -> None:
        """Learn the classes of `data`. On an error, the detector is unchanged.

        Args:
            boxes: (N, 4) xyxy pixels, if `data` is an image; for a list, one array per image.
            labels: The class name of each of `boxes`.
            names: Classes to find examples of, in the images of `data` and `unlabelled`.
            sketches: Likewise, the file of a drawing by class name.
            shots: Randomly sample this many boxes of each class.
            seed: Overrides the setting `seed`, for sampling and fine-tuning.
            finetune: If False, classes are only imprinted from their boxes, in seconds.
            good: A directory of good parts, which have no objects. Whatever differs from them and
                is of no class is returned as "unknown". `data` may then be omitted.
            only_new: Remove the existing classes first.
            complete: Every object in the images is labeled, so everything else is background.
            unlabelled: A directory of images whose confident detections become pseudo-labels.
            validation: Completely labeled images to calibrate on, instead of the supports.
            recall: Target recall by class name. Other classes' thresholds maximize F1.
        """
        self._require_trainable()
        supports: Any = data
        if boxes is not None or labels is not None:
            supports = build_support_dataset(data, boxes, labels, channel_order)
        self.model = run_learning(
            override_seed(self.model.drop_classes() if only_new else self.model, seed),
            supports,
            names=names,
            sketches=sketches,
            images=images,
            split=split,
            shots=shots,
            finetune=finetune,
            good=good,
            complete=complete,
            unlabeled=unlabelled,
            validation=validation,
            recall=recall,
        )

    def calibrate(
        self,
        data: DatasetInput | None = None,
        *,
        images: PathLike | None = None,
        split: str | None = None,
        recall: Mapping[str, float] | None = None,
        good: PathLike | None = None,
        max_escapes: float | None = None,
        max_false_rejects: float | None = None,
    ) -> ErrorRates | None:
        """Calibrate scores and select thresholds on completely labeled, held-out images.

        Each class's threshold maximizes its F1, or reaches its target in `recall`. `max_escapes`
        or `max_false_rejects`, a fraction, then moves these and the anomaly threshold together.
        `good` is a directory of held-out good parts. Return both rates if they were measured.
        """
        if not self.detects_anomalies:
            self._require_classes()
        rates = {"max_escapes": max_escapes, "max_false_rejects": max_false_rejects}
        model, error_rates = calibrate_model(
            self.model, data, images=images, split=split, recall=recall or {}, good=good, **rates
        )
        self.model = record_run(model, "calibrate", **rates)
        return error_rates

    def adapt(
        self,
        target: DatasetInput,
        *,
        source: DatasetInput,
        images: PathLike | None = None,
        split: str | None = None,
        source_images: PathLike | None = None,
        source_split: str | None = None,
        pictures: int | None = None,
        boxes: int | None = None,
        shots: int | None = None,
        seed: int | None = None,
        complete: bool = False,
        good: Iterable[PathLike] | PathLike | None = None,
    ) -> None:
        """Adapt to the domain of `target`. On an error, the detector is unchanged.

        Args:
            target: A few target-domain images, partially labeled or unlabeled.
            source: Labeled images from the domain that the detector was trained on.
            pictures: Randomly sample this many target images.
            boxes: Keep at most this many boxes per class in each target image.
            shots: Keep this many boxes per class in total, and the images that contain them.
            seed: Overrides the setting `seed`.
            complete: Every object in the target images is labeled, so the rest is background.
            good: Good parts of the target domain, for the anomaly check.
        """
        self._require_classes()
        self._require_trainable()
        target_dataset = load_dataset(target, images, split, "adapt")
        source_dataset = load_dataset(source, source_images, source_split, "train")
        sizes = {"pictures": pictures, "boxes": boxes, "shots": shots}
        model = override_seed(self.model, seed)
        self.model = run_adaptation(
            model, source_dataset, target_dataset, complete=complete, good=good, **sizes
        )

    @overload
    def predict(self, picture: ImageInput, **options: Any) -> Detections: ...
    @overload
    def predict(self, picture: list[Any] | tuple[Any, ...], **options: Any) -> list[Detections]: ...
    def predict(  # type: ignore[misc]
        self, picture: Any, *, channel_order: ChannelOrder = "rgb", **options: Any
    ) -> Detections | list[Detections]:
        """Detect objects in one image, or in each of a list. The options are those of `stream`.

        An image is a path, an array, a tensor, a PIL image, encoded bytes or a binary file.
        A single image that is unreadable raises `ImageError`.
        """
        return predict_one_or_many(partial(self.stream, **options), picture, channel_order)

    def stream(
        self,
        pictures: Iterable[ImageInput] | PathLike,
        *,
        threshold: float | None = None,
        region: Region | None = None,
        unknown: bool = False,
        classes: Iterable[str] | None = None,
        exclude: Iterable[str] | None = None,
        channel_order: ChannelOrder = "rgb",
        refine: PathLike | None = None,
        ahead: bool | None = None,
        masks: bool = False,
        pixel_size: float | None = None,
        min_length: float | None = None,
        min_area: float | None = None,
    ) -> Iterator[Detections]:
        """Yield the detections of each image, in constant memory. Accepts a directory or video.

        An unreadable image yields a result with an `error`, whose verdict is "unreadable".

        Args:
            threshold: The minimum score to return, instead of the per-class thresholds.
            region: Return only objects whose center is within (left, top, right, bottom).
                The default is the region in `rules`.
            unknown: Also return objects that are far from every class, with the label "unknown".
            classes: Return only these classes, and none of those in `exclude`.
            channel_order: "bgr" for arrays from OpenCV.
            refine: "representatives", or the file of a trained EGNN. Both are transductive: they
                read up to 1,000 images first, so each result depends on the other images.
            ahead: Prefetch images and process them in parallel. The default is True for lists,
                directories and videos, and False for iterators, since a live source would have
                to deliver its next images before a result was returned.
            masks: Add a `Mask` for each box. The next options imply this.
            pixel_size: Measure in millimeters, with this many for each pixel.
            min_length: Return only objects whose mask has this length, and likewise `min_area`.
        """
        if refine is not None or not self.detects_anomalies:
            self._require_classes()
        class_editing.check_threshold(threshold)
        sizes = {"pixel_size": pixel_size, "min_length": min_length, "min_area": min_area}
        return stream_results(
            self.model,
            pictures,
            threshold=threshold,
            region=region,
            unknown=unknown,
            classes=classes,
            exclude=exclude,
            channel_order=channel_order,
            prefetch=ahead,
            refiner=None if refine is None else get_refiner(self.model, os.fspath(refine)),
            add_masks=create_mask_function(self.model.runtime.device, masks, **sizes),
        )

    def search(self, images: Iterable[PathLike] | PathLike, **query: Any) -> list[SearchResult]:
        """Rank the regions of image files by a `text`, a `sketch` file or an `example` image.

        Return the best `count`, by default 24. The first search of a file indexes it on disk.
        """
        return search_regions(self.model, find_image_paths(images), **query)

    def suggest(self, pictures: Iterable[PathLike] | PathLike, count: int) -> list[Suggestion]:
        """Select the `count` most informative image files to label, in descending order.

        A detector without classes selects typical and diverse images.
        """
        if count < 1:
            raise ConfigError(f"`count` must be at least 1, not {count}.")
        return suggest_images(self.model, find_image_paths(pictures), count)

    def evaluate(
        self,
        data: DatasetInput,
        *,
        images: PathLike | None = None,
        split: str | None = None,
        rule: str = DEFAULT_RULE,
        good: PathLike | None = None,
        threshold: float | None = None,
        region: Region | None = None,
        fail_on: Collection[str] | None = None,
        classes: Iterable[str] | None = None,
        exclude: Iterable[str] | None = None,
        refine: PathLike | None = None,
        outcomes: PathLike | None = None,
        report: PathLike | None = None,
        force: bool = False,
    ) -> Metrics:
        """Compute average precision and thresholded metrics on completely labeled images.

        Args:
            rule: "uncapped" (COCO's AP with no detection cap), "coco", "voc07" or "voc".
            good: A directory of additional images without objects.
            region: For the escape and false reject rates, the region in which objects count.
            fail_on: For those rates, the classes that fail a part. Both default to `rules`.
            classes: Score only these classes, and none of those in `exclude`.
            outcomes: The path of a CSV file to write, with each true positive and each error.
            report: The path of an HTML error analysis to write.
            force: Replace any file at `report`, even one that is not an unmodified report.
        """
        self._require_classes()
        class_editing.check_threshold(threshold)
        return evaluate_model(
            self.model,
            add_background_images(load_dataset(data, images, split, "eval"), good),
            rule=rule,
            threshold=threshold,
            rules=self.rules.override(region=region, fail_on=fail_on),
            classes=classes,
            exclude=exclude,
            refine=refine,
            outcomes=outcomes,
            report=report,
            force=force,
        )

    def evaluate_anomalies(
        self, data: DatasetInput | None = None, *, good: PathLike | None = None
    ) -> AnomalyMetrics:
        """Score the anomaly check on labeled images or a directory in MVTec's layout."""
        return evaluate_anomalies(self.model, read_parts(data, good, self.rules.region))

    def evaluate_episodes(
        self,
        data: DatasetInput,
        *,
        images: PathLike | None = None,
        split: str | None = None,
        supports: DatasetInput | None = None,
        count: int = 500,
        ways: int = 5,
        shots: Sequence[int] = (1, 5, 10),
        queries: int = 10,
    ) -> list[EpisodicMetrics]:
        """Run RepMet's episodic protocol on the classes of `data` that the detector lacks.

        Each of `count` episodes has `ways` classes, with `shots` support images and `queries`
        query images per class. Supports are sampled from `supports`, or by default from `data`.
        """
        sizes = (count, ways, *shots, queries)
        if not shots or not all(type(size) is int and size >= 1 for size in sizes):
            raise ConfigError("The episode count, ways, shots and queries must be integers >= 1.")
        return episodic_evaluation.evaluate_episodes(
            self.model,
            load_dataset(data, images, split, "eval"),
            None if supports is None else load_dataset(supports, None, None, "train"),
            count=count,
            ways=ways,
            shots=shots,
            queries=queries,
        )

    def save(self, path: PathLike, *, embed_crops: bool = False, force: bool = False) -> None:
        """Write one safetensors file, which names the backbone and contains no pixels.

        The replay crops go to `STEM.CHECKSUM.crops`, or into the model with `embed_crops`.
        `force` replaces a file that is not a detfs detector.
        """
        save_model(self.model, Path(path).expanduser(), embed_crops=embed_crops, force=force)

    def distill(
        self,
        images: Iterable[PathLike] | PathLike,
        *,
        steps: int = STUDENT_STEPS,
        tokens: int | None = None,
        seed: int | None = None,
        backbone: str = STUDENT_BACKBONE,
        backbone_directory: PathLike | None = None,
    ) -> Detector:
        """Return a small, fast student that learned this detector's detections in `images`.

        Args:
            images: Unlabeled image files or directories.
            steps: The number of gradient steps.
            tokens: The student's input area, in patches. By default it fits the objects' sizes.
            backbone: The hub name of a convolutional network of timm.
            backbone_directory: Contains its weights, so that nothing is downloaded.
        """
        self._require_classes()
        student = distill_model(
            override_seed(self.model, seed),
            find_image_paths(images),
            steps=steps,
            tokens=tokens,
            backbone=backbone,
            backbone_directory=None
            if backbone_directory is None
            else os.fspath(backbone_directory),
        )
        return Detector(student)

    def export(
        self,
        path: PathLike,
        *,
        threshold: float | None = None,
        check: Iterable[ImageInput] = (),
        size: tuple[int, int] | None = None,
        int8: bool = False,
        validation: DatasetInput | None = None,
        force: bool = False,
    ) -> QuantizationLoss | None:
        """Write one ONNX file, verified against PyTorch on generated images and on `check`.

        Args:
            size: The (width, height) of every image. No shape in the graph is then variable.
            int8: Quantize the backbone, and return the AP on `validation` before and after.
            validation: Labeled images, on which `int8` is also calibrated.
        """
        from detfs.export.onnx_export import export_onnx  # slow to import

        if not self.detects_anomalies:  # `export_onnx` rejects such a model itself.
            self._require_classes()
        class_editing.check_threshold(threshold)
        if int8 != (validation is not None):
            raise ConfigError(
                "`int8` is calibrated and scored on `validation`. Pass both, or none."
            )
        sources = find_image_paths(check) if isinstance(check, str | os.PathLike) else check
        return export_onnx(
            self.model,
            Path(path).expanduser(),
            threshold=threshold,
            images=map(load_image, sources),
            size=size,
            int8_validation=load_validation(validation),
            force=force,
        )

    def _require_trainable(self) -> None:
        if self.model.settings.network.student:
            raise_student_error()

    def _require_classes(self) -> None:
        if not self.classes:
            raise ModelError("This detector has no classes yet. Learn at least one class first.")
