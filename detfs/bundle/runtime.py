"""The device and the dtype that a network runs with."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from detfs.errors import ConfigError
from detfs.modeling.backbones.fused_ops import has_onednn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    @property
    def batch_size(self) -> int:
        """The maximum batch size of the backbone. On a CPU, one image fills the cache."""
        return 1 if self.device.type == "cpu" else 32


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the CPU's generator with `seed` inside the block, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def choose_runtime(device: str | None, precision: str) -> Runtime:
    """By default, choose the first usable CUDA GPU, and bf16 if the hardware supports it."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpu_count and device in (None, "cuda") and "LOCAL_RANK" in os.environ:  # under torchrun
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    torch_device = (
        _find_default_device(gpu_count) if device is None else _require_device(device, gpu_count)
    )
    is_bf16 = _has_bf16(torch_device) if precision == "auto" else precision == "bf16"
    return Runtime(torch_device, torch.bfloat16 if is_bf16 else torch.float32)


def _find_default_device(gpu_count: int) -> torch.device:
    for index in range(gpu_count):
        device = torch.device(f"cuda:{index}" if index else "cuda")
        if (cause := _probe_device(device)) is None:
            return device
        log.warning("Skipping the GPU cuda:%d, which PyTorch cannot use: %s.", index, cause)
    return torch.device("cpu")


def _require_device(name: str, gpu_count: int) -> torch.device:
    choices = [
        "cpu",
        *(["cuda"] if gpu_count else []),
        *(f"cuda:{index}" for index in range(gpu_count)),
        *(["mps"] if torch.backends.mps.is_available() else []),
    ]
    if name not in choices:
        raise ConfigError(f"There is no device {name!r} here. Choose from {choices}.")
    if (cause := _probe_device(device := torch.device(name))) is not None:
        raise ConfigError(
            f"PyTorch cannot use the device {name!r}: {cause}. Set `device` to cpu or, if this "
            "build of PyTorch has no kernels for the GPU, install one that does."
        )
    return device


def _probe_device(device: torch.device) -> str | None:
    """Run one kernel on `device`, and return the first line of its error, if it fails.

    `torch.cuda.is_available` is also true for a GPU that the build has no kernels for.
    """
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "mps":
        return False
    return has_onednn(torch.bfloat16) and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
