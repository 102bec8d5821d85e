from importlib import import_module
from pathlib import Path

import pytest

from detfs import read_dataset

CATEGORIES = {1: "crack", 2: "spot"}


@pytest.fixture(autouse=True)
def benchmarks_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def draw_protocol(name, download, data, *options):
    arguments = [name, str(download.root), str(data), *options]
    assert import_module("draw_protocols").main(arguments) == 0
    return import_module("protocols").Protocol(data, name, data)


def write_labels(directory, path, image_directory, names):
    """Each image has one box of each class, whose left edge is the number in its name."""
    for name in names:
        directory.write_image(f"{image_directory}/{name}.png")
    boxes = [(i, id, [name, 10 * id, 9, 9]) for i, name in enumerate(names) for id in CATEGORIES]
    directory.write_coco(path, [f"{name}.png" for name in names], CATEGORIES, boxes)


def list_names(dataset):
    return {image.source.name for image in dataset.images}


def test_draw_protocols_depends_on_seed_and_holds_out_validation(dataset_directory, tmp_path):
    write_labels(dataset_directory, "labels.json", ".", range(40))

    first, repeated, other = (
        draw_protocol("parts", dataset_directory, tmp_path / name, "--seed", seed)
        for name, seed in (("first", "0"), ("repeated", "0"), ("other", "1"))
    )

    supports, validation = first.read_supports(seed=1, shots=5), first.read_labels("val")
    assert supports.count_boxes_per_class().tolist() == [5, 5]
    assert not any(image.ignored.any() for image in supports.images)
    assert validation.count_boxes_per_class().tolist() == [20, 20]
    assert list_names(validation).isdisjoint(list_names(first.read_split("train")))
    texts = [run.get_labels_path("5shot_seed1").read_text() for run in (first, repeated, other)]
    assert texts[0] == texts[1] != texts[2]


def test_draw_protocols_uses_cdfsod_supports_for_seed_zero(
    dataset_directory, tmp_path, flatten_dataset
):
    write_labels(dataset_directory, "annotations/train.json", "train", range(12))
    write_labels(dataset_directory, "annotations/test.json", "test", range(20, 23))
    for shots in (1, 5, 10):
        names = range(12 - shots, 12)
        write_labels(dataset_directory, f"annotations/{shots}_shot.json", "train", names)

    protocol = draw_protocol("neudet", dataset_directory, tmp_path / "data")

    expected = read_dataset(dataset_directory / "annotations/5_shot.json")
    assert flatten_dataset(protocol.read_supports(seed=0, shots=5)) == flatten_dataset(expected)
    assert list_names(protocol.read_labels("val")) == {"20.png", "21.png", "22.png"}


def test_draw_protocols_reads_deeppcb_and_keeps_existing_output(
    dataset_directory, tmp_path, flatten_dataset
):
    for split, indices in {"trainval": range(10), "test": [10]}.items():
        for index in indices:
            for kind in ("test", "temp"):
                dataset_directory.write_image(f"PCBData/g/1/{index}_{kind}.jpg", (640, 640))
            dataset_directory.write_text(f"PCBData/g/1_not/{index}.txt", "5 6 30 40 3\n")
        lines = "".join(f"g/1/{index}.jpg g/1_not/{index}.txt\n" for index in indices)
        dataset_directory.write_text(f"PCBData/{split}.txt", lines)

    protocol = draw_protocol("pcb", dataset_directory, tmp_path / "data")

    assert flatten_dataset(protocol.read_labels("val")) == [
        ("10_test.jpg", "mousebite", 5, 6, 30, 40)
    ]
    assert len(list((protocol.image_directory / "good").glob("*_temp.jpg"))) == 10
    arguments = ["pcb", str(dataset_directory.root), str(tmp_path / "data")]
    assert import_module("draw_protocols").main(arguments) == 1
