"""The order in which an idle server predicts: first what the page displays or will need next."""

from collections.abc import Iterator

from detfs.ui.label_store import LabelStore
from detfs.ui.next_image import NextImageSelector
from detfs.ui.predictions import PredictionCache
from detfs.ui.preview_store import PreviewStore
from detfs.ui.quality import QualityMeter

# Beyond this many images, features would fill the disk cache and leave none for the supports.
MAX_CACHED_IMAGE_COUNT = 1000


class Prefetcher:
    """The page's requests set `displayed_name`, `thumbnail_names` and `is_quality_requested`."""

    def __init__(
        self,
        label_store: LabelStore,
        preview_store: PreviewStore,
        predictions: PredictionCache,
        quality_meter: QualityMeter,
        selector: NextImageSelector,
    ) -> None:
        self._label_store, self._preview_store = label_store, preview_store
        self._predictions, self._quality_meter = predictions, quality_meter
        self._selector = selector
        self.displayed_name, self.is_quality_requested = "", False
        self.thumbnail_names: list[str] = []

    def get_key(self) -> object:
        requests = self.displayed_name, self.thumbnail_names, self.is_quality_requested
        return self._preview_store.get_key(), requests

    def iter_steps(self) -> Iterator[object]:
        yield (preview := self._preview_store.update_preview())
        self._preview_store.learner.warm_up(preview.inputs.base)
        yield None
        paths, predict_image = self._label_store.image_paths, self._predictions.predict_image
        names = list(paths)
        start = names.index(self.displayed_name) if self.displayed_name in paths else 0
        for name in names[start : start + 2]:
            yield predict_image(preview, name)
        if preview.can_predict:
            for name in filter(paths.__contains__, self.thumbnail_names):
                yield predict_image(preview, name)
        if self.is_quality_requested:
            yield from self._quality_meter.iter_updates(preview)
        for name in self._selector.sample_unlabeled_names():
            self._selector.update_candidate(preview, name)
            yield predict_image(preview, name) if preview.can_predict else None
        if preview.can_predict:
            for index, name in enumerate(names):
                yield predict_image(preview, name, use_cache=index < MAX_CACHED_IMAGE_COUNT)
