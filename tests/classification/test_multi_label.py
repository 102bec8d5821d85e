import csv

import numpy as np
import pytest
import torch

from detfs import Classifier, dataset_from_memory
from detfs.classification.laso import LaSO
from detfs.classification.multi_label import compute_retrieval_scores
from detfs.cli.main import main
from detfs.data.images import save_image
from detfs.errors import ConfigError, DatasetError, ModelError
from detfs.io.dataset_writer import write_dataset
from detfs.multi_label_classifier import MultiLabelClassifier

COLORS = {
    "red": (220, 30, 30),
    "green": (30, 220, 30),
    "blue": (30, 30, 220),
    "yellow": (220, 220, 30),
    "cyan": (30, 220, 220),
}
BASE_CLASSES, NOVEL_CLASSES = ["red", "green", "blue"], ["yellow", "cyan"]
OVERRIDES = ["classify.side=84", "classify.steps=10", "precision=fp32"]


def render_squares(names, rng):
    """An image with a square of each color in `names`, in random quadrants, and their boxes."""
    pixels, boxes = rng.integers(110, 130, (84, 84, 3), dtype=np.uint8), []
    for name, quadrant in zip(names, rng.permutation(4), strict=False):
        top, left = 42 * np.array(divmod(quadrant, 2))
        pixels[top : top + 42, left : left + 42] = COLORS[name]
        boxes.append([left, top, left + 42, top + 42])
    return pixels, np.reshape(boxes, (-1, 4))


def generate_squares(label_sets, seed=0):
    rng = np.random.default_rng(seed)
    images, boxes = zip(*(render_squares(names, rng) for names in label_sets), strict=True)
    return dataset_from_memory(list(images), list(boxes), label_sets)


def list_subsets(names):
    return [[n for i, n in enumerate(names) if mask >> i & 1] for mask in range(2 ** len(names))]


def get_pixels(dataset):
    return [image.source for image in dataset.images]


def iter_color_features(model, images, **_):
    """One channel for each color. A random backbone's features do not compose by label set."""
    for pixels in images:
        features = torch.zeros(2 * model.encoder.dim)
        features[: len(COLORS)] = torch.tensor(
            [(pixels == c).all(2).any() for c in COLORS.values()]
        )
        yield 10 * features


@pytest.fixture
def classifier(tiny_model, monkeypatch):
    for module in ("detfs.classification.multi_label_samples", "detfs.multi_label_classifier"):
        monkeypatch.setattr(f"{module}.iter_image_features", iter_color_features)
    classifier = MultiLabelClassifier.load(tiny_model, overrides=OVERRIDES)
    classifier.train(generate_squares(2 * list_subsets(BASE_CLASSES)))
    return classifier


def test_learn_predicts_label_combination_that_no_support_has(classifier, tmp_path):
    classifier.learn(generate_squares([["yellow"], ["cyan"], []] * 3), shots=2)
    classifier.save(tmp_path / "laso")
    label_sets = list_subsets(NOVEL_CLASSES)
    queries = get_pixels(generate_squares(label_sets, seed=1))

    results = list(
        MultiLabelClassifier.load(tmp_path / "laso", overrides=OVERRIDES).stream(queries)
    )

    assert [set(result.labels) for result in results] == list(map(set, label_sets))
    assert results == list(classifier.stream(queries))
    with pytest.raises(ModelError, match="--multi-label"):
        Classifier.load(tmp_path / "laso").predict(queries[0])


@pytest.mark.parametrize(
    ("operation", "expected"),
    [("union", BASE_CLASSES), ("intersection", ["green"]), ("subtraction", ["red"])],
)
def test_retrieve_ranks_result_of_set_operation_first(classifier, operation, expected):
    label_sets = list_subsets(BASE_CLASSES)[1:]
    gallery = get_pixels(generate_squares(label_sets, seed=1))
    pair = get_pixels(generate_squares([["red", "green"], ["green", "blue"]], seed=2))

    best, second = classifier.retrieve(gallery, operation, *pair, count=2)

    assert label_sets[best.index] == expected and best.score >= second.score


def test_compute_retrieval_scores_compares_rectified_features_with_union():
    laso = LaSO(dim=3, class_count=2, width=4).eval()  # Untrained, its union is the sum.
    laso.median.fill_(1)
    pair = torch.tensor([[4.0, 0, 0], [0, 5, 1]])

    scores = compute_retrieval_scores(laso, "union", pair, torch.tensor([[4.0, 5, 0], [2, 0, 0]]))

    assert scores == pytest.approx([1, 0.6])


def test_multi_label_classifier_rejects_invalid_input(tiny_model):
    classifier, dataset = MultiLabelClassifier.load(tiny_model), generate_squares([["red"]] * 2)
    pixels = dataset.images[0].source

    with pytest.raises(DatasetError, match=r"Every support image .* has .?red"):
        classifier.learn(dataset)
    with pytest.raises(DatasetError, match="at least 2 classes"):
        classifier.train(dataset)
    with pytest.raises(ModelError, match="no multi-label classes"):
        classifier.predict(pixels)
    with pytest.raises(ModelError, match="needs LaSO's networks"):
        classifier.retrieve([pixels], "union", pixels, pixels)
    with pytest.raises(ConfigError, match="Invalid operation='xor'"):
        classifier.retrieve([pixels], "xor", pixels, pixels)


def test_commands_train_classify_and_retrieve(tiny_model, run_tool, tmp_path, capsys):
    label_sets = [*list_subsets(BASE_CLASSES)[1:], *list_subsets(NOVEL_CLASSES)[1:]]
    for split, seed in (("train", 0), ("val", 1)):
        write_dataset(generate_squares(label_sets, seed), tmp_path / "data" / split, "voc")
    write_dataset(generate_squares(2 * [["yellow"], ["cyan"]]), tmp_path / "novel", "voc")
    for names in label_sets:
        pixels, _ = render_squares(names, np.random.default_rng(3))
        save_image(pixels, tmp_path / "queries" / f"{'_'.join(names)}.png")
    (tmp_path / "queries" / "corrupt.png").write_bytes(b"not an image")
    options = "data=data", "novel=[yellow,cyan]", *OVERRIDES

    def read_rows(command):
        assert main([*command.split(), "--model", "laso", "--out", "out.csv"]) != 0  # corrupt.png
        with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    run_tool("train_laso", *options, f"model={tiny_model}", "out=laso")
    scores = run_tool("eval_laso", *options, "model=laso", "shots=1", "draws=1")
    rows = read_rows("classify queries --support novel --multi-label")
    matches = read_rows(
        "retrieve queries --difference queries/red_green.png queries/green_blue.png"
    )

    assert "learned union" in scores
    classifier = MultiLabelClassifier.load("laso")
    classifier.learn("novel", seed=0)
    paths = [row["picture"] for row in rows]
    expected = list(classifier.stream(paths))
    assert len(rows) == 10
    assert [row["labels"] for row in rows] == ["; ".join(result.labels) for result in expected]
    assert [float(row["p(cyan)"]) for row in rows] == pytest.approx(
        [result.probabilities["cyan"] for result in expected], abs=0.01
    )
    pair = "queries/red_green.png", "queries/green_blue.png"
    gallery = [path for path in paths if path not in pair]
    assert [row["picture"] for row in matches] == [
        match.path.as_posix() for match in classifier.retrieve(gallery, "subtraction", *pair)
    ]
    with pytest.raises(SystemExit):
        run_tool("eval_laso", "data=data", "novel=[red,cyan]", "model=laso")
    assert "was trained on these classes" in capsys.readouterr().err
