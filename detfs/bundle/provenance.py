"""The record of how a model was made. It contains no paths."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from detfs.data.images import apply_exif_orientation
from detfs.settings import TARGET_KEY, Settings, format_stored_component
from detfs.structures import Dataset, LabeledImage
from detfs.version import get_version

_UNKNOWN_IMAGES = ""  # in place of a checksum, for boxes that were learned without a record
# These do not affect the weights, so recording them would make equal models differ.
EXECUTION_SETTINGS = ("workers", "checkpoint_seconds")


@dataclass(frozen=True)
class TrainingRun:
    """One call of `train`, `learn`, `adapt` or `calibrate`."""

    operation: str
    version: str  # of detfs
    seed: int
    options: dict[str, Any] = field(default_factory=dict)  # numbers and flags
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Provenance:
    runs: tuple[TrainingRun, ...] = ()  # in chronological order
    # By class name, then by image checksum, so that an image that is learned twice counts once.
    box_counts: dict[str, dict[str, int]] = field(default_factory=dict)

    def add_run(self, operation: str, settings: Settings, **options: float | None) -> Self:
        """Append a run, with the section of `settings` that is named after `operation`."""
        section = asdict(settings).get(operation, {})
        values = {
            f"{operation}.{key}": value
            for key, value in section.items()
            if key not in EXECUTION_SETTINGS
        }
        values["precision"] = settings.precision
        if operation != "calibrate":
            values |= _get_loss_changes(settings)
        run = TrainingRun(operation, get_version(), settings.seed, options, values)
        return replace(self, runs=(*self.runs, run))

    def add_supports(self, dataset: Dataset, previous_counts: Mapping[str, int]) -> Self:
        """Count the boxes of `dataset`. `previous_counts` are for classes without a record."""
        box_counts = {name: {_UNKNOWN_IMAGES: count} for name, count in previous_counts.items()}
        box_counts |= self.box_counts
        new_counts: dict[str, Counter[str]] = {}
        for image in map(apply_exif_orientation, dataset.images):
            if labels := image.labels[~image.ignored].tolist():
                checksum = _compute_image_checksum(image)
                for label in labels:
                    new_counts.setdefault(dataset.classes[label], Counter())[checksum] += 1
        for name, counts in new_counts.items():
            box_counts[name] = {**box_counts.get(name, {}), **counts}
        return replace(self, box_counts=box_counts)

    def get_box_count(self, name: str, default: int) -> int:
        """Return the number of the user's boxes of a class, or `default` if it has no record."""
        return sum(self.box_counts[name].values()) if name in self.box_counts else default

    def rename_classes(self, names: Mapping[str, str]) -> Self:
        """Apply the old-to-new `names`, and drop the classes that it lacks."""
        counts = {names[name]: value for name, value in self.box_counts.items() if name in names}
        return replace(self, box_counts=counts)


def _get_loss_changes(settings: Settings) -> dict[str, Any]:
    values = {f"loss.{key}": weight for key, weight in vars(settings.loss).items() if weight != 1}
    if (loss := format_stored_component(settings.components.loss))[TARGET_KEY]:
        values |= {f"components.loss.{key}": value for key, value in loss.items()}
    return values


def _compute_image_checksum(image: LabeledImage) -> str:
    source = image.source
    return f"{zlib.crc32(source.read_bytes() if isinstance(source, Path) else source.tobytes()):x}"
