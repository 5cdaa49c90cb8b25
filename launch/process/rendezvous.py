"""How the launchers of a job's nodes find each other, and learn that one of them is gone.

Node 0 listens and the others connect; messages are lines of JSON. The connections stay open
while the ranks run, so that a failure anywhere ends the attempt everywhere at once.
"""

import contextlib
import dataclasses
import json
import os
import select
import socket
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from yafsdp.errors import EXIT_FAILED, EXIT_USAGE, JobError, UsageError

POLL_S = 0.05
REMINDER_S = 30
MAX_MESSAGE_BYTES = 1 << 20
_LOOPBACK = ("127.0.0.1", "localhost")


@dataclasses.dataclass(frozen=True)
class Node:
    """This machine's place in the job."""

    nproc: int
    count: int = 1
    index: int = 0
    address: str = "127.0.0.1"
    port: int = 29500

    @property
    def world_size(self) -> int:
        return self.count * self.nproc


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How an attempt ended. `orderly` means that all ranks agreed to stop."""

    code: int
    message: str = ""
    orderly: bool = False


def integer_variable(name: str, default: int, low: int, high: int = 1 << 20) -> int:
    text = os.environ.get(name) or str(default)
    if not (text.isdecimal() and low <= int(text) <= high):
        raise UsageError(f"{name}: should be a whole number from {low} to {high}, not {text!r}")
    return int(text)


def node_from_environment(nproc: int) -> Node:
    """Reads torchrun's `PET_*` variables."""
    count = integer_variable("PET_NNODES", 1, 1)
    if count == 1:
        return Node(nproc)
    for name in ("PET_NODE_RANK", "PET_MASTER_ADDR"):
        if not os.environ.get(name):
            raise UsageError(f"{name} must be set when PET_NNODES is {count}")
    index = integer_variable("PET_NODE_RANK", 0, 0, count - 1)
    port = integer_variable("PET_MASTER_PORT", Node.port, 1, 65535)
    return Node(nproc, count, index, os.environ["PET_MASTER_ADDR"], port)


def listen(node: Node, port: int) -> socket.socket:
    """A server socket that only this machine can reach, unless other machines take part."""
    if node.address in _LOOPBACK:
        return socket.create_server(("127.0.0.1", port), backlog=4096)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=4096)


class Link:
    """JSON messages over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.open = True
        self._buffer = b""
        connection.settimeout(10)
        if connection.family != socket.AF_UNIX:
            # A machine that loses power closes nothing; the kernel then gives up within a minute.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 9)):
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a broken connection
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any] | None:
        """The next message if it has arrived. Clears `open` at the end, or on foreign bytes."""
        try:
            while self.open and b"\n" not in self._buffer and _readable(self.socket):
                chunk = self.socket.recv(1 << 16)
                self._buffer += chunk
                self.open = bool(chunk) and len(self._buffer) < MAX_MESSAGE_BYTES
            if b"\n" not in self._buffer:
                return None
            line, _, self._buffer = self._buffer.partition(b"\n")
            return dict(json.loads(line))
        except (OSError, ValueError, TypeError):
            self.open = False
            return None


def _readable(connection: socket.socket) -> bool:
    poller = select.poll()  # select.select stops at 1,024 descriptors
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def _nodes(indices: Iterable[int]) -> str:
    names = [str(index) for index in indices]
    return f"node{'s' * (len(names) > 1)} {', '.join(names)}"


class Rendezvous:
    """One launcher's connections: to every other node on node 0, else to node 0."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._links: dict[int, Link] = {}
        self._callers: list[Link] = []  # connected, but not yet introduced
        self._missing: list[int] = []
        self._ending = False
        self._server = None
        if node.count > 1 and node.index == 0:
            try:
                self._server = listen(node, node.port)
            except OSError as error:
                raise JobError(f"PET_MASTER_PORT: cannot listen on {node.port}: {error}") from None

    def meet(self, store_port: int, timeout_s: float, cancelled: Callable[[], bool]) -> int | None:
        """Waits for all nodes. Returns node 0's `store_port`, or None once `cancelled`."""
        self._ending = False
        start = reminded = time.monotonic()
        while not cancelled():
            port = self._ask() if self.node.index else self._gather(store_port)
            if port is not None:
                return port
            whom = f"node 0 at {self.node.address}:{self.node.port}"
            whom = _nodes(self._missing) if self._missing else whom
            now = time.monotonic()
            if now - start > timeout_s:
                raise JobError(f"node {self.node.index} waited {timeout_s:g} s for {whom}")
            if now - reminded > REMINDER_S:
                print(f"waiting for {whom}", file=sys.stderr, flush=True)
                reminded = now
            time.sleep(POLL_S if self._links or self._server else 0.5)
        return None

    def _arrivals(self) -> Iterable[tuple[int, Link]]:
        """Nodes that have just introduced themselves and belong to a job of this shape."""
        while self._server and _readable(self._server):
            self._callers.append(Link(self._server.accept()[0]))
        for link in list(self._callers):
            hello = link.receive() or {}
            if not hello and link.open:
                continue
            self._callers.remove(link)
            shape = [self.node.count, self.node.nproc]
            if hello.get("shape") == shape and hello.get("node") in range(1, self.node.count):
                yield hello["node"], link
            else:
                link.send(refused=f"node 0 runs {shape[0]} nodes of {shape[1]} ranks")
                link.socket.close()

    def _gather(self, store_port: int) -> int | None:
        arrivals = dict(self._arrivals())
        for index, link in list(self._links.items()):
            link.receive()
            if not link.open or index in arrivals:
                self._links.pop(index).socket.close()
        self._links |= arrivals
        missing = [index for index in range(1, self.node.count) if index not in self._links]
        if not missing:
            self._tell(store_port=store_port)
            return store_port
        if arrivals or missing != self._missing:
            self._missing = missing
            self._tell(missing=missing)
        return None

    def _ask(self) -> int | None:
        node = self.node
        if not self._links:
            try:  # the name is resolved at each try: a new node 0 has a new address
                link = Link(socket.create_connection((node.address, node.port), timeout=3))
            except OSError:
                return None
            link.send(node=node.index, shape=[node.count, node.nproc])
            self._links[0], self._missing = link, []
        while message := self._links[0].receive():
            if "refused" in message:
                raise UsageError(
                    f"node {node.index} was started for {node.count} nodes of {node.nproc} "
                    f"ranks, but {message['refused']}"
                )
            if "store_port" in message:
                return int(message["store_port"])
            self._missing = message.get("missing", [])
        if not self._links[0].open:
            self._links.pop(0).socket.close()
        return None

    def _tell(self, **message: Any) -> None:
        for link in self._links.values():
            link.send(**message)

    def trouble(self) -> Outcome | None:
        """What went wrong on another node during this attempt, if anything did."""
        if self._ending:
            return None
        for index, link in self._links.items():
            if message := link.receive():
                # After an orderly end this node's ranks are about to exit too.
                self._ending = bool(message["orderly"])
                code = EXIT_USAGE if message["code"] == EXIT_USAGE else EXIT_FAILED
                return None if self._ending else Outcome(code, message["message"])
            if not link.open:
                return Outcome(EXIT_FAILED, f"node {index} is gone")
        for index, link in self._arrivals():
            link.socket.close()  # it calls again, and finds the next attempt
            return Outcome(EXIT_FAILED, f"node {index} was replaced")
        return None

    def part(self, outcome: Outcome) -> None:
        """Tells the other nodes how the attempt ended here."""
        self._tell(**dataclasses.asdict(outcome))
        while self._links:
            self._links.popitem()[1].socket.close()
        self._missing = []

    def close(self) -> None:
        for link in (*self._links.values(), *self._callers):
            link.socket.close()
        if self._server:
            self._server.close()
