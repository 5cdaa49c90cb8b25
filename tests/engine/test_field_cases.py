"""Disorderly models, of the kinds that have broken other engines, against the twin."""

import dataclasses
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import yafsdp
from tests.engine import hostile
from tests.engine.twin import (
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
    twin_backward,
)
from yafsdp import kernels

CASES = {}


def case(size=2):
    def register(function):
        CASES[function.__name__] = size, function
        return function

    return register


class SinkBlock(Block):
    """Writes its weight gradients straight into the reduce buffer, one of them twice."""

    def forward(self, x):
        hidden = kernels.linear(self.norm(x), self.up.weight) * kernels.linear(x, self.up.weight)
        return x + kernels.linear((hidden + self.up.bias).tanh(), self.down.weight) + self.down.bias


@case()
def tied_in_one_unit_and_in_two():
    def apart(model):
        yafsdp.fully_shard(model.head)
        yafsdp.fully_shard(model.embed)
        shard_blocks(model)

    def root_borrows(model):
        yafsdp.fully_shard(model.embed)
        shard_blocks(model)

    def listed(model):
        yafsdp.fully_shard([model.embed, model.head])
        shard_blocks(model)

    for shard in (shard_blocks, apart, root_borrows, listed):
        model, _ = check(functools.partial(Net, tied=True), shard)
        state = yafsdp.full_state_dict(model)
        assert state["head.weight"] is state["embed.weight"]


@case()
def a_submodule_shared_by_two_blocks():
    def build():
        model = Net(SinkBlock)
        model.blocks[3].up = model.blocks[0].up
        return model

    check(build)


class Adapted(Block):
    def __init__(self):
        super().__init__(hidden=256)
        self.requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)

    def forward(self, x):
        return super().forward(x) + self.b(self.a(x))


@case()
def frozen_blocks_with_adapters():
    def build(depth):
        model = Net(Adapted, depth)
        model.embed.requires_grad_(False)
        model.blocks[0].requires_grad_(False)
        model.blocks[2].requires_grad_(False)
        return model

    six, twelve = (check(functools.partial(build, depth))[0] for depth in (6, 12))
    assert twelve.engine_stats().buffer_bytes < 1.01 * six.engine_stats().buffer_bytes
    frozen = six.blocks[1].up.weight.observer.owner
    assert frozen.gradients.buffer is None and frozen.copy is None


@case()
def frozen_and_thawed_after_sharding():
    def work(model, step, rank):
        model.blocks[1].up.requires_grad_(step == 1)
        model.blocks[2].requires_grad_(step != 1)
        return backward(model, step, rank)

    check(functools.partial(Net, Adapted), work=work)


class Experts(Block):
    rank = 0

    def __init__(self):
        super().__init__()
        self.rare, self.idle = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(self.rare(x)) if Experts.rank == 0 else x


@case()
def a_branch_on_one_rank_and_a_parameter_on_none():
    def work(model, step, rank):
        Experts.rank = (rank + step) % 2
        return backward(model, step, rank)

    model, _ = check(functools.partial(Net, Experts), work=work)
    model.set_reduce_scatter_unused_params(True)
    work(model, 0, dist.get_rank())
    assert not model.blocks[0].idle.weight.grad.full_tensor().any()


@case()
def a_result_that_one_rank_throws_away():
    def run(net, x):
        for index, block in enumerate(net.blocks):
            y = block(x)
            x = x if index % 2 == Experts.rank else y
        return x

    def work(model, step, rank):
        Experts.rank = rank
        return backward(model, step, rank)

    check(functools.partial(Net, run=run), work=work)


def summed(model, step, rank):
    loss = loss_of(model, step, rank) + loss_of(model, step + 50, rank)
    loss.backward()
    return loss.detach()


def one_by_one(model, step, rank):
    first, second = loss_of(model, step, rank), loss_of(model, step + 50, rank)
    first.backward(retain_graph=True)
    second.backward()
    first.backward()
    return first.detach()


@case()
def two_forwards():
    for work in (summed, one_by_one):
        for reshard in (None, False):
            shard = functools.partial(shard_blocks, reshard_after_forward=reshard)
            check(functools.partial(Net, SinkBlock), shard, work)


def recomputation(reentrant):
    recompute = functools.partial(checkpoint, use_reentrant=reentrant)

    class Inside(SinkBlock):
        def forward(self, x):
            return recompute(super().forward, recompute(super().forward, x))

    def each(net, x):
        for block in net.blocks:
            x = recompute(block, x)
        return x

    def three_at_once(net, x):
        return net.blocks[4](recompute(nn.Sequential(*net.blocks[1:4]), net.blocks[0](x)))

    def frozen_embedding(net, x):
        return each(net, x.detach().requires_grad_(reentrant))

    builds = [functools.partial(Net, Inside)]
    builds += [
        functools.partial(Net, SinkBlock, 5, run) for run in (each, three_at_once, frozen_embedding)
    ]
    for build in builds:
        for work in (backward, summed, one_by_one):
            check(build, work=work, steps=2)


@case()
def reentrant_recomputation():
    recomputation(True)


@case()
def non_reentrant_recomputation():
    recomputation(False)


@case()
def units_called_twice_and_in_other_orders():
    orders = [(0, 1, 2, 3), (2, 0, 0, 3, 1, 0), (3, 2), (0, 2, 0, 2, 1, 3)]

    def run(net, x):
        return functools.reduce(lambda x, index: net.blocks[index](x), net.order, x)

    def work(model, step, rank):
        model.order = orders[step]
        return backward(model, step, rank)

    check(functools.partial(Net, SinkBlock, run=run), work=work, steps=4)


@case()
def a_block_that_calls_one_with_the_same_slot():
    class Calling(Block):
        def forward(self, x, other=None, bias=0):
            if other is not None:
                x = other(self.norm(x), bias=self.down.bias)
            return super().forward(x * (1 + bias))

    def run(net, x):
        return net.blocks[1](net.blocks[0](x, net.blocks[2]), net.blocks[3])

    check(functools.partial(Net, Calling, run=run))


@dataclasses.dataclass(frozen=True)
class Carried:
    hidden: torch.Tensor
    extras: dict


class Opaque:
    def __init__(self, hidden):
        self.hidden = hidden


@case()
def containers_and_keywords():
    class Structured(Block):
        def forward(self, *, carried):
            hidden = super().forward(carried.hidden)
            extras = {"bias": [self.down.bias[None], *carried.extras["bias"]]}
            return Carried(hidden, extras) if len(extras["bias"]) != 2 else Opaque(hidden)

    def run(net, x):
        carried = net.blocks[0](carried=Carried(x, {"bias": []}))
        carried = Carried(net.blocks[1](carried=carried).hidden, {"bias": [x, x]})
        for block in net.blocks[2:]:
            carried = block(carried=carried)
        return carried.hidden * sum(carried.extras["bias"])

    check(functools.partial(Net, Structured, 5, run))


@case()
def a_loss_that_leaves_by_a_side_door_and_an_output_changed_in_place():
    class Leaky(Block):
        def forward(self, x):
            y = super().forward(x)
            self.extra = self.up(y).square().mean()
            return (y * 1).view(-1, 5, WIDTH)

    def run(net, x):
        for block in net.blocks:
            x = block(x).mul_(0.5)
        return x + sum(vars(block).pop("extra") for block in net.blocks)

    check(functools.partial(Net, Leaky, run=run))


class Bomb(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise ArithmeticError


@case()
def a_retry_after_an_exception():
    class Fragile(SinkBlock):
        fails = None

        def forward(self, x):
            if self.fails == "forward":
                raise KeyboardInterrupt
            return super().forward(Bomb.apply(x) if self.fails else x)

    def work(model, step, rank):
        if isinstance(model, yafsdp.FSDPModule):
            sharded = list(model.parameters())
            model.blocks[1].fails = ("forward", "backward")[step % 2]
            with pytest.raises((KeyboardInterrupt, ArithmeticError)):
                backward(model, step, rank)
            model.blocks[1].fails = None
            assert all(a is b for a, b in zip(sharded, model.parameters(), strict=True))
        return backward(model, step, rank)

    check(functools.partial(Net, Fragile), work=work, steps=4)


@case(3)
def tiny_scalar_and_empty_parameters():
    class Tiny(nn.Module):
        def __init__(self):
            super().__init__()
            shapes = [(1,), (2,), (7,), (), (0, 3), (1, 1, 5)]
            self.values = nn.ParameterList(torch.randn(shape) for shape in shapes)

        def forward(self, x):
            return x * sum(value.sin().sum() for value in self.values).tanh()

    model, _ = check(functools.partial(Net, Tiny), optimizer=torch.optim.Adam)
    held = torch.tensor([p.to_local().numel() for p in model.parameters()])
    dist.all_reduce(held)
    assert held.tolist() == [p.numel() for p in model.parameters()]


@case()
def several_dtypes_in_a_unit():
    class Mixed(Block):
        def __init__(self):
            super().__init__()
            self.narrow = nn.Parameter(torch.ones(WIDTH, dtype=torch.bfloat16))
            self.wide = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))
            self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)

        def forward(self, x):
            assert (self.narrow.dtype, self.wide.dtype) == (torch.bfloat16, torch.float64)
            return (super().forward(x) * self.narrow * self.wide).float()[..., self.order]

    model, twin = pair(functools.partial(Net, Mixed))
    backward(model, 0, dist.get_rank())
    twin_backward(twin, 0)
    assert_same(model, twin, rtol=1e-2, atol=1e-7)  # bf16's last bit; dtypes are compared too


@case()
def a_frozen_reference_beside_the_policy():
    for mode in hostile.MODES:
        with hostile.collectives(mode):
            (model, twin), references = pair(), pair(functools.partial(Net, depth=3))

            def work(each, step, rank, model=model, references=references):
                loss = loss_of(each, step, rank)
                with torch.no_grad():
                    weight = loss_of(references[each is not model], step, rank)
                (loss * weight).backward()
                return weight

            train_both(model, twin, work)


@case()
def two_models_in_one_graph_and_units_without_a_root():
    def shard(model):
        for module in (model.embed, *model.blocks, model.head):
            yafsdp.fully_shard(module)

    check(functools.partial(Net, SinkBlock, tied=True), shard)


@case()
def the_roots_weights_after_its_forward():
    def work(model, step, rank):
        logits = model(batch(step, rank))
        loss = (logits @ model.head.weight).square().mean()
        loss.backward()
        return loss.detach()

    check(work=work)


@case()
def a_gradient_penalty():
    def run(net, x):
        y = functools.reduce(lambda x, block: block(x), net.blocks, x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y + slope.square()

    def build():
        return Net(run=run).double()  # second derivatives magnify rounding

    check(build, functools.partial(shard_blocks, reshard_after_forward=False))
    model, _ = pair(build)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(model, 0, dist.get_rank())
    model.reset_iter_state()


@case()
def inference_before_and_between_steps():
    def work(model, step, rank):
        with torch.inference_mode():
            expected = loss_of(model, step, rank)
            assert len(model.state_dict()) == 26
        loss = backward(model, step, rank)
        assert loss == expected
        return loss

    check(work=work)


@case()
def nothing_outlives_its_model_or_its_step():
    model, _ = pair()
    logits = model(batch(0, 0))
    activation = weakref.ref(logits)
    logits.sum().backward()
    del logits
    assert activation() is None
    shard = weakref.ref(model.blocks[0].up.weight.piece().untyped_storage())
    del model
    gc.collect()
    assert shard() is None


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("reentrant_recomp" in name)) for name in CASES],
)
def test_field_case(ranks, name):
    ranks.run(*CASES[name])
