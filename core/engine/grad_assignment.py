"""Turns the summed gradient shards of one backward into the parameters' `.grad`."""

from collections.abc import Sequence

import torch

from yafsdp.engine import compat
from yafsdp.engine.bucket import ReduceBucket
from yafsdp.engine.collectives import Transfer
from yafsdp.engine.stats import EngineMeter


class GradAssignment:
    """The flats of one mesh. A parameter gets a gradient if it had one on any rank.

    The ranks start adding up their flags when this is made, and `assign` may come much later.
    """

    def __init__(
        self, buckets: Sequence[ReduceBucket], flags: torch.Tensor, meter: EngineMeter
    ) -> None:
        self._buckets, self._flags, self._meter = buckets, flags, meter
        flats = [bucket.flat for bucket in buckets]
        self._used = [flag for flat in flats for flag in flat.gradients.used]
        self._wanted = [flag for flat in flats for flag in flat.gradients.wanted]
        self._zeros = [flat.settings.zero_unused for flat in flats for _ in flat.parameters]
        flags.fill_(1)
        if not all(self._used):
            flags.copy_(torch.tensor(self._used), non_blocking=True)
        self._event = f"ends a backward with {len(flags)} gradients, from {flats[0].name} on"
        self._transfer = Transfer(buckets[0].comm, self._event, "all_reduce", [flags])

    def assign(self) -> None:
        self._meter.wait(self._transfer)  # This prevents using the flags during their sum.
        if (replicas := self._buckets[0].replicas) is not None:
            self._meter.wait(Transfer(replicas, self._event, "all_reduce", [self._flags]))
        # Only a rank that lacks a gradient reads the answer, and so waits for its device.
        used = self._used if self._used == self._wanted else self._flags.tolist()
        each = zip(used, self._zeros, self._wanted, strict=True)
        gets = iter([bool(count or zero) and wanted for count, zero, wanted in each])
        for flat in (bucket.flat for bucket in self._buckets):
            flat.gradients.assign([next(gets) for _ in flat.parameters])
            for parameter in flat.parameters:
                for hook in compat.post_accumulate_hooks(parameter):
                    if parameter.grad is not None:
                        hook(parameter)
