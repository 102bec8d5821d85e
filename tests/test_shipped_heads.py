"""The shipped heads, on the real backbone, with few tokens and few fine-tuning steps."""

import re
from dataclasses import replace

import cv2
import numpy as np
import pytest

from detfs import Detector, dataset_from_memory, read_dataset
from detfs.bundle.input_scale import choose_scale
from detfs.cli.main import main
from detfs.config import compose_settings
from detfs.data.sampling import exclude_classes
from detfs.fewshot.flip_selection import find_label_preserving_flips
from detfs.fewshot.support_set import SupportSet
from detfs.io.dataset_writer import write_dataset

pytestmark = pytest.mark.usefixtures("real_backbone")


def test_demo_reaches_minimum_ap50_and_writes_rendered_images(tmp_path, capsys):
    settings = ["--set=learn.tokens=192", "--set=learn.effort=0.07"]

    assert main(["demo", "--out", str(tmp_path), *settings]) == 0

    ap50 = float(re.search(r"all classes +72 +\S+ +(\S+)", capsys.readouterr().out)[1])
    assert ap50 > 85
    assert len(list(tmp_path.glob("found/*.png"))) == 24
    assert read_dataset(tmp_path / "train").count_boxes_per_class().tolist() == [5, 5, 5]


def test_learn_detects_incrementally_added_classes_and_not_unlabeled_defects(make_dataset):
    def keep_class_boxes(name, dataset):
        label = dataset.classes.index(name)
        images = [image.select_boxes(image.labels == label) for image in dataset.images]
        return replace(dataset, images=images)

    detector = Detector.pretrained(overrides=["learn.tokens=150", "learn.effort=0.08"])
    queries = exclude_classes(make_dataset(6, seed=2), ["rust"])

    detector.learn(keep_class_boxes("dent", make_dataset(5)))
    detector.learn(keep_class_boxes("scratch", make_dataset(5, seed=1)))

    assert detector.classes == ["dent", "scratch"]
    assert all(row.ap50 > 70 for row in detector.evaluate(queries).per_class.values())
    assert sorted(detector.predict(queries.images[0].source).labels) == ["dent", "scratch"]


def test_learn_separates_classes_that_are_horizontal_flips_of_each_other(make_dataset):
    def make_arrow_dataset(count, seed):
        rng, images, boxes = np.random.default_rng(seed), [], []
        for _ in range(count):
            pixels = rng.integers(110, 130, (200, 260, 3), np.uint8)
            centers = rng.permutation([[65, 100], [195, 100]]) + rng.integers(-25, 25, (2, 2))
            for (x, y), half_length in zip(centers.tolist(), (-30, 30), strict=True):
                cv2.arrowedLine(
                    pixels, (x - half_length, y), (x + half_length, y), (255,) * 3, 5, tipLength=0.4
                )
            images.append(pixels)
            boxes.append(np.hstack([centers - [33, 20], centers + np.array([33, 20])]))
        return dataset_from_memory(images, boxes, [["left", "right"]] * count)

    def find_flips(dataset, is_upright=False):
        support_set = SupportSet(
            detector.model, dataset, complete=False, rng=np.random.default_rng(0)
        )
        return find_label_preserving_flips(detector.model, support_set[0], is_upright=is_upright)

    detector = Detector.pretrained(overrides=["learn.tokens=256", "learn.effort=0.2"])
    assert find_flips(make_arrow_dataset(3, seed=0)) == (False, True, False)
    assert find_flips(make_dataset(3), is_upright=True) == (True, False, False)

    detector.learn(make_arrow_dataset(5, seed=0))

    assert detector.evaluate(make_arrow_dataset(8, seed=1)).ap50 > 95


@pytest.mark.usefixtures("large_backbone")
def test_learn_command_uses_large_backbone_with_accurate_preset(make_dataset, tmp_path):
    write_dataset(make_dataset(3), dataset_path := tmp_path / "plates", "voc")
    options = ["--out", tmp_path / "model", "--preset", "accurate"]
    options += ["--set=learn.tokens=150", "--set=learn.effort=0.1"]

    assert main(list(map(str, ["learn", dataset_path, *options]))) == 0

    detector = Detector.load(tmp_path / "model")
    assert detector.model.backbone.width == 768
    assert detector.evaluate(make_dataset(4, seed=1)).ap50 > 70


def test_learn_reaches_minimum_ap50_on_real_steel_defects(shared_data):
    protocol, images = shared_data / "protocols" / "neudet", shared_data / "neudet"
    detector = Detector.pretrained(overrides=["learn.tokens=100", "learn.effort=0.08"])
    held_out = read_dataset(protocol / "val.json", images=images, purpose="eval")

    detector.learn(protocol / "5shot_seed0.json", images=images)

    assert detector.evaluate(replace(held_out, images=held_out.images[::6])).ap50 > 30


def test_learn_separates_classes_that_differ_only_in_color():
    colors = {"orange": (235, 130, 30), "red": (220, 50, 40)}

    def make_disk_dataset(count, seed):
        rng, images, boxes = np.random.default_rng(seed), [], []
        for _ in range(count):
            pixels = rng.integers(190, 210, (200, 260, 3), np.uint8)
            centers = rng.permutation([[65, 100], [195, 100]]) + rng.integers(-25, 25, (2, 2))
            for center, color in zip(centers, colors.values(), strict=True):
                cv2.circle(pixels, center.tolist(), 35, color, -1)
            images.append(pixels)
            boxes.append(np.hstack([centers - 35, centers + 36]))
        return dataset_from_memory(images, boxes, [list(colors)] * count)

    detector = Detector.pretrained(overrides=["learn.tokens=80", "learn.effort=0.15"])
    detector.learn(make_disk_dataset(3, seed=0))

    assert detector.evaluate(make_disk_dataset(8, seed=1)).ap50 > 95


def test_fast_preset_learns_from_default_heads_with_fewer_tokens(make_dataset, tmp_path):
    settings = compose_settings("default")
    default_scale = choose_scale(make_dataset(3), settings.learn, base_tokens=settings.train.tokens)
    fast = Detector.pretrained("fast", overrides=["learn.effort=0.05"])
    fast.learn(make_dataset(3))
    fast.save(tmp_path / "model")

    fast = Detector.load(tmp_path / "model")
    assert fast.model.settings.preset == "fast"
    assert fast.model.scale.tokens == pytest.approx(default_scale.tokens * 0.47, abs=1)
    assert fast.evaluate(make_dataset(4, seed=1)).ap50 > 70
