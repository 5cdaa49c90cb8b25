"""The keys and values of a batch of sequences that grow by one token at a time.

Note [Cache columns]
Each sequence has a row. Prompts of all lengths end in the same column, so every step writes one
column and reads a plain slice, and a sliding window is a slice too. A mask hides the columns before
a short prompt. The live sequences always have the first rows.
"""

import math
from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_FIRST_ROOM = 256  # Columns for answers at first. They double as they fill.
# cuDNN is left out, as it would make a plan for each new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MASK_ALIGNMENT = 16  # columns


class KVCache:
    """Call `expect_prompts` or `expect_tokens` before each forward that gets it."""

    def __init__(
        self, prompt_lengths: Sequence[int], new_tokens: int, device: torch.device
    ) -> None:
        self._prompt_end = self._end = max(prompt_lengths)
        self._starts = [self._end - length for length in prompt_lengths]
        self._new_tokens, self._device = new_tokens, device
        # For each call of attention in a forward: [keys and values, rows, kv_heads, columns, D].
        self._layers: list[Tensor] = []
        self._layer = 0
        # In a prefill: which token goes to which row and column.
        self._places: tuple[Tensor, Tensor, Tensor] | None = None
        self._positions: Tensor | None = None
        self._masks: dict[int, Tensor] = {}  # By first column, which differs with a layer's window.

    @property
    def is_prefilling(self) -> bool:
        return self._places is not None

    def expect_prompts(self, groups: Sequence[Sequence[int]]) -> None:
        """The next forward has a document for each group of rows, which is their one prompt."""
        places, first = [], 0
        for rows in groups:
            columns = torch.arange(self._starts[rows[0]], self._prompt_end)
            tokens = torch.arange(first, first := first + len(columns))
            places += [(tokens, torch.full_like(tokens, row), columns) for row in rows]
        tokens, in_rows, columns = (torch.cat(each) for each in zip(*places, strict=True))
        self._places = tokens.to(self._device), in_rows.to(self._device), columns.to(self._device)
        self._layer = 0

    def expect_tokens(self) -> Tensor:
        """The next forward has one more token of each row. Returns their positions."""
        self._positions = self._end - torch.tensor(self._starts, device=self._device)
        self._end += 1
        self._layer, self._places, self._masks = 0, None, {}
        return self._positions

    def remove(self, rows: Collection[int]) -> list[int]:
        """Moves the last rows into the gaps. Returns the former row of each that is left."""
        kept = list(range(len(self._starts) - len(rows)))
        gaps = [row for row in kept if row in rows]
        moved = [row for row in range(len(kept), len(self._starts)) if row not in rows]
        for gap, row in zip(gaps, moved, strict=True):
            kept[gap] = row
        if gaps:
            to, source = torch.tensor([gaps, moved], device=self._device)
            for layer in self._layers:
                layer[:, to, :, : self._end] = layer[:, source, :, : self._end]
        self._starts = [self._starts[row] for row in kept]
        return kept

    def store(self, k: Tensor, v: Tensor) -> None:
        """Keeps one layer's keys and values [T, kv_heads, D] of the prompts."""
        assert self._places is not None
        tokens, rows, columns = self._places
        for half, values in zip(self._next_layer(k), (k, v), strict=True):
            half[rows, :, columns] = values[tokens]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """Adds one token [rows, heads, D] to each row, and returns its attention to that row."""
        first = max(min(self._starts), self._end - (window or self._end))
        keys, values = self._next_layer(k)[:, : len(k), :, first : self._end]
        keys[:, :, -1], values[:, :, -1] = k, v
        mask = self._padding(first, q.dtype) if max(self._starts) > first else None
        # The query heads of a key head stand where a sequence's tokens usually do.
        q = q.unflatten(1, (k.shape[1], -1))
        if softcap:
            scores = (q @ keys.mT).float() * ((scale or q.shape[-1] ** -0.5) / softcap)
            scores = scores.tanh() * softcap + (0 if mask is None else mask)
            return (scores.softmax(-1).to(v.dtype) @ values).flatten(1, 2)
        with sdpa_kernel(_KERNELS):
            return F.scaled_dot_product_attention(q, keys, values, mask, scale=scale).flatten(1, 2)

    def _padding(self, first: int, dtype: torch.dtype) -> Tensor:
        """[rows, 1, 1, columns from `first`]: minus infinity before a row's prompt, and else 0."""
        if first not in self._masks:
            assert self._positions is not None
            # CUDA's memory-efficient kernel needs each row to start at an aligned address. torch
            # copies a mask whose strides are unaligned, but not one whose first element is.
            columns = self._end - first
            width = math.ceil(columns / _MASK_ALIGNMENT) * _MASK_ALIGNMENT
            distances = torch.arange(columns - 1, columns - 1 - width, -1, device=self._device)
            before = distances > self._positions[:, None]
            mask = torch.where(before, -torch.inf, 0).to(dtype)
            self._masks[first] = mask[:, None, None, :columns]
        return self._masks[first]

    def _next_layer(self, k: Tensor) -> Tensor:
        """The storage of the layer that calls, with room up to the current column."""
        number, self._layer = self._layer, self._layer + 1
        old = self._layers[number] if number < len(self._layers) else None
        if old is not None and old.shape[3] >= self._end:
            return old
        rows, answered = len(self._starts), self._end - self._prompt_end
        columns = self._prompt_end + min(self._new_tokens, max(_FIRST_ROOM, 2 * answered))
        # The mask hides a score, but a NaN among the padding's values would still spread.
        new = k.new_zeros(2, rows, k.shape[1], columns, k.shape[2])
        if old is not None:
            new[:, :, :, : old.shape[3]] = old[:, :rows]
        self._layers[number : number + 1] = [new]
        return new
