"""Draw a set's evaluation protocol from its public download, into the benchmarks' DATA directory.

DOWNLOAD is a dataset in any format that detfs reads, a set of CD-FSOD (whose own supports become
those of seed 0), or the DeepPCB repository. data/README.md says where each set comes from.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from detfs import read_dataset
from detfs.cli.main import run_with_error_handling
from detfs.data.merging import remap_classes
from detfs.data.sampling import (
    drop_empty_classes,
    sample_shots,
    select_classes,
    subsample_dataset,
)
from detfs.errors import DatasetError, OutputError
from detfs.io.dataset_writer import write_dataset
from detfs.structures import Dataset, LabeledImage

SHOT_COUNTS = (1, 5, 10)
SUPPORT_SEEDS = (0, 1, 2)
ADAPTATION_IMAGES, ADAPTATION_BOXES = 8, 3
GOOD_IMAGE_COUNT = 30
DEEPPCB_CLASSES = ["open", "short", "mousebite", "spur", "copper", "pin-hole"]  # the ids 1 to 6
DEEPPCB_SIZE = (640, 640)
STRAWBERRY_DISEASES = (
    *("Angular_LeafSpot", "Blossom_Blight", "Gray_Mold", "Leaf_Spot"),
    *("Powdery_Mildew_Fruit", "Powdery_Mildew_Leaf"),
)


@dataclass(frozen=True)
class SetDefinition:
    train_count: int | None = None  # images; None is all
    val_count: int | None = None
    val_split: str | None = None  # by default the download's held-out split
    format: str | None = None  # for a download that has its labels in several
    # The classes of each protocol, by its name. By default, one protocol has them all.
    protocols: dict[str, Sequence[str]] = field(default_factory=dict)
    is_adaptation: bool = False


SETS = {
    "neudet": SetDefinition(240, 300),
    "bccd": SetDefinition(100, 72, "test", "voc"),
    "aquarium": SetDefinition(130, 127, "valid"),
    "pcb": SetDefinition(70, 120),
    "uodd": SetDefinition(80, 120),
    "fabric-defects": SetDefinition(48, 72),
    "leaf-diseases": SetDefinition(
        58, 89, protocols={"leaf-diseases": [f"Strawberry_{name}" for name in STRAWBERRY_DISEASES]}
    ),
    "log-ends": SetDefinition(20, 30),
    "voc07": SetDefinition(
        1500,
        700,
        "val",
        protocols={
            "voc07_split1": ["bird", "bus", "cow", "motorbike", "sofa"],
            "voc07_split2": ["aeroplane", "bottle", "cow", "horse", "sofa"],
            "voc07_split3": ["boat", "cat", "motorbike", "sheep", "sofa"],
        },
    ),
    "fog": SetDefinition(
        58, 120, format="voc", protocols={"fog": ["car", "bus", "person"]}, is_adaptation=True
    ),
}


@dataclass(frozen=True)
class Download:
    train: Dataset
    val: Dataset | None  # None if the download has no splits
    published_supports: dict[int, Dataset] = field(default_factory=dict)  # by shot count
    good_images: Sequence[Path] = ()


def read_download(root: Path, definition: SetDefinition) -> Download:
    if (root / "annotations" / "1_shot.json").is_file():
        return read_cdfsod(root)
    if (root / "PCBData").is_dir():
        train, val = (read_deeppcb(root / "PCBData", split) for split in ("trainval", "test"))
        templates = [
            Path(str(i.source).removesuffix("test.jpg") + "temp.jpg") for i in train.images
        ]
        return Download(train, val, good_images=templates)
    read_split = partial(read_dataset, root, format=definition.format)
    train = sort_images(read_split(split=definition.val_split and "train", purpose="train"))
    val = sort_images(read_split(split=definition.val_split, purpose="eval"))
    has_splits = get_sources(train).isdisjoint(get_sources(val))
    return Download(train, val if has_splits else None)


def read_cdfsod(root: Path) -> Download:
    def read_labels(stem: str, split: str) -> Dataset:
        return sort_images(read_dataset(root / "annotations" / f"{stem}.json", images=root / split))

    supports = {shots: read_labels(f"{shots}_shot", "train") for shots in SHOT_COUNTS}
    return Download(read_labels("train", "train"), read_labels("test", "test"), supports)


def read_deeppcb(root: Path, split: str) -> Dataset:
    """Each line of the list has an image and its label file, whose rows are x1 y1 x2 y2 class."""
    images = []
    try:
        for line in filter(str.strip, (root / f"{split}.txt").read_text().splitlines()):
            image_name, label_name = line.split()
            source = root / f"{image_name.removesuffix('.jpg')}_test.jpg"
            rows = np.loadtxt(root / label_name, np.int64, ndmin=2).reshape(-1, 5)
            boxes, labels = rows[:, :4].astype(np.float32), rows[:, 4] - 1
            if not np.isin(labels, range(len(DEEPPCB_CLASSES))).all():
                raise ValueError(f"{label_name} has a class outside 1 to 6")
            ignored = np.zeros(len(rows), np.bool_)
            images.append(LabeledImage(source, source.name, DEEPPCB_SIZE, boxes, labels, ignored))
    except ValueError as error:
        raise DatasetError(f"{root} is not as DeepPCB publishes it: {error}.") from error
    return sort_images(Dataset(images, DEEPPCB_CLASSES, origin=str(root / f"{split}.txt")))


def get_sources(*datasets: Dataset) -> set[object]:
    return {image.source for dataset in datasets for image in dataset.images}


def sort_images(dataset: Dataset) -> Dataset:
    return replace(dataset, images=sorted(dataset.images, key=lambda image: str(image.source)))


def sample_images(
    dataset: Dataset, count: int | None, required: Sequence[Dataset], rng: np.random.Generator
) -> Dataset:
    """Sample `count` images, which include those of `required` even if these are more."""
    sources = get_sources(*required)
    shuffled = [dataset.images[index] for index in rng.permutation(len(dataset.images))]
    shuffled.sort(key=lambda image: image.source not in sources)
    return sort_images(replace(dataset, images=shuffled[: count and max(count, len(sources))]))


def select_protocol_classes(dataset: Dataset, classes: Sequence[str] | None) -> Dataset:
    return drop_empty_classes(select_classes(dataset, classes, None, removes_boxes=True))


def draw_supports(
    pool: Dataset, definition: SetDefinition, seed: int
) -> Iterator[tuple[str, Dataset]]:
    """Yield each support file's stem and labels. Its images' other objects are left unlabeled."""
    for support_seed in SUPPORT_SEEDS:
        rng = np.random.default_rng([seed, support_seed])
        if definition.is_adaptation:
            labeled = replace(pool, images=[image for image in pool.images if len(image.boxes)])
            supports = subsample_dataset(labeled, ADAPTATION_IMAGES, ADAPTATION_BOXES, rng)
            yield f"{ADAPTATION_IMAGES}images_seed{support_seed}", supports
            continue
        for shots in SHOT_COUNTS:
            images = [i.select_boxes(~i.ignored) for i in sample_shots(pool, shots, rng).images]
            yield f"{shots}shot_seed{support_seed}", replace(pool, images=images)


def copy_split(dataset: Dataset, directory: Path) -> tuple[Dataset, dict[object, LabeledImage]]:
    """Return the copy of `dataset` in `directory`, and the copy of each image by its source."""
    write_dataset(dataset, directory, copy_images=True, retain_unlabeled=True)
    copy = read_dataset(directory)
    sources = (image.source for image in dataset.images)
    return copy, dict(zip(sources, sorted(copy.images, key=lambda i: int(i.id or 0)), strict=True))


def draw_protocols(name: str, root: Path, data: Path, *, seed: int, is_full: bool) -> None:
    definition, rng = SETS.get(name, SetDefinition()), np.random.default_rng(seed)
    protocols: dict[str, Sequence[str] | None] = {**definition.protocols} or {name: None}
    for directory in (data / name, *(data / "protocols" / protocol for protocol in protocols)):
        if directory.exists():
            raise OutputError(f"{directory} exists. Remove it, or pass another DATA directory.")
    download = read_download(root, definition)
    required = list(download.published_supports.values())
    if not definition.is_adaptation:  # The sample must have enough boxes of every class.
        pools = (select_protocol_classes(download.train, names) for names in protocols.values())
        required += [sample_shots(pool, max(SHOT_COUNTS), rng) for pool in pools]
    train_count, val_count = definition.train_count, definition.val_count
    if is_full:
        train_count = val_count = None
    if download.val is None:  # Validation needs some of the images.
        ratio = (definition.val_count or 1) / (definition.train_count or 1)
        max_count = round(len(download.train) / (1 + ratio))
        train_count = min(train_count or max_count, max_count)
    train_sample = sample_images(download.train, train_count, required, rng)
    sources, held_out = get_sources(train_sample), download.val or download.train
    held_out = replace(held_out, images=[i for i in held_out.images if i.source not in sources])
    if not held_out.images:
        raise DatasetError(f"{root} has no images left for validation. Pass a larger dataset.")
    train, copies = copy_split(train_sample, data / name / "train")
    val, _ = copy_split(sample_images(held_out, val_count, [], rng), data / name / "val")
    for index in rng.permutation(len(download.good_images))[:GOOD_IMAGE_COUNT]:
        (good_directory := data / name / "good").mkdir(exist_ok=True)
        shutil.copy(download.good_images[int(index)], good_directory)

    for protocol, classes in protocols.items():
        pool = select_protocol_classes(train, classes)
        files = dict(draw_supports(pool, definition, seed))
        for shots, supports in download.published_supports.items():
            images = [replace(i, source=copies[i.source].source) for i in supports.images]
            files[f"{shots}shot_seed0"] = replace(supports, images=images)
        files["val"] = select_classes(
            remap_classes(val, pool.classes), pool.classes, None, removes_boxes=True
        )
        for stem, dataset in files.items():
            write_dataset(dataset, data / "protocols" / protocol / f"{stem}.json")
        print(
            f"Wrote {data / 'protocols' / protocol}: {len(files) - 1} support files from "
            f"{len(train)} images, and {len(val)} validation images."
        )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", metavar="SET", help=f"{', '.join(SETS)}, or a name for another set")
    parser.add_argument("download", type=Path, metavar="DOWNLOAD", help="the unpacked download")
    parser.add_argument("data", type=Path, metavar="DATA", help="the directory to write to")
    parser.add_argument("--seed", type=int, default=0, help="for every draw (default: 0)")
    parser.add_argument("--full", action="store_true", help="use all images, and not a sample")
    arguments = parser.parse_args(argv)
    if arguments.seed < 0 or not arguments.name.replace("-", "").isalnum():
        parser.error("--seed must be >= 0, and SET may have only letters, digits and hyphens")

    def run() -> int:
        options = {"seed": arguments.seed, "is_full": arguments.full}
        draw_protocols(arguments.name, arguments.download, arguments.data, **options)
        return 0

    return run_with_error_handling(run)


if __name__ == "__main__":
    sys.exit(main())
