"""The types and valid ranges of the settings. Their values are in configs/preset/."""

import operator
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, inspect

from detfs.errors import ConfigError

MIN_TOKEN_COUNT = 16
TARGET_KEY = "_target_"
STUDENT_BACKBONE = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
STUDENT_STEPS = 800

type Fraction = Annotated[float, Meta(ge=0, le=1)]
type NonNegative = Annotated[float, Meta(ge=0)]
type LossWeight = Annotated[float, Meta(ge=0, le=1000)]
type Effort = Annotated[float, Meta(ge=0.001, le=1000)]
type CosineDistance = Annotated[float, Meta(ge=0, le=2)]
type LayerWidth = Annotated[int, Meta(ge=1, le=4096)]
type BatchSize = Annotated[int, Meta(ge=1, le=4096)]
type TokenCount = Annotated[int, Meta(ge=MIN_TOKEN_COUNT, le=100_000)]
type Zoom = Annotated[float, Meta(ge=0.01, le=4)]
type Component = dict[str, Any]  # a `_target_`, which may be null, and its keyword arguments


@dataclass
class BackboneSettings:
    name: str
    folder: str | None
    trainable: bool
    blocks: list[int]  # `build_model` replaces an empty list by the backbone's default


@dataclass
class NetworkSettings:
    neck_width: LayerWidth
    map_channels: Annotated[int, Meta(ge=1, le=1024)]
    head_width: LayerWidth
    classifier: Literal["repmet", "cosine"]
    modes: Annotated[int, Meta(ge=1, le=100)]
    sigma: Annotated[float, Meta(ge=0.01, le=100)]
    margin: Annotated[float, Meta(ge=-4, le=4)]
    deformable: bool = False
    training_proposals: Annotated[int, Meta(ge=1, le=5000)] = 2000
    hard_examples: Annotated[int, Meta(ge=1, le=5000)] = 512
    student: bool = False  # set by distillation


@dataclass
class ComponentSettings:
    backbone: Component
    head: Component
    loss: Component


@dataclass
class LossSettings:
    proposal_box_weight: LossWeight
    proposal_score_weight: LossWeight
    box_weight: LossWeight
    quality_weight: LossWeight
    class_weight: LossWeight
    margin_weight: LossWeight
    custom_weight: LossWeight


@dataclass
class CacheSettings:
    folder: str | None
    gigabytes: Annotated[float, Meta(ge=0, le=1_000_000)]


@dataclass
class TrainSettings:
    tokens: Annotated[int, Meta(ge=MIN_TOKEN_COUNT, le=10_000)]
    epochs: Annotated[int, Meta(ge=1, le=10_000)]
    batch_size: BatchSize
    learning_rate: NonNegative
    background_weight: Annotated[float, Meta(ge=0, le=100)]
    workers: Annotated[int, Meta(ge=0, le=256)] | None
    checkpoint_seconds: NonNegative
    decay_points: list[Fraction] = field(default_factory=list)


@dataclass
class LearnSettings:
    tokens: TokenCount | None
    zoom: Zoom | None
    detail: Annotated[float, Meta(ge=0.01, le=1)]
    effort: Effort
    learning_rate: NonNegative
    class_maps: bool
    gentle_rate: NonNegative
    memory: Annotated[float, Meta(ge=0, le=1000)]


@dataclass
class AdaptSettings:
    effort: Effort
    learning_rate: NonNegative
    restorer: bool
    render: bool
    labels: bool
    target_weight: LossWeight
    image_weight: LossWeight
    instance_weight: LossWeight
    regularisation: LossWeight
    retreat: Fraction
    pseudo_labels: bool = True
    epochs: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    adapter_steps: Annotated[int, Meta(ge=0, le=1_000_000)] = 0
    adapter_rank: LayerWidth = 32
    adapter_detection_weight: LossWeight = 0
    consistency_weight: LossWeight = 10


@dataclass
class PredictSettings:
    threshold: Fraction | None
    tolerance: CosineDistance
    proposals: Annotated[int, Meta(ge=1, le=5000)]
    nms_iou: Fraction
    check_images: bool = True
    anomalies: bool = True


@dataclass
class ClassifySettings:
    encoder: Literal["frozen", "conv4", "conv4-wide"]
    side: Annotated[int, Meta(ge=16, le=1024)]
    tolerance: CosineDistance
    ways: int
    shots: Annotated[list[int], Meta(min_length=1)]
    queries: int
    episodes: BatchSize
    steps: Annotated[int, Meta(ge=1, le=10**8)]
    learning_rate: NonNegative
    method_rate: NonNegative
    symbols: bool
    labeled_fraction: Annotated[float, Meta(gt=0, le=1)] = 1
    halving_steps: Annotated[int, Meta(ge=1, le=10**8)] | None = None


@dataclass
class Settings:
    preset: str
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    precision: Literal["auto", "bf16", "fp32"]
    log_dir: str | None
    backbone: BackboneSettings
    network: NetworkSettings
    components: ComponentSettings
    loss: LossSettings
    cache: CacheSettings
    train: TrainSettings
    learn: LearnSettings
    adapt: AdaptSettings
    predict: PredictSettings
    classify: ClassifySettings


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Validate nested `values`. A `ConfigError` names the first invalid key."""
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        reason, _, key = str(error).removesuffix("`").rpartition(" - at `$.")
        raise ConfigError(
            f"Invalid setting {key}: {_format_constraint(key) or reason}. "
            "docs/settings.md lists the keys and their values."
        ) from error
    for name, component in vars(settings.components).items():
        _validate_component(component, f"components.{name}")
    return settings


def _validate_component(component: Component, key: str) -> None:
    target = component.setdefault(TARGET_KEY, None)
    if not (target is None or callable(target) or (target and isinstance(target, str))):
        raise ConfigError(f"Invalid setting {key}._target_: expected a name, as in module.Class.")
    for name, value in component.items():
        if isinstance(value, Mapping) and TARGET_KEY in value:
            raise ConfigError(
                f"Invalid setting {key}.{name}: an argument cannot have a _target_. Create that "
                "object in the constructor."
            )


def format_component(component: Component) -> Component:
    """Return `component`, with the qualified name of a `_target_` that is a class."""
    if not callable(target := component[TARGET_KEY]):
        return component
    named = target if hasattr(target, "__qualname__") else type(target)
    return component | {TARGET_KEY: f"{named.__module__}.{named.__qualname__}"}


def contains_text(value: Any) -> bool:
    """Whether a component's argument has a string, which may be a path or name code to run."""
    if isinstance(value, Mapping):
        return any(map(contains_text, value.values()))
    return isinstance(value, str) or (isinstance(value, list) and any(map(contains_text, value)))


def format_stored_component(component: Component) -> Component:
    """Return `component` as a model file has it: each text argument is only marked as required."""
    values = {key: "???" if contains_text(value) else value for key, value in component.items()}
    return values | {TARGET_KEY: format_component(component)[TARGET_KEY]}


def _format_constraint(key: str) -> str | None:
    """All valid values of the dotted `key`. msgspec's message omits choices and one bound."""
    field_type: Any = inspect.type_info(Settings)
    for name in key.split("."):
        field_types = {item.name: item.type for item in getattr(field_type, "fields", ())}
        field_type = field_types.get(name)
    match getattr(field_type, "types", [field_type])[0]:
        case inspect.LiteralType(values=choices):
            return f"the value must be one of {choices}"
        case inspect.IntType(ge=int(minimum), le=int(maximum)):
            return f"the value must be an integer from {minimum} to {maximum}"
        case inspect.FloatType(ge=minimum, le=maximum) if None not in (minimum, maximum):
            return f"the value must be a number from {minimum} to {maximum}"
    return None


def replace_seed(settings: Settings, seed: int) -> Settings:
    """A validated copy of `settings` with this `seed`, which may be a NumPy integer."""
    return parse_settings(asdict(settings) | {"seed": operator.index(seed)})
