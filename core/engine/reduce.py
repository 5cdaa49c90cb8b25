"""Takes each flat's unsharded gradients to its gradient shards, in one hop or in two.

A unit's first hop runs beside the backward of the next unit, and its second beside the one after.

Note [Deferred gradients]
A backward that is followed by more micro-batches issues all its collectives and waits for none.
What is left is local: waiting, summing, and setting `.grad`. It is done when the next backward
begins, or as soon as anyone touches a gradient. One rank alone may therefore look at `.grad`.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from yafsdp import kernels
from yafsdp.engine import compat
from yafsdp.engine.bucket import ReduceBucket
from yafsdp.engine.flat import Flat
from yafsdp.engine.pool import Pool
from yafsdp.engine.publish import Publication
from yafsdp.engine.settings import EngineOptions
from yafsdp.engine.stats import Meter
from yafsdp.engine.wire import Transfer


@dataclass
class _Reduction:
    """One flat's collective in flight, with the settings under which it was sent."""

    bucket: ReduceBucket
    transfer: Transfer
    pieces: list[torch.Tensor]  # for each part, the rows that arrive
    loans: list[tuple[Pool, torch.Tensor]]  # the buffer of the pieces comes first
    scale: float
    last_hop: bool
    all_reduce: bool  # whether the replicas add up their shards after this sum


class Reducer:
    def __init__(
        self, flats: Sequence[Flat], meter: Meter, pool: Pool, options: EngineOptions
    ) -> None:
        self.buckets = [ReduceBucket(flat, options, meter, pool) for flat in flats]
        self.context = ""
        # Whether more micro-batches follow the running backward.
        self.accumulating = False
        self._meter, self._pool = meter, pool
        # Apart from the others, so that a small buffer never takes the place of a large one.
        self._second_hop_pool = Pool(meter)
        self._limit = max((flat.settings.reduces_in_flight for flat in flats), default=1)
        # Each entry holds the reductions of one unit, and the oldest comes first.
        self._first_hops: deque[list[_Reduction]] = deque()
        self._second_hops: deque[list[_Reduction]] = deque()
        self._flags: dict[object, torch.Tensor] = {}
        # From `finish` to `settle`. See Note [Deferred gradients].
        self._publications: list[Publication] | None = None

    def connect_peers(self) -> None:
        chosen = (bucket for bucket in self.buckets if bucket.reduction != "reduce_scatter")
        for wire in {wire.group: wire for bucket in chosen for wire in bucket.hops}.values():
            wire.connect_peers()

    def release(self) -> None:
        """Before another reducer takes this one's place."""
        self.settle()
        self._second_hop_pool.release()
        for buffer in [*self._flags.values(), *(bucket.unsynced for bucket in self.buckets)]:
            if buffer is not None:
                self._meter.forget(buffer)

    def reduce(self, flats: Sequence[int]) -> None:
        """Sends what a unit's flats have received."""
        buckets = [self.buckets[flat] for flat in flats]
        for bucket in buckets:
            if bucket.holds_unsynced or not bucket.flat.settings.sync_gradients:
                if not bucket.holds_unsynced:
                    self._advance()  # prevents zeroing the sum while its last contents are sent
                bucket.add_to_unsynced()
        if buckets := [bucket for bucket in buckets if bucket.flat.settings.sync_gradients]:
            # Packing frees whole gradients, so it comes before summing allocates gradient shards.
            self._return_sent_buffers(keep=self._limit - 1)
            packed = [(bucket, *bucket.pack()) for bucket in buckets]
            self._advance(keep=self._limit - 1)
            self._first_hops.append(list(itertools.starmap(self._send, packed)))

    def finish(self) -> None:
        """Ends a backward: sends what is left, and sets `.grad` now or when it is needed."""
        for flat, bucket in enumerate(self.buckets):
            settings = bucket.flat.settings
            postponed = bucket.awaits_all_reduce and settings.all_reduce
            if bucket.grads or (settings.sync_gradients and (bucket.holds_unsynced or postponed)):
                self.reduce([flat])
            bucket.return_buffer()
        defers = self.accumulating and not any(map(_is_needed_now, self.buckets))
        self._publications = self._start_publications()
        if defers:
            self._defer()
        else:
            self.settle()

    def settle(self) -> None:
        """Completes the last backward, if it has ended and that has not been done."""
        publications, self._publications = self._publications, None
        if publications is None:
            return
        for bucket in self.buckets:
            bucket.flat.gradients.defer(None)
        with torch.inference_mode(False), torch.no_grad():
            self._advance()
            self._sum_second_hops()
            for bucket in self.buckets:
                self._wait_all_reduce(bucket)
            if any(bucket.flat.master.device != self._meter.device for bucket in self.buckets):
                # Prevents the host from reading gradients that are still on the way to it.
                torch.accelerator.synchronize()
            for publication in publications:
                publication.publish()

    def discard(self) -> None:
        """Forgets a backward that failed."""
        self.settle()
        for queue in (self._first_hops, self._second_hops):
            while queue:
                for reduction in queue.popleft():
                    self._meter.wait(reduction.transfer)
                    _return_loans(reduction)
        for bucket in self.buckets:
            self._wait_all_reduce(bucket)
            bucket.return_buffer()
            bucket.grads, bucket.holds_unsynced = {}, False
            bucket.is_due = bucket.awaits_all_reduce = False
            bucket.flat.gradients.close()
            bucket.flat.gradients.sq_norm_stamp = None

    # Hops.

    def _send(self, bucket: ReduceBucket, sent: torch.Tensor, scale: float) -> _Reduction:
        flat, settings, wire = bucket.flat, bucket.flat.settings, bucket.hops[0]
        collective, rows = "all_to_all", wire.size
        if bucket.reduction == "reduce_scatter":
            collective, rows = "reduce_scatter", wire.partial_sums
        received = self._pool.take(flat.name, (rows, sent.shape[1]), sent.dtype)
        loans = [(self._pool, each) for each in (received, sent) if each is not bucket.unsynced]
        pieces = flat.parts(received)
        event = f"{self.context} and reduces {flat.name} as {sent.dtype}"
        transfer = Transfer(wire, event, collective, pieces, flat.parts(sent))
        self._meter.stats.reduces += 1
        self._meter.stats.reduced_bytes += sent.nbytes
        bucket.awaits_all_reduce = bucket.replicas is not None and not settings.all_reduce
        bucket.is_due, last_hop = not bucket.awaits_all_reduce, len(bucket.hops) == 1
        return _Reduction(bucket, transfer, pieces, loans, scale, last_hop, settings.all_reduce)

    def _return_sent_buffers(self, keep: int) -> None:
        """Waits for the first hops of all but the newest `keep` units."""
        for position in range(len(self._first_hops) - keep):
            for reduction in self._first_hops[position]:
                self._meter.wait(reduction.transfer)  # prevents reusing what is being sent
                for pool, sent in reduction.loans[1:]:
                    pool.give(reduction.bucket.flat.name, sent)
                del reduction.loans[1:]

    def _advance(self, keep: int = 0) -> None:
        """Takes all but the newest `keep` units past their first hop."""
        while len(self._first_hops) > keep:
            # A second hop that stays in flight keeps the last, quick units from stalling on it.
            self._sum_second_hops(keep=int(self.accumulating))
            onward = []
            for reduction in self._first_hops.popleft():
                if reduction.last_hop:
                    self._add_to_shard(reduction)
                else:
                    onward.append(self._send_across(reduction, background=False))
            if onward:
                self._second_hops.append(onward)

    def _sum_second_hops(self, keep: int = 0) -> None:
        while len(self._second_hops) > keep:
            for reduction in self._second_hops.popleft():
                self._add_to_shard(reduction)

    def _send_across(self, first: _Reduction, background: bool) -> _Reduction:
        """Sums the node's pieces and starts the second hop. See Note [Two hops]."""
        flat, (node, across) = first.bucket.flat, first.bucket.hops
        pool, dtype = self._second_hop_pool, first.pieces[0].dtype
        shape = across.size, flat.layout.shard_numel
        sums, received = pool.take(flat.name, shape, dtype), pool.take(flat.name, shape, dtype)
        outgoing, pieces = flat.parts(sums), flat.parts(received)
        # A node's sum could overflow fp16, and its mean cannot.
        early = 1 / node.size if dtype == torch.float16 else 1.0

        def sum_node() -> None:
            # Prevents summing pieces that have not arrived, and reusing what is being sent.
            first.transfer.wait() if background else self._meter.wait(first.transfer)
            for out, rows in zip(outgoing, first.pieces, strict=True):
                kernels.sum_pieces(out.view(-1), rows, scale=early, accumulate=False)

        loans = [(pool, received), (pool, sums)]
        if background:
            loans += first.loans
        else:
            sum_node()
            _return_loans(first)
        event = f"sends its node's sum of {flat.name} across nodes"
        after = sum_node if background else None
        transfer = Transfer(across, event, "all_to_all", pieces, outgoing, after=after)
        scale = first.scale / early
        return replace(
            first, transfer=transfer, pieces=pieces, loans=loans, scale=scale, last_hop=True
        )

    # The gradient shard.

    def _add_to_shard(self, reduction: _Reduction) -> None:
        bucket, flat = reduction.bucket, reduction.bucket.flat
        gradients, replicas = flat.gradients, bucket.replicas
        # Prevents summing pieces that have not arrived, and reusing what is being sent.
        self._meter.wait(reduction.transfer)
        self._wait_all_reduce(bucket)
        shard, accumulate = gradients.begin()
        if replicas is not None and not gradients.replicas_differ:
            # Every replica holds the earlier total, which the coming all-reduce must count once.
            accumulate &= replicas.rank == 0
            gradients.replicas_differ = True

        target, staging = shard, None
        if flat.settings.offloads or shard.device != self._meter.device:
            staging = self._pool.take(flat.name, (1, len(shard)), shard.dtype)
            target = staging[0].copy_(shard, non_blocking=True) if accumulate else staging[0]
        sq_norms = gradients.sq_norms if replicas is None else []
        parts = zip(flat.shard_parts(target), reduction.pieces, strict=True)
        for number, (out, pieces) in enumerate(parts):
            sq_norm = sq_norms[number] if sq_norms else None
            kernels.sum_pieces(
                out, pieces, scale=reduction.scale, accumulate=accumulate, sq_norm=sq_norm
            )
        gradients.sq_norm_stamp = None
        if replicas is not None and reduction.all_reduce:
            event = f"adds up the replicas of {flat.name}"
            gradients.all_reduce = Transfer(replicas, event, "all_reduce", [target])
            gradients.replicas_differ = False
        if staging is not None:
            self._wait_all_reduce(bucket)
            shard.copy_(target, non_blocking=True)
            self._pool.give(flat.name, staging)
        if sq_norms:
            gradients.note_sq_norm()
        _return_loans(reduction)

    def _wait_all_reduce(self, bucket: ReduceBucket) -> None:
        gradients = bucket.flat.gradients
        if (transfer := gradients.all_reduce) is not None:
            gradients.all_reduce = None
            self._meter.wait(transfer)  # prevents reading or adding to a shard in mid-sum

    # The end of a backward.

    def _start_publications(self) -> list[Publication]:
        by_mesh: dict[object, list[ReduceBucket]] = {}
        for bucket in self.buckets:
            if bucket.is_due:
                bucket.is_due = False
                by_mesh.setdefault(bucket.flat.settings.mesh, []).append(bucket)
        publications = []
        for mesh, buckets in by_mesh.items():
            count = sum(len(bucket.flat.parameters) for bucket in buckets)
            if (mesh, count) not in self._flags:
                self._flags[mesh, count] = self._meter.allocate(4 * count).view(torch.int32)
            publications.append(Publication(buckets, self._flags[mesh, count], self._meter))
        return publications

    def _defer(self) -> None:
        """Issues the last second hops without waiting for the first."""
        while self._first_hops:
            unit = self._first_hops.popleft()
            self._second_hops.append(
                [each if each.last_hop else self._send_across(each, True) for each in unit]
            )
        for bucket in self.buckets:
            bucket.flat.gradients.defer(self.settle)


def _is_needed_now(bucket: ReduceBucket) -> bool:
    """Whether replicas, another model, a plain view or a hook would miss a deferred sum."""
    flat = bucket.flat
    return (
        (bucket.replicas is not None and bucket.is_due)
        or flat.shared
        or flat.gradients.is_lent
        or any(map(compat.post_accumulate_hooks, flat.parameters))
    )


def _return_loans(reduction: _Reduction) -> None:
    for pool, loan in reduction.loans:
        pool.give(reduction.bucket.flat.name, loan)
