"""The record of a forward pass, and the autograd node that collects a call's gradients.

Note [Backward follows the tape]
Which hooks fire in backward can differ between ranks: one may have skipped a branch. So hooks
decide only *when* the engine acts, not *what* it does. Each forward records where every call
began and ended. Backward plays that tape in reverse, in full and in order: a call's end gathers
its weights, and its beginning reduces its gradients. A hook merely says how far to play, which
is sound because autograd runs nodes in the reverse of the order in which they were made.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from yafsdp.engine import compat
from yafsdp.engine.gather_schedule import Phase


@dataclass(eq=False)
class ForwardTape:
    """The calls of one forward pass, in the order in which they began and ended."""

    plan: object  # the slots that the saved weights point into
    number: int = field(default_factory=itertools.count().__next__)
    # The autograd task that recorded it, if it is a recomputation. That task never plays it.
    recorded_in: int | None = field(default_factory=compat.backward_task)
    events: list["UnitCall"] = field(default_factory=list)  # each call twice: begin, then end
    reduced: set[int] = field(default_factory=set)  # flats that some call on it reduces
    # While backward plays it: the autograd task, and how many events are still to play.
    task: int | None = None
    cursor: int = 0

    def first_event_after(self, node: int) -> int:
        """How far to play before the autograd node with this number runs."""
        event = self.cursor
        while event:
            call = self.events[event - 1]
            if (call.end_node if event - 1 == call.end else call.first_node) <= node:
                break
            event -= 1
        return event


@dataclass(eq=False)
class CheckpointRegion:
    """The calls within one non-reentrant checkpoint. See Note [Recomputation follows the tape]."""

    events: list["UnitCall"] = field(default_factory=list)  # each call twice, as on a tape
    # Has torch recompute it. The result is false if this rank's graph has no use for it.
    recompute: Callable[[], bool] = lambda: False
    recomputed_in: int | None = None  # the autograd task that last did so

    @property
    def last_call(self) -> "UnitCall | None":
        """The first whose backward runs."""
        return next((call for call in reversed(self.events) if call.has_backward), None)


@dataclass(eq=False)
class UnitCall:
    """One call of a unit. The graph refers to it, so holding a tensor here would leak it."""

    unit: int
    tape: ForwardTape
    # The numbers that autograd was about to give to a node as the call began, and as it ended.
    first_node: int
    end_node: int = -1
    # Its events on the tape. A call without gradients has none.
    begin: int = -1
    end: int = -1
    regions: list[CheckpointRegion] = field(default_factory=list)  # outermost first
    # The state of each flat as the call began, for the `WriteGuard`.
    writes: Sequence[int] = ()
    versions: Sequence[list[int]] = ()
    checksums: Sequence[int] = ()
    # The flats for which this is the pass's first call, and so the last in backward.
    reduces: Sequence[int] = ()
    # Autograd will not notice if it reads this call's weights while they are away.
    unguarded: bool = field(default_factory=compat.saves_through_hooks)
    has_backward: bool = False
    in_backward: bool = False

    @property
    def forward_phase(self) -> Phase:
        return Phase.INFERENCE if self.begin < 0 else Phase.FORWARD


class _PostBackward(torch.autograd.Function):
    """Made as a call begins, so that autograd runs it as soon as the call's backward has ended."""

    # From torch 2.13 this makes autograd hand over its list of gradients, and keep none of them.
    boxed_grads_call = True

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, weights: Any, deliver: Any) -> Any:
        ctx.deliver = deliver
        ctx.set_materialize_grads(False)
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, None, None]:
        ctx.deliver(grads[0] if isinstance(grads[0], list) else list(grads))
        return None, None, None


def differentiable(
    weights: Sequence[torch.Tensor], deliver: Callable[[list[torch.Tensor | None]], None]
) -> Sequence[torch.Tensor]:
    """Aliases of `weights` whose gradients go, all at once, to `deliver`, which may free them."""
    with torch.enable_grad():
        aliases = _PostBackward.apply(
            torch.empty(0, device="cpu", requires_grad=True), weights, deliver
        )
    for alias in aliases:
        compat.pose_as_parameter(alias)
    return aliases
