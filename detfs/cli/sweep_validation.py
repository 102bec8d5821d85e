"""Rejecting a Hydra multirun whose jobs would use the same model file, before any job starts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override

from detfs.cli.sweeps import run_in_callback
from detfs.errors import ConfigError

_MODEL_WRITERS = ("train_net", "finetune_novel", "adapt_domain", "train_classifier", "train_laso")
# In `eval_net`, these keys and sections act only through the interpolations that use them.
_TRAINING_KEYS = ("seed", "shots", "train", "learn", "adapt")
_EVALUATION_INPUTS = ("data", "images", "split", "shift", "base", "novel", "class_seed")


@dataclass(frozen=True)
class _Job:
    overrides: list[str]
    identity: tuple[object, ...]  # equal for two jobs that collide
    model_path: str


class SweepValidation(Callback):
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        run_in_callback(lambda: _validate_sweep(config))


def _validate_sweep(sweep_config: DictConfig) -> None:
    first_jobs: dict[tuple[object, ...], _Job] = {}
    for job in _compose_jobs(sweep_config):
        if (first_job := first_jobs.setdefault(job.identity, job)) is not job:
            raise ConfigError(_format_collision(first_job, job, sweep_config.hydra.job.config_name))


def _compose_jobs(sweep_config: DictConfig) -> Iterator[_Job]:
    """Resolve the model path of each job of the grid, as the launcher will."""
    tool_name = sweep_config.hydra.job.config_name
    if tool_name not in (*_MODEL_WRITERS, "eval_net"):
        return
    path_key = "model" if tool_name == "eval_net" else "out"
    parameters = OmegaConf.select(sweep_config, "hydra.sweeper.params") or {}
    arguments = [f"{key}={value}" for key, value in parameters.items()]
    arguments += _get_raw_list(sweep_config.hydra.overrides.task)
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    (grid,) = BasicSweeper.split_arguments(parser.parse_overrides(arguments), None)
    hydra_overrides = _get_raw_list(sweep_config.hydra.overrides.hydra)
    try:
        for index, overrides in enumerate(grid):
            config = hydra.compose(tool_name, hydra_overrides + overrides, return_hydra_config=True)
            _activate_job(config, index, sweep_config)
            if (model_path := OmegaConf.select(config, path_key)) is None:
                continue
            identity: tuple[object, ...] = (Path(str(model_path)).resolve(),)
            if tool_name == "eval_net":
                identity += tuple(str(OmegaConf.select(config, key)) for key in _EVALUATION_INPUTS)
                identity += tuple(text for text in overrides if not _is_training_override(text))
            yield _Job(overrides, identity, str(model_path))
    finally:
        HydraConfig.instance().set_config(sweep_config)


def _activate_job(config: DictConfig, index: int, sweep_config: DictConfig) -> None:
    """Make `${hydra:job.num}` and `${hydra:runtime.output_dir}` resolve for job `index`."""
    config.hydra.job.id, config.hydra.job.num = str(index), index
    OmegaConf.copy_cache(sweep_config, config)  # the value of ${now:...}
    HydraConfig.instance().set_config(config)
    output_directory = Path(config.hydra.sweep.dir, str(config.hydra.sweep.subdir))
    with flag_override(config.hydra, "readonly", False):
        config.hydra.runtime.output_dir = str(output_directory.absolute())
    HydraConfig.instance().set_config(config)


def _get_raw_list(node: Any) -> list[str]:
    """Return the items of `node` with their interpolations unresolved."""
    return list(map(str, OmegaConf.to_container(node, resolve=False) or ()))


def _get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _is_training_override(override: str) -> bool:
    return _get_override_key(override).partition(".")[0] in _TRAINING_KEYS


def _format_collision(first_job: _Job, job: _Job, tool_name: str) -> str:
    first_label, label = (
        " ".join(text for text in current.overrides if text not in other.overrides) or "(duplicate)"
        for current, other in ((first_job, job), (job, first_job))
    )
    keys = [_get_override_key(text) for text in job.overrides if text not in first_job.overrides]
    name = "_".join(f"${{{key}}}" for key in keys)
    action, path_key = ("evaluate", "model") if tool_name == "eval_net" else ("write", "out")
    message = f"The sweep's jobs {first_label} and {label} would both {action} {job.model_path}."
    if not keys:
        return f"{message} Remove the repeated value."
    return (
        f"{message} Put the swept keys in the path, as in '{path_key}={name}.safetensors', "
        "or run one job at a time."
    )
