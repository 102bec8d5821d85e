"""Running out of GPU memory: smaller batches where they help, and otherwise a clear error."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from detfs.errors import DeviceMemoryError


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise `DeviceMemoryError` if the block, or the decorated function, runs out of GPU memory."""
    try:
        yield
    except RuntimeError as error:
        # MPS and CUDA's own libraries raise a plain RuntimeError.
        markers = "MPS backend out of memory", "CUDA error: out of memory", "STATUS_ALLOC_FAILED"
        if isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in markers):
            raise DeviceMemoryError(
                "The GPU is out of memory. Stop other programs that use it, lower learn.tokens "
                "(in base training, train.tokens or train.batch_size), or set `device` to cpu."
            ) from error
        raise


def run_in_fitting_batches[Batch: Sequence[Any], Result](
    function: Callable[[Batch], Iterable[Result]], batch: Batch
) -> list[Result]:
    """Return the results of `function(batch)`, halving `batch` until it fits in GPU memory."""
    try:
        with translate_memory_errors():
            return list(function(batch))
    except DeviceMemoryError:
        if len(batch) <= 1:
            raise
    # Inside the handler, the traceback would keep the failed call's tensors allocated.
    middle = len(batch) // 2
    halves: list[Any] = [batch[:middle], batch[middle:]]
    return [result for half in halves for result in run_in_fitting_batches(function, half)]
