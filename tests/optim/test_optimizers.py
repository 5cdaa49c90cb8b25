"""Stock optimizers, clipping and `yafsdp.AdamW` on sharded parameters."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import yafsdp
from tests.engine.twin import (
    BF16,
    assert_same,
    backward,
    loss_of,
    pair,
    shard_blocks,
    train_both,
    twin_backward,
)

ADAM = {"lr": 1e-2, "eps": 1e-4}


def stock_optimizers():
    optim = torch.optim
    for optimizer in (
        functools.partial(optim.AdamW, **ADAM, foreach=False, amsgrad=True),
        functools.partial(optim.AdamW, **ADAM, foreach=True),
        functools.partial(optim.AdamW, **ADAM, fused=True),
        functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
        functools.partial(optim.RMSprop, **ADAM),
        functools.partial(optim.Adagrad, **ADAM),
        functools.partial(optim.NAdam, **ADAM),
        functools.partial(optim.Adamax, **ADAM),
        functools.partial(optim.Adafactor, foreach=False),
    ):
        train_both(*pair(), optimizer=optimizer, steps=2)
    # Muon orthogonalises in bf16, where a last-bit difference in a gradient shows.
    muon = lambda parameters: optim.Muon([p for p in parameters if p.dim() == 2])  # noqa: E731
    train_both(*pair(), optimizer=muon, steps=1, rtol=0, atol=1e-4)


def test_stock_optimizers_match_the_twin(ranks):
    ranks.run(3, stock_optimizers)


def clipping():
    for order in (2.0, 1.0, math.inf):
        for foreach in (None, False):
            model, twin = pair()
            backward(model, 0, dist.get_rank())
            twin_backward(twin, 0)
            norms = []
            for each in (model, twin):
                each.blocks[0].norm.weight.grad.mul_(1e4)  # all of it on one rank
                norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1, order, True, foreach))
            torch.testing.assert_close(norms[0].full_tensor(), norms[1])
            assert f"{norms[0]:.1f}" == f"{norms[1]:.1f}" and norms[0].item() > 1
            assert_same(model, twin, rtol=1e-5, atol=1e-9)

    if dist.get_rank() == 1:
        next(p for p in model.parameters() if p.rows).grad.to_local().view(-1)[0] = math.nan
    assert nn.utils.get_total_norm([p.grad for p in model.parameters()], math.inf).isnan()


def test_clipping_uses_the_global_norm(ranks):
    ranks.run(3, clipping)


def scaler():
    model, twin = pair()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, 0, dist.get_rank())).backward()
    if dist.get_rank() == 1:
        next(p for p in model.parameters() if p.rows).grad.to_local().view(-1)[0] = math.inf
    scaler.step(optimizer)
    assert_same(model, twin, grads=False, rtol=0, atol=0)


def test_an_overflow_on_one_rank_makes_the_loss_scaler_skip_on_all(ranks):
    ranks.run(2, scaler)


def groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() <= 1]
    return [
        {"params": matrices, "weight_decay": 0.1},
        {"params": vectors, "weight_decay": 0.0, "betas": (0.8, 0.9), "lr": 3e-3},
    ]


def fused_against_stock(mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape)
    model, twin = pair(shard=functools.partial(shard_blocks, mesh=mesh))
    ours = yafsdp.AdamW(groups(model), **ADAM, max_grad_norm=0.3)
    stock = torch.optim.AdamW(groups(twin), **ADAM)
    for step in range(8):
        backward(model, step, dist.get_rank())
        twin_backward(twin, step)
        for each in (model, twin):
            if step == 2:
                each.blocks[1].up.weight.grad = None
            if step == 3:
                each.head.weight.grad.mul_(30)
        expected = nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
        if step == 5:
            saved = copy.deepcopy(ours.state_dict())
            ours = yafsdp.AdamW(groups(model), max_grad_norm=0.3)
            ours.load_state_dict(saved)
        for optimizer in (ours, stock):
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
        torch.testing.assert_close(ours.grad_norm, expected)
        assert_same(model, twin, grads=False)


@pytest.mark.parametrize("mesh_shape", [(1,), (3,), (2, 2)])
def test_adamw_matches_the_stock_one_with_clipping_and_groups(ranks, mesh_shape):
    ranks.run(math.prod(mesh_shape), fused_against_stock, mesh_shape)


def skipped_step():
    shard = functools.partial(shard_blocks, mp_policy=BF16)
    models = [pair(shard=shard)[0] for _ in range(2)]
    optimizers = [yafsdp.AdamW(model.parameters(), **ADAM) for model in models]
    for step in range(3):
        for model, optimizer in zip(models, optimizers, strict=True):
            if step == 1 and model is models[0]:
                scale = math.inf if dist.get_rank() == 1 else 1.0
                (loss_of(model, 9, 0) * scale).backward()
                optimizer.step()
                optimizer.zero_grad()
                assert not optimizer.grad_norm.isfinite()
            backward(model, step, dist.get_rank())
            optimizer.step()
            optimizer.zero_grad()
    for a, b in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(a.full_tensor(), b.full_tensor())
        assert optimizers[0].state[a]["step"] == 3


def test_a_non_finite_gradient_on_one_rank_leaves_no_trace(ranks):
    ranks.run(2, skipped_step)


def decay_only(optimizer):
    model, twin = pair()
    (loss_of(model, 0, 0) * 0).backward()
    optimizer(groups(model), lr=0.5).step()
    for ours, before in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), before * (0.95 if ours.dim() > 1 else 1))


def small_updates(optimizer):
    layer = nn.Linear(64, 4, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = optimizer(
        yafsdp.fully_shard(layer, mp_policy=BF16).parameters(), lr=1e-5, weight_decay=0
    )
    for _ in range(100):
        layer(torch.ones(64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    moved = 1 - next(layer.parameters()).full_tensor()
    torch.testing.assert_close(moved, torch.full_like(moved, 1e-3), rtol=0.01, atol=0)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, yafsdp.AdamW])
@pytest.mark.parametrize("scenario", [decay_only, small_updates])
def test_decay_follows_groups_and_small_updates_add_up(ranks, scenario, optimizer):
    ranks.run(2, scenario, optimizer)
