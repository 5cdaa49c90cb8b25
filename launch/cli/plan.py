"""`yafsdp plan`."""

import dataclasses
import gc
import importlib
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from yafsdp.errors import UsageError
from yafsdp.launch.cli.arguments import OverridesArgument, PluginOption
from yafsdp.plugins import load_plugins

if TYPE_CHECKING:
    from yafsdp.launch.recipe.schema import Recipe
    from yafsdp.planning import Gpu, Plan

_MOST_GPUS = 2**17


def _hardware(meaning: str) -> Any:
    return Option(help=meaning, rich_help_panel="Another GPU or network: replace --gpu's figures")


def command(
    recipe: Annotated[
        str,
        Argument(
            metavar="RECIPE",
            help="A YAML file or a shipped name; or a preset, a model's folder or a hub id.",
        ),
    ],
    overrides: OverridesArgument = None,
    *,
    gpus: Annotated[
        int | None, Option(min=1, max=_MOST_GPUS, help="Default: the fewest that fit.")
    ] = None,
    gpu: Annotated[str, Option(help="a100-40gb, a100-80gb, h100, h200 or b200.")] = "a100-80gb",
    gpus_per_node: Annotated[int, Option(min=1, max=1024, help="GPUs that share a node.")] = 8,
    price: Annotated[float | None, Option(help="Of one GPU for one hour.")] = None,
    tune: Annotated[bool, Option("--tune", help="Find the fastest setting that fits.")] = False,
    scaling: Annotated[
        bool, Option("--scaling", help="Add the throughput from one node to 4,096 GPUs.")
    ] = False,
    plot: Annotated[Path | None, Option(help="Draw --scaling into this PNG or SVG file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    memory_gib: Annotated[float | None, _hardware("A GPU's memory.")] = None,
    tflops: Annotated[float | None, _hardware("Its dense bf16 peak.")] = None,
    memory_gb_s: Annotated[float | None, _hardware("Its memory bandwidth.")] = None,
    link_gb_s: Annotated[float | None, _hardware("To the node's other GPUs, one way.")] = None,
    network_gbit: Annotated[float | None, _hardware("Gbit/s out of each node.")] = None,
    plugin: PluginOption = None,
) -> None:
    """Predict a recipe's memory, step time and cost, with no GPU and no data."""
    numbers = {
        "--memory-gib": memory_gib,
        "--tflops": tflops,
        "--memory-gb-s": memory_gb_s,
        "--link-gb-s": link_gb_s,
        "--network-gbit": network_gbit,
        "--price": price or None,  # A price may be 0.
    }
    for flag, number in numbers.items():
        if number is not None and not 1e-3 <= number <= 1e9:
            raise UsageError(f"{flag}: should be a number from 0.001 to 1e9, not {number:g}")
    load_plugins(plugin)
    loaded = _recipe_or_model(recipe, overrides or [])
    if gpus:
        _check_nodes(gpus, gpus_per_node)

    _load_torch()
    from yafsdp import planning
    from yafsdp.launch.cli import plan_report
    from yafsdp.launch.recipe import review, specs
    from yafsdp.launch.run import plans

    node_size = min(gpus or gpus_per_node, gpus_per_node)
    entry = _altered(plans.find_gpu(gpu), numbers, node_size)
    spec = plans.known_shape(loaded) or specs.model_spec(loaded)
    if gpus:
        loaded.check_ranks(gpus, specs.divisible_heads(loaded, spec))
    specs.check_model(loaded, spec)
    count = gpus or math.lcm(node_size, loaded.sharding.context_size)
    base = plans.make_plan(loaded, spec, planning.Machine(entry, count, gpus_per_node))
    if excess := plans.past_limit(base.setting, gpus or 1):
        raise UsageError(excess)
    result, text = _answer(base, loaded.train.steps, price, search=gpus is None, tune=tune)
    if scaling or plot:
        points = planning.scaling(base, tuned=tune)
        result["scaling"] = [_changed(base, point, loaded.train.steps, price) for point in points]
        text.append(plan_report.scaling_table(base, points))
        if plot:
            plan_report.write_plot(plot, Path(recipe).name.removesuffix(".yaml"), points)
    if loaded.train.epochs:
        steps = f"{loaded.train.steps:,}"
        result["notes"].append(
            f"a plan reads no data, so it counts {steps} steps, not train.epochs"
        )
    result["notes"] += [line for line in review.idle_settings(loaded) if "recompute" in line]
    text += [f"Note: {note}." for note in result["notes"]]
    print(json.dumps(result, indent=1) if as_json else "\n\n".join(text))


def _recipe_or_model(name: str, overrides: list[str]) -> "Recipe":
    from yafsdp.launch.recipe.loading import load_recipe, recipe_of_model, shipped_recipes

    path = Path(name).expanduser()
    if path.name == "config.json":
        return recipe_of_model("path", str(path.parent), overrides)
    if path.is_file() or name in shipped_recipes() or path.suffix.lower() in (".yaml", ".yml"):
        return load_recipe(name, overrides)
    if path.is_dir() or "/" in name:
        return recipe_of_model("path", name, overrides)
    _load_torch()
    from yafsdp.models import PRESETS

    if name.lower() not in PRESETS:
        raise UsageError(
            f"{name}: no such recipe file or model; the shipped recipes are "
            f"{', '.join(shipped_recipes())}, and the presets {', '.join(PRESETS)}. For a hub id "
            "with no owner, give a recipe and model.path"
        )
    return recipe_of_model("name", name.lower(), overrides)


def _load_torch() -> None:
    """Most of a plan's time goes on imports, which make millions of objects and no garbage."""
    gc.disable()
    for name in ("torch._dynamo", "yafsdp.planning"):  # Fake tensors import the compiler.
        importlib.import_module(name)
    gc.enable()


def _check_nodes(gpus: int, per_node: int) -> None:
    if gpus > per_node and gpus % per_node:
        raise UsageError(
            f"--gpus: {gpus} do not fill nodes of {per_node}; use a multiple, such as "
            f"{-(-gpus // per_node) * per_node}, or another --gpus-per-node"
        )


def _altered(gpu: "Gpu", numbers: dict[str, float | None], node_size: int) -> "Gpu":
    from yafsdp.planning.machine import GBIT, GIB

    units = {
        "memory_bytes": ("--memory-gib", GIB),
        "bf16_flops": ("--tflops", 1e12),
        "fp32_flops": ("--tflops", 1e12 * gpu.fp32_flops / gpu.bf16_flops),
        "memory_bandwidth": ("--memory-gb-s", 1e9),
        "link_bandwidth": ("--link-gb-s", 1e9),
        "network_bandwidth": ("--network-gbit", GBIT / node_size),
    }
    fields: dict[str, Any] = {
        name: round(number * unit)
        for name, (flag, unit) in units.items()
        if (number := numbers[flag])
    }
    return dataclasses.replace(gpu, name=f"{gpu.name} (altered)", **fields) if fields else gpu


def _changed(base: "Plan", plan: "Plan", steps: int, price: float | None) -> dict[str, Any]:
    from yafsdp.launch.cli import plan_report
    from yafsdp.launch.run import plans

    return {**plan_report.figures(plan, steps, price), "overrides": plans.overrides(base, plan)}


def _answer(
    base: "Plan", steps: int, price: float | None, *, search: bool, tune: bool
) -> tuple[dict[str, Any], list[str]]:
    """The JSON and the paragraphs for the plan that was asked for, with what would improve it."""
    from yafsdp import planning
    from yafsdp.launch.cli import plan_report
    from yafsdp.launch.run import plans

    fewest = planning.fewest_gpus(base) if search or tune else None
    start = fewest if search and fewest else base
    plan = (planning.tune(start) if tune else None) or start
    result = _changed(base, plan, steps, price)
    text, words = [plan_report.describe(plan, steps, price)], " ".join(result["overrides"])
    if not plan.fits:
        result["advice"] = plans.remedy(plan)
        text.append(result["advice"])
    elif tune and words:
        was = f"takes {base.step_s:,.2f} s a step" if base.fits else "does not fit"
        before = "" if search else f" (as given, the recipe {was})"
        text.append(f"The fastest setting that fits, shown above{before}:\n  {words}")
    elif tune:
        text.append("No setting is faster than the recipe's own by 1% or more.")
    if search or tune:
        result["fewest_gpus"] = fewest and _changed(base, fewest, steps, price)
    if fewest:
        words = " ".join(plans.overrides(base, fewest))
        text.append(f"The fewest GPUs that fit: {fewest.machine.gpus}{words and ', with '}{words}")
    result["notes"] = plan_report.notes(plan)
    return result, text
