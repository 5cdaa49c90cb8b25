"""Packs all of a unit's gradients in one launch. See Note [Kernel conventions]."""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launcher import ceil_div, launch

BLOCK = 4096
_KINDS = {None: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}


@triton.jit
def _copy_block(
    out, offset, address, start, numel, scale, DTYPE: tl.constexpr, BLOCK: tl.constexpr
):
    index = start + tl.arange(0, BLOCK)
    if (address % 16 == 0) & (offset % 8 == 0) & (start + BLOCK <= numel):
        # Rounding down changes no value here. It makes new values that are aligned wherever the
        # compiler moves or merges them, so the alignment hint cannot leak into the other branch.
        aligned = tl.multiple_of((address // 16 * 16).to(tl.pointer_type(DTYPE)), 16)
        tl.store(out + offset // 8 * 8 + index, tl.load(aligned + index).to(tl.float32) * scale)
    else:
        values = tl.load(address.to(tl.pointer_type(DTYPE)) + index, index < numel)
        tl.store(out + offset + index, values.to(tl.float32) * scale, index < numel)


@triton.jit(do_not_specialize=["segments"])
def pack_kernel(out, table, segments, scale, BLOCK: tl.constexpr):
    """`table` is int64 [segments, 5]: first program, offset, elements, address, kind."""
    program = tl.program_id(0).to(tl.int64)
    low, high = segments * 0, segments
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * 5) <= program
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    row = table + low * 5
    start = (program - tl.load(row)) * BLOCK
    offset, numel = tl.load(row + 1), tl.load(row + 2)
    address, kind = tl.load(row + 3), tl.load(row + 4)
    if kind == 1:
        _copy_block(out, offset, address, start, numel, scale, tl.float32, BLOCK)
    elif kind == 2:
        _copy_block(out, offset, address, start, numel, scale, tl.bfloat16, BLOCK)
    elif kind == 3:
        _copy_block(out, offset, address, start, numel, scale, tl.float16, BLOCK)
    else:
        index = start + tl.arange(0, BLOCK)
        tl.store(out + offset + index, tl.zeros([BLOCK], tl.float32), index < numel)


def pack_gradients(
    out: Tensor, segments: Sequence[tuple[int, int, Tensor | None]], scale: float
) -> None:
    # The table holds bare addresses. `sources` keeps contiguous copies alive until the launch;
    # after it, the allocator hands their memory only to later work on the same stream.
    sources = [None if grad is None else grad.to(out.device).contiguous() for *_, grad in segments]
    rows, programs = [], 0
    for (offset, numel, _), source in zip(segments, sources, strict=True):
        address, dtype = (0, None) if source is None else (source.data_ptr(), source.dtype)
        in_place = dtype == out.dtype and address == out.data_ptr() + offset * out.element_size()
        if not (in_place and scale == 1):
            rows.append((programs, offset, numel, address, _KINDS[dtype]))
            programs += ceil_div(numel, BLOCK)
    if rows:
        # A copy from pinned memory does not wait for the device, and torch's host allocator
        # does not reuse that memory until the copy has run.
        table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=out.is_cuda)
        table = table.to(out.device, non_blocking=True)
        launch(pack_kernel, (programs,), out, table, len(rows), float(scale), BLOCK, num_warps=8)
