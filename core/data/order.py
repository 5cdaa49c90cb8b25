"""Computes which sample a run sees at each position, with no state and no tables.

A checkpoint stores only the position, so these functions must never change their results.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

_FEISTEL_ROUNDS = 8
_SHARE_BITS = 24  # leaves 39 bits for positions
_MAX_RUNS = 4096


def _splitmix64(x: np.ndarray) -> np.ndarray:
    """One step of the SplitMix64 generator, on uint64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(positions: np.ndarray, size: int, seed: int, stream: int) -> np.ndarray:
    """Returns the sample at each position. Every `size` positions are a new permutation.

    A Feistel network permutes the range up to the next power of four. A value that lands past
    `size` goes through the network again (cycle walking).
    """
    epochs, values = np.divmod(positions.astype(np.uint64), np.uint64(size))
    base = _splitmix64(_splitmix64(np.array([seed % 2**64], np.uint64)) ^ np.uint64(stream))
    keys = _splitmix64(base ^ epochs)
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    pending = np.arange(len(values))
    while pending.size:
        left, right, key = values[pending] >> half, values[pending] & mask, keys[pending]
        for _ in range(_FEISTEL_ROUNDS):
            key = _splitmix64(key)
            left, right = right, left ^ (_splitmix64(key ^ right) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def shares(weights: Sequence[float]) -> list[int]:
    """Returns each source's share of the positions that earlier ones leave, in units of 2**-24."""
    rest, whole, result = sum(map(Fraction, weights)), 2**_SHARE_BITS, []
    for weight in map(Fraction, weights[:-1]):
        result.append(min(max(round(weight / rest * whole), 1), whole - 1))
        rest -= weight
    return [*result, whole]


def mixed(positions: np.ndarray, source_shares: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the source of each position, and how many samples that source gave before it.

    A source takes a position whenever `round(position * share)` grows by one, so every stretch of
    a run has the weights' proportions. The later sources split the other positions in the same way.
    """
    sources, counts = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
    open_slots, at, half = np.arange(len(positions)), positions, 2 ** (_SHARE_BITS - 1)
    for source, share in enumerate(source_shares):
        before = (at * share + half) >> _SHARE_BITS
        taken = ((at + 1) * share + half) >> _SHARE_BITS > before
        sources[open_slots[taken]], counts[open_slots[taken]] = source, before[taken]
        open_slots, at = open_slots[~taken], (at - before)[~taken]
    return sources, counts


def drawn(samples: int, source_shares: Sequence[int]) -> list[int]:
    """Returns how many of the first `samples` positions `mixed` gives to each source."""
    counts = []
    for share in source_shares:
        counts.append((samples * share + 2 ** (_SHARE_BITS - 1)) >> _SHARE_BITS)
        samples -= counts[-1]
    return counts


def held_out_runs(size: int, count: int, seed: int) -> list[tuple[int, int]]:
    """Chooses `count` of `size` items, as sorted (start, stop) runs.

    The items are divided into equal strata, and each gives one run at a seeded offset. A run is
    one item unless `count` exceeds `_MAX_RUNS`, so the list stays small for any corpus.
    """
    runs, strata = [], min(count, _MAX_RUNS)
    base = _splitmix64(np.array([seed % 2**64], np.uint64))
    draws = _splitmix64(_splitmix64(base) + np.arange(strata, dtype=np.uint64)).tolist()
    for index, draw in enumerate(draws):
        held, held_end = (count * i // strata for i in (index, index + 1))
        kept, kept_end = ((size - count) * i // strata for i in (index, index + 1))
        start = held + kept + draw % (kept_end - kept + 1)
        runs.append((start, start + held_end - held))
    return runs
