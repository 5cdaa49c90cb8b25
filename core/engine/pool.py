"""Scratch buffers that are allocated in the first step and lent out from then on."""

import torch

from yafsdp.engine.stats import Meter


class Pool:
    """Each buffer has at most one holder. The pool grows when a model holds more at once."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._free: list[torch.Tensor] = []
        self._lent: dict[int, tuple[torch.Tensor, str]] = {}

    def take(self, holder: str, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = shape[0] * shape[1] * dtype.itemsize
        self._free.sort(key=torch.Tensor.numel)
        index = next((i for i, free in enumerate(self._free) if free.numel() >= nbytes), None)
        if index is None and self._free:
            self._meter.forget(self._free.pop())  # a larger buffer serves its holders too
        buffer = self._meter.allocate(nbytes) if index is None else self._free.pop(index)
        loan = buffer.view(dtype).as_strided(shape, (shape[1], 1))
        self._lent[id(loan)] = buffer, holder
        return loan

    def give(self, holder: str, loan: torch.Tensor) -> None:
        buffer, owner = self._lent.pop(id(loan))
        if owner != holder:
            raise RuntimeError(f"{holder} returned a buffer that {owner} holds")
        self._free.append(buffer)

    def release(self) -> None:
        """Lets go of the buffers that are not lent."""
        while self._free:
            self._meter.forget(self._free.pop())
