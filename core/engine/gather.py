"""Carries out the schedule's gathers: shards in, views of whole weights out."""

from collections.abc import Iterator, Sequence

import torch

from yafsdp import kernels
from yafsdp.engine import compat
from yafsdp.engine.flat import Flat
from yafsdp.engine.pool import Pool
from yafsdp.engine.schedule import Slots
from yafsdp.engine.stats import Meter
from yafsdp.engine.wire import Transfer, Wire

# Added to the versions of weights that are away from their slot.
_AWAY = 1 << 20


def quantized_bytes(shard_numel: int) -> int:
    """One rank's message: an int8 code per element and an fp32 scale per block, in 16s."""
    return -(-(shard_numel + shard_numel // kernels.QUANT_BLOCK * 4) // 16) * 16


class Seat:
    """A flat in its home slot.

    Note [Absent weights]
    While another flat has the slot, the weights' versions are off. Should autograd reach for one
    by a route that no hook saw, it raises instead of computing on the other flat's values.
    """

    def __init__(self, flat: Flat, slot: torch.Tensor, meter: Meter) -> None:
        layout, dtype, settings = flat.layout, flat.compute_dtype, flat.settings
        self.flat = flat
        self.wire = settings.wire(settings.groups.shards)
        self.rows = slot[: layout.numel * dtype.itemsize].view(dtype).view(layout.ranks, -1)
        self.parts = flat.parts(self.rows)
        # `.data` gives each weight a version of its own, which writes to the slot leave alone.
        self.weights = [view.data for view in flat.views(self.rows)]
        self.transfer: Transfer | None = None
        self.messages: torch.Tensor | None = None
        # The larger shard that a few neighbours keep, to gather again among themselves.
        self.second: tuple[Wire, torch.Tensor] | None = None
        self.second_filled = False
        if settings.neighbours is not None:
            wire = settings.wire(settings.neighbours)
            self.second = wire, meter.allocate(self.rows.nbytes // wire.size).view(dtype)
        self.shift_versions(_AWAY)

    def shift_versions(self, by: int) -> None:
        compat.set_versions(self.weights, [compat.version(weight) + by for weight in self.weights])


class Gatherer:
    """The schedule's `Mover`."""

    def __init__(
        self, flats: Sequence[Flat], slots: Slots, meter: Meter, pool: Pool, quantize: bool
    ) -> None:
        self._meter, self._pool, self._quantize = meter, pool, quantize
        self._buffers = [meter.allocate(nbytes) for nbytes in slots.nbytes]
        with torch.inference_mode(False):
            homes = (self._buffers[slot] for slot in slots.home)
            self.seats = [Seat(flat, home, meter) for flat, home in zip(flats, homes, strict=True)]
        # What this rank is doing, for the ranks to compare.
        self.context = ""

    def gather(self, flat: int) -> None:
        seat = self.seats[flat]
        wire, outs = seat.wire, seat.parts
        shards: Sequence[torch.Tensor]
        if seat.second is not None and seat.second_filled:
            wire, shard = seat.second
            outs, shards = [seat.rows.view(wire.size, -1)], [shard]
        else:
            shards = self._own_shards(seat)
            if self._quantize and seat.rows.is_floating_point():
                shape = wire.size, quantized_bytes(seat.flat.layout.shard_numel)
                seat.messages = self._pool.take(seat.flat.name, shape, torch.uint8)
                for (codes, scales), shard in zip(_unpack(seat), shards, strict=True):
                    kernels.quantize_blocks(codes[wire.rank], scales[wire.rank], shard)
                outs, shards = [seat.messages], [seat.messages[wire.rank]]
        event = f"{self.context} and gathers {seat.flat.name}"
        seat.transfer = Transfer(wire, event, "all_gather", outs, shards)
        self._meter.stats.gathers += 1
        self._meter.stats.gathered_bytes += sum(out.nbytes for out in outs)

    def wait(self, flat: int) -> None:
        seat = self.seats[flat]
        if seat.transfer is None:
            return
        # Prevents computing on, or gathering over, a slot that is still being filled.
        self._meter.wait(seat.transfer)
        seat.transfer = None
        if seat.messages is not None:
            for part, (codes, scales) in zip(seat.parts, _unpack(seat), strict=True):
                kernels.dequantize_blocks(part, codes, scales)
            self._pool.give(seat.flat.name, seat.messages)
            seat.messages = None
        if seat.second is not None and not seat.second_filled:
            wire, shard = seat.second
            shard.copy_(seat.rows.view(wire.size, -1)[wire.rank])
            seat.second_filled = True
        seat.shift_versions(-_AWAY)

    def evict(self, flat: int) -> None:
        self.wait(flat)
        self.seats[flat].shift_versions(_AWAY)
        self.seats[flat].flat.stop_lingering()

    def forget_second_shards(self) -> None:
        for seat in self.seats:
            seat.second_filled = False

    def release(self) -> None:
        for buffer in [*self._buffers, *(seat.second[1] for seat in self.seats if seat.second)]:
            self._meter.forget(buffer)

    @staticmethod
    def _own_shards(seat: Seat) -> Sequence[torch.Tensor]:
        """This rank's share of each part, on the device and in the compute dtype."""
        shard = seat.flat.shard_to_gather()
        shards = seat.flat.shard_parts(shard)
        if (shard.device, shard.dtype) == (seat.rows.device, seat.rows.dtype):
            return shards
        rows = [part[seat.wire.rank] for part in seat.parts]
        for row, source in zip(rows, shards, strict=True):
            if source.device != row.device:
                row.copy_(source, non_blocking=True)
            else:
                kernels.cast(row, source)
        return rows


def _unpack(seat: Seat) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """All ranks' codes and scales, for each part."""
    assert seat.messages is not None
    layout, block = seat.flat.layout, kernels.QUANT_BLOCK
    numel = layout.shard_numel
    codes = seat.messages[:, :numel].view(torch.int8)
    scales = seat.messages[:, numel : numel + numel // block * 4].view(torch.float32)
    for part in layout.parts:
        yield codes[:, part], scales[:, part.start // block : part.stop // block]
