"""Turns a recipe's name or file, and its overrides, into a checked `Recipe`."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from yafsdp.errors import UsageError
from yafsdp.launch.recipe.schema import Recipe, Section, section_type
from yafsdp.launch.recipe.text import RecipeText


def _keys(section: type[Section], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        inner = section_type(field.annotation)
        keys += [prefix + name, *(_keys(inner, f"{prefix}{name}.") if inner else [])]
    return keys


def _nearest_key(key: str) -> str:
    """Suggests a key of the same name in another section, or else the closest spelling."""
    keys = _keys(Recipe)
    leaf = key.rpartition(".")[2].lower()
    moved = [known for known in keys if known.rpartition(".")[2] == leaf]
    aliases = {"learning_rate": ["optim.lr"], "batch_size": ["train.global_batch_size"]}
    candidates = moved or aliases.get(leaf, keys)
    return difflib.get_close_matches(key.lower(), candidates, n=1, cutoff=0)[0]


def _explain(error: Any, text: RecipeText) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        problem = f"unknown key; did you mean {_nearest_key(key)}?"
    elif error["type"] == "missing" or error["input"] is None:
        problem = "a value is missing"
    elif error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "model_type":
        problem = f"this is a section of keys, not {error['input']!r:.80}"
    else:
        problem = f"{error['msg'].replace('Input should', 'should')}, not {error['input']!r:.80}"
    return f"{text.place(key)}: {key}: {problem}"


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with the package, by name."""
    folder = Path(__file__).with_name("shipped")
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(path_or_name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Applies a YAML file or shipped recipe to the defaults, and then `key=value` overrides."""
    path = Path(path_or_name).expanduser()
    if not path.exists() or path.is_dir():
        shipped = shipped_recipes()
        if str(path_or_name) not in shipped:
            raise UsageError(
                f"{path_or_name}: no such recipe file; the shipped recipes are {', '.join(shipped)}"
            )
        path = shipped[str(path_or_name)]
    text = RecipeText(path)
    for override in overrides:
        text.override(override)
        # Overriding `model.name` clears `model.path`, and the other way round.
        for given, other in (("name", "path"), ("path", "name")):
            if override.startswith(f"model.{given}=") and text.values["model"][given]:
                text.values["model"].pop(other, None)
    # A section whose keys are all commented out reads as null.
    sections = [key for key, field in Recipe.model_fields.items() if section_type(field.annotation)]
    values = {k: v for k, v in text.values.items() if v is not None or k not in sections}
    try:
        return Recipe.model_validate({"output_dir": f"runs/{path.stem}", "model": {}, **values})
    except pydantic.ValidationError as failure:
        # A misspelt key also causes "missing" errors; the misspelling is the one to show.
        first = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise UsageError(_explain(first, text)) from None
