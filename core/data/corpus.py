"""Prepared data, as samples that can be read in any order."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from yafsdp.data import order, phases
from yafsdp.data.errors import DataError
from yafsdp.data.layouts import LAYOUTS
from yafsdp.data.samples import IGNORE as IGNORE
from yafsdp.data.samples import Document as Document
from yafsdp.data.samples import PackedSamples, Part, Prompt, RowSamples, shard_opener, total
from yafsdp.data.tokenizer import digest_of

SampleId = tuple[int, int]  # the source, and the sample's number in it


class Corpus:
    """The result of `prepare`. Another process can reopen it from `manifest`, which is JSON."""

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self.manifest = manifest
        self.objective: str = manifest["objective"]
        self.layout = LAYOUTS[self.objective]
        self._key, self._sources = manifest["key"], manifest["sources"]
        self._fraction: float = manifest.get("eval_fraction", 0)
        self._earlier: Mapping[str, phases.Progress] = manifest.get("consumed", {})
        opener = shard_opener(self.layout.packed)
        self._samples: list[PackedSamples | RowSamples] = [
            PackedSamples(source["parts"], manifest, opener)
            if self.layout.packed
            else RowSamples(source["parts"], manifest, opener)
            for source in self._sources
        ]
        self._shares = order.shares([source["weight"] for source in self._sources])
        for source, samples in zip(self._sources, self._samples, strict=True):
            if not samples.size:
                raise DataError(f"{self._key}: {source['name']} {self._why_empty(source)}")
        self._digests = numbered(source_digest(source["parts"]) for source in self._sources)
        self._sizes = [samples.size for samples in self._samples]
        unit = manifest["seq_len"] if self.layout.packed else 1
        self._cursors = phases.cursors(
            self._digests, self._sizes, unit, self._fraction, self._earlier
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.manifest,)

    def __len__(self) -> int:
        """The number of samples in one epoch of each source."""
        return sum(self._sizes)

    @property
    def sources(self) -> list[tuple[str, int]]:
        """Each source's name and number of samples."""
        return [(s["name"], size) for s, size in zip(self._sources, self._sizes, strict=True)]

    @property
    def epoch_samples(self) -> int:
        """The samples in one epoch: the fewest in which every source makes a whole pass.

        In a weighted mix, the other sources repeat until the slowest one has finished.
        """

        def all_passed(samples: int) -> bool:
            pairs = zip(order.drawn(samples, self._shares), self._sizes, strict=True)
            return all(count >= size for count, size in pairs)

        return bisect.bisect_left(range(2**62), True, key=all_passed)

    def epochs(self, samples: int) -> list[float]:
        """How often a run of that many samples passes over each source."""
        weights = [source["weight"] for source in self._sources]
        pairs = zip(weights, self._sizes, strict=True)
        return [samples * weight / sum(weights) / size for weight, size in pairs]

    def order(self, seed: int, start: int, stop: int) -> list[SampleId]:
        """Returns the samples at these positions of a phase. Positions continue across epochs."""
        sources, counts = order.mixed(np.arange(start, stop, dtype=np.int64), self._shares)
        for source in set(sources.tolist()):
            own = sources == source
            counts[own] = self._cursors[source].samples(counts[own], seed)
        return list(zip(sources.tolist(), counts.tolist(), strict=True))

    def consumed(self, samples: int) -> dict[str, Any]:
        """How far each source has been read after that many samples of this phase, as JSON.

        The keys are digests of the sources' tokens. Sources of earlier phases keep their entries.
        """
        counts, consumed = order.drawn(samples, self._shares), dict[str, Any](self._earlier)
        own = zip(self._digests, self._sources, self._cursors, counts, strict=True)
        for key, source, cursor, count in own:
            consumed[key] = {**cursor.progress(count), "amount": describe_size(source["parts"])}
        return consumed

    def continued(self, consumed: Mapping[str, Any]) -> "Corpus":
        """This corpus as a later phase, whose position 0 goes on where `consumed` stopped."""
        return Corpus({**self.manifest, "consumed": dict(consumed)})

    def hold_out(self, fraction: float, seed: int) -> tuple["Corpus", "Corpus"]:
        """Divides each source into rows to train on and a `fraction` of them to evaluate on."""
        divided = {**self.manifest, "eval_fraction": fraction, "eval_seed": seed}
        held_out = {"key": "data.eval_fraction", "held_out": True, "notes": [], "consumed": {}}
        return Corpus(divided), Corpus(divided | held_out)

    def in_file_order(self, source: int | None = None) -> Iterator[SampleId]:
        """Yields the samples of every source, or of the one with this index."""
        for index in range(len(self._sizes)) if source is None else [source]:
            yield from zip(itertools.repeat(index), range(self._sizes[index]))

    def counts(self, sample: SampleId) -> tuple[int, int]:
        """Counts a sample's tokens and targets without reading it."""
        return self._samples[sample[0]].counts(sample[1])

    def read(self, sample: SampleId) -> list[Document]:
        return self._samples[sample[0]].read(sample[1])

    def prompts(self, samples: Iterable[SampleId] | None = None) -> Iterator[Prompt]:
        """Reads these samples of a `grpo` corpus, or else all in the order of the files."""
        for source, index in self.in_file_order() if samples is None else samples:
            rows = self._samples[source]
            assert isinstance(rows, RowSamples)
            yield rows.prompt(index)

    @property
    def stats(self) -> dict[str, int]:
        """The numbers of `rows` and `tokens` that were kept, and of `dropped` rows."""
        dropped = [self._tally(source, "dropped") for source in self._sources]
        return {
            "rows": sum(samples.rows for samples in self._samples),
            "tokens": sum(samples.tokens for samples in self._samples),
            "dropped": sum(count for tally in dropped for count, _ in tally.values()),
        }

    def summary(self) -> list[str]:
        """Returns lines that tell the user what each source holds, drops and warns of."""
        lines, weights = [], sum(source["weight"] for source in self._sources)
        for index, (source, samples) in enumerate(zip(self._sources, self._samples, strict=True)):
            dropped = self._tally(source, "dropped")
            facts = [f"{samples.rows:,} rows" if samples.rows else "a stretch of its text"]
            facts.append(f"{samples.tokens:,} tokens")
            if self.layout.packed:
                facts.append(f"{samples.size:,} sequences of {self.manifest['seq_len']:,}")
            elif not self.layout.online:
                facts.append(f"{samples.targets:,} targets")
            facts.append(f"{sum(count for count, _ in dropped.values()):,} rows dropped")
            if len(self._sources) > 1 and not self.manifest["held_out"]:
                facts.append(f"{100 * source['weight'] / weights:.3g}% of the samples")
            lines.append(f"{self._key}: {source['name']}: {', '.join(facts)}")
            lines += [f"  dropped {line}" for line in self._drop_lines(source)]
            lines += [f"  {line}" for line in warning_lines(self._tally(source, "warnings"))]
            if self._earlier:
                lines.append(f"  {self._phase_line(index)}")
        return lines + [f"  {note}" for note in self.manifest["notes"]]

    def _phase_line(self, index: int) -> str:
        cursor = self._cursors[index]
        if self._digests[index] not in self._earlier:
            return (
                "starts at its beginning: no earlier phase had a source with just these tokens "
                "(the entries of a list are separate sources only if it has weights)"
            )
        line = f"goes on after {cursor.start / cursor.size:,.2f} epochs"
        if cursor.exact:
            return line
        return (
            f"warning: it {line} in a new shuffle, as data.seq_len or data.eval_fraction changed, "
            "so text that this epoch has read may come again"
        )

    def _tally(self, source: Mapping[str, Any], field: str) -> dict[str, tuple[int, str]]:
        """Adds up the parts' `dropped` or `warnings`. A divided source reports them once."""
        merged: dict[str, tuple[int, str]] = {}
        for part in [] if self._fraction and self.manifest["held_out"] else source["parts"]:
            for reason, (count, place) in part.get(field, {}).items():
                earlier, first = merged.get(reason, (0, place))
                merged[reason] = earlier + count, first
        return merged

    def _drop_lines(self, source: Mapping[str, Any]) -> list[str]:
        limit = f"data.seq_len ({self.manifest['seq_len']:,})"
        return [
            f"{count:,} {reason.replace('data.seq_len', limit)}, the first at {place}"
            for reason, (count, place) in self._tally(source, "dropped").items()
        ]

    def _why_empty(self, source: Mapping[str, Any]) -> str:
        if self._fraction:
            return (
                f"has {describe_size(source['parts'])}, too few to hold out {self._fraction:g} "
                "and train on the rest; change data.eval_fraction, or add data"
            )
        if tokens := total(source["parts"], "tokens"):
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
                    "amount": describe_size(source["parts"]),
                    "digest": source_digest(source["parts"]),
                }
                for source in self._sources
            ],
            **({"data.eval_fraction": self._fraction} if self._fraction else {}),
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
        if (fraction := old.get("data.eval_fraction", 0)) != self._fraction:
            changes.append(f"data.eval_fraction was {fraction}, and is {self._fraction}")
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


def source_digest(parts: list[Part]) -> str:
    return digest_of([part["digest"] for part in parts])


def numbered(names: Iterable[str]) -> list[str]:
    """Makes names unique: the second `a` becomes `a #2`."""
    counts: dict[str, int] = {}
    unique = []
    for name in names:
        counts[name] = count = counts.get(name, 0) + 1
        unique.append(name if count == 1 else f"{name} #{count}")
    return unique


def warning_lines(warnings: Mapping[str, tuple[int, str]]) -> list[str]:
    return [
        f"warning: {count:,} rows {reason}, the first at {place}"
        for reason, (count, place) in warnings.items()
    ]


def describe_size(parts: list[Part]) -> str:
    return f"{total(parts, 'rows'):,} rows, {total(parts, 'tokens'):,} tokens"
