"""What the engine has allocated, sent and waited for."""

import dataclasses
import time
from typing import Any

import torch

from yafsdp.engine.collectives import Transfer, profiled


@dataclasses.dataclass
class EngineStats:
    """`buffer_bytes` is what is held now; the rest are totals since the first forward."""

    buffer_bytes: int = 0
    allocations: int = 0
    gathers: int = 0
    gathered_bytes: int = 0
    reduces: int = 0
    reduced_bytes: int = 0
    wait_s: float = 0.0


class EngineMeter:
    """Allocates the engine's buffers and waits for its transfers, and counts both."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stats = EngineStats()
        self.time_waits = False
        self._events: list[tuple[Any, Any]] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        self.stats.allocations += 1
        self.stats.buffer_bytes += nbytes
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def forget(self, buffer: torch.Tensor) -> None:
        self.stats.buffer_bytes -= buffer.nbytes

    def wait(self, transfer: Transfer) -> None:
        if transfer.waited:
            return
        with profiled("wait"):
            if not self.time_waits:
                transfer.wait()
            elif self.device.type == "cpu":
                start = time.perf_counter()
                transfer.wait()
                self.stats.wait_s += time.perf_counter() - start
            else:
                # The host does not block here; the stream does.
                before, after = (torch.Event(self.device, enable_timing=True) for _ in range(2))
                before.record()
                transfer.wait()
                after.record()
                self._events.append((before, after))

    def read(self) -> EngineStats:
        """Waits for the device if waits are being timed."""
        for before, after in self._events:
            after.synchronize()
            self.stats.wait_s += before.elapsed_time(after) / 1000
        self._events.clear()
        return dataclasses.replace(self.stats)
