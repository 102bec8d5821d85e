"""The one model of the page, its downloads and `/predict`, kept in step with the labels."""

import threading
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from detfs.bundle.model import Model
from detfs.detector import Detector
from detfs.errors import ModelError
from detfs.ui.label_store import LabelStore
from detfs.ui.model_store import ModelStore
from detfs.ui.preview import PreviewInputs, PreviewLearner

CACHED_MODEL_COUNT = 4  # so that undo and redo solve nothing


@dataclass(frozen=True, eq=False)
class Preview:
    """The base model plus the labels that it lacks."""

    inputs: PreviewInputs
    learned_model: Model  # before the user's thresholds
    model: Model  # after them
    anomaly_shift: float  # by which the anomaly logits of `model` are lower
    weights_version: int  # changes with `learned_model`
    version: int  # changes with `model`

    @cached_property
    def thresholds(self) -> dict[str, float]:
        return Detector(self.model).thresholds

    @cached_property
    def fingerprints(self) -> set[bytes]:
        return set(map(bytes, self.model.replay_buffer.fingerprints))

    @property
    def can_predict(self) -> bool:
        return bool(self.model.classes) or self.model.detects_anomalies


class PreviewStore:
    """`preview` may be outdated; `update_preview` never is. `lock` blocks updates."""

    def __init__(self, label_store: LabelStore, model_store: ModelStore) -> None:
        self._label_store, self._model_store, base = label_store, model_store, model_store.base
        self.learner, self.lock = PreviewLearner(label_store, base.model), threading.Lock()
        self.preview = Preview(PreviewInputs(base), base.model, base.model, 0, 0, 0)
        self._get_model = lru_cache(CACHED_MODEL_COUNT)(self.learner.learn_model)
        self._key: object = None
        self._thresholds_key: object = None

    @property
    def is_current(self) -> bool:
        return self._key == self.get_key()

    def get_key(self) -> tuple[int, object, object]:
        """Return a value that changes whenever the model may have changed."""
        base = self._model_store.base
        return self._label_store.version, base, (base.state.thresholds, base.state.anomaly_shift)

    def update_preview(self) -> Preview:
        """Return the current model. It is solved again only if its inputs have changed."""
        with self.lock:
            if self._key == (key := self.get_key()):
                return self.preview
            base, previous = self._model_store.base, self.preview
            images = self._label_store.get_training_images()
            inputs = self.learner.select_inputs(base, images, base.state.scale)
            learned_model = self._get_model(inputs)
            if inputs.scale not in (None, base.state.scale):
                base.state.scale = inputs.scale
                self._model_store.save_state()
            has_new_weights = learned_model is not previous.learned_model
            if has_new_weights or self._thresholds_key != key[2]:
                self.preview = Preview(
                    inputs,
                    learned_model,
                    self._model_store.apply_thresholds(learned_model, base),
                    self._model_store.get_anomaly_shift(base),
                    previous.weights_version + has_new_weights,
                    previous.version + 1,
                )
            self._key, self._thresholds_key = key, key[2]
            return self.preview

    def get_detector(self) -> Detector:
        """Return the detector for `/predict` and downloads, whose images are not cached."""
        if not (preview := self.update_preview()).can_predict:
            raise ModelError("There is no model yet. Draw a box on the page, or pass --model.")
        return Detector(replace(preview.model, cache=None))
