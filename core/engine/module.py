"""The methods that `fully_shard` adds to a module. They mean what FSDP2's do."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NoReturn, cast

import torch
from torch import nn

from yafsdp.engine import compat
from yafsdp.engine.runtime import engine_of
from yafsdp.engine.settings import EngineOptions
from yafsdp.engine.stats import EngineStats
from yafsdp.engine.unit import Unit, unit_of


def _unit(module: object) -> Unit:
    if not isinstance(module, FSDPModule) or not (unit := unit_of(cast(nn.Module, module))):
        raise ValueError(f"{type(module).__name__} has not been given to yafsdp.fully_shard")
    return unit


def _units(module: object, recurse: bool) -> Iterator[Unit]:
    modules = cast(nn.Module, module).modules() if recurse else [module]
    return (_unit(each) for each in modules if isinstance(each, FSDPModule))


@functools.partial(compat.without_dynamo, recursive=False)
def _run(module: object, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    engine, call, (args, kwargs) = _begin(module, (args, kwargs))
    outputs = None
    try:
        outputs = forward(*args, **kwargs)
    finally:
        outputs = engine.end(call, outputs)
    return outputs


@compat.without_dynamo
def _begin(module: object, inputs: Any) -> Any:
    unit = _unit(module)
    engine = unit.bypass or engine_of(unit)
    return engine, *engine.begin(unit, inputs)


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def method(self: object, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is not supported: yafsdp issues its own collectives")

    return method


class UnshardHandle:
    """Returned by `unshard(async_op=True)`."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def wait(self) -> None:
        if self._unit.requested:
            engine_of(self._unit).unshard(self._unit)


class FSDPModule:
    """Mixed into the class of every module that is given to `fully_shard`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A slice of a sharded Sequential is a plain one.
        return cls.__bases__[1](*args, **kwargs)

    # The engine wraps the whole call, so hooks, recomputation and `.compile()` lie within it.
    @functools.partial(compat.without_dynamo, recursive=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, super().__call__, *args, **kwargs)  # type: ignore[misc]

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise NotImplementedError("a sharded module cannot be copied; copy it before fully_shard")

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        for unit in _units(self, recurse=True):
            unit.adopt_replaced()  # A conversion would hide a tie that has not been seen yet.
        result = super()._apply(*args, **kwargs)  # type: ignore[misc]
        _unit(self).adopt_replaced()
        return result

    def reshard(self) -> None:
        """Gives this unit its sharded parameters back."""
        unit = _unit(self)
        unit.forget_unshard()
        if unit.root.engine is not None:
            engine_of(unit).reshard(unit)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gives this unit whole parameters, until `reshard()`, its forward or a backward."""
        unit = _unit(self)
        if async_op:
            engine_of(unit).prefetch(unit)
            return UnshardHandle(unit)
        engine_of(unit).unshard(unit)
        return None

    def reset_iter_state(self) -> None:
        """Discards a step in progress, with the gradients that have not reached `.grad`.

        A backward that raises does this by itself. A forward that raises does not, so that its
        micro-batch alone can be tried again.
        """
        engine_of(_unit(self)).reset()

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """False says that more micro-batches follow.

        Gathered weights then stay valid, and backward does not wait for its last reductions.
        """
        _unit(self).root.is_last_backward = is_last_backward

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """While false, whole gradients add up on each rank, with no communication."""
        for unit in _units(self, recurse):
            unit.settings.sync_gradients = unit.settings.all_reduce = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """While false, the replicas of a 2-D mesh do not add up their gradients."""
        for unit in _units(self, recurse):
            unit.settings.all_reduce = requires_all_reduce

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward must be a bool, not {reshard_after_forward!r}")
        for unit in _units(self, recurse):
            unit.settings.reshard_after_forward = reshard_after_forward
            unit.settings.secondary_group = None

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        for unit in _units(self, recurse):
            unit.settings.reshard_after_backward = reshard_after_backward

    def set_modules_to_forward_prefetch(self, modules: Sequence["FSDPModule"]) -> None:
        _unit(self).forward_prefetch = [_unit(module) for module in modules]

    def set_modules_to_backward_prefetch(self, modules: Sequence["FSDPModule"]) -> None:
        _unit(self).backward_prefetch = [_unit(module) for module in modules]

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divides this unit's summed gradients by `factor`, not by the number of ranks."""
        if not factor:
            raise ValueError(f"factor must be a non-zero number, not {factor!r}")
        _unit(self).settings.divide_factor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """False says that backward does not read this unit's weights, as with an embedding."""
        _unit(self).settings.unshard_in_backward = unshard_in_backward

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """True gives a parameter that no rank used a zero gradient instead of None."""
        for unit in _units(self, recurse):
            unit.settings.zero_unused = reduce_scatter_unused_params

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        """How many units' reductions may be in flight."""
        if type(max_input_buffers) is not int or max_input_buffers < 1:
            raise ValueError(f"max_input_buffers must be 1 or more, not {max_input_buffers!r}")
        for unit in _units(self, recurse):
            unit.settings.reduces_in_flight = max_input_buffers

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Has no effect: the engine's reductions are always plain sums."""

    def set_post_optim_event(self, event: torch.Event) -> None:
        """Orders the next gathers after `event`; they follow the current stream."""
        event.wait()

    set_all_reduce_hook = _unsupported("set_all_reduce_hook")
    set_custom_all_gather = _unsupported("set_custom_all_gather")
    set_custom_reduce_scatter = _unsupported("set_custom_reduce_scatter")
    set_separate_reduce_scatter_group = _unsupported("set_separate_reduce_scatter_group")
    set_symm_mem_for_comm = _unsupported("set_symm_mem_for_comm")
    set_allocate_memory_from_process_group_for_comm = _unsupported(
        "set_allocate_memory_from_process_group_for_comm"
    )

    # Beyond FSDP2.

    def set_engine_options(
        self,
        *,
        memory_budget: int = 0,
        reduce: Literal["auto", "all_to_all", "reduce_scatter", "two_hop"] = "auto",
        quantize_gathers: bool = False,
        time_waits: bool = False,
    ) -> None:
        """Tunes the whole model. Call it on the root, on every rank, between steps.

        `memory_budget` is bytes beyond the minimum, for deeper prefetch and for units that stay
        gathered. `quantize_gathers` sends weights as 8-bit blocks, which changes the results.
        `time_waits` fills `engine_stats().wait_s`.
        """
        if reduce not in ("auto", "all_to_all", "reduce_scatter", "two_hop"):
            raise ValueError(
                f"reduce must be auto, all_to_all, reduce_scatter or two_hop, not {reduce!r}"
            )
        if not isinstance(memory_budget, int | float) or not 0 <= memory_budget < 2**63:
            raise ValueError(f"memory_budget must be a number of bytes, not {memory_budget!r}")
        options = EngineOptions(int(memory_budget), reduce, quantize_gathers, time_waits)
        _unit(self).root.options = options

    def engine_stats(self) -> EngineStats:
        """The whole model's buffers and traffic on this rank."""
        return engine_of(_unit(self)).buffers.meter.read()


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Gathers the unit's weights around another method, such as `generate`, as around forward."""
    if not isinstance(module, FSDPModule):
        return
    if not hasattr(module, method_name):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}")
    method = getattr(module, method_name)

    @functools.wraps(method)
    def gathered(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, method, *args, **kwargs)

    setattr(module, method_name, types.MethodType(gathered, module))
