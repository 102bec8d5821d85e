"""The model that the page starts from, and what must persist to rebuild the same one."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from detfs.bundle.hub import resolve_model_path
from detfs.bundle.input_scale import InputScale
from detfs.bundle.model import Model
from detfs.data.formats.common.parsing import read_json
from detfs.detector import Detector
from detfs.fewshot import class_editing
from detfs.files import atomic_write
from detfs.structures import Dataset
from detfs.ui.annotations import ImageAnnotations
from detfs.ui.retraining import retrain_model, save_with_backup
from detfs.ui.tasks import TaskStatus

MODEL_FILE_NAME = "detfs-model.safetensors"
STATE_FILE_NAME = ".detfs-state.json"
PRETRAINED_KEY = "pretrained"


class ModelState(msgspec.Struct):
    """The page's changes to one model file. Its dictionaries are replaced, never modified."""

    baseline: dict[str, str] = {}  # by image name, the checksum of labels that are not imprinted
    thresholds: dict[str, float] = {}  # those that the user set
    anomaly_shift: float = 0.0  # the user's; see `MemoryBank.shift_threshold`
    stored_anomaly_shift: float = 0.0  # the part of it that the model file already contains
    renamed_classes: dict[str, str | None] = {}  # by the name in the file; None if deleted
    scale: InputScale | None = None  # the last preview's, which depends on the one before it
    initial_key: str | None = None  # the model that the page trained this one from, if it did
    is_reproducible: bool = False  # whether that model and the labels are all that it contains


class _StateFile(msgspec.Struct):
    models: dict[str, ModelState] = {}  # by the SHA-256 of the model file
    training: TaskStatus | None = None


@dataclass(frozen=True, eq=False)
class BaseModel:
    key: str
    stored_model: Model
    model: Model  # after `state.renamed_classes`
    state: ModelState


class ModelStore:
    """`base` is the directory's trained model, or else the one at `model_path`.

    A trained model that does not derive from an explicit `model_path` is not opened.
    `load_detector` takes a path, or None for the shipped heads.
    """

    def __init__(
        self,
        directory: Path,
        model_path: Path | None,
        load_detector: Callable[[Path | None], Detector],
        images: Mapping[str, ImageAnnotations],
    ) -> None:
        self._model_path, self._path = directory / MODEL_FILE_NAME, directory / STATE_FILE_NAME
        self._lock, self._content = threading.Lock(), _StateFile()
        if self._path.exists():
            self._content = read_json(self._path, _StateFile, "the state of detfs ui")
        if self.training and self.training.state == "running":
            self._content.training = TaskStatus("interrupted")
        initial_model = load_detector(model_path).model
        initial_key = _hash_file(model_path) if model_path else PRETRAINED_KEY
        self.initial = self.base = self._open_model(initial_key, initial_model, images)
        if self._model_path.exists():
            state = self._content.models.get(key := _hash_file(self._model_path))
            if model_path is None or (state and state.initial_key == initial_key):
                self.base = self._open_model(key, load_detector(self._model_path).model, images)
        if self.base.model.classes or self.base.model.detects_anomalies:
            self.save_state()

    @property
    def training(self) -> TaskStatus | None:
        return self._content.training

    def set_training_status(self, status: TaskStatus) -> None:
        """Progress is not saved, but a change of `status.state` is."""
        previous, self._content.training = self.training, status
        if previous is None or previous.state != status.state:
            self.save_state()

    def set_threshold(self, name: str, threshold: float) -> None:
        class_editing.check_threshold(threshold)
        with self._lock:
            self.base.state.thresholds = self.base.state.thresholds | {name: threshold}
        self.save_state()

    def set_anomaly_shift(self, shift: float) -> None:
        self.base.state.anomaly_shift = shift
        self.save_state()

    def get_anomaly_shift(self, origin: BaseModel) -> float:
        """Return the part of the user's shift that a model derived from `origin` lacks."""
        return self.base.state.anomaly_shift - origin.state.stored_anomaly_shift

    def apply_thresholds(self, model: Model, origin: BaseModel) -> Model:
        """Return `model`, which was derived from `origin`, with the user's thresholds."""
        if model.memory_bank is not None and (shift := self.get_anomaly_shift(origin)):
            model = replace(model, memory_bank=model.memory_bank.shift_threshold(shift))
        thresholds = self.base.state.thresholds.items()
        known = {name: threshold for name, threshold in thresholds if name in model.classes}
        return class_editing.set_thresholds(model, known) if known else model

    def update_baseline(
        self, before: Mapping[str, ImageAnnotations], after: Mapping[str, ImageAnnotations]
    ) -> None:
        """Record that the labels in `before` that the model has learned are now as in `after`."""
        state = self.base.state
        state.baseline = state.baseline | {
            name: after[name].checksum
            for name, image in before.items()
            if name in after and state.baseline.get(name) == image.checksum
        }
        self.save_state()

    def replace_class(self, name: str, new_name: str | None) -> None:
        """Rename a class. It is removed if `new_name` is None or already one of the model's."""
        bases = list({base.key: base for base in (self.initial, self.base)}.values())
        renames = [_compose_renames(base, name, new_name) for base in bases]
        models = [
            _apply_renames(base.stored_model, names)
            for base, names in zip(bases, renames, strict=True)
        ]
        edited = {}
        for base, names, model in zip(bases, renames, models, strict=True):
            thresholds = dict(base.state.thresholds)
            if (threshold := thresholds.pop(name, None)) is not None and new_name:
                thresholds.setdefault(new_name, threshold)
            base.state.thresholds, base.state.renamed_classes = thresholds, names
            edited[base.key] = BaseModel(base.key, base.stored_model, model, base.state)
        self.initial, self.base = edited[self.initial.key], edited[self.base.key]
        self.save_state()

    def train_model(self, dataset: Dataset, images: Mapping[str, ImageAnnotations]) -> None:
        """Fine-tune on `dataset`, which was built from `images`, and make the result `base`."""
        initial, base = self.initial, self.base
        is_reproducible = base.key == initial.key or (
            base.state.is_reproducible and base.state.initial_key == initial.key
        )
        good_names = {name for name, image in images.items() if image.good}
        existing = None if is_reproducible else base.model
        trained = retrain_model(initial.model, existing, dataset, good_names).model
        anomaly_shift = base.state.anomaly_shift
        trained = self.apply_thresholds(trained, initial if is_reproducible else base)
        save_with_backup(Detector(trained), self._model_path)
        key = _hash_file(self._model_path)
        with self._lock:
            self._content.models[key] = state = ModelState(
                baseline={name: image.checksum for name, image in images.items()},
                thresholds=base.state.thresholds,
                anomaly_shift=base.state.anomaly_shift,
                stored_anomaly_shift=0 if trained.memory_bank is None else anomaly_shift,
                initial_key=initial.key,
                is_reproducible=is_reproducible,
            )
            if base.state.initial_key and base.key not in (key, initial.key):
                del self._content.models[base.key]  # Its file has been replaced.
            self.base = BaseModel(key, trained, trained, state)
        self.save_state()

    def save_state(self) -> None:
        with self._lock, atomic_write(self._path) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(self._content))

    def _open_model(
        self, key: str, model: Model, images: Mapping[str, ImageAnnotations]
    ) -> BaseModel:
        """Labels that predate the first opening of a model do not change its classes."""
        if key not in self._content.models:
            classes = set(model.classes)
            baseline = {
                name: image.checksum
                for name, image in images.items()
                if classes.issuperset(image.accepted_labels)
                and (model.detects_anomalies if image.good else classes)
            }
            self._content.models[key] = ModelState(baseline)
        state = self._content.models[key]
        return BaseModel(key, model, _apply_renames(model, state.renamed_classes), state)


def _compose_renames(base: BaseModel, name: str, new_name: str | None) -> dict[str, str | None]:
    stored_names = base.stored_model.classes
    renames = {stored: base.state.renamed_classes.get(stored, stored) for stored in stored_names}
    target = None if new_name in base.model.classes else new_name
    return {stored: target if current == name else current for stored, current in renames.items()}


def _apply_renames(model: Model, renames: Mapping[str, str | None]) -> Model:
    if removed_names := [name for name, new_name in renames.items() if new_name is None]:
        if len(removed_names) == len(model.classes):
            reduced = model.drop_classes()
            if model.memory_bank is None:
                return reduced
            statistics = model.image_statistics
            return replace(reduced, memory_bank=model.memory_bank, image_statistics=statistics)
        model = class_editing.remove_classes(model, removed_names)
    names = {name: new_name for name, new_name in renames.items() if new_name and new_name != name}
    return class_editing.rename_classes(model, names) if names else model


def _hash_file(path: Path) -> str:
    with resolve_model_path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
