"""Assigns each step's samples to the ranks, and packs them into rows with no padding."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from yafsdp.data.corpus import IGNORE, Corpus, Document, SampleId
from yafsdp.data.samples import Prompt

if TYPE_CHECKING:
    import torch

_STEPS_AHEAD = 2
_EVAL_SORT_WINDOW = 16  # Evaluation sorts this many micro-batches per rank by length at once.


def to_device(tensor: "torch.Tensor", device: "torch.device | str") -> "torch.Tensor":
    import torch

    # A copy from pageable memory would make the host wait for the stream.
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class Batch:
    """One packed row of D documents. For DPO, chosen and rejected documents alternate."""

    tokens: "torch.Tensor"  # int64 [T]
    positions: "torch.Tensor"  # int64 [T], from 0 in each document
    targets: "torch.Tensor"  # int64 [T], already shifted; IGNORE where there is none
    cu_seqlens: "torch.Tensor"  # int32 [D + 1]
    max_seqlen: int
    samples: int  # 0 for a filler: a batch with no targets, for a rank that has no samples
    # int32 [samples + 1]: where the samples start and end. Without it the row counts as one.
    sample_bounds: "torch.Tensor | None" = None

    def to(self, device: "torch.device | str") -> "Batch":
        move = functools.partial(to_device, device=device)
        return replace(
            self,
            tokens=move(self.tokens),
            positions=move(self.positions),
            targets=move(self.targets),
            cu_seqlens=move(self.cu_seqlens),
            sample_bounds=None if self.sample_bounds is None else move(self.sample_bounds),
        )


@dataclass(frozen=True)
class Step:
    """This rank's micro-batches for one step, with counts that are totals over all ranks."""

    batches: list[Batch]
    targets: int
    tokens: int
    samples: int
    # For `grpo` there are no batches yet, and every rank gets all of the step's prompts.
    prompts: Sequence[Prompt] = ()


def pack(samples: Sequence[Sequence[Document]]) -> Batch:
    """Concatenates samples. With none, it makes a filler of two documents, as DPO needs pairs."""
    import torch

    filler = Document(np.zeros(1, np.int64), np.full(1, IGNORE, np.int64))
    documents = [document for sample in samples for document in sample] or [filler, filler]
    lengths = np.array([len(document.tokens) for document in documents])
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    first_documents = np.cumsum([0, *map(len, samples)])
    return Batch(
        tokens=torch.from_numpy(np.concatenate([document.tokens for document in documents])),
        positions=torch.from_numpy(np.arange(bounds[-1]) - np.repeat(bounds[:-1], lengths)),
        targets=torch.from_numpy(np.concatenate([document.targets for document in documents])),
        cu_seqlens=torch.from_numpy(bounds.astype(np.int32)),
        max_seqlen=int(lengths.max()),
        samples=len(samples),
        sample_bounds=torch.from_numpy(bounds[first_documents].astype(np.int32)),
    )


def assign(lengths: Sequence[int], micro_batch_size: int, rank: int, ranks: int) -> list[list[int]]:
    """Returns the sample indices of a rank's micro-batches. Every rank gets equally many batches.

    Ranks synchronize in every layer, so they all wait for the longest micro-batch. Samples of
    similar length therefore run at the same time, and are spread over the ranks in snake order.
    """
    by_length = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    batches = []
    for start in range(0, len(by_length), micro_batch_size * ranks):
        group = by_length[start : start + micro_batch_size * ranks]
        batches.append(sorted(group[rank :: 2 * ranks] + group[2 * ranks - 1 - rank :: 2 * ranks]))
    return batches


def _load_step(
    corpus: Corpus, ids: list[SampleId], micro_batch_size: int, rank: int, ranks: int
) -> Step:
    lengths, targets = zip(*map(corpus.counts, ids), strict=True)
    if corpus.layout.online:
        return Step([], 0, sum(lengths), len(ids), list(corpus.prompts(ids)))
    batches = [
        pack([corpus.read(ids[index]) for index in indices])
        for indices in assign(lengths, micro_batch_size, rank, ranks)
    ]
    return Step(batches, targets=sum(targets), tokens=sum(lengths), samples=len(ids))


class Loader:
    """Yields steps endlessly, starting at sample `start_sample`. A thread prefetches them."""

    def __init__(
        self,
        corpus: Corpus,
        *,
        seed: int,
        global_batch_size: int,
        micro_batch_size: int,
        rank: int,
        world_size: int,
        start_sample: int = 0,
    ) -> None:
        def load(start: int) -> Step:
            ids = corpus.order(seed, start, start + global_batch_size)
            return _load_step(corpus, ids, micro_batch_size, rank, world_size)

        self._pool = pool = ThreadPoolExecutor(1, thread_name_prefix="yafsdp-data")
        starts = itertools.count(start_sample, global_batch_size)
        self._requests = (pool.submit(load, start) for start in starts)
        self._ahead = collections.deque(itertools.islice(self._requests, _STEPS_AHEAD))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        self._ahead.append(next(self._requests))
        return self._ahead.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def eval_batches(
    corpus: Corpus, *, micro_batch_size: int, rank: int, world_size: int, source: int | None = None
) -> Iterator[Batch]:
    """Yields each sample on exactly one rank. Fillers give all ranks equally many batches.

    `source` is an index into `corpus.sources`; the default is all of them.
    """
    samples = corpus.in_file_order(source)
    while ids := list(itertools.islice(samples, _EVAL_SORT_WINDOW * micro_batch_size * world_size)):
        yield from _load_step(corpus, ids, micro_batch_size, rank, world_size).batches
