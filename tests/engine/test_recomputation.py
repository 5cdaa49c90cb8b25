"""Recomputation together with branches that only some ranks take, against the twin."""

import copy
import functools
import gc
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import yafsdp
from tests.engine import hostile
from tests.engine.twin import WIDTH, Block, Net, backward, check, pair, shard_blocks, train_both
from yafsdp import kernels

reentrant = functools.partial(checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpoint, use_reentrant=False)


class Turn:
    """Whether this rank takes the branches. The rank changes once the order has been learnt."""

    mine = False

    @staticmethod
    def work(model, step, rank):
        Turn.mine = rank == step // 2
        return backward(model, step, rank)


class Sometimes(Block):
    def forward(self, x):
        return super().forward(x) if Turn.mine else x


class Outer(nn.Module):
    """Calls an inner unit, and then takes a branch."""

    def __init__(self, around_body=lambda body, x: body(x)):
        super().__init__()
        self.inner, self.rare, self.around_body = Block(), nn.Linear(WIDTH, WIDTH), around_body

    def body(self, x):
        x = self.inner(x)
        return self.rare(x).tanh() if Turn.mine else x

    def forward(self, x):
        return self.around_body(self.body, x)


def with_inner_units(model):
    for block in model.blocks:
        if isinstance(block, Outer):
            yafsdp.fully_shard(block.inner)
    shard_blocks(model)


def check_blocks(kinds, run):
    def build():
        makers = iter(kinds)
        return Net(lambda: next(makers)(), len(kinds), lambda net, x: run(x, *net.blocks))

    check(build, with_inner_units, Turn.work)


def a_reentrant_block_and_then_one_whose_weights_one_rank_uses():
    check_blocks([Block, Sometimes] * 2, lambda x, a, b, c, d: d(reentrant(c, b(reentrant(a, x)))))


def a_non_reentrant_block_with_an_inner_unit_and_then_a_branch():
    check_blocks(
        [Outer] * 3, lambda x, *abc: functools.reduce(lambda x, b: non_reentrant(b, x), abc, x)
    )
    check_blocks([lambda: Outer(non_reentrant)] * 3, lambda x, a, b, c: c(b(a(x))))
    check_blocks([Outer, Sometimes], lambda x, a, b: b(non_reentrant(a, x)))


def one_rank_uses_no_weights_in_a_recomputation():
    for recompute in (reentrant, non_reentrant):

        def run(x, a, b, c, d, recompute=recompute):
            return recompute(d, recompute(lambda x: c(b(a(x))), x) * 2)

        check_blocks([Sometimes, Block, Sometimes, Sometimes], run)


def one_rank_throws_a_non_reentrant_result_away():
    def run(x, a, b, c):
        x = a(x)
        y = non_reentrant(b, x)
        return c(y if Turn.mine else x)

    check_blocks([Block, Outer, Block], run)


def a_non_reentrant_region_ends_with_calls_without_gradients_and_a_branch():
    def run(x, a, b, c, d):
        def region(x):
            x = a(x)
            with torch.no_grad():
                shift = d(c(b(x)))
            return (x + shift).tanh() if Turn.mine else x + shift

        return non_reentrant(region, x)

    check_blocks([Block] * 4, run)


class InChunks(torch.autograd.Function):
    """Recomputes each row apart, and only then takes their gradients one by one."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach()
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        rows = [row.requires_grad_() for row in ctx.x.clone().unbind()]
        with torch.enable_grad():
            outputs = [ctx.block(row) for row in rows]
        for output, row_grad in zip(outputs, grad, strict=True):
            output.backward(row_grad)
        return None, torch.stack([row.grad for row in rows])


def a_function_of_ones_own_recomputes_in_chunks():
    check_blocks([Block, Outer, Sometimes], lambda x, a, b, c: c(InChunks.apply(b, a(x))))


def selective_recomputation_and_offloading():
    save_matmuls = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )

    def run(x, a, b):
        with torch.autograd.graph.save_on_cpu():
            return reentrant(b, non_reentrant(a, x, context_fn=save_matmuls))

    check_blocks([Outer, Outer], run)


def a_gradient_is_taken_within_a_forward():
    def run(x, a, b):
        y = non_reentrant(b, non_reentrant(a, x))
        (slope,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        return y * slope

    model, twin = pair(functools.partial(Net, Outer, 2, lambda net, x: run(x, *net.blocks)))
    train_both(model, twin, Turn.work)


def recomputation_costs_no_gather_and_keeps_no_input():
    inputs = []

    def run(net, x):
        for block in net.blocks:
            inputs.append(weakref.ref(x.untyped_storage()))
            x = net.call(block, x)
        return x

    gathers = []
    for call in (lambda block, x: block(x), non_reentrant):
        model, _ = pair(functools.partial(Net, depth=6, run=run))
        model.call = call
        for step in range(3):
            before = model.engine_stats().gathers
            backward(model, step, 0)
        gathers.append(model.engine_stats().gathers - before)
    assert gathers[0] == gathers[1]
    gc.disable()
    try:
        model(torch.tensor([[1]]))
        assert not any(each() for each in inputs[-5:])
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "scenario",
    [
        a_reentrant_block_and_then_one_whose_weights_one_rank_uses,
        a_non_reentrant_block_with_an_inner_unit_and_then_a_branch,
        one_rank_uses_no_weights_in_a_recomputation,
        one_rank_throws_a_non_reentrant_result_away,
        a_non_reentrant_region_ends_with_calls_without_gradients_and_a_branch,
        a_function_of_ones_own_recomputes_in_chunks,
        pytest.param(selective_recomputation_and_offloading, marks=pytest.mark.slow),
        a_gradient_is_taken_within_a_forward,
        recomputation_costs_no_gather_and_keeps_no_input,
    ],
)
def test_recomputation(ranks, scenario):
    ranks.run(2, scenario)


class Tree(nn.Module):
    """Runs a random program of its children, nested recomputations, and branches by rank."""

    def __init__(self, rng, depth):
        super().__init__()
        self.kids = nn.ModuleList(Tree(rng, depth - 1) for _ in range(3 if depth else 0))
        self.weight = nn.Parameter(torch.randn(4, 4, dtype=torch.float64), rng.random() < 0.8)
        self.program = self.random_program(rng, 2)

    def random_program(self, rng, nesting):
        steps = []
        for _ in range(rng.randint(1, 3)):
            kind = rng.random()
            if kind < 0.35 and nesting:
                recompute = rng.choice([reentrant, non_reentrant])
                steps.append((recompute, self.random_program(rng, nesting - 1)))
            elif kind < 0.75 and self.kids:
                steps.append(("kid", rng.randrange(3)))
            else:
                steps.append(("own", rng.choice([{0}, {1}, {0, 1}])))
        return steps

    def run(self, program, turn, x):
        for kind, argument in program:
            if kind == "kid":
                x = self.kids[argument](x, turn)
            elif kind != "own":
                x = kind(functools.partial(self.run, argument, turn), x)
            elif turn in argument:
                x = kernels.linear(x, self.weight).tanh()
        return x

    def forward(self, x, turn):
        return self.run(self.program, turn, x)


def random_programs(seeds):
    def work(model, step, rank):
        generator = torch.Generator().manual_seed(100 * step + rank)
        x = torch.randn(3, 4, dtype=torch.float64, generator=generator, requires_grad=True)
        model(x * 2, (rank + step // 2) % 2).square().sum().backward()
        return x.grad

    class Root(Tree):
        def forward(self, x, turn):
            for kid in self.kids:
                x = super().forward(kid(x, turn), turn)
            return x * 2

    for seed in seeds:
        rng = random.Random(seed)
        torch.manual_seed(seed)
        twin = Root(rng, 2)
        model = copy.deepcopy(twin)
        for tree in reversed([each for each in model.modules() if isinstance(each, Tree)]):
            if tree is model or rng.random() < 0.8:
                yafsdp.fully_shard(tree, reshard_after_forward=rng.choice([None, None, False]))
        try:
            with hostile.collectives(hostile.MODES[seed % 3]):
                train_both(model, twin, work)
        except Exception as error:
            error.add_note(f"The seed is {seed}, on rank {dist.get_rank()}.")
            raise


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 15), marks=pytest.mark.slow)])
def test_random_nestings_match_the_twin(ranks, seeds):
    ranks.run(2, random_programs, seeds)
