"""The tensors of an exported model: the source's names and dtypes, with the run's values."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from yafsdp.checkpoint.errors import CheckpointError
from yafsdp.checkpoint.hf.importer import stored_weights
from yafsdp.checkpoint.hf.layout import Place, places_of
from yafsdp.checkpoint.hf.merged_weights import Weight
from yafsdp.checkpoint.hf.safetensors_files import StreamedTensor, copied, row_blocks
from yafsdp.checkpoint.hf.source_record import Entry, SourceRecord
from yafsdp.checkpoint.hf.weight_names import published_parts
from yafsdp.checkpoint.stored_tensor import Box, StoredTensor, full_box

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def cast(tensor: StreamedTensor, dtype: torch.dtype) -> StreamedTensor:
    """The tensor in `dtype`. Integers and quantized values stay as they are."""
    if tensor.dtype not in FLOATS:
        return tensor

    def blocks() -> Iterator[torch.Tensor]:
        for block in tensor.blocks():
            rounded = block.to(dtype)
            if dtype == torch.float16 and (rounded.isinf() & block.isfinite()).any():
                raise CheckpointError(
                    f"{tensor.name} has values too large for fp16. Use --dtype bf16."
                )
            yield rounded

    return tensor._replace(dtype=dtype, blocks=blocks)


class ExportedTensors:
    """Cuts a run's weights into the tensors that its source had.

    Once they are written, `rounded` lists the frozen ones whose exact values could not be found.
    """

    def __init__(self, weights: Mapping[str, Weight], record: SourceRecord, family: str) -> None:
        self._weights, self._record, self._family = weights, record, family
        self.rounded: dict[str, None] = {}

    def streams(self, usual: torch.dtype, asked: torch.dtype | None) -> list[StreamedTensor]:
        """`usual` is the dtype of most of the source, and `asked`, if given, takes its place."""
        entries = self._recorded()
        placed = {name for entry in entries.values() if entry.place for name in entry.place.weights}
        for name, weight in self._weights.items():
            if name not in placed:
                shape = weight.stored.shape
                parts = published_parts(name, shape, self._family)
                for part, place in places_of(name, shape, parts).items():
                    entries[part] = Entry(usual, parts[part], place)
        streams = []
        for name, entry in entries.items():
            if entry.place:
                tensor = self._stream(name, entry, entry.place)
            else:
                tensor = copied(name, self._record.kept[name])
            dtype = entry.dtype if entry.dtype in FLOATS else usual
            # What the source holds wider than the rest, such as a router's bias, needs the width.
            # An unused scalar is a mask's constant, which may not fit in fp16.
            stays = dtype.itemsize > usual.itemsize or not (entry.place or entry.shape)
            if asked and not (stays and dtype.itemsize >= asked.itemsize):
                dtype = asked
            streams.append(cast(tensor, dtype))
        return streams

    def _recorded(self) -> dict[str, Entry]:
        """The source's tensors, less those of the weights that the run's config took away."""
        entries, boxes = {}, defaultdict[str, list[Box]](list)
        for name, entry in self._record.entries.items():
            if place := entry.place:
                ties, weights = self._record.ties, self._weights
                names = tuple(n if n in weights else ties.get(n, n) for n in place.weights)
                if not weights.keys() >= set(names):
                    continue
                entry = entry._replace(place=place._replace(weights=names))
                boxes[names[0]] += [place.box] if place.box else []
            entries[name] = entry
        # If the run's config changed the shape of a stacked weight, its boxes no longer fit.
        reshaped = {n for n, held in boxes.items() if held and not self._fill(n, held)}
        return {
            n: e for n, e in entries.items() if not (e.place and e.place.weights[0] in reshaped)
        }

    def _fill(self, weight: str, boxes: list[Box]) -> bool:
        extent = tuple(max(side.stop for side in sides) for sides in zip(*boxes, strict=True))
        elements = sum(math.prod(map(len, box)) for box in boxes)
        return extent == self._weights[weight].stored.shape and elements == math.prod(extent)

    def _stream(self, name: str, entry: Entry, place: Place) -> StreamedTensor:
        weights = [self._weights[weight] for weight in place.weights]
        # A whole weight has the run's shape, since the vocabulary may have grown.
        shapes = [entry.shape if place.box else weight.stored.shape for weight in weights]
        shapes = [shape[::-1] for shape in shapes] if place.transposed else shapes
        shape = shapes[0] and (sum(shape[0] for shape in shapes), *shapes[0][1:])

        def blocks() -> Iterator[torch.Tensor]:
            def laid_out(values: torch.Tensor) -> torch.Tensor:
                return (values.T if place.transposed else values).reshape(-1, *shape[1:])

            row = 0
            for weight, part in zip(weights, shapes, strict=True):
                update, whole = weight.update(), place.box or full_box(weight.stored.shape)
                dim = 1 if place.transposed else len(whole) - max(1, len(part))
                for rows in row_blocks(part):
                    box = (*whole[:dim], whole[dim][rows.start : rows.stop], *whole[dim + 1 :])
                    block = self._exact(name, laid_out(weight.stored.read(*box)), row)
                    if update:  # The sum is in fp32, so it is rounded once.
                        block = block.float() + laid_out(update(box))
                    row += len(rows)
                    yield block.contiguous()

        return StreamedTensor(name, weights[0].stored.dtype, shape, blocks)

    def _exact(self, name: str, block: torch.Tensor, first_row: int) -> torch.Tensor:
        """Undoes the rounding of frozen rows: the source's serve if they round to the run's."""
        entry = self._record.entries.get(name)
        if entry is None or block.dtype not in FLOATS[:2] or block.dtype == entry.dtype:
            return block
        rows = full_box(entry.shape)[0][first_row : first_row + len(block)]  # Others were added.
        if not rows:
            return block
        original = self._record.kept.get(name) or self._source.get(name)
        if original and (original.dtype, original.shape) == (entry.dtype, entry.shape):
            exact = original.read(rows)
            if exact.to(block.dtype).equal(block[: len(rows)]):
                wide = torch.promote_types(exact.dtype, block.dtype)
                return torch.cat([exact.to(wide), block[len(rows) :].to(wide)])
        self.rounded[name] = None
        return block

    @functools.cached_property
    def _source(self) -> dict[str, StoredTensor]:
        with contextlib.suppress(CheckpointError, OSError):
            return stored_weights(self._record.folder) if self._record.folder else {}
        return {}
