"""One training that every engine repeats: its recipe, model and batches."""

import contextlib
import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from yafsdp import data, models
from yafsdp.errors import UsageError
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run.corpora import data_spec


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    spec: models.ModelSpec
    corpus: Any
    """The prepared data's manifest; None for made-up tokens."""
    stock_optimizer: bool
    zero3_settings: dict[str, Any]
    label: str = ""

    def with_kernels(self, fused: bool) -> "Case":
        fused = fused or self.recipe.train.precision == "fp8"  # Only our kernels have fp8.
        model = self.recipe.model.model_copy(update={"fused": fused})
        return dataclasses.replace(self, recipe=self.recipe.model_copy(update={"model": model}))


def prepare_case(
    recipe: Recipe,
    *,
    stock_model: bool,
    stock_optimizer: bool,
    zero3_settings: dict[str, Any],
) -> Case:
    """Checks the recipe, tokenizes its data and fetches its weights, before any rank starts."""
    if specs.is_qlora(recipe):
        raise UsageError("lora.base_precision: the other engines get no base in nf4; use auto")
    if recipe.is_online:
        raise UsageError(
            "objective: the other engines do not sample; tools/grpo_bench.py times grpo"
        )
    spec = specs.model_spec(recipe)
    if stock_model:
        spec = dataclasses.replace(spec, llama=None)
    if spec.max_positions and recipe.data.seq_len > spec.max_positions:
        raise UsageError(f"data.seq_len: the model has only {spec.max_positions} positions")
    models.build(spec, attention=recipe.model.attention, lora=specs.lora_config(recipe))
    specs.check_blocks(recipe, spec)
    corpus = None
    if recipe.data.path or not recipe.objective_class.layout.packed:
        corpus = data.prepare(data_spec(recipe), spec.vocab_size, progress=False).manifest
    if spec.source:
        spec = dataclasses.replace(spec, source=str(spec.weights_folder()))
    return Case(recipe, spec, corpus, stock_optimizer, zero3_settings)


def load_steps(case: Case, count: int, rank: int, ranks: int) -> list[data.Step]:
    """This rank's first `count` steps, read before the clock starts."""
    train = case.recipe.train
    if case.corpus is None:
        return [_made_up_step(case, number, rank, ranks) for number in range(count)]
    loader = data.Loader(
        data.Corpus(case.corpus),
        seed=train.seed,
        global_batch_size=train.global_batch_size,
        micro_batch_size=train.micro_batch_size,
        rank=rank,
        world_size=ranks,
        start_sample=0,
    )
    with contextlib.closing(loader):
        return list(itertools.islice(loader, count))


def _made_up_step(case: Case, number: int, rank: int, ranks: int) -> data.Step:
    """Tokens with Zipf's law, so that the loss falls fast and a wrong update shows in it."""
    train, length = case.recipe.train, case.recipe.data.seq_len
    generator = torch.Generator().manual_seed(hash((train.seed, number, rank)))
    uniform = torch.rand(train.global_batch_size // ranks, length + 1, generator=generator)
    rows = (case.spec.vocab_size**uniform).long().sub_(1).clamp_(0, case.spec.vocab_size - 1)
    batches = [
        data.Batch(
            tokens=part[:, :-1].flatten(),
            positions=torch.arange(length).repeat(len(part)),
            targets=part[:, 1:].flatten(),
            cu_seqlens=torch.arange(len(part) + 1, dtype=torch.int32) * length,
            max_seqlen=length,
            samples=len(part),
        )
        for part in rows.split(train.micro_batch_size)
    ]
    tokens = train.global_batch_size * length
    return data.Step(batches, targets=tokens, tokens=tokens, samples=train.global_batch_size)
