"""A backward that is followed by more micro-batches waits for nothing, and `.grad` is right."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import yafsdp
from tests.engine import hostile
from tests.engine.test_training import sharded_with
from tests.engine.twin import (
    Net,
    assert_same,
    backward,
    loss_of,
    on_nodes_of,
    pair,
    twin_backward,
)
from yafsdp import kernels
from yafsdp.engine.reduce import GradientReducer
from yafsdp.engine.stats import EngineMeter

REDUCTIONS = {"reduce_scatter": 2, "all_to_all": 2, "two_hop": 4}


@pytest.fixture(params=REDUCTIONS)
def run(ranks, request):
    return lambda function, *args: ranks.run(
        REDUCTIONS[request.param], function, request.param, *args
    )


def accumulating_pair(reduce, build=Net):
    with on_nodes_of(2):
        model, twin = pair(build, sharded_with({"reduce": reduce}))
    model.set_is_last_backward(False)
    return model, twin


def add_mean_gradient(twin, step):
    """As `twin_backward`, but what the twin already holds is not divided again."""
    for rank in range(size := dist.get_world_size()):
        (loss_of(twin, step, rank) / size).backward()


def waits_at_the_end(reduce):
    model, _ = accumulating_pair(reduce)
    counts, finish = [], GradientReducer.end_backward

    def counted(reducer):
        with mock.patch.object(
            EngineMeter, "wait", autospec=True, side_effect=EngineMeter.wait
        ) as wait:
            finish(reducer)
        counts.append(wait.call_count)

    with mock.patch.object(GradientReducer, "end_backward", counted):
        for micro in range(3):
            model.set_is_last_backward(micro == 2)
            backward(model, micro, dist.get_rank())
    return counts


def test_only_the_last_backward_ends_with_waits(run):
    first, second, last = run(waits_at_the_end)[0]
    assert first == second == 0 < last


def next_forward_beside_a_slow_peer(reduce):
    """Rank 1 sends its last gradients only once rank 0 has returned from backward."""
    model, twin = accumulating_pair(reduce)
    backward(model, 0, dist.get_rank())
    signal, send = dist.new_group(), GradientReducer.reduce
    returned = torch.zeros(1)

    def late(reducer, flats):
        if dist.get_rank() == 1 and list(flats) == [0]:
            dist.recv(returned, src=0, group=signal)
        send(reducer, flats)

    with mock.patch.object(GradientReducer, "reduce", late):
        backward(model, 1, dist.get_rank())
    if dist.get_rank() == 0:
        dist.send(returned, dst=1, group=signal)
    for step in range(2):
        add_mean_gradient(twin, step)
    assert_same(model, twin)


def test_a_backward_returns_before_a_slow_peer_has_sent_its_last_gradients(run):
    run(next_forward_beside_a_slow_peer)


def one_rank_looks(reduce):
    model, twin = accumulating_pair(reduce)
    for micro in range(4):
        model.set_is_last_backward(micro == 3)
        backward(model, micro, dist.get_rank())
        add_mean_gradient(twin, micro)
        if dist.get_rank() == micro % 2 or micro == 3:
            assert_same(model, twin)


def test_one_rank_alone_may_read_gradients_between_micro_batches(run):
    run(one_rank_looks)


def hold(model):
    return [parameter.grad for parameter in model.parameters()]


def clip(model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def step(model):
    sharded = isinstance(model, yafsdp.FSDPModule)
    (yafsdp.AdamW if sharded else torch.optim.AdamW)(model.parameters(), eps=1e-3).step()


def replace(model):
    model.head.weight.grad = torch.ones_like(model.head.weight)


def interrupted(reduce, mode):
    zero_in_place = lambda model: model.zero_grad(set_to_none=False)  # noqa: E731
    for act in (torch.nn.Module.zero_grad, zero_in_place, clip, step, replace):
        with hostile.collectives(mode):
            model, twin = accumulating_pair(reduce)
            for micro in range(3):
                backward(model, micro, dist.get_rank())
                add_mean_gradient(twin, micro)
                for each in (model, twin) if micro < 2 else ():
                    act(each)
            assert_same(model, twin)


@pytest.mark.parametrize("mode", ["late", pytest.param("plain", marks=pytest.mark.slow)])
def test_whatever_touches_gradients_between_micro_batches_sees_all_of_them(run, mode):
    run(interrupted, mode)


def held_gradients(reduce):
    for view in (lambda grad: grad, lambda grad: grad.to_local()):
        with hostile.collectives("late"):
            model, twin = accumulating_pair(reduce)
            backward(model, 0, dist.get_rank())
            held = list(map(view, hold(model)))
            backward(model, 1, dist.get_rank())
            seen = [each.clone() for each in held]
            for micro in range(2):
                add_mean_gradient(twin, micro)
            assert_same(model, twin)
            for each, grad in zip(seen, hold(model), strict=True):
                assert torch.equal(each, view(grad))


def test_a_gradient_taken_before_a_micro_batch_includes_it_afterwards(run):
    run(held_gradients)


def unused_parameters(reduce):
    """Only rank 1 uses `extra`, and only in the first micro-batch. Nobody uses `idle`."""

    def with_extra(net, x):
        for block in net.blocks:
            x = block(x)
        return x * net.extra if net.uses_extra else x

    def build():
        net = Net(run=with_extra)
        net.extra, net.idle = (torch.nn.Parameter(torch.rand(12)) for _ in range(2))
        return net

    def work(model, step, rank):
        for micro in range(2):
            model.uses_extra = (rank, micro) == (1, 0)
            backward(model, micro, rank)

    with hostile.collectives("late"):
        model, twin = accumulating_pair(reduce, build)
        work(model, 0, dist.get_rank())
        twin_backward(twin, 0, work)
        assert_same(model, twin)
    assert model.idle.grad is None and model.extra.grad is not None


def test_a_parameter_gets_a_gradient_if_any_rank_used_it_in_any_micro_batch(run):
    run(unused_parameters)


def two_models():
    """On rank 0 the first model's last hop is still to be sent when the second model reduces."""
    pairs = [accumulating_pair("two_hop") for _ in range(2)]
    sum_pieces = kernels.sum_pieces

    def slowly(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.3)
        sum_pieces(*args, **kwargs)

    slow = mock.patch.object(kernels, "sum_pieces", slowly)
    with slow if dist.get_rank() == 0 else contextlib.nullcontext():
        for number, (model, twin) in enumerate(pairs):
            backward(model, number, dist.get_rank())
            add_mean_gradient(twin, number)
        for model, twin in pairs:
            assert_same(model, twin)


def test_two_models_keep_their_second_hops_in_order(ranks):
    ranks.run(4, two_models)
