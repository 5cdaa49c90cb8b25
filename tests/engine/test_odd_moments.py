"""Writes, freezing, dtypes and optimizers that are out of step: the twin's result, or an error."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import yafsdp
from tests.engine import hostile
from tests.engine.test_field_cases import Experts, SinkBlock
from tests.engine.twin import (
    BF16,
    WIDTH,
    Block,
    Net,
    assert_same,
    backward,
    batch,
    check,
    loss_of,
    pair,
    shard_blocks,
    train_both,
)

SCENARIOS = []
WRITTEN = "was written to while it was whole"


def scenario(function):
    SCENARIOS.append(function)
    return function


def evaluate(model, mode=torch.no_grad):
    with mode():
        return loss_of(model, 0, 0)


# Writes.


@scenario
def the_roots_weight_is_written_after_evaluation():
    writes = [
        nn.init.zeros_,
        nn.init.kaiming_uniform_,
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.data[3:].T[0].fill_(1),
        lambda weight: setattr(weight, "data", torch.ones(17, WIDTH)),
        lambda weight: torch.ones(17, WIDTH, out=weight.detach()),
    ]
    for mode in hostile.MODES:
        with hostile.collectives(mode):
            model, twin = pair(shard=functools.partial(shard_blocks, reshard_after_forward=False))
            for number, write in enumerate(writes):
                assert evaluate(
                    model, (torch.no_grad, torch.inference_mode)[number % 2]
                ) == evaluate(twin)
                with pytest.raises(RuntimeError, match=f"Linear.weight in 'Net.* {WRITTEN}"):
                    write(model.head.weight)
            evaluate(model)
            model.reshard()
            for each in (model, twin):
                nn.init.constant_(each.head.weight, 0.25)
            train_both(model, twin, steps=2)


@scenario
def the_roots_weight_is_written_after_a_forward_with_gradients():
    model, twin = pair()
    for write in (nn.init.zeros_, lambda weight: setattr(weight, "data", weight.data * 0)):
        loss_of(model, 0, 0)
        write(model.head.weight)
        with pytest.raises(RuntimeError, match=WRITTEN):
            model.state_dict()
    train_both(model, twin, steps=1)


@scenario
def the_roots_weight_is_read_after_evaluation():
    model, twin = pair()
    for each in (model, twin):
        backward(each, 0, 0)
        evaluate(each)
    torch.testing.assert_close(model.head.weight.grad.full_tensor(), twin.head.weight.grad)
    assert f"{model.head.weight[0, 0]:.3f}" == f"{twin.head.weight[0, 0]:.3f}"
    torch.save(model.head.weight, file := io.BytesIO())
    for copied in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(model.head.weight)):
        assert type(copied) is torch.Tensor and torch.equal(copied, twin.head.weight)
    for each in (model, twin):
        torch.optim.SGD(each.parameters(), 0.1).step()
    torch.testing.assert_close(model.head.weight.full_tensor(), twin.head.weight)


@scenario
def a_forward_writes_to_its_own_weights():
    class Clamping(Block):
        def forward(self, x):
            self.up.weight.data = self.up.weight.data.clamp(-0.1, 0.1)
            return super().forward(x)

    class Decaying(Block):
        def forward(self, x):
            self.norm.weight.data.mul_(0.999)
            return super().forward(x)

    renormalising = Net()
    renormalising.embed.max_norm = 1.0
    for model in map(shard_blocks, (Net(Clamping), Net(Decaying), renormalising)):
        for mode in (torch.no_grad, torch.enable_grad):
            with pytest.raises(RuntimeError, match=WRITTEN):
                evaluate(model, mode)


@scenario
def a_forward_writes_to_a_unit_that_has_been_prefetched():
    def run(net, x):
        student, teacher = net.blocks
        x = student(x)
        with torch.no_grad():
            for ours, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
                ours.copy_(theirs / 2)
            target = teacher(x)
        return x * target

    check(functools.partial(Net, depth=2, run=run))


@scenario
def a_weight_is_written_between_forward_and_backward():
    model, twin = pair()
    for each in (model, twin):
        loss = loss_of(each, 0, 0)
        with torch.no_grad():
            each.blocks[0].up.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        each.zero_grad()
    train_both(model, twin, steps=1)


@scenario
def a_hook_keeps_a_weight():
    """As docs/migrating.md says: a clone keeps the values, and a view shows a later unit's."""
    model, twin = pair()
    kept = []
    model.blocks[0].up.register_forward_hook(
        lambda up, *_: kept.extend([up.weight.detach().clone(), up.weight.detach()])
    )
    evaluate(model)
    assert torch.equal(kept[0], twin.blocks[0].up.weight)
    assert torch.equal(kept[1], twin.blocks[2].up.weight)


# Freezing.


@scenario
def layers_are_frozen_and_thawed_between_micro_batches():
    def work(model, step, rank, defer):
        for micro in range(2):
            if isinstance(model, yafsdp.FSDPModule):
                getattr(model, defer)(micro == 1)
            Experts.rank = rank
            for layer in (model.blocks[0], model.blocks[1].rare, model.head):
                layer.requires_grad_(micro == step)
            loss = backward(model, micro, rank)
        return loss

    replicas = init_device_mesh("cpu", (2, 1))
    for defer, mesh in (
        ("set_requires_gradient_sync", None),
        ("set_is_last_backward", None),
        ("set_requires_all_reduce", replicas),
    ):

        def build():
            model = Net(Experts, 2)
            for block in model.blocks:
                del block.idle  # Then one rank's gradients are exactly those of trainable layers.
            return model

        shard = functools.partial(shard_blocks, mesh=mesh)
        check(build, shard, functools.partial(work, defer=defer), steps=2)


@scenario
def layers_are_frozen_and_thawed_between_forward_and_backward():
    def work(model, step, rank):
        for micro in range(2):
            model.blocks[1].up.requires_grad_(True)
            model.blocks[2].requires_grad_(False)
            loss = loss_of(model, micro, rank)
            model.blocks[1].up.requires_grad_(micro == step)
            model.blocks[2].requires_grad_(True)
            loss.backward()
        return loss.detach()

    check(functools.partial(Net, SinkBlock), work=work)


@scenario
def the_head_is_thawed_after_evaluation_and_trained_alone():
    def work(model, step, rank):
        model.head.requires_grad_(False)
        with torch.no_grad():
            logits = model(batch(step, rank))
        (model.head.weight if step else model.head).requires_grad_(True)
        assert all(parameter.requires_grad for parameter in model.parameters())
        (loss := (logits @ model.head.weight).square().mean()).backward()
        return loss.detach()

    check(work=work, steps=2)


# Dtypes.


class Rotating(Block):
    def __init__(self, trainable=True):
        super().__init__()
        self.turn = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64), trainable)

    def forward(self, x):
        return (super().forward(x) * self.turn.conj()).imag


@scenario
def complex_weights():
    model, _ = check(functools.partial(Net, Rotating, 2), steps=2)
    with pytest.raises(ValueError, match="complex"):
        yafsdp.AdamW(model.parameters())

    real_sums = yafsdp.MixedPrecisionPolicy(reduce_dtype=torch.float32)
    refused = functools.partial(pytest.raises, ValueError, match=r"reduce_dtype .*complex64")
    for policy in (real_sums, BF16):
        with refused():
            yafsdp.fully_shard(Rotating(), mp_policy=policy)
    shard = functools.partial(shard_blocks, mp_policy=real_sums)
    model, twin = pair(functools.partial(Net, lambda: Rotating(trainable=False)), shard)
    train_both(model, twin, steps=1)
    with refused():
        loss_of(model.requires_grad_(), 0, 0)


@scenario
def a_policy_names_a_dtype_of_another_kind():
    for field in ("param_dtype", "reduce_dtype"):
        for dtype in (torch.int8, torch.complex64):
            with pytest.raises(ValueError, match=f"{field} is {dtype}"):
                yafsdp.fully_shard(Block(), mp_policy=yafsdp.MixedPrecisionPolicy(**{field: dtype}))


# Optimizers.


@scenario
def an_optimizer_holds_what_is_not_a_parameter():
    refused = functools.partial(pytest.raises, ValueError, match="after fully_shard")
    model = Net()
    originals = list(model.parameters())
    early = yafsdp.AdamW(originals)
    backward(shard_blocks(model), 0, 0)
    with refused():
        early.step()
    with refused():
        yafsdp.AdamW(originals)

    def assign_all():
        model.load_state_dict(yafsdp.full_state_dict(model), assign=True)

    def assign_one():
        model.head.weight = nn.Parameter(torch.ones(17, WIDTH))

    for replace in (assign_all, assign_one):
        optimizer = yafsdp.AdamW(model.parameters())
        replace()
        backward(model, 0, 0)
        with refused():
            optimizer.step()
    assign_one()
    optimizer = yafsdp.AdamW(model.parameters())  # The next forward shards the new weight.
    backward(model, 0, 0)
    with refused():
        optimizer.step()
    evaluate(model)
    for tensors in ([model.head.weight], list(model.state_dict().values())):
        with refused():
            yafsdp.AdamW(tensors)


@scenario
def an_optimizer_is_built_on_the_meta_device():
    with torch.device("meta"):
        model = shard_blocks(Net())
    _, twin = pair(shard=lambda model: None)
    optimizers = (
        yafsdp.AdamW(model.parameters(), eps=1e-3),
        torch.optim.AdamW(twin.parameters(), eps=1e-3),
    )
    model.to_empty(device="cpu").load_state_dict(twin.state_dict())
    for each, optimizer in zip((model, twin), optimizers, strict=True):
        backward(each, 0, 0)
        optimizer.step()
    assert_same(model, twin, grads=False)


@scenario
def a_layer_is_replaced_after_sharding():
    model, _ = pair()
    model.head = nn.Linear(WIDTH, 17, bias=False)
    with pytest.raises(RuntimeError, match=r"head\.weight was added after fully_shard"):
        backward(model, 0, 0)


@scenario
def a_hook_on_a_parameters_gradient_would_not_run():
    model = Net()
    model.head.weight.register_hook(torch.zeros_like)
    for register in (shard_blocks, lambda model: model.head.weight.register_hook(torch.zeros_like)):
        with pytest.warns(UserWarning, match="register_post_accumulate_grad_hook"):
            register(model)


@pytest.mark.parametrize("function", SCENARIOS)
def test_odd_moment(ranks, function):
    ranks.run(2, function)
