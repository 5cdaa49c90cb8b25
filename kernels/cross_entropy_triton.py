"""The two passes over a slice of logits. See Note [Kernel conventions]."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from .launcher import ceil_div, launch

BLOCK = 2048


@triton.jit(do_not_specialize=["start"], do_not_specialize_on_alignment=["log_sums"])
def statistics_kernel(logits, targets, log_sums, target_logits, start, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    # `total` is the running sum of exp(logit - row_max). The max starts finite: inf - inf is NaN.
    row_max, total = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32)
    first = 0
    while first < width:
        column = first + tl.arange(0, BLOCK)
        values = tl.load(logits + column, column < width, -float("inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(values))
        total = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(values - new_max))
        row_max = new_max
        first += BLOCK
    tl.store(log_sums + row, row_max + tl.log(total))
    target = tl.load(targets + row) - start
    if (target >= 0) & (target < width):
        tl.store(target_logits + row, tl.load(logits + target).to(tl.float32))


@triton.jit(do_not_specialize=["start"])
def gradient_kernel(out, logits, targets, log_sums, grads, start, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index, inside = row * width + column, column < width
    values = tl.load(logits + index, inside, -float("inf")).to(tl.float32)
    softmax = tl.exp(values - tl.load(log_sums + row))
    one_hot = (column == tl.load(targets + row) - start).to(tl.float32)
    tl.store(out + index, (softmax - one_hot) * tl.load(grads + row), inside)


def slice_statistics(
    logits: Tensor, start: int, targets: Tensor, log_sums: Tensor, target_logits: Tensor
) -> None:
    rows, width = logits.shape
    tensors = (logits, targets, log_sums, target_logits)
    launch(statistics_kernel, (rows,), *tensors, start, width, BLOCK)


def slice_gradient(
    out: Tensor, logits: Tensor, start: int, targets: Tensor, log_sums: Tensor, grad: Tensor
) -> None:
    rows, width = logits.shape
    grid = (rows, ceil_div(width, BLOCK))  # Only the first axis may exceed 65,535.
    launch(gradient_kernel, grid, out, logits, targets, log_sums, grad, start, width, BLOCK)
