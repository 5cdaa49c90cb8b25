"""Takes the engine's own `Schedule` and `Pool` through a step, and records what they ask for."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from yafsdp.engine.compat import COALESCED
from yafsdp.engine.gather import quantized_bytes
from yafsdp.engine.pool import Pool
from yafsdp.engine.schedule import Phase, Schedule, orderly_step
from yafsdp.engine.stats import Meter
from yafsdp.planning.machine import Collective, Group
from yafsdp.planning.sharding import Sharded

# Micro-batches between the first and the last are alike, so one stands for them all.
REPLAYED_MICRO_BATCHES = 3
# Bytes moved for each weight by the references of the 8-bit kernels, in seven and three passes.
_REFERENCE_ENCODE, _REFERENCE_DECODE = 49, 21


@dataclass(eq=False)
class Issue:
    collective: Collective
    group: Group
    nbytes: int
    after: "Issue | None" = None  # what a side stream waits for before it issues this one


class Wait(NamedTuple):
    issue: Issue


class Compute(NamedTuple):
    unit: int
    phase: Phase
    gradient_bytes: int  # of the gradient shards that exist meanwhile


class Copy(NamedTuple):
    """One of the engine's kernels, by the bytes that it moves on the device and to the host."""

    device_bytes: int
    host_bytes: int = 0


Event = Issue | Wait | Compute | Copy


class Step(NamedTuple):
    micro_batches: list[list[Event]]
    buffer_bytes: int


class _Reduction(NamedTuple):
    flat: int
    issue: Issue
    pieces: torch.Tensor  # the rows that arrive
    loans: list[tuple[Pool, torch.Tensor]]  # in a first hop, the buffer that is sent is last
    last_hop: bool
    all_reduce: bool


class _Engine:
    """One model's calls into its schedule and pool, with events in the place of their effects."""

    def __init__(self, model: Sharded, events: list[Event]) -> None:
        self._model, self._events = model, events
        self._schedule = Schedule(model.units, model.slots, self)
        self._schedule.forward_only = set(model.forward_only)
        self._meter = Meter(torch.device("meta"))
        self._pool, self._second_hop_pool = Pool(self._meter), Pool(self._meter)
        self._gathers: dict[int, tuple[Issue, torch.Tensor | None]] = {}
        self._second_shards: set[int] = set()
        self._sinks: dict[int, torch.Tensor] = {}
        self._first_hop: list[_Reduction] = []
        self._second_hops: list[list[_Reduction]] = []
        self._all_reduces: list[Issue] = []
        self._flags: Issue | None = None
        self._summed: set[int] = set()  # the flats that have a gradient shard
        self._gradient_bytes = 0

    @property
    def buffer_bytes(self) -> int:
        model, second = self._model, 0
        if model.neighbours:
            numel = sum(flat.layout.numel for flat in model.flats if not flat.in_root)
            second = numel * model.dtype.itemsize // model.neighbours.size
        return sum(model.slots.nbytes) + second + self._meter.stats.buffer_bytes

    def _issue(self, collective: Collective, group: Group, nbytes: int) -> Issue:
        self._events.append(issue := Issue(collective, group, nbytes))
        return issue

    def _issue_parts(
        self,
        collective: Collective,
        group: Group,
        flat: int,
        nbytes: int,
        after: Issue | None = None,
    ) -> Issue:
        """As `Wire.issue` does. Returns the last call, which ends after the others."""
        layout = self._model.flats[flat].layout
        coalesced = self._model.cuda and collective in COALESCED
        for numel in [layout.shard_numel] if coalesced else layout.part_numels:
            issue = Issue(collective, group, nbytes // layout.shard_numel * numel, after)
            self._events.append(issue)
        return issue

    # The schedule's `Mover`.

    def gather(self, flat: int) -> None:
        model, layout = self._model, self._model.flats[flat].layout
        nbytes, messages = layout.numel * model.dtype.itemsize, None
        if model.neighbours and flat in self._second_shards:
            self._gathers[flat] = self._issue("all_gather", model.neighbours, nbytes), None
            return
        if model.offloaded:
            self._events.append(Copy(0, nbytes // layout.ranks))
        if model.quantized:
            shape = layout.ranks, quantized_bytes(layout.shard_numel)
            messages = self._pool.take("", shape, torch.uint8)
            self._recode(layout.shard_numel, _REFERENCE_ENCODE)
            issue = self._issue("all_gather", model.shards, messages.nbytes)
        else:
            issue = self._issue_parts("all_gather", model.shards, flat, nbytes)
        self._gathers[flat] = issue, messages

    def wait(self, flat: int) -> None:
        if flat not in self._gathers:
            return
        (issue, messages), model = self._gathers.pop(flat), self._model
        self._events.append(Wait(issue))
        if messages is not None:
            self._recode(model.flats[flat].layout.numel, _REFERENCE_DECODE)
            self._pool.give("", messages)
        if not model.flats[flat].in_root:
            self._second_shards.add(flat)

    def evict(self, flat: int) -> None:
        self.wait(flat)

    def _recode(self, weights: int, on_cpu: int) -> None:
        each = self._model.dtype.itemsize + 1 if self._model.cuda else on_cpu
        self._events.append(Copy(each * weights))

    # Passes.

    def forward(self, phase: Phase) -> None:
        units = self._model.units
        if not self._schedule.accumulating:
            self._drop(but={flat for unit in units[1:] if unit.stays for flat in unit.flats})
        self._schedule.start_pass()
        for unit in range(len(units)):
            self._visit(unit, phase)

    def backward(self, last: bool) -> None:
        model = self._model
        self._settle()
        self._schedule.accumulating = not last
        trained = [[f for f in unit.flats if model.flats[f].trainable] for unit in model.units]
        first_user = {f: unit for unit in reversed(range(len(trained))) for f in trained[unit]}
        # Autograd stops at the first unit that has something to train.
        earliest = min(first_user.values())
        for unit, phase in orderly_step(model.units):
            if phase is Phase.BACKWARD and (unit == 0 or unit >= earliest):
                for flat in model.units[unit].flats:
                    self.wait(flat)
                self._visit(unit, phase)
                if unit:
                    self._claim_sinks(trained[unit])
                    self._reduce([flat for flat in trained[unit] if first_user[flat] == unit])
        self._reduce(trained[0])
        if last or not model.replicas:
            flags = sum(len(model.flats[flat].layout.shapes) for flat in first_user)
            self._flags = self._issue("all_reduce", model.shards, 4 * flags)
        if last:
            self._settle()
            self._drop(but=set())
            self._events.append(Wait(self._issue("all_reduce", model.shards, 4)))  # the norm
            self._summed, self._gradient_bytes = set(), 0  # zero_grad()
        else:
            self._defer()
        self._schedule.end_backward()

    def _visit(self, unit: int, phase: Phase) -> None:
        self._schedule.visit((unit, phase), self._model.units[0].flats if unit else ())
        self._events.append(Compute(unit, phase, self._gradient_bytes))

    def _drop(self, but: set[int]) -> None:
        self._schedule.drop([flat for flat in self._schedule.gathered if flat not in but])
        self._second_shards.clear()

    # Gradients, in the steps of the engine's `Reducer`.

    def _take_bucket(self, flat: int) -> torch.Tensor:
        model, rows = self._model, self._model.hops[0].size
        return self._pool.take("", (rows, model.flats[flat].layout.numel // rows), model.wire)

    def _claim_sinks(self, flats: list[int]) -> None:
        for flat in flats:
            if self._model.sinks and flat not in self._sinks:
                self._sinks[flat] = self._take_bucket(flat)

    def _reduce(self, flats: list[int]) -> None:
        if not flats:
            return
        for reduction in self._first_hop:
            self._events.append(Wait(reduction.issue))
            pool, sent = reduction.loans.pop()
            pool.give("", sent)
        packed = [self._pack(flat) for flat in flats]
        self._advance()
        self._first_hop = list(map(self._send, flats, packed))

    def _pack(self, flat: int) -> torch.Tensor:
        if (sent := self._sinks.pop(flat, None)) is None:
            sent = self._take_bucket(flat)
            self._events.append(Copy(sent.numel() * self._model.dtype.itemsize + sent.nbytes))
        return sent

    def _send(self, flat: int, sent: torch.Tensor) -> _Reduction:
        model = self._model
        rows, length = sent.shape
        collective: Collective = "all_to_all"
        if model.reduction == "reduce_scatter":
            # gloo's ranks keep each peer's piece, to add up afterwards.
            collective, rows = "reduce_scatter", 1 if model.cuda else max(1, rows - 1)
        pieces = self._pool.take("", (rows, length), model.wire)
        issue = self._issue_parts(collective, model.hops[0], flat, sent.nbytes)
        loans = [(self._pool, pieces), (self._pool, sent)]
        all_reduce = not self._schedule.accumulating  # replicas exchange once a step
        return _Reduction(flat, issue, pieces, loans, len(model.hops) == 1, all_reduce)

    def _advance(self) -> None:
        if unit := self._first_hop:
            self._first_hop = []
            self._sum_second_hops(keep=int(self._schedule.accumulating))
            if unit[0].last_hop:
                for reduction in unit:
                    self._add_to_shard(reduction)
            else:
                self._second_hops.append([self._send_across(each, False) for each in unit])

    def _sum_second_hops(self, keep: int = 0) -> None:
        while len(self._second_hops) > keep:
            for reduction in self._second_hops.pop(0):
                self._add_to_shard(reduction)

    def _send_across(self, first: _Reduction, background: bool) -> _Reduction:
        model, pool, across = self._model, self._second_hop_pool, self._model.hops[1]
        shape = across.size, model.flats[first.flat].layout.shard_numel
        sums, pieces = pool.take("", shape, model.wire), pool.take("", shape, model.wire)
        loans = [(pool, sums), (pool, pieces)]
        if background:
            loans += first.loans
        else:
            self._events.append(Wait(first.issue))
            _return_loans(first)
        self._events.append(Copy(first.pieces.nbytes + sums.nbytes))
        after = first.issue if background else None
        issue = self._issue_parts("all_to_all", across, first.flat, sums.nbytes, after)
        return first._replace(issue=issue, pieces=pieces, loans=loans, last_hop=True)

    def _add_to_shard(self, reduction: _Reduction) -> None:
        model, length = self._model, self._model.flats[reduction.flat].layout.shard_numel
        moved = 4 * length * (2 if reduction.flat in self._summed else 1)
        if reduction.flat not in self._summed and not model.offloaded:
            self._gradient_bytes += 4 * length
        self._summed.add(reduction.flat)
        self._events.append(Wait(reduction.issue))
        self._events.append(Copy(reduction.pieces.nbytes + moved, moved * model.offloaded))
        if model.replicas and reduction.all_reduce:
            self._all_reduces.append(self._issue("all_reduce", model.replicas, 4 * length))
        if model.offloaded:
            self._events += map(Wait, self._all_reduces[-1:])
            self._pool.give("", self._pool.take("", (1, length), torch.float32))
        _return_loans(reduction)

    def _defer(self) -> None:
        """See Note [Deferred gradients]. The trainer meets none of the exceptions."""
        unit, self._first_hop = self._first_hop, []
        self._second_hops.append(
            [each if each.last_hop else self._send_across(each, True) for each in unit]
        )

    def _settle(self) -> None:
        self._advance()
        self._sum_second_hops()
        self._events += map(Wait, self._all_reduces)
        self._all_reduces.clear()
        if flags := self._flags:
            self._flags = None
            self._events.append(Wait(flags))
            if replicas := self._model.replicas:
                self._events.append(Wait(self._issue("all_reduce", replicas, flags.nbytes)))


def _return_loans(reduction: _Reduction) -> None:
    for pool, loan in reduction.loans:
        pool.give("", loan)


@functools.lru_cache(maxsize=64)
def replay(model: Sharded, reference: Sharded | None, dpo: bool, micro_batches: int) -> Step:
    """A step after the first, whose order the schedule has learnt."""
    events: list[Event] = []
    policy = _Engine(model, events)
    frozen = _Engine(reference, events) if reference else None
    recorded = []
    for index in 2 * list(range(micro_batches)):
        if dpo:
            (frozen or policy).forward(Phase.INFERENCE)
        policy.forward(Phase.FORWARD)
        policy.backward(last=index == micro_batches - 1)
        recorded.append(events.copy())
        events.clear()
    buffer_bytes = policy.buffer_bytes + (frozen.buffer_bytes if frozen else 0)
    return Step(recorded[micro_batches:], buffer_bytes)
