"""The model's errors on complete images that it did not learn from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from detfs.evaluation.decisions import Decisions, compute_decisions
from detfs.structures import Dataset
from detfs.ui.annotations import ImageAnnotations
from detfs.ui.cross_validation import CrossValidator, Fold
from detfs.ui.label_store import LabelStore
from detfs.ui.model_store import ModelStore
from detfs.ui.next_image import sample_names
from detfs.ui.predictions import ImageResult, PredictionCache
from detfs.ui.preview import PreviewLearner
from detfs.ui.preview_store import Preview

MIN_RELIABLE_COUNT = 10  # boxes of a class, or good images
MAX_IMAGE_COUNT = 1000


class ClassQuality(msgspec.Struct):
    """The lists name an image once per error in it."""

    name: str
    is_learned: bool
    found_count: int = 0
    misses: list[str] = []
    false_alarms: list[str] = []


class Quality(msgspec.Struct):
    """The counts are of complete images."""

    pending_count: int = 0  # await prediction
    unseen_count: int = 0  # predicted by the model itself
    left_out_count: int = 0  # predicted by cross-validation
    omitted_count: int = 0  # learned and not cross-validated, unreadable, or over MAX_IMAGE_COUNT
    is_finetuning_omitted: bool = False  # whether the folds lack the model's fine-tuning
    classes: list[ClassQuality] = []  # by descending number of errors
    defective_count: int = 0
    good_count: int = 0
    escapes: list[str] = []  # defective images that pass
    false_rejects: list[str] = []  # good images that fail
    reviews: list[str] = []
    min_reliable_count: int = MIN_RELIABLE_COUNT


@dataclass(frozen=True)
class _Plan:
    unseen_results: dict[str, ImageResult]
    pending_names: list[str]
    folds: list[Fold]


class QualityMeter:
    def __init__(
        self,
        label_store: LabelStore,
        model_store: ModelStore,
        predictions: PredictionCache,
        learner: PreviewLearner,
    ) -> None:
        self._label_store, self._model_store = label_store, model_store
        self._predictions = predictions
        self.cross_validator = CrossValidator(label_store, model_store, learner)
        self._decisions: dict[str, tuple[ImageResult, ImageAnnotations, Decisions]] = {}

    def iter_updates(self, preview: Preview) -> Iterator[object]:
        """Make the predictions that `measure_quality` needs, one in each step."""
        for name in self._plan_measurement(preview).pending_names:
            yield self._predictions.predict_image(preview, name)
        yield from self.cross_validator.iter_updates(self._plan_measurement(preview).folds)

    def measure_quality(self, preview: Preview) -> Quality:
        """Count the errors in the predictions so far. No model is run."""
        images, plan = self._label_store.labels.images, self._plan_measurement(preview)
        results, pending_count = dict(plan.unseen_results), len(plan.pending_names)
        for fold in plan.folds:
            if (fold_results := self.cross_validator.get_results(fold)) is None:
                pending_count += len(fold.names)
            results |= fold_results or {}
        decisions = {
            name: self._get_decisions(preview, name, images[name], result)
            for name, result in results.items()
            if name in images
        }
        complete_count = len(self._list_complete_names())
        return msgspec.structs.replace(
            summarize_decisions(decisions, preview.model.classes),
            pending_count=pending_count,
            unseen_count=len(plan.unseen_results),
            left_out_count=len(results) - len(plan.unseen_results),
            omitted_count=complete_count - len(results) - pending_count,
            is_finetuning_omitted=any(f.inputs.base is not preview.inputs.base for f in plan.folds),
        )

    def _list_complete_names(self) -> list[str]:
        images, paths = self._label_store.labels.images, self._label_store.image_paths
        return [name for name, image in images.items() if image.complete and name in paths]

    def _plan_measurement(self, preview: Preview) -> _Plan:
        if not preview.can_predict:
            return _Plan({}, [], [])
        labels, names = self._label_store.labels, self._list_complete_names()
        names = sample_names(names, len(names))
        names = sorted(names, key=lambda name: not labels.is_held_out(name))[:MAX_IMAGE_COUNT]
        results, pending_names, learned_names = {}, [], []
        for name in names:
            if (entry := self._predictions.get_current(preview, name)) is None:
                pending_names.append(name)
            elif entry.fingerprint in preview.fingerprints:
                learned_names.append(name)
            elif entry.tiles:
                results[name] = entry.result
        if pending_names or _has_enough_labels(preview, [labels.images[name] for name in results]):
            return _Plan(results, pending_names, [])
        return _Plan(results, [], self._plan_folds(preview, learned_names, bool(results)))

    def _plan_folds(self, preview: Preview, names: list[str], has_results: bool) -> list[Fold]:
        """Fine-tuning cannot be repeated for each fold, so folds without it are a last resort."""
        base = preview.inputs.base
        if not has_results and base.state.is_reproducible:
            base = self._model_store.initial
        base_fingerprints = set(map(bytes, base.model.replay_buffer.fingerprints))
        entries = self._predictions.entries
        names = [name for name in names if entries[name].fingerprint not in base_fingerprints]
        return self.cross_validator.plan_folds(preview, base, names)

    def _get_decisions(
        self, preview: Preview, name: str, image: ImageAnnotations, result: ImageResult
    ) -> Decisions:
        cached = self._decisions.get(name)
        if cached is None or cached[0] is not result or cached[1] is not image:
            ground_truth = _detach_files(self._label_store.build_dataset({name: image}))
            # The results are already thresholded, and a fold may have other classes.
            thresholds = dict.fromkeys([*preview.model.classes, *ground_truth.classes], 0.0)
            decisions = compute_decisions(
                ground_truth, [result.detections], thresholds, result.detections.rules
            )
            cached = self._decisions[name] = result, image, decisions
        return cached[2]


def summarize_decisions(decisions: Mapping[str, Decisions], classes: Sequence[str]) -> Quality:
    """`decisions` are those of single images, by name. `classes` are the model's."""
    quality, rows = Quality(), {name: ClassQuality(name, True) for name in classes}
    for image_name, image_decisions in sorted(decisions.items()):
        for name, counts in image_decisions.per_class.items():
            row = rows.setdefault(name, ClassQuality(name, False))
            row.found_count += counts.true_positives
            row.misses += [image_name] * counts.false_negatives
            row.false_alarms += [image_name] * counts.false_positives
        quality.defective_count += image_decisions.defective
        quality.good_count += image_decisions.good
        quality.escapes += [image_name] * bool(image_decisions.escape_rate)
        quality.false_rejects += [image_name] * bool(image_decisions.false_reject_rate)
        quality.reviews += [image_name] * (image_decisions.images[0].verdict == "review")
    quality.classes = sorted(rows.values(), key=lambda row: -len(row.misses + row.false_alarms))
    return quality


def _has_enough_labels(preview: Preview, images: Sequence[ImageAnnotations]) -> bool:
    labels = [label for image in images for label in image.accepted_labels]
    counts = [len(images), *map(labels.count, preview.model.classes)]
    if preview.inputs.good_names:
        counts.append(sum(image.empty for image in images))
    return min(counts) >= MIN_RELIABLE_COUNT


def _detach_files(dataset: Dataset) -> Dataset:
    """Replace each file by a blank view of its size, so that matching reads no file headers."""
    images = [
        replace(image, source=np.broadcast_to(np.uint8(0), (*image.size[::-1], 3)))
        for image in dataset.images
        if image.size
    ]
    return replace(dataset, images=images)
