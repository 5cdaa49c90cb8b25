"""The whole weights that a module shows after a forward that has no backward.

See Note [Writes to whole weights].
"""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch

from yafsdp.engine import compat


class WeightOwner(Protocol):
    """All that a kept weight needs to know of its flat."""

    def refuse_write(self, index: int) -> NoReturn: ...


class KeptView(torch.Tensor):
    """A kept weight, or a view of one. Whatever else is computed from it is a plain tensor."""

    _place: tuple[WeightOwner, int]

    @classmethod
    @compat.without_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, KeptView)]
        with compat.as_plain_tensors():
            for each in kept:
                each._follow_parameter()
            versions = list(map(compat.version, kept))
            result = func(*args, **(kwargs or {}))
            for each, version in zip(kept, versions, strict=True):
                if compat.version(each) != version:
                    each._refuse_write()
                for view in compat.tree_leaves(result):
                    if type(view) is torch.Tensor and compat.same_memory(view, each):
                        view.__class__ = KeptView
                        vars(view)["_place"] = each._place
        return result

    def _follow_parameter(self) -> None:
        """A view has no parameter of its own."""

    def _refuse_write(self) -> NoReturn:
        owner, index = self._place
        owner.refuse_write(index)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # Unlike a plain tensor's `.data`, this shares the version.

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._refuse_write()

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)  # torch formats no subclass as a number.

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class KeptWeight(KeptView):
    """A leaf that shares `.grad` and `.requires_grad` with its sharded parameter."""

    _parameter: torch.Tensor
    # The hook for its gradient, until it is registered. A frozen tensor takes no hook.
    _deliver: Callable[[torch.Tensor], None] | None

    @staticmethod
    def of(
        weight: torch.Tensor,
        parameter: torch.Tensor,
        place: tuple[WeightOwner, int],
        deliver: Callable[[torch.Tensor], None],
    ) -> "KeptWeight":
        self: Any = weight.detach()
        self.__class__ = KeptWeight
        self._parameter, self._place, self._deliver = parameter, place, deliver
        self._follow_parameter()
        return self

    def _follow_parameter(self) -> None:
        if self._deliver is not None and self._parameter.requires_grad:
            with compat.as_plain_tensors():
                torch.Tensor.requires_grad_(self).register_hook(self._deliver)
            self._deliver = None

    @property
    def requires_grad(self) -> bool:
        return self._parameter.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, mode: bool = True) -> "KeptWeight":
        self._parameter.requires_grad_(mode)
        self._follow_parameter()
        return self

    @property
    def grad(self) -> torch.Tensor | None:
        return self._parameter.grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self._parameter.grad = value
