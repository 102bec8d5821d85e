"""Composing a preset, a model's stored settings and Hydra overrides into `Settings`."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, cast, get_args

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detfs.errors import ConfigError
from detfs.settings import TARGET_KEY, Settings, contains_text, parse_settings

DEFAULT_PRESET = "default"
PRESET_SUFFIXES = (".yaml", ".yml")

PortableSection = Literal["loss", "train", "learn", "adapt", "classify"]  # These have no paths.
type Preset = str | os.PathLike[str]  # the name of an installed preset, or the path of a file
type PresetSettings = dict[PortableSection, dict[str, Any]]


def list_presets() -> list[str]:
    names = [entry.name for entry in files("detfs_configs.preset").iterdir()]
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def is_preset_file(preset: Preset) -> bool:
    return os.fspath(preset).endswith(PRESET_SUFFIXES)


def compose_settings(
    preset: Preset,
    *,
    stored: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
    preset_settings: PresetSettings | None = None,
) -> Settings:
    """Merge `preset`, `stored` and `overrides`, in that order. Hydra's global state is not used.

    `stored` and `preset_settings` come from a model file, which is not trusted: no text in
    its components is used, and its `preset` is never opened as a path. `preset_settings`, from
    `get_preset_settings`, replaces a `preset` that is not installed.
    """
    if "${" in json.dumps([stored, preset_settings]):  # It would read the environment.
        raise ConfigError("Its stored settings contain an interpolation, which is not allowed.")
    preset, is_from_model = os.fspath(preset), stored is not None or preset_settings is not None
    layers: list[Any]
    if preset in list_presets() or (is_preset_file(preset) and not is_from_model):
        layers = read_preset_layers(preset)[1:]  # `config` below starts as the default preset.
    elif preset_settings is not None and "${" not in preset:
        layers = [preset_settings, {"preset": preset}]
    else:
        raise ConfigError(
            f"There is no preset {preset!r}. Choose from {list_presets()}, or pass a .yaml file."
        )
    try:
        config = OmegaConf.create(asdict(_read_default_settings()))
        OmegaConf.set_struct(config, True)  # rejects unknown keys
        for component in config.components.values():
            OmegaConf.set_struct(component, False)
        config.merge_with(*layers, _remove_component_text(stored or {}))
        for override in overrides:
            _apply_override(config, override)
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, TypeError) as error:
        key = getattr(error, "full_key", None)  # There is none for a mapping in place of a list.
        subject = f"setting {key}" if key else f"settings for the preset {preset!r}"
        raise ConfigError(
            f"Invalid {subject}: {str(error).splitlines()[0].rstrip('.')}. "
            "docs/settings.md lists the keys and their values."
        ) from error
    return parse_settings(cast(dict[str, Any], values))


def _remove_component_text(stored: Mapping[str, Any]) -> dict[str, Any]:
    components = {
        name: {
            key: value
            for key, value in component.items()
            if key != TARGET_KEY and not contains_text(value)
        }
        for name, component in stored.get("components", {}).items()
    }
    return {**stored, "components": components}


def get_preset_settings(preset: Preset, fallback: PresetSettings | None = None) -> PresetSettings:
    """The values in each `PortableSection` that `preset` changes from the default preset.

    `fallback` is the earlier result that a model file stored, for a preset that is not installed.
    """
    defaults = asdict(_read_default_settings())
    values = asdict(compose_settings(preset, preset_settings=fallback))
    changes = {
        section: {k: v for k, v in values[section].items() if v != defaults[section][k]}
        for section in get_args(PortableSection)
    }
    return {section: changed for section, changed in changes.items() if changed}


@cache
def _read_default_settings() -> Settings:
    """The default preset, with its interpolations unresolved."""
    (config,) = read_preset_layers(DEFAULT_PRESET)
    return parse_settings(cast(dict[str, Any], OmegaConf.to_container(config)))


def get_preset_ancestry(preset: Preset) -> list[str]:
    """`preset`, followed by the presets that it extends."""
    return [layer.preset for layer in reversed(read_preset_layers(preset))]


def read_preset_layers(preset: Preset) -> list[DictConfig]:
    """The files of the presets that `preset` extends, followed by that of `preset`.

    The layers of installed presets are cached, and must not be modified.
    """
    if is_preset_file(preset):
        values, parents = _read_preset_file(Path(preset).expanduser())
    else:
        values, parents = _read_installed_preset(os.fspath(preset))
    parents = [name for name in parents if name != "_self_"]
    return [*(layer for parent in parents for layer in read_preset_layers(parent)), values]


@cache
def _read_installed_preset(name: str) -> tuple[DictConfig, list[str]]:
    text = files("detfs_configs.preset").joinpath(f"{name}.yaml").read_text()
    values = cast(DictConfig, OmegaConf.create(text))
    return values, list(values.pop("defaults", []))


def _read_preset_file(path: Path) -> tuple[DictConfig, list[str]]:
    """The user's values, named after the file, and the installed presets that they extend."""
    try:
        values = OmegaConf.load(path)
    except (OSError, ValueError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise ConfigError(f"Cannot read the preset file {path}: {reason}.") from error
    if not isinstance(values, DictConfig):
        raise ConfigError(f"The preset file {path} must be a mapping of settings, not a list.")
    parents = cast(dict[str, Any], OmegaConf.to_container(values)).get("defaults") or []
    valid_parents = [*list_presets(), "_self_"]
    if not isinstance(parents, list) or any(name not in valid_parents for name in parents):
        raise ConfigError(
            f"Invalid defaults in the preset file {path}: expected a list of names from "
            f"{list_presets()}."
        )
    # With its suffix, the name differs from that of every installed preset.
    values.preset = path.name.replace("$", "_")
    values = OmegaConf.masked_copy(values, [str(key) for key in values if key != "defaults"])
    return values, [DEFAULT_PRESET, *parents]


def _apply_override(config: DictConfig, text: str) -> None:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    message = f"Cannot use the override {text!r}. Write key=value, with quotes around a path."
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise ConfigError(message) from error
    if override.is_delete() or override.is_sweep_override():
        raise ConfigError(message)
    OmegaConf.update(config, override.key_or_group, override.value())


def quote_override_value(text: str) -> str:
    """Quote and escape `text` as the value of an override."""
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def build_overrides(
    config: DictConfig, preset: Preset, *, required_keys: Collection[str]
) -> list[str]:
    """Overrides for `required_keys`, the components, and each setting that `preset` lacks."""
    preset_values = asdict(compose_settings(preset))
    del preset_values["components"]
    components = cast(dict[str, Any], OmegaConf.to_container(config.components, resolve=True))
    overrides = [
        _format_override(f"components.{name}", component)
        for name, component in components.items()
        if component != {TARGET_KEY: None}
    ]
    for key, preset_value in iter_leaves(preset_values):
        # A setting with a default in `Settings` may be absent from the preset files.
        value = OmegaConf.select(config, key, default=preset_value)
        if value != preset_value or key in required_keys:
            overrides.append(_format_override(key, value))
    return overrides


def convert_preset_to_overrides(path: Preset) -> list[str]:
    """Overrides for the values that the preset file at `path` itself sets."""
    values = dict(iter_leaves(asdict(compose_settings(path))))
    layer = cast(dict[str, Any], OmegaConf.to_container(read_preset_layers(path)[-1]))
    keys = [key for key, _ in iter_leaves(layer) if key in values and key != "preset"]
    return [_format_override(key, values[key]) for key in keys]


def _format_override(key: str, value: Any) -> str:
    return f"{key}={_format_override_value(value)}"


def _format_override_value(value: Any) -> str:
    if isinstance(value, str):
        return quote_override_value(value)
    if isinstance(value, Mapping):
        items = (f"{key}:{_format_override_value(item)}" for key, item in value.items())
        return f"{{{','.join(items)}}}"
    if isinstance(value, Sequence):
        return f"[{','.join(map(_format_override_value, value))}]"
    return "null" if value is None else str(value)


def iter_leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting in `tree`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from iter_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
