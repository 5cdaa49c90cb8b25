"""An export is its source with new weights: the same tensor names, dtypes and untrained values."""

import json
import shutil

import pytest
import torch
import transformers

from tests.checkpoint.helpers import shorten
from tests.checkpoint.hf.support import (
    assert_same_tensors,
    imported,
    publish,
    run_of,
    save_run,
    weights_in,
)
from tests.models.helpers import SHAPE, config
from tests.models.hf.test_stored_weights import DEEPSEEK
from tests.models.hf.test_wrapper import FAMILIES, family
from yafsdp import models
from yafsdp.checkpoint import CheckpointError, export
from yafsdp.checkpoint.hf import layout, safetensors_files

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
LORA = models.LoraConfig(rank=2, alpha=4, targets=("o_proj",))
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DEEPSEEK_V3 = config("deepseek_v3", **DEEPSEEK | {"n_routed_experts": 12})
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


def with_mtp_layer(stored):
    """The layer for multi-token prediction follows the others, and transformers has none."""
    last = {n.replace(".1.", ".2.", 1): t + 1 for n, t in stored.items() if ".layers.1." in n}
    return stored | last | {"model.layers.2.eh_proj.weight": torch.randn(32, 64).bfloat16()}


def as_first_gpt2(stored):
    bare = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
    return bare | {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2)}


def as_pythia(stored):
    prefix = "gpt_neox.layers.0.attention"
    return {name.replace("lm_head", "embed_out"): t for name, t in stored.items()} | {
        f"{prefix}.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool).tril(),
        f"{prefix}.masked_bias": torch.tensor(-1e9),
        f"{prefix}.rotary_emb.inv_freq": torch.rand(1),
    }


def multimodal(model_type, text, vision, **more):
    parts = {"text_config": SHAPE | text, "vision_config": vision}
    return {
        "config": {"model_type": model_type, **parts, **more},
        "auto": "AutoModelForImageTextToText",
    }


ERGO_SIZES = {"first_dense_intermediate_size": 16, "shared_intermediate_size": 16}
TIED = config(tie_word_embeddings=True)
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
SIGLIP = VISION | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
SOURCES = {
    **{name: {"config": family(name)} for name in FAMILIES},
    "our llama": {"config": config()},
    "tied": {"config": TIED},
    "tied, stored twice": {"config": TIED, "edit": lambda s: s | {HEAD: s[EMBEDDING]}},
    "tied, stored as the head": {
        "config": TIED,
        "edit": lambda s: {HEAD if name == EMBEDDING else name: t for name, t in s.items()},
    },
    "first gpt2": {"config": family("gpt2"), "edit": as_first_gpt2, "dtype": torch.float32},
    "pythia": {"config": family("gpt_neox"), "edit": as_pythia, "dtype": torch.float16},
    "deepseek_v3": {"config": DEEPSEEK_V3, "edit": with_mtp_layer},
    "glm4_moe": {
        "config": config("glm4_moe", n_routed_experts=4, head_dim=8, **EXPERTS),
        "edit": with_mtp_layer,
    },
    "granitemoe": {"config": config("granitemoe", num_local_experts=4)},
    "lfm2_moe": {
        "config": config(
            "lfm2_moe", num_experts=12, num_dense_layers=1, **FAMILIES["lfm2"], **EXPERTS
        )
    },
    # The rules of these three join matrices, split one, and transpose one.
    "olmo_hybrid": {"config": config("olmo_hybrid", num_hidden_layers=4, num_key_value_heads=4)},
    "sarvam_moe": {"config": config("sarvam_moe", num_experts=4, head_dim=8, **EXPERTS)},
    "ergo": {"config": config("ergo", num_experts=4, **EXPERTS, **ERGO_SIZES)},
    "gemma3": multimodal("gemma3", {"head_dim": 8}, SIGLIP, mm_tokens_per_image=4),
    "qwen3_5": multimodal("qwen3_5", LINEAR_ATTENTION, QWEN_VISION),
    "llama4": multimodal(
        "llama4",
        {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 48},
        SIGLIP | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(safetensors_files, "BLOCK_ELEMENTS", 400)


@pytest.mark.parametrize("name", SOURCES)
@torch.no_grad()
def test_an_export_is_its_source_with_new_weights(tmp_path, name):
    source, out = tmp_path / "source", tmp_path / "out"
    stored = publish(source, **SOURCES[name])
    config_text = (source / "config.json").read_bytes()
    spec, model = imported(source)
    run_of(tmp_path / "same", source, spec, model)
    for weight in model.hf_parameters().values():
        weight.neg_()
    run_of(tmp_path / "negated", source, spec, model)
    shutil.rmtree(source)

    export(tmp_path / "same", out)
    assert_same_tensors(weights_in(out), stored)
    assert (out / "config.json").read_bytes() == config_text

    # transformers finds the new value of every weight, so no stale copy stands in for one.
    export(tmp_path / "negated", out, overwrite=True)
    assert weights_in(out).keys() == stored.keys()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    theirs, ours = loaded.state_dict(), model.hf_parameters()
    assert_same_tensors({name: theirs[name] for name in ours}, ours)


def test_a_stack_that_is_stored_whole_stays_whole(tmp_path):
    spec = models.from_hf_config(family("mixtral"))
    shapes = models.build(spec).hf_parameters()
    fused = {name: torch.randn(weight.shape).bfloat16() for name, weight in shapes.items()}
    publish(tmp_path / "source", family("mixtral"), lambda _: fused)
    export(
        run_of(tmp_path / "run", tmp_path / "source", *imported(tmp_path / "source")),
        tmp_path / "out",
    )
    assert_same_tensors(weights_in(tmp_path / "out"), fused)


def test_a_rule_that_has_no_inverse_is_named_when_the_run_starts(tmp_path, monkeypatch, caplog):
    source, settings = tmp_path / "source", SOURCES["lfm2_moe"]["config"]
    publish(source, settings)
    spec, model = imported(source)
    monkeypatch.setattr(layout, "_invert", lambda *_: {})
    export(run_of(tmp_path / "run", source, spec, model), tmp_path / "out")
    assert "not as the source does" in caplog.text and "experts.0.w1.weight" in caplog.text
    exported = {name: tensor.float() for name, tensor in weights_in(tmp_path / "out").items()}
    assert_same_tensors(exported, model.hf_parameters())


def with_fp32_norms(stored):
    wide = {n: torch.randn(t.shape) for n, t in stored.items() if n.endswith("norm.weight")}
    return with_mtp_layer(stored | wide)


def test_frozen_fp32_tensors_of_a_bf16_model_come_back_without_the_source(tmp_path, caplog):
    source = tmp_path / "source"
    stored = publish(source, DEEPSEEK_V3, with_fp32_norms)
    run = run_of(tmp_path / "run", source, *imported(source, LORA))
    shutil.rmtree(source)
    caplog.clear()
    export(run, tmp_path / "out", merge=True)
    assert stored[BIAS].dtype == stored["model.norm.weight"].dtype == torch.float32
    assert_same_tensors(weights_in(tmp_path / "out"), stored)
    assert not caplog.text

    export(run, tmp_path / "fp16", torch.float16, merge=True)
    narrowed = {n: t if t.dtype == torch.float32 else t.half() for n, t in stored.items()}
    assert_same_tensors(weights_in(tmp_path / "fp16"), narrowed)
    export(run, tmp_path / "fp32", torch.float32, merge=True)
    assert_same_tensors(weights_in(tmp_path / "fp32"), {n: t.float() for n, t in stored.items()})

    shorten(run / "model/source-weights/kept.safetensors")
    with pytest.raises(CheckpointError, match=r"kept.safetensors is missing or damaged.*such as"):
        export(run, tmp_path / "broken", merge=True)
    assert not (tmp_path / "broken").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@torch.no_grad()
def test_a_merge_adds_to_the_unrounded_source_or_says_that_it_cannot(tmp_path, caplog, dtype):
    source, layer = tmp_path / "source", "model.layers.1.self_attn.o_proj"
    stored = publish(source, config(), dtype=dtype)
    spec, model = imported(source, LORA)
    down, up = (
        model.adapter_parameters()[f"base_model.model.{layer}.lora_{m}.weight"] for m in "AB"
    )
    down.copy_(torch.randint(-3, 4, down.shape) / 8)  # Their product is exact in any order.
    up.copy_(torch.randint(-3, 4, up.shape) / 8)
    run = run_of(tmp_path / "run", source, spec, model)

    def merged(base):
        return base | {f"{layer}.weight": (base[f"{layer}.weight"] + 2 * up @ down).to(dtype)}

    export(run, tmp_path / "out", merge=True)
    assert_same_tensors(weights_in(tmp_path / "out"), merged(stored))
    assert not caplog.text

    rounded = merged({name: tensor.bfloat16().to(dtype) for name, tensor in stored.items()})
    for spoil in (
        lambda: publish(source, config(), lambda s: {n: t + 1 for n, t in s.items()}, dtype),
        lambda: shutil.rmtree(source),
    ):
        spoil()
        caplog.clear()
        export(run, tmp_path / "out", merge=True, overwrite=True)
        assert_same_tensors(weights_in(tmp_path / "out"), rounded)
        assert f"{source} is gone or holds other values" in caplog.text


def test_fp16_takes_a_masks_constant_as_it_is(tmp_path):
    source = tmp_path / "source"
    stored = publish(source, family("gpt_neox"), as_pythia, torch.float32)
    export(run_of(tmp_path / "run", source, *imported(source)), tmp_path / "out", torch.float16)
    expected = {n: t.half() if t.ndim and t.is_floating_point() else t for n, t in stored.items()}
    assert_same_tensors(weights_in(tmp_path / "out"), expected)


@torch.no_grad()
def test_the_runs_config_may_cut_layers_and_untie_the_head(tmp_path):
    source = tmp_path / "source"
    stored = publish(source, TIED, lambda s: s | {HEAD: s[EMBEDDING]})
    spec, model = imported(source, num_hidden_layers=1, tie_word_embeddings=False)
    model.hf_parameters()[HEAD].neg_()
    export(run_of(tmp_path / "run", source, spec, model), tmp_path / "out")
    expected = {name: tensor for name, tensor in stored.items() if ".layers.1." not in name}
    assert_same_tensors(weights_in(tmp_path / "out"), expected | {HEAD: -stored[HEAD]})


def test_a_run_of_a_run_exports_as_the_first_source(tmp_path):
    source = tmp_path / "source"
    stored = publish(source, DEEPSEEK_V3, with_mtp_layer)
    (source / "LICENSE").write_text("free")
    spec, model = imported(source)
    first = run_of(tmp_path / "first", source, spec, model)
    shutil.rmtree(source)
    second = run_of(tmp_path / "second", first / "model", spec, model)
    shutil.rmtree(first)
    export(second, tmp_path / "out")
    assert_same_tensors(weights_in(tmp_path / "out"), stored)
    assert (tmp_path / "out/LICENSE").read_text() == "free"


def test_trained_and_grown_embeddings_go_into_an_adapter_or_replace_the_bases(tmp_path):
    source, prefix = tmp_path / "source", "base_model.model."
    stored = publish(source, TIED, lambda s: s | {HEAD: s[EMBEDDING]})
    spec, model = imported(source, LORA)
    grown = torch.randn(100, 32)
    adapters = model.adapter_parameters() | {prefix + EMBEDDING: grown, prefix + HEAD: grown}
    run = save_run(
        tmp_path / "run",
        spec.hf_config | {"vocab_size": 100},
        model.hf_parameters() | {EMBEDDING: torch.zeros(100, 32)},
        adapters,
        source=source,
        adapter_config=model.lora.peft_config(str(source)),
    )
    export(run, tmp_path / "adapter")
    assert_same_tensors(weights_in(tmp_path / "adapter"), adapters)
    export(run, tmp_path / "out", merge=True)
    expected = stored | dict.fromkeys([EMBEDDING, HEAD], grown.bfloat16())
    assert_same_tensors(weights_in(tmp_path / "out"), expected)
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 100
