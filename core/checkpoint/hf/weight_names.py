"""Where published checkpoints name or split a weight otherwise than transformers' classes do.

transformers holds all experts of a layer in one tensor, while files have a matrix for each, and
servers such as vLLM expect them so. Stacking only joins bytes end to end, so nothing is copied.
"""

import re
from collections.abc import Mapping

from yafsdp.checkpoint.stored import StoredTensor

HEAD = "lm_head.weight"
_NEOX_HEAD = "embed_out.weight"
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.weight$")
_STACKED = re.compile(r"(.+)\.mlp\.experts\.(gate_up_proj|down_proj)")

# The block's name in files, and the matrices of one expert in the order that they are stacked.
_MIXTRAL = ("block_sparse_moe", {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)})
_QWEN = ("mlp", {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)})
_EXPERTS = {"mixtral": _MIXTRAL, "olmoe": _QWEN, "qwen2_moe": _QWEN, "qwen3_moe": _QWEN}


def published_parts(name: str, shape: tuple[int, ...], family: str) -> dict[str, tuple[int, ...]]:
    """The names and shapes that hold this weight, end to end, in files of a `model_type`."""
    if family == "gpt_neox" and name == HEAD:
        return {_NEOX_HEAD: shape}
    if family not in _EXPERTS:
        return {name: shape}
    block, matrices = _EXPERTS[family]
    if len(shape) == 3 and (match := _STACKED.fullmatch(name)):
        experts, rows, columns = shape
        stacked = matrices[match[2]]
        return {
            f"{match[1]}.{block}.experts.{expert}.{matrix}.weight": (rows // len(stacked), columns)
            for expert in range(experts)
            for matrix in stacked
        }
    return {name.replace(".mlp.", f".{block}."): shape}


def as_published(name: str, tensor: StoredTensor, family: str) -> dict[str, StoredTensor]:
    parts = published_parts(name, tensor.shape, family)
    return dict(zip(parts, tensor.split(list(parts.values())), strict=True))


def locate(
    shapes: Mapping[str, tuple[int, ...]], stored: Mapping[str, StoredTensor]
) -> tuple[dict[str, StoredTensor], set[str]]:
    """The stored form of each wanted weight that has one, and the stored names that this uses."""
    found = {}
    used: set[str] = set()
    for name, shape in shapes.items():
        bare = name.partition(".")[2]  # files saved from the model without its head lack the prefix
        tied = HEAD not in shapes and _EMBEDDING.search(name)  # then stored under either name
        options = [{name: shape}, {} if bare in shapes else {bare: shape}]
        options += [published_parts(name, shape, f) for f in ("gpt_neox", "mixtral", "qwen2_moe")]
        options += [{HEAD: shape} if tied else {}]
        for parts in options:
            if not parts or not parts.keys() <= stored.keys():
                continue
            pieces = [stored[part] for part in parts]
            fits = [piece.shape for piece in pieces] == list(parts.values())
            joins = fits and pieces[0].shape != shape and len({p.dtype for p in pieces}) == 1
            # The caller reports a piece that does not fit as a weight of the wrong shape.
            found[name] = StoredTensor.join(pieces, shape) if joins else pieces[0]
            used |= parts.keys()
            break
    return found, used


def has_own_head(found: Mapping[str, StoredTensor], stored: Mapping[str, StoredTensor]) -> bool:
    """Whether a model with a tied head was given one that is no copy of its embedding."""
    if HEAD in found or HEAD not in stored:
        return False
    head = stored[HEAD]
    twins = [t for name, t in found.items() if _EMBEDDING.search(name) and t.shape == head.shape]
    sample = range(min(64, *head.shape[:1])) if head.shape else None  # training changes every row
    return bool(twins) and not any(t.read(sample).equal(head.read(sample)) for t in twins)
