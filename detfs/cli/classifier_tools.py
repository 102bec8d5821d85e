"""Task functions of the classification tools in tools/."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from omegaconf import DictConfig

from detfs.classification.laso_evaluation import LabelSetScores, evaluate_laso
from detfs.classification.samples import read_samples
from detfs.classifier import Classifier
from detfs.cli.hydra_tools import get_list, get_setting_overrides
from detfs.cli.preset_files import get_preset
from detfs.cli.sweeps import write_scores
from detfs.cli.training_options import check_model_output
from detfs.data.class_splits import ClassSplit, split_classes
from detfs.data.formats.discovery.label_sets import Purpose
from detfs.data.sampling import exclude_classes
from detfs.io.text_tables import format_table
from detfs.metrics.accuracy import format_accuracy_table
from detfs.multi_label_classifier import MultiLabelClassifier
from detfs.structures import Dataset


def train_classifier(config: DictConfig) -> None:
    dataset, classes = _read_class_split(config, "train", config.split)
    output_path = Path(str(config.out))
    check_model_output(output_path, dataset, config.model, force=config.force, kind="classifier")
    classifier = _load_classifier(config)
    classifier.train(exclude_classes(dataset, classes.novel), group=config.group)
    classifier.save(output_path, force=config.force)
    print(f"Wrote {output_path}.")


def eval_classifier(config: DictConfig) -> None:
    dataset, classes = _read_class_split(config, "eval", config.split)
    dataset = exclude_classes(dataset, classes.base) if classes.novel else dataset
    classifier = _load_classifier(config)
    if config.all_way:
        rows = classifier.evaluate_all_way(dataset, draws=config.draws)
    else:
        options = {
            key: config[key] for key in ("ways", "queries", "balance", "unlabelled", "group")
        }
        rows = {
            f"{shots}-shot": classifier.evaluate_episodes(
                dataset, count=config.episodes, shots=shots, **options
            )
            for shots in get_list(config, "shots")
        }
    print(format_accuracy_table(rows))
    write_scores(config, {name: row.mean for name, row in rows.items()})


def train_laso(config: DictConfig) -> None:
    """Train on the images without novel objects."""
    dataset, classes = _read_class_split(config, "train", config.split)
    output_path = Path(str(config.out))
    check_model_output(output_path, dataset, config.model, force=config.force, kind="classifier")
    novel_labels = [dataset.classes.index(name) for name in classes.novel]
    images = [
        image
        for image in dataset.images
        if not np.isin(image.labels[~image.ignored], novel_labels).any()
    ]
    classifier = MultiLabelClassifier(_load_classifier(config).model)
    classifier.train(replace(dataset, images=images))
    classifier.save(output_path, force=config.force)
    print(f"Wrote {output_path}.")


def eval_laso(config: DictConfig) -> None:
    train_set, classes = _read_class_split(config, "train", config.train_split)
    test_set, _ = _read_class_split(config, "eval", config.split)
    shots = get_list(config, "shots")
    scores = evaluate_laso(
        _load_classifier(config).model,
        train_set,
        test_set,
        base=classes.base,
        novel=classes.novel,
        shots=shots,
        draw_count=config.draws,
    )
    print(format_laso_tables(scores))
    rows = scores.few_shot_map.items()
    means = {
        f"{shot_count}-shot {name}": float(np.mean(values))
        for shot_count, row in rows
        for name, values in row.items()
    }
    write_scores(config, means)


def format_laso_tables(scores: LabelSetScores) -> str:
    query_types = ("first image", "analytic", "learned")
    retrieval_rows = []
    for name, row in scores.retrieval.items():
        cells = [
            "{:.1f}, {:.1f}".format(*row[query_type]) if row else "no pairs"
            for query_type in query_types
        ]
        retrieval_rows.append([name, *cells])
    columns = list(scores.few_shot_map.values())
    classification_rows = [
        [
            name,
            *(f"{np.mean(column[name]):.1f} +- {np.std(column[name]):.1f}" for column in columns),
        ]
        for name in columns[0]
    ]
    header = ["mAP with augmentation", *(f"{shots}-shot" for shots in scores.few_shot_map)]
    tables = (
        format_table(["retrieval IoU, top 1 and 5", *query_types], retrieval_rows),
        format_table(header, classification_rows),
    )
    return "\n\n".join(tables)


def _read_class_split(
    config: DictConfig, purpose: Purpose, split: object
) -> tuple[Dataset, ClassSplit]:
    name = None if split is None else str(split)
    dataset = read_samples(
        str(config.data), images=config.images, split=name, depth=config.depth, purpose=purpose
    )
    classes = split_classes(dataset, base=config.base, novel=config.novel, seed=config.class_seed)
    return exclude_classes(dataset, classes.unused), classes


def _load_classifier(config: DictConfig) -> Classifier:
    options = {"device": config.device, "overrides": get_setting_overrides(config)}
    if config.model is None:
        return Classifier.pretrained(config.method, preset=get_preset(config), **options)
    return Classifier.load(config.model, config.method, **options)
