"""From a recipe to the live parts of a rank: sharded models, optimizer, schedule and objective."""

import datetime
import os
from collections.abc import Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from yafsdp import engine, models
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.recipe.specs import lora_config
from yafsdp.models.llama.model import Llama
from yafsdp.optim.lr_schedule import Schedule
from yafsdp.training.objectives import NextToken, Objective, Preference


def native_dtype(device: torch.device) -> torch.dtype:
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast else torch.float32


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    if recipe.train.precision == "auto":
        return native_dtype(device)
    return torch.bfloat16 if recipe.train.precision == "bf16" else torch.float32


def needs_reference(recipe: Recipe) -> bool:
    """Whether DPO needs a second model. Under LoRA the frozen base is the reference."""
    return recipe.objective == "dpo" and recipe.lora is None


def build_model(
    recipe: Recipe, spec: models.ModelSpec, dtype: torch.dtype, *, reference: bool = False
) -> models.CausalLM:
    """The model to train, or DPO's frozen reference, on the meta device and not yet sharded."""
    model = models.build(
        spec,
        attention=recipe.model.attention,
        recompute_layers=0 if reference else recipe.train.recompute_layers,
        fused=recipe.model.fused,
        lora=None if reference else lora_config(recipe),
        frozen=reference,
        frozen_dtype=dtype,
        dropout=recipe.objective != "dpo",
    )
    if recipe.train.compile:
        model.compile_blocks()
    return model


def sharding_arguments(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """What `fully_shard` takes for the recipe's mode. Every rank calls this together."""
    sharding, size = recipe.sharding, dist.get_world_size()
    group = sharding.group_size or int(os.environ.get("LOCAL_WORLD_SIZE", size))
    shape: dict[str, int] = {"shard": size}
    if sharding.mode == "hybrid" and group < size:
        shape = {"replicate": size // group, "shard": group}
    mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    for made in mesh.get_all_groups():
        if made is not dist.group.WORLD and dist.get_backend(made) != "fake":
            # A mesh gives its groups torch's default. The engine's groups inherit this one.
            made.set_timeout(datetime.timedelta(seconds=recipe.train.timeout_s))
    return {
        "mesh": mesh,
        "reshard_after_forward": group if sharding.mode == "hpz" else sharding.mode != "zero2",
        "mp_policy": engine.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32),
        "offload_policy": engine.CPUOffloadPolicy() if sharding.offload else engine.OffloadPolicy(),
    }


def shard(model: Any, arguments: dict[str, Any], device: torch.device) -> None:
    """Shards a meta model and gives it memory. Its parameters are left to be filled."""
    for unit in model.units():
        engine.fully_shard(unit, **arguments)
    if isinstance(model, Llama):
        # A lookup's backward reads only the tokens. A head that is tied to it gathers for itself.
        cast(engine.FSDPModule, model.embed_tokens).set_unshard_in_backward(False)
    # The root's weights are needed again at once, so it keeps FSDP2's default and stays gathered.
    engine.fully_shard(
        model, **{k: v for k, v in arguments.items() if k != "reshard_after_forward"}
    )
    offloaded = isinstance(arguments.get("offload_policy"), engine.CPUOffloadPolicy)
    model.to_empty(device="cpu" if offloaded else device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    model.init_buffers()


def sharded_models(
    recipe: Recipe, spec: models.ModelSpec, device: torch.device
) -> tuple[Any, Any | None]:
    """The model to train and DPO's reference, if there is one, with their weights unfilled."""
    dtype, sharding = compute_dtype(recipe, device), recipe.sharding
    arguments = sharding_arguments(recipe, device, dtype)

    def one(reference: bool) -> Any:
        model: Any = build_model(recipe, spec, dtype, reference=reference)
        shard(model, arguments, device)
        model.set_engine_options(
            memory_budget=0 if reference else int(sharding.memory_budget),
            reduce=sharding.reduce,
            quantize_gathers=sharding.quantize_gathers,
            time_waits=True,
        )
        return model.train(not reference)

    return one(False), one(True) if needs_reference(recipe) else None


def parameter_groups(recipe: Recipe, parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """The trained parameters: matrices decay; norms and biases do not."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": recipe.optim.weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def build_optimizer(recipe: Recipe, model: Any) -> engine.AdamW:
    optim = recipe.optim
    return engine.AdamW(
        parameter_groups(recipe, model.parameters()),
        lr=optim.lr,
        betas=optim.betas,
        eps=optim.eps,
        max_grad_norm=optim.max_grad_norm,
    )


def build_schedule(recipe: Recipe) -> Schedule:
    optim = recipe.optim
    decay_steps = optim.decay_steps or recipe.train.steps
    return Schedule(optim.lr, optim.warmup_steps, decay_steps, optim.schedule, optim.min_lr_ratio)


def build_objective(recipe: Recipe, reference: Any | None) -> Objective:
    return Preference(recipe.dpo.beta, reference) if recipe.objective == "dpo" else NextToken()
