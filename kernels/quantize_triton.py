"""Block quantization. See Note [Kernel conventions]."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from .launcher import ceil_div, launch

# The number of quantization blocks that one program handles.
TILE = 32


@triton.jit
def quantize_kernel(codes, scales, source, count, TILE: tl.constexpr, WIDTH: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    index = block[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = block < count
    values = tl.load(source + index, inside[:, None], 1.0).to(tl.float32)
    # A GPU's max ignores NaN, which must not turn into an ordinary weight.
    scale = tl.max(tl.where(values == values, tl.abs(values), float("inf")), 1) * (1 / 127)
    steps = tl.div_rn(values, scale[:, None])
    steps = tl.minimum(tl.maximum(tl.where(steps == steps, steps, 0.0), -127.0), 127.0)
    # Floats near 1.5 * 2^23 have no fraction, so the addition rounds to nearest even.
    tl.store(codes + index, ((steps + 12582912.0) - 12582912.0).to(tl.int8), inside[:, None])
    tl.store(scales + block, scale, inside)


@triton.jit
def dequantize_kernel(
    out,
    codes,
    scales,
    count,
    out_stride,
    codes_stride,
    scales_stride,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    block = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    row = tl.program_id(1).to(tl.int64)
    index = block[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = block < count
    steps = tl.load(codes + row * codes_stride + index, inside[:, None], 0).to(tl.float32)
    scale = tl.load(scales + row * scales_stride + block, inside, 0.0)
    tl.store(out + row * out_stride + index, steps * scale[:, None], inside[:, None])


def quantize_blocks(codes: Tensor, scales: Tensor, source: Tensor, block: int) -> None:
    count = scales.numel()
    grid = (ceil_div(count, TILE),)
    launch(quantize_kernel, grid, codes, scales, source, count, TILE, block)


def dequantize_blocks(out: Tensor, codes: Tensor, scales: Tensor, block: int) -> None:
    rows, count = scales.shape
    strides = (out.stride(0), codes.stride(0), scales.stride(0))
    grid = (ceil_div(count, TILE), rows)
    launch(dequantize_kernel, grid, out, codes, scales, count, *strides, TILE, block)
