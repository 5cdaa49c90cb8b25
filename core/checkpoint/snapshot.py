"""Copies the state to host memory, so that training can change it while it is being written."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex


class Snapshots:
    """Host buffers that the saves of one plan reuse, as fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, Any, bool], torch.Tensor] = {}

    def take(self, index: MetadataIndex, piece: torch.Tensor) -> torch.Tensor:
        """Returns a copy of the piece. From a GPU the copy is only queued: see `fence`."""
        key = (index.fqn, index.offset, piece.is_cuda)
        if key not in self._buffers:
            self._buffers[key] = torch.empty(
                piece.shape, dtype=piece.dtype, device="cpu", pin_memory=piece.is_cuda
            )
        return self._buffers[key].copy_(piece, non_blocking=True)


def fence() -> Callable[[], None]:
    """Returns a function with which another thread waits for the work now queued on the GPU.

    Training need not wait, because its next step is queued behind the copies.
    """
    if not torch.cuda.is_initialized():
        return lambda: None
    event, device = torch.cuda.Event(blocking=True), torch.cuda.current_device()
    event.record()

    def wait() -> None:
        torch.cuda.set_device(device)  # A new thread starts on GPU 0.
        event.synchronize()

    return wait
