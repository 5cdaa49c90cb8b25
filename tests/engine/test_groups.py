"""The engine's own process groups: their timeout, their priority, and when they connect."""

import datetime
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tests.engine import hostile
from tests.engine.test_training import sharded_with
from tests.engine.twin import BF16, Block, loss_of, on_nodes_of, pair, train_both
from yafsdp.engine import compat
from yafsdp.engine.collectives import Collectives
from yafsdp.engine.flat import flat_of

CPU = torch.device("cpu")
TIMEOUT = datetime.timedelta(seconds=77)


def own_mesh():
    return DeviceMesh.from_group(dist.new_group(timeout=TIMEOUT), "cpu")


def groups_of(model):
    settings = flat_of(model.blocks[0].up.weight).settings
    return [settings.groups.shards, *settings.groups.hops, settings.secondary_group]


def timeouts():
    with on_nodes_of(2):
        model, _ = pair(shard=sharded_with(mesh=own_mesh(), reshard_after_forward=2))
    return [compat.group_timeout(group, CPU) for group in groups_of(model)]


def test_derived_groups_take_the_timeout_of_the_mesh(ranks):
    assert ranks.run(4, timeouts) == [[TIMEOUT] * 4] * 4


def replaces_a_group_without_priority():
    mesh = own_mesh()
    with mock.patch.object(compat, "lacks_priority", return_value=True):
        (model, twin), (other, _) = (pair(shard=sharded_with(mesh=mesh)) for _ in range(2))
    assert groups_of(model)[0] is groups_of(other)[0] is not mesh.get_group()
    train_both(model, twin)


def test_a_group_of_normal_priority_is_replaced_once(ranks):
    ranks.run(2, replaces_a_group_without_priority)


def options_for_nccl():
    """This torch has no NCCL, so its options are a namespace, and the group is never made."""
    theirs = types.SimpleNamespace(is_high_priority_stream=False, config="own", _timeout=TIMEOUT)
    nccl = types.SimpleNamespace(Options=types.SimpleNamespace)
    with (
        mock.patch.object(dist, "ProcessGroupNCCL", nccl, create=True),
        mock.patch.object(compat, "backend_name", return_value="nccl"),
        mock.patch.object(compat, "_options", return_value=theirs),
        mock.patch.object(compat.c10d, "_new_process_group_helper", side_effect=EOFError) as make,
    ):
        assert compat.lacks_priority(dist.group.WORLD, CPU)
        with pytest.raises(EOFError):
            compat.new_group(dist.group.WORLD, [0], CPU)
    return vars(make.call_args.kwargs["backend_options"])


def test_nccl_groups_get_a_high_priority_stream_and_the_meshs_settings(ranks):
    expected = {"is_high_priority_stream": True, "config": "own", "_timeout": TIMEOUT}
    assert ranks.run(1, options_for_nccl) == [expected]


def connected_before_the_first_block():
    with on_nodes_of(2), hostile.as_on_nccl():
        model, _ = pair(shard=sharded_with(mp_policy=BF16))
        with (
            mock.patch.object(
                Collectives, "all_to_all", autospec=True, side_effect=Collectives.all_to_all
            ) as a,
            mock.patch.object(Block, "forward", autospec=True, side_effect=Block.forward) as block,
        ):
            (calls := mock.Mock()).attach_mock(a, "all_to_all")
            calls.attach_mock(block, "block")
            loss_of(model, 0, 0)
    assert [call[0] for call in calls.mock_calls[:3]] == ["all_to_all", "all_to_all", "block"]
    assert [call.args[0].group for call in a.call_args_list] == groups_of(model)[1:3]


def test_all_to_all_peers_connect_before_any_activation_exists(ranks):
    ranks.run(4, connected_before_the_first_block)
