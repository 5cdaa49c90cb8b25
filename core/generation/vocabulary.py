"""What sampling needs of a tokenizer: which ids exist, which end an answer, and their text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Vocabulary:
    backend: Any  # a `tokenizers.Tokenizer`
    stop_ids: Collection[int]

    def to_json(self) -> list[Any]:
        return [self.backend.to_str(), sorted(self.stop_ids)]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> Self:
        import tokenizers

        return cls(tokenizers.Tokenizer.from_str(stored[0]), frozenset(stored[1]))

    def missing(self, model_ids: int) -> Tensor | None:
        """bool [model_ids]: the model's ids that the tokenizer lacks. None if there are none."""
        known = torch.tensor(list(self.backend.get_vocab().values()))
        missing = torch.ones(model_ids, dtype=torch.bool)
        missing[known[known < model_ids]] = False
        return missing if missing.any() else None

    def text(self, tokens: Sequence[int]) -> str:
        """An answer with any special tokens in it, but without the one that ends it."""
        stopped = bool(tokens) and tokens[-1] in self.stop_ids
        return self.backend.decode(tokens[: len(tokens) - stopped], skip_special_tokens=False)
