"""What training scripts do around the model: swap weights, thaw them, retry, chunk the loss."""

import functools
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import yafsdp
from tests.engine.twin import (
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
from yafsdp.engine import runtime
from yafsdp.engine.agreement import RankAgreement


def with_head_apart(model):
    yafsdp.fully_shard(model.head)
    shard_blocks(model)


class Headless(Net):
    def forward(self, tokens):
        return functools.reduce(lambda x, block: block(x), self.blocks, self.embed(tokens))


def a_recomputed_block_returns_its_input():
    class Passing(Block):
        def forward(self, x, bias):
            hidden = self.up(self.norm(x)).tanh()
            bias = hidden.sin() if bias is None else bias
            return x + self.down(hidden + bias), bias

    def run(net, x):
        def two_blocks(first, *carried):
            return net.blocks[first + 1](*net.blocks[first](*carried))

        carried = x, None
        for first in (0, 2, 4):
            carried = checkpoint(two_blocks, first, *carried, use_reentrant=False)
        return carried[0]

    check(functools.partial(Net, Passing, 6, run))


def weights_are_swapped_out_and_back():
    model, twin = pair()
    for each in (model, twin):
        saved = [parameter.data for parameter in each.parameters()]
        for parameter in each.parameters():
            parameter.data = parameter.data / 2
        with torch.no_grad():
            each.halved = loss_of(each, 0, 0)
        for parameter, values in zip(each.parameters(), saved, strict=True):
            parameter.data = values
    assert model.halved == twin.halved
    train_both(model, twin)


def two_views_of_a_weight_are_written():
    model, twin = pair()
    for weight in (model.head.weight, twin.head.weight):
        top, bottom = weight.data[:6], weight.data[4:][1:]
        top.fill_(3)
        weight.data.add_(1)
        bottom.mul_(2)
    assert_same(model, twin, rtol=0, atol=0)


def a_module_assigns_to_its_weight_in_evaluation():
    class Clamping(Block):
        def forward(self, x):
            self.up.weight.data = self.up.weight.data.clamp(-100, 100)
            return super().forward(x)

    model, twin = pair(functools.partial(Net, Clamping))
    with torch.no_grad():
        loss_of(model, 0, 0)
    train_both(model, twin)


def weights_are_frozen_and_thawed_after_evaluation():
    def work(model, step, rank):
        with torch.inference_mode():
            loss_of(model, 0, 0)
        model.embed.weight.requires_grad = step == 1
        return backward(model, step, rank)

    check(work=work)


def the_head_alone_trains_after_a_forward_without_gradients():
    def work(model, step, rank):
        with torch.no_grad():
            hidden = model(batch(step, rank))
        (loss := (hidden @ model.head.weight.T).square().mean()).backward()
        return loss.detach()

    check(Headless, work=work)


def a_unit_is_unsharded_and_never_called():
    def work(model, step, rank):
        hidden = model(batch(step, rank))
        getattr(model.head, "unshard", lambda: None)()
        (loss := (hidden @ model.head.weight.T).square().mean()).backward()
        return loss.detach()

    check(Headless, with_head_apart, work)


def the_loss_is_taken_in_chunks():
    def hold(head, held):
        if isinstance(head, yafsdp.FSDPModule):
            head.set_reshard_after_forward(not held)
            head.set_reshard_after_backward(not held)

    def work(model, step, rank):
        hidden = model(batch(step, rank))
        detached = hidden.detach().requires_grad_()
        hold(model.head, True)
        for chunk in detached.chunk(2):
            model.head(chunk).square().mean().backward()
        hold(model.head, False)
        hidden.backward(detached.grad)
        return detached.grad

    check(Headless, with_head_apart, work)


def memory_runs_out_as_a_forward_ends():
    model, twin = pair()
    cast_floats = runtime.cast_floats

    def fail_on_logits(value, dtype):
        if getattr(value, "shape", ())[-1:] == (17,):
            raise torch.OutOfMemoryError
        return cast_floats(value, dtype)

    with (
        mock.patch.object(runtime, "cast_floats", fail_on_logits),
        pytest.raises(torch.OutOfMemoryError),
    ):
        loss_of(model, 0, 0)
    train_both(model, twin)


def a_step_is_given_up_in_mid_accumulation():
    model, twin = pair()
    model.set_requires_gradient_sync(False)
    backward(model, 9, dist.get_rank())
    with pytest.raises(IndexError):
        model(torch.tensor([[99]]))
    model.reset_iter_state()
    model.set_requires_gradient_sync(True)
    train_both(model, twin)


def a_penalty_reaches_the_gradient_after_the_reduction():
    model, _ = pair()
    optimizer = yafsdp.AdamW(model.parameters())
    for micro in range(2):
        penalty = sum(p.full_tensor().square().sum() for p in model.parameters())
        (penalty + loss_of(model, micro, dist.get_rank())).backward()
    expected = nn.utils.get_total_norm([p.grad.full_tensor() for p in model.parameters()])
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, expected)


def an_activation_is_caught_by_a_hook():
    model, _ = pair()
    caught = []
    model.blocks[1].up.register_forward_hook(lambda *args: caught.append(args[-1]))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        model(batch(0, 0))
    with pytest.raises(RuntimeError, match=r"blocks.1.* a tensor that it did not return"):
        caught[0].sum().backward()


def replicas_start_from_different_seeds_and_evaluate_alone():
    torch.manual_seed(dist.get_rank())
    mesh = init_device_mesh("cpu", (2, 1))
    model = shard_blocks(Net(), mesh=mesh, reshard_after_forward=False)
    _, twin = pair(shard=lambda model: None)
    train_both(model, twin)
    with torch.no_grad():
        for step in range(1 + 2 * dist.get_rank()):
            torch.testing.assert_close(loss_of(model, step, 0), loss_of(twin, step, 0))


def accumulation_settles_into_no_allocation_and_no_meeting():
    for names in (
        ["set_is_last_backward"],
        ["set_requires_gradient_sync"],
        ["set_requires_gradient_sync", "set_reshard_after_backward"],
    ):
        model, _ = pair()
        for step in range(3):
            allocations = model.engine_stats().allocations
            with mock.patch.object(
                RankAgreement, "_vote", autospec=True, side_effect=RankAgreement._vote
            ) as meet:
                for micro in range(3):
                    for name in names:
                        getattr(model, name)(micro == 2)
                    backward(model, step, dist.get_rank())
        assert (meet.call_count, model.engine_stats().allocations) == (0, allocations), names


def another_ranks_file_is_loaded():
    model, _ = pair()
    torch.save(model.state_dict(), file := io.BytesIO())
    files = [None, None]
    dist.all_gather_object(files, file.getvalue())
    with pytest.raises(ValueError, match="another rank's part"):
        torch.load(io.BytesIO(files[1 - dist.get_rank()]))


def a_unit_has_too_few_rows():
    with torch.device("meta"), pytest.warns(UserWarning, match="50% of a unit is padding"):
        yafsdp.fully_shard(nn.Linear(2**25, 1, bias=False))


@pytest.mark.parametrize(
    "habit",
    [
        a_recomputed_block_returns_its_input,
        weights_are_swapped_out_and_back,
        two_views_of_a_weight_are_written,
        a_module_assigns_to_its_weight_in_evaluation,
        weights_are_frozen_and_thawed_after_evaluation,
        the_head_alone_trains_after_a_forward_without_gradients,
        a_unit_is_unsharded_and_never_called,
        the_loss_is_taken_in_chunks,
        memory_runs_out_as_a_forward_ends,
        a_step_is_given_up_in_mid_accumulation,
        a_penalty_reaches_the_gradient_after_the_reduction,
        an_activation_is_caught_by_a_hook,
        replicas_start_from_different_seeds_and_evaluate_alone,
        accumulation_settles_into_no_allocation_and_no_meeting,
        another_ranks_file_is_loaded,
        a_unit_has_too_few_rows,
    ],
)
def test_habit(ranks, habit):
    ranks.run(2, habit)
