"""Takes a batch of sequences from their prompts to their ends, one model call at a time."""

import itertools
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from yafsdp.generation.drawing import Draws, draw, generator_for, likeliest
from yafsdp.models import CausalLM
from yafsdp.models.kv_cache import KVCache
from yafsdp.models.softmax import Softmax

PREFILL_TOKENS = 8192  # A prefill takes prompts up to this many tokens, or one longer prompt.
# A lower temperature takes the likeliest token. Logits divided by it could overflow.
_COLDEST = 1e-6


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    seed: int = 0


class Query(NamedTuple):
    """One answer to sample. Its draws depend on the seed, `position` and `number` alone."""

    prompt: Sequence[int]
    position: int  # of the prompt among all prompts
    number: int = 0  # of the answer among those to this prompt


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)  # with the stop token, if it was drawn
    log_probs: list[float] = field(default_factory=list)
    entropy: float = 0.0  # summed over the tokens
    done: bool = False
    truncated: bool = False  # whether it reached `max_new_tokens` without a stop token


def last_logits(
    model: CausalLM,
    texts: Sequence[Sequence[int]],
    device: torch.device,
    cache: KVCache | None = None,
) -> Tensor:
    """The logits [len(texts), V] that follow each whole text."""
    lengths = [len(text) for text in texts]
    tokens = torch.tensor(list(itertools.chain(*texts)), device=device)
    positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return model(tokens, positions, bounds, max(lengths), last_only=True, cache=cache)


@dataclass
class Decoder:
    model: CausalLM
    device: torch.device
    sampling: Sampling
    stop_ids: Collection[int]
    excluded: Tensor | None
    caches: bool  # Otherwise each token costs a forward over its whole text.

    def calls(self, queries: Sequence[Query], answers: Sequence[Answer]) -> Iterator[None]:
        """Fills `answers`, and yields after each call of the model."""
        sampling, cache = self.sampling, None
        generators = [generator_for(sampling.seed, q.position, q.number) for q in queries]
        if self.caches:
            lengths = [len(query.prompt) for query in queries]
            cache = KVCache(lengths, sampling.max_new_tokens - 1, self.device)
        logits = yield from self._prefill(queries, cache)
        live = list(range(len(queries)))  # The sequence of each row.
        greedy = sampling.temperature < _COLDEST
        softmax = Softmax(1 if greedy else sampling.temperature, self.excluded)
        while True:
            logits = softmax.logits(logits)
            own = [generators[index] for index in live]
            draws = likeliest(logits) if greedy else draw(logits, own, sampling.top_p)
            ended = self._extend([answers[index] for index in live], draws)
            yield
            if len(ended) == len(live):
                return
            if cache is None:
                live = [index for index in live if not answers[index].done]
                texts = [[*queries[index].prompt, *answers[index].tokens] for index in live]
                logits = yield from self._prefill(list(map(Query, texts, live)), None)
            else:
                live = [live[row] for row in cache.remove(ended)]
                logits = self._step([answers[index].tokens[-1] for index in live], cache)

    def _prefill(
        self, queries: Sequence[Query], cache: KVCache | None
    ) -> Generator[None, None, Tensor]:
        """Runs each prompt once, for all its answers. Yields between calls, and not after them."""
        rows = range(len(queries))
        groups = [list(g) for _, g in itertools.groupby(rows, lambda row: queries[row].position)]
        parts: list[list[list[int]]] = []
        room = 0
        for group in groups:
            if (length := len(queries[group[0]].prompt)) > room:
                parts.append([])
                room = PREFILL_TOKENS
            parts[-1].append(group)
            room -= length
        logits: list[Tensor] = []
        for part in parts:
            if logits:
                yield
            if cache is not None:
                cache.expect_prompts(part)
            prompts = [queries[group[0]].prompt for group in part]
            logits.append(last_logits(self.model, prompts, self.device, cache))
        return torch.cat(logits)[[number for number, group in enumerate(groups) for _ in group]]

    def _step(self, tokens: list[int], cache: KVCache) -> Tensor:
        bounds = torch.arange(len(tokens) + 1, dtype=torch.int32, device=self.device)
        row, positions = torch.tensor(tokens, device=self.device), cache.expect_tokens()
        return self.model(row, positions, bounds, 1, last_only=True, cache=cache)

    def _extend(self, answers: Sequence[Answer], draws: Draws) -> set[int]:
        """Adds a token to each answer, and returns the rows of those that it ends."""
        for answer, token, log_prob, entropy in zip(answers, *draws, strict=True):
            answer.tokens.append(token)
            answer.log_probs.append(log_prob)
            answer.entropy += entropy
            stops = token in self.stop_ids
            answer.truncated = not stops and len(answer.tokens) >= self.sampling.max_new_tokens
            answer.done = stops or answer.truncated
        return {row for row, answer in enumerate(answers) if answer.done}
