"""SwiGLU, forward and backward. See Note [Kernel conventions]."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .launcher import ceil_div, launch

BLOCK = 1024


@triton.jit
def swiglu_forward_kernel(outs, gates, ups, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    gate = tl.load(gates + index, inside, 0.0).to(tl.float32)
    up = tl.load(ups + index, inside, 0.0).to(tl.float32)
    tl.store(outs + index, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def swiglu_backward_kernel(grad_gates, grad_ups, grads, gates, ups, size, BLOCK: tl.constexpr):
    """With s = sigmoid(gate): silu = gate * s, and silu' = s + silu * (1 - s)."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    grad = tl.load(grads + index, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + index, inside, 0.0).to(tl.float32)
    up = tl.load(ups + index, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    tl.store(grad_gates + index, grad * up * (sigmoid + silu * (1.0 - sigmoid)), inside)
    tl.store(grad_ups + index, grad * silu, inside)


def _launch(kernel: Any, *tensors: Tensor) -> None:
    size = tensors[0].numel()
    launch(kernel, (ceil_div(size, BLOCK),), *tensors, size, BLOCK)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        out = torch.empty_like(gate, dtype=torch.result_type(gate, up))
        _launch(swiglu_forward_kernel, out, gate, up)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
        _launch(swiglu_backward_kernel, grad_gate, grad_up, grad.contiguous(), gate, up)
        return grad_gate, grad_up
