"""Plays tapes in reverse during a backward. See Note [Backward follows the tape]."""

import functools
from collections.abc import Callable, Sequence

import torch

from yafsdp.engine import compat
from yafsdp.engine.buffer_manager import BufferManager
from yafsdp.engine.gather_schedule import Phase
from yafsdp.engine.tape import CheckpointRegion, ForwardTape, UnitCall


class TapePlayer:
    """`push` and `pop` enter and leave a call. `running` gives the flats of those in progress."""

    def __init__(
        self,
        buffers: BufferManager,
        push: Callable[[UnitCall, Phase], None],
        pop: Callable[[], None],
        running: Callable[[], list[int]],
    ) -> None:
        self._buffers, self._push, self._pop, self._running = buffers, push, pop, running
        self._playing: list[ForwardTape] = []
        self._played: list[ForwardTape] = []
        # The tape of the last reentrant recomputation until it is played, and the node that ran it.
        self._unplayed: ForwardTape | None = None
        self._unplayed_node = -1

    def play_back_to(self, tape: ForwardTape, event: int) -> None:
        """Plays `tape` back to `event`, inclusive."""
        self._play_unplayed()
        if (task := compat.backward_task()) == tape.recorded_in:
            return
        if tape.task != task and tape not in self._playing:
            self._start(tape)
        # In another task, this is a reentrant recomputation's own backward within the call.
        if tape.task == task:
            self._rewind(tape, event)

    def finish(self) -> None:
        self._play_unplayed()
        while self._playing:
            self._play_to_start(self._playing[-1])

    def reset(self) -> None:
        for tape in (*self._playing, *self._played):
            tape.task = None  # With `retain_graph`, a later backward plays it again.
        self._playing, self._played, self._unplayed = [], [], None

    def _start(self, tape: ForwardTape) -> None:
        if tape.plan is not self._buffers.schedule.slots:
            raise RuntimeError(
                "the model's buffers were rearranged between this forward and its backward; "
                "change dtypes, resharding and engine options between steps"
            )
        if (current := self._current()) is not None:
            self._play_to_start(current)
        tape.task, tape.cursor = compat.backward_task(), len(tape.events)
        self._playing.append(tape)
        self._buffers.awaiting_backward.discard(tape.number)
        compat.after_backward(functools.partial(self._play_to_start, tape))

    def _current(self) -> ForwardTape | None:
        """The tape that the running autograd task is playing."""
        playing = self._playing
        return playing[-1] if playing and playing[-1].task == compat.backward_task() else None

    def _rewind(self, tape: ForwardTape, event: int) -> None:
        buffers = self._buffers
        while tape.cursor > event:
            tape.cursor -= 1
            call = tape.events[tape.cursor]
            if tape.cursor == call.end and call.has_backward:
                for region in call.regions:
                    self._recompute(region)
                self._push(call, Phase.BACKWARD)
                call.in_backward = True
            elif call.in_backward:
                self._pop()
                running = self._running()
                buffers.set_context(f"ends the backward of {buffers.units[call.unit].name}")
                with torch.no_grad():
                    buffers.reducer.reduce([f for f in call.reduces if f not in running])
            # A tensor that the next call did not return may need its weights before any hook fires.
            if tape.cursor and (coming := tape.events[tape.cursor - 1]).end == tape.cursor - 1:
                with torch.no_grad():
                    for flat in buffers.flats_of[coming.unit]:
                        buffers.gatherer.wait(flat)

    @compat.without_dynamo
    def _play_to_start(self, tape: ForwardTape) -> None:
        if tape in self._playing:
            self._play_unplayed()
            self._rewind(tape, 0)
            self._playing.remove(tape)
            self._played.append(tape)

    # The rest keeps Note [Recomputation follows the tape].

    def tape_for_recomputation(
        self, hooks: Sequence[compat.SavedTensorHooks], region: CheckpointRegion | None
    ) -> ForwardTape:
        """Plays what comes after a recomputation that is about to call a unit."""
        task, node = compat.backward_task(), compat.running_node()
        if node is None:
            return ForwardTape(self._buffers.schedule.slots)
        earlier = self._unplayed
        if earlier and (earlier.recorded_in, self._unplayed_node) == (task, node.number):
            return earlier

        self._play_unplayed()
        if region is not None and (last := region.last_call) is not None:
            if region.recomputed_in != task:
                region.recomputed_in = task
                self.play_back_to(last.tape, last.end + 1)
        elif (current := self._current()) is not None:
            self._rewind(current, current.first_event_after(node.number))
        tape = ForwardTape(self._buffers.schedule.slots)
        # Any hooks but a new checkpoint's mark a non-reentrant recomputation, which is not played.
        if node.is_custom and all(each.checkpoint and not each.recomputes for each in hooks):
            self._unplayed, self._unplayed_node = tape, node.number
        return tape

    def _play_unplayed(self) -> None:
        tape, self._unplayed = self._unplayed, None
        if tape is None:
            return
        # Tasks are numbered as they start, so a later one is the recomputation's own backward.
        if (compat.backward_task() or 0) > (tape.recorded_in or 0):
            self._start(tape)
        else:
            tape.cursor = len(tape.events)
            self._rewind(tape, 0)

    def _recompute(self, region: CheckpointRegion) -> None:
        if region.recomputed_in == (task := compat.backward_task()):
            return
        region.recomputed_in = task
        if compat.running_node() is not None and region.recompute():
            return
        # This rank has no use for the results, but other ranks may wait for its gathers.
        entered = set()
        for call in region.events:
            if call in entered:
                self._pop()
            else:
                entered.add(call)
                self._push(UnitCall(call.unit, call.tape, call.first_node), call.forward_phase)
