from pathlib import Path

import numpy as np
import pytest

from detfs import Detector
from detfs.data.images import save_image
from detfs.ui.annotations import BoxAnnotation
from detfs.ui.label_import import ImportOptions
from detfs.ui.label_store import AnnotationEdit
from detfs.ui.session import open_session
from detfs.ui.tasks import TaskStatus

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format4"


@pytest.fixture
def model_path(monkeypatch):
    """A tiny released model of the classes dent, scratch and rust."""
    monkeypatch.setenv("DETFS_BACKBONE", str(FIXTURES / "backbone"))
    return FIXTURES / "grown.safetensors"


@pytest.fixture
def load_detector(model_path):
    """Loads a path, or for None the tiny model without classes, in place of the shipped heads."""

    def load(path, effort=0.01):
        overrides = [f"learn.effort={effort}", "learn.tokens=100", "precision=fp32"]
        detector = Detector.load(path or model_path, device="cpu", overrides=overrides)
        return detector if path else Detector(detector.model.drop_classes())

    return load


@pytest.fixture
def directory(make_dataset, tmp_path):
    """Three unlabeled images, `picture_N.png`."""
    for index, image in enumerate(make_dataset(3).images):
        pixels = image.source.copy()
        pixels[0, 0] ^= 1  # The tiny model has the fingerprints of the original images.
        save_image(pixels, tmp_path / "plates" / f"picture_{index}.png")
    return (tmp_path / "plates").resolve()


@pytest.fixture
def good_names(directory):
    """Adds three images of plates without defects to `directory`."""
    names, rng = (
        [f"without_defects/good_{index}.png" for index in range(3)],
        np.random.default_rng(0),
    )
    for name, gray_level in zip(names, (130, 145, 160), strict=True):
        pixels = rng.normal(gray_level, 5, (240, 1, 1)) + rng.normal(0, 3, (240, 320, 3))
        save_image(pixels.astype(np.uint8), directory / name)
    return names


@pytest.fixture(scope="session")
def add_box():
    def add(session, name, label, offset=0, **fields):
        box = BoxAnnotation((offset + 10, 10, offset + 50, 50), "accepted", label)
        session.label_store.apply_edit(name, AnnotationEdit(add=(box,), **fields))

    return add


@pytest.fixture(scope="session")
def train_model():
    def train(session):
        session.start_training()
        session.training_task.join()
        assert session.model_store.training == TaskStatus("done")

    return train


@pytest.fixture
def start_session(directory, load_detector):
    """Opens a directory as `detfs ui` does. A second call closes the first session."""
    sessions = []

    def start(model=None, directory=directory, effort=0.01, **options):
        if sessions:
            sessions[-1].close()
        session = open_session(
            directory, ImportOptions(**options), model, lambda path: load_detector(path, effort)
        )
        sessions.append(session)
        return session

    yield start
    if sessions:
        sessions[-1].close()
