"""Compares recipes, and finds settings that have no effect."""

import json
from collections.abc import Mapping
from typing import Any

from yafsdp import plugins
from yafsdp.launch.recipe.schema import BUILT_IN, Recipe
from yafsdp.launch.recipe.section import Section


def flat_values(recipe: Recipe) -> dict[str, Any]:
    """The recipe's values by their dotted keys, as JSON has them, and with no password."""
    flat: dict[str, Any] = {}
    for name, value in recipe.shareable().model_dump(mode="json").items():
        section = value if isinstance(value, dict) else {}
        flat |= {f"{name}.{key}": inner for key, inner in section.items()} or {name: value}
    return flat


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    names = (name for name in {**before, **now} if before.get(name) != now.get(name))
    return [
        f"{name} was {shown(before.get(name))} and is now {shown(now.get(name))}" for name in names
    ]


def changed_code(meta: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """The rewards and the objective that a checkpoint had from another file, or another version."""
    before, now = meta.get("code", {}), recipe.code_origins()
    return differences(before, before | {name: now[name] for name in before if name in now})


def shown(value: Any) -> str:
    return f"{json.dumps(value):.200}"


def idle_settings(recipe: Recipe) -> list[str]:
    """A sentence for each key that differs from its default, and that another key overrules."""
    data, optim, mode = recipe.data, recipe.optim, recipe.sharding.mode
    schedule = f"optim.schedule is {optim.schedule}"
    conditions = {
        "dpo.beta": (recipe.builtin_objective != "dpo", f"objective is {recipe.objective}"),
        **_idle_in_grpo(recipe),
        "train.eval_every": (not recipe.evaluates, "there is no held-out data"),
        "train.recompute_mode": (not recipe.train.recompute_layers, "train.recompute_layers is 0"),
        "optim.decay_ratio": (optim.schedule != "wsd", schedule),
        "optim.min_lr_ratio": (optim.schedule == "constant", schedule),
        "optim.decay_steps": (optim.schedule == "constant" and not optim.warmup_ratio, schedule),
        "sharding.group_size": (mode not in ("hybrid", "hpz"), f"sharding.mode is {mode}"),
        "lora.dropout": (
            not recipe.objective_class.allows_dropout(),
            "this objective has no dropout",
        ),
        "checkpoint.keep_best": (
            not (recipe.train.eval_every or recipe.checkpoint.every),
            "train.eval_every is 0, and only the last step is evaluated",
        ),
        "tracking.uri": (not recipe.tracking.enabled, "tracking.enabled is false"),
        "tracking.experiment": (not recipe.tracking.enabled, "tracking.enabled is false"),
    }
    lines = [
        f"{key} has no effect, as {reason}"
        for key, (idle, reason) in conditions.items()
        if idle and _is_set(recipe, key)
    ]
    if plugins.loaded_files() and set(recipe.code_origins().values()) == {BUILT_IN}:
        lines.append("--plugin: the recipe names none of its rewards or objectives")
    if data.chat_template and recipe.objective_class.layout.packed:
        lines.append("data.chat_template has no effect on pre-training")
    if optim.warmup_steps > recipe.train.steps:
        lines.append(
            f"optim.lr is never reached, as optim.warmup_steps ({optim.warmup_steps:,}) exceeds "
            f"the run's {recipe.train.steps:,} steps"
        )
    return lines


def _idle_in_grpo(recipe: Recipe) -> dict[str, tuple[bool, str]]:
    grpo = recipe.grpo
    if not recipe.is_online:
        reason = f"objective is {recipe.objective}"
        return {f"grpo.{key}": (True, reason) for key in type(grpo).model_fields}
    one_update = grpo.updates == 1, "grpo.updates is 1, and so every ratio is 1"
    return {
        "grpo.pattern": ("pattern" not in grpo.rewards, "grpo.rewards does not name `pattern`"),
        "grpo.clip_low": one_update,
        "grpo.clip_high": one_update,
    }


def _is_set(recipe: Recipe, key: str) -> bool:
    name, _, leaf = key.partition(".")
    section: Section | None = getattr(recipe, name)
    return bool(section and getattr(section, leaf) != type(section).model_fields[leaf].default)
