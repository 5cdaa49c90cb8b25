"""A sharded model beside its twin: one unsharded copy that sees every rank's batch."""

import copy
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import yafsdp
from tests.engine import hostile
from yafsdp.engine import ShardedTensor

WIDTH = 12
BF16 = yafsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=20):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """`run(net, x)` decides how the blocks are called."""

    def __init__(self, block=Block, depth=4, run=None, tied=False):
        super().__init__()
        self.embed = nn.Embedding(17, WIDTH, padding_idx=1)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 17, bias=False)
        self.run = run
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.run is not None:
            return self.head(self.run(self, x))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def shard_blocks(model, **options):
    for block in model.blocks:
        yafsdp.fully_shard(block, **options)
    return yafsdp.fully_shard(model, **options)


def on_nodes_of(size):
    """Within it, each `size` ranks in a row count as a node."""
    return mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(size))


def batch(step, rank, device="cpu"):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randint(17, (2, 5), generator=generator).to(device)


def loss_of(model, step, rank):
    tokens = batch(step, rank, next(model.parameters()).device)
    logits = model(tokens).float()
    return nn.functional.cross_entropy(
        logits.flatten(0, 1), tokens.roll(1).flatten().to(logits.device)
    )


def backward(model, step, rank):
    loss = loss_of(model, step, rank)
    loss.backward()
    return loss.detach()


def comparable(ours, theirs):
    """Each rank compares its own rows, which takes no communication."""
    assert ours.shape == theirs.shape
    if isinstance(ours, ShardedTensor):
        return ours.piece(), ours.split_rule.cut(theirs.detach())
    return ours.detach(), theirs.detach()


def assert_same(model, twin, grads=True, **tolerance):
    ours, theirs = dict(model.named_parameters()), dict(twin.named_parameters())
    assert list(ours) == list(theirs)
    for name, expected in theirs.items():
        pairs = [(ours[name], expected), (ours[name].grad, expected.grad)][: 1 + grads]
        for kind, (a, b) in zip(("weight", "gradient"), pairs, strict=False):
            assert (a is None) == (b is None), f"{kind} of {name}: {a} against {b}"
            if b is not None:
                torch.testing.assert_close(
                    *comparable(a, b),
                    check_device=False,
                    msg=lambda text, kind=kind, name=name: f"{kind} of {name}: {text}",
                    **tolerance,
                )


def pair(build=Net, shard=shard_blocks, device="cpu"):
    torch.manual_seed(0)
    twin = build().to(device)
    model = copy.deepcopy(twin)
    shard(model)
    return model, twin


def twin_backward(twin, step, work=backward):
    """The mean over the ranks of what `work` does on each; returns this rank's result."""
    results = [work(twin, step, rank) for rank in range(dist.get_world_size())]
    for parameter in twin.parameters():
        if parameter.grad is not None:
            parameter.grad /= dist.get_world_size()
    return results[dist.get_rank()]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def train_both(model, twin, work=backward, steps=3, optimizer=sgd, **tolerance):
    """`work(model, step, rank)` runs forward and backward, and returns a loss to compare."""
    optimizers = [optimizer(each.parameters()) for each in (model, twin)]
    for step in range(steps):
        loss = work(model, step, dist.get_rank())
        torch.testing.assert_close(loss, twin_backward(twin, step, work), **tolerance)
        assert_same(model, twin, **tolerance)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same(model, twin, **tolerance)


def check(build=Net, shard=shard_blocks, work=backward, device="cpu", **options):
    """Trains a sharded model and its twin under each kind of collective."""
    for mode in hostile.MODES:
        with hostile.collectives(mode):
            model, twin = pair(build, shard, device)
            train_both(model, twin, work, **options)
    tolerance = {name: options[name] for name in ("rtol", "atol") if name in options}
    whole = yafsdp.full_state_dict(model)
    torch.testing.assert_close(whole, twin.state_dict(), check_device=False, **tolerance)
    return model, twin
