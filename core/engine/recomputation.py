"""Gives each recomputation of units a fixed place on the tape.

Note [Recomputation follows the tape]
A recomputation calls units, and so gathers. When autograd starts one, and how far it goes, depends
on the branches that a rank took. Three rules make its collectives the same on every rank:

1. Before a recomputation calls a unit, the tape is played back to the place where it belongs.
2. The calls of one reentrant recomputation share a tape, which is played even if no hook fires.
3. A non-reentrant checkpoint is recomputed just before the backward of its last call. Each call
   saves an empty tensor in it, which keeps it from stopping before that call. Unpacking that
   tensor starts the recomputation on a rank whose autograd has not asked for it yet.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from yafsdp.engine import compat
from yafsdp.engine.tape import CheckpointRegion, UnitCall


class CheckpointRegions:
    """The non-reentrant checkpoints around one model's calls, for as long as their graphs live."""

    def __init__(self) -> None:
        self._regions: weakref.WeakKeyDictionary[Any, CheckpointRegion]
        self._regions = weakref.WeakKeyDictionary()
        self._empty = torch.empty(0, device="cpu")

    def being_recomputed(self, hooks: Sequence[compat.SavedTensorHooks]) -> CheckpointRegion | None:
        return self._regions.get(hooks[0].checkpoint) if hooks and hooks[0].recomputes else None

    def enter(self, call: UnitCall, hooks: Sequence[compat.SavedTensorHooks]) -> None:
        """Records the call's beginning. In a recomputation this may raise torch's early stop."""
        for each in (each for each in hooks if each.checkpoint is not None):
            saved = each.pack(self._empty)
            if not each.recomputes:
                region = self._regions.setdefault(each.checkpoint, CheckpointRegion())
                region.events.append(call)
                call.regions.append(region)
                region.recompute = _unpacker(each.unpack, saved)


def _unpacker(unpack: Callable[[Any], object], saved: object) -> Callable[[], bool]:
    # The hook holds the checkpoint's inputs, which must be freed together with its graph.
    reference = weakref.ref(unpack)

    def recompute() -> bool:
        if (hook := reference()) is not None:
            hook(saved)
        return hook is not None

    return recompute
