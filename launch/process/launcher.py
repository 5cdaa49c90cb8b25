"""Starts one node's ranks and sees them out.

torchrun would turn every exit code into 1, print each rank's error, and kill a save 30 seconds
after SIGTERM. This launcher passes the code on, shows the first error, and sets no deadline.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from yafsdp.errors import EXIT_FAILED, EXIT_RESUME, EXIT_USAGE
from yafsdp.launch.process import hardware
from yafsdp.launch.process.ranks import LINK_FD, STORE_FD
from yafsdp.launch.process.rendezvous import (
    POLL_S,
    Link,
    Node,
    Outcome,
    Rendezvous,
    integer_variable,
    listen,
    node_from_environment,
)

MAX_FRUITLESS_ATTEMPTS = 3
_LOOK_S = 3  # between looks at shared storage, which every waiting node takes
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def this_node(nproc: int | None = None) -> Node:
    """This node's place in the job, from `--nproc`, the `PET_*` variables and the hardware."""
    if nproc is None and os.environ.get("PET_NPROC_PER_NODE", "auto") not in ("auto", "gpu", "cpu"):
        nproc = integer_variable("PET_NPROC_PER_NODE", 1, 1)
    return node_from_environment(nproc or hardware.default_nproc())


class _Signals:
    """What the user has asked of the launcher."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.impatient = False

    def _handle(self, number: int, _frame: object) -> None:
        # Wrappers such as `timeout` deliver one Ctrl-C twice, so a repeat counts after a second.
        if self.since is None:
            self.since = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.since > 1:
            self.impatient = True

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._handle) for number in _STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@dataclass(frozen=True)
class _Command:
    argv: Sequence[str]
    stdin: bytes


class _Rank:
    """A process in a group of its own, so that only the launcher decides when it is signalled."""

    def __init__(
        self, command: _Command, node: Node, local: int, port: int, store: socket.socket | None
    ) -> None:
        self.rank = node.index * node.nproc + local
        ours, theirs = socket.socketpair()
        inherited = {LINK_FD: theirs.fileno()}
        if store and self.rank == 0:
            inherited[STORE_FD] = store.fileno()
        defaults = {"OMP_NUM_THREADS": max(1, hardware.usable_cores() // node.nproc)}
        loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        place = {
            "RANK": self.rank,
            "WORLD_SIZE": node.world_size,
            "LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": node.nproc,
            "MASTER_ADDR": node.address,
            "MASTER_PORT": port,
        }
        variables = {**defaults, **(loopback if node.count == 1 else {}), **os.environ}
        with theirs, tempfile.TemporaryFile() as stdin:
            stdin.write(command.stdin)
            stdin.seek(0)
            self.process = subprocess.Popen(
                command.argv,
                env={name: str(value) for name, value in (variables | place | inherited).items()},
                stdin=stdin,
                pass_fds=tuple(inherited.values()),
                process_group=0,
            )
        self._link = Link(ours)

    def failure(self) -> tuple[float, Outcome] | None:
        """When and how this rank failed. A death comes first: it causes the others' errors."""
        if report := self._link.receive():
            return report["time"], Outcome(report["code"], report["message"])
        # The link closes a moment before the process can be reaped.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0 if self._link.open else POLL_S)
        code = self.process.returncode
        if code is None or code in (0, EXIT_RESUME):
            return None
        if -code in _STOP_SIGNALS:
            return 0, Outcome(EXIT_RESUME, f"rank {self.rank} was stopped by a signal")
        if code > 0:
            return 0, Outcome(code, f"rank {self.rank} exited with code {code}")
        hint = " (out of host memory?)" if -code == signal.SIGKILL else ""
        name = signal.Signals(-code).name
        return 0, Outcome(EXIT_FAILED, f"rank {self.rank} was killed by {name}{hint}")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def reap(self) -> None:
        self.process.wait()
        self._link.socket.close()


def _watch(ranks: list[_Rank], peers: Rendezvous, signals: _Signals) -> Outcome:
    forwarded = False
    while not signals.impatient:
        if signals.since is not None and not forwarded:
            forwarded = True
            for rank in ranks:
                rank.process.send_signal(signal.SIGTERM)
        if outcome := peers.trouble():
            return outcome
        if failures := [failure for rank in ranks if (failure := rank.failure())]:
            # A rank may have died since its turn in the list above.
            failures += [failure for rank in ranks if (failure := rank.failure())]
            first = min(failures, key=lambda failure: failure[0])[1]
            return first if first.code == EXIT_USAGE else peers.trouble() or first
        codes = [rank.process.returncode for rank in ranks]
        if None not in codes:
            return Outcome(max(codes), orderly=True)
        time.sleep(POLL_S)
    return Outcome(EXIT_RESUME, "stopped without saving; the last checkpoint stands")


def _attempt(
    command: _Command,
    peers: Rendezvous,
    signals: _Signals,
    join_timeout_s: float,
    finished: Callable[[], bool],
) -> Outcome:
    node = peers.node
    ranks: list[_Rank] = []
    looked = time.monotonic()

    def cancelled() -> bool:
        nonlocal looked
        if signals.since is not None or time.monotonic() - looked < _LOOK_S:
            return signals.since is not None
        done, looked = finished(), time.monotonic()
        return done

    try:
        # Rank 0 inherits its store's socket, so no other process can take the port first.
        with listen(node, 0) if node.index == 0 else contextlib.nullcontext() as store:
            port = peers.meet(store.getsockname()[1] if store else 0, join_timeout_s, cancelled)
            if port is None:
                return Outcome(0 if signals.since is None else EXIT_RESUME)
            for local in range(node.nproc):
                ranks.append(_Rank(command, node, local, port, store))
        outcome = _watch(ranks, peers, signals)
        peers.part(outcome)  # before the kill, so that the cause arrives before its effects
        return outcome
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.reap()


def launch(
    module: str,
    args: Sequence[str],
    *,
    stdin: bytes = b"",
    nproc: int | None = None,
    join_timeout_s: float = 1800,
    progress: Callable[[], object] | None = None,
    finished: Callable[[], bool] = lambda: False,
) -> int:
    """Runs `python -m module args` on each of this node's ranks, and returns the exit code.

    With `progress`, a node of a multi-node job outlives the loss of another: it starts its ranks
    again when all nodes are back, until `progress()` stays the same over three failures in a
    row. It stops waiting for them once `finished()`.
    """
    # -P: a user's own `tokenize.py` or `models/` in the working folder shadows nothing.
    flags = ["-P"] if module.startswith("yafsdp.") else []
    command = _Command([sys.executable, *flags, "-m", module, *args], stdin)
    signals, fruitless = _Signals(), 0
    with signals.caught(), contextlib.closing(Rendezvous(this_node(nproc))) as peers:
        while True:
            before = progress() if progress and peers.node.count > 1 else None
            outcome = _attempt(command, peers, signals, join_timeout_s, finished)
            if outcome.message:
                label = "" if outcome.code == EXIT_RESUME else "error: "
                print(label + outcome.message, file=sys.stderr, flush=True)
            if outcome.code in (0, EXIT_USAGE):
                return outcome.code
            if signals.since is not None:
                return EXIT_RESUME
            if not progress or peers.node.count == 1:
                return outcome.code
            fruitless = fruitless + 1 if not outcome.orderly and progress() == before else 0
            if fruitless == MAX_FRUITLESS_ATTEMPTS:
                print(f"error: {fruitless} attempts in a row saved nothing", file=sys.stderr)
                return EXIT_FAILED
            print("rejoining the other nodes", file=sys.stderr, flush=True)
