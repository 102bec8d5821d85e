"""The GPU path on CPU tensors that follow CUDA's rules on devices, and MPS's ban on float64.

The simulation patches torch for the whole process, so the test runs this file as a script.
"""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from detfs import Detector
from detfs.bundle import runtime
from detfs.data.images import save_image
from detfs.data.synthetic import generate_defect_dataset

SIMULATOR_PATH = Path(__file__).parents[2] / "shared" / "tools" / "pretend_cuda.py"
OVERRIDES = ["learn.tokens=64", "learn.effort=0.01", "precision=fp32"]


class RejectGpuFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        if isinstance(output, torch.Tensor) and output.dtype == torch.float64 and output.is_cuda:
            raise TypeError(f"{function} returned float64 on the GPU, which MPS does not support.")
        return output


def check_learning(*, finetune):
    detector = Detector.pretrained(overrides=OVERRIDES)
    dataset = generate_defect_dataset(1, np.random.default_rng(0))
    pixels = dataset.images[0].source

    detector.learn(dataset, finetune=finetune)
    expected = detector.predict(pixels, threshold=0.01, unknown=True)
    detector.save("model.safetensors")
    loaded = Detector.load("model.safetensors", overrides=["precision=fp32"])
    actual = loaded.predict(pixels, threshold=0.01, unknown=True)

    assert detector.model.network.class_maps.weights.is_cuda
    assert set(dataset.classes) & set(expected.labels)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)


def check_good_parts():
    images = np.random.default_rng(0).integers(120, 136, (5, 112, 112, 3), np.uint8)
    for index, pixels in enumerate(images[1:]):
        save_image(pixels, Path("good", f"{index}.png"))
    images[0, 30:80, 30:80] = (255, 0, 0)
    detector = Detector.pretrained(overrides=OVERRIDES)

    detector.learn(good="good")
    detector.save("good.safetensors")

    loaded = Detector.load("good.safetensors", overrides=["precision=fp32"])
    assert "unknown" in loaded.predict(images[0]).labels


@pytest.mark.skipif(not SIMULATOR_PATH.is_file(), reason="../shared/tools is absent")
def test_learning_prediction_and_saving_keep_tensors_on_one_device(real_backbone, tmp_path):
    process = subprocess.run(
        [sys.executable, "-P", __file__], cwd=tmp_path, capture_output=True, text=True, check=False
    )

    assert process.returncode == 0, process.stderr


if __name__ == "__main__":
    runpy.run_path(str(SIMULATOR_PATH))["install"](runtime)
    with RejectGpuFloat64():
        check_learning(finetune=False)
        check_learning(finetune=True)
        check_good_parts()
