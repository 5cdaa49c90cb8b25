"""Measures a rank's peak memory."""

import ctypes
import gc
import re
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

_SAMPLE_S = 1e-4


class _MallInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            "arena", "ordblks", "smblks", "hblks", "hblkhd",
            "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost",
        )
    ]  # fmt: skip


class CudaMeter:
    """Reads the peaks that CUDA's caching allocator records."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def reset(self) -> None:
        """Forgets what building the model needed."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved(self._device)

    def live_peak(self, step: Callable[[], object]) -> int | None:
        step()
        return torch.cuda.max_memory_allocated(self._device)


class HostMeter:
    """Measures host memory, in bytes above what the process held when the meter was made."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        self._glibc = libc if hasattr(libc, "mallinfo2") else None  # From glibc 2.33.
        if self._glibc:
            self._glibc.mallinfo2.restype = _MallInfo
        self.reset()
        self._resident_before, self._live_before = self._high_water(), self._live()

    def reset(self) -> None:
        """Forgets what building the model needed."""
        gc.collect()
        if self._glibc:
            self._glibc.malloc_trim(0)
        if sys.platform == "linux":
            Path("/proc/self/clear_refs").write_text("5")  # Lowers VmHWM to the resident size.

    def _high_water(self) -> int:
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def _live(self) -> int:
        info = self._glibc.mallinfo2() if self._glibc else _MallInfo()
        return info.uordblks + info.hblkhd

    def peak(self) -> int:
        """Returns the peak resident size, which includes what malloc keeps after it is freed."""
        return self._high_water() - self._resident_before

    def live_peak(self, step: Callable[[], object]) -> int | None:
        """Returns the peak of allocated bytes during `step`. Sampling slows the step down.

        Asking malloc sees the tensors of gloo's threads too, which no hook of torch's does.
        """
        most, done = self._live(), threading.Event()

        def sample() -> None:
            nonlocal most
            while not done.is_set():
                most = max(most, self._live())
                time.sleep(_SAMPLE_S)

        sampler, interval = threading.Thread(target=sample), sys.getswitchinterval()
        sys.setswitchinterval(_SAMPLE_S)
        sampler.start()
        try:
            step()
        finally:
            done.set()
            sampler.join()
            sys.setswitchinterval(interval)
        return most - self._live_before if self._glibc else None
