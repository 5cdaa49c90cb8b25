"""Turns a recipe's name or file, and its overrides, into a checked `Recipe`."""

import difflib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from yafsdp import paths, plugins
from yafsdp.errors import UsageError
from yafsdp.launch.recipe.schema import ALTERNATIVES, STORED, Recipe
from yafsdp.launch.recipe.section import MAX_BATCH, Section, section_type
from yafsdp.launch.recipe.text import RecipeText
from yafsdp.training.credentials import without_password
from yafsdp.training.objectives import objective_class, objective_names

# What other trainers call our keys.
_OTHER_TRAINERS = {
    "batch_size": "train.global_batch_size",
    "dataset": "data.path",
    "eval_steps": "train.eval_every",
    "learning_rate": "optim.lr",
    "logging_steps": "train.log_every",
    "max_epochs": "train.epochs",
    "max_length": "data.seq_len",
    "max_steps": "train.steps",
    "max_completion_length": "grpo.max_new_tokens",
    "num_generations": "grpo.group_size",
    "num_iterations": "grpo.updates",
    "num_train_epochs": "train.epochs",
    "optimizer": "optim",
    "per_device_train_batch_size": "train.micro_batch_size",
    "reward_funcs": "grpo.rewards",
    "save_every": "checkpoint.every",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
}


def _keys(section: type[Section], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        inner = section_type(field.annotation)
        keys += [prefix + name, *(_keys(inner, f"{prefix}{name}.") if inner else [])]
    return keys


def _advice(key: str) -> str:
    """Names a key that is really near, or else the keys of the section."""
    keys, (section, _, leaf) = _keys(Recipe), key.lower().rpartition(".")
    siblings = {known.rpartition(".")[2]: known for known in keys if _parent(known) == section}
    moved = [known for known in keys if known.rpartition(".")[2] == leaf]
    spelt = difflib.get_close_matches(leaf, siblings, n=1, cutoff=0.8)
    near = _OTHER_TRAINERS.get(leaf, "").split() or [siblings[name] for name in spelt] or moved
    if near:
        return f"did you mean {' or '.join(near[:2])}?"
    return f"{section or 'a recipe'} has the keys {', '.join(siblings)}"


def _parent(key: str) -> str:
    return key.rpartition(".")[0]


def _explain(error: Any, text: RecipeText) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        problem = f"unknown key; {_advice(key)}"
    elif error["type"] == "missing" or error["input"] is None:
        problem = "a value is missing"
    elif error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "model_type":
        problem = f"this is a section of keys, not {error['input']!r:.80}"
    else:
        problem = f"{error['msg'].replace('Input should', 'should')}, not {error['input']!r:.80}"
        problem += ". For one of your own, give its file with --plugin" * (key == "objective")
    return f"{text.place(key)}: {key}: {problem}"


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with the package, by name."""
    folder = Path(__file__).with_name("shipped")
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(path_or_name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Applies a YAML file or shipped recipe to the defaults, and then `key=value` overrides."""
    path = Path(path_or_name).expanduser()
    if not paths.exists(path) or paths.is_dir(path):
        shipped = shipped_recipes()
        if str(path_or_name) not in shipped:
            raise UsageError(
                f"{path_or_name}: no such recipe file; the shipped recipes are {', '.join(shipped)}"
            )
        path = shipped[str(path_or_name)]
    text = RecipeText(path)
    _apply(text, overrides)
    return _checked(text, {"output_dir": f"runs/{path.stem}", "model": {}})


def recipe_of_model(key: str, model: str, overrides: Sequence[str] = ()) -> Recipe:
    """The defaults and `overrides`, with `model` as `model.name` or `model.path`."""
    text = RecipeText(Path("command line"), "{}")
    _apply(text, [f"model.{key}={json.dumps(model, ensure_ascii=False)}", *overrides])
    return _checked(text, {})


def recipe_from_text(content: str, overrides: Sequence[str]) -> Recipe:
    """A checkpoint's recipe with `overrides`, checked as a new one is."""
    text = RecipeText(Path("the run's recipe"), content)
    _apply(text, overrides)
    return _checked(text, {})


def stored_recipe(content: str) -> Recipe:
    """The recipe that a checkpoint holds. Keys that were added since then have their defaults."""
    return _checked(RecipeText(Path("a checkpoint's recipe"), content), {}, STORED)


def _apply(text: RecipeText, overrides: Sequence[str]) -> None:
    """An override of one of two alternative keys clears the file's value of the other."""
    for override in overrides:
        text.override(override)
    for name, *pair in (("model", "name", "path"), *ALTERNATIVES):
        section = text.values.get(name)
        if not isinstance(section, dict):
            continue
        given = [key for key in pair if section.get(key) is not None]
        last = max(given, key=lambda key: text.override_number(f"{name}.{key}"), default="")
        if len({text.override_number(f"{name}.{key}") for key in given}) == len(given) > 0:
            section.pop(next(key for key in pair if key != last), None)
        elif len(given) == 2 and name != "model":  # The schema has more to say about the model.
            keys = " or ".join(f"{name}.{key}" for key in pair)
            raise UsageError(f"{text.place(f'{name}.{last}')}: give {keys}, not both")


def _checked(text: RecipeText, defaults: dict[str, Any], context: str | None = None) -> Recipe:
    # A section whose keys are all commented out reads as null.
    sections = [key for key, field in Recipe.model_fields.items() if section_type(field.annotation)]
    values = {k: v for k, v in text.values.items() if v is not None or k not in sections}
    try:
        recipe = Recipe.model_validate(defaults | values, context=context)
    except pydantic.ValidationError as failure:
        # A misspelt key also causes "missing" errors; the misspelling is the one to show.
        first = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise UsageError(without_password(_explain(first, text))) from None
    if recipe.checkpoint.keep_best and not recipe.evaluates:
        raise UsageError(
            f"{text.place('checkpoint.keep_best')}: checkpoint.keep_best needs held-out data; "
            "set data.eval_path or data.eval_fraction"
        )
    if recipe.is_online and context != STORED:
        _check_online(recipe, text)
    if recipe.objective in plugins.OBJECTIVES and context != STORED:
        _check_variant(recipe.objective, *plugins.OBJECTIVES[recipe.objective])
    return recipe


def _check_variant(name: str, methods: type, like: str) -> None:
    """Refuses a plugin's objective whose methods would never be called."""
    start = f"--plugin: the objective {name}, which is like {like},"
    if name in objective_names() and name != like:
        raise UsageError(f"{start} has the name of another built-in one; rename it")
    _, base = objective_class(name).__bases__
    own = {key for key in dir(methods) if not key.startswith("_")}
    own |= {"__init__", "__call__"} & vars(methods).keys()
    usual = " or ".join(key for key in ("sums", "advantages") if hasattr(base, key))
    if not own & set(dir(base)) or ("advantages" in own and not hasattr(base, "advantages")):
        raise UsageError(f"{start} can replace {usual}, but has {', '.join(sorted(own)) or 'none'}")


def _check_online(recipe: Recipe, text: RecipeText) -> None:
    new, seq_len = recipe.grpo.max_new_tokens, recipe.data.seq_len
    faults = {
        "grpo.max_new_tokens": (
            new >= seq_len,
            f"an answer of {new:,} tokens leaves no room for a prompt in data.seq_len "
            f"({seq_len:,}); lower the one or raise the other",
        ),
        "train.global_batch_size": (
            recipe.train.global_batch_size * recipe.grpo.group_size > MAX_BATCH,
            f"with grpo.group_size, a step would have over {MAX_BATCH:,} answers",
        ),
        "train.precision": (
            recipe.train.precision == "fp8",
            "fp8 scales activations by their batch, so grpo's sampler and loss would disagree; "
            "use bf16",
        ),
    }
    for key, (found, problem) in faults.items():
        if found:
            raise UsageError(f"{text.place(key)}: {key}: {problem}")
