"""Launches Triton kernels.

Note [Kernel conventions]
- A program's id is widened to 64 bits before any arithmetic, so offsets may pass 2^31.
- No kernel assumes an alignment. Triton compiles a variant for the alignment that it finds in
  the arguments, and `pack_kernel` tests its table's addresses. An unaligned view is only slower.
- Values are widened to fp32 on load and rounded once, on store.
- Loops with a run-time bound use `while`: Triton 3.6's interpreter cannot `range` over one.
- A kernel's arguments have no annotations but `tl.constexpr`: Triton would take them as dtypes.
- No argument is named `params` or `options`: Triton's launcher uses those names.
"""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Runs `kernel` on the current stream of its first argument's device."""
    # Triton launches on the current device, whichever one holds the operands.
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, enable_fp_fusion=True, **options)  # Triton's default varies by release.


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
