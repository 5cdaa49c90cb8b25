"""Finds special tokens that a run must learn, and whose rows its base model never trained."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from yafsdp import data, models
from yafsdp.launch.run.base_weights import base_weights

_SAMPLES = 256  # These show which special tokens the data has.
_ROWS = 1024  # So many ordinary rows, and as many of the last ones, serve for comparison.
# As shares of an ordinary row's norm, and of its distance from the mean row.
_SMALL_NORM, _SMALL_DISTANCE = 0.2, 0.1


def untrained_tokens(
    spec: models.ModelSpec, corpus: data.Corpus, tokenizer: data.Tokenizer, new_ids: Collection[int]
) -> list[int]:
    """`new_ids`, and the data's special tokens that look untrained in the embedding or head."""
    special = {tokenizer.eos_id, *tokenizer.backend.get_added_tokens_decoder()}
    read, predicted = _tokens_in_use(corpus)
    model = models.build(spec)
    stored = base_weights(spec, model, new_ids, warn=False)
    names = {id(tensor): name for name, tensor in model.hf_parameters().items()}
    matrices = [table for table in model.token_tables().values() if table.ndim == 2]
    found = set(new_ids)
    for table, used in ((matrices[0], read), (matrices[-1], predicted)):
        if candidates := sorted(special & used - found):
            rows = stored[names[id(table)]]
            found.update(_untrained_rows(rows, candidates, special, tokenizer.vocab_size))
    return sorted(found)


def _tokens_in_use(corpus: data.Corpus) -> tuple[set[int], set[int]]:
    """The tokens that some target depends on, and the targets."""
    read: set[int] = set()
    predicted: set[int] = set()
    for sample in corpus.order(0, 0, min(_SAMPLES, len(corpus))):
        for tokens, targets in corpus.read(sample):
            if len(trained := np.flatnonzero(targets != data.IGNORE)):
                read.update(np.unique(tokens[: trained[-1] + 1]).tolist())
                predicted.update(np.unique(targets[trained]).tolist())
    return read, predicted


def _untrained_rows(table: Any, candidates: list[int], special: set[int], tokens: int) -> list[int]:
    """Unused rows shrink under weight decay, and in a head they all get the same gradient."""
    size = table.shape[0]
    ordinary = set(np.linspace(0, min(tokens, size) - 1, _ROWS).astype(int).tolist()) - special
    others = {*ordinary, *special, *range(max(0, size - _ROWS), size)}
    ids = sorted(token for token in others if token < size)
    rows = torch.cat([table.read(range(token, token + 1)) for token in ids]).float()
    usual = rows[[token in ordinary for token in ids]]
    mean = usual.mean(0, keepdim=True)
    least_norm = _SMALL_NORM * usual.norm(dim=1).median()
    least_distance = _SMALL_DISTANCE * (usual - mean).norm(dim=1).median()
    rows = torch.cat([rows, mean])  # A row that was added to the model starts as the mean.

    def is_untrained(row: torch.Tensor) -> bool:
        nearest = (rows - row).norm(dim=1).kthvalue(2).values  # The first is the row itself.
        return bool(row.norm() <= least_norm or nearest <= least_distance)

    return [token for token in candidates if is_untrained(rows[ids.index(token)])]
