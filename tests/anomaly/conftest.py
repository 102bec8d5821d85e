"""Generated parts, and detectors that learn them on a random backbone."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detfs import Detector
from detfs.cli.main import main
from detfs.data.in_memory import dataset_from_memory

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format4"
OVERRIDES = ["learn.tokens=100", "predict.check_images=false"]
BOX = (84, 28, 112, 56)


@pytest.fixture(scope="session")
def generate_part():
    def generate_part(seed, box=None, color=(220, 30, 30), side=140):
        pixels = np.random.default_rng(seed).normal(140, 4, (side, side, 3)).astype(np.uint8)
        if box is not None:
            pixels[box[1] : box[3], box[0] : box[2]] = color
        return pixels

    return generate_part


@pytest.fixture(scope="session")
def write_images():
    def write_images(directory, images):
        Path(directory).mkdir(parents=True)
        for index, pixels in enumerate(images):
            Image.fromarray(pixels).save(f"{directory}/{index}.png")
        return directory

    return write_images


@pytest.fixture(scope="session")
def run_command():
    def run_command(line):
        return main(line.split())

    return run_command


@pytest.fixture(scope="module")
def base_model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETFS_BACKBONE", str(FIXTURES / "backbone"))
        detector = Detector.load(FIXTURES / "grown.safetensors", overrides=OVERRIDES)
    return detector.model.drop_classes()


@pytest.fixture
def detector(base_model, tmp_path, monkeypatch, generate_part, write_images):
    """Has learned nothing. The working directory has a set in MVTec's layout."""
    monkeypatch.setenv("DETFS_BACKBONE", str(FIXTURES / "backbone"))
    monkeypatch.chdir(tmp_path)
    write_images("set/train/good", map(generate_part, range(12)))
    write_images("set/test/good", map(generate_part, range(20, 26)))
    write_images("set/test/stain", [generate_part(seed, BOX) for seed in range(30, 34)])
    mask = np.zeros((140, 140), np.uint8)
    mask[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    Path("set/ground_truth/stain").mkdir(parents=True)
    for index in range(4):
        Image.fromarray(mask).save(f"set/ground_truth/stain/{index}_mask.png")
    return Detector(base_model)


@pytest.fixture
def good_detector(detector):
    detector.learn(good="set/train/good")
    detector.save("model")
    return detector


@pytest.fixture
def class_detector(detector, generate_part):
    supports = [generate_part(seed, BOX) for seed in (40, 41)]
    labels = dataset_from_memory(supports, [[BOX]] * 2, [["stain"]] * 2)
    detector.learn(labels, good="set/train/good", finetune=False)
    return detector
