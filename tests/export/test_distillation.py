"""Distilling the tiny model into a student with random initial weights, at a low resolution."""

import re
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

from detfs import Detector, VerdictRules, verdict
from detfs.bundle.input_scale import InputScale
from detfs.cli.main import main
from detfs.data.formats.coco import write_coco
from detfs.data.images import save_image
from detfs.errors import ConfigError, DatasetError
from detfs.export import distillation, teacher_labels
from detfs.export.onnx_runner import OnnxDetector
from detfs.modeling.backbones.resnet import IdentityBackbone
from detfs.structures import Dataset, Detections

BACKBONE = "timm/test_efficientnet"


def detect_ground_truth(dataset):
    """Returns a substitute for the teacher's prediction, which finds each image's true boxes."""
    images = {image.source.tobytes(): image for image in dataset.images}

    def detect(_, batch):
        for pixels in batch:
            image = images.get(pixels.tobytes(), dataset.images[0].select_boxes([]))
            names = [dataset.classes[label] for label in image.labels]
            scores = np.full(len(names), 0.9, np.float32)
            yield Detections(image.boxes, scores, names, classes=tuple(dataset.classes))

    return detect


@pytest.fixture(scope="module")
def directory(trained_tiny_model, tiny_backbone_directory, tmp_path_factory, make_dataset):
    """Contains images/ with labels.json, the teacher, and the student that the command wrote."""
    import timm

    directory, dataset = tmp_path_factory.mktemp("distilled"), make_dataset(6)
    paths = [directory / "images" / f"{index}.png" for index in range(len(dataset))]
    for path, image in zip(paths, dataset.images, strict=True):
        save_image(image.source, path)
    images = [replace(i, source=p, name=p.name) for i, p in zip(dataset.images, paths, strict=True)]
    write_coco(replace(dataset, images=images), directory / "images" / "labels.json")
    (directory / "images" / "truncated.png").write_bytes(paths[0].read_bytes()[:100])
    torch.manual_seed(0)
    weights = timm.create_model(BACKBONE.removeprefix("timm/")).state_dict()
    save_file(weights, directory / "model.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETFS_BACKBONE", str(tiny_backbone_directory))
        patch.setattr(teacher_labels, "_detect_objects", detect_ground_truth(dataset))
        for name, value in {"MIN_MOSAIC_SIZE": 96, "BATCH_SIZE": 4}.items():
            patch.setattr(distillation, name, value)
        teacher = Detector.load(trained_tiny_model)
        teacher.set_rules(VerdictRules(fail_on=["dent"]))
        teacher.save(directory / "teacher")
        options = ["--model", directory / "teacher", "--out", directory / "student", "--steps", 100]
        options += ["--backbone", BACKBONE, "--backbone-directory", directory]
        options += ["--set", "log_dir=null", "--set", "precision=fp32", "--device", "cpu"]
        assert main(["distill", *map(str, [directory / "images", *options])]) == 0
        yield directory


@pytest.fixture
def student(directory):
    return Detector.load(directory / "student", device="cpu", overrides=["precision=fp32"])


def test_student_detects_the_objects_that_its_teacher_found(student, directory):
    teacher = Detector.load(directory / "teacher")

    metrics = student.evaluate(directory / "images" / "labels.json")

    assert metrics.ap50 > 50
    assert (student.classes, student.rules) == (teacher.classes, teacher.rules)
    assert {row["source"] for row in student.info()["classes"].values()} == {"teacher"}
    assert student.info()["runs"][-1]["options"] == {"steps": 100, "image_count": 6}


def test_student_sends_unusable_images_to_review(student, make_dataset):
    pixels = make_dataset(1).images[0].source

    assert student.predict(pixels, unknown=True).review_reason is None
    assert verdict(student.predict(pixels // 50)).status == "review"
    assert student.model.image_statistics.embeddings.shape == (6, student.model.network.token_dim)


def test_student_can_be_calibrated_and_edited(student, directory, make_dataset, tmp_path):
    pixels = make_dataset(1).images[0].source
    student.calibrate(directory / "images" / "labels.json")
    expected = student.predict(pixels, classes=["dent"])

    student.remove_classes([name for name in student.classes if name != "dent"])
    student.save(tmp_path / "edited")

    actual = Detector.load(tmp_path / "edited", overrides=["precision=fp32"]).predict(pixels)
    assert student.info()["classes"]["dent"]["source"] == "validation" and len(actual)
    np.testing.assert_allclose(actual.boxes[0], expected.boxes[0], atol=1e-3)


def test_student_rejects_learning_and_adaptation(student, make_dataset):
    with pytest.raises(ConfigError, match="teacher"):
        student.learn(make_dataset(1))
    with pytest.raises(ConfigError, match="teacher"):
        student.adapt(make_dataset(1), source=make_dataset(1))


def test_int8_export_prints_the_ap_before_and_after(student, directory, make_dataset, capsys):
    pixels, labels_path = make_dataset(1).images[0].source, directory / "images" / "labels.json"
    options = ["--model", directory / "student", "--out", directory / "int8.onnx", "--int8"]
    options += ["--size", f"{pixels.shape[1]}x{pixels.shape[0]}", "--validation", labels_path]

    assert main(["export", *map(str, options)]) == 0

    regex_match = re.search(r"([\d.]+) in float32 and ([\d.]+) in int8", capsys.readouterr().out)
    float_ap, int8_ap = map(float, regex_match.groups())
    assert float_ap == pytest.approx(student.evaluate(labels_path).ap, abs=1)
    assert 0.7 * float_ap < int8_ap != float_ap
    graph = onnx.load(directory / "int8.onnx").graph
    assert "QuantizeLinear" in {node.op_type for node in graph.node}
    detections = OnnxDetector(directory / "int8.onnx").predict(pixels)
    assert detections.scores.min() >= student.threshold


def test_fold_batch_norms_preserves_the_output(directory):
    model = distillation.build_student(
        Detector.load(directory / "teacher", device="cpu").model, BACKBONE, str(directory)
    )
    features = IdentityBackbone()(torch.randint(256, (2, 56, 70, 3), dtype=torch.uint8))
    model.network.train().compute_feature_maps(features)  # changes the running statistics
    expected = model.network.eval().compute_feature_maps(features)

    model.network.fold_batch_norms()

    assert not any("running_mean" in key for key in model.network.state_dict())
    actual = model.network.compute_feature_maps(features)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_distill_does_not_replace_the_teacher(directory, tmp_path, capsys):
    path = shutil.copy(directory / "teacher", tmp_path)

    assert main(["distill", str(directory / "images"), "--model", path, "--out", path]) == 1

    assert "is one of the inputs" in capsys.readouterr().err
    assert (tmp_path / "teacher").read_bytes() == (directory / "teacher").read_bytes()


def test_distill_rejects_teacher_whose_checks_the_student_would_lack(directory, make_dataset):
    teacher, path = Detector.load(directory / "teacher"), directory / "images" / "0.png"
    options = {"backbone": BACKBONE, "backbone_directory": directory}
    teacher.set_thresholds({"dent": 1})
    with pytest.raises(DatasetError, match=r"finds no .*dent"):
        teacher.distill(path, **options)

    teacher.learn(good=[path, path.with_stem("1")])
    with pytest.raises(ConfigError, match="anomaly check"):
        teacher.distill(path, **options)


def test_label_supports_gives_each_support_the_score_one(tiny_model, make_dataset):
    teacher = Detector.load(tiny_model, overrides=["learn.tokens=100"])
    teacher.learn(make_dataset(1), only_new=True, finetune=False)

    images = teacher_labels.label_supports(teacher.model)

    supports = Dataset([image.select_boxes(image.scores == 1) for image in images], teacher.classes)
    assert supports.count_boxes_per_class().tolist() == [1, 1, 1]


def test_find_allowed_flips_rejects_flip_that_swaps_classes(tiny_model, make_dataset, monkeypatch):
    def detect_halves(_, batch):
        """Labels the bright object by the half of the image that it is in."""
        for pixels in batch:
            rows, columns = np.nonzero(pixels[..., 0])
            box = np.float32([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
            name = teacher.classes[int(2 * columns.mean() > pixels.shape[1])]
            yield Detections(box, np.ones(1, np.float32), [name], classes=tuple(teacher.classes))

    teacher, pixels = Detector.load(tiny_model).model, np.zeros((60, 100, 3), np.uint8)
    pixels[5:20, 10:30] = 255
    image = teacher_labels._build_labels(pixels, "", *detect_halves(None, [pixels]))
    monkeypatch.setattr(teacher_labels, "_detect_objects", detect_halves)

    assert teacher_labels.find_allowed_flips(teacher, [image]) == (False, True, False)


@pytest.mark.parametrize(
    ("scale", "side", "expected"),
    [
        (InputScale(2304), 24, InputScale(2304)),
        (InputScale(2304), 48, InputScale(576)),
        (InputScale(2304), 400, InputScale(distillation.MIN_STUDENT_TOKENS)),
        (InputScale(2304, 1.5), 32, InputScale(2304, 0.75)),
    ],
)
def test_choose_student_scale_keeps_small_objects_visible(make_dataset, scale, side, expected):
    image = make_dataset(1).images[0].select_boxes([0])
    image = replace(image, size=(672, 672), boxes=np.float32([[0, 0, side, side]]))

    assert distillation.choose_student_scale(scale, [image]) == expected
