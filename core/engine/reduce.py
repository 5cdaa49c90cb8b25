"""Takes each flat's unsharded gradients to its gradient shards, as a `ReduceSchedule` directs.

Note [Deferred gradients]
A backward that is followed by more micro-batches issues all its collectives and waits for none.
What is left is local: waiting, summing, and setting `.grad`. It is done when the next backward
begins, or as soon as anyone touches a gradient. One rank alone may therefore look at `.grad`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yafsdp import kernels
from yafsdp.engine import compat
from yafsdp.engine.bucket import ReduceBucket
from yafsdp.engine.collectives import Transfer
from yafsdp.engine.flat import FlatParamGroup
from yafsdp.engine.grad_assignment import GradAssignment
from yafsdp.engine.pool import BufferPool
from yafsdp.engine.reduce_schedule import FlatRoute, Hop, ReduceSchedule
from yafsdp.engine.settings import EngineOptions
from yafsdp.engine.stats import EngineMeter


class _Work(NamedTuple):
    """A collective, with the settings under which its gradients were sent."""

    transfer: Transfer
    scale: float
    all_reduce: bool  # Whether the replicas add up their shards after this sum.


class GradientReducer:
    def __init__(
        self,
        flats: Sequence[FlatParamGroup],
        meter: EngineMeter,
        pool: BufferPool,
        options: EngineOptions,
    ) -> None:
        self.buckets = [ReduceBucket(flat, options, meter, pool) for flat in flats]
        # What this rank is doing, for the ranks to compare.
        self.context = ""
        routes = [FlatRoute(b.flat, b.flat.layout.shard_numel, b.route) for b in self.buckets]
        limit = max((flat.settings.reduces_in_flight for flat in flats), default=1)
        self.schedule: ReduceSchedule[_Work] = ReduceSchedule(routes, self, meter, pool, limit)
        self._meter, self._pool = meter, pool
        self._flags: dict[object, Tensor] = {}
        # These exist from `end_backward` until `wait_reduce`.
        self._assignments: list[GradAssignment] | None = None

    def connect_peers(self) -> None:
        chosen = (each for each in self.buckets if each.route.collective == "all_to_all")
        for comm in {comm.group: comm for bucket in chosen for comm in bucket.hops}.values():
            comm.connect_peers()

    def release(self) -> None:
        """Call this before another reducer takes this one's place."""
        self.wait_reduce()
        self.schedule.second_hop_pool.clear()
        for buffer in [*self._flags.values(), *(bucket.unsynced for bucket in self.buckets)]:
            if buffer is not None:
                self._meter.forget(buffer)

    def reduce(self, flats: Sequence[int]) -> None:
        """Sends the gradients that a unit's flats have received."""
        for bucket in (self.buckets[flat] for flat in flats):
            bucket.flat.gradients.note_trainable()
            if bucket.holds_unsynced or not bucket.flat.settings.sync_gradients:
                if not bucket.holds_unsynced:
                    # This prevents zeroing the sum while its last contents are being sent.
                    self.schedule.finish_first_hops()
                bucket.add_to_unsynced()
        if synced := [flat for flat in flats if self.buckets[flat].flat.settings.sync_gradients]:
            self.schedule.send(synced)

    def end_backward(self) -> None:
        """Sends what is left, and sets `.grad` now or when it is needed."""
        for flat, bucket in enumerate(self.buckets):
            settings = bucket.flat.settings
            postponed = bucket.awaits_all_reduce and settings.all_reduce
            if bucket.grads or (settings.sync_gradients and (bucket.holds_unsynced or postponed)):
                self.reduce([flat])
            bucket.release_buffer()
        defers = self.schedule.accumulating and not any(map(_is_needed_now, self.buckets))
        self._assignments = self._start_assignments()
        if defers:
            self.schedule.defer()
            for bucket in self.buckets:
                bucket.flat.gradients.defer(self.wait_reduce)
        else:
            self.wait_reduce()

    def wait_reduce(self) -> None:
        """Completes the last backward, if it has ended and is not complete yet."""
        assignments, self._assignments = self._assignments, None
        if assignments is None:
            return
        for bucket in self.buckets:
            bucket.flat.gradients.defer(None)
        with torch.inference_mode(False), torch.no_grad():
            self.schedule.finish()
            for bucket in self.buckets:
                self._wait_all_reduce(bucket)
            if any(bucket.flat.master.device != self._meter.device for bucket in self.buckets):
                # This prevents the host from reading gradients that are still on the way to it.
                torch.accelerator.synchronize()
            for assignment in assignments:
                assignment.assign()

    def discard(self) -> None:
        """Forgets a backward that failed."""
        self.wait_reduce()
        self.schedule.discard()
        for bucket in self.buckets:
            self._wait_all_reduce(bucket)
            bucket.discard()

    def _start_assignments(self) -> list[GradAssignment]:
        by_mesh: dict[object, list[ReduceBucket]] = {}
        for bucket in self.buckets:
            if bucket.needs_assignment:
                bucket.needs_assignment = False
                by_mesh.setdefault(bucket.flat.settings.mesh, []).append(bucket)
        assignments = []
        for mesh, buckets in by_mesh.items():
            count = sum(len(bucket.flat.parameters) for bucket in buckets)
            if (mesh, count) not in self._flags:
                self._flags[mesh, count] = self._meter.allocate(4 * count).view(torch.int32)
            assignments.append(GradAssignment(buckets, self._flags[mesh, count], self._meter))
        return assignments

    # The schedule's `ReduceOps`.

    def pack(self, flat: int) -> Tensor:
        return self.buckets[flat].pack()

    def start_first_hop(self, flat: int, received: Tensor, sent: Tensor) -> _Work:
        bucket = self.buckets[flat]
        parts, all_reduce = bucket.flat.parts, bucket.flat.settings.all_reduce
        event = f"{self.context} and reduces {bucket.flat.name} as {sent.dtype}"
        collective = bucket.route.collective
        transfer = Transfer(bucket.hops[0], event, collective, parts(received), parts(sent))
        self._meter.stats.reduces += 1
        self._meter.stats.reduced_bytes += sent.nbytes
        bucket.awaits_all_reduce = bucket.replicas is not None and not all_reduce
        bucket.needs_assignment = not bucket.awaits_all_reduce
        return _Work(transfer, bucket.scale, all_reduce)

    def start_second_hop(
        self, first: Hop[_Work], received: Tensor, sums: Tensor, background: bool
    ) -> _Work:
        """See Note [Two hops]."""
        flat, (node, across) = self.buckets[first.flat].flat, self.buckets[first.flat].hops
        outgoing, arrived = flat.parts(sums), flat.parts(first.received)
        # A node's sum could overflow fp16, and its mean cannot.
        early = 1 / node.size if sums.dtype == torch.float16 else 1.0

        def sum_node() -> None:
            # This prevents summing pieces that have not arrived, and reusing what is being sent.
            first.work.transfer.wait() if background else self.wait_hop(first.work)
            for out, pieces in zip(outgoing, arrived, strict=True):
                kernels.sum_pieces(out.view(-1), pieces, scale=early, accumulate=False)

        if not background:
            sum_node()
        event = f"sends its node's sum of {flat.name} across nodes"
        after = sum_node if background else None
        second = Transfer(across, event, "all_to_all", flat.parts(received), outgoing, after=after)
        return _Work(second, first.work.scale / early, first.work.all_reduce)

    def wait_hop(self, work: _Work) -> None:
        self._meter.wait(work.transfer)

    def add_to_shard(self, last: Hop[_Work]) -> None:
        bucket, scale = self.buckets[last.flat], last.work.scale
        flat, gradients, replicas = bucket.flat, bucket.flat.gradients, bucket.replicas
        # This prevents summing pieces that have not arrived, and reusing what is being sent.
        self.wait_hop(last.work)
        self._wait_all_reduce(bucket)
        shard, accumulate = gradients.begin()
        if replicas is not None and not gradients.replicas_differ:
            # Every replica holds the earlier total, which the coming all-reduce must count once.
            accumulate &= replicas.rank == 0
            gradients.replicas_differ = True

        target, staging = shard, None
        if flat.settings.offloads or shard.device != self._meter.device:
            staging = self._pool.acquire(flat, (1, len(shard)), shard.dtype)
            target = staging[0].copy_(shard, non_blocking=True) if accumulate else staging[0]
        sq_norms = gradients.sq_norms if replicas is None else []
        parts = zip(flat.shard_parts(target), flat.parts(last.received), strict=True)
        for number, (out, pieces) in enumerate(parts):
            sq_norm = sq_norms[number] if sq_norms else None
            kernels.sum_pieces(out, pieces, scale=scale, accumulate=accumulate, sq_norm=sq_norm)
        gradients.sq_norm_stamp = None
        if replicas is not None and last.work.all_reduce:
            event = f"adds up the replicas of {flat.name}"
            gradients.all_reduce = Transfer(replicas, event, "all_reduce", [target])
            gradients.replicas_differ = False
        if staging is not None:
            self._wait_all_reduce(bucket)
            shard.copy_(target, non_blocking=True)
            self._pool.release(flat, staging)
        if sq_norms:
            gradients.note_sq_norm()

    def _wait_all_reduce(self, bucket: ReduceBucket) -> None:
        """Prevents reading or adding to a shard while the replicas add it up."""
        gradients = bucket.flat.gradients
        if (transfer := gradients.all_reduce) is not None:
            gradients.all_reduce = None
            self._meter.wait(transfer)


def _is_needed_now(bucket: ReduceBucket) -> bool:
    """Whether replicas, another model, a plain view or a hook would miss a deferred sum."""
    flat = bucket.flat
    return (
        (bucket.replicas is not None and bucket.needs_assignment)
        or flat.shared
        or flat.gradients.is_aliased
        or any(map(compat.post_accumulate_hooks, flat.parameters))
    )
