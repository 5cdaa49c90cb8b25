"""What sampling owes to CUDA's attention kernel, and to models with unusual heads or habits."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import yafsdp
from tests.generation.support import queries_of, sampler_of
from tests.generation.test_generation import PROMPTS, assert_transformers_tokens
from tests.models.helpers import config, make, row
from yafsdp.engine.whole_model import whole_model
from yafsdp.generation import decoding
from yafsdp.generation.decoding import Sampling
from yafsdp.models.softmax import Softmax


def test_each_row_of_the_caches_mask_starts_at_an_aligned_address():
    """Layers with and without a window, and rows that leave, start at different columns."""
    sliding = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
    sampler, attention = sampler_of(make(config("qwen2", **sliding)), stops=range(9)), mock.Mock()
    attention.side_effect = F.scaled_dot_product_attention
    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        sampler.sample(queries_of(PROMPTS, 2), Sampling(12, temperature=1))
    masks = [call.args[3] for call in attention.call_args_list if "is_causal" not in call.kwargs]
    starts = [each.storage_offset() for mask in masks if mask is not None for each in mask]
    assert len(starts) > 50 and not any(start % 8 for start in starts)


@pytest.mark.parametrize("fused", [True, False])
def test_a_head_may_have_fewer_logits_than_the_model_has_ids(fused):
    heads = {"head_dim": 8, "swa_head_dim": 8, "swa_num_attention_heads": 4}
    experts = {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
    keys = {"unpadded_vocab_size": 90, "swa_num_key_value_heads": 2, **heads, **experts}
    model = make(config("inkling_text", **keys), fused=fused)
    sampler = sampler_of(model, known=range(40))
    (answer,) = sampler.sample(queries_of([[5]]), Sampling(6, temperature=0.7))
    text, (inputs, _) = torch.tensor([5, *answer.tokens]), row([6])
    inputs = text[:-1], *inputs[1:]
    expected = F.cross_entropy(model(*inputs)[:, :40] / 0.7, text[1:], reduction="none")
    torch.testing.assert_close(-torch.tensor(answer.log_probs), expected)
    losses = model(*inputs, text[1:], softmax=Softmax(0.7, sampler.excluded))
    torch.testing.assert_close(losses, expected)


def test_a_model_with_no_cache_takes_no_more_tokens_at_once_than_a_prefill():
    model, rows = make(config("bloom")), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    with mock.patch.object(decoding, "PREFILL_TOKENS", 24):
        sampler_of(model).sample(queries_of(PROMPTS, 3), Sampling(4))
    assert 12 < max(rows) <= 24


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4},
    ],
    ids=lambda each: each["rope_type"],
)
def test_cached_rows_share_one_call_for_rotary_tables_that_depend_on_the_length(scaling):
    if scaling["rope_type"] == "longrope":
        scaling = scaling | {"original_max_position_embeddings": 21, "factor": 1.0}
    hf_config = config(rope_parameters=scaling, max_position_embeddings=21)
    assert_transformers_tokens(hf_config)
    model, counts = make(hf_config), set()
    rotary = model.hf.model.rotary_emb
    for group in (1, 4):
        with mock.patch.object(rotary, "forward", wraps=rotary.forward) as forward:
            sampler_of(model).sample(queries_of(PROMPTS, group), Sampling(3))
        counts.add(forward.call_count)
    assert len(counts) == 1


def _sharded(hf_config):
    model = make(hf_config)
    for unit in [*model.units(), model]:
        yafsdp.fully_shard(unit)
    return model


def _train_after_sampling():
    hf_config, (inputs, targets) = config("rwkv", rescale_every=1), row([4])
    model = _sharded(hf_config)
    sampler_of(model).sample(queries_of([[5]]), Sampling(2))
    torch.testing.assert_close(model(*inputs, targets), make(hf_config)(*inputs, targets))


def test_a_model_that_would_rescale_its_weights_for_sampling_keeps_them(ranks):
    ranks.run(2, _train_after_sampling)


def _write_while_whole():
    hf_config, (inputs, targets) = config(num_hidden_layers=4), row([4])
    model, expected = _sharded(hf_config), make(hf_config)(*inputs, targets)
    for norm in (model.layers[0].input_layernorm, model.head.norm):  # A copy, and a slot.
        refused = pytest.raises(RuntimeError, match=r"RMSNorm\.weight in .* was written to")
        with refused, whole_model(model, lambda _: True):
            norm.weight.mul_(2)
        torch.testing.assert_close(model(*inputs, targets), expected)


def test_a_write_to_the_whole_models_weights_is_refused(ranks):
    ranks.run(2, _write_while_whole)
