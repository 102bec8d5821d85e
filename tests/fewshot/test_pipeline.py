from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from detfs import Detector, read_dataset
from detfs.data import images
from detfs.fewshot import support_set
from detfs.fewshot.pipeline import learn
from detfs.io.dataset_writer import write_dataset


@pytest.fixture
def model(tiny_model):
    return Detector.load(tiny_model, overrides=["learn.tokens=100"]).model.drop_classes()


@pytest.fixture
def dataset(make_dataset, tmp_path):
    write_dataset(make_dataset(3), tmp_path / "supports", "voc")
    return read_dataset(tmp_path / "supports")


def test_learn_decodes_each_support_image_once(model, dataset, monkeypatch):
    decode_page, decode_counts = images.decode_page, Counter()

    def count_decodes(image: Image.Image):
        decode_counts[Path(image.filename or image.fp.name).name] += 1
        return decode_page(image)

    monkeypatch.setattr(images, "decode_page", count_decodes)

    learn(model, dataset, finetune=False)

    assert decode_counts == {image.source.name: 1 for image in dataset.images}


def test_learn_gives_identical_file_when_images_exceed_preload_limit(
    model, dataset, monkeypatch, tmp_path
):
    Detector(learn(model, dataset, finetune=False)).save(tmp_path / "preloaded")
    monkeypatch.setattr(support_set, "MAX_PRELOADED_BYTES", 1)

    Detector(learn(model, dataset, finetune=False)).save(tmp_path / "streamed")

    sources = [image.source for image in support_set.preload_images(dataset).images]
    assert [isinstance(source, Path) for source in sources] == [False, True, True]
    assert (tmp_path / "streamed").read_bytes() == (tmp_path / "preloaded").read_bytes()
