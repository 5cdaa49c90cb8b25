"""A plan as JSON, as text and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yafsdp.errors import UsageError
from yafsdp.launch.run import plans
from yafsdp.launch.run.plans import size
from yafsdp.planning import Plan, Setting
from yafsdp.planning.stand_ins import has_flash_attn
from yafsdp.training.objectives import objective_class

_BAR_WIDTH = 24
_PARTS = {
    "shards": "weights, and gradients held at the peak",
    "optimizer": "AdamW's moments, or Muon's",
    "buffers": "for gathers and reductions",
    "activations": "",
    "logits": "the head and the loss",
    "reserve": "CUDA, NCCL and the allocator",
}
_HOST_PARTS = {
    "offloaded": "shards and the optimizer's moments",
    "snapshot": "of the weights and moments, for checkpoints",
    "rounding": "of pinned blocks, up to a power of two",
}


def figures(plan: Plan, steps: int, price: float | None) -> dict[str, Any]:
    machine, hours = plan.machine, steps * plan.step_s / 3600
    return {
        "predicted": True,
        "estimated": plan.estimated,
        "gpu": machine.gpu.name,
        "gpus": machine.gpus,
        "gpus_per_node": machine.node_size,
        "parameters": plan.setting.model.parameters,
        "trained_parameters": plan.trained_parameters,
        "memory": plan.memory._asdict(),
        "tensor_bytes": plan.tensor_bytes,
        "peak_bytes": plan.peak_bytes,
        "gpu_bytes": machine.gpu.memory_bytes,
        "spare_bytes": plan.spare_bytes,
        "host_bytes": plan.host_bytes,
        "host_memory": plan.host_memory._asdict(),
        "node_host_bytes": plan.node_host_bytes,
        "fits": plan.fits,
        **({"sampling": _sampling(plan)} if plan.sampling_memory else {}),
        "step_s": plan.step_s,
        "compute_s": plan.time.compute_s,
        "exposed_communication_s": plan.time.exposed_s,
        "tokens_per_step": plan.setting.tokens_per_step,
        "tokens_per_s": plan.tokens_per_s,
        "mfu": plan.mfu,
        "palm_mfu": _palm_mfu(plan),
        "steps": steps,
        "days": hours / 24,
        "gpu_hours": hours * machine.gpus,
        "cost": None if price is None else hours * machine.gpus * price,
    }


def _sampling(plan: Plan) -> dict[str, Any]:
    assert plan.sampling_memory
    totals = {"peak_bytes": plan.sampling_peak_bytes, "seconds": sum(plan.sampling_time)}
    return plan.sampling_memory._asdict() | totals


def _palm_mfu(plan: Plan) -> float:
    """With every key counted for every query, as most published figures have it."""
    setting, peak = plan.setting, plan.machine.gpus * plan.machine.gpu.bf16_flops
    return plan.tokens_per_s * setting.bf16_flops_per_token(setting.seq_len, causal=False) / peak


def notes(plan: Plan) -> list[str]:
    """Where a plan is a bound or an estimate."""
    setting, found = plan.setting, []
    if setting.rollout:
        found.append(
            "every answer counts as grpo.max_new_tokens long, and as trained on with a prompt of "
            "its own that fills data.seq_len; a run takes less time, unless its rewards are slow"
        )
    elif not objective_class(setting.objective).layout.packed:
        found.append(
            "every example counts as data.seq_len tokens long; shorter ones take less time"
        )
    if plan.estimated:
        found.append(
            "this model's code cannot run on fake tensors, so its activations, logits and compute "
            "are only an estimate, from a LLaMA of the same size"
        )
    if _needs_flash_attn(setting):
        found.append(
            "this model caps its attention logits, so without flash-attn it holds all their "
            "scores; if the run will have flash-attn, plan with model.attention=flash"
        )
    if setting.auto:
        words = " ".join(plans.auto_words(setting))
        found.append(f"this plan has {words} for auto; a run chooses for the GPU that it finds")
    if setting.fp8:
        found.append("fp8 matmuls are assumed to reach the same share of their peak as bf16 ones")
    return found


def _needs_flash_attn(setting: Setting) -> bool:
    if setting.model.llama or not setting.fused or has_flash_attn(setting.attention):
        return False
    from yafsdp.models.hf.config import parse
    from yafsdp.models.hf.wrapper import PACKED_MODEL_TYPES

    parsed = parse(setting.model.hf_config)
    capped = vars(parsed.get_text_config()).get("attn_logit_softcapping")
    return bool(capped) and parsed.model_type in PACKED_MODEL_TYPES


def _seconds(value: float) -> str:
    return f"{value:,.2f} s" if value >= 0.1 else f"{1e3 * value:.1f} ms"


def _duration(days: float) -> str:
    for unit, per_day in (("days", 1), ("hours", 24), ("minutes", 1440)):
        if days * per_day >= 1:
            return f"{days * per_day:,.1f} {unit}"
    return f"{days * 86400:.1f} seconds"


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def _sampling_rows(plan: Plan) -> list[tuple[str, str, str]]:
    """Sampling and training take turns, so the total is the larger of the two."""
    if (memory := plan.sampling_memory) is None:
        return []
    weights = f"{size(memory.weights)} of whole weights" if memory.gathered else "a gather a token"
    return [
        ("to train", size(sum(plan.memory)), "the sum of these"),
        ("to sample", size(plan.sampling_peak_bytes), f"{size(memory.cache)} of cache, {weights}"),
    ]


def describe(plan: Plan, steps: int, price: float | None) -> str:
    setting, machine, shown = plan.setting, plan.machine, figures(plan, steps, price)
    count, micro, _ = setting.micro_batches(machine.gpus)
    adapters = f" and {plan.trained_parameters:,} in adapters" if setting.lora else ""
    if setting.lora and setting.lora.base_precision == "nf4":
        adapters = f" in nf4{adapters}"
    spare = size(abs(plan.spare_bytes))
    verdict = f"fits, with {spare} to spare" if plan.fits else f"DOES NOT FIT, by {spare}"
    memory = [(name, size(nbytes), _PARTS[name]) for name, nbytes in shown["memory"].items()]
    memory += _sampling_rows(plan)
    memory += [("total", size(plan.peak_bytes), f"of {size(machine.gpu.memory_bytes)}: {verdict}")]
    host = [(name, size(n), _HOST_PARTS[name]) for name, n in shown["host_memory"].items() if n]
    host += [("total", size(plan.node_host_bytes), "besides the processes' own")]
    sampling_s = sum(plan.sampling_time)
    time = [
        ("compute", _seconds(plan.time.compute_s), ""),
        ("communication", _seconds(plan.time.exposed_s), "that compute does not hide"),
        *([("sampling", _seconds(sampling_s), "of these two")] if sampling_s else []),
        ("step", _seconds(plan.step_s), f"{plan.tokens_per_s:,.0f} tokens/s"),
        (
            "MFU",
            f"{plan.mfu:.1%}",
            f"with causal attention; {shown['palm_mfu']:.1%} as PaLM counts",
        ),
        (f"{steps:,} steps", _duration(shown["days"]), f"{_amount(shown['gpu_hours'])} GPU-hours"),
    ]
    if price is not None:
        time += [("cost", _amount(shown["cost"]), f"at {price:g} a GPU-hour")]
    precision = "fp8" if setting.fp8 else str(setting.dtype).removeprefix("torch.")
    selective = setting.recompute_layers and setting.recompute_mode == "selective"
    recomputed = (
        f"{setting.recompute_layers} layers recomputed{' selectively' if selective else ''}"
    )
    sharing = f"on each {setting.context_size} GPUs" if setting.context_size > 1 else "a GPU"
    lines = [
        f"{setting.objective}: {setting.model.parameters:,} parameters{adapters} on "
        f"{machine.gpus} x {machine.gpu.name}, {machine.node_size} a node",
        f"{precision}, {setting.mode} sharding, {recomputed}; {setting.tokens_per_step:,} tokens "
        f"a step, as {count} x {micro} samples {sharing}",
    ]
    tables = {"memory per GPU": memory, "host memory per node": host, "time": time}
    for title, rows in tables.items():
        lines += ["", f"Predicted {title}"]
        lines += [f"  {a:<15}{b:>13}  {c}".rstrip() for a, b, c in rows]
    return "\n".join(lines)


def scaling_table(base: Plan, points: Sequence[Plan]) -> str:
    fastest = max((point.tokens_per_s for point in points if point.fits), default=1)
    lines = ["Predicted throughput, and MFU with causal attention"]
    lines += [f"{'GPUs':>7}{'tokens/s':>14}{'MFU':>7}"]
    for point in points:
        row = f"{point.machine.gpus:>7,}"
        if not point.fits:
            lines.append(f"{row}{'does not fit':>14}")
            continue
        bar = "#" * max(1, round(_BAR_WIDTH * point.tokens_per_s / fastest))
        row += f"{point.tokens_per_s:>14,.0f}{point.mfu:>7.1%}  {bar:<{_BAR_WIDTH}}"
        lines.append(f"{row}  {' '.join(plans.overrides(base, point))}".rstrip())
    return "\n".join(lines)


def write_plot(path: Path, title: str, points: Sequence[Plan]) -> None:
    """Throughput against GPUs, beside what it would be if communication were free."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--plot needs matplotlib: pip install matplotlib") from None

    if not (fitting := [point for point in points if point.fits]):
        raise UsageError("--plot: the recipe fits on no number of these GPUs")
    gpus = [point.machine.gpus for point in fitting]
    ideal = [point.setting.tokens_per_step / point.time.compute_s for point in fitting]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.loglog(gpus, ideal, "--", color="silver", label="with no exposed communication")
    axes.loglog(gpus, [point.tokens_per_s for point in fitting], "o-", label="predicted")
    axes.set_xticks(gpus, [f"{count:,}" for count in gpus])
    axes.set_xticks([], minor=True)
    axes.set(title=f"{title}: predicted, not measured", ylabel="tokens/s")
    axes.set_xlabel(f"GPUs ({points[0].machine.gpu.name})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:  # ValueError: a suffix that names no format
        raise UsageError(f"--plot: cannot write {path}: {error}") from None
