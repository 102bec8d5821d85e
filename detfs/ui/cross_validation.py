"""Predictions for images that the model learned from, by models that were solved without them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from detfs.bundle.model import Model
from detfs.data.images import load_image
from detfs.inference.predictor import TileDetections
from detfs.ui.label_store import LabelStore
from detfs.ui.model_store import BaseModel, ModelStore
from detfs.ui.predictions import ImageResult, build_result, detect_tiles
from detfs.ui.preview import PreviewInputs, PreviewLearner
from detfs.ui.preview_store import Preview

MAX_FOLD_COUNT = 10  # Up to this many images, each is a fold of its own.


@dataclass(frozen=True)
class Fold:
    names: tuple[str, ...]  # the images that are predicted
    inputs: PreviewInputs  # which omit them


class CrossValidator:
    def __init__(
        self, label_store: LabelStore, model_store: ModelStore, learner: PreviewLearner
    ) -> None:
        self._label_store, self._model_store, self._learner = label_store, model_store, learner
        self._outputs: dict[Fold, tuple[Model, list[list[TileDetections]]]] = {}
        self.update_count = 0

    def plan_folds(self, preview: Preview, base: BaseModel, names: Sequence[str]) -> list[Fold]:
        """Divide `names` into folds, and omit those that would leave nothing to learn from."""
        images, folds, scale = self._label_store.get_training_images(), [], preview.model.scale
        for index in range(min(len(names), MAX_FOLD_COUNT)):
            fold_names = tuple(sorted(names)[index::MAX_FOLD_COUNT])
            others = {name: image for name, image in images.items() if name not in fold_names}
            inputs = self._learner.select_inputs(base, others, scale)
            if inputs.image_names or base.model.classes or base.model.detects_anomalies:
                folds.append(Fold(fold_names, replace(inputs, scale=inputs.scale and scale)))
        return folds

    def iter_updates(self, folds: Sequence[Fold]) -> Iterator[None]:
        """Solve and run the `folds` that are not cached, one in each step."""
        self._outputs = {fold: self._outputs[fold] for fold in folds if fold in self._outputs}
        for fold in folds:
            if fold not in self._outputs:
                yield
                model = self._learner.learn_model(fold.inputs)
                paths = (self._label_store.directory / name for name in fold.names)
                tiles = [detect_tiles(model, load_image(path)) for path in paths]
                self._outputs = self._outputs | {fold: (model, tiles)}
                self.update_count += 1

    def get_image_result(self, name: str) -> ImageResult | None:
        """Return the result of the latest fold that omitted the image, if there is one."""
        fold = next((fold for fold in self._outputs if name in fold.names), None)
        return None if fold is None else (self.get_results(fold) or {}).get(name)

    def get_results(self, fold: Fold) -> dict[str, ImageResult] | None:
        """Return the results at the user's thresholds, or None if `fold` has not been run."""
        if (output := self._outputs.get(fold)) is None:
            return None
        model = self._model_store.apply_thresholds(output[0], fold.inputs.base)
        shift = self._model_store.get_anomaly_shift(fold.inputs.base)
        return {
            name: build_result(model, tiles, shift)
            for name, tiles in zip(fold.names, output[1], strict=True)
        }
