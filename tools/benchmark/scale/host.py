"""The host time that an engine adds to a step, measured on real tensors too small to cost any.

Fake tensors cannot give it, since nearly all of their time is the fake mode's own.
"""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from tools.benchmark.case import load_steps
from tools.benchmark.scale.contenders import CONTENDERS, CPU, Job, Weightless, first_rank_of
from yafsdp import models
from yafsdp.engine.layout import plan_layout

BLOCKS = 16
WARMUP_STEPS = 3
TIMED_STEPS = 100
# On 256 ranks a block of this shape lies in two parts, as one of Llama 3 70B does.
TWO_PARTS = ("hidden=64", "mlp=128")

_UNSHARDED = "unsharded"
# A process group's methods, by the names of torch 2.13 and then by the earlier ones.
_COLLECTIVES = (
    "all_gather_single",
    "reduce_scatter_single",
    "all_gather_single_coalesced",
    "reduce_scatter_single_coalesced",
    "all_to_all_single",
    "_allgather_base",
    "_reduce_scatter_base",
    "allgather_into_tensor_coalesced",
    "reduce_scatter_tensor_coalesced",
    "alltoall_base",
)


class HostTime(NamedTuple):
    """Median seconds of process time for a unit, less those of the unsharded model's passes."""

    passes_s: float  # forward and backward
    step_s: float  # with clipping and AdamW


class Unsharded(Weightless):
    """The model's own forward and backward, which are no engine's cost."""

    def build(self, reference: bool) -> tuple[Any, models.CausalLM]:
        model = self.meta_model(reference).to_empty(device=self.device).to(self.dtype)
        self.optimizer = self.torch_adamw(model)
        return model, model

    def update(self) -> None:
        self.optimizer.zero_grad()


@contextlib.contextmanager
def launches_only() -> Iterator[None]:
    """Removes the loops over ranks that run on a CPU, where a GPU's host launches one kernel.

    The fake group's all-gather makes a copy for each rank, and the reference of `sum_pieces` an
    addition. A collective becomes a fake all-reduce, which is dispatched and moves nothing.
    """
    nothing = [torch.zeros(1)]
    methods = [name for name in _COLLECTIVES if hasattr(dist.ProcessGroup, name)]

    def launch(group: dist.ProcessGroup, *_: Any, **__: Any) -> dist.Work:
        return group.allreduce(nothing)

    def sum_pieces(out: Tensor, pieces: Tensor, *, sq_norm: Tensor | None = None, **_: Any) -> None:
        out.copy_(pieces.sum(0))
        if sq_norm is not None:
            sq_norm.copy_(out.square().sum())

    replaced: dict[str, Any] = dict.fromkeys(methods, launch)
    with (
        mock.patch.multiple(dist.ProcessGroup, **replaced),
        mock.patch("yafsdp.kernels.flat.sum_pieces_reference", sum_pieces),
    ):
        yield


@contextlib.contextmanager
def _cheap_arithmetic() -> Iterator[None]:
    """One thread, since idle ones spin, and no slow path for the garbage in unfilled buffers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def _timed_step(engine: Any, number: int, batches: Any) -> tuple[float, float]:
    """The seconds until the update began, and until it ended."""
    update, marks = engine.update, [time.process_time()]

    def marked_update() -> Any:
        marks.append(time.process_time())
        return update()

    engine.update = marked_update
    engine.step(number, batches)
    end = time.process_time()
    del engine.update
    return marks[1] - marks[0], end - marks[0]


def light_job(gpus: int, *overrides: str) -> Job:
    """Blocks with as many parameters as a real one has, on two tokens."""
    return Job("tiny", gpus, 2, overrides=(f"layers={BLOCKS}", *overrides))


def parts_of_a_block(job: Job) -> int:
    """Each costs our host two all-to-alls and two kernels."""
    block = models.build(job.case().spec).blocks()[0]
    return len(plan_layout(tuple(tuple(each.shape) for each in block.parameters()), job.gpus).parts)


def measure(job: Job, timed_steps: int = TIMED_STEPS) -> dict[str, HostTime]:
    """The contenders take turns step by step, so that a busy machine slows them alike."""
    case, gpus = job.case(), job.gpus
    steps = load_steps(case, WARMUP_STEPS + timed_steps, 0, gpus)
    with first_rank_of(gpus), launches_only(), _cheap_arithmetic():
        kinds = {**CONTENDERS, _UNSHARDED: Unsharded}
        engines = {name: kind(case, CPU) for name, kind in kinds.items()}
        names = list(engines)
        seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
        for number, batches in enumerate(steps, 1):
            names = [*names[1:], names[0]]
            for name in names:
                seconds[name].append(_timed_step(engines[name], number, batches))
    units = len(engines[_UNSHARDED].wrapper.units())
    floors = [passes for passes, _ in seconds[_UNSHARDED]]

    def for_a_unit(times: tuple[float, ...]) -> float:
        added = [each - floor for each, floor in zip(times, floors, strict=True)]
        return statistics.median(added[WARMUP_STEPS:]) / units

    return {
        name: HostTime(*map(for_a_unit, zip(*seconds[name], strict=True))) for name in CONTENDERS
    }
