"""RepMet on the `paper` preset: VOC split 1's AP50, a torchvision control, and anchor recall.

`base` and `control-base` train a base model, or resume its training, and score the base classes.
`novel` and `control-novel` score the novel classes. Use one --work directory for each --set.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from protocols import AP_RULE, Protocol, build_parser, evaluate_detector, select_classes
from repmet_control import ControlDetector
from tables import Table
from torchvision.ops import box_iou

from detfs import Detector
from detfs.config import compose_settings
from detfs.data.sampling import drop_empty_classes, exclude_classes
from detfs.evaluation.metrics import compute_metrics
from detfs.modeling.anchor_rpn import AnchorRPN
from detfs.structures import Dataset
from detfs.training.data_loader import build_training_views

CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"


def read_base_split(protocol: Protocol, split: str) -> Dataset:
    novel_classes = protocol.read_labels("val").classes
    return drop_empty_classes(exclude_classes(protocol.read_split(split), novel_classes))


def load_base_detector(protocol: Protocol, arguments: argparse.Namespace) -> Detector:
    path = arguments.work / f"{protocol.name}_paper_base.safetensors"
    if not path.exists():
        Detector.train(
            read_base_split(protocol, "train"),
            preset="paper",
            checkpoints=arguments.work / "repmet.checkpoints",
            overrides=arguments.set,
        ).save(path)
    return Detector.load(path, overrides=arguments.set)


def load_control(protocol: Protocol, arguments: argparse.Namespace) -> ControlDetector:
    dataset = read_base_split(protocol, "train")
    control = ControlDetector(compose_settings("paper", overrides=arguments.set), dataset.classes)
    control.train_base(dataset, arguments.work / "control.checkpoints")
    return control


def score_control(control: ControlDetector, dataset: Dataset) -> float:
    return compute_metrics(dataset, control.predict(dataset), control.classes, rule=AP_RULE).ap50


def iter_supports(
    protocol: Protocol, arguments: argparse.Namespace
) -> Iterator[tuple[str, int, Dataset]]:
    for shots, seed in product(arguments.shots, arguments.seeds):
        yield f"{shots}-shot", seed, protocol.read_supports(seed, shots)


def measure_base(protocol: Protocol, arguments: argparse.Namespace, table: Table) -> None:
    detector = load_base_detector(protocol, arguments)
    table.add(
        "RepMet", {"Base": evaluate_detector(detector, read_base_split(protocol, "val")).ap50}
    )


def measure_novel(protocol: Protocol, arguments: argparse.Namespace, table: Table) -> None:
    base, ground_truth = load_base_detector(protocol, arguments).model, protocol.read_labels("val")
    bare = base.drop_classes()
    bare.network.base_prototypes = bare.network.base_prototypes[:0]
    for (column, seed, supports), variant in product(
        iter_supports(protocol, arguments), arguments.variants
    ):
        detector = Detector(bare if variant == "no-base-representatives" else base)
        detector.learn(supports, seed=seed, only_new=True, finetune=variant != "no-finetune")
        table.add(f"RepMet, {variant}", {column: evaluate_detector(detector, ground_truth).ap50})


def measure_control_base(protocol: Protocol, arguments: argparse.Namespace, table: Table) -> None:
    ap50 = score_control(load_control(protocol, arguments), read_base_split(protocol, "val"))
    table.add("torchvision's head", {"Base": ap50})


def measure_control_novel(protocol: Protocol, arguments: argparse.Namespace, table: Table) -> None:
    base, ground_truth = load_control(protocol, arguments), protocol.read_labels("val")
    for column, seed, supports in iter_supports(protocol, arguments):
        ap50 = score_control(base.learn_novel(supports, seed), ground_truth)
        table.add("torchvision's head", {column: ap50})


def measure_anchors(protocol: Protocol, arguments: argparse.Namespace, table: Table) -> None:
    """The percentage of validation boxes for which some anchor has an IoU of at least 0.5."""
    cpu, full_size = (
        OmegaConf.load(CONFIG_DIRECTORY / name)
        for name in ("preset/paper.yaml", "experiment/full_size.yaml")
    )
    dataset = protocol.read_split("val")
    datasets = {
        "All": dataset,
        "Novel": select_classes(dataset, protocol.read_labels("val").classes),
    }
    for (row, config), column in product({"paper": cpu, "full_size": full_size}.items(), datasets):
        best_iou = np.concatenate(list(iter_best_anchor_iou(datasets[column], config)))
        table.add(f"`{row}`", {f"{column} anchor recall": 100 * (best_iou >= 0.5).mean()})


def iter_best_anchor_iou(dataset: Dataset, config: Any) -> Iterator[np.ndarray]:
    strides = [2 ** (stage + 1) for stage in (*config.backbone.blocks, 5)]
    rpn = AnchorRPN(channels=1, strides=strides)
    for image in dataset.images:
        (view,) = build_training_views(image, config.train.tokens, [(1, False)])
        width, height = view.size
        levels = [
            torch.empty(1, -(-height // stride), -(-width // stride), 0) for stride in strides
        ]
        boxes = torch.from_numpy(view.scaled.boxes[~view.scaled.ignored])
        yield box_iou(boxes, torch.cat(rpn.generate_anchors(levels))).amax(1).numpy()


def main() -> None:
    tables = {
        "base": measure_base,
        "novel": measure_novel,
        "control-base": measure_control_base,
        "control-novel": measure_control_novel,
        "anchors": measure_anchors,
    }
    variants = ["fine-tuned", "no-finetune", "no-base-representatives"]
    parser = build_parser(__doc__, tables=tables)
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5, 10])
    parser.add_argument("--variants", nargs="+", choices=variants, default=variants[:1])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    table = Table("Percent" if arguments.table == "anchors" else "AP50")
    tables[arguments.table](Protocol.from_case("voc07_split1", arguments), arguments, table)
    print(table)


if __name__ == "__main__":
    main()
