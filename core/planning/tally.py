"""Counts the memory and work of whatever runs. The planner's private torch interfaces are here."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["Cost", "FakeTensorMode", "Tally"]

aten = torch.ops.aten
# Operators that launch no kernel.
_FREE = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
)
# Matmuls of a query with its keys, halved by the causal mask.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: 1.0,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: 2.5,
}


@dataclass
class Cost:
    """Of one stretch of a pass. `change` and `peak` are bytes above those live at its start."""

    flops: float = 0
    moved: int = 0
    kernels: int = 0
    change: int = 0
    peak: int = 0


class Tally(TorchDispatchMode):
    """Charges each operator, and each storage that is made or dies, to `cost`."""

    def __init__(self) -> None:
        super().__init__()
        self.cost = Cost()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        if op.is_view or not (outputs := _tensors(result)):
            return result
        inputs, cost, kind = _tensors(args), self.cost, op.overloadpacket
        known = {id(t.untyped_storage()) for t in (*inputs, *_tensors([*kwargs.values()]))}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in known:
                cost.change += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        # The one operator of our models that hides a temporary as large as its input.
        hidden = args[0].nbytes if kind is aten.logsumexp else 0
        cost.peak = max(cost.peak, cost.change + hidden)
        if kind not in _FREE:
            cost.kernels += 1
            cost.moved += sum(t.numel() * t.element_size() for t in (*inputs, *outputs))
        if kind is aten.mm:
            cost.flops += 2 * args[0].numel() * args[1].shape[1]
        elif kind in _ATTENTION:
            cost.flops += _ATTENTION[kind] * 2 * args[0].numel() * args[0].shape[2]
        return result

    def _free(self, nbytes: int) -> None:
        self.cost.change -= nbytes


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []
