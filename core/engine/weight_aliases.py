"""The tensors that modules compute with: aliases of gathered weights, tied to the reducer."""

import functools
from collections.abc import Callable, Sequence

import torch

from yafsdp.engine.buffer_manager import BufferManager
from yafsdp.engine.gather_schedule import Phase
from yafsdp.engine.kept_weight import KeptWeight
from yafsdp.engine.tape import UnitCall, differentiable

# For each flat of a unit, the whole values of its parameters.
Weights = list[Sequence[torch.Tensor]]


class WeightAliases:
    """Makes aliases whose gradients go to the reducer. `on_backward` is called before any does."""

    def __init__(self, buffers: BufferManager, on_backward: Callable[[], object]) -> None:
        self._buffers, self._on_backward = buffers, on_backward

    def of_unit(
        self, unit: int, weights: Weights, then: Callable[[], object], call: UnitCall | None = None
    ) -> Weights:
        """The gradients of these aliases arrive all at once, and `then` is called afterwards."""
        buffers = self._buffers
        places = [
            (position, flat, index)
            for position, flat in enumerate(buffers.flats_of[unit])
            for index, parameter in enumerate(buffers.flats[flat].parameters)
            if parameter.requires_grad
        ]
        result = [
            [w if p.requires_grad else w.detach() for w, p in zip(ws, flat.parameters, strict=True)]
            for ws, flat in zip(weights, buffers.units[unit].flats, strict=True)
        ]
        if not places:
            return list(result)

        def deliver(grads: list[torch.Tensor | None]) -> None:
            self._on_backward()
            if call is not None and call.unguarded and not call.in_backward:
                self._require_gathered(unit, grads)
            # No reference stays here, so that packing frees each gradient.
            for _, flat, index in places:
                buffers.reducer.buckets[flat].receive(index, grads.pop(0))
            then()

        aliases = differentiable([weights[position][i] for position, _, i in places], deliver)
        for (position, flat, index), alias in zip(places, aliases, strict=True):
            result[position][index] = alias
            vars(alias)["grad_sink"] = functools.partial(self._sink, call, flat, index)
        return list(result)

    def leaves(self, flat: int) -> list[torch.Tensor]:
        """Aliases that can be frozen and differentiated one by one, as parameters can."""
        buffers = self._buffers

        def deliver(index: int, grad: torch.Tensor) -> None:
            self._on_backward()
            buffers.reducer.buckets[flat].receive(index, grad)

        owner = buffers.flats[flat]
        pairs = zip(buffers.gatherer.unsharded[flat].weights, owner.parameters, strict=True)
        with torch.inference_mode(False):
            return [
                KeptWeight.of(weight, parameter, (owner, index), functools.partial(deliver, index))
                for index, (weight, parameter) in enumerate(pairs)
            ]

    def _require_gathered(self, unit: int, grads: Sequence[torch.Tensor | None]) -> None:
        """Does the job of Note [Absent weights] under saved-tensor hooks."""
        schedule, unsharded = self._buffers.schedule, self._buffers.gatherer.unsharded
        flats = schedule.needs((unit, Phase.BACKWARD))
        absent = any(schedule.holder(flat) != flat or unsharded[flat].transfer for flat in flats)
        if absent and any(grad is not None for grad in grads):
            raise RuntimeError(
                f"backward entered {self._buffers.units[unit].name} through a tensor that it did "
                "not return, while its weights were not gathered; return that tensor from its "
                "forward"
            )

    def _sink(self, call: UnitCall | None, flat: int, index: int) -> torch.Tensor | None:
        # Outside the call's own backward, the buffer could be sent before the gradient arrives.
        if call is None or not call.in_backward or torch.is_grad_enabled():
            return None
        return self._buffers.reducer.buckets[flat].sink(index)
