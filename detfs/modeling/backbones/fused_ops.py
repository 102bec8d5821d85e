"""The transformer's linear layers and attention, each with a CPU, a generic and an export path.

All calls to PyTorch's private oneDNN operators (`torch.ops.mkldnn`) are in this module.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

REFERENCE_TOKEN_COUNT = 768  # oneDNN chooses the weight layout for about this many input rows
LN2 = math.log(2)  # attention logits are in base 2, because exp2 is faster than exp
MAX_SAFE_EXPONENT = 100  # bf16 overflows above 2**127


def has_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN has x86 kernels for `dtype`, given any limit on the instruction set."""
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


class FrozenLinear(nn.Module):
    """A linear layer. On x86 its weight is prepacked, and the GELU or the residual is fused."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, *, gelu: bool = False) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.gelu = gelu
        self._packed_weight: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed_weight": None}  # It cannot be copied or pickled.

    def set_weight(self, weight: Tensor) -> None:
        self.weight, self._packed_weight = weight, None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        needs_gradient = x.requires_grad or self.weight.requires_grad
        if (
            torch.compiler.is_exporting()
            or needs_gradient
            or not (x.is_cpu and has_onednn(x.dtype))
        ):
            x = F.linear(x, self.weight, self.bias)
            return F.gelu(x) if self.gelu else x if residual is None else x + residual
        if self._packed_weight is None:
            self._packed_weight = torch.ops.mkldnn._reorder_linear_weight(
                self.weight, REFERENCE_TOKEN_COUNT
            )
        fused_linear = torch.ops.mkldnn._linear_pointwise
        if residual is not None:
            return fused_linear.binary(x, residual, self._packed_weight, self.bias, "add")
        activation = "gelu" if self.gelu else "none"
        return fused_linear(x, self._packed_weight, self.bias, activation, [], "none")


def compute_attention(qkv: Tensor, mask: Tensor | None) -> Tensor:
    """Attention on (3, B, heads, N, D) `qkv`, whose queries are scaled to give base-2 logits."""
    query, key, value = qkv[0], qkv[1], qkv[2]
    if torch.compiler.is_exporting():
        logits = (query * LN2) @ key.mT
        return (logits if mask is None else logits + mask).softmax(-1) @ value
    if qkv.is_cpu and qkv.dtype == torch.bfloat16 and mask is None and not qkv.requires_grad:
        return compute_chunked_attention(*qkv.flatten(1, 2).contiguous()).view(qkv.shape[1:])
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=LN2)


def compute_chunked_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention in chunks of two heads, which fit the CPU cache: twice as fast as PyTorch's kernel.

    The maximum logit is subtracted only if the softmax would overflow or underflow without it.
    """
    key = key - key.mean(1, keepdim=True)  # The softmax is invariant to this, and logits shrink.
    output, buffer = torch.empty_like(query), query.new_empty(2, query.shape[1], query.shape[1])
    for queries, keys, values, outputs in zip(
        *(x.split(2) for x in (query, key, value, output)), strict=True
    ):
        weights = torch.bmm(queries, keys.mT, out=buffer[: len(outputs)]).exp2_()
        totals = weights.sum(-1, keepdim=True)
        if totals.log2().abs().max() > MAX_SAFE_EXPONENT:
            logits = torch.bmm(queries, keys.mT, out=weights)
            totals = logits.sub_(logits.amax(-1, keepdim=True)).exp2_().sum(-1, keepdim=True)
        torch.bmm(weights, values, out=outputs).div_(totals)
    return output
