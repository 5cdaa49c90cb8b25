"""What the loop and the objectives need of a model, an optimizer and the data."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from yafsdp.data import Step
from yafsdp.engine.stats import EngineStats


class Routing(Protocol):
    """`yafsdp.models.moe.routing.Routing` documents these."""

    load: Tensor

    def balancing_loss(self, bounds: Tensor, weights: Tensor, /) -> Tensor | None: ...


class LanguageModel(Protocol):
    """`yafsdp.models.CausalLM` documents these methods."""

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        bounds: Tensor,
        longest: int,
        targets: Tensor,
        /,
        **options: Any,
    ) -> Tensor: ...

    def adapters_disabled(self) -> AbstractContextManager[None]: ...

    def pop_auxiliary_loss(self) -> Tensor | None: ...

    def pop_routing(self) -> Routing | None: ...


class AccumulatingModel(LanguageModel, Protocol):
    """`yafsdp.FSDPModule` documents these methods."""

    def set_is_last_backward(self, last: bool, /) -> None: ...

    def set_requires_all_reduce(self, last: bool, /) -> None: ...


class ShardedModel(AccumulatingModel, Protocol):
    def train(self, mode: bool = True) -> object: ...

    def engine_stats(self) -> EngineStats: ...


class Optimizer(Protocol):
    """`step` clips the gradients, and changes nothing if `grad_norm` is not finite."""

    param_groups: list[dict[str, Any]]
    grad_norm: Tensor
    around_all_reduce: Callable[[], AbstractContextManager[Any]]

    def step(self) -> object: ...

    def zero_grad(self) -> None: ...


class Saver(Protocol):
    def wants(self, step: int, eval_loss: float | None) -> bool:
        """Whether this step should be saved although no interval ends with it."""

    def save(self, eval_loss: float | None) -> None:
        """Saves the run as it is now, perhaps in the background."""


class BatchSource(Protocol):
    def __iter__(self) -> Iterator[Step]:
        """This rank's micro-batches for each step, from the run's position on."""
