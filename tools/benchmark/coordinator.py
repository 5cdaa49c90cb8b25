"""Starts each engine's ranks in fresh processes, and takes the engines through rounds in turn.

A coordinator runs on each node, or under torchrun in each rank's place. All of them issue the
same commands in the same order, and agree through a store on whether each one worked.
"""

import contextlib
import dataclasses
import datetime
import itertools
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tools.benchmark.case import Case
from tools.benchmark.link import shaped_link
from tools.benchmark.names import FLOOR
from tools.benchmark.worker import TRAFFIC_STEPS, RankSpec, serve
from yafsdp.errors import UsageError
from yafsdp.launch.process import hardware
from yafsdp.launch.process.launcher import this_node
from yafsdp.launch.process.ranks import under_launcher

_POLL_S = 0.5
# Ranks fork from a server that has only imported these, which saves each some seconds.
_PRELOAD = ["torch._dynamo", "torch.distributed.fsdp", "yafsdp.launch.run.build"]


@dataclass(frozen=True)
class Cluster:
    rank_specs: list[RankSpec]
    """The ranks that this coordinator starts."""
    store: dist.Store
    engines: Iterator[int] = field(default_factory=itertools.count)

    @property
    def leads(self) -> bool:
        return self.rank_specs[0].rank == 0

    @property
    def ranks(self) -> int:
        return self.rank_specs[0].ranks


@contextlib.contextmanager
def join_cluster(
    nproc: int | None, link_mbit: float | None, timeout_s: float, nodes: int | None = None
) -> Iterator[Cluster]:
    """This coordinator's ranks, from torchrun's variables, the `PET_*` ones or `nproc`."""
    if nodes and not link_mbit:
        raise UsageError("--nodes needs --link, which joins the nodes; add --link 1gbit, say")
    timeout = datetime.timedelta(seconds=timeout_s)
    node, gpus = this_node(nproc), torch.cuda.device_count()
    with contextlib.ExitStack() as stack:
        store: dist.Store
        address: Path | tuple[str, int]
        if under_launcher():
            store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            places = [(rank, int(os.environ["LOCAL_RANK"]))]
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        else:
            ranks, local_ranks = node.world_size, node.nproc
            places = [(node.index * node.nproc + local, local) for local in range(node.nproc)]
            if node.count > 1:
                address = node.address, node.port
                store = dist.TCPStore(*address, node.count, node.index == 0, timeout)
            else:
                address = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                store = dist.HashStore()
        if 0 < gpus < local_ranks:
            raise UsageError(f"--nproc: {local_ranks} ranks need as many GPUs; there are {gpus}")
        threads = max(1, hardware.usable_cores() // local_ranks)
        rank_specs = [
            RankSpec(r, ranks, local, local_ranks, threads, address) for r, local in places
        ]
        if link_mbit:
            if gpus or ranks < 2 or not isinstance(address, Path):
                raise UsageError(
                    "--link shapes the traffic of two or more CPU ranks that this script starts "
                    "on one machine; hide any GPUs with CUDA_VISIBLE_DEVICES="
                )
            rank_specs = stack.enter_context(_on_shaped_nodes(rank_specs, nodes, link_mbit))
        yield Cluster(rank_specs, dist.PrefixStore("compare", store))
        _leave_together(store, rank_specs)


@contextlib.contextmanager
def _on_shaped_nodes(
    rank_specs: list[RankSpec], nodes: int | None, mbit: float
) -> Iterator[list[RankSpec]]:
    """Deals consecutive ranks into `nodes` namespaces, or by default each into its own."""
    ranks = len(rank_specs)
    per_node = 1
    if nodes:
        if nodes < 2 or ranks % nodes:
            raise UsageError(
                f"--nodes must be at least 2 and divide the {ranks} ranks of --nproc, not {nodes}"
            )
        per_node = ranks // nodes
        rank_specs = [
            dataclasses.replace(
                rank_spec, local_rank=rank_spec.rank % per_node, local_ranks=per_node
            )
            for rank_spec in rank_specs
        ]
    with shaped_link(ranks // per_node, mbit) as spaces:
        yield [
            dataclasses.replace(rank_spec, namespace=spaces[rank_spec.rank // per_node])
            for rank_spec in rank_specs
        ]


def _leave_together(store: dist.Store, rank_specs: list[RankSpec]) -> None:
    """Rank 0's coordinator may hold the store, so it leaves last."""
    if (
        store.add("compare/left", len(rank_specs)) == rank_specs[0].ranks
        and rank_specs[0].rank != 0
    ):
        store.set("compare/all-left", "")
    elif rank_specs[0].rank == 0 and store.add("compare/left", 0) < rank_specs[0].ranks:
        store.wait(["compare/all-left"])


class EngineFailed(Exception):
    """Some rank of an engine failed; the message says why."""


class EngineRanks:
    """This coordinator's ranks of one engine."""

    def __init__(self, cluster: Cluster, name: str, case: Case, steps: int, log: Path) -> None:
        key = f"engine-{next(cluster.engines)}"
        self._store, self._ranks = dist.PrefixStore(key, cluster.store), cluster.ranks
        self._timeout_s = case.recipe.train.timeout_s
        self._calls = 0
        self._processes: dict[Any, Any] = {}
        os.environ["OMP_NUM_THREADS"] = str(cluster.rank_specs[0].threads)
        # Else the server, started in our root, takes kernels/ for transformers' `kernels`.
        os.environ["PYTHONSAFEPATH"] = "1"
        context = multiprocessing.get_context("forkserver")
        stock = ["yafsdp.models.hf.wrapper"] if case.spec.llama is None else []
        context.set_forkserver_preload(_PRELOAD + stock)
        for rank_spec in cluster.rank_specs:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=serve, args=(theirs, name, key, case, rank_spec, steps, log)
            )
            process.start()
            theirs.close()
            self._processes[ours] = process

    def call(self, *command: Any) -> Any:
        """Runs a command of `Runner` on every rank; all coordinators return or raise together."""
        self._calls += 1
        waiting, answer = list(self._processes), None
        for pipe in waiting:
            with contextlib.suppress(OSError):  # A rank that has died shows below.
                pipe.send(command)
        while waiting:
            for ready in multiprocessing.connection.wait(waiting, _POLL_S):
                waiting.remove(ready)
                worked, answer = self._receive(ready)
                if not worked:
                    self._store.compare_set("failed", "", answer)
                    break
            self._raise_if_failed()
        self._store.add(str(self._calls), len(self._processes))
        deadline = time.monotonic() + self._timeout_s
        while self._store.add(str(self._calls), 0) < self._ranks:
            if time.monotonic() > deadline:
                self._store.compare_set("failed", "", "another node stopped answering")
            self._raise_if_failed()
            time.sleep(0.02)
        return answer

    def _receive(self, pipe: Any) -> tuple[bool, Any]:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            process = self._processes[pipe]
            process.join()
            hint = " (out of host memory?)" if process.exitcode == -9 else ""
            return False, f"a rank ended with code {process.exitcode}{hint}"

    def _raise_if_failed(self) -> None:
        if self._store.check(["failed"]):
            raise EngineFailed(self._store.get("failed").decode())

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for pipe, process in self._processes.items():
            process.join()
            pipe.close()


@dataclass(frozen=True)
class Plan:
    rounds: int
    steps: int
    warmup: int
    restart: bool
    """Start each round in new processes, so that one engine at a time holds memory."""


@dataclass
class Record:
    """What one engine did. Each round lists its untimed steps first."""

    rounds: list[dict[str, Any]] = field(default_factory=list)
    memory: dict[str, Any] = field(default_factory=dict)
    traffic: dict[str, Any] = field(default_factory=dict)
    link_mbit: float | None = None
    error: str | None = None


def run_rounds(
    cluster: Cluster, case: Case, names: list[str], plan: Plan, logs: Path, say: Callable[..., None]
) -> dict[str, Record]:
    """Every engine does a round before any does the next, so that drift meets them alike."""
    records = {name: Record() for name in names}
    engines: dict[str, EngineRanks] = {}
    shaped = cluster.rank_specs[0].namespace is not None
    steps = plan.warmup + plan.rounds * (plan.steps + 1) + (TRAFFIC_STEPS if shaped else 0)

    def visit(name: str, last: bool) -> None:
        # One that has waited for its turn has cold caches and may have prefetched for free.
        untimed = 1 if name in engines else plan.warmup
        if name not in engines:
            engines[name] = EngineRanks(cluster, name, case, steps, logs / f"{name}.log")
        record, engine = records[name], engines[name]
        record.rounds.append(engine.call("train", untimed + plan.steps))
        if last:
            record.memory = engine.call("memory")
            if shaped and name != FLOOR:
                record.traffic = engine.call("traffic")
            if shaped and not any(r.link_mbit for r in records.values()):
                record.link_mbit = engine.call("probe_link")

    try:
        for number in range(plan.rounds):
            say(f"{case.label}: round {number + 1} of {plan.rounds}")
            last, shift = number == plan.rounds - 1, number % len(names)
            for name in names[shift:] + names[:shift]:
                if records[name].error is None:
                    try:
                        visit(name, last)
                    except EngineFailed as failure:
                        records[name].error = str(failure)
                        say(f"{name}: {failure}")
                    if plan.restart or last or records[name].error:
                        engines.pop(name).close()
    finally:
        for engine in engines.values():
            engine.close()
    return records
