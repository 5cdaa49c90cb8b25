"""Maps a model's weights to the names under which published files hold them.

transformers holds all experts of a layer in one tensor, while files have a matrix for each, and
servers such as vLLM expect them so. The experts' names come from transformers' conversion rules.
Stacking only places each matrix in a box of the stacked tensor, so nothing is copied.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Set

from yafsdp.checkpoint.stored_tensor import Box, Piece, StoredTensor, box_at

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.weight$")
# The rules of these families only stack matrices. Other families go through `convert_stored`.
_STACKING_FAMILIES = ("mixtral", "olmoe", "qwen2_moe", "qwen3_moe")

Shapes = dict[str, tuple[int, ...]]


@functools.cache
def _expert_names(family: str) -> tuple[str, dict[str, list[str]]]:
    """The name of the MLP in files, and for each stacked weight the matrices of one expert."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    mlp, matrices = "mlp", {}
    for rule in get_checkpoint_conversion_mapping(family):
        sources = [re.findall(r"\w+", pattern) for pattern in rule.source_patterns]
        target = re.findall(r"\w+", rule.target_patterns[0])
        if "experts" in target:  # It makes "experts.<stacked>" of "experts.*.<matrix>.weight".
            matrices[target[-1]] = [source[-2] for source in sources]
        elif target[0] == "mlp":
            mlp = sources[0][0]
    return mlp, matrices


def published_parts(name: str, shape: tuple[int, ...], family: str) -> Shapes:
    """The names and shapes that hold this weight, in order, in the files of a `model_type`."""
    if family == "gpt_neox" and name == HEAD:
        return {"embed_out.weight": shape}
    if family not in _STACKING_FAMILIES or ".mlp." not in name:
        return {name: shape}
    mlp, matrices = _expert_names(family)
    name = name.replace(".mlp.", f".{mlp}.")
    experts, _, stacked = name.rpartition(".")
    if len(shape) != 3 or stacked not in matrices:
        return {name: shape}
    return {
        f"{experts}.{expert}.{matrix}.weight": (shape[1] // len(matrices[stacked]), shape[2])
        for expert in range(shape[0])
        for matrix in matrices[stacked]
    }


def stacked_boxes(parts: Shapes, shape: tuple[int, ...]) -> dict[str, Box]:
    """Where each of the matrices that `published_parts` lists lies in the stacked weight."""
    boxes: dict[str, Box] = {}
    for number, (part, (rows, columns)) in enumerate(parts.items()):
        expert, first_row = divmod(number * rows, shape[1])
        boxes[part] = box_at((expert, first_row, 0), (1, rows, columns))
    return boxes


def _stack(
    parts: Shapes, shape: tuple[int, ...], stored: Mapping[str, StoredTensor]
) -> StoredTensor:
    pieces = []
    for part, (experts, into, _) in stacked_boxes(parts, shape).items():
        for path, offset, (rows, columns) in stored[part].pieces:
            pieces.append(Piece(path, offset, (experts, into[rows.start : rows.stop], columns)))
    return StoredTensor(stored[next(iter(parts))].dtype, shape, pieces)


def _candidates(name: str, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Shapes]:
    """The ways in which files may hold a weight, the most likely first."""
    shape = shapes[name]
    yield {name: shape}
    if (bare := name.partition(".")[2]) not in shapes:
        yield {bare: shape}  # A model that was saved without its head has no prefix.
    for family in ("gpt_neox", *_STACKING_FAMILIES):
        yield published_parts(name, shape, family)
    if HEAD not in shapes and _EMBEDDING.search(name):
        yield {HEAD: shape}  # A tied weight may be stored under either name.


def stored_parts(name: str, shapes: Mapping[str, tuple[int, ...]], names: Set[str]) -> Shapes:
    """Those of the stored `names` that hold a weight, with the shapes that they should have."""
    return next((parts for parts in _candidates(name, shapes) if parts.keys() <= names), {})


def locate(
    shapes: Mapping[str, tuple[int, ...]], stored: Mapping[str, StoredTensor]
) -> tuple[dict[str, StoredTensor], set[str]]:
    """The stored form of each wanted weight that has one, and the stored names that this uses."""
    found = {}
    used: set[str] = set()
    for name, shape in shapes.items():
        if parts := stored_parts(name, shapes, stored.keys()):
            tensors = [stored[part] for part in parts]
            fits = [tensor.shape for tensor in tensors] == list(parts.values())
            stacks = fits and tensors[0].shape != shape and len({t.dtype for t in tensors}) == 1
            # The caller reports a part that does not fit as a weight of the wrong shape.
            found[name] = _stack(parts, shape, stored) if stacks else tensors[0]
            used |= parts.keys()
    return found, used


def has_own_head(found: Mapping[str, StoredTensor], stored: Mapping[str, StoredTensor]) -> bool:
    """Whether a model with a tied head was given one that is no copy of its embedding."""
    if HEAD in found or HEAD not in stored:
        return False
    head = stored[HEAD]
    twins = [t for name, t in found.items() if _EMBEDDING.search(name) and t.shape == head.shape]
    # Training changes every row, so the first few tell the two apart.
    sample = range(min(64, *head.shape[:1])) if head.shape else None
    return bool(twins) and not any(t.read(sample).equal(head.read(sample)) for t in twins)
