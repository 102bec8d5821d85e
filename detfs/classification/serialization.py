"""Saving and loading a classifier, in the same file format as a detector."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from detfs.bundle import tensor_file
from detfs.bundle.components import StoredComponents, check_stored_components, get_stored_components
from detfs.bundle.model import load_frozen_backbone
from detfs.bundle.runtime import choose_runtime
from detfs.bundle.serialization import StoredBackbone, get_stored_backbone, load_model
from detfs.classification.encoders import Conv4, FrozenEncoder
from detfs.classification.laso import LaSO, MultiLabelProbe
from detfs.classification.methods.registry import DEFAULT_METHOD, GRAPH_PROTOTYPE_NAMES
from detfs.classification.model import (
    ClassifierModel,
    build_classifier,
    build_conv4_classifier,
    build_from_detector,
)
from detfs.config import PresetSettings, compose_settings, get_preset_settings
from detfs.errors import ConfigError
from detfs.modeling.repmet import Embedding
from detfs.settings import TARGET_KEY

STORED_SETTING_KEYS = ("encoder", "side", "tolerance")


class _StoredSettings(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    backbone: StoredBackbone
    classify: dict[str, Any]
    components: StoredComponents = {}


class _Metadata(msgspec.Struct):
    preset: str
    settings: _StoredSettings
    backbone_sha256: str | None
    method: str
    method_trained: bool
    seen: list[str]  # the training classes
    classes: list[str]
    preset_settings: PresetSettings = {}
    multi_label_classes: list[str] = []


def save_classifier(model: ClassifierModel, path: Path, *, force: bool = False) -> None:
    settings, encoder = model.settings, model.encoder
    stored = _StoredSettings(
        get_stored_backbone(settings),
        {key: getattr(settings.classify, key) for key in STORED_SETTING_KEYS},
        {name: value for name, value in get_stored_components(settings).items() if name != "head"},
    )
    checksum = None if isinstance(encoder, Conv4) else encoder.backbone.checksum
    metadata = _Metadata(
        preset=settings.preset,
        settings=stored,
        backbone_sha256=checksum,
        method=model.method_name,
        method_trained=model.is_method_trained,
        seen=model.training_classes,
        classes=model.classes,
        preset_settings=get_preset_settings(settings.preset, model.preset_settings),
        multi_label_classes=model.probe.classes if model.probe else [],
    )
    stored_encoder = encoder if isinstance(encoder, Conv4) else encoder.embedding
    state = stored_encoder.state_dict(prefix="encoder.")
    state |= model.method.state_dict(prefix="method.") | {"base_prototypes": model.base_prototypes}
    if model.support_features is not None and model.support_labels is not None:
        state |= {"features": model.support_features, "labels": model.support_labels}
    if model.laso is not None:
        state |= model.laso.state_dict(prefix="laso.")
    if model.probe is not None:  # safetensors rejects a `median` that shares LaSO's storage.
        state |= {"probe.median": model.probe.median.clone(), "probe.weights": model.probe.weights}
    tensor_file.write_tensor_file(
        path, "classifier", msgspec.to_builtins(metadata), state, force=force
    )


def load_classifier(path: Path, *, device: str | None, overrides: Sequence[str]) -> ClassifierModel:
    """Load a classifier, or build one on the backbone and embedding of a detector file."""
    if tensor_file.read_metadata(path).get("kind") != "classifier":
        detector = load_model(path, device=device, overrides=overrides)
        return build_from_detector(detector, DEFAULT_METHOD)
    raw_metadata, tensors = tensor_file.read_tensor_file(path)
    metadata = tensor_file.parse_metadata(path, raw_metadata, _Metadata)
    if "method.layers.0.aggregation_weights" in tensors:
        metadata.method = GRAPH_PROTOTYPE_NAMES.get(metadata.method, metadata.method)
    stored, preset_settings = map(
        msgspec.to_builtins, (metadata.settings, metadata.preset_settings)
    )
    compose = partial(
        compose_settings, metadata.preset, stored=stored, preset_settings=preset_settings
    )
    try:
        saved_settings = compose().classify
    except ConfigError as error:
        raise tensor_file.build_corrupt_file_error(path, str(error)) from error
    settings = compose(overrides=overrides)
    settings.components.head = {TARGET_KEY: None}  # A classifier has no box head.
    check_stored_components(metadata.settings.components, settings, path)
    get_shape = attrgetter("encoder", "side")
    if get_shape(settings.classify) != get_shape(saved_settings):
        raise ConfigError(f"classify.encoder and classify.side of {path} cannot be changed.")
    try:
        if saved_settings.encoder != "frozen":
            model = build_conv4_classifier(settings, device, metadata.method)
            model.encoder.load_state_dict(tensor_file.pop_prefixed_tensors(tensors, "encoder."))
        else:
            runtime = choose_runtime(device, settings.precision)
            backbone = load_frozen_backbone(
                settings, dtype=runtime.dtype, checksum=metadata.backbone_sha256
            )
            embedding = Embedding(
                width=backbone.width, hidden=len(tensors["encoder.residual_weight"])
            )
            embedding.load_state_dict(tensor_file.pop_prefixed_tensors(tensors, "encoder."))
            encoder = FrozenEncoder(backbone=backbone, embedding=embedding)
            model = build_classifier(
                settings, runtime, encoder, tensors["base_prototypes"], metadata.method
            )
        model.method.load_state_dict(tensor_file.pop_prefixed_tensors(tensors, "method."))
        model = replace(
            model,
            is_method_trained=metadata.method_trained,
            training_classes=metadata.seen,
            preset_settings=preset_settings,
        )
        model = _restore_multi_label_state(model, metadata.multi_label_classes, tensors)
        return _restore_supports(model, metadata.classes, tensors) if metadata.classes else model
    except (KeyError, RuntimeError) as error:
        raise tensor_file.build_corrupt_file_error(
            path, "Its weights do not match its settings."
        ) from error


def _restore_multi_label_state(
    model: ClassifierModel, classes: list[str], tensors: dict[str, Tensor]
) -> ClassifierModel:
    dim, device = 2 * model.encoder.dim, model.runtime.device
    if state := tensor_file.pop_prefixed_tensors(tensors, "laso."):
        with torch.device("meta"):
            laso = LaSO(dim=dim, class_count=len(state["classifier.bias"]))
        laso.to_empty(device=device).load_state_dict(state)
        model = replace(model, laso=laso.eval())
    if classes:
        median, weights = (tensors[f"probe.{name}"].to(device) for name in ("median", "weights"))
        if median.shape != (dim,) or weights.shape != (1 + dim, len(classes)):
            raise KeyError("probe")
        model = replace(model, probe=MultiLabelProbe(classes, median, weights))
    return model


def _restore_supports(
    model: ClassifierModel, classes: list[str], tensors: dict[str, Tensor]
) -> ClassifierModel:
    features, labels = (tensors[name].to(model.runtime.device) for name in ("features", "labels"))
    has_all_classes = labels.unique().tolist() == list(range(len(classes)))
    if not has_all_classes or features.shape != (len(labels), model.encoder.dim):
        raise KeyError("supports")
    return replace(model, classes=classes, support_features=features, support_labels=labels)
