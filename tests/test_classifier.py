import csv
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from detfs import Classifier, Detector
from detfs.bundle import tensor_file
from detfs.classification.samples import iter_crops
from detfs.cli.main import main
from detfs.data.images import save_image
from detfs.data.sampling import exclude_classes
from detfs.errors import DatasetError, ModelError
from detfs.io.dataset_writer import write_dataset

CLASS_NAMES = ["=dent", "rust", "scratch"]


def run_cli(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture
def crop_directory(make_dataset, tmp_path):
    """Crops of defects, as supports in support/CLASS/ and as queries in the top directory."""
    for index, image in enumerate(make_dataset(5).images):
        for label, crop in zip(image.labels, iter_crops(image, 64), strict=True):
            name = CLASS_NAMES[label]
            relative_path = f"support/{name}/{index}.png" if index < 3 else f"{name}{index}.png"
            save_image(crop, tmp_path / relative_path)
    return tmp_path


@pytest.mark.usefixtures("real_backbone")
def test_classify_labels_crops_and_returns_unknown_for_noise(crop_directory):
    save_image(
        np.random.default_rng(0).integers(256, size=(80, 80, 3), dtype="u1"),
        crop_directory / "noise.png",
    )
    queries, output_path, model = (
        sorted(crop_directory.glob("*.png")),
        crop_directory / "out.csv",
        crop_directory / "model",
    )

    assert (
        run_cli(
            "classify",
            *queries,
            "--support",
            crop_directory / "support",
            "--out",
            output_path,
            "--save",
            model,
            "--set=classify.side=112",
        )
        == 0
    )
    first_output = output_path.read_text("utf-8-sig")
    assert run_cli("classify", *queries, "--model", model, "--out", output_path) == 0

    rows = list(csv.DictReader(first_output.splitlines()))
    expected_labels = ["'=dent", "'=dent", "unknown", "rust", "rust", "scratch", "scratch"]
    assert [row["label"] for row in rows] == expected_labels
    assert rows[0]["picture"] == "'=dent3.png" and float(rows[0]["confidence"]) > 0.8
    assert output_path.read_text("utf-8-sig") == first_output
    with pytest.raises(ModelError, match="is a classifier"):
        Detector.load(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shots", 4], "too few images for 4 shots: '=dent' has 3 images"),
        (["--method", "relation"], "'relation' needs training"),
        (["--method", "forest"], "Choose from nearest"),
        ([], "empty has no images"),
    ],
)
def test_classify_reports_cause_of_invalid_input(
    tiny_model, crop_directory, capsys, options, message
):
    if not options:
        (crop_directory / "support" / "empty").mkdir()
    common_arguments = (
        "--support",
        crop_directory / "support",
        "--model",
        tiny_model,
        "--out",
        crop_directory / "out.csv",
    )

    assert run_cli("classify", crop_directory / "rust3.png", *common_arguments, *options) == 1

    assert message in capsys.readouterr().err and not (crop_directory / "out.csv").exists()


def test_learn_appends_box_crops_to_existing_supports(tiny_model, make_dataset):
    classifier = Classifier.load(tiny_model, "nearest", overrides=["classify.side=56"])
    dataset = make_dataset(2)

    classifier.learn(exclude_classes(dataset, ["dent"]))
    classifier.learn(dataset, shots=1)

    assert classifier.classes == ["rust", "scratch", "dent"]
    assert classifier.model.support_labels.bincount().tolist() == [3, 3, 1]
    assert classifier.predict(next(iter_crops(dataset.images[0], 56))).label == "scratch"


def test_train_classifier_improves_conv4_accuracy_on_unseen_classes(run_tool, capsys):
    rng = np.random.default_rng(0)
    for index in range(30):
        strokes = rng.integers(4, 28, (4, 2))
        for copy_index in range(6):
            canvas = np.full((32, 32, 3), rng.integers(0, 120, 3), np.uint8)
            cv2.polylines(canvas, [strokes + rng.integers(-1, 2, (4, 2))], False, (255,) * 3, 2)
            save_image(
                canvas,
                Path("data", "train" if index < 24 else "test", str(index), f"{copy_index}.png"),
            )
    common_arguments = "+experiment=mini_imagenet", "root=data", "classify.side=32", "device=cpu"

    def train_and_evaluate(*training_overrides):
        run_tool(
            "train_classifier",
            *common_arguments,
            "classify.ways=8",
            "classify.shots=[1]",
            *training_overrides,
        )
        output = run_tool(
            "eval_classifier", *common_arguments, "shots=1", "queries=5", "episodes=50"
        )
        return float(output.splitlines()[-1].split()[1])

    assert train_and_evaluate(
        "classify.steps=1", "classify.learning_rate=0"
    ) + 8 < train_and_evaluate("classify.steps=60")
    with pytest.raises(SystemExit):
        run_tool("eval_classifier", *common_arguments, "split=train")
    assert "was trained on these classes" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["egnn", "graph-prototypes"])
def test_stream_lowers_scores_with_saved_egnn_refiner(
    method, tiny_model, make_dataset, make_single_defect_dataset, tmp_path
):
    overrides = [
        "classify.side=28",
        "classify.ways=3",
        "classify.shots=[1]",
        "classify.queries=2",
        "classify.steps=3",
    ]
    classifier = Classifier.load(tiny_model, method, overrides=overrides)
    classifier.train(make_dataset(8))
    classifier.save(egnn_path := tmp_path / "egnn")
    detector = Detector.load(tiny_model, overrides=["learn.tokens=100"])
    detector.learn(make_single_defect_dataset(9), only_new=True, finetune=False)
    images = [image.source for image in make_single_defect_dataset(24, seed=1).images]

    unrefined_total, refined_total = (
        sum(
            detections.scores.sum()
            for detections in detector.stream(images, threshold=0, refine=refiner)
        )
        for refiner in (None, egnn_path)
    )

    assert 0 < refined_total < unrefined_total
    assert Classifier.load(egnn_path, f"{method}-transductive").model.is_method_trained
    assert not Classifier.load(egnn_path, "maml").model.is_method_trained
    with pytest.raises(ModelError, match="not an EGNN"):
        detector.stream(images, refine=tiny_model)


def test_evaluate_episodes_rejects_group_that_matches_no_image(tiny_model, crop_directory):
    with pytest.raises(DatasetError, match="does not match the name of 9 images"):
        Classifier.load(tiny_model).evaluate_episodes(
            crop_directory / "support", ways=2, group=r"lot\d"
        )


@pytest.mark.usefixtures("real_backbone")
def test_eval_laso_and_all_way_evaluation_accept_detection_dataset(run_tool, make_dataset):
    def erase_objects(dataset, sample_keep_mask):
        rng = np.random.default_rng(len(dataset.images))
        for index, image in enumerate(dataset.images):
            dataset.images[index] = image.select_boxes(keep_mask := sample_keep_mask(rng))
            for left, top, right, bottom in image.boxes[~keep_mask].astype(int):
                image.source[top:bottom, left:right] = 140
        return dataset

    for split, count in (("train", 24), ("val", 16)):
        write_dataset(
            erase_objects(make_dataset(count, count), lambda rng: rng.random(3) < 0.5),
            Path("mixed", split),
            "voc",
        )
    write_dataset(
        erase_objects(make_dataset(18), lambda rng: np.arange(3) == rng.integers(3)),
        Path("single"),
        "voc",
    )
    overrides = "classify.side=112", "classify.steps=20", "draws=2"

    output = run_tool("eval_laso", "data=mixed", "novel=[dent,rust]", "shots=2", *overrides)
    output += run_tool("eval_classifier", "data=single", "all_way=true", *overrides)

    rows = {line.split("  ")[0]: line.split() for line in output.splitlines() if line}
    assert float(rows["learned union"][2]) > 70 and float(rows["localised"][1]) > 50
    assert {"mixup", "analytic subtraction", "covariance"} < rows.keys()


def test_load_reads_tensors_of_detector_file_once(tiny_model, monkeypatch):
    read_tensor_file = Mock(wraps=tensor_file.read_tensor_file)
    monkeypatch.setattr(tensor_file, "read_tensor_file", read_tensor_file)

    Classifier.load(tiny_model)

    read_tensor_file.assert_called_once_with(tiny_model)


def test_egnn_experiment_trains_semi_supervised_wide_encoder_and_reloads_it(run_tool):
    rng = np.random.default_rng(0)
    for index, copy_index in np.ndindex(6, 3):
        directory = Path("data", "train" if index < 3 else "test", str(index))
        save_image(
            rng.integers(256, size=(16, 16, 3), dtype=np.uint8), directory / f"{copy_index}.png"
        )
    options = "+experiment=egnn", "root=data", "classify.side=16", "device=cpu"
    episode_options = "classify.ways=3", "classify.shots=[2]", "classify.labeled_fraction=0.5"
    schedule_options = "classify.episodes=2", "classify.steps=3", "classify.halving_steps=1"

    run_tool("train_classifier", *options, *episode_options, *schedule_options)
    output = run_tool("eval_classifier", *options, "ways=2", "shots=1", "queries=2", "episodes=2")

    model = Classifier.load("runs/mini_imagenet/egnn_seed0.safetensors").model
    assert (model.method_name, model.encoder.dim) == ("egnn", 128) and "1-shot" in output
    assert model.method.layers[0].edge_network[1].num_batches_tracked == 3
