"""The work of `yafsdp generate`, in one process or, as the launcher's module, in each rank."""

import dataclasses
import json
import sys
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist

from yafsdp.data import Tokenizer
from yafsdp.errors import UsageError
from yafsdp.generation.decoding import Answer, Query, Sampling
from yafsdp.launch.process.ranks import run_rank
from yafsdp.launch.run.trained import Trained


@dataclasses.dataclass(frozen=True)
class Request:
    path: str
    prompts: list[str]
    chat: bool | None
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int


def _encode(request: Request, trained: Trained) -> list[list[int]]:
    tokenizer = trained.tokenizer
    chat = tokenizer.has_chat_template if request.chat is None else request.chat
    prompts = [list(tokenizer.prompt_ids(text, chat=chat)) for text in request.prompts]
    longest, limit = max(map(len, prompts)), trained.spec.max_positions
    if limit and longest + request.max_new_tokens > limit:
        raise UsageError(
            f"--max-new-tokens: the model has {limit} positions, and the prompt takes {longest}"
        )
    return prompts


class _Printer:
    """Prints the answers in their order, each as it grows, with a blank line between them."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._current = self._shown = 0

    def __call__(self, answers: Sequence[Answer]) -> None:
        for answer in answers[self._current :]:
            text = self._tokenizer.decode(t for t in answer.tokens if t not in self._stop_ids)
            if not answer.done:  # A character of several tokens waits for its last one.
                text = text.rstrip("\N{REPLACEMENT CHARACTER}")
            print(text[self._shown :], end="", flush=True)
            self._shown = max(self._shown, len(text))
            if not answer.done:
                return
            self._current, self._shown = self._current + 1, 0
            print("\n" * (self._current < len(answers)), flush=True)


def sample(request: Request, device: torch.device) -> None:
    """Prints each prompt's continuation. Every rank of a process group calls it."""
    trained = Trained.open(request.path)
    prompts, tokenizer = _encode(request, trained), trained.tokenizer
    sampler = trained.sampler(device)
    leads = not dist.is_initialized() or dist.get_rank() == 0
    queries = [Query(prompt, position) for position, prompt in enumerate(prompts) if leads]
    sampling = Sampling(request.max_new_tokens, request.temperature, request.top_p, request.seed)
    sampler.sample(queries, sampling, _Printer(tokenizer, trained.stop_ids))


if __name__ == "__main__":
    run_rank(lambda device: sample(Request(**json.load(sys.stdin)), device))
