"""Task functions of the detection tools in tools/, whose Hydra configs are in configs/."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import hydra
import numpy as np
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from detfs.adaptation.weather import shift_dataset
from detfs.cli.main import run_with_error_handling
from detfs.cli.preset_files import get_preset, register_preset_files
from detfs.cli.sweeps import get_scores_path, run_in_callback, write_scores
from detfs.cli.tool_values import quote_text_override, validate_tool_config
from detfs.cli.training_options import check_model_output, save_detector, train_and_save
from detfs.config import build_overrides
from detfs.data.class_splits import ClassSplit, split_classes
from detfs.data.formats.discovery.label_sets import Purpose
from detfs.data.formats.reader import read_dataset
from detfs.data.merging import concatenate_datasets
from detfs.data.sampling import exclude_classes
from detfs.detector import Detector
from detfs.evaluation.metrics import Metrics
from detfs.files import check_output
from detfs.metrics.episodic import format_episodic_table
from detfs.structures import Dataset

CALLBACKS = ["detfs.cli.sweep_validation.SweepValidation", "detfs.cli.sweeps.SweepTable"]


def run_hydra_application(config_name: str, task_function: Callable[[DictConfig], None]) -> None:
    """Run `task_function` as a Hydra application, with the error handling of `detfs`."""

    def run_task(config: DictConfig) -> int:
        validate_tool_config(config, config_name)
        if config_name.startswith("eval_"):
            check_output(get_scores_path(), "scores", force=config.force)
        task_function(config)
        return 0

    def run_application(config: DictConfig) -> None:
        if status := run_with_error_handling(lambda: run_task(config)):
            sys.exit(status)

    # TFA's list for seed 0 has no seed suffix.
    OmegaConf.register_resolver(
        "tfa_split",
        lambda shots, seed: f"{shots}shot" + (f"_seed{seed}" if seed else ""),
        replace=True,
    )

    def rewrite_arguments() -> None:
        sys.argv[1:] = [register_preset_files(quote_text_override(text)) for text in sys.argv[1:]]

    run_in_callback(rewrite_arguments)
    hydra.main("pkg://detfs_configs", config_name, execution_whitelist=CALLBACKS)(run_application)()


def train_net(config: DictConfig) -> None:
    dataset, classes = _read_class_split(config, "train")
    check_model_output(output_path := Path(str(config.out)), dataset, force=config.force)
    dataset = exclude_classes(dataset, classes.novel)
    if config.base is not None:  # Many images may then contain only ignored boxes.
        dataset = replace(
            dataset, images=[image for image in dataset.images if not image.ignored.all()]
        )
    train_and_save(
        dataset,
        output_path,
        force=config.force,
        exclude=map(str, config.exclude),
        preset=get_preset(config),
        device=config.device,
        overrides=get_setting_overrides(config),
    )


def finetune_novel(config: DictConfig) -> None:
    dataset, classes = _read_class_split(config, "train")
    check_model_output(
        output_path := Path(str(config.out)), dataset, config.model, force=config.force
    )
    if config.only_new and classes.novel:
        dataset = exclude_classes(dataset, classes.base)
    detector = _load_detector(config)
    shots = OmegaConf.select(
        config, "supports.shots", default=config.shots
    )  # null with TFA's lists
    options = ("finetune", "good", "only_new", "complete")
    detector.learn(dataset, shots=shots, **{option: config[option] for option in options})
    save_detector(detector, output_path, embed_crops=config.embed_crops, force=config.force)


def adapt_domain(config: DictConfig) -> None:
    target = _read_merged_dataset(config, "adapt")
    source = _read_dataset(config.source, config.source_images, config.source_split, "train")
    output_path = Path(str(config.out))
    check_model_output(output_path, target, source, config.model, force=config.force)
    detector = _load_detector(config)
    options = ("pictures", "boxes", "shots", "complete")
    detector.adapt(target, source=source, **{option: config[option] for option in options})
    save_detector(detector, output_path, embed_crops=config.embed_crops, force=config.force)


def eval_net(config: DictConfig) -> None:
    ground_truth, classes = _read_class_split(config, "eval")
    metrics = _load_detector(config).evaluate(ground_truth, rule=config.rule)
    print(metrics.table())
    group_metrics = {"": metrics}
    for prefix, names in {"base ": classes.base, "novel ": classes.novel}.items():
        per_class = {name: row for name, row in metrics.per_class.items() if name in names}
        if per_class and classes.novel:
            group_metrics[prefix] = mean = Metrics.from_per_class(per_class)
            print(f"{prefix}classes: AP {mean.ap:.1f}, AP50 {mean.ap50:.1f}, AP75 {mean.ap75:.1f}")
    write_scores(
        config,
        {
            prefix + key: getattr(mean, key.lower())
            for prefix, mean in group_metrics.items()
            for key in ("AP", "AP50")
        },
    )


def eval_episodes(config: DictConfig) -> None:
    def read_novel_classes(purpose: Purpose, split: object) -> Dataset:
        dataset, classes = _read_class_split(config, purpose, split)
        return exclude_classes(dataset, classes.base) if classes.novel else dataset

    ground_truth = read_novel_classes("eval", None)
    supports = (
        None if config.support_split is None else read_novel_classes("train", config.support_split)
    )
    shots = get_list(config, "shots")
    rows = _load_detector(config).evaluate_episodes(
        ground_truth,
        supports=supports,
        count=config.episodes,
        ways=config.ways,
        shots=shots,
        queries=config.queries,
    )
    print(format_episodic_table(rows))
    scores: dict[str, float] = {}
    for row in rows:
        name = f"{row.shots}-shot " * (len(shots) > 1) + "tuned " * row.finetuned
        scores |= {f"{name}strict": row.strict.value, f"{name}lenient": row.lenient.value}
    write_scores(config, scores)


def _read_class_split(
    config: DictConfig, purpose: Purpose, split: object = None
) -> tuple[Dataset, ClassSplit]:
    """Read the dataset, restricted to the base and novel classes."""
    dataset = _read_merged_dataset(config, purpose, split)
    classes = split_classes(dataset, base=config.base, novel=config.novel, seed=config.class_seed)
    return exclude_classes(dataset, classes.unused), classes


def _read_merged_dataset(config: DictConfig, purpose: Purpose, split: object = None) -> Dataset:
    paths = get_list(config, "data")
    datasets = [
        _read_dataset(path, config.images, split or config.split, purpose) for path in paths
    ]
    dataset = reduce(concatenate_datasets, datasets)
    if config.one_based:  # VOC's original coordinates are 1-based and inclusive.
        offset = np.array([1, 1, 0, 0], np.float32)
        dataset = replace(
            dataset, images=[replace(image, boxes=image.boxes - offset) for image in dataset.images]
        )
    return shift_dataset(dataset, None if config.shift is None else str(config.shift))


def _read_dataset(data: object, images: str | None, split: object, purpose: Purpose) -> Dataset:
    name = None if split is None else str(split)
    return read_dataset(str(data), images=images, split=name, purpose=purpose)


def _load_detector(config: DictConfig) -> Detector:
    if config.model is None:
        return Detector.pretrained(
            get_preset(config), device=config.device, overrides=get_setting_overrides(config)
        )
    return Detector.load(
        config.model, device=config.device, overrides=get_setting_overrides(config)
    )


def get_list(config: DictConfig, key: str) -> list[Any]:
    """Return the value of a key that accepts one item or a list."""
    return list(config[key]) if OmegaConf.is_list(config[key]) else [config[key]]


def get_setting_overrides(config: DictConfig) -> list[str]:
    """Return the settings to override. A loaded model keeps all that the user did not set."""
    explicit_keys = {
        text.partition("=")[0].lstrip("+") for text in HydraConfig.get().overrides.task
    }
    return build_overrides(config, get_preset(config), required_keys=explicit_keys)
