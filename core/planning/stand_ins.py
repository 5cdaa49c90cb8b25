"""What the Triton kernels allocate, save and move, with none of their arithmetic.

Fake tensors take the kernels' references, which keep much more for backward, and a laptop may
have no Triton. The tests hold these against what the kernels' own code allocates.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from yafsdp.models.llama.ops import select_ops

# Logits in one slice of the loss on a GPU.
SLICE_LOGITS = 1 << 27


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, residual: Tensor | None) -> Any:
        total = x if residual is None else x + residual
        ctx.save_for_backward(total, weight, x.new_empty(len(x), dtype=torch.float32))
        ctx.sink = getattr(weight, "grad_sink", lambda: None)
        out = total.neg()
        return out if residual is None else (out, total)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *grad_total: Tensor) -> tuple[Tensor | None, ...]:
        total, weight, _ = ctx.saved_tensors
        grad_x = torch.addcmul(grad_total[0], grad, total) if grad_total else grad * total
        grad_weight = None
        if ctx.needs_input_grad[1] and (grad_weight := ctx.sink()) is None:
            grad_weight = torch.empty_like(weight)
        return grad_x, grad_weight, grad_x if grad_total else None


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        width = len(weight)
        if len(hidden) * width > SLICE_LOGITS:
            width = min(width, max(1, SLICE_LOGITS // len(hidden) // 128) * 128)
        scratch = hidden.new_empty(len(hidden), width)
        for rows in weight.split(width):
            torch.mm(hidden, rows.T, out=scratch[:, : len(rows)]).sum()
        ctx.save_for_backward(hidden, weight, scratch)
        ctx.sink = getattr(weight, "grad_sink", lambda: None)
        return hidden.new_empty(len(hidden), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight, first_logits = ctx.saved_tensors
        grad_weight = None
        if ctx.needs_input_grad[1] and (grad_weight := ctx.sink()) is None:
            grad_weight = torch.empty_like(weight)
        scratch, width = torch.empty_like(first_logits), first_logits.shape[1]
        grad_hidden = None
        for start in range(0, len(weight), width):
            rows = weight[start : start + width]
            logits = scratch[:, : len(rows)]
            if start:
                torch.mm(hidden, rows.T, out=logits)
            logits.neg_()
            if grad_weight is not None:
                torch.mm(logits.T, hidden, out=grad_weight[start : start + width])
            part = logits @ rows
            grad_hidden = part.float() if grad_hidden is None else grad_hidden.add_(part)
        assert grad_hidden is not None
        return grad_hidden.to(hidden.dtype), grad_weight


TRITON_OPS = dataclasses.replace(
    select_ops(fused=True),
    rms_norm=lambda x, weight, eps, residual=None: _Norm.apply(x, weight, residual),
    swiglu=torch.mul,
    rope=lambda q, k, cos, sin: (q.neg(), k.neg()),
    linear_cross_entropy=lambda hidden, weight, targets: _Loss.apply(hidden, weight),
)
