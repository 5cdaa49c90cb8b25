"""A flat that is laid out in several parts trains like any other. See Note [Parts]."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yafsdp
from tests.engine import hostile
from tests.engine.test_training import OFFLOAD, accumulate, sharded_with
from tests.engine.twin import (
    BF16,
    WIDTH,
    Net,
    backward,
    on_nodes_of,
    pair,
    train_both,
    twin_backward,
)
from yafsdp.engine.flat import flat_of


def awkward_net():
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 34), nn.Linear(34, 70), nn.Linear(70, WIDTH))

    return Net(block, depth=3)


def in_parts(engine_options, **options):
    with on_nodes_of(2):
        model, twin = pair(awkward_net, sharded_with(engine_options, **options))
    assert len(flat_of(model.blocks[0][0].weight).layout.parts) > 1
    return model, twin


def adamw(parameters):
    parameters = list(parameters)
    if flat_of(parameters[0]) is not None:
        return yafsdp.AdamW(parameters, lr=1e-2, eps=1e-4, max_grad_norm=0.1)
    optimizer = torch.optim.AdamW(parameters, lr=1e-2, eps=1e-4)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(parameters, 0.1) and None)
    return optimizer


def train(reduce, options, as_on_nccl):
    work = functools.partial(accumulate, ["set_is_last_backward"])
    with hostile.as_on_nccl() if as_on_nccl else hostile.collectives("late"):
        train_both(*in_parts({"reduce": reduce}, **options), work, optimizer=adamw)


@pytest.mark.parametrize("as_on_nccl", [False, True])
@pytest.mark.parametrize(
    ("reduce", "options"),
    [
        ("reduce_scatter", {}),
        ("all_to_all", OFFLOAD),
        ("two_hop", {}),
        ("two_hop", {"reshard_after_forward": 2}),
    ],
    ids=["reduce_scatter", "offload", "two_hop", "hpz"],
)
def test_training_matches_the_twin(ranks, reduce, options, as_on_nccl):
    ranks.run(4, train, reduce, options, as_on_nccl)


def narrow_gathers(engine_options, options):
    model, twin = in_parts(engine_options, **options)
    backward(model, 0, dist.get_rank())
    twin_backward(twin, 0)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert (ours.grad.full_tensor() - theirs.grad).norm() < 0.05 * theirs.grad.norm()


@pytest.mark.parametrize("how", [({"quantize_gathers": True}, {}), ({}, {"mp_policy": BF16})])
def test_narrow_gathers_are_close(ranks, how):
    ranks.run(4, narrow_gathers, *how)


def launches():
    with hostile.as_on_nccl():
        model, _ = in_parts({"reduce": "reduce_scatter"})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            backward(model, 0, dist.get_rank())
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    stats = model.engine_stats()
    assert sum("gather" in name for name in names) == stats.gathers
    assert sum("reduce_scatter" in name for name in names) == stats.reduces


def test_the_parts_of_a_flat_travel_in_one_call(ranks):
    ranks.run(4, launches)
