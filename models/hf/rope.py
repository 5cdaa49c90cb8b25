"""Gives each document the rotary tables that it would get alone.

Longrope and dynamic NTK choose their frequencies by the largest position of a call, and dynamic NTK
also remembers earlier calls. A document's loss would depend on its neighbours in a micro-batch.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp.models.token_split import TokenSplit


def _depends_on_length(module: nn.Module) -> bool:
    types = getattr(module, "rope_type", None)
    names = types.values() if isinstance(types, dict) else [types]
    is_table = any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
    return is_table and any(name == "longrope" or "dynamic" in str(name) for name in names)


def _original_length(config: Any) -> int:
    """The longest document that gets the frequencies of a short one. Layers may differ in it."""
    scaling = config.rope_parameters
    kinds = [scaling, *(each for each in scaling.values() if isinstance(each, dict))]
    lengths = [kind.get("original_max_position_embeddings") for kind in kinds]
    return min(filter(None, [*lengths, config.max_position_embeddings]))


class RopePerDocument:
    """A forward hook on the model's rotary modules. Set `row` before each forward."""

    row: tuple[Tensor, Tensor, TokenSplit]  # the whole row's positions and bounds, and its split

    def __init__(self, model: nn.Module, packed: bool) -> None:
        self._packed = packed
        # In a longer document, the keys of earlier tokens change as it grows.
        self.fixed_up_to = math.inf
        for module in filter(_depends_on_length, model.modules()):
            if packed:
                self.fixed_up_to = min(self.fixed_up_to, _original_length(module.config))
            module.register_forward_hook(self._replace_tables, with_kwargs=True)

    @torch.compiler.disable
    def _replace_tables(self, module: nn.Module, args: Any, kwargs: Any, _output: Any) -> Any:
        return self._tables(module, *args, **kwargs)

    def _tables(
        self, module: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Unless the row is packed, `position_ids` is [..., 1 or D, longest]."""
        (positions, cu_seqlens, _), tables = self.row, []
        for row, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            if self._packed:
                own = positions[None, start:end]
            else:
                own = position_ids.narrow(-2, min(row, position_ids.shape[-2] - 1), 1)
                own = own.clamp(max=end - start - 1)
            # A short call makes dynamic NTK forget the longest document that it has seen.
            module.forward(x, torch.zeros_like(own[..., :1]), *args, **kwargs)
            tables.append(module.forward(x, own, *args, **kwargs))
        if isinstance(tables[0], Tensor):
            return self._joined(tables)
        return tuple(map(self._joined, zip(*tables, strict=True)))

    def _joined(self, tables: Sequence[Tensor]) -> Tensor:
        """Each table is [..., rows, tokens, head_dim]."""
        if not self._packed:
            return torch.cat(list(tables), -3)
        return self.row[2].share(torch.cat(list(tables), -2).squeeze(0))[None]
