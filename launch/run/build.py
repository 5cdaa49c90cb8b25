"""From a recipe to the live parts of a rank: sharded models, optimizer, schedule and objective."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import cast

import torch

from yafsdp import models
from yafsdp.engine import ShardedTensor
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.recipe.specs import lora_config
from yafsdp.optim.adamw import AdamW
from yafsdp.optim.lr_schedule import LRSchedule
from yafsdp.optim.muon import Muon
from yafsdp.parallel.dims import ParallelDims
from yafsdp.parallel.parallelize import ParallelConfig, ShardedLM, parallelize
from yafsdp.training.objective import Objective
from yafsdp.training.protocols import LanguageModel


def native_dtype(device: torch.device) -> torch.dtype:
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast else torch.float32


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    if recipe.train.precision == "auto":
        return native_dtype(device)
    return torch.float32 if recipe.train.precision == "fp32" else torch.bfloat16


def parallel_dims(recipe: Recipe, device: torch.device) -> ParallelDims:
    dims = ParallelDims.current(device, recipe.train.group_timeout_s)
    sharding = recipe.sharding
    return dims.for_mode(sharding.mode, sharding.group_size, sharding.context_size)


def parallel_config(recipe: Recipe, dtype: torch.dtype, reference: bool = False) -> ParallelConfig:
    """The recipe's `auto` keys must have been given values: see `auto.py`."""
    layers = recipe.train.recompute_layers
    assert layers != "auto" and recipe.sharding.memory_budget != "auto"
    config = ParallelConfig(
        dtype=dtype,
        recompute_layers=layers,
        recompute_mode=recipe.train.recompute_mode,
        fp8=recipe.train.precision == "fp8",
        compile=recipe.train.compile,
        **recipe.sharding.model_dump(exclude={"context_size"}),
    )
    return dataclasses.replace(config, recompute_layers=0, memory_budget=0) if reference else config


def needs_reference(recipe: Recipe) -> bool:
    """Whether it is a second model. Under LoRA the frozen base serves instead."""
    return recipe.has_reference and recipe.lora is None


def meta_model(
    recipe: Recipe, spec: models.ModelSpec, dtype: torch.dtype, reference: bool = False
) -> models.CausalLM:
    """The model to train, or the objective's frozen reference, not yet sharded."""
    model = models.build(
        spec,
        attention=recipe.model.attention,
        fused=recipe.model.fused,
        lora=None if reference else lora_config(recipe),
        frozen=reference,
        frozen_dtype=dtype,
        dropout=recipe.objective_class.allows_dropout(),
    )
    return model.train(not reference)


def sharded_model(
    recipe: Recipe, spec: models.ModelSpec, dims: ParallelDims, reference: bool = False
) -> ShardedLM:
    """Its weights are left to be filled. Every rank calls this together."""
    dtype = compute_dtype(recipe, dims.device)
    config = dataclasses.replace(parallel_config(recipe, dtype, reference), time_waits=True)
    return parallelize(meta_model(recipe, spec, dtype, reference), dims, config)


def optimizer(recipe: Recipe, model: torch.nn.Module) -> AdamW:
    """Matrices decay, and norms and biases do not."""
    optim = recipe.optim
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": optim.weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    kind: Callable[..., AdamW] = AdamW
    if optim.name == "muon":
        # Offloaded shards lie on the host, and still are computed with on the mesh's device.
        device = torch.device(cast(ShardedTensor, trained[0]).device_mesh.device_type)
        kind = functools.partial(Muon, model=model, dtype=compute_dtype(recipe, device))
    return kind(
        [group for group in groups if group["params"]],
        lr=optim.lr,
        betas=optim.betas,
        eps=optim.eps,
        max_grad_norm=optim.max_grad_norm,
    )


def lr_schedule(recipe: Recipe) -> LRSchedule:
    optim = recipe.optim
    decay_steps = optim.decay_steps or recipe.train.steps
    warmup = optim.warmup_steps
    if optim.warmup_ratio is not None:
        warmup = math.ceil(round(optim.warmup_ratio * decay_steps, 9))
    return LRSchedule(
        optim.lr, warmup, decay_steps, optim.schedule, optim.min_lr_ratio, optim.decay_ratio
    )


def objective(recipe: Recipe, reference: LanguageModel | None) -> Objective:
    return recipe.objective_class(reference, **dict(getattr(recipe, recipe.builtin_objective, {})))
