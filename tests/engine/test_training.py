"""Ordinary training gives the twin's numbers, from static buffers and 1/N of the state."""

import copy
import functools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import yafsdp
from tests.engine import hostile
from tests.engine.twin import (
    BF16,
    WIDTH,
    Block,
    Net,
    assert_same,
    backward,
    check,
    loss_of,
    pair,
    shard_blocks,
    train_both,
    twin_backward,
)
from yafsdp import kernels


def adamw(parameters):
    # Adam turns rounding noise around a zero gradient into a full step; this eps damps that.
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-4)


def sharded_with(engine_options=None, **options):
    def shard(model):
        shard_blocks(model, **options).set_engine_options(**(engine_options or {}))

    return shard


def ten_steps():
    check(steps=10, optimizer=adamw)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ten_fp32_steps_match_the_twin(ranks, size):
    ranks.run(size, ten_steps)


def bf16_steps(reduce):
    """The twin keeps fp32 masters, computes on a bf16 copy, and sums the ranks in fp32."""
    size = dist.get_world_size()
    for mode in hostile.MODES:
        with hostile.collectives(mode):
            model, twin = pair(shard=sharded_with({"reduce": reduce}, mp_policy=BF16))
            optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, twin)]
            for step in range(10):
                loss = backward(model, step, dist.get_rank())
                for parameter in twin.parameters():
                    parameter.grad = torch.zeros_like(parameter)
                for rank in range(size):
                    narrow = copy.deepcopy(twin).bfloat16()
                    narrow.zero_grad()
                    expected = backward(narrow, step, rank)
                    assert rank != dist.get_rank() or loss == expected
                    for wide, low in zip(twin.parameters(), narrow.parameters(), strict=True):
                        wide.grad += low.grad.float() / size
                assert_same(model, twin, rtol=1e-6, atol=1e-7)
                for each in optimizers:
                    each.step()
                model.zero_grad()
                # Else a last-bit difference could round to another bf16 weight.
                twin.load_state_dict(yafsdp.full_state_dict(model))
    stats = model.engine_stats()
    return stats.reduced_bytes / stats.reduces


@pytest.mark.parametrize("size", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_bf16_matches_a_bf16_twin_with_half_the_traffic(ranks, size):
    narrow = ranks.run(size, bf16_steps, "all_to_all")[0]
    assert ranks.run(size, bf16_steps, "reduce_scatter")[0] == 2 * narrow


def accumulate(how, model, step, rank):
    for micro in range(3):
        if how and isinstance(model, yafsdp.FSDPModule):
            for name in how:
                getattr(model, name)(micro == 2)
        loss = backward(model, 3 * step + micro, rank)
    return loss


ACCUMULATIONS = [
    (),
    ("set_is_last_backward",),
    ("set_requires_gradient_sync",),
    ("set_requires_all_reduce",),
    ("set_requires_all_reduce", "set_is_last_backward"),
    ("set_requires_gradient_sync", "set_reshard_after_backward"),
]


def in_mode(kind, mesh_shape, options, engine_options):
    mesh = init_device_mesh("cpu", mesh_shape)
    for how in ACCUMULATIONS:
        with hostile.collectives(kind):
            shard = sharded_with(engine_options, mesh=mesh, **options)
            train_both(*pair(shard=shard), functools.partial(accumulate, how), steps=2)


OFFLOAD = {"offload_policy": yafsdp.CPUOffloadPolicy()}
MODES = {
    "full": ((2,), {}, {}),
    "zero2": ((2,), {"reshard_after_forward": False}, {}),
    "budget": ((2,), {}, {"memory_budget": 7000}),
    "offload": ((2,), OFFLOAD, {"reduce": "reduce_scatter"}),
    "replicated": ((2, 1), {}, {}),
    "hybrid": ((2, 2), {}, {}),
    "hybrid-offload": ((2, 2), OFFLOAD, {}),
    "hpz": ((4,), {"reshard_after_forward": 2}, {}),
}


@pytest.mark.parametrize(
    "kind", ["late", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("plain", "early"))]
)
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_matches_the_twin_with_every_kind_of_accumulation(ranks, mode, kind):
    ranks.run(torch.Size(MODES[mode][0]).numel(), in_mode, kind, *MODES[mode])


def wide_net():
    return Net(functools.partial(Block, hidden=512), 6)


def memory(depth):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 192), nn.Linear(192, 192), nn.Linear(192, WIDTH))

    model, _ = pair(functools.partial(Net, block, depth), sharded_with(mp_policy=BF16))
    optimizer = yafsdp.AdamW(model.parameters())
    seen = []
    for step in range(4):
        optimizer.zero_grad()
        accumulate(["set_is_last_backward"], model, step, dist.get_rank())
        optimizer.step()
        stats = model.engine_stats()
        addresses = [p.piece().untyped_storage().data_ptr() for p in model.parameters()]
        seen.append((stats.allocations, stats.buffer_bytes, addresses))
    assert seen[1:] == seen[:-1]

    total = sum(p.numel() for p in model.parameters()) * 4
    for tensors in (
        list(model.parameters()),
        [p.grad for p in model.parameters()],
        [state["exp_avg"] for state in optimizer.state.values()],
    ):
        storages = {t.piece().untyped_storage() for t in tensors}
        share = sum(storage.nbytes() for storage in storages) / total
        assert share == pytest.approx(1 / dist.get_world_size(), rel=0.05)
    return stats.buffer_bytes


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_buffers_are_static_and_a_rank_holds_its_share(ranks, size):
    shallow, deep = ranks.run(size, memory, 4)[0], ranks.run(size, memory, 40)[0]
    assert deep - shallow == 4 * 36 * 6  # a flag for each parameter


def gradient_shards():
    model, _ = pair()
    seen = []
    for set_to_none in (False, False, True):
        accumulate(["set_is_last_backward"], model, 0, dist.get_rank())
        storages = [weakref.ref(p.grad.piece().untyped_storage()) for p in model.parameters()]
        seen.append([storage().data_ptr() for storage in storages])
        model.zero_grad(set_to_none)
        assert all((storage() is None) == set_to_none for storage in storages)
    assert seen[1:] == seen[:-1]


def test_gradient_shards_stay_in_place_until_zero_grad_frees_them(ranks):
    ranks.run(2, gradient_shards)


def gathers_per_step(options, engine_options):
    model, _ = pair(wide_net, sharded_with(engine_options, **options))
    counts = []
    for step in range(3):
        before = model.engine_stats().gathers
        accumulate(["set_is_last_backward"], model, step, dist.get_rank())
        counts.append(model.engine_stats().gathers - before)
    return counts


@pytest.mark.parametrize(
    ("options", "engine_options", "expected"),
    [
        # 7 units. Two blocks are still there at each of the five turns between the six passes.
        ({}, {}, 7 + 5 * 4),
        ({"reshard_after_forward": False}, {}, 7),
        ({}, {"memory_budget": 10**9}, 7),
        ({}, {"memory_budget": 110_000}, 7 + 5 * 2),
    ],
)
def test_nothing_resident_is_gathered_again(ranks, options, engine_options, expected):
    assert ranks.run(2, gathers_per_step, options, engine_options)[0] == [expected] * 3


def casts_per_step(optimizer):
    model, _ = pair(shard=sharded_with(mp_policy=BF16))
    optimizer = optimizer(model.parameters())
    cast, counts = kernels.cast, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "cast", lambda *args: (counts.append(step), cast(*args)))
        for step in range(3):
            accumulate((), model, step, dist.get_rank())
            optimizer.step()
            if step == 0:
                for parameter in model.parameters():
                    parameter.to_local()  # might be written to, so it costs one more cast
    return [counts.count(step) for step in range(3)]


def test_weights_are_cast_once_a_step_or_by_the_optimizer(ranks):
    assert ranks.run(2, casts_per_step, torch.optim.AdamW)[0] == [5, 5, 5]
    assert ranks.run(2, casts_per_step, yafsdp.AdamW)[0] == [5, 5, 0]


def writes_are_seen(reshard):
    model, twin = pair(shard=sharded_with(mp_policy=BF16, reshard_after_forward=reshard))
    weight, expected = model.blocks[1].up.weight, twin.blocks[1].up.weight
    fused = torch.optim.SGD([weight], lr=1.0, fused=True)
    held = []

    def fused_step():
        weight.grad = weight.detach().clone() / 2
        fused.step()

    def hold():
        held.append(weight.detach().to_local().numpy())
        held[0] /= 2

    def through_held():
        held[0] /= 2

    def assign():
        weight.data = weight.data / 2

    for halve in (
        lambda: weight.data.div_(2),
        lambda: weight.to_local().data.div_(2),
        lambda: weight._local_tensor.data.div_(2),
        fused_step,
        assign,
        hold,
        through_held,
        through_held,
    ):
        with torch.no_grad():
            loss_of(model, 0, 0)
            halve()
            expected /= 2
            assert loss_of(model, 0, 0) == loss_of(copy.deepcopy(twin).bfloat16(), 0, 0)


@pytest.mark.parametrize("reshard", [True, False])
def test_every_way_of_writing_weights_reaches_the_next_forward(ranks, reshard):
    ranks.run(2, writes_are_seen, reshard)


def meta_init():
    with torch.device("meta"):
        model = Net(tied=True)
    yafsdp.fully_shard(model.embed)
    shard_blocks(model)
    with pytest.raises(RuntimeError, match="to_empty"):
        loss_of(model, 0, 0)
    model.to_empty(device="cpu")
    twin = Net(tied=True)
    for each in (model, twin):
        torch.manual_seed(3)
        for module in each.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        torch.nn.init.trunc_normal_(each.blocks[0].up.weight)
        torch.nn.init.orthogonal_(each.blocks[1].up.weight)
        each.embed.weight.data[3].zero_()
    assert model.head.weight is model.embed.weight
    assert_same(model, twin, rtol=0, atol=0)
    train_both(model, twin)


@pytest.mark.parametrize("size", [1, 3])
def test_a_model_built_on_the_meta_device_initialises_like_the_twin(ranks, size):
    ranks.run(size, meta_init)


def quantized():
    with hostile.collectives("late"):
        model, twin = pair(wide_net, sharded_with({"quantize_gathers": True}))
        exact, _ = pair(wide_net)
        loss, expected = backward(model, 0, dist.get_rank()), twin_backward(twin, 0)
        backward(exact, 0, dist.get_rank())
    assert 0 < abs(loss - expected) < 0.01 * expected
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.full_tensor(), theirs)
        assert (ours.grad.full_tensor() - theirs.grad).norm() < 0.05 * theirs.grad.norm()
    assert model.engine_stats().gathered_bytes < 0.27 * exact.engine_stats().gathered_bytes


def test_8_bit_gathers_are_close_and_leave_the_masters_exact(ranks):
    ranks.run(2, quantized)


def kept_gradient():
    model, twin = pair()
    backward(model, 0, dist.get_rank())
    twin_backward(twin, 0)
    kept = [p.grad for p in model.parameters()]
    model.zero_grad()
    backward(model, 1, dist.get_rank())
    for ours, theirs in zip(kept, twin.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs.grad)


def test_a_gradient_kept_past_zero_grad_is_not_overwritten(ranks):
    ranks.run(2, kept_gradient)
