"""Draws each sequence's next token from its logits.

Note [Races]
A draw is a race: the candidate with the largest probability over an exponential random number
wins, which it does with just that probability. Logits differ in their last bits with the batch that
computed them. That changes a race only if two candidates all but tie, whereas a search in the
cumulative sum would move for most rare tokens. One race picks a block of the vocabulary and a
second picks a token in it, so a draw needs only twice the square root of V random numbers. Each
sequence has a generator of its own on the host, so no draw depends on the batch, rank or device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Draws(NamedTuple):
    """One entry for each sequence. The figures are those of the distribution before `top_p`."""

    tokens: list[int]
    log_probs: list[float]
    entropies: list[float]


def generator_for(seed: int, position: int, number: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(position, number)))


def likeliest(logits: Tensor) -> Draws:
    """Greedy decoding, in which every token is certain."""
    return Draws(logits.argmax(1).tolist(), [0.0] * len(logits), [0.0] * len(logits))


def draw(logits: Tensor, generators: Sequence[np.random.Generator], top_p: float = 1.0) -> Draws:
    """`logits` is fp32 [sequences, V], and finite. See Note [Races]."""
    count, size = logits.shape
    side = math.isqrt(size - 1) + 1
    log_probs = logits.log_softmax(1)
    probs = log_probs.exp()
    entropies = -torch.linalg.vecdot(probs, log_probs)
    if top_p < 1:
        ordered, ids = probs.sort(descending=True, stable=True)
        ordered[:, 1:] *= ordered.cumsum(1, dtype=torch.float64)[:, :-1] < top_p
        probs = probs.scatter(1, ids, ordered)
    blocks = F.pad(probs, (0, side * side - size)).view(count, side, side)
    # The host makes these while the device still computes the logits.
    times = np.stack([generator.standard_exponential((2, side)) for generator in generators])
    first, second = torch.from_numpy(times.clip(1e-300)).to(logits.device).unbind(1)
    block = (blocks.sum(2) / first).argmax(1)
    rows = torch.arange(count, device=logits.device)
    tokens = block * side + (blocks[rows, block] / second).argmax(1)
    found = torch.stack([tokens.double(), log_probs[rows, tokens].double(), entropies.double()])
    drawn, *figures = found.tolist()
    return Draws(list(map(int, drawn)), *figures)
