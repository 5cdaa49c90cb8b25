"""How a group's ranks lie on nodes, and which reduction suits that. Plain data.

Note [Two hops]
A flat all-to-all sends nearly every rank's whole buffer off its node, and a ring that sums in
fp32 carries fp32. Two hops send one buffer a node, in the compute dtype:

1. The ranks of a node exchange pieces. Each sums its share in fp32, and rounds that sum once.
2. Ranks with the same local index exchange across nodes, and sum into the fp32 shard.

Local rank l gets the l-th stretch of the buffer in the first hop, and node n the n-th piece of
that in the second. So the rank holds shard l * nodes + n, and neither hop needs a reordering copy.
The group that gathers, and the sharded tensors' mesh, list their ranks in the same order.
"""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from yafsdp.errors import UsageError

Reduction = Literal["all_to_all", "reduce_scatter", "two_hop"]


class Topology(NamedTuple):
    ranks: int
    nodes: int
    even: bool  # whether the ranks come node by node, equally many on each

    @property
    def first_hop_nodes(self) -> int:
        """The nodes that each make a first hop; 1 if two hops are impossible or pointless."""
        return self.nodes if self.even and self.nodes < self.ranks else 1


def topology_of(groups: Sequence[Sequence[int]], per_node: int) -> Topology:
    """One answer for all of a mesh's shard groups, since replicas must hold the same shards."""
    found = set()
    for ranks in groups:
        nodes = [rank // per_node for rank in ranks]
        runs = [len(list(run)) for _, run in itertools.groupby(nodes)]
        count = len(set(nodes))
        found.add(Topology(len(ranks), count, len(runs) == count and len(set(runs)) == 1))
    return found.pop() if len(found) == 1 else max(found)._replace(even=False)


def shard_index(rank: int, ranks: int, nodes: int) -> int:
    """The shard that a group's rank holds. See Note [Two hops]."""
    node, local = divmod(rank, ranks // nodes)
    return local * nodes + node


def choose_reduction(
    asked: Literal["auto"] | Reduction,
    topology: Topology,
    compute: torch.dtype,
    reduce: torch.dtype,
    gloo: bool,
) -> Reduction:
    """All-to-alls pay when they let gradients travel narrower than they are summed."""
    two_hops = topology.first_hop_nodes > 1
    if asked == "two_hop" and not topology.even:
        raise UsageError(
            f"reduce='two_hop' needs equally many of a shard group's ranks on each node, in "
            f"order, but {topology.ranks} ranks lie unevenly on their nodes; use reduce='auto'"
        )
    if asked != "auto":
        # On one node, or with one rank a node, one of the two hops is empty.
        return "all_to_all" if asked == "two_hop" and not two_hops else asked
    if compute.itemsize >= reduce.itemsize:
        # gloo's all-to-all costs no more than its reduce-scatter, and sums 16 bits in fp32.
        return "all_to_all" if gloo and reduce.itemsize < 4 else "reduce_scatter"
    if two_hops:
        return "two_hop"
    few_leave = topology.nodes == 1 or topology.ranks <= 2 * topology.nodes
    return "all_to_all" if gloo or few_leave else "reduce_scatter"


class Route(NamedTuple):
    """How a flat's gradients travel."""

    reduction: Reduction
    dtype: torch.dtype
    hop_sizes: tuple[int, ...]  # the ranks in each hop's group
    received_rows: int  # the pieces that the first hop leaves to be added up

    @property
    def collective(self) -> Literal["all_to_all", "reduce_scatter"]:
        return "reduce_scatter" if self.reduction == "reduce_scatter" else "all_to_all"

    def send_shape(self, numel: int) -> tuple[int, int]:
        return self.hop_sizes[0], numel // self.hop_sizes[0]


def choose_route(
    asked: Literal["auto"] | Reduction,
    topology: Topology,
    compute: torch.dtype,
    reduce: torch.dtype,
    gloo: bool,
    pairwise: bool,
) -> Route:
    """`pairwise` says that collectives are made of sends and receives, which sum nothing."""
    reduction = choose_reduction(asked, topology, compute, reduce, gloo)
    ranks, nodes, _ = topology
    if reduction == "reduce_scatter":
        return Route(reduction, reduce, (ranks,), max(1, ranks - 1) if pairwise else 1)
    # An all-to-all only moves gradients, and they are summed in fp32 afterwards. Widening them
    # first would double the traffic and change nothing.
    dtype = compute if compute.itemsize < reduce.itemsize else reduce
    hops = (ranks // nodes, nodes) if reduction == "two_hop" else (ranks,)
    return Route(reduction, dtype, hops, hops[0])
