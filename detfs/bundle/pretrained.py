"""The starting points of training: a preset's shipped model, or one with random heads."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import as_file, files

from detfs.bundle.components import ComponentClasses, get_stored_components, set_component_classes
from detfs.bundle.model import Model, build_model
from detfs.bundle.serialization import load_model
from detfs.config import Preset, compose_settings, get_preset_ancestry, get_preset_settings
from detfs.errors import ConfigError
from detfs.settings import Settings


def load_pretrained_model(
    preset: Preset,
    *,
    device: str | None,
    overrides: Sequence[str],
    components: ComponentClasses | None = None,
) -> Model:
    """Load the shipped heads of `preset`, or of the nearest preset that it extends."""
    settings = set_component_classes(compose_settings(preset, overrides=overrides), components)
    weights_directory = files("detfs") / "weights"
    ancestor, weights_file = next(
        (name, file)
        for name in get_preset_ancestry(preset)
        if (file := weights_directory / f"{name}.safetensors").is_file()
    )
    if reason := _find_unsupported_setting(settings, compose_settings(ancestor)):
        raise ConfigError(
            f"The preset {os.fspath(preset)!r} has no shipped heads for {reason}. Train a base "
            "model with the same settings in `Detector.train` or `detfs train`, and load that "
            "instead."
        )
    with as_file(weights_file) as path:
        return load_model(
            path, device=device, overrides=overrides, as_preset=preset, components=components
        )


def create_untrained_model(settings: Settings, preset: Preset, *, device: str | None) -> Model:
    """`settings` were composed from `preset`, whose values the model keeps."""
    return replace(
        build_model(settings, device=device), preset_settings=get_preset_settings(preset)
    )


def _find_unsupported_setting(settings: Settings, shipped: Settings) -> str | None:
    if settings.backbone.trainable:
        return "a trainable backbone"
    if components := get_stored_components(settings):
        return f"components.{next(iter(components))}"
    # Another owner's repository may be a copy of the backbone, which its checksum shows.
    name = settings.backbone.name
    return name if name != shipped.backbone.name and name.startswith("timm/") else None
