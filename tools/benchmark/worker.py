"""One rank of one engine. It waits on a pipe, and does a round of steps when it is told to."""

import contextlib
import datetime
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from tools.benchmark import link, peers
from tools.benchmark.case import Case, load_steps
from tools.benchmark.engines import Engine, Floor, Unsupported, Yafsdp
from tools.benchmark.memory import CudaMeter, HostMeter
from tools.benchmark.names import FLOOR, KERNELS, OURS
from yafsdp.engine.collectives import Collectives

ENGINES: dict[str, type[Engine]] = {
    OURS: Yafsdp,
    KERNELS: Yafsdp,
    "fsdp1": peers.Fsdp1,
    "fsdp2": peers.Fsdp2,
    "zero3": peers.Zero3,
    "ddp": peers.Ddp,
    FLOOR: Floor,
}
TRAFFIC_STEPS = 2
_PROBE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class RankSpec:
    """Where a rank sits, and how it finds the others."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    threads: int
    store: Path | tuple[str, int]
    """A folder for a file store, or the address of a TCP store."""
    namespace: str | None = None


def _join(rank_spec: RankSpec, engine: str, timeout_s: float) -> torch.device:
    os.environ.update(
        RANK=str(rank_spec.rank),
        WORLD_SIZE=str(rank_spec.ranks),
        LOCAL_RANK=str(rank_spec.local_rank),
        LOCAL_WORLD_SIZE=str(rank_spec.local_ranks),
    )
    timeout = datetime.timedelta(seconds=timeout_s)
    store: dist.Store
    if isinstance(rank_spec.store, Path):
        store = dist.FileStore(str(rank_spec.store / engine), rank_spec.ranks)
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    else:
        store = dist.PrefixStore(engine, dist.TCPStore(*rank_spec.store, timeout=timeout))
    if rank_spec.namespace:
        link.enter(rank_spec.namespace)
    torch.set_num_threads(rank_spec.threads)
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", rank_spec.local_rank), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend, store=store, rank=rank_spec.rank, world_size=rank_spec.ranks, timeout=timeout
    )
    return device


def _over_ranks(values: list[float], op: Any) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return tensor.tolist()


def _gradients_withheld() -> contextlib.AbstractContextManager[Any]:
    """Our engine keeps its schedule, but its reductions send nothing.

    With gradient sync off it would prefetch for another micro-batch, which would inflate the
    weights' bytes and so understate the gradients'.
    """
    issue = Collectives.issue

    def withhold(collectives: Collectives, collective: str, *operands: Any) -> Any:
        reduces = collective != "all_gather" and operands[0][0].is_floating_point()
        return [] if reduces else issue(collectives, collective, *operands)

    return mock.patch.object(Collectives, "issue", withhold)


class Runner:
    """The commands that a rank obeys. Every rank returns the same answer."""

    def __init__(self, name: str, case: Case, device: torch.device, steps: int) -> None:
        self._device, self._seed, self._done = device, case.recipe.train.seed, 0
        self._steps = load_steps(case, steps, dist.get_rank(), dist.get_world_size())
        if name == "zero3":
            peers.start_deepspeed(device)  # Before the meter, as torch and its group are.
        self._meter = CudaMeter(device) if device.type == "cuda" else HostMeter()
        self._engine = ENGINES[name](case.with_kernels(name == KERNELS), device)
        self._meter.reset()

    def _step(self) -> tuple[Any, Any]:
        self._done += 1
        result = self._engine.step(self._done, self._steps[self._done - 1])
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return result

    def train(self, count: int) -> dict[str, Any]:
        """Each of the next steps' loss, gradient norm, tokens, and time on the slowest rank."""
        # Dropout draws the same masks under every engine.
        torch.manual_seed(hash((self._seed, dist.get_rank(), self._done)))
        tokens = [step.tokens for step in self._steps[self._done :][:count]]
        _over_ranks([0], dist.ReduceOp.SUM)  # Ranks start together.
        results, seconds = [], []
        for _ in range(count):
            start = time.perf_counter()
            results.append(self._step())
            seconds.append(time.perf_counter() - start)
        norms = [n.full_tensor() if hasattr(n, "full_tensor") else n for _, n in results]
        return {
            "seconds": _over_ranks(seconds, dist.ReduceOp.MAX),
            "losses": _over_ranks([loss.item() for loss, _ in results], dist.ReduceOp.SUM),
            "grad_norms": [None if norm is None else float(norm) for norm in norms],
            "tokens": tokens,
        }

    def memory(self) -> dict[str, Any]:
        """The fullest rank's peaks, and the engine's settings. Takes one more step."""
        peak = self._meter.peak()
        live = self._meter.live_peak(self._step)
        peaks = _over_ranks([peak, live or 0], dist.ReduceOp.MAX)
        return {
            "peak_bytes": int(peaks[0]),
            "peak_live_bytes": None if live is None else int(peaks[1]),
            "settings": self._engine.settings,
            **self._engine.counters(),
        }

    def _link_bytes(self) -> int:
        """What the busiest node sends over its link in one more step."""
        # Ranks share their node's counter, so none may be in a step while another reads it.
        dist.barrier()
        before = link.sent_bytes()
        dist.barrier()
        self._step()
        dist.barrier()
        sent = link.sent_bytes() - before
        return int(_over_ranks([sent], dist.ReduceOp.MAX)[0])

    def traffic(self) -> dict[str, int | None]:
        """A step's bytes on the link, split into weights and gradients. It ends the training.

        The weights' bytes are those of a step that sends no gradients. Both steps follow an
        update, so they gather the same weights. ZeRO-3 cannot leave gradients unsynced, and FSDP1
        then gathers fewer weights, so their split is not known.
        """
        total, wrapper = self._link_bytes(), self._engine.wrapper
        weights = None
        if isinstance(self._engine, Yafsdp):
            with _gradients_withheld():
                weights = self._link_bytes()
        elif isinstance(self._engine, peers.Fsdp2):
            wrapper.set_requires_gradient_sync(False)
            weights = self._link_bytes()
        elif isinstance(self._engine, peers.Ddp):
            with wrapper.no_sync():
                weights = self._link_bytes()
        return {
            "link_bytes": total,
            "link_weight_bytes": weights,
            "link_gradient_bytes": None if weights is None else total - weights,
        }

    def probe_link(self) -> float:
        """Mbit/s from the first rank to the last, which is on another node, with the answer."""
        payload, rank = torch.zeros(_PROBE_BYTES, dtype=torch.uint8), dist.get_rank()
        _over_ranks([0], dist.ReduceOp.SUM)
        start = time.perf_counter()
        if rank in (0, last := dist.get_world_size() - 1):
            (dist.recv if rank else dist.send)(payload, last - rank)
        seconds = _over_ranks([time.perf_counter() - start], dist.ReduceOp.MAX)[0]
        return 8e-6 * _PROBE_BYTES / seconds


def serve(
    pipe: Connection, name: str, engine: str, case: Case, rank_spec: RankSpec, steps: int, log: Path
) -> None:
    """Answers each (command, *arguments) with (True, result) or (False, why)."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The coordinator ends its ranks.
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        runner = Runner(name, case, _join(rank_spec, engine, case.recipe.train.timeout_s), steps)
        while True:
            command, *arguments = pipe.recv()
            pipe.send((True, getattr(runner, command)(*arguments)))
    except (EOFError, BrokenPipeError):
        pass
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        why = f"{type(error).__name__}: {' '.join(str(error).split())[:200]} (see {log})"
        pipe.send((False, str(error) if isinstance(error, Unsupported) else why))
        # Exiting would fail the other ranks' collectives, and their errors could overtake this one.
        while pipe.poll(None):
            try:
                pipe.recv()
            except EOFError:
                break
    os._exit(0)
