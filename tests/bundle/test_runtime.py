"""Choosing a device and running out of its memory, with torch's device queries mocked."""

import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from detfs import Detector
from detfs.bundle.gpu_memory import run_in_fitting_batches
from detfs.bundle.runtime import Runtime, choose_runtime
from detfs.errors import ConfigError, DeviceMemoryError
from detfs.modeling.backbones.frozen_vit import FrozenViT
from detfs.modeling.token_rcnn import TokenRCNN

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format4"
NO_KERNEL_MESSAGE = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def mock_devices(monkeypatch):
    """Takes, for each CUDA GPU, whether the build has kernels for it."""
    monkeypatch.delenv("LOCAL_RANK", raising=False)

    def mock(*has_kernels, has_mps=False):
        def create_ones(size, *, device):
            if device.type == "cuda" and not has_kernels[device.index or 0]:
                raise RuntimeError(f"{NO_KERNEL_MESSAGE}\nCompile with TORCH_USE_CUDA_DSA.")
            return torch.tensor(1)

        monkeypatch.setattr(torch, "ones", create_ones)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(has_kernels))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(has_kernels))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)

    return mock


@pytest.mark.parametrize(
    ("has_kernels", "expected"),
    [([], "cpu"), ([True], "cuda"), ([False], "cpu"), ([False, True], "cuda:1")],
)
def test_choose_runtime_skips_gpu_without_kernels(mock_devices, caplog, has_kernels, expected):
    mock_devices(*has_kernels)

    assert str(choose_runtime(None, "fp32").device) == expected
    assert caplog.text.count(NO_KERNEL_MESSAGE) == has_kernels.count(False)


def test_choose_runtime_rejects_requested_gpu_without_kernels(mock_devices):
    mock_devices(False)

    with pytest.raises(ConfigError, match=f"{NO_KERNEL_MESSAGE}. Set `device` to cpu"):
        choose_runtime("cuda", "auto")


def test_choose_runtime_never_falls_back_from_gpu_of_local_rank(mock_devices, monkeypatch):
    mock_devices(False, True)

    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_runtime(None, "auto") == Runtime(torch.device("cuda:1"), torch.bfloat16)
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(ConfigError, match="cuda:0"):
        choose_runtime(None, "auto")


def test_choose_runtime_uses_mps_only_on_request_and_in_fp32(mock_devices):
    mock_devices(has_mps=True)

    assert choose_runtime(None, "auto").device.type == "cpu"
    runtime = choose_runtime("mps", "auto")
    assert runtime == Runtime(torch.device("mps"), torch.float32)
    with runtime.autocast():
        assert not torch.is_autocast_enabled("mps")


def test_choose_runtime_rejects_unavailable_mps(mock_devices):
    mock_devices()

    with pytest.raises(ConfigError, match="no device 'mps'"):
        choose_runtime("mps", "auto")


@pytest.mark.parametrize(
    ("error_class", "message"),
    [(torch.OutOfMemoryError, ""), (RuntimeError, "MPS backend out of memory (MPS allocated: 5)")],
)
def test_run_in_fitting_batches_frees_failed_batch_and_keeps_order(error_class, message):
    live_tensors = weakref.WeakValueDictionary()

    def negate_items(batch):
        assert not live_tensors
        live_tensors[len(batch)] = items = torch.tensor(batch)
        if len(batch) > 2:
            raise error_class(message)
        return (-items).tolist()

    assert run_in_fitting_batches(negate_items, range(7)) == [0, -1, -2, -3, -4, -5, -6]


def test_run_in_fitting_batches_does_not_retry_other_errors():
    batches = []

    def raise_error(batch):
        batches.append(batch)
        raise RuntimeError("invalid shape")

    with pytest.raises(RuntimeError, match="invalid shape"):
        run_in_fitting_batches(raise_error, [1, 2])
    assert batches == [[1, 2]]


@pytest.fixture
def detector(monkeypatch):
    monkeypatch.setenv("DETFS_BACKBONE", str(FIXTURES / "backbone"))
    overrides = ["precision=fp32", "learn.tokens=100"]
    return Detector(FIXTURES / "grown.safetensors", device="cpu", overrides=overrides)


@pytest.fixture
def limit_batch_size(monkeypatch):
    """Batches as on a GPU, whose memory holds only so many images in the module's forward pass."""

    def set_limit(module_class, max_image_count):
        forward = module_class.forward

        def forward_limited(module, inputs, **options):
            if len(getattr(inputs, "tokens", inputs)) > max_image_count:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return forward(module, inputs, **options)

        monkeypatch.setattr(Runtime, "batch_size", 32)
        monkeypatch.setattr(module_class, "forward", forward_limited)

    return set_limit


@pytest.mark.parametrize("module_class", [FrozenViT, TokenRCNN])
def test_predict_shrinks_batch_when_out_of_memory(
    detector, make_dataset, limit_batch_size, module_class
):
    images = [image.source for image in make_dataset(3).images]
    expected = detector.predict(images, threshold=0)
    limit_batch_size(module_class, 1)

    actual = detector.predict(images, threshold=0, ahead=True)

    assert all(map(len, expected))
    for actual_detections, expected_detections in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_detections.scores[:5], expected_detections.scores[:5], rtol=1e-3
        )


def test_detector_names_remedy_when_one_image_does_not_fit(
    detector, make_dataset, limit_batch_size
):
    model, dataset = detector.model, make_dataset(1, seed=91)
    limit_batch_size(FrozenViT, 0)

    with pytest.raises(DeviceMemoryError, match="set `device` to cpu"):
        detector.predict(dataset.images[0].source)
    with pytest.raises(DeviceMemoryError, match=r"lower learn\.tokens"):
        detector.learn(dataset, only_new=True, finetune=False)
    assert detector.model is model
