"""Errors that the user can correct. Commands print them without a traceback."""

from detfs.redaction import redact_passwords


class DetfsError(Exception):
    """The base class of every error whose message names a cause and a remedy."""

    def __str__(self) -> str:
        return redact_passwords(super().__str__())


class DatasetError(DetfsError, ValueError):
    """Invalid labels, or a request that the dataset cannot satisfy."""


class NoLabelsError(DatasetError):
    """A path contains no labels in a supported format."""


class ImageError(DatasetError):
    """An image that cannot be read or decoded."""


class ModelError(DetfsError):
    """A model or backbone that cannot be loaded or used."""


class ConfigError(DetfsError, ValueError):
    """An unknown setting, or an invalid value for one."""


class TrainingError(DetfsError):
    """Training that cannot continue."""


class DeviceMemoryError(DetfsError):
    """The GPU has too little free memory, and a smaller batch is not possible."""


class OutputError(DetfsError):
    """An output path that cannot be written, or whose existing content must not be replaced."""
