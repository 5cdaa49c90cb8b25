"""Reads one source's samples from its token files, on either side of `data.eval_fraction`."""

import bisect
import contextlib
import functools
import itertools
import json
import resource
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from yafsdp.data import order
from yafsdp.data.errors import DataError
from yafsdp.data.file_arrays import FileArray, open_array
from yafsdp.data.layouts import LAYOUTS
from yafsdp.data.token_files import TokenFile
from yafsdp.errors import JobError

IGNORE = -100
_MAX_FILE_LIMIT = 2**16

# The fields of encode.Contents, and either a `prefix` or the `shards` that each have one.
Part = dict[str, Any]
Runs = list[tuple[int, int]]  # sorted, disjoint (start, stop) ranges of rows or tokens


class Document(NamedTuple):
    """Tokens that attend to each other. `targets[i]` follows `tokens[i]`, or is IGNORE."""

    tokens: np.ndarray  # int64
    targets: np.ndarray


class Prompt(NamedTuple):
    """What a model is to answer. Its rewards see `text` and `row`."""

    tokens: list[int]
    place: str
    text: str
    row: dict[str, Any]


def past_vocabulary(place: str, token: int, vocab_size: int) -> DataError:
    return DataError(
        f"{place}: token id {token} is outside the model's vocabulary of {vocab_size}; tokenize "
        "with the model's own tokenizer (data.tokenizer), or use a model with a larger vocabulary"
    )


def total(parts: list[Part], name: str) -> int:
    return sum(part[name] for part in parts)


def _shards(parts: list[Part]) -> list[Part]:
    return [shard for part in parts for shard in part.get("shards", [part])]


class Shard:
    """The open files of one prefix. Those of fine-tuning have a `mask` and rows' `targets`."""

    def __init__(self, prefix: str, tokens: int, packed: bool) -> None:
        self._prefix = prefix
        with self._opening():
            self.file = TokenFile(prefix)
            if not packed:
                self.mask = open_array(f"{prefix}.mask").view("?")
                self.targets = open_array(f"{prefix}.counts").view("<i4")
        if len(self.file.tokens) != tokens:
            raise JobError(f"{self.file.bin} was replaced while the run was reading it")

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        """These files were checked at the start, and a restart may find or make them again."""
        try:
            yield
        except (DataError, OSError) as error:
            message = f"{self._prefix} changed while the run was reading it: {error}"
            raise JobError(message) from None

    @functools.cached_property
    def _rows(self) -> tuple[FileArray, FileArray]:
        with self._opening():
            records, ends = open_array(f"{self._prefix}.rows"), open_array(f"{self._prefix}.ends")
            return records, ends.view("<i8")

    def prompt(self, row: int) -> Prompt:
        """Reads what `prompts.py` wrote."""
        records, ends = self._rows
        record = records[ends.item(row - 1) if row else 0 : ends.item(row)]
        place, contents = map(json.loads, record.tobytes().splitlines())
        return Prompt(self.file.tokens[self.file.sequence(row)].tolist(), place, *contents)


Opener = Callable[[Part], Shard]


def shard_opener(packed: bool) -> Opener:
    """Returns a function that opens shards, and keeps only the latest ones open.

    Opening costs a round trip on network storage, and every rank counts every row of a step. So
    a corpus takes a quarter of the files that the process may open.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    files = (limit if 0 < limit < _MAX_FILE_LIMIT else _MAX_FILE_LIMIT) // 4
    opened = functools.lru_cache(files // (2 if packed else 4))(Shard)
    return lambda part: opened(part["prefix"], part["tokens"], packed)


def _held_out_rows(rows: int, manifest: Mapping[str, Any]) -> Runs:
    count = round(rows * manifest.get("eval_fraction", 0))
    return order.held_out_runs(rows, count, manifest["eval_seed"]) if 0 < count < rows else []


class _Side:
    """Numbers the rows or tokens that a corpus has: those in `held_out`, or all the others."""

    def __init__(self, size: int, held_out: Runs, manifest: Mapping[str, Any]) -> None:
        self.is_held_out = bool(manifest.get("eval_fraction") and manifest["held_out"])
        edges = [0, *itertools.chain(*held_out), size]
        self._runs = held_out if self.is_held_out else [*zip(edges[::2], edges[1::2], strict=True)]
        self._before = [0, *itertools.accumulate(stop - start for start, stop in self._runs)]
        self.size = self._before[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns an item's number in the whole source, and the end of its run."""
        run = bisect.bisect_right(self._before, index) - 1
        start, stop = self._runs[run]
        return start + index - self._before[run], stop

    def share(self, whole: int, held_out: int) -> int:
        return held_out if self.is_held_out else whole - held_out


class PackedSamples:
    """Pre-training samples: the parts are concatenated and cut every `seq_len` tokens."""

    def __init__(self, parts: list[Part], manifest: Mapping[str, Any], opener: Opener) -> None:
        self._parts = parts = _shards(parts)
        self._open = opener
        self._seq_len, self._vocab_size = manifest["seq_len"], manifest["vocab_size"]
        self._starts = [0, *itertools.accumulate(part["tokens"] for part in parts)]
        self._first_rows = [0, *itertools.accumulate(part["rows"] for part in parts)]
        rows, tokens = self._first_rows[-1], self._starts[-1]
        # What is held out does not depend on seq_len, so that a later phase cannot train on it.
        documents = _held_out_rows(rows, manifest)
        held_out = [(self._document_start(a), self._document_start(b)) for a, b in documents]
        if not documents and (count := round(tokens * manifest.get("eval_fraction", 0))):
            ((start, _),) = order.held_out_runs(tokens - count + 1, 1, manifest["eval_seed"])
            held_out = [(start, start + count)]
        self._side = _Side(tokens, held_out, manifest)
        self.rows = self._side.share(rows, sum(stop - start for start, stop in documents))
        self.tokens = self._side.size
        self.targets = max(self.tokens - 1, 0)  # The very last token has no target.
        whole, rest = divmod(self.targets, self._seq_len)
        self.size = whole + bool(rest and manifest["held_out"])

    def _document_start(self, index: int) -> int:
        part = bisect.bisect_right(self._first_rows, index) - 1
        if part == len(self._parts):
            return self._starts[part]
        file = self._open(self._parts[part]).file
        return self._starts[part] + file.document_start(index - self._first_rows[part])

    def counts(self, index: int) -> tuple[int, int]:
        length = min(self._seq_len, self.targets - index * self._seq_len)
        return length, length

    def read(self, index: int) -> list[Document]:
        start, length = index * self._seq_len, self.counts(index)[0]
        tokens, cuts, done = np.empty(length + 1, np.int64), {0, length}, 0
        while done <= length:
            position, run_end = self._side.locate(start + done)
            part = bisect.bisect_right(self._starts, position) - 1
            file, at = self._open(self._parts[part]).file, position - self._starts[part]
            piece = file.tokens[at : at + min(length + 1 - done, run_end - position)]
            # Only part of a large file was checked at start-up, and a bad id crashes a GPU.
            for token in (int(piece.min()), int(piece.max())):
                if not 0 <= token < self._vocab_size:
                    place = f"{file.bin}, token {at + piece.tolist().index(token):,}"
                    raise past_vocabulary(place, token, self._vocab_size)
            tokens[done : done + len(piece)] = piece
            cuts.update([done], (file.document_starts(at, at + len(piece)) - at + done).tolist())
            done += len(piece)
        spans = itertools.pairwise(sorted(cuts))
        return [Document(tokens[a:b], tokens[a + 1 : b + 1]) for a, b in spans]


class RowSamples:
    """Fine-tuning samples: each is a row, with one document or a chosen and a rejected one."""

    def __init__(self, parts: list[Part], manifest: Mapping[str, Any], opener: Opener) -> None:
        self._parts, self._open = _shards(parts), opener
        self._first_rows = [0, *itertools.accumulate(part["rows"] for part in self._parts)]
        self._per_row = LAYOUTS[manifest["objective"]].documents_per_sample
        held_out = _held_out_rows(self._first_rows[-1], manifest)
        self._side = _Side(self._first_rows[-1], held_out, manifest)
        self.size = self.rows = self._side.size
        counts = [self._count(*run) for run in held_out]
        self.tokens = self._side.share(total(parts, "tokens"), sum(n for n, _ in counts))
        self.targets = self._side.share(total(parts, "targets"), sum(n for _, n in counts))

    def _locate(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int]]:
        """Yields the shards that hold these rows, each with the range of them in its own count."""
        while start < stop:
            part = bisect.bisect_right(self._first_rows, start) - 1
            first, end = self._first_rows[part], min(stop, self._first_rows[part + 1])
            yield self._open(self._parts[part]), start - first, end - first
            start = end

    def _count(self, start: int, stop: int) -> tuple[int, int]:
        tokens = targets = 0
        for shard, a, b in self._locate(start, stop):
            tokens += int(shard.file.lengths[a * self._per_row : b * self._per_row].sum())
            targets += int(shard.targets[a:b].sum())
        return tokens, targets

    def counts(self, index: int) -> tuple[int, int]:
        row, _ = self._side.locate(index)
        return self._count(row, row + 1)

    def prompt(self, index: int) -> Prompt:
        row, _ = self._side.locate(index)
        ((shard, first, _),) = self._locate(row, row + 1)
        return shard.prompt(first)

    def read(self, index: int) -> list[Document]:
        documents, (row, _) = [], self._side.locate(index)
        ((shard, a, b),) = self._locate(row, row + 1)
        for span in map(shard.file.sequence, range(a * self._per_row, b * self._per_row)):
            tokens = shard.file.tokens[span].astype(np.int64)
            labels = np.where(shard.mask[span], tokens, IGNORE)
            documents.append(Document(tokens, np.append(labels[1:], IGNORE)))
        return documents
