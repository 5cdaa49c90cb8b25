"""The work of `yafsdp generate`, in one process or, as the launcher's module, in each rank."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from yafsdp import models
from yafsdp.errors import UsageError
from yafsdp.generation.sampling import Sampling, generate
from yafsdp.launch.process.ranks import run_rank
from yafsdp.launch.run import build
from yafsdp.launch.run.trained import Trained
from yafsdp.parallel.dims import ParallelDims
from yafsdp.parallel.parallelize import ParallelConfig, parallelize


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


def _load(trained: Trained, device: torch.device) -> models.CausalLM:
    dtype = build.native_dtype(device)
    model = models.build(trained.spec, lora=trained.lora, frozen=True, frozen_dtype=dtype)
    if dist.is_initialized():
        parallelize(model, ParallelDims.current(device), ParallelConfig())
    else:
        model.to_empty(device=device).init_buffers()
    trained.fill(model)
    return model.eval()


def _pieces(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """The text as it grows. A character of several tokens waits for its last one."""
    ids, shown = [], 0
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
        yield text[shown:]
        shown = max(shown, len(text))
    yield tokenizer.decode(ids)[shown:]


def sample(request: Request, device: torch.device) -> None:
    """Prints each prompt's continuation. Every rank of a process group calls it."""
    trained = Trained.open(request.path)
    prompts, tokenizer = _encode(request, trained), trained.tokenizer
    sampling = Sampling(
        request.max_new_tokens,
        trained.stop_ids,
        request.temperature,
        request.top_p,
        request.seed,
        tokenizer.vocab_size,
    )
    model, leads = _load(trained, device), not dist.is_initialized() or dist.get_rank() == 0
    for index, prompt in enumerate(prompts):
        tokens = (token for _, token in generate(model, [prompt] * leads, sampling, device))
        if leads and index:
            print()
        for piece in _pieces(tokenizer, tokens):
            print(piece, end="", flush=True)
        if leads:
            print(flush=True)


if __name__ == "__main__":
    run_rank(lambda device: sample(Request(**json.load(sys.stdin)), device))
