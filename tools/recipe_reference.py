"""Rewrites the reference at the end of docs/recipes.md from the recipe's types."""

import json
import types
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ByteSize
from pydantic.fields import FieldInfo

from yafsdp.launch.recipe.schema import Recipe, Source
from yafsdp.launch.recipe.section import Section, section_type

PAGE = Path(__file__).resolve().parents[1] / "docs" / "recipes.md"
MARKER = "<!-- The rest is written by `python tools/recipe_reference.py`. -->\n"
_NAMES = {
    bool: "true, false",
    int: "integer",
    float: "number",
    str: "text",
    ByteSize: "bytes",
    dict: "mapping",
    list: "list",
    tuple: "pair",
}


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if section_type(annotation) is Source:
        return "path or list"
    if origin is Union and Literal["auto"] in arguments:
        return f"{_type_name(arguments[0])}, `auto`"
    if origin in (Annotated, Union, types.UnionType):
        return _type_name(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    return _NAMES[origin or annotation]


def _table(prefix: str, fields: dict[str, FieldInfo]) -> str:
    lines = ["| key | type | default | meaning |", "|---|---|---|---|"]
    for name, field in fields.items():
        unset = field.default in (None, [], {}) or name == "output_dir"
        default = "" if unset else f"`{json.dumps(field.default).strip(chr(34))}`"
        kind = _type_name(field.annotation)
        lines.append(f"| `{prefix}{name}` | {kind} | {default} | {field.description} |")
    return "\n".join(lines)


def reference() -> str:
    sections: dict[str, type[Section]] = {
        name: section
        for name, field in Recipe.model_fields.items()
        if (section := section_type(field.annotation))
    }
    top = {name: field for name, field in Recipe.model_fields.items() if name not in sections}
    parts = ["## Keys", _table("", top)]
    for name, section in sections.items():
        description = Recipe.model_fields[name].description or ""
        parts += [f"### {name}", description, _table(f"{name}.", section.model_fields)]
    return "\n" + "\n\n".join(parts) + "\n"


def current_page() -> str:
    return PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER + reference()


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
