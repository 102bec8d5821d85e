"""The fixed evaluation protocols, and the options that the benchmarks have in common.

DATA contains each dataset's images in DATA/SET, and the COCO files
protocols/SET/{K}shot_seed{S}.json and protocols/SET/val.json. A voc07_split set starts from a base
model that has not seen its novel classes. Every other set starts from the shipped heads.
"""

import argparse
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from processes import measure_process
from tables import Table

from detfs import Detector, read_dataset
from detfs.bundle.model import Model
from detfs.data.cache import FeatureCache
from detfs.data.pixels import Pixels
from detfs.data.sampling import exclude_classes
from detfs.evaluation.metrics import Metrics
from detfs.modeling.backbones.frozen_vit import Features
from detfs.structures import Dataset

DOMAIN_SETS = (
    *("neudet", "bccd", "aquarium", "pcb"),
    *("uodd", "fabric-defects", "leaf-diseases", "log-ends"),
)
AP_RULE = "coco"


@dataclass(frozen=True)
class Protocol:
    data_directory: Path
    name: str
    work_directory: Path
    class_names: tuple[str, ...] = ()  # the CLASS list of a case; each benchmark defines its use

    @classmethod
    def from_case(cls, case: str, arguments: argparse.Namespace) -> Protocol:
        """Parse `SET` or `SET:CLASS,CLASS`."""
        name, _, class_list = case.partition(":")
        return cls(arguments.data, name, arguments.work, tuple(filter(None, class_list.split(","))))

    def __str__(self) -> str:
        return f"{self.name}: {', '.join(self.class_names)}" if self.class_names else self.name

    @property
    def image_directory(self) -> Path:
        return self.data_directory / self.name.split("_")[0]

    @property
    def has_base_model(self) -> bool:
        return self.name.startswith("voc07_split")

    @property
    def class_maps_override(self) -> str:
        """Of VOC's novel classes, only those of split 1 are new to the shipped class-map heads."""
        return f"learn.class_maps={self.name == 'voc07_split1'}"

    def get_labels_path(self, stem: str) -> Path:
        return self.data_directory / "protocols" / self.name / f"{stem}.json"

    def read_labels(self, stem: str, rename: Mapping[str, str] | None = None) -> Dataset:
        return read_dataset(
            self.get_labels_path(stem), images=self.image_directory, rename=rename or {}
        )

    def read_supports(self, seed: int, shots: int = 10) -> Dataset:
        return self.read_labels(f"{shots}shot_seed{seed}")

    def read_split(self, split: str) -> Dataset:
        """Read a split from the dataset's original labels, with all its classes."""
        return read_dataset(self.image_directory, split=split)

    def ensure_base_model(self, preset: str = "default", device: str | None = None) -> Path:
        """Return the base model's path, and train it first if it does not exist.

        A voc07_split model excludes the novel classes. Any other has all classes of its set.
        """
        path = self.work_directory / f"{self.name}_{preset}_base.safetensors"
        if not path.exists():
            options = ["--preset", preset, *(["--device", device] if device else [])]
            if self.has_base_model:
                options += ["--exclude", ",".join(self.read_labels("val").classes)]
            usage = measure_process(
                "-m", "detfs", "train", self.image_directory, "--out", path, *options
            )
            print(f"Trained {path}: {usage}", file=sys.stderr)
        return path

    def load_initial_detector(self, overrides: Sequence[str] = ()) -> Detector:
        if self.has_base_model:
            overrides = [self.class_maps_override, *overrides]
            return Detector.load(self.ensure_base_model(), overrides=overrides)
        return Detector.pretrained(overrides=overrides)

    def learn_detector(self, supports: Dataset, seed: int, **options: Any) -> Detector:
        detector = self.load_initial_detector()
        detector.learn(supports, seed=seed, only_new=True, **options)
        return detector


def evaluate_detector(detector: Detector, ground_truth: Dataset, **options: Any) -> Metrics:
    return detector.evaluate(ground_truth, rule=AP_RULE, **options)


def select_classes(
    dataset: Dataset, class_names: Collection[str], *, keep_empty_images: bool = False
) -> Dataset:
    """Keep the boxes of `class_names`. Objects of other classes become unlabeled."""
    labels = [dataset.classes.index(name) for name in class_names]
    images = [image.select_boxes(np.isin(image.labels, labels)) for image in dataset.images]
    images = [image for image in images if keep_empty_images or len(image.boxes)]
    other_names = [name for name in dataset.classes if name not in class_names]
    return exclude_classes(replace(dataset, images=images), other_names)


@contextmanager
def cache_features(work_directory: Path) -> Iterator[None]:
    """Cache backbone features on disk across models, on the CPU. A GPU recomputes them."""
    cache = FeatureCache(directory=work_directory / "features", max_bytes=20 * 10**9)
    extract_features = Model.extract_features

    def extract_cached_features(model: Model, *images: Pixels) -> Features:
        is_cpu = model.runtime.device.type == "cpu"
        return extract_features(replace(model, cache=cache) if is_cpu else model, *images)

    with mock.patch.object(Model, "extract_features", extract_cached_features):
        yield


def build_parser(
    description: str | None,
    *,
    tables: Collection[str] = (),
    cases: Sequence[str] = (),
    has_seeds: bool = True,
) -> argparse.ArgumentParser:
    """Build a parser for `DATA [TABLE] [CASE ...]`. `cases` are the default rows."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("data", type=Path, metavar="DATA", help="see protocols.py for its layout")
    if tables:
        parser.add_argument("table", choices=list(tables), help="the table to print")
    if cases:
        parser.add_argument(
            "cases", nargs="*", default=cases, metavar="CASE", help=f"default: {' '.join(cases)}"
        )
    if has_seeds:
        parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("runs/accuracy"),
        metavar="DIR",
        help="for models and cached features (default: %(default)s)",
    )
    return parser


def iter_runs(
    arguments: argparse.Namespace, cases: Sequence[str]
) -> Iterator[tuple[Protocol, int]]:
    """Yield each case with each seed, while backbone features are cached."""
    with cache_features(arguments.work):
        for case in cases:
            for seed in arguments.seeds:
                yield Protocol.from_case(case, arguments), seed


def print_case_table(
    title: str,
    measure: Callable[[Protocol, int, argparse.Namespace], Mapping[str, float]],
    arguments: argparse.Namespace,
) -> None:
    """Print a row for each case, with a column for each key that `measure` returns."""
    table = Table(title)
    for protocol, seed in iter_runs(arguments, arguments.cases):
        table.add(str(protocol), measure(protocol, seed, arguments))
    print(table)
