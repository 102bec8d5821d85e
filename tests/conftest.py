import json
import logging
import os
import runpy
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from detfs.structures import NO_CLASS

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Each test process has a core.

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
TOOLS = Path(__file__).parents[1] / "tools"
TINY_OVERRIDES = [
    "backbone.blocks=[1,2]",
    "network.neck_width=32",
    "network.map_channels=16",
    "network.head_width=32",
    "train.tokens=100",
    "train.epochs=2",
    "precision=fp32",
]
SLOW_FIXTURES = {"browser", "real_backbone", "real_resnet", "tiny_resnet"}


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would order the files by their test count.


def pytest_collection_modifyitems(items):
    """Runs the slow files first, so that the xdist workers finish at about the same time."""
    slow_paths = {item.path for item in items if SLOW_FIXTURES.intersection(item.fixturenames)}
    items.sort(key=lambda item: item.path not in slow_paths)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("../shared/data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETFS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def build_shared_file(tmp_path_factory):
    """Calls `write_file(path)` once for all xdist workers, and returns the path, to read only."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "shared"

    def build_file(name, write_file):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{path.parent.name}.lock"):
            if not path.exists():
                write_file(path)
        return path

    return build_file


def write_random_weights(path, name, **options):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    network = timm.create_model(name, **options)
    for block in getattr(network, "blocks", ()):
        block.ls1.gamma.data.fill_(0.5)
    save_file(network.state_dict(), path)


@pytest.fixture(scope="session")
def tiny_backbone_directory(build_shared_file):
    """A random two-block transformer, with the keys of the real checkpoint."""
    options = {"img_size": 140, "embed_dim": 64, "depth": 2, "num_heads": 1}
    return build_shared_file(
        "backbone/model.safetensors",
        lambda path: write_random_weights(path, "vit_small_patch14_reg4_dinov2", **options),
    ).parent


@pytest.fixture
def tiny_overrides(tiny_backbone_directory, monkeypatch):
    """Substitutes the tiny backbone for the real one, and returns the matching overrides."""
    monkeypatch.setenv("DETFS_BACKBONE", str(tiny_backbone_directory))
    return list(TINY_OVERRIDES)


@pytest.fixture(scope="session")
def tiny_resnet(build_shared_file):
    """The overrides for a small `paper` network on a random ResNet."""
    from detfs.config import quote_override_value

    directory = build_shared_file(
        "resnet/model.safetensors", lambda path: write_random_weights(path, "resnet18")
    ).parent
    return [
        "backbone.name=timm/resnet18",
        f"backbone.folder={quote_override_value(str(directory))}",
        "network.map_channels=32",
        "network.head_width=128",
        "train.tokens=130",
        "train.epochs=1",
    ]


@pytest.fixture(scope="session")
def make_dataset():
    """Generates images of plates, each with a scratch, a dent and rust."""
    from detfs.data.synthetic import generate_defect_dataset

    return lambda count, seed=0: generate_defect_dataset(count, np.random.default_rng(seed))


@pytest.fixture(scope="session")
def make_single_defect_dataset(make_dataset):
    """Generates plates with one defect each, of every class in turn."""

    def make(count, seed=0):
        dataset, images = make_dataset(count, seed), []
        for index, image in enumerate(dataset.images):
            keep_mask = image.labels == index % len(dataset.classes)
            for left, top, right, bottom in image.boxes[~keep_mask].astype(int):
                image.source[top:bottom, left:right] = np.median(image.source, axis=(0, 1))
            images.append(image.select_boxes(keep_mask))
        return replace(dataset, images=images)

    return make


@pytest.fixture(scope="session")
def shrink_boxes():
    """Reduces each box to its top left quarter, which heads trained on whole defects miss."""

    def shrink(dataset):
        images = [
            replace(image, boxes=(image.boxes + image.boxes[:, [0, 1, 0, 1]]) / 2)
            for image in dataset.images
        ]
        return replace(dataset, images=images)

    return shrink


@pytest.fixture(scope="session")
def trained_tiny_model(tiny_backbone_directory, build_shared_file, make_dataset):
    from detfs import Detector
    from detfs.config import quote_override_value

    overrides = [
        *TINY_OVERRIDES,
        "train.epochs=12",
        f"backbone.folder={quote_override_value(str(tiny_backbone_directory))}",
    ]
    return build_shared_file(
        "model/tiny.safetensors",
        lambda path: Detector.train(make_dataset(24), overrides=overrides, device="cpu").save(path),
    )


@pytest.fixture
def tiny_model(tiny_overrides, trained_tiny_model):
    """The file of a small model that needs no download."""
    return trained_tiny_model


@pytest.fixture
def run_tool(tmp_path, monkeypatch, capsys):
    """Runs a script of tools/ in this process and in `tmp_path`, and returns its stdout."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        root_logger = logging.getLogger()
        level, handlers = root_logger.level, list(root_logger.handlers)
        try:
            runpy.run_path(str(TOOLS / f"{name}.py"), run_name="__main__")
        finally:  # Hydra reconfigures logging, which would affect later tests.
            root_logger.setLevel(level)
            root_logger.handlers = handlers
        return capsys.readouterr().out

    return run


def require_backbone(preset):
    """Skips if the backbone is not cached and cannot be downloaded, except in CI."""
    from detfs.config import compose_settings
    from detfs.errors import ModelError
    from detfs.modeling.backbones.frozen_vit import find_weights

    backbone = compose_settings(preset).backbone
    try:
        find_weights(backbone.name, backbone.folder)
    except ModelError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def load_shared_backbone():
    """Like `load_backbone`, but returns one frozen instance for each published backbone.

    `learn` encodes 29 generated negatives once for each instance, which takes seconds.
    """
    from detfs.modeling.backbones.frozen_vit import load_backbone

    load_cached = cache(load_backbone)

    def load(*, directory, blocks, **options):
        load_function = load_backbone if directory else load_cached
        return load_function(directory=directory, blocks=tuple(blocks), **options)

    return load


@pytest.fixture(scope="module")
def real_backbone(load_shared_backbone):
    require_backbone("default")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("detfs.bundle.model.load_backbone", load_shared_backbone)
        yield


@pytest.fixture(scope="session")
def large_backbone():
    require_backbone("accurate")


@pytest.fixture(scope="session")
def real_resnet():
    require_backbone("paper")


class DatasetDirectory:
    """Writes small images and label files in a temporary directory."""

    def __init__(self, root):
        self.root = root

    def __truediv__(self, name):
        return self.root / name

    def _prepare_path(self, name):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_image(self, name, size=(200, 100), grey=90):
        Image.new("RGB", size, (grey,) * 3).save(path := self._prepare_path(name))
        return path

    def write_text(self, name, text, encoding="utf-8"):
        (path := self._prepare_path(name)).write_bytes(text.encode(encoding))
        return path

    def write_json(self, name, value):
        return self.write_text(name, json.dumps(value, ensure_ascii=False))

    def write_voc(self, name, *objects, filename="", size=(200, 100)):
        """Each object is (name, xmin, ymin, xmax, ymax), and optionally a `difficult` flag."""
        items = "".join(
            f"<object><name>{label}</name><difficult>{int(any(flag))}</difficult>\n<bndbox>"
            f"<xmin>{a}</xmin><ymin>{b}</ymin><xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>\n"
            for label, a, b, c, d, *flag in objects
        )
        return self.write_text(
            name,
            f"<annotation><filename>{filename}</filename>\n"
            f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
            f"{items}</annotation>",
        )

    def write_coco(self, name, files, categories, annotations, size=(200, 100)):
        """`categories` maps ids to names; annotations are (image, category, bbox, **fields)."""
        images = [
            {"id": id, "file_name": file, "width": size[0], "height": size[1]}
            for id, file in enumerate(files)
        ]
        records = [
            {"image_id": image, "category_id": category, "bbox": bbox, **dict(*fields)}
            for image, category, bbox, *fields in annotations
        ]
        category_records = [{"id": id, "name": name} for id, name in categories.items()]
        return self.write_json(
            name, {"images": images, "categories": category_records, "annotations": records}
        )


@pytest.fixture
def dataset_directory(tmp_path):
    return DatasetDirectory(tmp_path.resolve() / "set")


@pytest.fixture(scope="session")
def flatten_dataset():
    """Flattens a dataset into sorted (file name, class, *box), with "ignored" after such boxes."""

    def flatten(dataset):
        return sorted(
            (
                getattr(image.source, "name", image.name),
                "" if label == NO_CLASS else dataset.classes[label],
                *np.round(box.astype(float), 2).tolist(),
                *["ignored"] * int(ignored),
            )
            for image in dataset.images
            for box, label, ignored in zip(image.boxes, image.labels, image.ignored, strict=True)
        )

    return flatten
