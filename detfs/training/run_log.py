"""TensorBoard runs: one directory for each operation, named by the settings that differ."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from detfs.bundle.provenance import EXECUTION_SETTINGS, TrainingRun
from detfs.config import DEFAULT_PRESET, PresetSettings, compose_settings, iter_leaves
from detfs.settings import Settings, format_component
from detfs.training.distributed import DistributedContext

log = logging.getLogger(__name__)

VALIDATION_COUNT = 5  # in a training stage that has a validation set
MAX_NAME_BYTES = 200
COMMON_SECTIONS = ("preset", "seed", "precision", "backbone", "network", "loss", "components")
DEFAULT_OPTIONS = {"finetune": True, "complete": False}

type Scores = Mapping[str, float]


class LoggedModel(Protocol):
    @property
    def settings(self) -> Settings: ...
    @property
    def preset_settings(self) -> PresetSettings: ...


class RunLog:
    """Writes scalars. The directory is created by the first one; without `root`, none is."""

    def __init__(
        self,
        root: str | None,
        stack: ExitStack,
        *,
        describe_run: Callable[[], tuple[str, dict[str, Any]]] | None = None,
    ) -> None:
        """`describe_run` returns the run's name and hyperparameters. By default it is `root`."""
        self._root, self._stack, self._describe_run = root, stack, describe_run
        self._stage_counts = Counter[str]()
        self._validators: dict[str, Callable[[], Scores]] = {}
        self.last_step = 0

    @property
    def is_enabled(self) -> bool:
        return self._root is not None

    def begin_stage(self, name: str) -> str:
        """Return the prefix of a stage's tags, which is numbered if `name` repeats."""
        self._stage_counts[name] += 1
        return name if (count := self._stage_counts[name]) == 1 else f"{name} ({count})"

    def add_scalars(self, prefix: str, values: Scores, step: int) -> None:
        self.last_step = step
        if self.is_enabled:
            for key, value in values.items():
                self._writer.add_scalar(f"{prefix}/{key}", value, step)

    def set_validator(self, stage: str, compute_scores: Callable[[], Scores]) -> None:
        if DistributedContext.from_environment().is_main_process:
            self._validators[stage] = compute_scores

    def validate_if_due(self, stage: str, step: int, steps: int) -> None:
        is_due = step * VALIDATION_COUNT // steps > (step - 1) * VALIDATION_COUNT // steps
        if is_due and stage in self._validators:
            scores = self._validators[stage]()
            log.info("Step %d of %d: validation AP %.1f.", step, steps, scores["AP"])
            self.add_scalars("validation", scores, step)

    @cached_property
    def _writer(self) -> Any:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from torch.utils.tensorboard import SummaryWriter

        directory = Path(self._root or "").expanduser()
        if self._describe_run is None:
            return self._stack.enter_context(SummaryWriter(str(directory)))
        name, hyperparameters = self._describe_run()
        directory = _create_run_directory(directory, name)
        writer = self._stack.enter_context(SummaryWriter(str(directory)))
        # Unlike `add_hparams`, this declares no columns, so TensorBoard shows those of all runs.
        writer.file_writer.add_summary(hparams_pb(hyperparameters, trial_id=str(directory)))
        return writer


_CURRENT_RUN: ContextVar[RunLog | None] = ContextVar("current_run", default=None)


@contextmanager
def start_run(
    model: LoggedModel, operation: str, *, training: TrainingRun | None = None, **options: Any
) -> Iterator[RunLog]:
    """Log the block as one run below `log_dir`. `training` made the model that is evaluated."""
    is_main_process = DistributedContext.from_environment().is_main_process
    with ExitStack() as stack:
        run = RunLog(
            model.settings.log_dir if is_main_process else None,
            stack,
            describe_run=lambda: _describe_run(model, operation, training, options),
        )
        with _CURRENT_RUN.set(run):
            yield run


@contextmanager
def join_run(log_dir: str | None) -> Iterator[RunLog]:
    """Yield the enclosing run or, outside any, one that writes directly to `log_dir`."""
    with ExitStack() as stack:
        run = _CURRENT_RUN.get()
        is_excluded = run is not None and run.is_enabled and log_dir is None
        yield RunLog(log_dir, stack) if run is None or is_excluded else run


def _describe_run(
    model: LoggedModel, operation: str, training: TrainingRun | None, options: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    settings = model.settings
    sections = [*COMMON_SECTIONS, operation, *["predict"] * (operation == "eval")]
    preset = compose_settings(settings.preset, preset_settings=model.preset_settings)
    defaults = _flatten_settings(preset) | DEFAULT_OPTIONS | {"preset": DEFAULT_PRESET}
    values = {
        key: value
        for key, value in _flatten_settings(settings).items()
        if key.partition(".")[0] in sections
    }
    if training is not None:
        values |= training.settings | training.options | {"seed": training.seed}
    values = {key: value for key, value in (dict(options) | values).items() if value is not None}
    if not preset.backbone.blocks:  # They follow from the backbone.
        defaults["backbone.blocks"] = values["backbone.blocks"]
    differences = [f"{key}={value}" for key, value in values.items() if value != defaults.get(key)]
    name = re.sub(r"[^\w.,=+-]", "_", ",".join([operation, *differences]))
    hyperparameters = {
        key: value if isinstance(value, int | float) else str(value)
        for key, value in {"operation": operation, **values}.items()
    }
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore"), hyperparameters


def _flatten_settings(settings: Settings) -> dict[str, Any]:
    """The dotted keys and values that can affect a result. They include no directory."""
    components = {name: format_component(c) for name, c in vars(settings.components).items()}
    values = asdict(replace(settings, backbone=replace(settings.backbone, folder=None)))
    return {
        key: value
        for key, value in iter_leaves(values | {"components": components})
        if key.rpartition(".")[2] not in EXECUTION_SETTINGS
    }


def _create_run_directory(root: Path, name: str) -> Path:
    """TensorBoard merges the runs of one directory, so an existing one is never reused."""
    root.mkdir(parents=True, exist_ok=True)
    for run_number in itertools.count(1):
        directory = root / (name if run_number == 1 else f"{name},run={run_number}")
        try:
            directory.mkdir()
        except FileExistsError:
            continue
        break
    return directory
