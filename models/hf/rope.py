"""Gives each document the rotary tables that it would get alone.

Longrope and dynamic NTK choose their frequencies by the largest position of a call, and dynamic NTK
also remembers earlier calls. A document's loss would depend on its neighbours in a micro-batch.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn


def _depends_on_length(module: nn.Module) -> bool:
    types = getattr(module, "rope_type", None)
    names = types.values() if isinstance(types, dict) else [types]
    is_table = any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
    return is_table and any(name == "longrope" or "dynamic" in str(name) for name in names)


class RopePerDocument:
    """A forward hook on the model's rotary modules. Set `cu_seqlens` before each forward."""

    cu_seqlens: Tensor

    def __init__(self, model: nn.Module, packed: bool) -> None:
        self._packed = packed
        for module in filter(_depends_on_length, model.modules()):
            module.register_forward_hook(self._replace_tables, with_kwargs=True)

    @torch.compiler.disable
    def _replace_tables(self, module: nn.Module, args: Any, kwargs: Any, _output: Any) -> Any:
        return self._tables(module, *args, **kwargs)

    def _tables(
        self, module: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """`position_ids` is [1, T] if packed, and else [..., 1 or D, longest]."""
        tables = []
        for row, (start, end) in enumerate(itertools.pairwise(self.cu_seqlens.tolist())):
            if self._packed:
                own = position_ids[..., start:end]
            else:
                own = position_ids.narrow(-2, min(row, position_ids.shape[-2] - 1), 1)
                own = own.clamp(max=end - start - 1)
            # A short call makes dynamic NTK forget the longest document that it has seen.
            module.forward(x, torch.zeros_like(own[..., :1]), *args, **kwargs)
            tables.append(module.forward(x, own, *args, **kwargs))
        dim = -2 if self._packed else -3  # A table is [..., rows, tokens, head_dim].
        if isinstance(tables[0], Tensor):
            return torch.cat(tables, dim)
        return tuple(torch.cat(parts, dim) for parts in zip(*tables, strict=True))
