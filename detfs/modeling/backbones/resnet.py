"""The trainable backbone of the `paper` preset. It is part of the network, and saved with it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detfs.errors import ModelError
from detfs.modeling.backbones.frozen_vit import PATCH, Features, find_weights
from detfs.modeling.backbones.timm_models import (
    create_timm_extractor,
    get_stem_parameters,
    is_pyramid,
)


class IdentityBackbone(nn.Module):
    """The backbone of a network that contains its ResNet: the features are only the pixels."""

    checksum = ""
    fingerprint = "pixels"
    block_count = 1  # one block of zero channels
    token_dim = 0
    bytes_per_token = 3 * PATCH**2

    def forward(self, pixels: Tensor) -> Features:
        batch_size, height, width, _ = pixels.shape
        return Features(torch.empty(batch_size, height // PATCH, width // PATCH, 0), pixels)


def build_resnet(name: str, stages: Sequence[int], *, deformable: bool = False) -> Any:
    """Build a random ResNet, or another convolutional network of timm, for a hub `name`.

    The stem, stage 1 and all batch norms are frozen: the extractor stays in eval mode.
    """
    if not stages or list(stages) != list(range(stages[0], 5)) or stages[0] < 1:
        raise ModelError(
            f"backbone.blocks is {list(stages)}. A ResNet needs consecutive stages that end at 4, "
            "such as [2,3,4]."
        )
    resnet = create_timm_extractor(name, stages)
    if not is_pyramid(resnet):
        raise ModelError(
            f"backbone.name is {name}, but a trainable backbone must be a convolutional network "
            "that takes images of any size, such as timm/resnet50.tv_in1k."
        )
    if deformable:
        _replace_convolutions(resnet, name)
    for module in resnet.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    for parameter in get_stem_parameters(resnet):
        parameter.requires_grad_(False)
    return resnet


def extract_stages(resnet: Any, pixels: Tensor) -> list[Tensor]:
    """The (B, C, H, W) maps of `resnet` for (B, H, W, 3) RGB `pixels` in [0, 255]."""
    config = resnet.pretrained_cfg
    mean, std = torch.tensor([config["mean"], config["std"]], device=pixels.device) * 255
    return list(resnet(((pixels - mean) / std).permute(0, 3, 1, 2)))


def _replace_convolutions(resnet: Any, name: str) -> None:
    """Make the last block of stages 2 and 3 deformable, and every block of stage 4."""
    from detfs.modeling.backbones.deformable import DeformableConv  # slow to import

    blocks = []
    if hasattr(resnet, "layer4"):
        blocks = [resnet.layer2[-1], resnet.layer3[-1], *resnet.layer4]
    convolutions = [getattr(block, "conv2", None) for block in blocks]
    if not blocks or not all(isinstance(layer, nn.Conv2d) for layer in convolutions):
        raise ModelError(f"network.deformable=true needs a ResNet, but backbone.name is {name}.")
    for block in blocks:
        block.conv2 = DeformableConv(block.conv2)


def load_imagenet_weights(
    resnet: nn.Module, name: str, stages: Sequence[int], directory: str | None
) -> None:
    """Load all weights but the offsets of deformable convolutions."""
    pretrained = create_timm_extractor(name, stages, find_weights(name, directory))
    resnet.load_state_dict(resnet.state_dict() | pretrained.state_dict())
