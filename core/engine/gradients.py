"""A flat's gradient shard, and how it becomes the parameters' `.grad`."""

import weakref
from collections.abc import Callable, Sequence

import torch

from yafsdp.engine import compat
from yafsdp.engine.collectives import Transfer
from yafsdp.engine.flat_views import FlatViews
from yafsdp.engine.tensor import ShardedTensor
from yafsdp.engine.write_tracker import WriteStamp, WriteTracker


class GradientShard:
    """Sums go into one buffer, and `.grad` is set only once a backward has ended without error.

    After that only the `.grad`s hold the buffer, so `zero_grad()` frees it for the next forward's
    activations. It is allocated, used and freed on the compute stream, which no other stream
    outlasts, so the caching allocator can reuse it at once.
    """

    def __init__(
        self, flat: FlatViews, parameters: Sequence[ShardedTensor], master: WriteTracker
    ) -> None:
        self._flat, self._parameters, self._master = flat, parameters, master
        self._own_aliases = 0
        self._last_tracker: Callable[[], WriteTracker | None] = lambda: None
        # Keeps the buffer alive while it holds sums that no `.grad` shows yet.
        self._open: WriteTracker | None = None
        # Which parameters had a gradient on this rank since the last `assign`.
        self.used = [False] * len(self._parameters)
        # Which were trainable in any backward since then. All ranks agree on this.
        self.wanted = [False] * len(self._parameters)
        # The replicas of a 2-D mesh hold different terms, which they have not added up.
        self.replicas_differ = False
        self.all_reduce: Transfer | None = None
        # The sum kernel leaves each part's squared norm here once an optimizer asks for it.
        self.sq_norms: list[torch.Tensor] = []
        self.sq_norm_stamp: WriteStamp | None = None
        self._assigned: list[bool] = []

    @property
    def buffer(self) -> torch.Tensor | None:
        return None if (tracker := self._last_tracker()) is None else tracker.buffer

    @property
    def is_aliased(self) -> bool:
        """Whether someone may hold a plain view of the buffer, whose reads nobody sees."""
        return (tracker := self._last_tracker()) is not None and tracker.aliased

    def defer(self, wait_reduce: Callable[[], None] | None) -> None:
        """Has `wait_reduce` called before a gradient is touched. See Note [Deferred gradients]."""
        self._master.before_grad = wait_reduce
        if (tracker := self._last_tracker()) is not None:
            tracker.before_access = wait_reduce

    def wait_deferred(self) -> None:
        if (wait_reduce := self._master.before_grad) is not None:
            wait_reduce()

    def note_trainable(self) -> None:
        pairs = zip(self.wanted, self._parameters, strict=True)
        self.wanted = [wanted or parameter.requires_grad for wanted, parameter in pairs]

    def _in_buffer(self) -> list[bool]:
        tracker = self._last_tracker()
        if tracker is None:
            return [False] * len(self.used)
        grads = (parameter.grad for parameter in self._parameters)
        return [getattr(grad, "observer", None) is tracker for grad in grads]

    def begin(self) -> tuple[torch.Tensor, bool]:
        """The buffer, and whether it holds something to add to."""
        if self._open is not None:
            return self._open.buffer, True
        flat, kept, tracker = self._flat, self._in_buffer(), self._last_tracker()
        # A gradient that someone kept after zero_grad() must keep its values.
        if tracker is not None and any(kept):
            buffer = tracker.buffer
            if all(kept) or compat.aliases(buffer) <= self._own_aliases + sum(kept):
                for index in (index for index, is_kept in enumerate(kept) if not is_kept):
                    flat.piece(buffer, index).zero_()
                self._open = tracker
                return buffer, True
        buffer = flat.new_shard(self._master.buffer.dtype, self._master.buffer.device)
        self._own_aliases, self._open = compat.aliases(buffer), WriteTracker(buffer)
        self._last_tracker = weakref.ref(self._open)
        return buffer, False

    def note_sq_norm(self) -> None:
        """`sq_norms` describe the buffer as it is now."""
        self.sq_norm_stamp = None if self._open is None else self._open.stamp()

    def assign(self, gets: Sequence[bool]) -> None:
        """`gets` tells which parameters get a gradient."""
        flat, kept, tracker = self._flat, self._in_buffer(), self._open
        if tracker is None:
            return  # Another model that shares the flat has assigned its sums.
        for index, parameter in enumerate(self._parameters):
            if gets[index] and not kept[index]:
                grad = parameter.like(flat.piece(tracker.buffer, index), tracker)
                earlier = parameter.grad
                parameter.grad = grad if earlier is None else grad.add_(earlier)
        self._assigned = [a or b for a, b in zip(gets, kept, strict=True)]
        self.close()

    def close(self) -> None:
        self._open = None
        self.replicas_differ = False
        self.used, self.wanted = [False] * len(self.used), [False] * len(self.used)

    def track_sq_norm(self) -> None:
        if not self.sq_norms:
            parts, device = len(self._flat.layout.parts), self._flat.settings.device
            self.sq_norms = list(torch.zeros(parts, dtype=torch.float32, device=device))

    def known_sq_norms(self) -> list[torch.Tensor] | None:
        """Terms of the squared norm of this rank's rows of all `.grad`s, if they are known."""
        grads = [parameter.grad is not None for parameter in self._parameters]
        tracker = self._last_tracker()
        if self._open or tracker is None or self.sq_norm_stamp != tracker.stamp():
            return None
        return self.sq_norms if self._assigned == grads == self._in_buffer() else None
