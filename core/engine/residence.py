"""A model's units with their buffers, and the rules for when gathered weights go stale."""

from collections.abc import Callable, Collection, Sequence

import torch.distributed as dist

from yafsdp.engine.agreement import Agreement
from yafsdp.engine.flat import Flat
from yafsdp.engine.gather import Gatherer
from yafsdp.engine.pool import Pool
from yafsdp.engine.reduce import Reducer
from yafsdp.engine.schedule import Schedule, UnitShape, plan_slots
from yafsdp.engine.stats import Meter
from yafsdp.engine.unit import Unit
from yafsdp.engine.watch import Stamp


class Residence:
    gatherer: Gatherer
    reducer: Reducer
    schedule: Schedule

    def __init__(self, root: Unit) -> None:
        self.root = root
        self.units = [unit for unit, _ in root.walk()]
        self.flats = list(dict.fromkeys(flat for unit in self.units for flat in unit.flats))
        numbers = {flat: number for number, flat in enumerate(self.flats)}
        self.flats_of = [tuple(numbers[flat] for flat in unit.flats) for unit in self.units]
        self.meter = Meter(root.settings.device)
        self.agreements: list[Agreement] = []
        # The numbers of tapes that may still be played, whose graphs point into the slots.
        self.awaiting_backward: set[int] = set()
        # Once held through backward, a unit keeps its slot: scripts switch that every step.
        self._held: set[Unit] = set()
        self._levels = [level for _, level in root.walk()]
        self._pool = Pool(self.meter)
        self._gather_plan: tuple[object, ...] | None = None
        self._reduce_plan: object = None
        self._stamps: list[Stamp] = []
        self._name_units()
        for flat in self.flats:
            if not any(flat.settings is unit.settings for unit in self.units):
                flat.gradients.settle()
                flat.shared = True

    def announce(self, context: str) -> None:
        self.gatherer.context = self.reducer.context = context

    def refresh(self) -> None:
        """Before weights are used anew: follows changed settings, and drops what may be stale."""
        for flat in self.flats:
            flat.stop_lingering()
            flat.settle()
            if flat.master.is_meta:
                raise RuntimeError(
                    f"{flat.name} is still on the meta device; call model.to_empty(device=...) "
                    "and initialise or load the weights before the first forward"
                )
        before, self._stamps = self._stamps, [flat.watch.stamp() for flat in self.flats]
        # All ranks see a write alike, without asking.
        written = [stamp.writes for stamp in before] != [stamp.writes for stamp in self._stamps]
        if written:
            self.awaiting_backward.clear()
        self._plan()
        if self.schedule.accumulating:
            if written:
                self.drop()
            return
        self.drop(but=self._flats_where(lambda unit: unit.requested or _is_held(unit)))
        if self.schedule.gathered:
            question = f"starts a forward of {self.root.name} with weights still gathered"
            changed = before != self._stamps
            for agreement in dict.fromkeys(seat.wire.agreement for seat in self.gatherer.seats):
                changed = agreement.anyone(question, changed)
            if changed:
                self.drop()

    def end_backward(self, running: Collection[int]) -> None:
        if not self.schedule.accumulating:
            kept = self._flats_where(lambda unit: not unit.settings.reshard_after_backward)
            self.drop(but={*kept, *running})
            for agreement in self.agreements:
                agreement.end_step()
        self.schedule.end_backward()

    def drop(self, but: Collection[int] = ()) -> None:
        self.schedule.drop([flat for flat in self.schedule.gathered if flat not in but])
        self.gatherer.forget_second_shards()

    def _flats_where(self, chosen: Callable[[Unit], bool]) -> set[int]:
        pairs = zip(self.units, self.flats_of, strict=True)
        return {flat for unit, flats in pairs if chosen(unit) for flat in flats}

    def _plan(self) -> None:
        options = self.root.options
        self.meter.time_waits = options.time_waits
        dtypes = [flat.compute_dtype for flat in self.flats]
        self._held.update(unit for unit in self.units if not unit.settings.reshard_after_backward)
        shapes = [
            UnitShape(flats, level, unit.stays or unit in self._held)
            for unit, flats, level in zip(self.units, self.flats_of, self._levels, strict=True)
        ]
        depth = max(max(len(u.forward_prefetch), len(u.backward_prefetch), 1) for u in self.units)
        neighbours = [unit.settings.neighbours is None for unit in self.units]
        plan = dtypes, shapes, depth, neighbours, options.memory_budget, options.quantize_gathers
        # The old slots serve any settings but a new dtype, at the cost of a few more gathers.
        waits = self.awaiting_backward and self._gather_plan and self._gather_plan[0] == dtypes
        if plan != self._gather_plan and not waits:
            if self._gather_plan is not None:
                self.drop()
                self.gatherer.release()
                del self.gatherer, self.schedule  # frees the old slots before the new are made
            sizes = [f.layout.numel * f.compute_dtype.itemsize for f in self.flats]
            slots = plan_slots(shapes, sizes, options.memory_budget, depth)
            quantize = options.quantize_gathers
            self.gatherer = Gatherer(self.flats, slots, self.meter, self._pool, quantize)
            self.schedule = Schedule(shapes, slots, self.gatherer)
            self._gather_plan = plan
        self.schedule.forward_only = {
            index for index, unit in enumerate(self.units) if not unit.settings.unshard_in_backward
        }
        if (dtypes, options.reduce) != self._reduce_plan:
            first = self._reduce_plan is None
            if not first and any(bucket.holds_unsynced for bucket in self.reducer.buckets):
                raise RuntimeError("the dtype or the reduction changed while gradient sync was off")
            reducer = Reducer(self.flats, self.meter, self._pool, options)
            if not first:
                self.reducer.release()
            self.reducer, self._reduce_plan = reducer, (dtypes, options.reduce)
            if first:
                self._check_ranks_agree()
                self._match_replicas()
            reducer.connect_peers()

    def _name_units(self) -> None:
        self._paths: dict[int, str] = {}
        for top in self.root.modules:
            for path, module in top.named_modules():
                self._paths.setdefault(id(module), path)
        for unit in self.units:
            paths = [self._paths[id(module)] or type(module).__name__ for module in unit.modules]
            unit.name = f"'{'+'.join(paths)}'"
            for number, flat in enumerate(f for f in unit.flats if f.settings is unit.settings):
                flat.name = unit.name + (f" (part {number + 1})" if number else "")

    def _check_ranks_agree(self) -> None:
        wires = [wire for each in self.reducer.buckets for wire in (each.wire, each.replicas)]
        self.agreements = list(dict.fromkeys(wire.agreement for wire in wires if wire))
        lines = [line for unit in self.units for line in self._describe(unit.flats)]
        lines += [f"has the unit {unit.name}" for unit in self.units]
        lines += [f"gathers into {self.schedule.slots}"]
        lines += [f"reduces {each.flat.name} by {each.reduction}" for each in self.reducer.buckets]
        for agreement in self.agreements:
            agreement.check_model(lines)
        if self.agreements and (number := self.agreements[0].models) > 1:
            everything: list[Unit | Flat] = [*self.units, *self.flats]
            for named in everything:
                named.name += f" of model {number}"

    def _match_replicas(self) -> None:
        """As DDP does. Replicas that were initialised from different seeds would never meet."""
        for flat in self.flats:
            if (replicas := flat.settings.groups.replicas) is not None:
                shard = flat.master.to(self.meter.device)
                dist.broadcast(shard, group=replicas, group_src=0)
                flat.master.copy_(shard)
        self._stamps = [flat.watch.stamp() for flat in self.flats]

    def _describe(self, flats: Sequence[Flat]) -> list[str]:
        lines = []
        for flat in flats:
            for parameter, sites in zip(flat.parameters, flat.sites, strict=True):
                names = [f"{self._paths.get(id(m), '')}.{name}".lstrip(".") for m, name in sites]
                kind = "trainable" if parameter.requires_grad else "frozen"
                lines.append(
                    f"has {' = '.join(names)} ({list(parameter.shape)}, {parameter.dtype}, "
                    f"{kind}, computed in {flat.compute_dtype})"
                )
        return lines


def _is_held(unit: Unit) -> bool:
    settings = unit.settings
    return settings.reshard_after_forward is False or not settings.reshard_after_backward
