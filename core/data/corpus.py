"""Prepared data, as samples that can be read in any order."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from yafsdp.data import order
from yafsdp.data.errors import DataError
from yafsdp.data.layouts import LAYOUTS
from yafsdp.data.token_files import TokenFile, map_array
from yafsdp.data.tokenizer import digest_of

IGNORE = -100
_OPEN_FILES = 128  # .bin/.idx pairs. Each mmap holds a descriptor; the usual limit is 1,024.

Part = dict[str, Any]  # `prefix`, and the fields of encode.Contents
SampleId = tuple[int, int]  # the source, and the sample's number in it


class Document(NamedTuple):
    """Tokens that attend to each other. `targets[i]` follows `tokens[i]`, or is IGNORE."""

    tokens: np.ndarray  # int64
    targets: np.ndarray


def past_vocabulary(place: str, token: int, vocab_size: int) -> DataError:
    return DataError(
        f"{place}: token id {token} is outside the model's vocabulary of {vocab_size}; tokenize "
        "with the model's own tokenizer (data.tokenizer), or use a model with a larger vocabulary"
    )


class _PackedSamples:
    """Pre-training samples: the parts are concatenated and cut every `seq_len` tokens."""

    def __init__(
        self, parts: list[Part], manifest: Mapping[str, Any], open_file: Callable[[str], TokenFile]
    ) -> None:
        self._parts, self._open = parts, open_file
        self._seq_len, self._vocab_size = manifest["seq_len"], manifest["vocab_size"]
        self._starts = [0, *itertools.accumulate(part["tokens"] for part in parts)]
        self._inputs = max(self._starts[-1] - 1, 0)  # The very last token has no target.
        whole, rest = divmod(self._inputs, self._seq_len)
        self.size = whole + bool(rest and manifest["held_out"])

    def counts(self, index: int) -> tuple[int, int]:
        length = min(self._seq_len, self._inputs - index * self._seq_len)
        return length, length

    def read(self, index: int) -> list[Document]:
        start, length = index * self._seq_len, self.counts(index)[0]
        tokens, cuts, done = np.empty(length + 1, np.int64), {0, length}, 0
        while done <= length:
            part = bisect.bisect_right(self._starts, start + done) - 1
            file, at = self._open(self._parts[part]["prefix"]), start + done - self._starts[part]
            piece = file.tokens[at : at + length + 1 - done]
            if len(file.tokens) != self._parts[part]["tokens"]:
                raise DataError(f"{file.bin} was replaced while the run was reading it")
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


class _RowSamples:
    """Fine-tuning samples: each is a row, with one document or a chosen and a rejected one."""

    def __init__(self, parts: list[Part], manifest: Mapping[str, Any]) -> None:
        (part,) = parts
        self._file = TokenFile(part["prefix"])
        self._mask = map_array(f"{part['prefix']}.mask", "?")
        self._targets = map_array(f"{part['prefix']}.counts", "<i4")
        self._sides = LAYOUTS[manifest["objective"]].documents_per_sample
        self.size: int = part["rows"]

    def _sequences(self, index: int) -> range:
        return range(index * self._sides, (index + 1) * self._sides)

    def counts(self, index: int) -> tuple[int, int]:
        length = sum(self._file.lengths.item(i) for i in self._sequences(index))
        return length, self._targets.item(index)

    def read(self, index: int) -> list[Document]:
        documents = []
        for span in map(self._file.sequence, self._sequences(index)):
            tokens = self._file.tokens[span].astype(np.int64)
            labels = np.where(self._mask[span], tokens, IGNORE)
            documents.append(Document(tokens, np.append(labels[1:], IGNORE)))
        return documents


class Corpus:
    """The result of `prepare`. Another process can reopen it from `manifest`, which is JSON."""

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self.manifest = manifest
        self.objective: str = manifest["objective"]
        self.layout = LAYOUTS[self.objective]
        self._key, self._sources = manifest["key"], manifest["sources"]
        open_file = functools.lru_cache(_OPEN_FILES)(TokenFile)
        self._samples = [
            _PackedSamples(source["parts"], manifest, open_file)
            if self.layout.packed
            else _RowSamples(source["parts"], manifest)
            for source in self._sources
        ]
        self._shares = order.shares([source["weight"] for source in self._sources])
        for source, samples in zip(self._sources, self._samples, strict=True):
            if not samples.size:
                raise DataError(f"{self._key}: {source['name']} {self._why_empty(source)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.manifest,)

    def __len__(self) -> int:
        """The number of samples in one epoch of each source."""
        return sum(samples.size for samples in self._samples)

    @property
    def sources(self) -> list[tuple[str, int]]:
        """Each source's name and number of samples."""
        return [(s["name"], x.size) for s, x in zip(self._sources, self._samples, strict=True)]

    def epochs(self, samples: int) -> list[float]:
        """How often a run of that many samples passes over each source."""
        weights = [source["weight"] for source in self._sources]
        pairs = zip(weights, self._samples, strict=True)
        return [samples * weight / sum(weights) / own.size for weight, own in pairs]

    def order(self, seed: int, start: int, stop: int) -> list[SampleId]:
        """Returns the samples at these positions of a run. Positions continue across epochs."""
        sources, counts = order.mixed(np.arange(start, stop, dtype=np.int64), self._shares)
        for source in set(sources.tolist()):
            own = sources == source
            counts[own] = order.shuffled(counts[own], self._samples[source].size, seed, source)
        return list(zip(sources.tolist(), counts.tolist(), strict=True))

    def in_file_order(self) -> Iterator[SampleId]:
        for source, samples in enumerate(self._samples):
            yield from zip(itertools.repeat(source), range(samples.size))

    def counts(self, sample: SampleId) -> tuple[int, int]:
        """Counts a sample's tokens and targets without reading it."""
        return self._samples[sample[0]].counts(sample[1])

    def read(self, sample: SampleId) -> list[Document]:
        return self._samples[sample[0]].read(sample[1])

    @property
    def stats(self) -> dict[str, int]:
        """The numbers of `rows` and `tokens` that were kept, and of `dropped` rows."""
        parts = [part for source in self._sources for part in source["parts"]]
        return {
            "rows": _total(parts, "rows"),
            "tokens": _total(parts, "tokens"),
            "dropped": sum(count for part in parts for count, _ in part["dropped"].values()),
        }

    def summary(self) -> list[str]:
        """Returns lines that tell the user what each source holds and what was dropped."""
        lines, weights = [], sum(source["weight"] for source in self._sources)
        for source, samples in zip(self._sources, self._samples, strict=True):
            parts, dropped = source["parts"], _dropped(source)
            facts = [_describe_size(parts)]
            if self.layout.packed:
                facts.append(f"{samples.size:,} sequences of {self.manifest['seq_len']:,}")
            else:
                facts.append(f"{_total(parts, 'targets'):,} targets")
            facts.append(f"{sum(count for count, _ in dropped.values()):,} rows dropped")
            if len(self._sources) > 1:
                facts.append(f"{100 * source['weight'] / weights:.3g}% of the samples")
            lines.append(f"{self._key}: {source['name']}: {', '.join(facts)}")
            lines += [f"  dropped {line}" for line in self._drop_lines(source)]
        return lines + [f"  {note}" for note in self.manifest["notes"]]

    def _drop_lines(self, source: Mapping[str, Any]) -> list[str]:
        limit = f"data.seq_len ({self.manifest['seq_len']:,})"
        return [
            f"{count:,} {reason.replace('data.seq_len', limit)}, the first at {place}"
            for reason, (count, place) in _dropped(source).items()
        ]

    def _why_empty(self, source: Mapping[str, Any]) -> str:
        if tokens := _total(source["parts"], "tokens"):
            return (
                f"has only {tokens:,} tokens, and one sequence needs "
                f"{self.manifest['seq_len'] + 1:,}; lower data.seq_len, or add text"
            )
        if lines := self._drop_lines(source):
            return f"has no rows left, as all were dropped: {'; '.join(lines)}"
        return "is empty: it has no rows"

    @property
    def fingerprint(self) -> dict[str, Any]:
        """Identifies the samples by their tokens, whatever the files' paths, times and formats."""
        return {
            "objective": self.objective,
            "data.seq_len": self.manifest["seq_len"],
            "data.tokenizer": self.manifest["vocabulary"],
            "weights": self._shares,
            "sources": [
                {
                    "amount": _describe_size(source["parts"]),
                    "digest": digest_of([part["digest"] for part in source["parts"]]),
                }
                for source in self._sources
            ],
        }

    def changes(self, old: Mapping[str, Any]) -> list[str]:
        """Lists how this corpus differs from the one whose fingerprint was `old`."""
        new = self.fingerprint
        # A new objective or tokenizer changes the tokens too, so it is reported alone.
        if old["objective"] != new["objective"]:
            return [f"objective was {old['objective']}, and is {new['objective']}"]
        if old["data.tokenizer"] != new["data.tokenizer"]:
            return ["the tokenizer (data.tokenizer) has another vocabulary"]
        changes = []
        # In fine-tuning, seq_len matters only through the rows that it drops.
        matters = self.layout.packed or old["sources"] != new["sources"]
        if old["data.seq_len"] != new["data.seq_len"] and matters:
            changes.append(f"data.seq_len was {old['data.seq_len']}, and is {new['data.seq_len']}")
        if len(old["sources"]) != len(new["sources"]):
            was, now = len(old["sources"]), len(new["sources"])
            return [*changes, f"{self._key} mixed {was} sources, and now mixes {now}"]
        if old["weights"] != new["weights"]:
            changes.append(f"the weights in {self._key} changed")
        for source, before, after in zip(
            self._sources, old["sources"], new["sources"], strict=True
        ):
            if before["digest"] != after["digest"]:
                amounts = f"it had {before['amount']}, and has {after['amount']}"
                if before["amount"] == after["amount"]:
                    amounts = f"it still has {after['amount']}, but other ones or in another order"
                changes.append(f"the data of {self._key} ({source['name']}) changed: {amounts}")
        return changes


def _total(parts: list[Part], name: str) -> int:
    return sum(part[name] for part in parts)


def _describe_size(parts: list[Part]) -> str:
    return f"{_total(parts, 'rows'):,} rows, {_total(parts, 'tokens'):,} tokens"


def _dropped(source: Mapping[str, Any]) -> dict[str, tuple[int, str]]:
    merged: dict[str, tuple[int, str]] = {}
    for part in source["parts"]:
        for reason, (count, place) in part["dropped"].items():
            earlier, first = merged.get(reason, (0, place))
            merged[reason] = earlier + count, first
    return merged
