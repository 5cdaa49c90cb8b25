"""RMSNorm, optionally fused with the residual addition before it."""

from typing import overload

import torch
from torch import Tensor

from .dispatch import require, use_triton, wide_dtype
from .sink import sink_of, upcast

# The kernels hold a row in registers.
MAX_WIDTH = 16384


@overload
def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: None = None) -> Tensor: ...
@overload
def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """`x * rsqrt(mean(x^2) + eps) * weight` over the last dimension, in fp32, rounded once.

    With `residual`, normalises `x + residual` and returns `(normalised, x + residual)`.
    """
    require(
        weight.shape == x.shape[-1:] and (residual is None or residual.shape == x.shape),
        "rms_norm needs x [..., H], weight [H] and a residual of x's shape",
        x,
        weight,
        residual,
    )
    if use_triton(x, weight, residual) and x.shape[-1] <= MAX_WIDTH:
        from . import norm_triton

        return norm_triton.RMSNorm.apply(x, weight, eps, residual, sink_of(weight))
    return rms_norm_reference(x, weight, eps, residual)


def rms_norm_reference(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    wide = total.to(wide_dtype(total))
    normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)
    out = (normed * upcast(weight, torch.promote_types(wide.dtype, weight.dtype))).to(total.dtype)
    return out if residual is None else (out, total)
