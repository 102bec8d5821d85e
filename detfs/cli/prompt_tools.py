"""Task functions of the tools for Doodle to Search and TTNet."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
from omegaconf import DictConfig, OmegaConf

from detfs.bundle.runtime import choose_runtime
from detfs.cli.hydra_tools import get_list, get_setting_overrides
from detfs.cli.training_options import check_model_output, save_detector
from detfs.data.class_names import match_classes
from detfs.data.formats.reader import read_dataset
from detfs.data.paths import collapse_whitespace, normalize_name
from detfs.data.sampling import drop_empty_classes, exclude_classes, sample_shots
from detfs.detector import Detector
from detfs.errors import ConfigError, DatasetError
from detfs.prompts.doodle import samples
from detfs.prompts.doodle.network import save_doodle_network
from detfs.prompts.doodle.training import DoodleConfig, train_doodle_network
from detfs.prompts.siglip import load_siglip
from detfs.structures import Dataset
from detfs.task_transfer import transfer
from detfs.task_transfer.correlations import compute_name_correlations, read_correlations
from detfs.task_transfer.meta_network import TransferConfig
from detfs.task_transfer.tasks import build_tasks
from detfs.training.data_loader import open_feature_cache

MIN_KNOWN_CLASSES = 3


def train_doodle(config: DictConfig) -> None:
    options = _convert_section(config, "doodle", DoodleConfig)
    held_out = set(map(samples.get_canonical_name, _get_novel_names(config)))
    dataset, output_path = _read_training_set(config), Path(str(config.out))
    check_model_output(output_path, dataset, force=config.force, kind="sketch")
    names = {name: samples.get_canonical_name(name) for name in dataset.classes}
    files = samples.find_sketch_files(Path(str(config.sketches)).expanduser())
    classes = {name for name, _ in files}.intersection(names.values()) - held_out
    dataset = exclude_classes(dataset, [name for name in names if names[name] not in classes])
    encoder = load_siglip(choose_runtime(config.device, "fp32").device)
    sketches = samples.encode_sketches(encoder, [f for f in files if f[0] in classes], config.shots)
    photos = samples.encode_photos(encoder, dataset)
    network = train_doodle_network(encoder, sketches, photos, options, config.log_dir)
    save_doodle_network(network, output_path, force=config.force)
    print(f"Wrote {output_path}, trained on {len(classes)} classes.")


def transfer_task(config: DictConfig) -> None:
    options = _convert_section(config, "ttnet", TransferConfig)
    if config.method not in transfer.METHODS:
        raise ConfigError(f"Invalid method={config.method}: expected one of {transfer.METHODS}.")
    names = _get_novel_names(config)
    if not names or not all(names) or len(set(map(normalize_name, names))) < len(names):
        raise ConfigError(f"Invalid novel={names}: expected distinct names, e.g. 'novel=[cow]'.")
    dataset, output_path = _read_training_set(config), Path(str(config.out))
    check_model_output(output_path, dataset, config.model, config.correlations, force=config.force)
    indices = [index for index in match_classes(names, dataset.classes) if index is not None]
    dataset = drop_empty_classes(exclude_classes(dataset, [dataset.classes[i] for i in indices]))
    if len(dataset.classes) < MIN_KNOWN_CLASSES:
        raise DatasetError(
            f"Task transfer needs boxes of at least {MIN_KNOWN_CLASSES} known classes, but "
            f"{dataset.origin} has {dataset.classes}."
        )
    overrides, device = get_setting_overrides(config), config.device
    if config.model is None:
        detector = Detector.pretrained(config.preset, device=device, overrides=overrides)
    else:
        detector = Detector.load(config.model, device=device, overrides=overrides)
    model = detector.model
    if config.correlations is None:
        encoder = load_siglip(model.runtime.device)
        correlations = compute_name_correlations(encoder, dataset.classes, names)
    else:
        path = Path(str(config.correlations)).expanduser()
        correlations = read_correlations(path, dataset.classes, names)
    if config.shots is not None:
        dataset = sample_shots(dataset, config.shots, np.random.default_rng(model.settings.seed))
    if config.model is None:
        detector.model = replace(model, cache=open_feature_cache(model.settings))
        detector.learn(dataset, finetune=False, only_new=True)
    tasks = build_tasks(model := detector.model, dataset)
    heads = transfer.predict_heads(model, tasks, correlations, config.method, options)
    detector.model = transfer.add_classes(model, names, heads, tasks)
    save_detector(detector, output_path, force=config.force)


def _get_novel_names(config: DictConfig) -> list[str]:
    names = [] if config.novel is None else get_list(config, "novel")
    return [collapse_whitespace(str(name)) for name in names]


def _read_training_set(config: DictConfig) -> Dataset:
    split = None if config.split is None else str(config.split)
    return read_dataset(str(config.data), images=config.images, split=split, purpose="train")


def _convert_section[Options](config: DictConfig, key: str, schema: type[Options]) -> Options:
    try:
        return msgspec.convert(cast(Any, OmegaConf.to_container(config[key], resolve=True)), schema)
    except (msgspec.ValidationError, ValueError) as error:
        raise ConfigError(f"Invalid value in {key}: {error}.") from None
