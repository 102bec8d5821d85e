"""The annotation server's components, and the operations that involve several of them."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from detfs.detector import Detector
from detfs.errors import DatasetError, ModelError
from detfs.inference.thread_pool import create_thread_pool
from detfs.ui.directory_scanner import DirectoryScanner
from detfs.ui.idle_worker import IdleWorker
from detfs.ui.label_import import ImportOptions
from detfs.ui.label_store import ConflictError, LabelStore, resolve_class_name
from detfs.ui.model_store import ModelStore
from detfs.ui.name_search import suggest_named_boxes
from detfs.ui.next_image import NextImageSelector
from detfs.ui.predictions import ImageResult, PredictionCache
from detfs.ui.prefetching import Prefetcher
from detfs.ui.preview_store import Preview, PreviewStore
from detfs.ui.quality import Quality, QualityMeter
from detfs.ui.tasks import BackgroundTask, TaskStatus
from detfs.ui.unknown_search import UnknownSearch


class AnnotationSession:
    """One `training_task` and one `search_task` can run at a time."""

    def __init__(
        self, label_store: LabelStore, model_store: ModelStore, scanner: DirectoryScanner
    ) -> None:
        self.label_store, self.model_store, self.scanner = label_store, model_store, scanner
        self.training_task: BackgroundTask | None = None
        self.search_task: BackgroundTask | None = None
        self.preview_store = PreviewStore(label_store, model_store)
        self.predictions = predictions = PredictionCache(label_store.directory)
        self.quality_meter = QualityMeter(
            label_store, model_store, predictions, self.preview_store.learner
        )
        self.unknown_search = UnknownSearch(label_store, predictions)
        self._selector = NextImageSelector(label_store)
        self.prefetcher = Prefetcher(
            label_store, self.preview_store, predictions, self.quality_meter, self._selector
        )
        self._task_lock, self._pool = threading.Lock(), create_thread_pool()
        self._worker = IdleWorker(self.prefetcher.iter_steps, self.prefetcher.get_key)
        scanner.start_watching()

    def close(self) -> None:
        for task in filter(None, (self.training_task, self.search_task)):
            task.cancel("interrupted")
            task.join()
        self._worker.close()
        self.scanner.stop_watching()
        self._pool.shutdown()

    @property
    def classes(self) -> list[str]:
        """Those of the base model, then the other ones of the labels."""
        names = list(self.model_store.base.model.classes)
        return list(dict.fromkeys([*names, *self.label_store.labels.classes]))

    def predict_image(self, name: str) -> tuple[ImageResult, Preview]:
        """Return the result for the displayed image, and the model that produced it."""
        with self._worker.pause():
            self.prefetcher.displayed_name, preview = name, self.preview_store.update_preview()
            return self.predictions.predict_image(preview, name, is_displayed=True).result, preview

    def measure_quality(self) -> Quality:
        self.prefetcher.is_quality_requested = True
        return self.quality_meter.measure_quality(self.preview_store.update_preview())

    def suggest_next_image(self, current_name: str) -> str | None:
        with self._worker.pause():
            return self._selector.select_image(self.preview_store.update_preview(), current_name)

    def replace_class(self, name: str, new_name: str | None) -> str | None:
        """Rename, merge or delete a class in both labels and model. Return its final name."""
        with self._task_lock, self.preview_store.lock:
            _check_finished(self.training_task)
            _check_finished(self.search_task)
            if name not in (classes := self.classes):
                raise ConflictError(f"There is no class {name!r}.")
            classes.remove(name)
            if new_name is not None:
                new_name = resolve_class_name(new_name, list(classes))
            if new_name == name:
                return name
            previous_images = self.label_store.labels.images
            self.model_store.replace_class(name, new_name)
            self.label_store.replace_class(name, new_name)
            if new_name not in classes:  # Unlike a merge, this leaves nothing to learn.
                self.model_store.update_baseline(previous_images, self.label_store.labels.images)
            return new_name

    def start_training(self) -> None:
        with self._task_lock:
            _check_finished(self.training_task)
            images = self.label_store.get_training_images()
            if not any(image.accepted_labels or image.good for image in images.values()):
                raise DatasetError(
                    "Draw a box or mark a good part first, in an image that is not held out."
                )
            dataset = self.label_store.build_dataset(images)
            self.training_task = self._start_task(
                "Training",
                lambda: self.model_store.train_model(dataset, images),
                self.model_store.set_training_status,
            )

    def start_unknown_search(self) -> None:
        if not (preview := self.preview_store.update_preview()).can_predict:
            raise ModelError("Mark some good parts or draw a box first.")
        self._start_search(lambda: self.unknown_search.search_images(preview))

    def start_name_search(self, name: str) -> None:
        name = resolve_class_name(name, self.classes)
        model = replace(self.preview_store.update_preview().model, cache=None)
        self._start_search(lambda: suggest_named_boxes(self.label_store, model, name))

    async def run_in_pool[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` on an inference worker, with prefetching paused."""
        with self._worker.pause():
            return await asyncio.wrap_future(self._pool.submit(function))

    def _start_search(self, function: Callable[[], str | None]) -> None:
        with self._task_lock:
            _check_finished(self.search_task)
            self.search_task = self._start_task("The search", function)

    def _start_task(
        self,
        name: str,
        function: Callable[[], str | None],
        report_status: Callable[[TaskStatus], None] = lambda _: None,
    ) -> BackgroundTask:
        return BackgroundTask(name, self._worker.pause()(function), report_status)


def _check_finished(task: BackgroundTask | None) -> None:
    if task and task.status.state == "running":
        raise ConflictError(f"{task.name} is still running. Wait until it ends, or cancel it.")


def open_session(
    directory: Path,
    import_options: ImportOptions,
    model_path: Path | None,
    load_detector: Callable[[Path | None], Detector],
) -> AnnotationSession:
    """Open the resolved path `directory`. See `ModelStore` for the last two parameters."""
    scanner = DirectoryScanner(label_store := LabelStore(directory), import_options)
    images = label_store.get_training_images()
    model_store = ModelStore(directory, model_path, load_detector, images)
    return AnnotationSession(label_store, model_store, scanner)
