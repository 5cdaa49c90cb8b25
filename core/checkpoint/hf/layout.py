"""Finds the place in the model of each tensor in a source's files, from names and shapes alone.

It follows the import: first the names in `weight_names.py`, then transformers' conversion rules.
An export reads the same places back. No value is read, and the model is on the meta device.
"""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from yafsdp.checkpoint.errors import format_list
from yafsdp.checkpoint.hf.weight_names import Shapes, stacked_boxes, stored_parts
from yafsdp.checkpoint.stored_tensor import Box, box_at

logger = logging.getLogger(__name__)

# These config keys can name kernels on the hub, which transformers would download and run.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")


class Place(NamedTuple):
    """The weights that a stored tensor holds: a box of one, or whole ones end to end by rows."""

    weights: tuple[str, ...]
    box: Box | None = None
    transposed: bool = False


class Layout(NamedTuple):
    places: dict[str, Place]  # The keys are stored names.
    ties: dict[str, str]  # It maps the second name of a tied weight to the first.
    unused: list[str]  # The model has no place for these stored tensors.


def find_layout(stored: Shapes, configs: Sequence[Mapping[str, Any]]) -> Layout:
    """The layout of `stored` in the model of the first config that transformers can build.

    If it can build none, the model is the caller's own, and each tensor is the weight of its name.
    """
    model = next((model for model in map(_meta_model, configs) if model is not None), None)
    if model is None:
        return Layout({name: Place((name,)) for name in stored}, {}, [])
    state, first = model.state_dict(keep_vars=True), dict[torch.Tensor, str]()
    owners = {name: first.setdefault(tensor, name) for name, tensor in state.items()}
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    places, one_way = _by_name(shapes, stored), list[str]()
    filled = {
        owners[weight]
        for name, place in places.items()
        for weight in place.weights
        if place.box or stored[name] == shapes[weight]
    }
    if filled != set(owners.values()):
        places, one_way = _by_rules(model, shapes, stored)
    if one_way:
        logger.warning(
            "an export will hold these tensors as the model does, and not as the source does.%s",
            format_list("converted on import", one_way),
        )
    ties = {name: owner for name, owner in owners.items() if name != owner}
    used = {*places, *one_way}
    return Layout(places, ties, [name for name in stored if name not in used])


def places_of(weight: str, shape: tuple[int, ...], parts: Shapes) -> dict[str, Place]:
    """The places of the tensors that `published_parts` lists for a weight."""
    if shape in parts.values():
        return dict.fromkeys(parts, Place((weight,)))
    return {name: Place((weight,), box) for name, box in stacked_boxes(parts, shape).items()}


def _meta_model(config: Mapping[str, Any]) -> Any:
    """transformers' model for a config, or None if it has none."""
    if "model_type" not in config:
        return None
    import transformers

    try:
        parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_harmless(config))
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return transformers.AutoModelForCausalLM.from_config(
                parsed, dtype=torch.float32, trust_remote_code=False
            )
    except Exception:  # Each config class and each constructor fails in its own way.
        return None


def _harmless(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _harmless(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if key not in _KERNEL_KEYS and not str(key).startswith("_")
    }


def _by_name(shapes: Shapes, stored: Shapes) -> dict[str, Place]:
    places: dict[str, Place] = {}
    for weight, shape in shapes.items():
        parts = stored_parts(weight, shapes, stored.keys())
        if shape in parts.values() or all(stored[name] == parts[name] for name in parts):
            places |= places_of(weight, shape, parts)
    return places


def _by_rules(model: Any, shapes: Shapes, stored: Shapes) -> tuple[dict[str, Place], list[str]]:
    """The places that `from_pretrained` would fill, and the tensors whose rule has no inverse."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    renamed: dict[str, str] = {}
    groups: dict[str, dict[str, Shapes]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):  # Expert 2 comes before expert 10.
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, shapes
        )
        if name not in shapes or (name == key and shapes[name] == stored[key]):
            renamed[key] = key
        elif pattern is None:
            renamed[name] = key
        else:
            groups.setdefault(name, {}).setdefault(pattern, {})[key] = stored[key]
    found = _by_name(shapes, {name: stored[key] for name, key in renamed.items()})
    places, one_way = {renamed[name]: place for name, place in found.items()}, []
    for name, group in groups.items():
        rule = next(rule for rule in converters if group.keys() & rule.source_patterns)
        sources = [group[pattern] for pattern in rule.source_patterns if pattern in group]
        inverse = _invert(rule, name, sources, shapes)
        places |= inverse
        one_way += [key for source in sources for key in source if key not in inverse]
    return places, one_way


def _invert(rule: Any, weight: str, sources: list[Shapes], shapes: Shapes) -> dict[str, Place]:
    """The places of the tensors that each of a rule's patterns matched. None, if it is unknown."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
    key, shape = next(iter(sources[0].items()))
    match steps:
        case [("MergeModulelist", 0)]:
            return _joined(weight, sources, stacked=True, dim=1)
        case [("MergeModulelist", 0), ("Concatenate", int(dim))] if dim > 0:
            return _joined(weight, sources, stacked=True, dim=dim)
        case [("Concatenate", int(dim))] if dim >= 0:
            alone = [{key: shape} for source in sources for key, shape in source.items()]
            return _joined(weight, alone, stacked=False, dim=dim)
        case [("Chunk" | "Split", 0)]:
            targets = rule.target_patterns
            weights = tuple(weight.replace(targets[0], target) for target in targets)
            if len(set(weights)) == len(targets) > 1 and shapes.keys() >= set(weights):
                return {key: Place(weights)}
        case [("Transpose", _)] if len(shape) == 2 and shape[::-1] == shapes[weight]:
            return {key: Place((weight,), transposed=True)}
    return {}


def _joined(weight: str, sources: list[Shapes], *, stacked: bool, dim: int) -> dict[str, Place]:
    """The sources lie end to end along `dim`. If `stacked`, each is a tensor for every expert."""
    places, start = {}, 0
    for source in sources:
        for expert, (key, shape) in enumerate(source.items()):
            sizes = (1, *shape) if stacked else shape
            offsets = [expert, *[0] * (len(sizes) - 1)]
            offsets[dim] += start
            places[key] = Place((weight,), box_at(offsets, sizes))
        start += sizes[dim]
    return places
