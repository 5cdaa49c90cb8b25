"""When each hop of a reduction starts and is summed, and which buffers it holds meanwhile.

A unit's first hop runs beside the backward of the next unit, and its second beside the one after.
This module only decides. A `ReduceOps` does the work in the engine, and counts it in the planner.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from yafsdp.engine.pool import BufferPool
from yafsdp.engine.stats import EngineMeter
from yafsdp.engine.topology import Route

# What `ReduceOps` returns for a collective that it has started.
Work = TypeVar("Work")


class FlatRoute(NamedTuple):
    holder: object  # who holds its buffers, as the pools know it
    shard_numel: int
    route: Route


@dataclass
class Hop(Generic[Work]):
    """One flat's collective in flight."""

    flat: int
    work: Work
    received: Tensor
    is_last: bool
    # The pool buffers to release when it has ended. That of `received` comes first.
    held: list[tuple[BufferPool, Tensor]]


class ReduceOps(Protocol[Work]):
    def pack(self, flat: int) -> Tensor:
        """The flat's gradients in the buffer to send."""

    def start_first_hop(self, flat: int, received: Tensor, sent: Tensor) -> Work: ...

    def start_second_hop(
        self, first: Hop[Work], received: Tensor, sums: Tensor, background: bool
    ) -> Work:
        """Waits for `first`, adds its pieces up in `sums`, and sends those across nodes.

        With `background`, the compute stream does none of this and does not wait.
        """

    def wait_hop(self, work: Work) -> None:
        """Does nothing if `work` has been waited for."""

    def add_to_shard(self, last: Hop[Work]) -> None:
        """Waits for `last`, and adds its pieces to the flat's gradient shard."""


class ReduceSchedule(Generic[Work]):
    def __init__(
        self,
        flats: Sequence[FlatRoute],
        ops: ReduceOps[Work],
        meter: EngineMeter,
        pool: BufferPool,
        max_in_flight: int = 1,
    ) -> None:
        # Whether more micro-batches follow the running backward.
        self.accumulating = False
        # These buffers have a pool of their own, so that one never displaces a large one.
        self.second_hop_pool = BufferPool(meter)
        self._flats, self._ops, self._pool, self._max_in_flight = flats, ops, pool, max_in_flight
        # Each entry holds the hops of one unit, and the oldest comes first.
        self._first_hops: deque[list[Hop[Work]]] = deque()
        self._second_hops: deque[list[Hop[Work]]] = deque()

    def send(self, flats: Sequence[int]) -> None:
        """Starts the reduction of one unit's flats, and moves the earlier ones on."""
        keep = self._max_in_flight - 1
        for position in range(len(self._first_hops) - keep):
            for hop in self._first_hops[position]:
                self._ops.wait_hop(hop.work)  # This prevents reusing a buffer that is being sent.
                self._release(hop, start=1)
        # Packing frees whole gradients, so it comes before summing allocates gradient shards.
        packed = [self._ops.pack(flat) for flat in flats]
        self.finish_first_hops(keep)
        self._first_hops.append(list(map(self._start_first_hop, flats, packed)))

    def finish_first_hops(self, keep: int = 0) -> None:
        """Takes all but the newest `keep` units past their first hop."""
        while len(self._first_hops) > keep:
            # A second hop that stays in flight keeps the last, quick units from stalling on it.
            self._finish_second_hops(keep=int(self.accumulating))
            onward = []
            for hop in self._first_hops.popleft():
                if hop.is_last:
                    self._add_to_shard(hop)
                else:
                    onward.append(self._start_second_hop(hop, background=False))
            if onward:
                self._second_hops.append(onward)

    def finish(self) -> None:
        """Sums everything that is in flight into the gradient shards."""
        self.finish_first_hops()
        self._finish_second_hops()

    def defer(self) -> None:
        """Issues every remaining collective, and waits for none."""
        while self._first_hops:
            unit = self._first_hops.popleft()
            self._second_hops.append(
                [hop if hop.is_last else self._start_second_hop(hop, True) for hop in unit]
            )

    def discard(self) -> None:
        """Waits for everything that is in flight, and sums none of it."""
        for queue in (self._first_hops, self._second_hops):
            while queue:
                for hop in queue.popleft():
                    self._ops.wait_hop(hop.work)
                    self._release(hop)

    def _start_first_hop(self, flat: int, sent: Tensor) -> Hop[Work]:
        holder, _, route = self._flats[flat]
        received = self._pool.acquire(holder, (route.received_rows, sent.shape[1]), sent.dtype)
        # Gradients that added up without sync are sent from a buffer that is not the pool's.
        held = [(self._pool, each) for each in (received, sent) if self._pool.has_lent(each)]
        work = self._ops.start_first_hop(flat, received, sent)
        return Hop(flat, work, received, len(route.hop_sizes) == 1, held)

    def _start_second_hop(self, first: Hop[Work], background: bool) -> Hop[Work]:
        (holder, shard_numel, route), pool = self._flats[first.flat], self.second_hop_pool
        shape, dtype = (route.hop_sizes[1], shard_numel), first.received.dtype
        sums, received = pool.acquire(holder, shape, dtype), pool.acquire(holder, shape, dtype)
        work = self._ops.start_second_hop(first, received, sums, background)
        if not background:
            self._release(first)
        return Hop(first.flat, work, received, True, [(pool, received), (pool, sums), *first.held])

    def _finish_second_hops(self, keep: int = 0) -> None:
        while len(self._second_hops) > keep:
            for hop in self._second_hops.popleft():
                self._add_to_shard(hop)

    def _add_to_shard(self, hop: Hop[Work]) -> None:
        self._ops.add_to_shard(hop)
        self._release(hop)

    def _release(self, hop: Hop[Work], start: int = 0) -> None:
        for pool, buffer in hop.held[start:]:
            pool.release(self._flats[hop.flat].holder, buffer)
        del hop.held[start:]
