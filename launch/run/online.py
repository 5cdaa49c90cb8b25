"""From a recipe to what an online objective needs: its stop tokens, sampler and loss."""

import functools
from pathlib import Path
from typing import cast

import torch

from yafsdp import models, paths
from yafsdp.checkpoint.hf.model_files import GENERATION_CONFIG
from yafsdp.errors import UsageError
from yafsdp.generation.decoding import Sampling
from yafsdp.generation.sampling import Sampler
from yafsdp.generation.vocabulary import Vocabulary
from yafsdp.json_files import read_json_object
from yafsdp.launch.process.hardware import free_bytes
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.models.softmax import Softmax
from yafsdp.parallel.dims import ParallelDims
from yafsdp.training.objectives.grpo import GroupRelative
from yafsdp.training.online.judging import Judge
from yafsdp.training.online.rollouts import Rollouts
from yafsdp.training.protocols import LanguageModel


def stop_ids_in(files: Path) -> set[int]:
    """The end tokens that a model's `generation_config.json` names."""
    if not paths.exists(files / GENERATION_CONFIG):
        return set()
    ends = read_json_object(files / GENERATION_CONFIG, UsageError).get("eos_token_id")
    return {end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int)}


def judge_for(
    recipe: Recipe,
    model: models.CausalLM,
    spec: models.ModelSpec,
    vocabulary: Vocabulary,
    device: torch.device,
    dtype: torch.dtype,
) -> Judge:
    keys, free = recipe.grpo, functools.partial(free_bytes, device)
    limits = keys.sampling_batch_size, keys.keep_gathered
    sampler = Sampler(model, vocabulary, spec.vocab_size, device, dtype, free, *limits)
    return Judge(sampler, recipe.rewards())


def rollouts_for(
    recipe: Recipe, judge: Judge, reference: LanguageModel | None, dims: ParallelDims
) -> Rollouts:
    """The objective is among its parts, since it takes the sampler's distribution."""
    keys = recipe.grpo
    kind = cast(type[GroupRelative], recipe.objective_class)
    objective = kind(
        reference,
        softmax=Softmax(keys.temperature, judge.sampler.excluded),
        **keys.model_dump(include={"beta", "updates", "clip_low", "clip_high"}),
    )
    return Rollouts(
        judge=judge,
        objective=objective,
        sampling=Sampling(keys.max_new_tokens, keys.temperature, seed=recipe.train.seed),
        group_size=keys.group_size,
        mask_truncated=keys.mask_truncated,
        micro_batch_size=recipe.train.micro_batch_size,
        dims=dims,
    )
