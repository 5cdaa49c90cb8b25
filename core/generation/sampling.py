"""Samples answers from a model, sharded or not, on all of its ranks at once.

Where the whole model fits beside the cache, its weights are gathered once, and each rank samples at
its own pace. Otherwise every call of the model gathers them, so the ranks step together.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist

from yafsdp.engine.whole_model import whole_model
from yafsdp.generation.decoding import Answer, Decoder, Query, Sampling, last_logits
from yafsdp.generation.vocabulary import Vocabulary
from yafsdp.models import CausalLM

# Weights and cache may take this share of the free memory. The rest is for prefills and logits.
USABLE_SHARE = 0.8
# Ranks with whole weights still meet after this many calls. One that is done would else wait in a
# single collective for the longest answer of all, and that looks like a hang.
_CALLS_BETWEEN_MEETINGS = 128


def _on_any_rank(condition: bool) -> bool:
    flag = torch.tensor(int(condition))
    if dist.is_initialized():
        dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


@dataclass
class Sampler:
    model: CausalLM
    vocabulary: Vocabulary
    model_ids: int  # The size of the model's vocabulary, which may be padded.
    device: torch.device
    dtype: torch.dtype  # The one that the model computes in.
    free_bytes: Callable[[], int]  # What the device has left for this rank.
    batch_size: int = 64  # The most sequences that a rank decodes at once.
    keep_gathered: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        missing = self.vocabulary.missing(self.model_ids)
        self.excluded = None if missing is None else missing.to(self.device)
        self.stepped_together = False  # Whether the last call of `sample` had to.

    def sample(
        self,
        queries: Sequence[Query],
        sampling: Sampling,
        progress: Callable[[Sequence[Answer]], None] = lambda answers: None,
    ) -> list[Answer]:
        """Every rank calls this, with queries of its own or with none.

        Neighbours that have one position share a prefill. `progress` sees the answers grow.
        """
        model, answers = self.model, [Answer() for _ in queries]
        longest = max((len(query.prompt) for query in queries), default=0) + sampling.max_new_tokens
        per_token = model.cached_per_token(longest) * self.dtype.itemsize
        cache_bytes = min(len(queries), self.batch_size) * longest * per_token
        stop_ids = self.vocabulary.stop_ids
        decoder = Decoder(model, self.device, sampling, stop_ids, self.excluded, per_token > 0)

        def calls() -> Iterator[bool]:
            for start in range(0, len(queries), self.batch_size):
                batch = slice(start, start + self.batch_size)
                for _ in decoder.calls(queries[batch], answers[batch]):
                    progress(answers)
                    yield True

        with self._evaluating(), whole_model(model, lambda n: self._fits(n, cache_bytes)) as whole:
            self.stepped_together, own = not whole, calls()
            pace, more = _CALLS_BETWEEN_MEETINGS if whole else 1, bool(queries)
            while _on_any_rank(more):
                called = sum(itertools.islice(own, pace))
                if not (called or whole):  # The others need this rank's shards.
                    last_logits(model, [[0]], self.device)
                more = not all(answer.done for answer in reversed(answers))
        return answers

    def _fits(self, weight_bytes: int, cache_bytes: int) -> bool:
        if self.keep_gathered != "auto":
            return self.keep_gathered
        room = USABLE_SHARE * self.free_bytes()
        return not _on_any_rank(weight_bytes > 0 and weight_bytes + cache_bytes > room)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = self.model.training
        try:
            with torch.no_grad(), self.model.train(False).whole_rows():
                yield
        finally:
            self.model.train(training)
