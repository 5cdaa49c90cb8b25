"""Samples text from a model, sharded or not.

Each token costs a forward pass over the whole text so far: there is no key-value cache. That is
enough to look at a model, and it works on one that no single device holds.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: Collection[int]
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    seed: int = 0
    vocab_size: int | None = None  # The tokenizer's size, if the model's vocabulary is padded.


def _sample_token(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    probs, tokens = (logits.double() / sampling.temperature).softmax(0).sort(descending=True)
    probs[1:][probs.cumsum(0)[:-1] >= sampling.top_p] = 0
    return int(tokens[torch.multinomial(probs, 1, generator=generator)])


def _next_logits(model: Any, texts: list[list[int]], device: torch.device) -> Tensor:
    """Returns the logits of each text's next token, as fp32 [len(texts), V] on the host."""
    lengths = [len(text) for text in texts]
    tokens = torch.tensor(list(itertools.chain(*texts)), device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    with torch.no_grad():
        return model(tokens, positions, bounds, max(lengths), last_only=True).float().cpu()


def _on_any_rank(condition: bool) -> bool:
    flag = torch.tensor(int(condition))
    if dist.is_initialized():
        dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


def generate(
    model: Any, prompts: Sequence[Sequence[int]], sampling: Sampling, device: torch.device
) -> Iterator[tuple[int, int]]:
    """Yields (index of the prompt, new token); a stop token ends its text and is not yielded.

    Every rank must run this generator to its end, with its own prompts or with none. A prompt's
    tokens do not depend on the other prompts or on its rank.
    """
    texts = {index: list(prompt) for index, prompt in enumerate(prompts)}
    generators = [torch.Generator().manual_seed(sampling.seed) for _ in prompts]
    while _on_any_rank(bool(texts)):
        # A rank that is done still calls the model: the others need its shards.
        logits = _next_logits(model, list(texts.values()) or [[0]], device)
        for index, row in zip(list(texts), logits[:, : sampling.vocab_size], strict=False):
            token = _sample_token(row, sampling, generators[index])
            texts[index].append(token)
            stops = token in sampling.stop_ids
            if stops or len(texts[index]) - len(prompts[index]) >= sampling.max_new_tokens:
                del texts[index]
            if not stops:
                yield index, token
