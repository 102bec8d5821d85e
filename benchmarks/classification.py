"""Few-shot classification: every method, transductive EGNN, LaSO, or the all-way evaluation.

DATA also contains omniglot/background and omniglot/all_runs. Trained models are kept in --work,
and are reused.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from protocols import Protocol, build_parser
from tables import Table
from torch import Tensor

from detfs import Classifier, read_dataset
from detfs.classification.all_way_evaluation import evaluate_all_way
from detfs.classification.episode_sampling import BALANCES, EpisodeConfig
from detfs.classification.episodes import SamplePool, compute_accuracy
from detfs.classification.laso_evaluation import evaluate_laso
from detfs.classification.methods.base import Method
from detfs.classification.methods.registry import METHODS
from detfs.classification.samples import read_class_directories
from detfs.data.in_memory import dataset_from_memory
from detfs.data.merging import concatenate_datasets
from detfs.data.sampling import exclude_classes, sample_shots
from detfs.metrics.accuracy import Accuracy
from detfs.structures import Dataset

NOVEL_CLASSES = ["bird", "bus", "cow", "motorbike", "sofa"]
BASE_CROPS_PER_CLASS = 50
WAYS, QUERIES_PER_CLASS, SHOTS = 5, 10, (1, 5)
UNTRAINED_METHODS = ("nearest", "linear")  # On Omniglot they use the prototypical encoder as it is.
CONV4_OVERRIDES = ["classify.encoder=conv4", "classify.side=32", "classify.symbols=true"]
EPISODE_OVERRIDES = [
    *("classify.ways=20", "classify.shots=[1]"),
    *("classify.queries=3", "classify.episodes=1"),
]
FROM_SCRATCH_OVERRIDES = ["classify.steps=3000"]
EGNN_OVERRIDES = [
    *("classify.encoder=conv4-wide", "classify.queries=1", "classify.episodes=8"),
    *("classify.steps=6000", "classify.halving_steps=1200"),
    *("classify.learning_rate=0.001", "classify.method_rate=0.001"),
]
FINETUNE_OVERRIDES = [
    *("classify.steps=300", "classify.learning_rate=0.0003"),
    "classify.method_rate=0.003",
]


def load_or_train(path: Path, initial_classifier: Classifier, dataset: Dataset) -> Classifier:
    if not path.exists():
        initial_classifier.train(dataset)
        initial_classifier.save(path)
    return Classifier.load(path)


def measure_omniglot(method: str, arguments: argparse.Namespace) -> float:
    """Train the prototypical network and EGNN from scratch, and others from the first's encoder."""
    background = read_class_directories(arguments.data / "omniglot" / "background", depth=2)
    overrides = CONV4_OVERRIDES + EPISODE_OVERRIDES + FROM_SCRATCH_OVERRIDES
    is_egnn = method.startswith("egnn")
    first_method = method if is_egnn else "prototypical"
    overrides += [*(EGNN_OVERRIDES if is_egnn else ()), *arguments.set]
    encoder_path = arguments.work / f"omniglot_{first_method}.safetensors"
    classifier = Classifier.pretrained(first_method, overrides=overrides)
    classifier = load_or_train(encoder_path, classifier, background)
    if method != first_method:
        overrides = EPISODE_OVERRIDES + FINETUNE_OVERRIDES
        classifier = Classifier.load(encoder_path, method, overrides=overrides)
        if method not in UNTRAINED_METHODS:
            path = arguments.work / f"omniglot_{method}.safetensors"
            classifier = load_or_train(path, classifier, background)
    runs_directory, is_correct = arguments.data / "omniglot" / "all_runs", []
    for labels_path in sorted(runs_directory.glob("*/class_labels.txt")):
        queries, labels = zip(*map(str.split, labels_path.read_text().splitlines()), strict=True)
        names = sorted(set(labels))  # Each label is the path of its support image.
        supports = dataset_from_memory(
            [runs_directory / name for name in names],
            [[[0, 0, 105, 105]]] * len(names),
            [[name] for name in names],
        )
        classifier.learn(supports, only_new=True)
        predictions = classifier.stream([runs_directory / query for query in queries])
        is_correct += [p.nearest == label for p, label in zip(predictions, labels, strict=True)]
    return 100 * float(np.mean(is_correct))


def read_voc(arguments: argparse.Namespace) -> tuple[Dataset, Dataset]:
    protocol = Protocol.from_case("voc07", arguments)
    return protocol.read_split("train"), protocol.read_split("val")


def load_frozen_classifier(method: str, arguments: argparse.Namespace) -> Classifier:
    """Load split 1's base embedding, and train `method` on base-class crops if it needs that."""
    protocol = Protocol.from_case("voc07_split1", arguments)
    classifier = Classifier.load(protocol.ensure_base_model(), method)
    if not METHODS[method].needs_training:
        return classifier
    base_dataset = exclude_classes(protocol.read_split("train"), NOVEL_CLASSES)
    base_dataset = sample_shots(base_dataset, BASE_CROPS_PER_CLASS, np.random.default_rng(0))
    return load_or_train(arguments.work / f"frozen_{method}.safetensors", classifier, base_dataset)


def extract_crop_features(name: str, arguments: argparse.Namespace) -> tuple[SamplePool, Tensor]:
    if name == "voc07":
        dataset = concatenate_datasets(*read_voc(arguments))
        dataset = exclude_classes(dataset, set(dataset.classes) - set(NOVEL_CLASSES))
    else:
        dataset = read_dataset(arguments.data / name, purpose="eval")
    pool = SamplePool.from_dataset(dataset, None)
    return pool, pool.compute_features(load_frozen_classifier("nearest", arguments).model)


def score_episodes(
    method: Method, pool: SamplePool, features: Tensor, *, shots: int, balance: str, count: int
) -> Accuracy:
    sampler = pool.build_sampler(EpisodeConfig(WAYS, shots, QUERIES_PER_CLASS, balance))
    episodes = sampler.sample(count, np.random.default_rng(0))
    return compute_accuracy(method, features, episodes, shots, pool.dataset.classes)


def measure_methods(arguments: argparse.Namespace) -> Iterator[Table | str]:
    crop_sets = [name for name in arguments.sets if name != "omniglot"]
    crops = {name: extract_crop_features(name, arguments) for name in crop_sets}
    table, intervals = Table("Accuracy"), []
    for method_name in arguments.methods:
        row = f"`{method_name}`"
        if "omniglot" in arguments.sets:
            table.add(row, {"omniglot": measure_omniglot(method_name, arguments)})
        if not crops:
            continue
        method = load_frozen_classifier(method_name, arguments).model.method
        for name, shots in product(crops, SHOTS):
            scores = [
                score_episodes(
                    method, *crops[name], shots=shots, balance=b, count=arguments.episodes
                )
                for b in ("balanced", "unbalanced")
            ]
            table.add(row, {f"{name} {shots}-shot": ", ".join(f"{s.mean:.1f}" for s in scores)})
            intervals += [score.interval for score in scores]
    yield table
    if intervals:
        yield f"Balanced, then unbalanced queries. 95% intervals are within {max(intervals):.1f}."


def measure_transductive(arguments: argparse.Namespace) -> Iterator[Table]:
    crops, table = extract_crop_features("neudet", arguments), Table("neudet, 5-way accuracy")
    for shots, name in product(SHOTS, ("graph-prototypes", "graph-prototypes-transductive")):
        method = load_frozen_classifier(name, arguments).model.method
        for balance in BALANCES:
            accuracy = score_episodes(
                method, *crops, shots=shots, balance=balance, count=arguments.episodes
            )
            table.add(f"`{balance}`", {f"{shots}-shot `{name}`": accuracy.mean})
    yield table


def measure_laso(arguments: argparse.Namespace) -> Iterator[Table]:
    train_set, val_set = read_voc(arguments)
    scores = evaluate_laso(
        load_frozen_classifier("prototypical", arguments).model,
        train_set,
        val_set,
        base=[name for name in train_set.classes if name not in NOVEL_CLASSES],
        novel=NOVEL_CLASSES,
        shots=SHOTS,
        draw_count=10,
    )
    table = Table("Label IoU: top 1, best of top 5")
    for operation, ious in scores.retrieval.items():
        table.add(operation, {name: "{:.1f}, {:.1f}".format(*iou) for name, iou in ious.items()})
    yield table
    table = Table("Novel mAP, 10 draws")
    for shots, row in scores.few_shot_map.items():
        cells = {name: f"{np.mean(ap):.1f} ± {np.std(ap):.1f}" for name, ap in row.items()}
        table.add(f"{shots}-shot", cells)
    yield table


def measure_all_way(arguments: argparse.Namespace) -> Iterator[Table]:
    """Use all 20 classes, for their long tail. The embedding's whitening was fitted on 15."""
    model, table = load_frozen_classifier("prototypical", arguments).model, Table("Pooling")
    rows = evaluate_all_way(model, concatenate_datasets(*read_voc(arguments)), draw_count=10)
    for name, row in rows.items():
        accuracy = f"{row.mean:.1f} ± {row.interval:.1f}"
        table.add(name, {"Accuracy": accuracy, "Mean over the classes": row.class_mean})
    yield table


def main() -> None:
    tables = {
        "methods": measure_methods,
        "transductive": measure_transductive,
        "laso": measure_laso,
        "all-way": measure_all_way,
    }
    set_names = ["omniglot", "neudet", "aquarium", "voc07"]
    parser = build_parser(__doc__, tables=tables, has_seeds=False)
    parser.add_argument("--sets", nargs="+", default=set_names, help="for `methods`")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for Omniglot")
    arguments = parser.parse_args()
    print(*tables[arguments.table](arguments), sep="\n\n")


if __name__ == "__main__":
    main()
