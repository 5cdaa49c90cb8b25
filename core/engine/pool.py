"""Scratch buffers that are allocated in the first step and lent out from then on."""

import torch

from yafsdp.engine.stats import EngineMeter


class BufferPool:
    """Each buffer has at most one holder. The pool grows when a model holds more at once."""

    def __init__(self, meter: EngineMeter) -> None:
        self._meter = meter
        self._free: list[torch.Tensor] = []
        self._lent: dict[int, tuple[torch.Tensor, object]] = {}

    def acquire(self, holder: object, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = shape[0] * shape[1] * dtype.itemsize
        self._free.sort(key=torch.Tensor.numel)
        index = next((i for i, free in enumerate(self._free) if free.numel() >= nbytes), None)
        if index is None and self._free:
            self._meter.forget(self._free.pop())  # The larger one will serve its users too.
        buffer = self._meter.allocate(nbytes) if index is None else self._free.pop(index)
        loan = buffer.view(dtype).as_strided(shape, (shape[1], 1))
        self._lent[id(loan)] = buffer, holder
        return loan

    def release(self, holder: object, loan: torch.Tensor) -> None:
        buffer, owner = self._lent.pop(id(loan))
        if owner != holder:
            raise RuntimeError("a flat released a buffer that another one holds")
        self._free.append(buffer)

    def has_lent(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._lent

    def clear(self) -> None:
        """Frees the buffers that are not lent."""
        while self._free:
            self._meter.forget(self._free.pop())
