"""Feature extractors for timm's architectures. timm is imported late, because that is slow."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from detfs.errors import ModelError

# Stage n has the stride 2 ** (n + 1). Classes are embedded from the last, and stage 4 is coarser
# than the tokens.
DEFAULT_STAGES = (1, 2, 3)


def find_architecture(name: str) -> str | None:
    """timm's name for the hub repository `name`, with its pretrained tag if timm has that."""
    import timm

    tagged_name = name.rpartition("/")[2]
    architecture = tagged_name.partition(".")[0]
    if not timm.is_model(architecture):
        return None
    is_tagged = tagged_name in timm.list_pretrained(f"{architecture}.*")
    return tagged_name if is_tagged else architecture


def select_default_blocks(depth: int) -> list[int]:
    """The blocks at one third, two thirds and the end of a ViT of `depth` blocks."""
    return sorted({max(1, round(depth * index / 3)) for index in (1, 2, 3)})


def resolve_blocks(name: str, blocks: Sequence[int]) -> list[int]:
    """Validate `blocks`, or select the default ones if it is empty. Nothing is downloaded."""
    indices = _get_feature_indices(name)
    if not _has_stages(name):
        return _check_blocks(name, blocks or select_default_blocks(len(indices)), "blocks")
    default_stages = [stage for stage in DEFAULT_STAGES if stage in indices]
    return _check_blocks(name, blocks or default_stages or list(indices), "stages")


def create_timm_extractor(
    name: str, blocks: Sequence[int], weights_path: Path | None = None
) -> Any:
    """A module in eval mode that returns the feature map of each of `blocks`.

    These are a plain ViT's blocks, counted from 1, or another network's stages. The weights are
    random without a `weights_path`.
    """
    from timm.models._features import FeatureGetterNet

    indices = [_get_feature_indices(name)[block] for block in resolve_blocks(name, blocks)]
    if not _has_stages(name):
        # Only this form applies the final normalization, which suppresses outlier channels.
        extractor = FeatureGetterNet(_load_model(name, weights_path), tuple(indices), norm=True)
        extractor.pretrained_cfg = extractor.model.pretrained_cfg
        return extractor.eval()
    # `features_only` ignores missing keys, so the complete model verifies the checkpoint first.
    weights = None if weights_path is None else _load_model(name, weights_path).state_dict()
    return _create_model(name, weights, features_only=True, out_indices=indices).eval()


def get_fixed_input_size(extractor: Any) -> tuple[int, int] | None:
    """The only (height, width) that `extractor` accepts, or None if it accepts any."""
    config = extractor.pretrained_cfg
    is_dynamic = any(getattr(module, "dynamic_img_size", False) for module in extractor.modules())
    if is_dynamic or not config.get("fixed_input_size"):
        return None
    return config["input_size"][1], config["input_size"][2]


def is_pyramid(extractor: Any) -> bool:
    """Whether `extractor` has stages of several strides, and accepts inputs of any size."""
    strides = {info["reduction"] for info in extractor.feature_info.info}
    return len(strides) > 1 and get_fixed_input_size(extractor) is None


def get_stem_parameters(extractor: Any) -> list[nn.Parameter]:
    """The parameters up to the end of stage 1."""
    # timm flattens some containers, so that `stages.0` becomes `stages_0`.
    module_names = [
        f"_{info['module']}_".replace(".", "_")
        for info in extractor.feature_info.info
        if info["reduction"] <= 4
    ]
    ends = [
        index + 1
        for index, (name, _) in enumerate(extractor.named_parameters())
        if f"_{name.removeprefix('model.')}".replace(".", "_").startswith(tuple(module_names))
    ]
    return list(extractor.parameters())[: max(ends, default=0)]


def _check_blocks(name: str, blocks: Sequence[int], unit: str) -> list[int]:
    valid_blocks = list(_get_feature_indices(name))
    if not set(blocks) <= set(valid_blocks):
        raise ModelError(
            f"backbone.blocks is {list(blocks)}, but {name} has {unit} {valid_blocks[0]} to "
            f"{valid_blocks[-1]}."
        )
    return sorted(set(blocks))


def _has_stages(name: str) -> bool:
    return len(set(_get_strides(name))) > 1


def _get_feature_indices(name: str) -> dict[int, int]:
    """For each block or stage, its index in timm's `feature_info`."""
    strides = _get_strides(name)
    if not _has_stages(name):
        return {index + 1: index for index in range(len(strides))}
    return {stride.bit_length() - 2: index for index, stride in enumerate(strides) if stride >= 4}


@cache
def _get_strides(name: str) -> tuple[int, ...]:
    with torch.device("meta"):
        model = _create_model(name, None)
    strides = tuple(int(info["reduction"]) for info in getattr(model, "feature_info", ()))
    if len(set(strides)) < 2 and not hasattr(model, "forward_intermediates"):
        raise ModelError(
            f"timm cannot extract feature maps from {name}. Set backbone.name to another model."
        )
    return strides


def _load_model(name: str, weights_path: Path | None) -> Any:
    if weights_path is None:
        return _create_model(name, None)
    try:
        # Without a memory map, a later change to the file cannot affect the weights.
        return _create_model(name, load_file(weights_path, backend="pread"))
    except (SafetensorError, KeyError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"{weights_path} is corrupt, or has another architecture. Replace it with "
            f"{weights_path.name} of {name}."
        ) from error


def _create_model(name: str, weights: dict[str, torch.Tensor] | None, **options: Any) -> Any:
    import timm

    if (architecture := find_architecture(name)) is None:
        raise ModelError(
            f"backbone.name is {name}, which is none of timm's architectures. Pass a hub "
            "repository such as timm/convnext_tiny.fb_in22k."
        )
    if weights is not None:
        if not weights:  # timm would download the weights instead.
            raise ValueError("The checkpoint has no tensors.")
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": weights}}
    if not options.get("features_only") and _supports_dynamic_size(architecture):
        options["dynamic_img_size"] = True
    # timm warns about the classifier's weights, which a feature extractor does not use.
    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(_is_error)
    try:
        return timm.create_model(architecture, **options)
    finally:
        logger.removeFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@cache
def _supports_dynamic_size(architecture: str) -> bool:
    import timm

    with torch.device("meta"):
        return hasattr(timm.create_model(architecture), "dynamic_img_size")
