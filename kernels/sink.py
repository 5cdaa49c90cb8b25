"""Layers whose weight gradient is written straight to where it is reduced.

Note [Gradient sink]
The engine sets `weight.grad_sink`, a callable, on each gathered weight. An operation reads the
attribute in forward and calls it in backward. If it returns a tensor (the weight's shape and
dtype, contiguous, holding garbage), the operation writes the whole gradient there and returns
that very tensor. If it returns None, the operation allocates as usual.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Sink = Callable[[], Tensor | None]


def sink_of(weight: Tensor) -> Sink | None:
    """The weight's sink, where this call can use one."""
    if torch.compiler.is_compiling() or not (weight.requires_grad and torch.is_grad_enabled()):
        return None
    return getattr(weight, "grad_sink", None)


def claim(sink: Sink | None) -> Tensor | None:
    """The sink's memory, unless this backward pass is itself being differentiated."""
    return None if sink is None or torch.is_grad_enabled() else sink()


def narrow_into(sink: Sink | None, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a gradient that was summed in a wider dtype, into the sink if there is one."""
    out = claim(sink)
    return grad.to(dtype) if out is None else out.copy_(grad)


def widen(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`. See Note [Gradient sink]."""
    sink = sink_of(weight)
    return weight.to(dtype) if sink is None else _Widen.apply(weight, dtype, sink)


def autocasting(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear(x, weight)`. See Note [Gradient sink]."""
    sink = sink_of(weight)
    if sink is None or autocasting(x):
        return F.linear(x, weight)
    # A recomputation stops as soon as its last tensor is saved, and a Function saves only after
    # its forward. So the product comes afterwards, and a block's last one is never repeated.
    out = _Linear.apply(x, weight, sink)
    with torch.no_grad():
        out.data = F.linear(x, weight)
    return out


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    """`F.embedding(tokens, weight)`. See Note [Gradient sink]."""
    sink = sink_of(weight)
    if sink is None:
        return F.embedding(tokens, weight)
    return _Embedding.apply(tokens, weight, sink)


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype, sink: Sink) -> Tensor:
        ctx.sink, ctx.dtype = sink, weight.dtype
        return weight.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return narrow_into(ctx.sink, grad, ctx.dtype), None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, sink: Sink) -> Tensor:
        """Returns one element in the shape of the product."""
        ctx.save_for_backward(x, weight)
        ctx.sink = sink
        return x.new_empty_strided((*x.shape[:-1], weight.shape[0]), (0,) * x.dim())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad_x = grad @ weight if ctx.needs_input_grad[0] else None
        if x.dim() != 2:
            grad, x = grad.reshape(-1, weight.shape[0]), x.reshape(-1, weight.shape[1])
        out = claim(ctx.sink)
        return grad_x, grad.T @ x if out is None else torch.mm(grad.T, x, out=out), None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, sink: Sink) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.sink, ctx.rows = sink, weight.shape[0]
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        tokens = ctx.saved_tensors[0].reshape(-1).long().contiguous()
        grad = grad.reshape(tokens.numel(), grad.shape[-1])
        sum_rows = torch.ops.aten.embedding_dense_backward
        out = claim(ctx.sink)
        if out is None:
            return None, sum_rows(grad, tokens, ctx.rows, -1, False), None
        # index_add_ would round a frequent token's sum to 16 bits after every term, in no fixed
        # order. So torch's own backward sums into a table of one row per token, where equal
        # tokens share a slot, and they then all write the same row.
        slots = torch.searchsorted(tokens.sort().values, tokens)
        sums = sum_rows(grad, slots, tokens.numel(), -1, False)
        return None, out.zero_().index_copy_(0, tokens, sums.index_select(0, slots)), None
