"""The user's own backbone, head and loss, which the `components` settings name.

A `_target_` comes only from the caller: a preset file, an override, or a class. A model file
supplies only the constructor's numbers and flags. Its `_target_` appears only in error messages.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from detfs.bundle.runtime import use_seed
from detfs.errors import ConfigError, ModelError
from detfs.modeling.backbones.feature_extractor import FrozenExtractor, compute_tensor_checksum
from detfs.modeling.roi_heads.custom_head import CustomHead
from detfs.settings import TARGET_KEY, Component, Settings, format_stored_component

type ComponentClasses = Mapping[str, Callable[..., Any]]
type StoredComponents = dict[Literal["backbone", "head"], Component]  # A loss has no weights.


def set_component_classes(settings: Settings, classes: ComponentClasses | None) -> Settings:
    """Return `settings` with these classes, or other factories, as the `_target_` values."""
    components = dict(vars(settings.components))
    for name, factory in (classes or {}).items():
        if name not in components or not callable(factory):
            raise ConfigError(
                f"Invalid `components` item {name!r}: expected a class for one of "
                f"{list(components)}."
            )
        components[name] = components[name] | {TARGET_KEY: factory}
    return replace(settings, components=replace(settings.components, **components))


def get_stored_components(settings: Settings) -> StoredComponents:
    components: StoredComponents = {
        "backbone": settings.components.backbone,
        "head": settings.components.head,
    }
    return {
        name: format_stored_component(value)
        for name, value in components.items()
        if value[TARGET_KEY]
    }


def check_stored_components(stored: StoredComponents, settings: Settings, path: Path) -> None:
    """Raise `ConfigError` unless `settings` has exactly the components that `path` needs."""
    passed = get_stored_components(settings)
    if missing_names := sorted(stored.keys() - passed.keys()):
        name = missing_names[0]
        raise ConfigError(
            f"{path} has a custom {name}, {stored[name].get(TARGET_KEY)!r}, and detfs imports "
            f"nothing that a model file names. If you trust that class, pass --set "
            f'components.{name}._target_=CLASS, or in Python components={{"{name}": CLASS}}.'
        )
    if extra_names := sorted(passed.keys() - stored.keys()):
        raise ConfigError(
            f"{path} was trained without components.{extra_names[0]}. Train a base model with it "
            "in `detfs train`, and pass that as --model."
        )
    for name, component in stored.items():
        if missing_keys := sorted(component.keys() - passed[name].keys()):
            raise ConfigError(
                f"{path} was trained with the setting {f'components.{name}.{missing_keys[0]}'!r}. "
                "A model stores no text arguments, since they may be paths. Set it again."
            )


def build_component(settings: Settings, name: str, **arguments: Any) -> Any:
    """Call the `_target_` of a component with its own settings and `arguments`, or return None."""
    options = dict(getattr(settings.components, name))
    if (target := options.pop(TARGET_KEY)) is None:
        if options:
            raise ConfigError(f"components.{name} has arguments, but no _target_. Set it.")
        return None
    factory = _import_target(target, name) if isinstance(target, str) else target
    try:
        inspect.signature(factory).bind(**options, **arguments)
    except TypeError as error:
        keys = ", ".join([*arguments, *options]) or "no arguments"
        raise ConfigError(f"Cannot call components.{name} with {keys}: {error}.") from error
    return factory(**options, **arguments)


def build_custom_backbone(
    settings: Settings, *, dtype: torch.dtype, checksum: str | None
) -> FrozenExtractor | None:
    with use_seed(0):  # Random weights must be the same when the model is loaded.
        extractor = _build_module(settings, "backbone")
    if extractor is None:
        return None
    actual_checksum = compute_tensor_checksum(list(extractor.state_dict().values()))
    if checksum not in (None, actual_checksum):
        raise ModelError(
            f"components.backbone does not have the weights that the heads were trained on "
            f"(SHA-256 {actual_checksum[:12]}, expected {checksum[:12]}). Restore its weights, or "
            "train the heads again."
        )
    return FrozenExtractor(extractor=extractor, checksum=actual_checksum, dtype=dtype)


def build_custom_head(settings: Settings) -> CustomHead | None:
    sizes = {"channels": settings.network.map_channels, "width": settings.network.head_width}
    if (module := _build_module(settings, "head", **sizes)) is None:
        return None
    return CustomHead(module=module, is_channels_last=not settings.backbone.trainable, **sizes)


def build_custom_loss(settings: Settings) -> Callable[..., Any] | None:
    loss = build_component(settings, "loss")
    if loss is not None and (
        not callable(loss) or (isinstance(loss, nn.Module) and list(loss.parameters()))
    ):
        raise ConfigError("components.loss must create a callable without trainable parameters.")
    return loss


def _build_module(settings: Settings, name: str, **arguments: Any) -> nn.Module | None:
    module = build_component(settings, name, **arguments)
    if module is not None and not isinstance(module, nn.Module):
        raise ConfigError(f"components.{name} created a {type(module).__name__}, not an nn.Module.")
    return module


def _import_target(target: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import components.{name}._target_={target}: {error}. Check the name, and "
            "install its package or add its directory to PYTHONPATH."
        ) from error
