"""Packs sampled answers into micro-batches, from the very token ids that were drawn."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yafsdp.data import IGNORE, Batch, Document, pack
from yafsdp.data.loader import assign, to_device
from yafsdp.training.online.judging import Scored


class Episode(NamedTuple):
    prompt: Sequence[int]
    answer: Scored
    advantage: float

    @property
    def length(self) -> int:
        """The answer's last token is only a target."""
        return len(self.prompt) + len(self.answer.tokens) - 1


@dataclass(frozen=True, kw_only=True)
class RolloutBatch(Batch):
    advantages: Tensor  # fp32 [T], and 0 where there is no target
    sampled_log_probs: Tensor  # fp32 [T], likewise
    # What the first update on a rollout leaves for the later ones. Moved copies share it.
    kept: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def to(self, device: torch.device | str) -> "RolloutBatch":
        moved = super().to(device)
        assert isinstance(moved, RolloutBatch)
        return dataclasses.replace(
            moved,
            advantages=to_device(self.advantages, device),
            sampled_log_probs=to_device(self.sampled_log_probs, device),
        )


def micro_batches(
    episodes: Sequence[Episode], micro_batch_size: int, rank: int, ranks: int
) -> list[Batch]:
    """This rank's share of all ranks' episodes. With none at all, each rank gets one filler."""
    shares = assign([episode.length for episode in episodes], micro_batch_size, rank, ranks)
    return [_packed([episodes[index] for index in indices]) for indices in shares or [[]]]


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
    )
