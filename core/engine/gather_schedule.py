"""Decides which buffer each unit is gathered into, and when. A `GatherOps` does the work.

Note [Fixed slots]
Autograd keeps views of the weights from forward until backward, so a flat must come back to
the address it had. Each flat therefore has one fixed slot, and flats far apart in the model share
a slot. A call that finds its slot taken displaces the holder, which is gathered again before it
computes again. An unexpected order costs a gather, never a result.

Every decision here is a function of the sequence of calls alone, so all ranks issue the same
collectives.
"""

import enum
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from yafsdp.engine.execution_order import ExecutionOrder

# Flats share slots when the smaller is at least this fraction of the larger.
_SIZE_CLASS = 2 / 3
# How far ahead a prefetch looks for units that are not running already.
_HORIZON = 16


class Phase(enum.Enum):
    START = "start"
    INFERENCE = "forward without gradients"
    FORWARD = "forward"
    BACKWARD = "backward"


Visit = tuple[int, Phase]
_START: Visit = (-1, Phase.START)


@dataclass(frozen=True)
class UnitShape:
    """A unit as the schedule sees it. Units come in module order, parents first."""

    flats: tuple[int, ...]  # indices into the list of flats; a tied flat is in several units
    level: int  # how many units enclose it
    stays: bool = False  # stays gathered after its forward


@dataclass(frozen=True)
class SlotPlan:
    slot_of: tuple[int, ...]  # for each flat, its slot
    nbytes: tuple[int, ...]  # for each slot
    depth: int  # units gathered ahead of the running one

    def sharing(self) -> list[bool]:
        """For each flat, whether another one has the same slot."""
        users = Counter(self.slot_of)
        return [users[slot] > 1 for slot in self.slot_of]


def plan_slots(
    units: Sequence[UnitShape], flat_bytes: Sequence[int], budget: int = 0, depth: int = 1
) -> SlotPlan:
    """The fewest slots for prefetching `depth` units ahead, plus what `budget` more bytes buy.

    The budget first buys one more unit of prefetch, and then slots of their own for the last
    flats, which are thereby gathered once a step.
    """
    users = Counter(flat for unit in units for flat in unit.flats)
    alone = {flat for unit in units for flat in unit.flats if unit.stays or users[flat] > 1}
    slots = _assign_slots(units, flat_bytes, alone, depth)
    if budget <= 0:
        return slots
    limit = sum(slots.nbytes) + budget
    if sum(flat_bytes) <= limit:
        return _assign_slots(units, flat_bytes, users, depth + 1)
    if sum((deeper := _assign_slots(units, flat_bytes, alone, depth + 1)).nbytes) <= limit:
        slots = deeper
    spare = limit - sum(slots.nbytes)
    for flat in reversed(users):
        if flat not in alone and flat_bytes[flat] <= spare:
            alone.add(flat)
            spare -= flat_bytes[flat]
    richer = _assign_slots(units, flat_bytes, alone, slots.depth)
    return richer if sum(richer.nbytes) <= limit else slots


def _assign_slots(
    units: Sequence[UnitShape], flat_bytes: Sequence[int], alone: Collection[int], depth: int
) -> SlotPlan:
    size_class: dict[int, int] = {}
    largest = 0
    for size in sorted(set(flat_bytes), reverse=True):
        largest = size_class[size] = largest if size >= largest * _SIZE_CLASS > 0 else size

    slot_of: dict[int, int] = {}
    nbytes: list[int] = []
    # (level, size class) -> slot -> position, within the level, of the last unit that used it
    last_use: defaultdict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    positions: Counter[int] = Counter()
    for unit in units:
        position = positions[unit.level]
        positions[unit.level] += bool(unit.flats)
        for flat in unit.flats:
            if flat in slot_of:
                continue
            shared = {} if flat in alone else last_use[unit.level, size_class[flat_bytes[flat]]]
            slot = next((s for s, used in shared.items() if position - used > depth), len(nbytes))
            if slot == len(nbytes):
                nbytes.append(0)
            slot_of[flat], shared[slot] = slot, position
            nbytes[slot] = max(nbytes[slot], flat_bytes[flat])
    return SlotPlan(tuple(slot_of[flat] for flat in range(len(flat_bytes))), tuple(nbytes), depth)


def default_order(units: Sequence[UnitShape]) -> list[Visit]:
    """The visits of a model that calls its units once each, in module order."""
    ends: list[int] = []
    running: list[int] = []
    for index, unit in enumerate(units):
        while running and units[running[-1]].level >= unit.level:
            ends.append(running.pop())
        running.append(index)
    ends += reversed(running)
    forward = [(index, Phase.FORWARD) for index in range(len(units))]
    return forward + [(index, Phase.BACKWARD) for index in reversed(ends)]


class GatherOps(Protocol):
    def gather(self, flat: int) -> None:
        """Starts filling the flat's slot."""

    def wait(self, flat: int) -> None:
        """Orders what follows after the gather; does nothing if that has been done."""

    def evict(self, flat: int) -> None:
        """Makes the flat's slot free for another."""


class GatherSchedule:
    """Keeps the running units gathered, and prefetches the ones that are expected next."""

    def __init__(self, units: Sequence[UnitShape], slots: SlotPlan, ops: GatherOps) -> None:
        self.slots = slots
        # Whether the weights stay as they are until the next pass, as between micro-batches.
        self.accumulating = False
        # Units whose backward does not read their weights.
        self.forward_only: set[int] = set()
        self._units = units
        self._ops = ops
        self._holder: dict[int, int] = {}
        step = [_START, *default_order(units)]
        self._order = ExecutionOrder(step)
        self._order.learn([step[-1], _START])
        self._order.learn([*((unit, Phase.INFERENCE) for unit in range(len(units))), _START])

    @property
    def gathered(self) -> list[int]:
        return list(self._holder.values())

    def holder(self, flat: int) -> int | None:
        """The flat that occupies `flat`'s slot."""
        return self._holder.get(self.slots.slot_of[flat])

    def needs(self, visit: Visit) -> tuple[int, ...]:
        unit, phase = visit
        return (
            () if phase is Phase.BACKWARD and unit in self.forward_only else self._units[unit].flats
        )

    def start_pass(self) -> None:
        """An outermost forward begins."""
        self._order.observe(_START)

    def visit(self, visit: Visit, running: Iterable[int], ahead: Sequence[int] = ()) -> None:
        """Makes a unit ready to compute.

        `running` are the flats of the calls around it. `ahead` are units to prefetch in place
        of the expected ones.
        """
        self._order.observe(visit)
        flats = self.needs(visit)
        self._fetch(flats)
        busy = {*running, *flats}
        upcoming = [self._units[unit].flats for unit in ahead] or self._upcoming(busy)
        self.prefetch(itertools.chain.from_iterable(upcoming), busy)
        self.require(flats)

    def require(self, flats: Sequence[int]) -> None:
        self._fetch(flats)
        for flat in flats:
            self._ops.wait(flat)

    def prefetch(self, flats: Iterable[int], running: Iterable[int]) -> None:
        """Starts gathers in order, up to the first that would displace a flat needed sooner."""
        busy = {self.slots.slot_of[flat] for flat in running}
        for flat in flats:
            slot = self.slots.slot_of[flat]
            if slot in busy and self._holder.get(slot) != flat:
                return
            busy.add(slot)
            self._fetch([flat])

    def end_backward(self) -> None:
        self._order.end_step()

    def drop(self, flats: Iterable[int]) -> None:
        for flat in flats:
            if self.holder(flat) == flat:
                self._ops.evict(self._holder.pop(self.slots.slot_of[flat]))

    def _upcoming(self, running: set[int]) -> Iterator[tuple[int, ...]]:
        found = 0
        for visit in itertools.islice(self._order.ahead(), _HORIZON):
            if found == self.slots.depth or (visit == _START and not self.accumulating):
                return
            if visit != _START and not running.issuperset(flats := self.needs(visit)):
                found += 1
                yield flats

    def _fetch(self, flats: Iterable[int]) -> None:
        for flat in flats:
            if (holder := self.holder(flat)) != flat:
                self.drop([] if holder is None else [holder])
                self._ops.gather(flat)
                self._holder[self.slots.slot_of[flat]] = flat
