"""A flat's gradient shard, and how it becomes the parameters' `.grad`."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from yafsdp.engine import compat
from yafsdp.engine.watch import Stamp, Watch

if TYPE_CHECKING:
    from yafsdp.engine.flat import Flat
    from yafsdp.engine.wire import Transfer


class GradientShard:
    """Sums go into one buffer; `.grad` is set only once a backward has ended well.

    After that only the `.grad`s hold the buffer, so `zero_grad()` frees it for the next forward's
    activations. It is allocated, used and freed on the compute stream, which no other stream
    outlasts, so the caching allocator can reuse it at once.
    """

    def __init__(self, flat: "Flat") -> None:
        self._flat = flat
        self._own_aliases = 0
        self._last_watch: Callable[[], Watch | None] = lambda: None
        # Keeps the buffer alive while it holds sums that are not published yet.
        self._open: Watch | None = None
        # Which parameters had a gradient on this rank since the last `publish`.
        self.used = [False] * len(flat.parameters)
        # The replicas of a 2-D mesh hold different terms, which they have not added up.
        self.replicas_differ = False
        self.all_reduce: Transfer | None = None
        # The sum kernel leaves each part's squared norm here once an optimizer asks for it.
        self.sq_norms: list[torch.Tensor] = []
        self.sq_norm_stamp: Stamp | None = None
        self._published: list[bool] = []

    @property
    def buffer(self) -> torch.Tensor | None:
        return None if (watch := self._last_watch()) is None else watch.buffer

    @property
    def is_lent(self) -> bool:
        """Whether someone may hold a plain view of the buffer, whose reads nobody sees."""
        return (watch := self._last_watch()) is not None and watch.lent

    def defer(self, settle: Callable[[], None] | None) -> None:
        """Has `settle` called before a gradient is touched. See Note [Deferred gradients]."""
        self._flat.watch.before_grad = settle
        if (watch := self._last_watch()) is not None:
            watch.before_access = settle

    def settle(self) -> None:
        if (settle := self._flat.watch.before_grad) is not None:
            settle()

    def _in_buffer(self) -> list[bool]:
        watch = self._last_watch()
        if watch is None:
            return [False] * len(self.used)
        grads = (parameter.grad for parameter in self._flat.parameters)
        return [getattr(grad, "observer", None) is watch for grad in grads]

    def begin(self) -> tuple[torch.Tensor, bool]:
        """The buffer, and whether it holds something to add to."""
        if self._open is not None:
            return self._open.buffer, True
        flat, kept, watch = self._flat, self._in_buffer(), self._last_watch()
        # Whoever holds on to a gradient after zero_grad() keeps its values: we move elsewhere.
        if watch is not None and any(kept):
            buffer = watch.buffer
            if all(kept) or compat.aliases(buffer) <= self._own_aliases + sum(kept):
                for index in (index for index, is_kept in enumerate(kept) if not is_kept):
                    flat.piece(buffer, index).zero_()
                self._open = watch
                return buffer, True
        buffer = flat.new_shard(flat.master.dtype, flat.master.device)
        self._own_aliases, self._open = compat.aliases(buffer), Watch(buffer)
        self._last_watch = weakref.ref(self._open)
        return buffer, False

    def note_sq_norm(self) -> None:
        """`sq_norms` describe the buffer as it is now."""
        self.sq_norm_stamp = None if self._open is None else self._open.stamp()

    def publish(self, gets: Sequence[bool]) -> None:
        """`gets` tells which parameters get a gradient."""
        flat, kept, watch = self._flat, self._in_buffer(), self._open
        if watch is None:
            return  # another model that shares the flat has published its sums
        for index, parameter in enumerate(flat.parameters):
            if gets[index] and not kept[index]:
                grad = parameter.like(flat.piece(watch.buffer, index), watch)
                earlier = parameter.grad
                parameter.grad = grad if earlier is None else grad.add_(earlier)
        self._published = [a or b for a, b in zip(gets, kept, strict=True)]
        self.close()

    def close(self) -> None:
        self._open = None
        self.replicas_differ = False
        self.used = [False] * len(self.used)

    def track_sq_norm(self) -> None:
        if not self.sq_norms:
            parts, device = len(self._flat.layout.parts), self._flat.settings.device
            self.sq_norms = list(torch.zeros(parts, dtype=torch.float32, device=device))

    def known_sq_norms(self) -> list[torch.Tensor] | None:
        """Terms of the squared norm of this rank's rows of all `.grad`s, if they are known."""
        grads = [parameter.grad is not None for parameter in self._flat.parameters]
        watch = self._last_watch()
        if self._open or watch is None or self.sq_norm_stamp != watch.stamp():
            return None
        return self.sq_norms if self._published == grads == self._in_buffer() else None
