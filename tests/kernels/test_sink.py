import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from yafsdp import kernels
from yafsdp.kernels.cross_entropy import linear_cross_entropy_reference

OPERATIONS = {
    "linear": (kernels.linear, F.linear),
    "embedding": (kernels.embedding, F.embedding),
    "norm": (kernels.rms_norm, lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps)),
    "loss": (kernels.linear_cross_entropy, linear_cross_entropy_reference),
}


def _operands(name, device, dtype=torch.float32):
    weight = torch.randn(12, 8, device=device, dtype=dtype, requires_grad=True)
    x = torch.randn(2, 20, 8, device=device, dtype=dtype, requires_grad=True)
    tokens = torch.randint(9, (2, 20), device=device)
    operands = {
        "linear": (x, weight),
        "embedding": (tokens.T.int(), weight),
        "norm": (x, weight[0].detach().requires_grad_(), 1e-5),
        "loss": (x[0], weight, tokens[0]),
    }
    return operands[name]


def _sinks(device, name, offered):
    operation, reference = OPERATIONS[name]
    operands = _operands(name, device)
    weight, calls = operands[1], []
    memory = torch.full_like(weight, torch.nan)
    weight.grad_sink = lambda: calls.append(name) or (memory if offered else None)
    out, expected = operation(*operands), reference(*operands)
    torch.testing.assert_close(out, expected)
    assert not calls
    leaves, grad = [x for x in operands[:2] if x.requires_grad], torch.randn_like(out)
    grads = torch.autograd.grad(out, leaves, grad)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, leaves, grad))
    assert calls == [name]
    assert (grads[-1].data_ptr() == memory.data_ptr()) == offered


@pytest.mark.parametrize("offered", [True, False])
@pytest.mark.parametrize("name", OPERATIONS)
def test_the_weight_gradient_lands_in_the_sink(everywhere, name, offered):
    everywhere(_sinks, name, offered)


@pytest.mark.parametrize("name", ["linear", "norm", "loss"])
def test_a_frozen_weight_leaves_its_sink_alone(name):
    x, weight, *rest = _operands(name, "cpu")
    weight.requires_grad_(False).grad_sink = lambda: pytest.fail("the sink was called")
    actual, expected = (torch.autograd.grad(f(x, weight, *rest).sum(), x) for f in OPERATIONS[name])
    torch.testing.assert_close(actual, expected)


def _frequent_token(device):
    weight = torch.zeros(5, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight.grad_sink = lambda: torch.full_like(weight, torch.nan)
    tokens = torch.randint(2, (4096,), device=device) * 3
    grad = torch.rand(4096, 64, device=device).bfloat16()
    actual, expected = (
        torch.autograd.grad(f(tokens, weight), weight, grad) for f in OPERATIONS["embedding"]
    )
    torch.testing.assert_close(actual, expected)


def test_a_frequent_token_sums_as_in_torch(everywhere):
    everywhere(_frequent_token)


def test_linear_under_autocast_and_differentiated_twice():
    x, weight = _operands("linear", "cpu", torch.float64)
    weight.grad_sink = lambda: torch.full_like(weight, torch.nan)
    assert torch.autograd.gradgradcheck(kernels.linear, (x[0, :2], weight))
    x, weight = _operands("linear", "cpu")
    weight.grad_sink = lambda: torch.full_like(weight, torch.nan)
    with torch.autocast("cpu"):
        outs = [f(x, weight).sum() for f in OPERATIONS["linear"]]
    torch.testing.assert_close(*(torch.autograd.grad(out, weight) for out in outs))


@pytest.mark.parametrize("offered", [True, False])
def test_a_recomputation_stops_before_its_last_product(offered):
    def flops(linear):
        torch.manual_seed(0)
        x, up, down = (torch.randn(8, 8, requires_grad=True) for _ in range(3))
        for weight in (up, down):
            weight.grad_sink = lambda: torch.empty(8, 8) if offered else None
        out = checkpoint(lambda x: x + linear(linear(x, up).relu(), down), x, use_reentrant=False)
        with FlopCounterMode(display=False) as counter:
            grads = torch.autograd.grad(out.sum(), (x, up, down))
        return counter.get_total_flops(), grads

    torch.testing.assert_close(flops(kernels.linear), flops(F.linear), rtol=0, atol=0)
    assert flops(kernels.linear)[0] == (1 + 4) * 2 * 8**3


def test_selective_checkpointing_notices_a_write_to_a_product_that_it_kept():
    weight = torch.randn(5, 4, requires_grad=True)
    weight.grad_sink = lambda: None
    keeping_products = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    out = checkpoint(
        lambda x: kernels.linear(x, weight).mul_(3).square(),
        torch.randn(2, 4),
        use_reentrant=False,
        context_fn=keeping_products,
    )
    with pytest.raises(RuntimeError, match="has been mutated"):
        out.sum().backward()
