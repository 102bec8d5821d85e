import json
from pathlib import Path

import numpy as np
import pytest
import torch

from detfs import Detector, read_dataset
from detfs.cli.main import main
from detfs.data.in_memory import dataset_from_memory
from detfs.errors import ConfigError, DatasetError
from detfs.prompts import examples as examples_module
from detfs.prompts.examples import find_examples, select_examples
from detfs.prompts.part_completion import find_whole_object
from detfs.prompts.proposals import compute_group_scores
from detfs.prompts.region_index import RegionIndex, overlaps_any
from detfs.prompts.siglip import compute_token_coverage, load_siglip
from detfs.structures import Detections


def create_index(boxes, objectness):
    count = len(boxes)
    return RegionIndex(
        [Path("a.png")],
        torch.tensor([[200, 200]]),
        torch.zeros(count, dtype=torch.long),
        torch.tensor(boxes, dtype=torch.float32),
        torch.tensor(objectness).log(),
        torch.zeros(count, 2),
        torch.zeros(count, 0),
    )


@pytest.fixture
def assign_logits(monkeypatch):
    """Makes "dent" match the even regions, "rust" the odd ones, and other names none."""

    def score_names(index, encoder, names):
        parities = torch.tensor([{"dent": 0, "rust": 1}.get(name, 2) for name in names])
        return torch.where(torch.arange(len(index.boxes))[:, None] % 2 == parities, 0.0, -12.0)

    monkeypatch.setattr(examples_module, "score_names", score_names)


def test_pool_regions_of_whole_image_equals_model_output_and_ignores_outside_tokens():
    encoder = load_siglip(torch.device("cpu"))
    tokens = torch.randn(8, 8, 16, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[0.0, 0, 160, 80], [0, 0, 40, 80]])
    coverage = compute_token_coverage(tokens, boxes, (160, 80))
    head = encoder._network.vision_model.head

    expected = torch.cat([head(part.flatten(0, 1)[None]) for part in (tokens, tokens[:, :2])])

    expected = torch.nn.functional.normalize(expected, dim=1)
    torch.testing.assert_close(encoder.pool_regions(tokens, coverage), expected)


def test_select_examples_skips_duplicates_weak_regions_and_unmatched_names():
    boxes = [[0, 0, 50, 50], [5, 5, 30, 30], *([x, 0, x + 20, 20] for x in (60, 90, 120, 150))]
    index = create_index(boxes, [0.9, 0.8, 0.7, 0.05, 0.9, 0.9])
    logits = torch.tensor([[0.0, -12, -12]] * 4 + [[-12, -9, -3], [1, -12, -12]])
    is_available = torch.tensor([True] * 5 + [False])

    regions, _ = select_examples(index, logits, 2, is_available, max_count=8)

    assert regions == [[0, 2], []]


@pytest.mark.parametrize(("objectness", "expected"), [(0.9, [0, 1]), (0.25, [])])
def test_select_examples_needs_one_distinct_object(objectness, expected):
    index = create_index([[0, 0, 50, 50], [60, 0, 90, 50]], [objectness, 0.28])

    regions, _ = select_examples(index, torch.tensor([[2.0, -12]] * 2), 1, torch.ones(2).bool(), 8)

    assert regions == [expected]


@pytest.mark.parametrize(("whole_score", "expected_index"), [(0.9, 0), (0.7, 1)])
def test_find_whole_object_replaces_only_far_weaker_part(whole_score, expected_index):
    boxes = np.float32([[0, 0, 100, 100], [10, 10, 30, 30], [200, 0, 300, 100]])
    detections = Detections(boxes, np.float32([whole_score, 0.4, 1]), ["a"] * 3)

    assert find_whole_object(boxes[1], detections).tolist() == boxes[expected_index].tolist()
    assert find_whole_object(boxes[1], detections["b"]).tolist() == boxes[1].tolist()


def test_compute_group_scores_counts_only_similar_members():
    boxes = torch.tensor([[0.0, 0, 100, 100], [0, 0, 40, 40], [50, 50, 90, 90]])
    embeddings = torch.tensor([[1.0, 0], [1, 0], [0, 1]])

    scores = compute_group_scores(boxes, torch.tensor([0.8, 0.4, 0.7]), embeddings)

    assert scores.tolist() == pytest.approx([0.5, 0, 0])


def test_learn_command_writes_unreviewed_examples_and_reports_unmatched_name(
    tiny_model, image_directory, assign_logits, capsys
):
    command = ["learn", "images", "--names", "dent, rust", "--names", "tiger", "--shots", "2"]
    command += ["--model", str(tiny_model), "--only-new", "--no-finetune", "--out", "a.safetensors"]

    assert main(command) == 0

    assert "matches 'tiger'" in capsys.readouterr().err
    assert Detector.load("a.safetensors").classes == ["dent", "rust"]
    content = json.loads(Path("a.examples.json").read_text())
    assert "model-labelled" in content["info"]["description"]
    assert [annotation["unreviewed"] for annotation in content["annotations"]] == [True] * 4
    assert not read_dataset("a.examples.json").count_boxes_per_class().any()

    del content["annotations"][0]["unreviewed"]
    Path("a.examples.json").write_text(corrected := json.dumps(content))
    assert main(command) == 1
    assert Path("a.examples.json").read_text() == corrected


def test_find_examples_avoids_labeled_objects_and_retains_them(
    tiny_model, image_directory, assign_logits
):
    model, paths = Detector.load(tiny_model).model, sorted(image_directory.iterdir())
    first = find_examples(model, paths, ["dent"], examples_per_class=1).dataset.images[0]
    labels = dataset_from_memory([first.source], [first.boxes], [["crack"]])

    examples = find_examples(model, paths, ["dent"], labels=labels, examples_per_class=3)

    supports = examples.to_supports()
    assert supports.classes == ["crack", "dent"]
    assert supports.count_boxes_per_class().tolist() == [1, 3]
    assert all(image.incomplete for image in examples.dataset.images)
    for image in examples.dataset.images:
        assert image.source != first.source or not overlaps_any(image.boxes, first.boxes).any()


def test_learn_mixes_names_sketches_and_boxes(
    tiny_model, image_directory, dataset_directory, stroke_file, assign_logits, monkeypatch
):
    def score_sketches(index, encoder, sketches, network):
        return torch.where(torch.arange(len(index.boxes)) % 2 == 1, 0.0, -12.0)

    monkeypatch.setattr(examples_module, "score_sketches", score_sketches)
    dataset_directory.write_image("a.png")
    dataset_directory.write_voc("a.xml", ("crack", 10, 10, 60, 60))
    detector = Detector.load(tiny_model)
    options = {"unlabelled": image_directory, "finetune": False, "only_new": True, "shots": 1}

    detector.learn(dataset_directory.root, names="dent", sketches={"cone": stroke_file}, **options)

    assert detector.model.get_box_counts() == {"crack": 1, "dent": 1, "cone": 1}


def test_learn_uses_boxes_of_class_whose_name_matches_nothing(
    tiny_model, dataset_directory, assign_logits, caplog
):
    dataset_directory.write_image("a.png")
    dataset_directory.write_voc("a.xml", ("crack", 10, 10, 60, 60))
    detector = Detector.load(tiny_model)

    detector.learn(dataset_directory.root, names=["crack"], finetune=False, only_new=True)

    assert detector.model.get_box_counts() == {"crack": 1}
    assert "matches 'crack'" in caplog.text


def test_learn_without_any_match_leaves_detector_unchanged(
    tiny_model, image_directory, assign_logits
):
    detector = Detector.load(tiny_model)
    model = detector.model

    with pytest.raises(DatasetError, match="no example of 'tiger'"):
        detector.learn(image_directory, names=["tiger"])
    for names in (["dent", "Dent"], ["dent", " "]):
        with pytest.raises(ConfigError, match="empty or repeated"):
            detector.learn(image_directory, names=names)

    assert detector.model is model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--names", "a"], "need images"),
        ([".", "--names", "a", "--complete"], "Omit --complete"),
        ([".", "--max-images", "3"], "--max-images needs --names"),
    ],
)
def test_learn_command_rejects_inconsistent_options(options, message, capsys):
    assert main(["learn", *options, "--out", "a.safetensors"]) == 1
    assert message in capsys.readouterr().err


def test_overlaps_any_accepts_no_boxes():
    assert overlaps_any(np.float32([[0, 0, 1, 1]]), np.zeros((0, 4))).tolist() == [False]
