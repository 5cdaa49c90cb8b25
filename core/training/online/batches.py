"""Packs sampled answers into micro-batches, from the very token ids that were drawn."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yafsdp.data import IGNORE, Batch, Document, pack
from yafsdp.data.loader import assign, to_device
from yafsdp.models.shared_prefixes import SharedPrefixes
from yafsdp.training.online.judging import Scored


class Episode(NamedTuple):
    prompt: Sequence[int]
    answer: Scored
    advantage: float


@dataclass(frozen=True, kw_only=True)
class RolloutBatch(Batch):
    advantages: Tensor  # fp32 [T], and 0 where there is no target
    sampled_log_probs: Tensor  # fp32 [T], likewise
    prefixes: SharedPrefixes | None  # None if no two answers have one prompt
    # What the first update on a rollout leaves for the later ones. Moved copies share it.
    kept: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def to(self, device: torch.device | str) -> "RolloutBatch":
        moved = super().to(device)
        assert isinstance(moved, RolloutBatch)
        move = functools.partial(to_device, device=device)
        return dataclasses.replace(
            moved,
            advantages=move(self.advantages),
            sampled_log_probs=move(self.sampled_log_probs),
            prefixes=self.prefixes and self.prefixes.moved(move),
        )


def micro_batches(
    episodes: Sequence[Episode], micro_batch_size: int, rank: int, ranks: int
) -> list[Batch]:
    """This rank's share of all ranks' episodes. With none at all, each rank gets one filler.

    Neighbours stay together, since those of one prompt compute it once.
    """
    if not episodes:
        return [_packed([])]
    count = ranks * -(-len(episodes) // (ranks * micro_batch_size))
    edges = [len(episodes) * number // count for number in range(count + 1)]
    parts = [episodes[start:end] for start, end in itertools.pairwise(edges)]
    costs = [sum(_own_lengths(part)) for part in parts]
    return [_packed(parts[index]) for (index,) in assign(costs, 1, rank, ranks)]


def _shared_lengths(episodes: Sequence[Episode]) -> list[int]:
    """What each has in common with the one before. A prompt's last token has a target."""
    return [
        len(episode.prompt) - 1 if at and episode.prompt == episodes[at - 1].prompt else 0
        for at, episode in enumerate(episodes)
    ]


def _own_lengths(episodes: Sequence[Episode]) -> list[int]:
    """The tokens that each adds to the work. An answer's last one is only a target."""
    pairs = zip(episodes, _shared_lengths(episodes), strict=True)
    return [len(each.prompt) + len(each.answer.tokens) - 1 - shared for each, shared in pairs]


def _prefixes(episodes: Sequence[Episode]) -> SharedPrefixes | None:
    shared_lengths = _shared_lengths(episodes)
    if not any(shared_lengths):
        return None
    distinct, sources, computed, place = [], [torch.arange(0)], 0, 0
    for shared, own in zip(shared_lengths, _own_lengths(episodes), strict=True):
        sources.append(torch.cat([sources[-1][:shared], torch.arange(computed, computed + own)]))
        distinct.append(torch.arange(place + shared, place + shared + own))
        computed, place = computed + own, place + shared + own
    return SharedPrefixes(torch.cat(distinct), torch.cat(sources))


def _packed(episodes: Sequence[Episode]) -> RolloutBatch:
    samples = []
    for prompt, answer, _ in episodes:
        tokens = np.concatenate([prompt, answer.tokens], dtype=np.int64)
        targets = np.concatenate([np.full(len(prompt) - 1, IGNORE), answer.tokens], dtype=np.int64)
        samples.append([Document(tokens[:-1], targets)])
    batch = pack(samples)
    advantages, log_probs = np.zeros((2, len(batch.tokens)), np.float32)
    for episode, end in zip(episodes, batch.cu_seqlens[1:].tolist(), strict=False):
        answered = slice(end - len(episode.answer.tokens), end)
        advantages[answered], log_probs[answered] = episode.advantage, episode.answer.log_probs
    return RolloutBatch(
        **vars(batch),
        advantages=torch.from_numpy(advantages),
        sampled_log_probs=torch.from_numpy(log_probs),
        prefixes=_prefixes(episodes),
    )
