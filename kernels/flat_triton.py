"""The sum of pieces and the cast. See Note [Kernel conventions]."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launcher import ceil_div, launch

SUM_BLOCK = 1024
CAST_BLOCK = 2048


@triton.jit
def sum_kernel(
    out,
    pieces,
    squares,
    size,
    scale,
    RANKS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    index = program * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    total = tl.zeros([BLOCK], tl.float32)
    # The loop is unrolled so that a small shard of many ranks still has enough loads in flight.
    for _ in tl.range(RANKS, loop_unroll_factor=8):
        total += tl.load(pieces + index, inside, 0.0).to(tl.float32)
        pieces += size
    total *= scale
    if ACCUMULATE:
        total += tl.load(out + index, inside, 0.0).to(tl.float32)
    stored = total.to(out.dtype.element_ty)
    tl.store(out + index, stored, inside)
    if squares is not None:
        wide = stored.to(tl.float32)
        tl.store(squares + program, tl.sum(wide * wide))


@triton.jit
def cast_kernel(out, source, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(source + index, index < size).to(tl.float32), index < size)


def sum_pieces(
    out: Tensor, pieces: Tensor, scale: float, accumulate: bool, sq_norm: Tensor | None
) -> None:
    ranks, size = pieces.shape
    grid = (ceil_div(size, SUM_BLOCK),)
    # Each program writes a partial sum, because atomics would add in another order on every run.
    squares = None if sq_norm is None else out.new_empty(grid, dtype=torch.float32)
    launch(sum_kernel, grid, out, pieces, squares, size, float(scale), ranks, accumulate, SUM_BLOCK)
    if squares is not None:
        torch.sum(squares, 0, out=sq_norm)


def cast(out: Tensor, source: Tensor) -> None:
    launch(cast_kernel, (ceil_div(out.numel(), CAST_BLOCK),), out, source, out.numel(), CAST_BLOCK)
