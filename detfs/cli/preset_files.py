"""Making a preset file at any path an option of the tools' `preset` config group."""

from pathlib import Path

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from detfs.config import compose_settings, is_preset_file, read_preset_layers
from detfs.errors import ConfigError


def register_preset_files(argument: str) -> str:
    """Rewrite `preset=a.yaml,fast` as `preset=a_file,fast`, and store `a_file` with Hydra."""
    key, _, value = argument.partition("=")
    if key != "preset":
        return argument
    presets = [item.strip("'\"") for item in value.split(",")]
    options = [_register_file(item) if is_preset_file(item) else item for item in presets]
    if len(set(options)) < len(set(presets)):
        raise ConfigError(f"Two preset files in {argument} have the same name. Rename one.")
    return f"preset={','.join(options)}"


def get_preset(config: DictConfig) -> str:
    """The path of the job's preset file, or the name of its installed preset."""
    return str(config.get("preset_file", config.preset))


def _register_file(path: str) -> str:
    compose_settings(path)  # Hydra would accept a mistyped key.
    option = "".join(c if c.isalnum() and c.isascii() else "_" for c in f"{Path(path).stem}_file")
    node = OmegaConf.merge(*read_preset_layers(path), {"preset_file": path})
    ConfigStore.instance().store(option, node, group="preset", package="_global_", replace=True)
    return option
