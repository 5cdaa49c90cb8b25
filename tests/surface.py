"""Lists the public surface, one promise a line. `python -m tests.surface` pins the new ones."""

import ast
import importlib
import inspect
import json
import re
import typing
from pathlib import Path

import typer.main

from yafsdp.launch.cli import build_app
from yafsdp.launch.recipe.loading import shipped_recipes
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.recipe.section import section_type

ROOT = Path(__file__).parent.parent
PINNED = ROOT / "tests" / "surface.txt"
PACKAGES = ("", ".checkpoint", ".data", ".engine", ".kernels", ".models", ".planning")
# These defaults follow the planner's measurements.
FITTED = {("yafsdp.planning.Machine", name) for name in ("matmul_share", "latency_s")}


def _plain(value):
    """A default as text, without what differs between processes or releases of torch."""
    plain = value is None or isinstance(value, bool | int | float | str | tuple | Path)
    return repr(value) if plain else "..."


def _call(name, function):
    """An argument may be added, if it has a default and moves no other."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return
    required = []
    for position, each in enumerate(each for each in parameters if each.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes {'*' if each.kind is each.VAR_POSITIONAL else '**'}{each.name}"
            continue
        place = "by keyword" if each.kind is each.KEYWORD_ONLY else f"at {position}"
        value = "..." if (name, each.name) in FITTED else _plain(each.default)
        default = "" if each.default is each.empty else f"={value}"
        yield f"{name} takes {each.name}{default} {place}"
        required += [] if default else [each.name]
    yield f"{name} requires ({', '.join(required)})"


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("yafsdp")


def _members(name, cls):
    if issubclass(cls, Exception):
        yield f"{name} is a {next(base for base in cls.__mro__ if not _is_ours(base)).__name__}"
        return
    ours = [base for base in cls.__mro__ if _is_ours(base)]
    if any(base.__dict__.keys() & {"__init__", "__new__"} for base in ours):
        yield from _call(name, cls)
    for member in {key for base in ours for key in vars(base) if not key.startswith("_")}:
        yield f"{name}.{member}"
        if inspect.isroutine(value := getattr(cls, member, None)) and _is_ours(value):
            yield from _call(f"{name}.{member}", value)


def library():
    for package in PACKAGES:
        module = importlib.import_module(f"yafsdp{package}")
        for key in module.__all__:
            name, value = f"yafsdp{package}.{key}", getattr(module, key)
            yield name
            if package == ".engine" and key in importlib.import_module("yafsdp").__all__:
                continue  # It is the same object as `yafsdp`'s.
            if _is_ours(value) and callable(value):
                yield from (_members if inspect.isclass(value) else _call)(name, value)


def commands():
    for name, command in typer.main.get_command(build_app()).commands.items():
        for position, option in enumerate(command.params):
            if option.param_type_name == "argument":
                yield f"yafsdp {name} takes {option.name} at {position}"
                continue
            for flag in (*option.opts, *option.secondary_opts):
                yield f"yafsdp {name} {flag}, by default {_plain(option.default)}"


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


def recipe_keys(section=Recipe, prefix=""):
    for name, field in section.model_fields.items():
        key = f"recipe key {prefix}{name}"
        if inner := section_type(field.annotation):
            yield key
            yield from recipe_keys(inner, f"{prefix}{name}.")
        else:
            yield key if field.is_required() else f"{key}, by default {json.dumps(field.default)}"
            yield from (f"{key} may be {choice}" for choice in _choices(field.annotation))


def scripts():
    """The scripts that the docs name, with the flags that they give to argparse."""
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    for name in set(re.findall(r"\b(?:tools|examples)/\w+\.(?:py|sh|sbatch)\b", pages)):
        text = (ROOT / name).read_text()
        if name.endswith(".py") and "__main__" not in text:
            continue
        yield f"script {name}"
        for node in ast.walk(ast.parse(text if name.endswith(".py") else "")):
            if isinstance(node, ast.Call) and re.search(
                r"\badd(_argument)?$", ast.unparse(node.func)
            ):
                flags = [getattr(argument, "value", "") for argument in node.args]
                yield from (f"script {name} {flag}" for flag in flags if str(flag).startswith("--"))


def surface():
    recipes = (f"recipe {name}" for name in shipped_recipes())
    return {*library(), *commands(), *recipe_keys(), *recipes, *scripts()}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
