"""Merges a user's entries into the contents of a config.json.

Note [Two spellings of rope]
transformers 4 writes `rope_theta` beside `rope_scaling`, and version 5 writes both into
`rope_parameters`. In a config that mixes them one hides the other, so entries in either spelling
are rewritten in the config's own.
"""

from collections.abc import Mapping
from typing import Any

from yafsdp.models.errors import ModelError

# The entries that each type of scaling reads.
SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "longrope": (
        "factor",
        "attention_factor",
        "short_factor",
        "long_factor",
        "original_max_position_embeddings",
    ),
    "yarn": (
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "original_max_position_embeddings",
    ),
}
TYPE_KEYS = ("rope_type", "type")
# These hold under any scaling. Version 4 writes them at the top of the config.
BASE_KEYS = ("rope_theta", "partial_rotary_factor")
ROPE_TABLES = ("rope_parameters", "rope_scaling")
ROPE_KEYS = (*ROPE_TABLES, *BASE_KEYS)
_SCALING = {*TYPE_KEYS, *(key for keys in SCALING_KEYS.values() for key in keys)}


def merged(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`config` with `overrides`. A section such as `text_config` is merged, and not replaced."""
    result = dict(config)
    for key, value in overrides.items():
        if not isinstance(key, str):
            raise ModelError(f"a config's keys are names, and {key!r} is none")
        if key.endswith("_config") and isinstance(value, dict):
            section = config.get(key)
            result[key] = merged(section if isinstance(section, dict) else {}, value)
        elif key not in ROPE_KEYS:
            result[key] = value
    asked = asked_rope(overrides)
    if not any(config.get(key) for key in ROPE_KEYS) and not overrides.keys() >= {*ROPE_TABLES}:
        return result | {key: overrides[key] for key in ROPE_KEYS if key in overrides}
    if nulls := [key for key in BASE_KEYS if overrides.get(key, 0) is None]:
        raise ModelError(f"{nulls[0]} must be a number, not null")
    return _with_rope(result, asked) if asked else result


def asked_rope(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The rope entries of `overrides` as one table, in which null is the default scaling."""
    tables = [overrides[key] for key in ROPE_TABLES if overrides.get(key) is not None]
    if not all(isinstance(table, dict) for table in tables):
        raise ModelError(f"rope_scaling and rope_parameters must be mappings, not {tables[-1]!r}")
    if not any(tables) and any(key in overrides for key in ROPE_TABLES):
        tables = [{"rope_type": "default"}]
    tables.append({key: overrides[key] for key in BASE_KEYS if overrides.get(key) is not None})
    asked: dict[str, Any] = {}
    for key, value in (entry for table in tables for entry in table.items()):
        names = TYPE_KEYS if key in TYPE_KEYS else (key,)
        if other := [asked[name] for name in names if asked.get(name, value) != value]:
            raise ModelError(f"{names[0]} is given as both {other[0]!r} and {value!r}")
        asked[key] = value
    return asked


def is_per_layer(rope: Mapping[str, Any]) -> bool:
    """Whether the table holds one table for each type of layer, as Gemma 3's does."""
    return any(isinstance(value, dict) for value in rope.values())


def per_layer(asked: Mapping[str, Any], rope: Mapping[str, Any]) -> Mapping[str, Any]:
    """`asked` in the form of `rope`. As in transformers, scaling alone means full attention."""
    if is_per_layer(asked) or not is_per_layer(rope):
        return asked
    if "full_attention" not in rope or any(key in asked for key in BASE_KEYS):
        raise ModelError(
            f"this model has a rope for each of {', '.join(rope)}; say which, as in "
            f"rope_parameters.{next(iter(rope))}.{next(iter(asked))}"
        )
    return {"full_attention": asked}


def _updated(rope: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """A table that names a type replaces the old scaling, and any other changes single entries."""
    new_scaling = any(key in asked for key in TYPE_KEYS)
    result = {key: value for key, value in rope.items() if not (new_scaling and key in _SCALING)}
    for key, value in asked.items():
        result[key] = _updated(rope.get(key) or {}, value) if isinstance(value, dict) else value
    return result


def _with_rope(config: dict[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """See Note [Two spellings of rope]."""
    new, old = (config.get(key) or {} for key in ROPE_TABLES)
    if not (isinstance(new, dict) and isinstance(old, dict)):
        raise ModelError("rope_scaling and rope_parameters must be mappings")
    if is_per_layer(new) or is_per_layer(asked):
        if old:
            new = _updated(new, {"full_attention": old})
        config.pop("rope_scaling", None)
        return config | {"rope_parameters": _updated(new, per_layer(asked, new))}
    rope = _updated(old or new, asked)
    if new:
        config.pop("rope_scaling", None)
        repeated = {key: rope[key] for key in BASE_KEYS if key in config and key in rope}
        return config | repeated | {"rope_parameters": rope}
    config |= {key: rope.pop(key) for key in BASE_KEYS if key in rope}
    if rope in ({}, {"rope_type": "default"}):
        return config | {"rope_scaling": None} if old else config
    return config | {"rope_scaling": rope}
