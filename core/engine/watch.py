"""Tells whether a flat buffer may have changed since a given moment."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from yafsdp.engine import compat


class Stamp(NamedTuple):
    writes: int  # the same on every rank, in a program that all ranks run alike
    loans: int  # moves on one rank alone if only that rank looks at its rows


class Watch:
    """Note [Seeing writes]

    Fused optimizers and `.data` do not always bump a tensor's version, so three signals are
    used: every in-place operator on a `ShardedTensor` reports here, the version is read too, and
    after `to_local()` the buffer counts as changing for as long as any alias of it lives.
    """

    def __init__(self, buffer: torch.Tensor, owner: Any = None, writes: int = 0) -> None:
        self.owner = owner
        self.buffer = buffer
        # To call before the buffer, or a `.grad` of its tensors, is touched.
        self.before_access: Callable[[], None] | None = None
        self.before_grad: Callable[[], None] | None = None
        self._writes = writes
        self._own_aliases = compat.aliases(buffer)
        self._loans = 0
        self.lent = False

    def wrote(self) -> None:
        self._writes += 1

    def lend(self) -> None:
        self.lent = True

    def stamp(self) -> Stamp:
        """Equal stamps mean equal contents."""
        if self.lent:
            self._loans += 1
            self.lent = compat.aliases(self.buffer) > self._own_aliases
        return Stamp(self._writes + compat.version(self.buffer), self._loans)
