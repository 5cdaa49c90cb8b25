"""What a run measures between two logged steps, without making the host wait for the device."""

import contextlib
import math
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp.training.errors import DivergenceError
from yafsdp.training.protocols import ShardedModel

TRACED_STEPS = 3
_WARM_STEPS = 2  # The engine records its schedule in the first step.


@dataclass
class Position:
    """How far a run has come. It is stored with each checkpoint."""

    step: int = 0
    samples: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


class SkipCounter:
    """Counts the steps that the optimizer skipped, from gradient norms kept on the device."""

    def __init__(self, position: Position, limit: int) -> None:
        self._position = position
        self._limit = limit
        self._norms: list[Tensor] = []

    def record(self, grad_norm: Tensor) -> None:
        self._norms.append(grad_norm.clone())

    def read(self) -> list[int]:
        """Waits for the device. Returns the newly skipped steps, or raises at the limit."""
        position, skipped = self._position, []
        norms = torch.stack(self._norms).tolist() if self._norms else []
        self._norms.clear()
        for step, norm in enumerate(norms, position.step - len(norms) + 1):
            if math.isfinite(norm):
                position.skipped_in_a_row = 0
                continue
            skipped.append(step)
            position.skipped_steps += 1
            position.skipped_in_a_row += 1
            if position.skipped_in_a_row >= self._limit:
                raise DivergenceError(
                    f"the gradient norm was {norm} at step {step}, and has not been finite since "
                    f"step {step - position.skipped_in_a_row + 1}: that is {self._limit} skipped "
                    "steps in a row (train.max_skipped_steps)."
                )
        return skipped


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class SpeedMeter:
    """Means over the steps since the last `restart`."""

    def __init__(
        self,
        position: Position,
        models: Sequence[ShardedModel],
        device: torch.device,
        peak_tokens_per_s: float | None,
    ) -> None:
        self._position = position
        self._models = models
        self._device = device
        self._peak_tokens_per_s = peak_tokens_per_s
        self.restart()

    def _now(self) -> tuple[float, float, int, int]:
        waited = sum(model.engine_stats().wait_s for model in self._models)
        return time.perf_counter(), waited, self._position.step, self._position.tokens

    def restart(self) -> None:
        self._start = self._now()

    def read(self) -> dict[str, float]:
        """Every rank calls this, with the device idle. Waits and memory are the largest rank's."""
        seconds, waited, steps, tokens = (
            now - start for now, start in zip(self._now(), self._start, strict=True)
        )
        worst = torch.tensor([waited, _peak_memory(self._device)], dtype=torch.float64)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        speed = {
            "tokens_per_s": tokens / seconds,
            "step_s": seconds / steps,
            "comm_wait_s": float(worst[0]) / steps,
            "peak_memory_bytes": int(worst[1]),
        }
        if self._peak_tokens_per_s:
            speed["mfu"] = tokens / seconds / self._peak_tokens_per_s
        return speed


@contextlib.contextmanager
def traced(folder: Path, steps_left: int) -> Iterator[Any]:
    """A profiler that writes a Chrome trace of a few warm steps; call its `step` after each."""
    active = min(TRACED_STEPS, steps_left)
    warm = min(_WARM_STEPS, steps_left - active)
    folder.mkdir(exist_ok=True)
    path = folder / f"rank-{dist.get_rank()}.trace.json"
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=warm, active=active, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
    ) as profiler:
        yield profiler
