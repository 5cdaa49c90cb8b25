"""Two operations on a rank's flat shard: summing the ranks' gradient pieces, and casting."""

import torch
from torch import Tensor

from .dispatch import chunk_slices, require, use_triton, wide_dtype


def sum_pieces(
    out: Tensor, pieces: Tensor, *, scale: float, accumulate: bool, sq_norm: Tensor | None = None
) -> None:
    """`out [S] = (out if accumulate else 0) + scale * pieces [N, S].sum(0)`.

    The sum runs in rank order, in fp32 or wider. The 0-d `sq_norm` receives the squared norm of
    the new `out`, computed deterministically.
    """
    require(
        pieces.dim() == 2
        and pieces.shape[0] > 0
        and pieces.shape[1:] == out.shape
        and out.is_contiguous()
        and pieces.is_contiguous(),
        "sum_pieces needs contiguous out [S] and pieces [N, S]",
        out,
        pieces,
    )
    if use_triton(out, pieces):
        from . import flat_triton

        flat_triton.sum_pieces(out, pieces, scale, accumulate, sq_norm)
    else:
        sum_pieces_reference(out, pieces, scale=scale, accumulate=accumulate, sq_norm=sq_norm)


@torch.no_grad()
def sum_pieces_reference(
    out: Tensor, pieces: Tensor, *, scale: float, accumulate: bool, sq_norm: Tensor | None = None
) -> None:
    wide = wide_dtype(out, pieces)
    in_place = out.dtype == wide and not accumulate
    squares = [out.new_zeros((), dtype=wide)]
    for chunk in chunk_slices(out):
        target, rows = out[chunk], list(pieces[:, chunk].unbind())
        total = target if in_place else torch.empty_like(target, dtype=wide)
        if len(rows) > 1 and pieces.dtype == wide:
            torch.add(rows.pop(0), rows.pop(0), out=total)
        else:
            total.copy_(rows.pop(0))
        for row in rows:
            total.add_(row)
        if accumulate:
            target.add_(total, alpha=scale)
        elif scale != 1 or not in_place:
            torch.mul(total, scale, out=target)
        if sq_norm is not None:
            stored = target.to(wide)
            squares.append((stored * stored).sum())  # dot and vector_norm lose two more digits.
    if sq_norm is not None:
        sq_norm.copy_(torch.stack(squares).sum())


def cast(out: Tensor, source: Tensor) -> None:
    """Copies the flat `source` to `out`, rounding to nearest even."""
    require(
        out.shape == source.shape and out.is_contiguous() and source.is_contiguous(),
        "cast needs contiguous tensors of one shape",
        out,
        source,
    )
    if use_triton(out, source):
        from . import flat_triton

        flat_triton.cast(out, source)
    else:
        cast_reference(out, source)


@torch.no_grad()
def cast_reference(out: Tensor, source: Tensor) -> None:
    out.copy_(source)
