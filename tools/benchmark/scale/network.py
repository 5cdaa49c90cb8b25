"""Which nodes a collective spans, and the bytes that it sends out of one of them."""

from collections.abc import Sequence
from typing import NamedTuple

from tools.benchmark.scale.names import GPUS_PER_NODE
from tools.benchmark.scale.trace import Trace, Transfer


class OffNode(NamedTuple):
    """The bytes that the ranks of one node send to other nodes in a step."""

    gradients: int
    weights: int


def neighbours(ranks: Sequence[int]) -> int:
    """How many of a group's ranks are on the first node, where the traced rank is."""
    return sum(rank < GPUS_PER_NODE for rank in ranks)


def bytes_off_node(transfer: Transfer) -> int:
    """For the whole node, whose other ranks make the same call, each in its own group."""
    size, near = len(transfer.ranks), neighbours(transfer.ranks)
    if near == size:
        return 0
    if transfer.collective == "all_to_all":
        pieces = near * (size - near)  # Each rank sends each piece straight to its peer.
    else:
        # A ring leaves each node once, and all pieces but one pass that link.
        pieces = (size - 1) * (2 if transfer.collective == "all_reduce" else 1)
    return GPUS_PER_NODE * pieces * transfer.nbytes // (near * size)


def off_node(trace: Trace) -> OffNode:
    """The gradients' bytes include the few of their norm and their flags."""
    transfers = trace.transfers
    weights = sum(bytes_off_node(each) for each in transfers if each.collective == "all_gather")
    return OffNode(sum(map(bytes_off_node, transfers)) - weights, weights)
