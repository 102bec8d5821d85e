"""Low-rank updates (LoRA, Hu et al. 2022) of the linear layers of a frozen ViT."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from detfs.modeling.backbones.feature_extractor import compute_tensor_checksum
from detfs.modeling.backbones.frozen_vit import FrozenViT
from detfs.modeling.backbones.fused_ops import FrozenLinear


def _list_linear_layers(module: nn.Module) -> list[FrozenLinear]:
    return [layer for layer in module.modules() if isinstance(layer, FrozenLinear)]


class LowRankAdapter(nn.Module):
    """Two factors for each linear layer of a ViT, including the patch embedding."""

    def __init__(self, *, up: list[Tensor], down: list[Tensor]) -> None:
        super().__init__()
        self.up = nn.ParameterList(up)  # (output width, rank) each
        self.down = nn.ParameterList(down)  # (rank, input width) each

    @classmethod
    def create_identity(cls, backbone: FrozenViT, *, rank: int) -> LowRankAdapter:
        shapes = [layer.weight.shape for layer in _list_linear_layers(backbone.vit)]
        return cls(
            up=[torch.zeros(rows, rank) for rows, _ in shapes],
            down=[torch.randn(rank, columns) / columns**0.5 for _, columns in shapes],
        )

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> LowRankAdapter:
        up, down = (
            [state[f"{name}.{index}"].float() for index in range((len(state) + 1) // 2)]
            for name in ("up", "down")
        )
        return cls(up=up, down=down)


class AdaptedViT(FrozenViT):
    """`pretrained` with a copy of `adapter` merged into its weights, so it is equally fast.

    It shares all other tensors with `pretrained`, and has the same `checksum`.
    """

    def __init__(self, *, pretrained: FrozenViT, adapter: LowRankAdapter) -> None:
        shared = {id(tensor): tensor for tensor in pretrained.state_dict(keep_vars=True).values()}
        super().__init__(vit=copy.deepcopy(pretrained.vit, shared), checksum=pretrained.checksum)
        self.pretrained = pretrained
        self.adapter = copy.deepcopy(adapter).to(pretrained.vit.position_grid.device)
        self._adapter_checksum = compute_tensor_checksum(list(adapter.parameters()))
        with torch.no_grad():
            self.merge_adapter()

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} {self._adapter_checksum}"

    def merge_adapter(self) -> None:
        """Set the weights from the current factors. Gradients of the tokens reach the factors."""
        layers, originals = map(_list_linear_layers, (self.vit, self.pretrained.vit))
        factors = self.adapter.up, self.adapter.down
        for layer, original, up, down in zip(layers, originals, *factors, strict=True):
            weight = original.weight.float()
            # Updates are relative to each row's norm, since the folded scales differ widely.
            with torch.autocast(weight.device.type, enabled=False):
                merged = weight.addmm(up * weight.norm(dim=1, keepdim=True), down)
            layer.set_weight(merged.to(original.weight.dtype))


def get_adapter(backbone: nn.Module) -> LowRankAdapter | None:
    return backbone.adapter if isinstance(backbone, AdaptedViT) else None


def remove_adapter[Backbone: nn.Module](backbone: Backbone) -> Backbone | FrozenViT:
    return backbone.pretrained if isinstance(backbone, AdaptedViT) else backbone


def apply_adapter(backbone: nn.Module, adapter: LowRankAdapter) -> AdaptedViT:
    """`backbone` with `adapter`, which replaces any earlier one."""
    backbone = remove_adapter(backbone)
    if not isinstance(backbone, FrozenViT):
        raise TypeError(f"An adapter needs a FrozenViT, not a {type(backbone).__name__}.")
    return AdaptedViT(pretrained=backbone, adapter=adapter)
