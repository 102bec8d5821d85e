"""A thread that works in small steps, and only while the server has nothing else to do."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from detfs.errors import DetfsError

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.05  # seconds
RESUME_DELAY = 0.3  # seconds after the last request


class IdleWorker:
    """Exhausts `iter_steps()`, and starts it again whenever the value of `get_key()` changes.

    An interrupted iterator is discarded, so it must skip the steps that are already done.
    """

    def __init__(
        self, iter_steps: Callable[[], Iterator[object]], get_key: Callable[[], object]
    ) -> None:
        self._iter_steps, self._get_key = iter_steps, get_key
        self._pause_count, self._last_pause_time = 0, 0.0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run_steps, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """No further step starts within this context."""
        with self._lock:
            self._pause_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._pause_count -= 1
                self._last_pause_time = time.monotonic()

    def _is_idle(self) -> bool:
        if self._pause_count or self._closed.is_set():
            return False
        return time.monotonic() >= self._last_pause_time + RESUME_DELAY

    def _run_steps(self) -> None:
        finished_key = object()
        while not self._closed.wait(POLL_INTERVAL):
            if not self._is_idle() or (key := self._get_key()) == finished_key:
                continue
            try:
                if all(self._is_idle() and key == self._get_key() for _ in self._iter_steps()):
                    finished_key = key
            except DetfsError, OSError:  # The page's own request reports the same error.
                finished_key = key
            except Exception:  # The thread must survive, for the next key.
                log.exception("A background prediction failed.")
                finished_key = key
