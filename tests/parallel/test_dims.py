import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.engine.twin import on_nodes_of
from yafsdp.engine.groups import ranks_per_node
from yafsdp.parallel.dims import ParallelDims


@pytest.mark.parametrize(
    ("mode", "group_size", "replicas", "shards"),
    [
        ("full", None, 1, 32),
        ("hpz", 4, 1, 32),
        ("hybrid", None, 4, 8),
        ("hybrid", 16, 2, 16),
        ("hybrid", 32, 1, 32),
    ],
)
def test_only_hybrid_sharding_has_replicas(mode, group_size, replicas, shards):
    dims = ParallelDims(32, node_size=8).for_mode(mode, group_size)
    assert (dims.nodes, dims.replicas, dims.shards) == (4, replicas, shards)
    assert dims.data_parallel_size == 32


@pytest.mark.parametrize(
    ("world_size", "variable", "expected"),
    [(16, "4", 4), (16, None, 8), (3, None, 3), (12, None, 12)],
)
def test_the_size_of_a_node(world_size, variable, expected):
    variables = {"LOCAL_WORLD_SIZE": variable} if variable else {}
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.object(dist, "get_world_size", lambda: world_size),
    ):
        assert ranks_per_node() == expected


def _hybrid_mesh():
    with on_nodes_of(2):
        dims = ParallelDims.current(torch.device("cpu")).for_mode("hybrid", None)
    assert dims.mesh is dims.mesh
    return dims.data_parallel_rank, dims.mesh.mesh.tolist(), dims.mesh.mesh_dim_names


def test_the_mesh_shards_within_a_node(ranks):
    mesh = [[0, 1], [2, 3]], ("replicate", "shard")
    assert ranks.run(4, _hybrid_mesh) == [(rank, *mesh) for rank in range(4)]
