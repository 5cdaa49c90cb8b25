"""Across nodes: the two-hop reduction, and the order of shards that it needs."""

import contextlib
import copy
import functools
import io
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import yafsdp
from tests.engine import hostile
from tests.engine.test_training import OFFLOAD, accumulate, in_mode, sharded_with, wide_net
from tests.engine.twin import (
    BF16,
    Net,
    assert_same,
    backward,
    on_nodes_of,
    pair,
    shard_blocks,
    train_both,
    twin_backward,
)
from yafsdp import kernels, models
from yafsdp.engine.collectives import Collectives
from yafsdp.engine.topology import Topology, choose_reduction, shard_index, topology_of

TWO_HOP = {"reduce": "two_hop"}
BF16_FP32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("ranks", "nodes", "even", "dtypes", "expected"),
    [
        (256, 32, True, BF16_FP32, "two_hop"),
        (8, 1, True, BF16_FP32, "all_to_all"),
        (4, 4, True, BF16_FP32, "all_to_all"),
        (12, 2, False, BF16_FP32, "reduce_scatter"),
        (256, 32, True, (torch.float32, torch.float32), "reduce_scatter"),
        (256, 32, True, (torch.bfloat16, torch.bfloat16), "reduce_scatter"),
    ],
)
def test_auto_takes_two_hops_where_they_narrow_the_wire(ranks, nodes, even, dtypes, expected):
    assert choose_reduction("auto", Topology(ranks, nodes, even), *dtypes, gloo=False) == expected


@pytest.mark.parametrize(
    ("groups", "per_node", "hop_nodes"),
    [
        ([range(16)], 8, 2),
        ([range(16), range(16, 32)], 8, 2),
        ([range(0, 16, 2), range(1, 16, 2)], 8, 2),
        ([range(12)], 8, 1),
        ([[0, 2, 1, 3]], 2, 1),
        ([range(4), range(4, 8), range(8, 12)], 6, 1),
    ],
)
def test_two_hops_need_all_shard_groups_to_lie_alike_on_their_nodes(groups, per_node, hop_nodes):
    assert topology_of(groups, per_node).first_hop_nodes == hop_nodes


def test_two_exchanges_bring_each_rank_the_pieces_of_its_own_shard():
    rng = random.Random(0)
    for _ in range(50):
        nodes, local = rng.randint(1, 6), rng.randint(1, 8)
        size = nodes * local
        shards = torch.arange(size).view(local, nodes)
        # Of the buffer, a local index gets a row, and of that row a node gets an entry.
        arrives = [shards[rank % local][rank // local].item() for rank in range(size)]
        assert arrives == [shard_index(rank, size, nodes) for rank in range(size)]


def on_two_rank_nodes(function, *args):
    with on_nodes_of(2):
        return function(*args)


MODES = {
    "full": ((4,), {}, TWO_HOP),
    "hpz": ((4,), {"reshard_after_forward": 2}, TWO_HOP),
    "offload": ((4,), OFFLOAD, TWO_HOP),
    "one-hop": ((4,), {}, {"reduce": "reduce_scatter"}),
    "three-nodes": ((6,), {}, TWO_HOP),
    "hybrid": ((2, 4), {}, TWO_HOP),
}


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        pytest.param(mode, kind, marks=() if kind == "late" and shape == (4,) else pytest.mark.slow)
        for mode, (shape, _, _) in MODES.items()
        for kind in hostile.MODES
    ],
)
def test_each_mode_matches_the_twin_with_every_kind_of_accumulation(ranks, mode, kind):
    ranks.run(torch.Size(MODES[mode][0]).numel(), on_two_rank_nodes, in_mode, kind, *MODES[mode])


def with_nccls_branches():
    with hostile.as_on_nccl():
        work = functools.partial(accumulate, ["set_is_last_backward"])
        train_both(*pair(shard=sharded_with(TWO_HOP)), work, steps=2)


def test_nccls_branches_match_the_twin(ranks):
    ranks.run(4, on_two_rank_nodes, with_nccls_branches)


class Given(torch.nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(512, 64))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def reduced(gradients, reduce):
    policy = yafsdp.MixedPrecisionPolicy(gradients.dtype, torch.float32)
    model = yafsdp.fully_shard(Given(), mp_policy=policy)
    model.set_engine_options(reduce=reduce)
    model(gradients[dist.get_rank()]).backward()
    return model.weight.grad.full_tensor().double()


def rounding_errors():
    size = dist.get_world_size()
    torch.manual_seed(0)
    gradients = (torch.randn(size, 512, 64) * 10 ** torch.randn(size, 512, 64)).bfloat16()
    exact, node_sums = gradients.double().mean(0), gradients.double().view(-1, 2, 512, 64).sum(1)
    fp32_noise = 2**-22 * gradients.double().abs().mean(0)
    # Rounding to bf16 moves a value by at most 2^-8 of itself, and each node's sum is rounded once.
    one_rounding = 2**-8 * node_sums.abs().sum(0) / size
    error = (reduced(gradients, "auto") - exact).abs()
    assert (error <= one_rounding + fp32_noise).all()
    assert ((reduced(gradients, "reduce_scatter") - exact).abs() <= fp32_noise).all()
    expected = node_sums.float().bfloat16().double().sum(0) / size
    assert ((reduced(gradients, "two_hop") - expected).abs() <= fp32_noise).all()

    # In norm, on gradients that differ between ranks by noise alone.
    gradients = torch.randn(size, 512, 64).bfloat16()
    exact = gradients.double().mean(0)
    return ((reduced(gradients, "auto") - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("size", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_two_hops_err_by_one_bf16_rounding(ranks, size):
    error = ranks.run(size, on_two_rank_nodes, rounding_errors)[0]
    assert 0 < error < 2**-9


def largest_fp16():
    gradients = torch.full((4, 512, 64), 60_000, dtype=torch.float16)
    assert (reduced(gradients, "two_hop") == 60_000).all()


def test_a_nodes_sum_does_not_overflow_fp16(ranks):
    ranks.run(4, on_two_rank_nodes, largest_fp16)


def bytes_to_other_nodes(reduce):
    model, _ = pair(wide_net, sharded_with({"reduce": reduce}, mp_policy=BF16))
    sent, all_to_all = [], Collectives.all_to_all

    def counted(wire, out, pieces):
        peers = dist.get_process_group_ranks(wire.group)
        sent.append(pieces[0].nbytes * sum(peer // 2 != dist.get_rank() // 2 for peer in peers))
        return all_to_all(wire, out, pieces)

    with mock.patch.object(Collectives, "all_to_all", counted):
        backward(model, 0, dist.get_rank())
    return sum(sent) / model.engine_stats().reduced_bytes


def test_a_node_sends_one_sum_in_place_of_each_ranks_gradients(ranks):
    assert ranks.run(4, on_two_rank_nodes, bytes_to_other_nodes, "all_to_all") == [1 / 2] * 4
    assert ranks.run(4, on_two_rank_nodes, bytes_to_other_nodes, "auto") == [1 / 4] * 4


def packed_gradients():
    torch.manual_seed(dist.get_rank())
    model = models.build(models.preset("tiny"))
    for unit in (*model.units(), model):
        yafsdp.fully_shard(unit, mp_policy=BF16)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    tokens, bounds = torch.randint(200, (16,)), torch.tensor([0, 16], dtype=torch.int32)
    with (
        hostile.as_on_nccl(),
        mock.patch.object(kernels, "pack_gradients", wraps=kernels.pack_gradients) as pack,
    ):
        model(tokens, torch.arange(16), bounds, 16, tokens).sum().backward()
    segments = [segment for call in pack.call_args_list for segment in call.args[1]]
    return [tuple(grad.shape) for _, _, grad in segments if grad is not None]


def test_all_weight_gradients_are_computed_in_the_buffer_that_is_sent(ranks):
    assert ranks.run(4, on_two_rank_nodes, packed_gradients) == [[]] * 4


def state_in_shard_order(folder):
    model, twin = pair()
    weight, expected = model.embed.weight, twin.embed.weight.detach()
    rows = [None] * 4
    dist.all_gather_object(rows, weight.rows)
    assert [row for rank in (0, 2, 1, 3) for row in rows[rank]] == list(range(17))
    assert torch.equal(weight.to_local(), expected[weight.rows.start : weight.rows.stop])
    torch.testing.assert_close(yafsdp.full_state_dict(model), twin.state_dict(), rtol=0, atol=0)

    def zeroed():
        other, _ = pair()
        for parameter in other.parameters():
            torch.nn.init.zeros_(parameter)
        return other

    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    saved.seek(0)
    (other := zeroed()).load_state_dict(torch.load(saved, weights_only=False))
    assert_same(other, twin, rtol=0, atol=0)

    dcp.save(model.state_dict(), checkpoint_id=folder)
    with on_nodes_of(4):
        other = zeroed()
    dcp.load(other.state_dict(), checkpoint_id=folder)
    assert_same(other, twin, rtol=0, atol=0)
    (back := zeroed()).load_state_dict(other.state_dict())
    assert_same(back, twin, rtol=0, atol=0)

    with torch.device("meta"):
        empty = Net()
    for other in (zeroed(), shard_blocks(empty)):
        whole = copy.deepcopy(twin.state_dict()) if dist.get_rank() == 0 else {}
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(other, whole, options=options)
        train_both(other, copy.deepcopy(twin), steps=1)


def test_state_is_saved_and_loaded_in_the_order_of_the_shards(ranks, tmp_path):
    ranks.run(4, on_two_rank_nodes, state_in_shard_order, tmp_path)


def sgd_on_local_rows(nodes, replicas):
    """As optimizers for FSDP2 are written: compute on `to_local()`, and wrap with `from_local`."""
    torch.manual_seed(0)
    twin = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
    shape = (replicas, 4) if replicas > 1 else (4,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    with on_nodes_of(4 // nodes):
        model = yafsdp.fully_shard(copy.deepcopy(twin), mesh=mesh)
    inputs = torch.randn(8, 64)
    for each in (model, twin):
        each(inputs).square().mean().backward()

    def wrapped(tensor, on):
        local, sizes = tensor.to_local().clone(), {"shape": tensor.shape, "stride": tensor.stride()}
        return DTensor.from_local(local, on, tensor.placements, **sizes)

    with torch.no_grad():
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert ours.device_mesh["shard"].size() == 4
            ours.sub_(10 * wrapped(ours.grad, ours.device_mesh))
            theirs.sub_(10 * theirs.grad)
        assert_same(model, twin)
        # torch's own chunks on the program's mesh are in that mesh's order.
        weight, placements = model[1].weight, [Replicate(), Shard(0)][-len(shape) :]
        weight.copy_(distribute_tensor(twin[0].weight, mesh, placements))
        torch.testing.assert_close(weight.full_tensor(), twin[0].weight)
        refusal = pytest.raises(ValueError, match="the parameter's own device_mesh")
        with refusal if nodes > 1 else contextlib.nullcontext():
            weight.sub_(wrapped(weight.grad, mesh))


@pytest.mark.parametrize(
    ("nodes", "replicas"), [(1, 1), (2, 1), pytest.param(2, 2, marks=pytest.mark.slow)]
)
def test_a_dtensor_made_from_local_rows_has_them_in_their_places(ranks, nodes, replicas):
    ranks.run(4 * replicas, sgd_on_local_rows, nodes, replicas)


def quantized():
    model, twin = pair(wide_net, sharded_with({"quantize_gathers": True, **TWO_HOP}))
    backward(model, 0, dist.get_rank())
    twin_backward(twin, 0)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert (ours.grad.full_tensor() - theirs.grad).norm() < 0.05 * theirs.grad.norm()


def test_8_bit_gathers_follow_the_order_of_the_shards(ranks):
    ranks.run(4, on_two_rank_nodes, quantized)


def on_nodes_of_three_and_one():
    with on_nodes_of(3 if dist.get_rank() < 3 else 1):
        train_both(*pair(), steps=2)
        model, _ = pair(shard=sharded_with(TWO_HOP))
    with pytest.raises(ValueError, match="lie unevenly on their nodes; use reduce='auto'"):
        backward(model, 0, dist.get_rank())


def test_uneven_nodes_train_in_one_hop_and_refuse_two(ranks):
    ranks.run(4, on_nodes_of_three_and_one)
