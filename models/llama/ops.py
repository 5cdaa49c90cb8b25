"""The operations of our decoder, in two versions: our kernels and plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from yafsdp import kernels
from yafsdp.kernels.activation import swiglu_reference
from yafsdp.kernels.cross_entropy import linear_cross_entropy_reference


@dataclass(frozen=True)
class Ops:
    """Each has the signature of the function of its name in `yafsdp.kernels`."""

    linear: Callable[..., Tensor]
    embedding: Callable[..., Tensor]
    rms_norm: Callable[..., Any]
    swiglu: Callable[..., Tensor]
    rope: Callable[..., tuple[Tensor, Tensor]]
    linear_cross_entropy: Callable[..., Tensor]
    fused: bool = False
    """Whether a block may run as fused halves, which call none of the above."""


def _rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Any:
    total = x if residual is None else x + residual
    normed = F.rms_norm(total, weight.shape, weight, eps)
    return normed if residual is None else (normed, total)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos[:, None], sin[:, None]

    def rotate(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)

    return rotate(q), rotate(k)


def select_ops(fused: bool) -> Ops:
    """Our kernels, which also write weight gradients into the engine's buffer, or plain ops."""
    if not fused:
        loss = linear_cross_entropy_reference
        return Ops(F.linear, F.embedding, _rms_norm, swiglu_reference, _rope, loss)
    return Ops(
        kernels.linear,
        kernels.embedding,
        kernels.rms_norm,
        kernels.swiglu,
        kernels.rope,
        kernels.linear_cross_entropy,
        fused=True,
    )
