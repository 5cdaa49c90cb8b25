"""What happens around each unit's forward and backward. See Note [Backward follows the tape]."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from yafsdp.engine import compat
from yafsdp.engine.nested import cast_floats, map_tensors
from yafsdp.engine.residence import Residence
from yafsdp.engine.schedule import Phase
from yafsdp.engine.tape import Call, Tape, differentiable
from yafsdp.engine.unit import Unit

Weights = list[Sequence[torch.Tensor]]  # for each flat of a unit, its parameters


def engine_of(unit: Unit) -> "Engine":
    root = unit.root
    if root.engine is None:
        root.engine = Engine(root)
    return root.engine


class Engine:
    """Runs the units under one root."""

    def __init__(self, root: Unit) -> None:
        self.residence = Residence(root)
        self._units, self._flats = self.residence.units, self.residence.flats
        self._numbers = {unit: number for number, unit in enumerate(self._units)}
        # The calls in progress, innermost last. Recomputation puts forwards above backwards.
        self._stack: list[tuple[Call, Phase, Weights]] = []
        self._playing: list[Tape] = []
        self._played: list[Tape] = []
        # Refers to the callback that ends the running backward, which dies with a failed one.
        self._backward: weakref.ref[Any] | None = None
        self._backward_failed = False
        self._builds_graph = False
        self._started = False

    # Forward.

    @compat.without_dynamo
    def begin(self, unit: Unit, inputs: Any) -> tuple[Call, Any]:
        residence, number = self.residence, self._numbers[unit]
        if self._prepare():
            residence.schedule.start_pass()
            if (device := unit.settings.device).type != "cpu":
                inputs = map_tensors(lambda tensor: tensor.to(device), inputs)
        if unit.settings.precision.cast_forward_inputs:
            inputs = cast_floats(inputs, unit.settings.precision.param_dtype)
        if displaced := self._displaced_by(number):
            inputs = self._copy_weights_in(inputs, displaced)

        nested = self._stack and self._stack[-1][1] is not Phase.BACKWARD
        tape = self._stack[-1][0].tape if nested else Tape(residence.schedule.slots)
        call = Call(number, tape, compat.next_node_number())
        unit.requested = False
        if not torch.is_grad_enabled():
            self._push(call, Phase.INFERENCE)
            return call, inputs

        trainable = [flat for flat in residence.flats_of[number] if self._flats[flat].trainable]
        call.reduces = [flat for flat in trainable if flat not in tape.reduced]
        tape.reduced.update(trainable)
        call.has_backward = bool(trainable) or _any_requires_grad(inputs)
        call.begin = len(tape.events)
        tape.events.append(call)
        self._push(call, Phase.FORWARD)
        return call, inputs

    @compat.without_dynamo
    def end(self, call: Call, outputs: Any) -> Any:
        """Also ends a forward that raised, with no outputs."""
        unit, (_, phase, weights) = self._units[call.unit], self._stack[-1]
        try:
            outputs = self._copy_weights_in(outputs, self.residence.flats_of[call.unit])
            outputs = cast_floats(outputs, unit.settings.precision.output_dtype)
            if phase is Phase.FORWARD:
                call.end = len(call.tape.events)
                call.tape.events.append(call)
                map_tensors(functools.partial(self._hook, call), outputs)
        finally:
            self._pop()
        if outputs is not None and self._backward is None:
            if phase is Phase.FORWARD and not self._stack:
                self.residence.awaiting_backward.add(call.tape.number)
            if unit.stays:
                for flat, tensors in zip(self.residence.flats_of[call.unit], weights, strict=True):
                    self._flats[flat].linger(
                        tensors if phase is Phase.FORWARD else self._leaves(flat)
                    )
        offloaded = (flat.master.device != unit.settings.device for flat in self._flats)
        if not self._stack and phase is Phase.INFERENCE and any(offloaded):
            torch.accelerator.synchronize()  # prevents a host write to shards still being read
        return outputs

    def _prepare(self) -> bool:
        """Readies the engine for a call; true if that begins a pass."""
        if compat.backward_task() is not None and self._started:
            self._join_backward()
            return False
        if self._backward is not None:
            self._abandon_backward()
        if self._stack:
            return False
        self._recover()
        with torch.no_grad():
            self.residence.refresh()
        self._started = True
        return True

    def _push(self, call: Call, phase: Phase) -> None:
        residence, unit = self.residence, self._units[call.unit]
        chosen = unit.backward_prefetch if phase is Phase.BACKWARD else unit.forward_prefetch
        ahead = [self._numbers[other] for other in chosen if other in self._numbers]
        residence.announce(f"runs the {phase.value} of {unit.name}")
        with torch.no_grad():
            residence.schedule.visit((call.unit, phase), self._running(), ahead)
        seats = residence.gatherer.seats
        weights: Weights = [seats[flat].weights for flat in residence.flats_of[call.unit]]
        if phase is Phase.INFERENCE:
            # Aliases, so that a module which assigns to `weight.data` cannot move the seat's own.
            weights = [[weight.detach() for weight in tensors] for tensors in weights]
        else:
            # In backward only recomputation uses these, and its gate does not end the call.
            ends = functools.partial(self._play, call.tape, call.begin)
            then = ends if phase is Phase.FORWARD else self._join_backward
            weights = self._differentiable(call.unit, weights, then, call)
        for flat, tensors in zip(unit.flats, weights, strict=True):
            flat.show(tensors)
        self._stack.append((call, phase, weights))

    def _pop(self, restore: bool = True) -> None:
        call, _, _ = self._stack.pop()
        call.in_backward = False
        for flat in self._units[call.unit].flats:
            flat.hide()
        if self._stack and restore:  # see Note [Fixed homes]
            outer, phase, _ = self._stack[-1]
            with torch.no_grad():
                self.residence.schedule.require(self.residence.schedule.needs((outer.unit, phase)))

    def _running(self) -> list[int]:
        return [flat for call, _, _ in self._stack for flat in self.residence.flats_of[call.unit]]

    def _displaced_by(self, unit: int) -> list[int]:
        """The running calls' flats that would have to make way for `unit`."""
        flats, running = self.residence.flats_of[unit], self._running()
        holders = map(self.residence.schedule.holder, flats)
        return [flat for flat in holders if flat in running and flat not in flats]

    def _copy_weights_in(self, value: Any, flats: Sequence[int]) -> Any:
        """Replaces views of the flats' slots, which are about to hold something else."""
        slots = [self.residence.gatherer.seats[flat].rows for flat in flats]
        return map_tensors(
            lambda t: t.clone() if any(compat.same_memory(t, slot) for slot in slots) else t, value
        )

    def _differentiable(
        self, unit: int, weights: Weights, then: Callable[[], None], call: Call | None = None
    ) -> Weights:
        """Aliases of `weights`. Their gradients go to the reducer, and `then` is called after."""
        places = [
            (position, flat, index)
            for position, flat in enumerate(self.residence.flats_of[unit])
            for index, parameter in enumerate(self._flats[flat].parameters)
            if parameter.requires_grad
        ]
        result = [
            [w if p.requires_grad else w.detach() for w, p in zip(ws, flat.parameters, strict=True)]
            for ws, flat in zip(weights, self._units[unit].flats, strict=True)
        ]
        if not places:
            return list(result)

        def deliver(grads: list[torch.Tensor | None]) -> None:
            self._join_backward()
            if call is not None and call.unguarded and not call.in_backward:
                self._require_presence(unit, grads)
            # No reference stays here, so that packing frees each gradient.
            for _, flat, index in places:
                self.residence.reducer.buckets[flat].receive(index, grads.pop(0))
            then()

        aliases = differentiable([weights[position][i] for position, _, i in places], deliver)
        for (position, flat, index), alias in zip(places, aliases, strict=True):
            result[position][index] = alias
            alias.grad_sink = functools.partial(self._sink, call, flat, index)  # type: ignore[attr-defined]
        return list(result)

    def _require_presence(self, unit: int, grads: Sequence[torch.Tensor | None]) -> None:
        """Stands in for Note [Absent weights] under saved-tensor hooks."""
        schedule, seats = self.residence.schedule, self.residence.gatherer.seats
        flats = schedule.needs((unit, Phase.BACKWARD))
        away = any(schedule.holder(flat) != flat or seats[flat].transfer for flat in flats)
        if away and any(grad is not None for grad in grads):
            raise RuntimeError(
                f"backward entered {self._units[unit].name} through a tensor that it did not "
                "return, while its weights were not gathered; return that tensor from its forward"
            )

    def _leaves(self, flat: int) -> list[torch.Tensor]:
        """Whole weights that can be frozen and differentiated, as parameters can."""

        def deliver(index: int, grad: torch.Tensor) -> None:
            self._join_backward()
            self.residence.reducer.buckets[flat].receive(index, grad)

        with torch.inference_mode(False):
            leaves = [weight.detach() for weight in self.residence.gatherer.seats[flat].weights]
            for index, parameter in enumerate(self._flats[flat].parameters):
                if parameter.requires_grad:
                    leaves[index].requires_grad_().register_hook(functools.partial(deliver, index))
        return leaves

    def _sink(self, call: Call | None, flat: int, index: int) -> torch.Tensor | None:
        # Only within the call's own backward is the buffer sure not to be sent before its gate.
        if call is None or not call.in_backward or torch.is_grad_enabled():
            return None
        return self.residence.reducer.buckets[flat].sink(index)

    def _hook(self, call: Call, output: torch.Tensor) -> torch.Tensor:
        for node in compat.nodes_since(call.first_node, output):
            call.has_backward = True
            node.register_prehook(lambda _: self._play(call.tape, call.end))
        return output

    # Backward.

    @compat.without_dynamo
    def _play(self, tape: Tape, event: int) -> None:
        """Plays `tape` back to `event`, inclusive."""
        self._join_backward()
        self._builds_graph |= torch.is_grad_enabled()
        if (task := compat.backward_task()) == tape.recorded_in:
            return
        if tape.task is None:
            if tape.plan is not self.residence.schedule.slots:
                raise RuntimeError(
                    "the model's buffers were rearranged between this forward and its backward; "
                    "change dtypes, resharding and engine options between steps"
                )
            if self._playing and self._playing[-1].task == task:
                self._finish(self._playing[-1])
            tape.task, tape.cursor = task, len(tape.events)
            self._playing.append(tape)
            self.residence.awaiting_backward.discard(tape.number)
            compat.after_backward(functools.partial(self._finish, tape))
        if tape.task != task:
            return  # a reentrant recomputation's own backward, in the middle of the call
        self._rewind(tape, event)

    def _rewind(self, tape: Tape, event: int) -> None:
        while tape.cursor > event:
            tape.cursor -= 1
            call = tape.events[tape.cursor]
            if tape.cursor == call.end and call.has_backward:
                self._push(call, Phase.BACKWARD)
                call.in_backward = True
            elif call.in_backward:
                self._pop()
                running = self._running()
                self.residence.announce(f"ends the backward of {self._units[call.unit].name}")
                with torch.no_grad():
                    self.residence.reducer.reduce([f for f in call.reduces if f not in running])
            # A tensor that left the next call by a side door may run before its outputs' hooks.
            if tape.cursor and (coming := tape.events[tape.cursor - 1]).end == tape.cursor - 1:
                with torch.no_grad():
                    for flat in self.residence.flats_of[coming.unit]:
                        self.residence.gatherer.wait(flat)

    @compat.without_dynamo
    def _finish(self, tape: Tape) -> None:
        if tape in self._playing:
            self._rewind(tape, 0)
            self._playing.remove(tape)
            self._played.append(tape)

    def _join_backward(self) -> None:
        if self._backward is not None:
            return
        self._recover()
        syncs = all(unit.settings.sync_gradients for unit in self._units)
        accumulating = not (syncs and self._units[0].is_last_backward)
        self.residence.reducer.settle()
        self.residence.schedule.accumulating = self.residence.reducer.accumulating = accumulating
        self._builds_graph = False
        callback = functools.partial(self._end_backward)
        self._backward = weakref.ref(callback, lambda _: self._abandon_backward())
        compat.after_backward(callback)

    @compat.without_dynamo
    def _end_backward(self) -> None:
        while self._playing:
            self._finish(self._playing[-1])
        self.residence.announce("ends a backward")
        with torch.no_grad():
            self.residence.reducer.finish()
            # The graph of a gradient refers to the weights too, and no tape covers it.
            kept = range(len(self._flats)) if self._builds_graph else self._running()
            self.residence.end_backward(kept)
        for unit in self._units:
            if unit.settings.reshard_after_backward and not self._stack:
                unit.forget_unshard()
        self._rearm()

    def _rearm(self) -> None:
        for tape in (*self._playing, *self._played):
            tape.task = None
        self._playing, self._played, self._backward = [], [], None

    def _abandon_backward(self) -> None:
        """Gives the modules their parameters back. It waits for no peer, which may not be there."""
        while any(phase is Phase.BACKWARD for _, phase, _ in self._stack):
            self._pop(restore=False)
        self._rearm()
        self._backward_failed = True

    def _recover(self) -> None:
        if self._backward_failed:
            self._backward_failed = False
            self.residence.reducer.discard()
            self.residence.schedule.accumulating = False

    # What the user asks for.

    def reset(self) -> None:
        if self._started:
            self._abandon_backward()
            while self._stack:
                self._pop(restore=False)
            self._recover()
            self.residence.drop()

    def prefetch(self, unit: Unit) -> None:
        self._prepare()
        unit.requested = True
        self.residence.announce(f"unshards {unit.name}")
        with torch.no_grad():
            flats = self.residence.flats_of[self._numbers[unit]]
            self.residence.schedule.prefetch(flats, self._running())

    def unshard(self, unit: Unit) -> None:
        """Gives the modules copies, which stay valid however many units share the slots."""
        residence, number = self.residence, self._numbers[unit]
        self.prefetch(unit)
        with torch.no_grad():
            displaced = self._displaced_by(number)
            residence.schedule.require(residence.flats_of[number])
            seats = [residence.gatherer.seats[flat] for flat in residence.flats_of[number]]
            copies: Weights = [[v.data for v in s.flat.views(s.rows.clone())] for s in seats]
            residence.schedule.require(displaced)
        weights = self._differentiable(number, copies, self._join_backward)
        for flat, tensors in zip(unit.flats, weights, strict=True):
            flat.set_unsharded(tensors)

    def reshard(self, unit: Unit) -> None:
        if self._started and not self._stack and self._backward is None:
            with torch.no_grad():
                self.residence.schedule.drop(self.residence.flats_of[self._numbers[unit]])


def _any_requires_grad(value: Any) -> bool:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return any(tensor.requires_grad for tensor in found)
