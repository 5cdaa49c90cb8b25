"""What happens around each unit's forward and backward. See Note [Backward follows the tape]."""

import enum
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from yafsdp.engine import compat
from yafsdp.engine.buffer_manager import BufferManager
from yafsdp.engine.gather_schedule import Phase
from yafsdp.engine.nested import cast_floats, map_tensors
from yafsdp.engine.playback import TapePlayer
from yafsdp.engine.recomputation import CheckpointRegions
from yafsdp.engine.tape import ForwardTape, UnitCall
from yafsdp.engine.unit import Unit
from yafsdp.engine.weight_aliases import WeightAliases, Weights
from yafsdp.engine.write_guard import WriteGuard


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
        self._player = TapePlayer(self.buffers, self._push, self._pop, self._running)
        self._regions, self._guard = CheckpointRegions(), WriteGuard(self.buffers)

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
        if unit.is_parallel:
            inputs = map_tensors(compat.awaited_with_history, inputs)
        hooks = compat.saved_tensor_hooks()
        tape = self._tape_for_call(hooks)
        if displaced := self._displaced_by(number):
            inputs = self._clone_slot_views(inputs, displaced)

        call = UnitCall(number, tape, compat.next_node_number())
        unit.requested = False
        if torch.is_grad_enabled():
            trainable = [flat for flat in buffers.flats_of[number] if self._flats[flat].trainable]
            call.reduces = [flat for flat in trainable if flat not in tape.reduced]
            tape.reduced.update(trainable)
            call.has_backward = bool(trainable) or _any_requires_grad(inputs)
            call.begin = len(tape.events)
            tape.events.append(call)
        self._push(call, call.forward_phase)
        try:
            self._guard.before_forward(call)
            self._regions.enter(call, hooks)
        except BaseException:
            self.end(call, None)
            raise
        return call, inputs

    @compat.without_dynamo
    def end(self, call: UnitCall, outputs: Any) -> Any:
        """A forward that raised ends here too, with `outputs` None."""
        unit, (_, phase, weights) = self._units[call.unit], self._stack[-1]
        try:
            outputs = self._clone_slot_views(outputs, self.buffers.flats_of[call.unit])
            outputs = cast_floats(outputs, unit.settings.precision.output_dtype)
            for region in call.regions:
                region.events.append(call)
            if phase is Phase.FORWARD:
                call.end, call.end_node = len(call.tape.events), compat.next_node_number()
                call.tape.events.append(call)
                map_tensors(functools.partial(self._hook, call), outputs)
            if outputs is not None:
                self._guard.after_forward(call, weights)
        finally:
            self._pop()
        if outputs is not None and self._stage is not Stage.IN_BACKWARD:
            if phase is Phase.FORWARD and not self._stack:
                self.buffers.awaiting_backward.add(call.tape.number)
            if unit.stays:
                self._keep_unsharded(call, weights)
        offloaded = (flat.master.device != unit.settings.device for flat in self._flats)
        if not self._stack and phase is Phase.INFERENCE and any(offloaded):
            torch.accelerator.synchronize()  # The host must not write to shards being read.
        return outputs

    def _keep_unsharded(self, call: UnitCall, weights: Weights) -> None:
        for number, tensors in zip(self.buffers.flats_of[call.unit], weights, strict=True):
            flat = self._flats[number]
            if flat.fp8_groups:
                continue  # A placeholder is of no use to a reader.
            if call.has_backward:
                flat.keep_unsharded(tensors)
            elif not (flat.messages or flat.is_parallel):
                flat.keep_unsharded(self._aliases.leaves(number))
            elif not flat.trainable and not torch.is_inference_mode_enabled():
                flat.keep_unsharded(tensors)  # A subclass cannot be a `KeptWeight` too.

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

    def _tape_for_call(self, hooks: Sequence[compat.SavedTensorHooks]) -> ForwardTape:
        if self._stack:
            outer, phase, _ = self._stack[-1]
            if phase is not Phase.BACKWARD and outer.tape.recorded_in == compat.backward_task():
                return outer.tape
        if self._stage is Stage.IN_BACKWARD:
            return self._player.tape_for_recomputation(hooks, self._regions.being_recomputed(hooks))
        return ForwardTape(self.buffers.schedule.slots)

    def _push(self, call: UnitCall, phase: Phase) -> None:
        buffers, unit = self.buffers, self._units[call.unit]
        if phase is Phase.BACKWARD:
            self._guard.before_backward(call)
        chosen = unit.backward_prefetch if phase is Phase.BACKWARD else unit.forward_prefetch
        ahead = [self._numbers[other] for other in chosen if other in self._numbers]
        buffers.set_context(f"runs the {phase.value} of {unit.name}")
        with torch.no_grad():
            buffers.drop_stale(call.unit)
            buffers.schedule.visit((call.unit, phase), self._running(), ahead)
        unsharded = buffers.gatherer.unsharded
        weights: Weights = [unsharded[flat].weights for flat in buffers.flats_of[call.unit]]
        if phase is Phase.INFERENCE:
            # A module that assigns to `weight.data` then moves only an alias.
            weights = [unsharded[flat].aliases() for flat in buffers.flats_of[call.unit]]
        else:
            # In backward only recomputation uses these, and their gradients do not end the call.
            ends = functools.partial(self._play_back_to, call.tape, call.begin)
            then = ends if phase is Phase.FORWARD else self._join_backward
            weights = self._aliases.of_unit(call.unit, weights, then, call)
        for flat, tensors in zip(buffers.flats_of[call.unit], weights, strict=True):
            if fp8 := unsharded[flat].fp8:
                fp8.attach(tensors)
            self._flats[flat].to_unsharded(tensors)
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
        tests = [self.buffers.gatherer.unsharded[flat].shares_memory for flat in flats]
        return map_tensors(lambda t: t.clone() if any(test(t) for test in tests) else t, value)

    def _hook(self, call: UnitCall, output: torch.Tensor) -> torch.Tensor:
        for node in compat.nodes_since(call.first_node, output):
            call.has_backward = True
            node.register_prehook(lambda _: self._play_back_to(call.tape, call.end))
        return output

    # Backward.

    @compat.without_dynamo
    def _play_back_to(self, tape: ForwardTape, event: int) -> None:
        self._join_backward()
        self._backward.builds_graph |= torch.is_grad_enabled()
        self._player.play_back_to(tape, event)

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
        self._player.finish()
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
        self._player.reset()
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

    def prepared_buffers(self) -> BufferManager:
        """The buffers as a new pass would find them."""
        self._prepare()
        return self.buffers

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
            copies: Weights = [each.copies() for each in unsharded]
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
