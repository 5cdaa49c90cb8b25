"""Keeps a whole model's weights gathered, for many forwards without gradients.

Note [Whole model]
Each flat is gathered once. One that shares its slot is copied out, and the copies go when the
context ends, so their memory serves the activations of the next step. Meanwhile a call passes the
engine by and issues no collective, so the ranks need not make the same calls. A write to these
weights cannot reach the shards, so it raises when the context ends.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from yafsdp.engine import compat
from yafsdp.engine.nested import cast_floats
from yafsdp.engine.runtime import engine_of
from yafsdp.engine.unit import Unit, unit_of


class _Bypass:
    """Stands in for the `Engine` around a unit's call, and only casts."""

    def begin(self, unit: Unit, inputs: Any) -> tuple[Unit, Any]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{unit.name} cannot give gradients while the model is held whole")
        precision = unit.settings.precision
        casts = precision.cast_forward_inputs
        return unit, cast_floats(inputs, precision.param_dtype) if casts else inputs

    def end(self, unit: Unit, outputs: Any) -> Any:
        return cast_floats(outputs, unit.settings.precision.output_dtype)


@contextlib.contextmanager
def whole_model(model: nn.Module, fits: Callable[[int], bool]) -> Iterator[bool]:
    """Gives whether the weights are whole within the context. Every rank enters it together.

    `fits` gets the bytes that this would add, and must give one answer on all ranks.
    """
    if (root := unit_of(model)) is None:
        yield True
        return
    buffers = engine_of(root).prepared_buffers()
    schedule, flats = buffers.schedule, buffers.flats
    sharing = schedule.slots.sharing()
    copied = [shares or bool(flat.fp8_groups) for flat, shares in zip(flats, sharing, strict=True)]
    if not fits(sum(flat.slot_bytes for flat, copy in zip(flats, copied, strict=True) if copy)):
        yield False
        return
    buffers.set_context("holds the whole model")
    with contextlib.ExitStack() as stack:
        stack.callback(buffers.drop)
        held = []
        with torch.no_grad():
            for number, flat in enumerate(flats):
                schedule.require([number])
                schedule.prefetch(range(len(flats))[number + 1 : number + 2], [number])
                slot = buffers.gatherer.unsharded[number]
                weights = slot.copies() if copied[number] else slot.aliases()
                flat.to_unsharded(weights)
                stack.callback(flat.to_sharded)
                held += [(flat, at, w, compat.version(w)) for at, w in enumerate(weights)]
        for unit in buffers.units:
            unit.bypass = _Bypass()
            stack.callback(setattr, unit, "bypass", None)
        yield True
        for flat, index, weight, version in held:
            if compat.version(weight) != version:
                flat.refuse_write(index)
