"""The base-and-novel experiments, run through the Hydra tools."""

from dataclasses import replace

import pytest
import torch

from detfs import Detector
from detfs.data.formats.coco import write_coco
from detfs.data.images import save_image
from detfs.errors import DatasetError
from detfs.evaluation import episodic_evaluation
from detfs.io.dataset_writer import write_dataset
from detfs.modeling.roi_heads.cosine_classifier import CosineClassifier

NOVEL_CLASSES = ["bird", "bus", "cow", "motorbike", "sofa"]


def write_voc(root, dataset, split):
    """Write `dataset` with VOC's class names. The first class is the only base class."""
    images = [
        replace(image, name=f"{root.name[3:]}{split}{index}", labels=image.labels + 3 * (index % 2))
        for index, image in enumerate(dataset.images)
    ]
    write_dataset(
        replace(dataset, images=images, classes=["car", *NOVEL_CLASSES]), root / split, "voc"
    )
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    files = [path for path in (root / split).rglob("*.*") if path.suffix != ".txt"]
    for path in files:
        path.rename(root / ("Annotations" if path.suffix == ".xml" else "JPEGImages") / path.name)
    (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(image.name for image in images))
    return [image.name for image in images]


def test_tfa_voc_experiment_reads_shot_lists_and_writes_one_table(
    run_tool, tiny_overrides, make_dataset, tmp_path
):
    devkit_directory = tmp_path / "data/VOCdevkit"
    write_voc(devkit_directory / "VOC2007", make_dataset(8, seed=1), "test")
    names_by_year = [
        write_voc(devkit_directory / year, make_dataset(4), "trainval")
        for year in ("VOC2007", "VOC2012")
    ]
    for directory, names in zip(("vocsplit", "vocsplit/seed1"), names_by_year, strict=True):
        (tmp_path / "data" / directory).mkdir()
        for label, name in enumerate(["car", *NOVEL_CLASSES]):
            (tmp_path / f"data/{directory}/box_1shot_{name}_train.txt").write_text(
                names[label // 3]
            )
    options = ["+experiment=[voc_split1,tfa_voc]", *tiny_overrides, "learn.effort=0.01", "shots=1"]
    sweep = ["--multirun", *options, "network.classifier=repmet,cosine", "seed=0,1"]

    run_tool("train_net", *options)
    run_tool("finetune_novel", *sweep)
    run_tool("eval_net", *sweep)

    output = run_tool("eval_episodes", *options, "episodes=2", "ways=2", "queries=1")

    assert [line.split()[:2] for line in output.splitlines()[-2:]] == [["1", "no"], ["1", "yes"]]
    runs_directory = tmp_path / "runs/voc_split1_tfa/default"
    assert Detector.load(
        runs_directory / "base.safetensors"
    ).model.network.classifier.shots.tolist() == [4]
    assert sorted(
        Detector.load(runs_directory / "cosine_1shot_seed1.safetensors").classes
    ) == sorted(["car", *NOVEL_CLASSES])
    (table,) = tmp_path.glob("multirun/*/*/table.txt")
    header, *rows = table.read_text().splitlines()
    assert "base AP50" in header and "novel AP50" in header
    assert [row.split()[:2] for row in rows] == [
        [f"network.classifier={name}", "2"] for name in ("repmet", "cosine")
    ]


@pytest.mark.parametrize(
    ("experiment", "dataset_name", "extra_overrides", "expected_class_counts"),
    [
        ("coco", "coco", [], range(50, 61)),
        ("imagenet_loc", "imagenet_loc", ["training.split=val"], [101]),
    ],
)
def test_experiment_trains_base_classes_on_real_samples(
    run_tool,
    tiny_overrides,
    shared_data,
    experiment,
    dataset_name,
    extra_overrides,
    expected_class_counts,
):
    run_tool(
        "train_net",
        f"+experiment={experiment}",
        f"root={shared_data / dataset_name}",
        *tiny_overrides,
        "train.epochs=1",
        "train.tokens=16",
        *extra_overrides,
    )

    class_names = Detector.load(f"runs/{experiment}/default/base.safetensors").classes
    assert len(class_names) in expected_class_counts and "person" not in class_names


def test_tfa_coco_experiment_reads_split_and_shot_lists(
    run_tool, tiny_overrides, make_dataset, tmp_path
):
    dataset, split_directory = (
        replace(make_dataset(2), classes=["apple", "kite", "bird"]),
        tmp_path / "data/cocosplit",
    )
    images = []
    for index, image in enumerate(dataset.images):
        save_image(image.source, tmp_path / f"data/coco/val2014/{index}.jpg")
        images.append(replace(image, name=f"{index}.jpg"))
    for name in ("trainvalno5k", "5k"):
        write_coco(replace(dataset, images=images), split_directory / f"datasplit/{name}.json")
    for label, name in enumerate(dataset.classes):
        shot = replace(dataset, images=[images[0].select_boxes(images[0].labels == label)])
        write_coco(shot, split_directory / f"full_box_1shot_{name}_trainval.json")
    options = [
        "+experiment=[coco,tfa_coco]",
        *tiny_overrides,
        "novel=[bird]",
        "shots=1",
        "learn.effort=0.01",
    ]

    output = [run_tool(name, *options) for name in ("train_net", "finetune_novel", "eval_net")]

    assert output[0].endswith("detects apple, kite.\n")
    assert "novel classes: AP" in output[2]


def test_evaluate_episodes_embeds_each_image_once_for_novel_classes(
    tiny_model, make_dataset, monkeypatch
):
    detector, dataset = Detector.load(tiny_model), make_dataset(12, seed=2)
    options = {"count": 4, "ways": 2, "shots": [1, 2], "queries": 3}
    with pytest.raises(DatasetError, match="0 classes"):
        detector.evaluate_episodes(dataset, **options)
    embedded_names, embed_image = [], episodic_evaluation._embed_image
    monkeypatch.setattr(
        episodic_evaluation,
        "_embed_image",
        lambda *arguments: embedded_names.append(arguments[1].name) or embed_image(*arguments),
    )

    rows = detector.evaluate_episodes(replace(dataset, classes=["a", "b", "c"]), **options)

    assert len(embedded_names) == len(set(embedded_names)) == 12
    assert [(row.shots, row.finetuned) for row in rows] == [
        (1, False),
        (1, True),
        (2, False),
        (2, True),
    ]
    assert all(10 < row.strict.value <= row.lenient.value for row in rows)
    assert rows[0].strict != rows[1].strict


def test_cosine_classifier_matches_hand_computed_score():
    classifier = CosineClassifier(dim=2, modes=2, sigma=1, margin=0.5)
    modes = torch.tensor([[[3.0, 4.0], [0.6, -0.8]]])
    classifier.set_classes(modes, torch.tensor([[True, True]]), torch.tensor([2]))
    classifier.set_background(torch.tensor([[0.0, 2.0]]))

    classifier.project_representatives()

    # The class's weight is (1, 0), so the logits are 20 * 0.8 and 20 * 0.6.
    assert classifier(torch.tensor([[0.8, 0.6]])).item() == pytest.approx(
        torch.tensor(4.0).sigmoid()
    )


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_learn_finetunes_only_last_layers_with_cosine_classifier(
    preset, tiny_overrides, tiny_resnet, make_dataset
):
    overrides = [
        *(tiny_overrides if preset == "default" else tiny_resnet),
        "network.classifier=cosine",
    ]
    detector = Detector.train(make_dataset(2), exclude=["rust"], preset=preset, overrides=overrides)
    initial_state = detector.model.network.state_dict()

    detector.learn(make_dataset(2), shots=1)

    (network,) = detector.model.networks
    changed_keys = {
        name for name, value in network.state_dict().items() if not value.equal(initial_state[name])
    }
    assert {name.rpartition(".")[0] for name in changed_keys} == {
        "",
        "classifier",
        "box_head.output",
    }
    assert network.classifier.active.sum(1).tolist() == [1, 1, 1]
    assert len(network.classifier.background) == 1
