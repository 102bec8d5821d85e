"""Long tasks, such as fine-tuning, in a background thread with progress and cancellation."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Literal

import msgspec

from detfs.errors import DetfsError
from detfs.training.loop import PROGRESS_CALLBACK

log = logging.getLogger(__name__)

MIN_ESTIMATE_SECONDS = 2  # of a stage, before its remaining time is extrapolated


class TaskStatus(msgspec.Struct, frozen=True):
    state: Literal["running", "done", "cancelled", "interrupted", "failed"]
    message: str = ""  # the result, or the cause of a failure
    stage: str = ""
    progress: float = 0.0  # of the stage
    remaining_seconds: float | None = None  # of the stage


class CancelledError(Exception):
    pass


class BackgroundTask:
    """Runs `function`, which may return a message, and passes each `status` to `report_status`."""

    def __init__(
        self,
        name: str,
        function: Callable[[], str | None],
        report_status: Callable[[TaskStatus], None] = lambda _: None,
    ) -> None:
        self.name, self._report_status = name, report_status
        self._stop_state: Literal["cancelled", "interrupted"] | None = None
        self._stage, self._stage_start_time = "", 0.0
        self._set_status(TaskStatus("running"))
        self._thread = threading.Thread(target=self._run_function, args=[function], daemon=True)
        self._thread.start()

    def cancel(self, state: Literal["cancelled", "interrupted"] = "cancelled") -> None:
        self._stop_state = self._stop_state or state

    def join(self) -> None:
        self._thread.join()

    def _set_status(self, status: TaskStatus) -> None:
        self.status = status
        self._report_status(status)

    def _update_progress(self, stage: str, completed: int, total: int) -> None:
        if self._stop_state:
            raise CancelledError
        if self._stage.startswith("learn") and not stage.startswith(("learn", "fingerprints")):
            return  # a nested stage
        if stage != self._stage or completed == 0:
            self._stage, self._stage_start_time = stage, time.monotonic()
        elapsed_seconds, remaining_seconds = time.monotonic() - self._stage_start_time, None
        if 0 < completed <= total and elapsed_seconds >= MIN_ESTIMATE_SECONDS:
            remaining_seconds = elapsed_seconds * (total - completed) / completed
        progress = min(1, completed / total) if total else 0
        self._set_status(TaskStatus("running", "", stage, progress, remaining_seconds))

    def _run_function(self, function: Callable[[], str | None]) -> None:
        PROGRESS_CALLBACK.set(self._update_progress)
        try:
            status = TaskStatus("done", function() or "")
        except CancelledError:
            status = TaskStatus(self._stop_state or "cancelled")
        except Exception as error:  # Every failure must be reported to the page.
            is_unexpected = not isinstance(error, DetfsError | OSError)
            log.error("%s failed: %s", self.name, error, exc_info=is_unexpected)
            status = TaskStatus("failed", str(error) or type(error).__name__)
        self._set_status(status)
