"""A detector as one file, which contains no pixels unless its replay crops are embedded."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from detfs.bundle import crops_file, tensor_file
from detfs.bundle.components import (
    ComponentClasses,
    StoredComponents,
    check_stored_components,
    get_stored_components,
    set_component_classes,
)
from detfs.bundle.input_scale import InputScale
from detfs.bundle.model import Model, build_model
from detfs.bundle.provenance import Provenance
from detfs.bundle.pyramid_builder import match_stored_architecture
from detfs.bundle.replay_buffer import CropsReference, ReplayBuffer, decode_crops
from detfs.bundle.tensor_file import build_corrupt_file_error, pop_prefixed_tensors
from detfs.config import Preset, PresetSettings, compose_settings, get_preset_settings
from detfs.data.fingerprints import FINGERPRINT_BYTES
from detfs.errors import ConfigError, ModelError
from detfs.files import check_output, is_stream
from detfs.metrics.calibration import ClassCalibration
from detfs.modeling.backbones.low_rank import LowRankAdapter, apply_adapter, get_adapter
from detfs.modeling.enhancer import ImageEnhancer
from detfs.modeling.faster_rcnn import FasterRCNN
from detfs.modeling.image_statistics import ImageStatistics
from detfs.modeling.memory_bank import MemoryBank
from detfs.modeling.ood_scorer import OutOfDistributionScorer
from detfs.modeling.repmet import Embedding
from detfs.settings import TARGET_KEY, Settings, TokenCount, Zoom
from detfs.verdict_rules import VerdictRules

log = logging.getLogger(__name__)

# Tensor keys. Those of a network start with the network's index.
ADAPTER_PREFIX = "adapter."
ENHANCER_PREFIX = "enhancer."
OOD_SCORER_PREFIX = "ood_scorer."
CROPS_PREFIX = "crops."
IMAGE_STATISTICS_PREFIX = "image_statistics."
MEMORY_BANK_PREFIX = "memory_bank."
FINGERPRINTS_KEY = "replay_buffer.fingerprints"
SHAPE_SETTINGS = ("neck_width", "map_channels", "head_width", "modes", "deformable", "student")

type StoredBackbone = dict[Literal["name", "trainable", "blocks"], Any]


class _StoredSettings(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    backbone: StoredBackbone
    network: dict[str, Any]
    predict: dict[str, Any]
    components: StoredComponents = {}


class _Metadata(msgspec.Struct, kw_only=True):
    kind: Literal["detector"] = "detector"
    preset: str
    preset_settings: PresetSettings = {}
    settings: _StoredSettings
    backbone_sha256: str
    classes: list[str]
    category_ids: dict[str, int] = {}
    ratings: dict[str, ClassCalibration] = {}
    tokens: TokenCount
    zoom: Zoom | None = None
    tiled: bool = True
    crops: CropsReference | None = None
    rules: VerdictRules = msgspec.field(default_factory=VerdictRules)
    provenance: Provenance = msgspec.field(default_factory=Provenance)


def save_model(
    model: Model,
    path: Path,
    *,
    embed_crops: bool = False,
    force: bool = False,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write `model` to `path`, and its replay crops to a crops file unless `embed_crops` is set."""
    check_output(path, "detector", force=force)
    state = _build_state(model)
    state = {name: t.to(dtype) if t.is_floating_point() else t for name, t in state.items()}
    previous_reference = crops_file.read_reference(path)
    replay_buffer = model.replay_buffer
    reference = None if replay_buffer.crops else replay_buffer.missing_crops
    if replay_buffer.crops:
        crop_tensors = crops_file.build_crop_tensors(model)
        if embed_crops:
            state |= {CROPS_PREFIX + name: tensor for name, tensor in crop_tensors.items()}
        elif is_stream(path):
            log.warning("%s is a stream, so the replay crops were not written.", path)
        else:
            reference = crops_file.write_crops(path, crop_tensors)
    elif embed_crops:
        replay_buffer.warn_if_crops_missing("no crops were embedded")
    metadata = msgspec.to_builtins(_build_metadata(model, reference))
    tensor_file.write_tensor_file(path, "detector", metadata, state, force=force)
    if previous_reference and previous_reference not in (reference, replay_buffer.missing_crops):
        crops_file.remove_unused_crops(path, previous_reference)


def load_model(
    path: Path,
    *,
    device: str | None,
    overrides: Sequence[str] = (),
    as_preset: Preset | None = None,
    components: ComponentClasses | None = None,
) -> Model:
    """Load a model. `as_preset` replaces its preset and settings; tensor shapes must not change."""
    raw_metadata, tensors = tensor_file.read_tensor_file(path)
    if raw_metadata.get("kind") == "classifier":
        raise ModelError(f"{path} is a classifier, not a detector. Use it with `detfs classify`.")
    if raw_metadata.get("kind") == "replay":
        raise ModelError(f"{path} is the crops file of a model. Pass the model file itself.")
    metadata = tensor_file.parse_metadata(path, raw_metadata, _Metadata)
    stored, preset_settings = map(
        msgspec.to_builtins, (metadata.settings, metadata.preset_settings)
    )
    try:
        saved_settings = compose_settings(
            metadata.preset, stored=stored, preset_settings=preset_settings
        )
    except ConfigError as error:
        raise build_corrupt_file_error(path, str(error)) from error
    settings = compose_settings(
        as_preset or metadata.preset,
        stored=None if as_preset else stored,
        overrides=overrides,
        preset_settings=None if as_preset else preset_settings,
    )
    settings = set_component_classes(settings, components)
    check_stored_components(metadata.settings.components, settings, path)
    if as_preset:
        preset_settings = get_preset_settings(as_preset)
    settings.backbone.blocks = settings.backbone.blocks or saved_settings.backbone.blocks
    get_shape = attrgetter(
        "backbone.blocks", "backbone.trainable", *(f"network.{key}" for key in SHAPE_SETTINGS)
    )
    if get_shape(settings) != get_shape(saved_settings):
        raise ConfigError(
            f"The overrides change the shape of the network in {path}. "
            "That can only be chosen in `detfs train`."
        )
    model = replace(
        build_model(settings, device=device, checksum=metadata.backbone_sha256),
        classes=metadata.classes,
        scale=InputScale(metadata.tokens, metadata.zoom, metadata.tiled),
        calibrations=metadata.ratings,
        rules=metadata.rules,
        category_ids=metadata.category_ids,
        preset_settings=preset_settings,
        provenance=metadata.provenance,
    )
    return _restore_state(model, tensors, path, metadata.crops)


def get_stored_backbone(settings: Settings) -> StoredBackbone:
    """The backbone's settings without `backbone.folder`, which is a local path."""
    backbone = settings.backbone
    return {"name": backbone.name, "trainable": backbone.trainable, "blocks": backbone.blocks}


def _build_metadata(model: Model, crops: CropsReference | None) -> _Metadata:
    settings = model.settings
    return _Metadata(
        preset=settings.preset,
        preset_settings=get_preset_settings(settings.preset, model.preset_settings),
        settings=_StoredSettings(
            get_stored_backbone(settings),
            asdict(settings.network),
            asdict(settings.predict),
            get_stored_components(settings),
        ),
        backbone_sha256=model.backbone.checksum,
        classes=model.classes,
        category_ids=dict(sorted(model.category_ids.items())),
        ratings=dict(sorted(model.calibrations.items())),
        tokens=model.scale.tokens,
        zoom=model.scale.zoom,
        tiled=model.scale.tiled,
        crops=crops,
        rules=model.rules,
        provenance=model.provenance,
    )


def _build_state(model: Model) -> dict[str, Tensor]:
    state = nn.ModuleList(model.networks).state_dict()
    optional_components = {
        ADAPTER_PREFIX: get_adapter(model.backbone),
        ENHANCER_PREFIX: model.enhancer,
        OOD_SCORER_PREFIX: model.ood_scorer,
        IMAGE_STATISTICS_PREFIX: model.image_statistics,
        MEMORY_BANK_PREFIX: model.memory_bank,
    }
    for prefix, component in optional_components.items():
        if component is not None:
            state |= component.state_dict(prefix=prefix)
    has_learned = model.classes or model.memory_bank is not None
    if has_learned and len(model.replay_buffer.fingerprints):
        state[FINGERPRINTS_KEY] = torch.from_numpy(model.replay_buffer.fingerprints)
    return state


def _restore_state(
    model: Model, tensors: dict[str, Tensor], path: Path, crops: CropsReference | None
) -> Model:
    """The inverse of `_build_state`, into a `model` that has its classes and random weights."""
    ood_tensors = pop_prefixed_tensors(tensors, OOD_SCORER_PREFIX)
    statistics_tensors = pop_prefixed_tensors(tensors, IMAGE_STATISTICS_PREFIX)
    bank_tensors = pop_prefixed_tensors(tensors, MEMORY_BANK_PREFIX)
    try:
        replay_buffer = _pop_replay_buffer(tensors, model.classes, path, crops)
        if adapter_tensors := pop_prefixed_tensors(tensors, ADAPTER_PREFIX):
            adapter = LowRankAdapter.from_state_dict(adapter_tensors)
            model = replace(model, backbone=apply_adapter(model.backbone, adapter))
        enhancer = _pop_enhancer(tensors, model.runtime.device)
        networks = _load_networks(model, tensors)
        model = replace(model, networks=networks, enhancer=enhancer, replay_buffer=replay_buffer)
        class_count = sum(network.class_count for network in networks)
        if not len(model.classes) == len(set(model.classes)) == class_count:
            raise build_corrupt_file_error(path, "Its class names do not fit its weights.")
        if ood_tensors:
            ood_scorer = _load_ood_scorer(ood_tensors, model.get_network_indices().cpu())
            model = replace(model, ood_scorer=ood_scorer.to(model.runtime.device))
        if statistics_tensors:
            token_dim = model.network.token_dim or model.backbone.token_dim
            statistics = ImageStatistics.from_state_dict(statistics_tensors, token_dim=token_dim)
            model = replace(model, image_statistics=statistics)
        if bank_tensors:
            bank = MemoryBank.from_state_dict(bank_tensors, token_dim=model.backbone.token_dim)
            model = replace(model, memory_bank=bank.to(model.runtime.device))
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if model.settings.components.head[TARGET_KEY]:
            raise ModelError(
                f"The tensors of {path} do not fit components.head. Pass the class and the "
                "arguments that it was trained with."
            ) from error
        reason = "Its tensors do not fit its settings and classes."
        raise build_corrupt_file_error(path, reason) from error
    return model


def _pop_replay_buffer(
    tensors: dict[str, Tensor], classes: list[str], path: Path, reference: CropsReference | None
) -> ReplayBuffer:
    fingerprints = tensors.pop(FINGERPRINTS_KEY, torch.zeros(0)).numpy().astype(np.uint8)
    replay_buffer = ReplayBuffer(fingerprints=fingerprints.reshape(-1, FINGERPRINT_BYTES))
    crop_tensors = pop_prefixed_tensors(tensors, CROPS_PREFIX) or (
        reference and crops_file.read_crops(path, reference)
    )
    if not crop_tensors:
        return replace(replay_buffer, missing_crops=reference)
    arrays = {name: tensor.numpy() for name, tensor in crop_tensors.items()}
    return replace(replay_buffer, crops=decode_crops(arrays, classes))


def _load_ood_scorer(
    tensors: dict[str, Tensor], network_indices: Tensor
) -> OutOfDistributionScorer:
    embedding = Embedding(width=len(tensors["embedding.mean"]), hidden=0)
    embedding.load_state_dict(pop_prefixed_tensors(tensors, "embedding."))
    if len(tensors["image_ids"]) != len(network_indices):
        raise ValueError("image_ids must have one row for each class.")
    return OutOfDistributionScorer(embedding=embedding, network_indices=network_indices, **tensors)


def _pop_enhancer(tensors: dict[str, Tensor], device: torch.device) -> ImageEnhancer | None:
    if not (state := pop_prefixed_tensors(tensors, ENHANCER_PREFIX)):
        return None
    with torch.device("meta"):
        enhancer = ImageEnhancer()
    enhancer.to_empty(device=device)
    enhancer.load_state_dict(state)
    return enhancer


def _load_networks(model: Model, tensors: dict[str, Tensor]) -> list[FasterRCNN]:
    """Load the networks of `model` from `tensors`, whose keys start with each network's index."""
    networks: list[FasterRCNN] = []
    while not networks or f"{len(networks)}.base_prototypes" in tensors:
        state = pop_prefixed_tensors(tensors, f"{len(networks)}.")
        network = copy.deepcopy(model.network)
        network = match_stored_architecture(network, model.settings, state)
        network.resize_and_load_state(state)
        networks.append(network)
    if tensors:
        raise KeyError(f"Unexpected tensors: {sorted(tensors)}")
    return networks
