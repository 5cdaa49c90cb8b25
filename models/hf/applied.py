"""Checks a user's config entries against the config and the model that transformers makes.

transformers accepts any key, and lets some keys overrule others, without a word.
"""

import contextlib
import difflib
import functools
import importlib.util
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from yafsdp.models import overrides
from yafsdp.models.errors import ModelError
from yafsdp.models.hf.config import as_read, parse, skeleton

# These say where a config came from. They change nothing, and nobody expects them to.
_LABELS = ("model_type", "architectures", "transformers_version", "_name_or_path")
# Generation reads these at the top of any config.
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_WINDOW_KEYS = ("sliding_window", "use_sliding_window")
Keys = tuple[str, ...]


def with_layer_lists(base: Mapping[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """`config`, without the lists of `base` that transformers derived from entries now changed.

    A saved config spells out `layer_types`, which would overrule a new depth or window.
    """
    lists = {
        (*path, key): value
        for path, section in _sections(base)
        for key, value in section.items()
        if isinstance(value, list) and len(value) == section.get("num_hidden_layers")
    }

    def derived(config: Mapping[str, Any], paths: list[Keys]) -> list[Keys]:
        """Those of the lists that come out as in `base` when all of them are left out."""
        with contextlib.suppress(ModelError):  # The check of the whole config reports it.
            parsed = parse(functools.reduce(_without, paths, dict(config))).to_dict()
            return [path for path in paths if _entry(parsed, path) == lists[path]]
        return []

    # One list may be derived from another, so they are left out together.
    spare = [p for p in lists if _entry(config, p) == lists[p] and derived(base, [p])]
    stale = set(spare) - set(derived(config, spare))
    return functools.reduce(_without, stale, config)


def _sections(config: Mapping[str, Any]) -> Iterator[tuple[Keys, Mapping[str, Any]]]:
    yield (), config
    if isinstance(text := config.get("text_config"), dict):
        yield ("text_config",), text


def _entry(config: Any, path: Keys) -> Any:
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _without(config: Mapping[str, Any], path: Keys) -> dict[str, Any]:
    first, rest = path[0], path[1:]
    if rest:
        return {**config, first: _without(config[first], rest)}
    return {key: value for key, value in config.items() if key != first}


def check_applied(config: dict[str, Any], asked: Mapping[str, Any]) -> None:
    """Raises ModelError, naming each entry of `asked` that the model of `config` would not show."""
    parsed = parse(config)
    if faults := list(_faults(config, parsed, asked, ())):
        raise ModelError("; ".join(faults))
    model = skeleton(parsed)
    head = model.get_output_embeddings()
    tied = head is not None and head.weight is model.get_input_embeddings().weight
    for path, section in _sections(asked):
        if section.get("tie_word_embeddings") not in (None, tied):
            key = ".".join((*path, "tie_word_embeddings"))
            advice = "; set it both at the top and in text_config" * ("text_config" in config)
            raise ModelError(f"{key} has no effect on this model{advice}")


def _faults(
    config: dict[str, Any], parsed: Any, asked: Mapping[str, Any], path: Keys
) -> Iterator[str]:
    prefix = "".join(f"{key}." for key in path)
    rotary = "rope_parameters" in _declared(parsed)
    if rotary:
        rope = parsed.rope_parameters or {}
        # In transformers 4's spelling, a family decides which type of layer these go to.
        given = [key for key in overrides.BASE_KEYS if key in asked and key in _entry(config, path)]
        routed = [k for k in given if overrides.is_per_layer(rope) and _matters(config, (*path, k))]
        if wanted := overrides.asked_rope({k: v for k, v in asked.items() if k not in routed}):
            faults = _rope_faults(parsed, rope, overrides.per_layer(wanted, rope))
            yield from (f"the rope{' of ' * bool(path)}{'.'.join(path)}{f}" for f in faults)
    for key, value in asked.items():
        if key in _LABELS or (rotary and key in overrides.ROPE_KEYS):
            continue
        inner = getattr(parsed, key, None) if key in parsed.sub_configs else None
        if isinstance(inner, transformers.PreTrainedConfig) and isinstance(value, dict):
            yield from _faults(config, inner, value, (*path, key))
        elif fault := _fault(config, parsed, value, (*path, key)):
            yield f"{prefix}{key} {fault}"


def _fault(config: dict[str, Any], parsed: Any, value: Any, path: Keys) -> str | None:
    key, declared = path[-1], _declared(parsed)
    if key in declared:
        if value in (None, "auto"):  # These leave the value to transformers.
            return None
        try:
            found = getattr(parsed, key)
        except Exception:  # transformers does not export the error's class.
            fault = "differs from layer to layer; set it in per_layer_config"
            return None if _matters(config, path) else fault
        # An entry may also come out in another form, such as once for each layer.
        if as_read(found) != as_read(value) and not _matters(config, path):
            return f"is {value!r}, but other entries of the config make it {found!r}"
        layers = getattr(parsed, "layer_types", None)
        if key in _WINDOW_KEYS and value and layers and set(layers) == {"full_attention"}:
            return "has no effect, because layer_types has no sliding_attention layer"
        return None
    if key in _TOKEN_IDS and not path[1:]:
        return None
    if key not in overrides.ROPE_KEYS and _matters(config, path, besides_itself=True):
        return None
    with contextlib.suppress(ModelError):  # A saved config repeats what transformers derives.
        if value is not None and _entry(parse(_without(config, path)).to_dict(), path) == value:
            return None
    own_key = "rope_parameters" if key in overrides.ROPE_KEYS else key
    for name in sorted(parsed.sub_configs, key=lambda name: name != "text_config"):
        if (inner := getattr(parsed, name, None)) is not None and own_key in _declared(inner):
            return f"belongs in {name}: write {'.'.join((*path[:-1], name, key))}"
    if re.search(rf'config(\.|, "){re.escape(key)}\b', _model_code(parsed)):
        return None
    known = {*declared, *(overrides.ROPE_KEYS if "rope_parameters" in declared else ())}
    near = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
    if value is None and not near:  # It takes an entry away, such as quantization_config.
        return None
    hint = f"; did you mean {near[0]!r}?" if near else ""
    return f"is not a setting that this {parsed.model_type!r} model reads{hint}"


def _matters(config: dict[str, Any], path: Keys, besides_itself: bool = False) -> bool:
    """Whether the entry changes the parsed config, as GPT-NeoX's older `rotary_pct` may."""
    variants = config, _without(config, path), _doubled(config, path)
    try:
        results = [parse(variant).to_dict() for variant in variants]
    except ModelError:
        return True
    ours, *others = (_without(result, path) if besides_itself else result for result in results)
    return any(other != ours for other in others)


def _doubled(config: Mapping[str, Any], path: Keys) -> dict[str, Any]:
    """Another value for a number, since one that equals the default changes nothing if left out."""
    value = config[path[0]]
    if path[1:]:
        return {**config, path[0]: _doubled(value, path[1:])}
    return {**config, path[0]: 2 * value if type(value) in (int, float) else value}


def _rope_faults(parsed: Any, rope: Mapping[str, Any], asked: Mapping[str, Any]) -> Iterator[str]:
    kind, own_type = rope.get("rope_type", "default"), parsed.default_rope_type
    if not isinstance(kind, str) or kind not in ("default", own_type, *ROPE_INIT_FUNCTIONS):
        yield f" has no type {kind!r}; choose from default, {', '.join(ROPE_INIT_FUNCTIONS)}"
        return
    read = {"rope_theta", *overrides.SCALING_KEYS.get(kind, asked)}
    for key, value in asked.items():
        if isinstance(value, dict):
            if key in parsed.nested_rope_parameter_keys(rope):
                yield from _rope_faults(parsed, rope[key], value)
            else:
                yield f" has no table for layers of the type {key!r}"
        elif key in overrides.TYPE_KEYS or value is None:
            continue
        elif key not in read and f'"{key}"' not in _model_code(parsed):
            if (key, value) != ("partial_rotary_factor", 1):
                yield f" does not read {key} when its rope_type is {kind!r}"
        elif rope.get(key) != value:
            yield (
                f" has {key} {rope.get(key)!r} and not {value!r}, because another entry of the "
                "config overrules it; set that one too"
            )


def _declared(parsed: Any) -> set[str]:
    return {*parsed.__dataclass_fields__, *parsed.attribute_map, *parsed.attribute_map.values()}


def _model_code(parsed: Any) -> str:
    """The text of the family's modeling file. Some read entries that no config class declares."""
    found = importlib.util.find_spec(type(parsed).__module__.replace("configuration_", "modeling_"))
    return Path(found.origin).read_text("utf-8") if found and found.origin else ""
