"""8-bit codes with one scale for each block of 64 weights, for all-gathers on slow links."""

import torch
from torch import Tensor

from .dispatch import chunk_slices, require, use_triton

QUANT_BLOCK = 64


def quantize_blocks(codes: Tensor, scales: Tensor, source: Tensor) -> None:
    """Fills `scales` (fp32 [S / 64]) with `absmax / 127` and `codes` (int8 [S]) with the nearest
    multiples. A block that holds inf or NaN gets an infinite scale, and decodes to NaN.
    """
    require(source.dim() == 1, "quantize_blocks needs a flat source", source)
    _check(source[None], codes[None], scales[None])
    if use_triton(source, scales):
        from . import quantize_triton

        quantize_triton.quantize_blocks(codes, scales, source, QUANT_BLOCK)
    else:
        quantize_blocks_reference(codes, scales, source)


@torch.no_grad()
def quantize_blocks_reference(codes: Tensor, scales: Tensor, source: Tensor) -> None:
    for chunk in chunk_slices(source):
        blocks = source[chunk].view(-1, QUANT_BLOCK).float()
        scale = blocks.abs().amax(1, keepdim=True).mul_(1 / 127)
        scale.nan_to_num_(torch.inf, torch.inf)
        scales[chunk.start // QUANT_BLOCK : chunk.stop // QUANT_BLOCK] = scale.view(-1)
        steps = (blocks / scale).nan_to_num_(0.0).clamp_(-127, 127)  # A block of zeros is 0 / 0.
        codes[chunk] = steps.round_().view(-1)


def dequantize_blocks(out: Tensor, codes: Tensor, scales: Tensor) -> None:
    """`out [N, S] = codes [N, S] * scales [N, S / 64]`. Rows may lie any distance apart."""
    _check(out, codes, scales)
    if use_triton(out, scales):
        from . import quantize_triton

        quantize_triton.dequantize_blocks(out, codes, scales, QUANT_BLOCK)
    else:
        dequantize_blocks_reference(out, codes, scales)


@torch.no_grad()
def dequantize_blocks_reference(out: Tensor, codes: Tensor, scales: Tensor) -> None:
    for row, row_codes, row_scales in zip(out, codes, scales, strict=True):
        for chunk in chunk_slices(row):
            scale = row_scales[chunk.start // QUANT_BLOCK : chunk.stop // QUANT_BLOCK, None]
            row[chunk] = row_codes[chunk].view(-1, QUANT_BLOCK).float().mul_(scale).view(-1)


def _check(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    require(
        (codes.dtype, scales.dtype, scales.dim()) == (torch.int8, torch.float32, 2)
        and values.shape == codes.shape == (scales.shape[0], scales.shape[1] * QUANT_BLOCK)
        and all(t.shape[1] <= 1 or t.stride(1) == 1 for t in (values, codes, scales)),
        f"each row needs S values, S int8 codes and S / {QUANT_BLOCK} fp32 scales, contiguous",
        values,
        codes,
        scales,
    )
