"""What happens around each unit's forward and backward. See Note [Backward follows the tape]."""

import enum
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from yafsdp.engine import compat
from yafsdp.engine.buffer_manager import BufferManager
from yafsdp.engine.gather_schedule import Phase
from yafsdp.engine.nested import cast_floats, map_tensors
from yafsdp.engine.tape import ForwardTape, UnitCall
from yafsdp.engine.unit import Unit
from yafsdp.engine.weight_aliases import WeightAliases, Weights


class Stage(enum.Enum):
    NOT_STARTED = enum.auto()  # No buffers exist yet.
    READY = enum.auto()  # The engine is in a forward, or between passes.
    IN_BACKWARD = enum.auto()
    BACKWARD_FAILED = enum.auto()  # The next call discards that backward's gradients.


@dataclass
class BackwardState:
    """What the engine knows of the running backward."""

    # The callback that will end it. Autograd drops the callback if the backward raises.
    end: "weakref.ref[Any] | None" = None
    playing: list[ForwardTape] = field(default_factory=list)
    played: list[ForwardTape] = field(default_factory=list)
    builds_graph: bool = False  # This is so under `create_graph=True`.


def engine_of(unit: Unit) -> "Engine":
    root = unit.root
    if root.engine is None:
        root.engine = Engine(root)
    return cast(Engine, root.engine)


class Engine:
    """Runs the units under one root."""

    def __init__(self, root: Unit) -> None:
        self.buffers = BufferManager(root)
        self._units, self._flats = self.buffers.units, self.buffers.flats
        self._numbers = {unit: number for number, unit in enumerate(self._units)}
        # The calls in progress, innermost last. Recomputation puts forwards above backwards.
        self._stack: list[tuple[UnitCall, Phase, Weights]] = []
        self._stage, self._backward = Stage.NOT_STARTED, BackwardState()
        self._aliases = WeightAliases(self.buffers, on_backward=self._join_backward)

    # Forward.

    @compat.without_dynamo
    def begin(self, unit: Unit, inputs: Any) -> tuple[UnitCall, Any]:
        buffers, number = self.buffers, self._numbers[unit]
        if self._prepare():
            buffers.schedule.start_pass()
            if (device := unit.settings.device).type != "cpu":
                inputs = map_tensors(lambda tensor: tensor.to(device), inputs)
        if unit.settings.precision.cast_forward_inputs:
            inputs = cast_floats(inputs, unit.settings.precision.param_dtype)
        if displaced := self._displaced_by(number):
            inputs = self._clone_slot_views(inputs, displaced)

        nested = self._stack and self._stack[-1][1] is not Phase.BACKWARD
        tape = self._stack[-1][0].tape if nested else ForwardTape(buffers.schedule.slots)
        call = UnitCall(number, tape, compat.next_node_number())
        unit.requested = False
        if not torch.is_grad_enabled():
            self._push(call, Phase.INFERENCE)
            return call, inputs

        trainable = [flat for flat in buffers.flats_of[number] if self._flats[flat].trainable]
        call.reduces = [flat for flat in trainable if flat not in tape.reduced]
        tape.reduced.update(trainable)
        call.has_backward = bool(trainable) or _any_requires_grad(inputs)
        call.begin = len(tape.events)
        tape.events.append(call)
        self._push(call, Phase.FORWARD)
        return call, inputs

    @compat.without_dynamo
    def end(self, call: UnitCall, outputs: Any) -> Any:
        """A forward that raised ends here too, with `outputs` None."""
        unit, (_, phase, weights) = self._units[call.unit], self._stack[-1]
        try:
            outputs = self._clone_slot_views(outputs, self.buffers.flats_of[call.unit])
            outputs = cast_floats(outputs, unit.settings.precision.output_dtype)
            if phase is Phase.FORWARD:
                call.end = len(call.tape.events)
                call.tape.events.append(call)
                map_tensors(functools.partial(self._hook, call), outputs)
        finally:
            self._pop()
        if outputs is not None and self._stage is not Stage.IN_BACKWARD:
            if phase is Phase.FORWARD and not self._stack:
                self.buffers.awaiting_backward.add(call.tape.number)
            if unit.stays:
                for flat, tensors in zip(self.buffers.flats_of[call.unit], weights, strict=True):
                    self._flats[flat].keep_unsharded(
                        tensors if phase is Phase.FORWARD else self._aliases.leaves(flat)
                    )
        offloaded = (flat.master.device != unit.settings.device for flat in self._flats)
        if not self._stack and phase is Phase.INFERENCE and any(offloaded):
            torch.accelerator.synchronize()  # The host must not write to shards being read.
        return outputs

    def _prepare(self) -> bool:
        """Readies the engine for a call, and returns whether that call begins a pass."""
        if compat.backward_task() is not None and self._stage is not Stage.NOT_STARTED:
            self._join_backward()
            return False
        if self._stage is Stage.IN_BACKWARD:
            self._abandon_backward()
        if self._stack:
            return False
        self._recover()
        with torch.no_grad():
            self.buffers.refresh()
        self._stage = Stage.READY
        return True

    def _push(self, call: UnitCall, phase: Phase) -> None:
        buffers, unit = self.buffers, self._units[call.unit]
        chosen = unit.backward_prefetch if phase is Phase.BACKWARD else unit.forward_prefetch
        ahead = [self._numbers[other] for other in chosen if other in self._numbers]
        buffers.set_context(f"runs the {phase.value} of {unit.name}")
        with torch.no_grad():
            buffers.schedule.visit((call.unit, phase), self._running(), ahead)
        unsharded = buffers.gatherer.unsharded
        weights: Weights = [unsharded[flat].weights for flat in buffers.flats_of[call.unit]]
        if phase is Phase.INFERENCE:
            # A module that assigns to `weight.data` then moves only an alias.
            weights = [[weight.detach() for weight in tensors] for tensors in weights]
        else:
            # In backward only recomputation uses these, and their gradients do not end the call.
            ends = functools.partial(self._play_back_to, call.tape, call.begin)
            then = ends if phase is Phase.FORWARD else self._join_backward
            weights = self._aliases.of_unit(call.unit, weights, then, call)
        for flat, tensors in zip(unit.flats, weights, strict=True):
            flat.to_unsharded(tensors)
        self._stack.append((call, phase, weights))

    def _pop(self, restore: bool = True) -> None:
        call, _, _ = self._stack.pop()
        call.in_backward = False
        for flat in self._units[call.unit].flats:
            flat.to_sharded()
        if self._stack and restore:  # See Note [Fixed slots].
            outer, phase, _ = self._stack[-1]
            with torch.no_grad():
                self.buffers.schedule.require(self.buffers.schedule.needs((outer.unit, phase)))

    def _running(self) -> list[int]:
        return [flat for call, _, _ in self._stack for flat in self.buffers.flats_of[call.unit]]

    def _displaced_by(self, unit: int) -> list[int]:
        """The running calls' flats that would have to make way for `unit`."""
        flats, running = self.buffers.flats_of[unit], self._running()
        holders = map(self.buffers.schedule.holder, flats)
        return [flat for flat in holders if flat in running and flat not in flats]

    def _clone_slot_views(self, value: Any, flats: Sequence[int]) -> Any:
        """Replaces views of the flats' slots, which are about to hold something else."""
        slots = [self.buffers.gatherer.unsharded[flat].rows for flat in flats]
        return map_tensors(
            lambda t: t.clone() if any(compat.same_memory(t, slot) for slot in slots) else t, value
        )

    def _hook(self, call: UnitCall, output: torch.Tensor) -> torch.Tensor:
        for node in compat.nodes_since(call.first_node, output):
            call.has_backward = True
            node.register_prehook(lambda _: self._play_back_to(call.tape, call.end))
        return output

    # Backward.

    @compat.without_dynamo
    def _play_back_to(self, tape: ForwardTape, event: int) -> None:
        """Plays `tape` back to `event`, inclusive."""
        self._join_backward()
        playing = self._backward.playing
        self._backward.builds_graph |= torch.is_grad_enabled()
        if (task := compat.backward_task()) == tape.recorded_in:
            return
        if tape.task is None:
            if tape.plan is not self.buffers.schedule.slots:
                raise RuntimeError(
                    "the model's buffers were rearranged between this forward and its backward; "
                    "change dtypes, resharding and engine options between steps"
                )
            if playing and playing[-1].task == task:
                self._play_to_start(playing[-1])
            tape.task, tape.cursor = task, len(tape.events)
            playing.append(tape)
            self.buffers.awaiting_backward.discard(tape.number)
            compat.after_backward(functools.partial(self._play_to_start, tape))
        if tape.task != task:
            return  # This is a reentrant recomputation's own backward, within the call.
        self._rewind(tape, event)

    def _rewind(self, tape: ForwardTape, event: int) -> None:
        while tape.cursor > event:
            tape.cursor -= 1
            call = tape.events[tape.cursor]
            if tape.cursor == call.end and call.has_backward:
                self._push(call, Phase.BACKWARD)
                call.in_backward = True
            elif call.in_backward:
                self._pop()
                running = self._running()
                self.buffers.set_context(f"ends the backward of {self._units[call.unit].name}")
                with torch.no_grad():
                    self.buffers.reducer.reduce([f for f in call.reduces if f not in running])
            # A tensor that the next call did not return may need its weights before any hook fires.
            if tape.cursor and (coming := tape.events[tape.cursor - 1]).end == tape.cursor - 1:
                with torch.no_grad():
                    for flat in self.buffers.flats_of[coming.unit]:
                        self.buffers.gatherer.wait(flat)

    @compat.without_dynamo
    def _play_to_start(self, tape: ForwardTape) -> None:
        if tape in self._backward.playing:
            self._rewind(tape, 0)
            self._backward.playing.remove(tape)
            self._backward.played.append(tape)

    def _join_backward(self) -> None:
        """Enters the backward stage, on the first sign that autograd is running."""
        if self._stage is Stage.IN_BACKWARD:
            return
        self._recover()
        buffers = self.buffers
        syncs = all(unit.settings.sync_gradients for unit in self._units)
        accumulating = not (syncs and self._units[0].is_last_backward)
        buffers.reducer.wait_reduce()
        buffers.schedule.accumulating = buffers.reducer.schedule.accumulating = accumulating
        callback = functools.partial(self._end_backward)
        self._backward.end = weakref.ref(callback, lambda _: self._abandon_backward())
        self._stage = Stage.IN_BACKWARD
        compat.after_backward(callback)

    @compat.without_dynamo
    def _end_backward(self) -> None:
        while self._backward.playing:
            self._play_to_start(self._backward.playing[-1])
        self.buffers.set_context("ends a backward")
        with torch.no_grad():
            self.buffers.reducer.end_backward()
            # The graph of a gradient refers to the weights too, and no tape covers it.
            kept = range(len(self._flats)) if self._backward.builds_graph else self._running()
            self.buffers.end_backward(kept)
        for unit in self._units:
            if unit.settings.reshard_after_backward and not self._stack:
                unit.forget_unshard()
        self._leave_backward(Stage.READY)

    def _leave_backward(self, stage: Stage) -> None:
        for tape in (*self._backward.playing, *self._backward.played):
            tape.task = None  # With `retain_graph`, a later backward plays it again.
        self._stage, self._backward = stage, BackwardState()

    def _abandon_backward(self) -> None:
        """Gives the modules their parameters back. It waits for no peer, which may not be there."""
        while any(phase is Phase.BACKWARD for _, phase, _ in self._stack):
            self._pop(restore=False)
        self._leave_backward(Stage.BACKWARD_FAILED)

    def _recover(self) -> None:
        if self._stage is Stage.BACKWARD_FAILED:
            self._stage = Stage.READY
            self.buffers.reducer.discard()
            self.buffers.schedule.accumulating = False

    # What the user asks for.

    def reset(self) -> None:
        if self._stage is not Stage.NOT_STARTED:
            self._abandon_backward()
            while self._stack:
                self._pop(restore=False)
            self._recover()
            self.buffers.drop()

    def prefetch(self, unit: Unit) -> None:
        self._prepare()
        unit.requested = True
        self.buffers.set_context(f"unshards {unit.name}")
        with torch.no_grad():
            flats = self.buffers.flats_of[self._numbers[unit]]
            self.buffers.schedule.prefetch(flats, self._running())

    def unshard(self, unit: Unit) -> None:
        """Gives the modules copies, which stay valid however many units share the slots."""
        buffers, number = self.buffers, self._numbers[unit]
        self.prefetch(unit)
        with torch.no_grad():
            displaced = self._displaced_by(number)
            buffers.schedule.require(buffers.flats_of[number])
            unsharded = [buffers.gatherer.unsharded[flat] for flat in buffers.flats_of[number]]
            copies: Weights = [[v.data for v in s.flat.views(s.rows.clone())] for s in unsharded]
            buffers.schedule.require(displaced)
        weights = self._aliases.of_unit(number, copies, self._join_backward)
        for flat, tensors in zip(unit.flats, weights, strict=True):
            flat.set_unsharded(tensors)

    def reshard(self, unit: Unit) -> None:
        if self._stage in (Stage.READY, Stage.BACKWARD_FAILED) and not self._stack:
            with torch.no_grad():
                self.buffers.schedule.drop(self.buffers.flats_of[self._numbers[unit]])


def _any_requires_grad(value: Any) -> bool:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return any(tensor.requires_grad for tensor in found)
