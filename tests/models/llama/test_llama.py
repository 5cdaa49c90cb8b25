import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.models.helpers import assert_same_training, config, logits_alone, make, row, stock_twin
from yafsdp import models
from yafsdp.models.llama.model import Llama, rotary_frequencies

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LONG = {"max_position_embeddings": 131072, "head_dim": 64}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 4, "head_dim": 16, "pad_token_id": None},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"model_type": "mistral", "sliding_window": None},
    ],
    ids=str,
)
def test_logits_and_gradients_equal_transformers(changes, fused):
    model = make(config(**changes), fused=fused, recompute_layers=1)
    assert isinstance(model, Llama)
    assert_same_training(model, stock_twin(config(**changes), model), *row([5, 1, 9]))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
        {"rope_parameters": {"rope_theta": 5e5, **LLAMA3_ROPE}},
    ],
)
def test_llama3_rope_at_large_positions(rope):
    hf_config = config(**LONG, **rope)
    model = make(hf_config)
    twin = stock_twin(hf_config, model)
    assert torch.equal(rotary_frequencies(model.config), twin.model.rotary_emb.inv_freq)
    inputs, _ = row([12], start=131_000)
    torch.testing.assert_close(model(*inputs), logits_alone(twin, inputs), atol=3e-5, rtol=1e-4)


def test_a_cast_to_bf16_leaves_the_rotary_tables_in_fp32():
    model, seen = make(config(**LONG)).bfloat16(), []
    model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[1].cos))
    inputs, targets = row([4], start=100_000)
    assert model(*inputs, targets).dtype == torch.float32
    assert torch.equal(seen[0], (inputs[1][:, None] * rotary_frequencies(model.config)).cos())


@torch.no_grad()
def test_a_document_gives_the_same_logits_in_any_row():
    model, rng = make(config()), random.Random(0)
    for seed in range(20):
        lengths = [rng.choice([1, 3, 3, rng.randint(1, 20)]) for _ in range(rng.randint(1, 4))]
        inputs, _ = row(lengths, seed)
        alone = [model(part, *row([len(part)])[0][1:]) for part in inputs[0].split(lengths)]
        torch.testing.assert_close(model(*inputs), torch.cat(alone), atol=3e-5, rtol=1e-4)


def saved_bytes(model, lengths):
    sizes = []
    inputs, targets = row(lengths)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        model(*inputs, targets)
    return sum(sizes)


def test_recomputation_drops_the_activations_of_the_first_blocks():
    none, one, both, beyond = (
        saved_bytes(make(config(), recompute_layers=count), [64]) for count in (0, 1, 2, 99)
    )
    assert none - one == one - both > 0
    assert beyond == both < none / 3


def test_attention_costs_per_document():
    def flops(lengths):
        math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
        with math_only, FlopCounterMode(display=False) as counter:
            model(*row(lengths)[0])
        return counter.get_total_flops()

    model = make(config())
    assert flops([10, 30] * 4) == 4 * flops([10, 30])


def test_units_hold_every_parameter_and_are_called_in_order():
    model, calls = make(config(tie_word_embeddings=True)), []
    assert model.head.weight is model.embed_tokens.weight
    assert {p for unit in model.units() for p in unit.parameters()} == set(model.parameters())
    for unit in model.units():
        unit.register_forward_pre_hook(lambda module, _: calls.append(module))
    inputs, _ = row([1])
    losses = model(*inputs, torch.tensor([-100]))
    losses.sum().backward()
    assert calls == model.units()
    assert losses.tolist() == [0.0]
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())


def test_the_seed_alone_fixes_the_weights():
    first = make(config(), seed=1).hf_parameters()
    state = torch.manual_seed(123).get_state()
    again = make(config(), seed=1, lora=models.LoraConfig(rank=2)).hf_parameters()
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    other = make(config(), seed=2).hf_parameters()
    assert not torch.equal(first["lm_head.weight"], other["lm_head.weight"])
    assert first["lm_head.weight"].std().item() == pytest.approx(0.2, rel=0.05)


def check_compiled(backend, recompute):
    torch.compiler.reset()
    eager, compiled = (make(config(), recompute_layers=recompute) for _ in range(2))
    compiled.compile_blocks(backend=backend, fullgraph=True)
    # The first row has as many tokens as the hidden size, which tempts the compiler to equate them.
    for step, lengths in enumerate([[32], [3, 9], [1], [7, 7, 7], [2], [40, 1, 5, 6]]):
        inputs, targets = row(lengths, step)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            for model in (eager, compiled):
                model.zero_grad()
                model(*inputs, targets).mean().backward()
        for ours, theirs in zip(compiled.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=3e-5, rtol=1e-4)


def test_compiled_blocks_serve_any_row_with_the_first_graphs():
    check_compiled("aot_eager", recompute=1)


@pytest.mark.slow
def test_inductor_blocks_serve_any_row_with_the_first_graphs():
    check_compiled("inductor", recompute=1)
