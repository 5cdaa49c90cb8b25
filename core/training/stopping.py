"""Turns a signal to any one rank into a stop that all ranks make at the same step."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist


class StopVote:
    """All-reduces a stop flag. It is a CPU tensor, so it and the GPU never wait for each other."""

    def __init__(self) -> None:
        self.wanted = False  # Whether this rank wants to stop.
        self._stop_flag = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._work: Any = None

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        def want(*_: object) -> None:
            self.wanted = True

        before = {number: signal.signal(number, want) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def poll(self) -> bool:
        """Whether any rank wanted to stop at the call before this one. Every rank calls it.

        Reading the previous call's result lets each all-reduce overlap with a step.
        """
        if self.finish():
            return True
        self._stop_flag.fill_(self.wanted)
        self._work = dist.all_reduce(self._stop_flag, dist.ReduceOp.MAX, async_op=True)
        return False

    def finish(self) -> bool:
        """Waits for the pending all-reduce and returns its result, without starting another."""
        if self._work is not None:
            self._work.wait()
            self._work = None
        return bool(self._stop_flag)
