"""From a recipe to a plan, and from a plan that does not fit to advice in the recipe's terms."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from yafsdp import models, planning
from yafsdp.errors import UsageError
from yafsdp.launch.process import hardware
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.schema import Recipe, Sharding
from yafsdp.planning.advice import MOST_GPUS, choose
from yafsdp.planning.machine import GIB
from yafsdp.planning.setting import Rollout
from yafsdp.planning.sharding import route_of

_GPU_ALIASES = {
    "a100": "a100-80gb",
    "h100-80gb": "h100",
    "h200-141gb": "h200",
    "b200-180gb": "b200",
}
# A plan needs only the shape of these, so it asks no hub. Even Meta's config.json is gated.
_HUB_PRESETS = {
    f"meta-llama/{name}{variant}": preset
    for name, preset in {
        "Meta-Llama-3-8B": "llama3-8b",
        "Meta-Llama-3-70B": "llama3-70b",
        "Llama-3.1-8B": "llama3.1-8b",
        "Llama-3.1-70B": "llama3.1-70b",
    }.items()
    for variant in ("", "-Instruct")
} | {
    f"Qwen/{name}{variant}": name.lower()
    for name in ("Qwen3-8B", "Qwen3-30B-A3B")
    for variant in ("", "-Base")
}
# After an out-of-memory error that was not predicted, the advice frees this share of the tensors.
_RETREAT = 0.15
_MOST_MICRO_BATCH_TOKENS = 2**22


def find_gpu(name: str) -> planning.Gpu:
    key = name.strip().lower()
    if (key := _GPU_ALIASES.get(key, key)) not in planning.GPUS:
        raise UsageError(
            f"--gpu: unknown GPU {name!r}; the known ones are {', '.join(planning.GPUS)}"
        )
    return planning.GPUS[key]


def peak_flops(device_name: str) -> float | None:
    """The dense bf16 peak of the GPU that `torch.cuda.get_device_name` names, if it is known."""
    gpu = planning.recognise(device_name)
    return gpu.bf16_flops if gpu else None


def known_shape(recipe: Recipe) -> models.ModelSpec | None:
    """The recipe's model, if that needs no file and no hub."""
    path = recipe.model.path
    if path and (path not in _HUB_PRESETS or Path(path).exists()):
        return None
    name = _HUB_PRESETS[path] if path else recipe.model.name
    # A few new tokens hardly change a plan, and counting them needs the tokenizer's files.
    shape: dict[str, object] = {"path": None, "name": name, "add_special_tokens": []}
    model = recipe.model.model_copy(update=shape)
    return specs.model_spec(recipe.model_copy(update={"model": model}))


def setting_of(recipe: Recipe, spec: models.ModelSpec, cuda: bool = True) -> planning.Setting:
    """Keys that are `auto` become 0, and are named in the setting's `auto`."""
    train, sharding = recipe.train, recipe.sharding
    bf16 = cuda if train.precision == "auto" else train.precision != "fp32"
    layers, budget = train.recompute_layers, sharding.memory_budget
    choices = {"recompute_layers": layers, "memory_budget": budget}
    return planning.Setting(
        model=spec,
        seq_len=recipe.data.seq_len,
        global_batch_size=train.global_batch_size,
        micro_batch_size=train.micro_batch_size,
        objective=recipe.objective,
        dtype=torch.bfloat16 if bf16 else torch.float32,
        recompute_layers=0 if layers == "auto" else layers,
        lora=specs.lora_config(recipe),
        fused=recipe.model.fused,
        compile=train.compile,
        attention=recipe.model.attention,
        mode=sharding.mode,
        group_size=sharding.group_size,
        offload=sharding.offload,
        memory_budget=0 if budget == "auto" else int(budget),
        reduce=sharding.reduce,
        quantize_gathers=sharding.quantize_gathers,
        recompute_mode=train.recompute_mode,
        fp8=train.precision == "fp8",
        optimizer=recipe.optim.name,
        auto=tuple(name for name, value in choices.items() if value == "auto"),
        context_size=sharding.context_size,
        rollout=_rollout_of(recipe) if recipe.is_online else None,
    )


def _rollout_of(recipe: Recipe) -> Rollout:
    keys = recipe.grpo
    sampling = keys.group_size, keys.max_new_tokens, keys.sampling_batch_size, keys.keep_gathered
    return Rollout(*sampling, keys.updates, recipe.has_reference)


def make_plan(recipe: Recipe, spec: models.ModelSpec, machine: planning.Machine) -> planning.Plan:
    """The plan has values for the recipe's `auto` keys, as a run on that machine would."""
    gpu = machine.gpu
    setting = setting_of(recipe, spec, gpu.cuda)
    if setting.fp8 and gpu.cuda and not gpu.has_fp8:
        able = ", ".join(name for name, each in planning.GPUS.items() if each.has_fp8)
        raise UsageError(f"train.precision: {gpu.name} has no fp8; give --gpu one of {able}")
    try:
        route_of(setting, machine)
    except ValueError as error:
        raise UsageError(f"sharding.reduce: {error}") from None
    plan = planning.Plan(setting, machine)
    return plan if past_limit(setting, machine.gpus) else choose(plan)


def past_limit(setting: planning.Setting, gpus: int) -> str | None:
    """Why the setting cannot be planned, if it cannot."""
    tokens = setting.micro_batches(gpus)[1] * setting.documents_per_sample * setting.seq_len
    if tokens <= _MOST_MICRO_BATCH_TOKENS:
        return None
    return (
        f"data.seq_len, train.micro_batch_size: a micro-batch of {tokens:,} tokens is past the "
        f"planner's limit of {_MOST_MICRO_BATCH_TOKENS:,}"
    )


def overrides(before: planning.Plan, after: planning.Plan) -> list[str]:
    """The `key=value` words that turn one plan's recipe into the other's."""
    changed = planning.changes(before.setting, after.setting)
    # Under other keys, `auto` might choose otherwise than this plan has.
    return _words(changed and changed | _auto_values(after.setting))


def auto_words(setting: planning.Setting) -> list[str]:
    """The `key=value` words for what was chosen in place of `auto`."""
    return _words(_auto_values(setting))


def _auto_values(setting: planning.Setting) -> dict[str, Any]:
    return {name: getattr(setting, name) for name in setting.auto}


def _words(fields: dict[str, Any]) -> list[str]:
    words = []
    for name, value in fields.items():
        if name == "rollout":  # Advice changes nothing else of it.
            words.append(f"grpo.sampling_batch_size={value.batch_size}")
            continue
        if name == "memory_budget" and value and value % GIB == 0:
            value = f"{value // GIB}GiB"
        text = str(value).lower() if isinstance(value, bool) else "null" if value is None else value
        words.append(f"{'sharding' if name in Sharding.model_fields else 'train'}.{name}={text}")
    return words


def size(nbytes: float) -> str:
    return f"{nbytes / GIB:,.1f} GiB" if abs(nbytes) >= GIB else f"{nbytes / 2**20:,.1f} MiB"


def remedy(plan: planning.Plan) -> str:
    """For a plan that does not fit, the smallest change that would."""
    if change := planning.smallest_change(plan):
        return f"It fits with {' '.join(overrides(plan, change))}"
    machine, options = plan.machine, []
    if machine.gpu.cuda and (larger := planning.fewest_gpus(plan, least=machine.gpus + 1)):
        words = " ".join(overrides(plan, larger))
        options.append(f"on {larger.machine.gpus} GPUs{words and ' with '}{words}")
    if offloaded := planning.offloaded(plan):
        host = size(offloaded.node_host_bytes)
        words = " ".join(overrides(plan, offloaded))
        options.append(f"on {machine.gpus}, given {host} of host memory a node, with {words}")
    if options:
        return f"It fits {', or '.join(options)}"
    where = f"up to {max(MOST_GPUS, machine.gpus):,} such GPUs" if machine.gpu.cuda else "this host"
    return f"No setting fits on {where}: lower data.seq_len, or take a smaller model"


def _shortfall(plan: planning.Plan) -> str:
    gpu = plan.machine.gpu
    return (
        f"this recipe is predicted not to fit on {plan.machine.gpus} x {gpu.name}: each needs "
        f"{size(plan.peak_bytes)} and has {size(gpu.memory_bytes)}, {size(-plan.spare_bytes)} too "
        f"little. {remedy(plan)}"
    )


def gpu_shortfall(plan: planning.Plan) -> str | None:
    """What to warn of if the plan does not fit on its GPUs, or cannot be made."""
    return past_limit(plan.setting, plan.machine.gpus) or (None if plan.fits else _shortfall(plan))


def host_shortfall(plan: planning.Plan, available: int) -> str | None:
    """What to warn of if a node with this much host memory has too little for the plan."""
    machine = plan.machine
    needed = plan.node_host_bytes + (0 if machine.gpu.cuda else machine.node_size * plan.peak_bytes)
    if needed <= available:
        return None
    return (
        f"this recipe is predicted not to fit in host memory: a node needs {size(needed)} once it "
        f"saves a checkpoint, and has {size(available)}. Give it more, or shard over more nodes"
    )


def _machine(gpu: str | torch.device, gpus: int, per_node: int) -> planning.Machine:
    if isinstance(gpu, str):
        return planning.Machine(find_gpu(gpu), gpus, per_node)
    # Speed only ranks the remedies, so an unknown device borrows an A100's.
    like = planning.GPUS["a100-80gb"]
    if gpu.type == "cuda":
        found = torch.cuda.get_device_properties(gpu)
        like = planning.recognise(found.name) or like
        # Sharding the model refuses fp8 on a device that lacks it, and names the device.
        entry = dataclasses.replace(
            like, name=found.name, memory_bytes=found.total_memory, has_fp8=True
        )
    else:
        memory = hardware.usable_memory() // per_node
        entry = dataclasses.replace(like, name="CPU rank", memory_bytes=memory, cuda=False)
    return planning.Machine(entry, gpus, per_node)


def local_machine(device: torch.device, ranks: int, ranks_per_node: int) -> planning.Machine:
    """The job's machine, if every rank has a device like this one."""
    return _machine(device, ranks, ranks_per_node)


def timed_plan(
    recipe: Recipe, spec: models.ModelSpec, device: torch.device, ranks: int, ranks_per_node: int
) -> planning.Plan | None:
    """The plan on this process's device, if its speed is known so that the plan's times hold."""
    if device.type != "cuda" or not planning.recognise(torch.cuda.get_device_name(device)):
        return None
    setting = setting_of(recipe, spec)
    machine = _machine(device, ranks, ranks_per_node)
    return None if past_limit(setting, ranks) else planning.Plan(setting, machine)


def fit_warning(
    recipe: Recipe,
    gpu: str | torch.device,
    ranks: int,
    ranks_per_node: int,
    spec: models.ModelSpec | None = None,
) -> str | None:
    """What to warn of if the recipe will not fit on a named GPU, or on this process's device.

    With a device, this host's memory must be enough too.
    Without `spec`, a model that would have to be read from `model.path` gets no warning.
    """
    machine = _machine(gpu, ranks, ranks_per_node)
    if (spec := spec or known_shape(recipe)) is None:
        return None
    # A small run on a CPU should not wait for a plan. 16 bytes are a parameter's training state.
    if not machine.gpu.cuda and 16 * spec.parameters / ranks < machine.gpu.memory_bytes / 4:
        return None
    plan = make_plan(recipe, spec, machine)
    if warning := gpu_shortfall(plan):
        return warning
    return None if isinstance(gpu, str) else host_shortfall(plan, hardware.usable_memory())


def out_of_memory_advice(
    recipe: Recipe,
    gpu: str | torch.device,
    ranks: int,
    ranks_per_node: int,
    spec: models.ModelSpec,
) -> str:
    """The end of the message for an out-of-memory error. It allocates nothing on the device."""
    plan = make_plan(recipe, spec, _machine(gpu, ranks, ranks_per_node))
    if excess := past_limit(plan.setting, ranks):
        return excess
    if not plan.fits:
        return _shortfall(plan)
    memory = plan.machine.gpu.memory_bytes
    less = plan.peak_bytes - int(_RETREAT * plan.tensor_bytes)
    smaller = dataclasses.replace(plan.machine.gpu, memory_bytes=less)
    tight = planning.Plan(plan.setting, dataclasses.replace(plan.machine, gpu=smaller))
    return (
        f"this recipe was predicted to fit, in {size(plan.peak_bytes)} of {size(memory)}, so look "
        f"for another process that holds memory. Or allow it only {size(less)}. {remedy(tight)}"
    )
