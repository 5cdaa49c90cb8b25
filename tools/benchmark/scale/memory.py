"""The bytes of all live tensors, as CUDA's allocator would count them before its rounding."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

import torch


@dataclass
class Allocation:
    nbytes: int = 0
    computed_elements: int = 0
    """Of the results that were computed straight into it since a reduction last sent it."""


class LiveBytes:
    def __init__(self) -> None:
        self.now = self.peak = 0
        self._allocations: dict[int, Allocation] = {}

    def see(self, storage: torch.UntypedStorage) -> Allocation:
        """Counts the storage at its present size until it dies."""
        key = id(storage)
        if key not in self._allocations:
            self._allocations[key] = Allocation()
            weakref.finalize(storage, self._free, key)
        allocation = self._allocations[key]
        self.now += storage.nbytes() - allocation.nbytes
        self.peak = max(self.peak, self.now)
        allocation.nbytes = storage.nbytes()
        return allocation

    def _free(self, key: int) -> None:
        self.now -= self._allocations.pop(key).nbytes

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """FSDP2 frees unsharded weights by resizing their storage, which no dispatch mode sees."""
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
            resize(storage, nbytes)
            self.see(storage)
            return storage

        with mock.patch.object(torch.UntypedStorage, "resize_", counted_resize):
            yield
