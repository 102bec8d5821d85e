"""The types of the Hydra tools' own keys. `detfs.settings` validates the preset's keys."""

import re
from typing import Annotated, Any

import msgspec
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detfs.errors import ConfigError

_TEXT_KEYS = (
    *("data", "images", "split", "model", "out", "good", "source", "source_images"),
    *("source_split", "support_split", "train_split", "root", "runs", "name", "log_dir"),
    *("group", "sketches", "correlations"),
)
_Count = Annotated[int, msgspec.Meta(ge=1)]
_Natural = Annotated[int, msgspec.Meta(ge=0)]
_KEY_TYPES: list[tuple[tuple[str, ...], Any, str]] = [
    (("data",), str | Annotated[list[str], msgspec.Meta(min_length=1)], "a path, or [PATH,PATH]"),
    (("out", "source"), str, "a path"),
    (("images", "source_images", "model", "good"), str | None, "a path"),
    (("device", "shift", "method", "group"), str | None, "text"),
    (("preset", "rule", "balance"), str, "a name"),
    (("shots", "pictures", "boxes"), _Count | None, "an integer >= 1"),
    (("episodes", "ways", "queries", "draws", "depth"), _Count, "an integer >= 1"),
    (("class_seed", "unlabelled"), _Natural, "an integer >= 0"),
    (("force", "one_based", "finetune", "only_new", "complete"), bool, "true or false"),
    (("embed_crops", "all_way"), bool, "true or false"),
    (("base", "novel"), list[str | int] | str | int | None, "[NAME,NAME], a file or a count"),
    (("exclude",), list[str | int], "[NAME,NAME]"),
]
_SHOT_LIST_TOOLS = ("eval_episodes", "eval_classifier", "eval_laso")
_SHOT_LIST = _Count | Annotated[list[_Count], msgspec.Meta(min_length=1)]
# An unquoted value, or item of a list or sweep, that Hydra would read as a number or a boolean.
_NON_TEXT_ITEM = re.compile(
    r"(?<![^\[,])\s*([-+]?\.?\d[\d_.e+-]*|true|false|inf|nan)\s*(?![^\],])", re.IGNORECASE
)


def quote_text_override(argument: str) -> str:
    """Quote a path or name that looks like a number: Hydra reads `data=2024_01` as 202401."""
    key, separator, value = argument.partition("=")
    if key.lstrip("+").rpartition(".")[2] not in _TEXT_KEYS or re.search(r"""['"(\\]""", value):
        return argument
    return key + separator + _NON_TEXT_ITEM.sub(r"'\1'", value)


def validate_tool_config(config: DictConfig, config_name: str) -> None:
    """Raise `ConfigError` for a missing value, an invalid interpolation or a wrong type."""
    try:
        if missing := sorted(OmegaConf.missing_keys(config)):
            raise ConfigError(f"Pass a value for {' and '.join(missing)}, e.g. {missing[0]}=PATH.")
        for keys, expected_type, description in _KEY_TYPES:
            for key in (key for key in keys if key in config):
                if key == "shots" and config_name in _SHOT_LIST_TOOLS:
                    _check_type(config, key, _SHOT_LIST, f"{description}, or a list such as [1,5]")
                elif not (key == "out" and config_name.startswith("eval_")):  # null, and unused
                    _check_type(config, key, expected_type, description)
    except OmegaConfBaseException as error:
        raise ConfigError(f"Invalid value: {str(error).splitlines()[0]}") from error


def _check_type(config: DictConfig, key: str, expected_type: Any, description: str) -> None:
    value = config[key]
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    try:
        msgspec.convert(value, expected_type)
    except msgspec.ValidationError:
        raise ConfigError(f"Invalid {key}={value}: expected {description}.") from None
