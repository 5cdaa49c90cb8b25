"""Computes the start that several documents of a row have in common only once.

Note [Shared prefixes]
The row stays whole, as an objective made it. The model runs on its distinct tokens, as it would on
a rank's share of a split row. Attention alone gets every document whole, with copies of the shared
queries, keys and values. So only attention repeats work, on the usual kernels, and backward adds up
the copies' gradients. A shared token has no target.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from yafsdp.models.token_split import TokenSplit


class SharedPrefixes(TokenSplit):
    def __init__(self, distinct: Tensor, sources: Tensor) -> None:
        """`distinct` lists the places to compute. `sources` [T] indexes it for every place."""
        self._distinct, self._sources = distinct, sources

    def moved(self, move: Callable[[Tensor], Tensor]) -> "SharedPrefixes":
        return SharedPrefixes(move(self._distinct), move(self._sources))

    def share(self, row: Tensor, fill: float = 0) -> Tensor:
        return row.index_select(0, self._distinct)

    def join(self, share: Tensor, tokens: int) -> Tensor:
        # On a GPU this lookup's backward sums in fp32 and in a fixed order, unlike index_select's.
        copies = F.embedding(self._sources, share.reshape(len(share), -1))
        return copies.view(tokens, *share.shape[1:])

    def to_heads(self, q: Tensor, k: Tensor, v: Tensor, tokens: int) -> tuple[Tensor, ...]:
        return tuple(self.join(each, tokens) for each in (q, k, v))

    def to_tokens(self, attended: Tensor) -> Tensor:
        return self.share(attended)
