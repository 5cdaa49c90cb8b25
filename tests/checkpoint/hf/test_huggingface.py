"""Weights in from transformers, and out to transformers and PEFT."""

import json
import os
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoint.helpers import TOKENS, contents, hf_logits, import_and_save, names, shorten
from yafsdp import models
from yafsdp.checkpoint import (
    Checkpointer,
    CheckpointError,
    SaveError,
    export,
    import_weights,
    training_state,
    write_model_files,
)
from yafsdp.checkpoint.hf import exporter, safetensors_files, weight_names

SMALL = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
MOE = {"num_key_value_heads": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "rope_parameters": LLAMA3_ROPE,
    },
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 3, **MOE},
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 16, **MOE},
}


def publish(folder, family="llama", dtype=torch.float32, shard="1GB"):
    """Saves a small model as transformers does, and returns it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def reload(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model


def weights_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def assert_same_logits(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "size", "shard"),
    [
        ("llama", 2, "1GB"),
        ("llama", 3, "20KB"),
        ("gpt2", 2, "1GB"),
        ("gpt_neox", 2, "1GB"),
        ("mixtral", 2, "20KB"),
        ("qwen3_moe", 2, "1GB"),
    ],
)
def test_a_round_trip_keeps_logits_ties_and_rope(ranks, tmp_path, monkeypatch, family, size, shard):
    source, run, out = tmp_path / "source", tmp_path / "run", tmp_path / "out"
    first = 100_000 if family == "llama" else 0
    original = publish(source, family, shard=shard)
    expected = hf_logits(original, TOKENS, first)
    for ours in ranks.run(size, import_and_save, source, run, first):
        assert_same_logits(ours, expected)

    monkeypatch.setattr(safetensors_files, "BLOCK_ELEMENTS", 100)
    monkeypatch.setattr(exporter, "FILE_BYTES", 20_000 if shard == "20KB" else 10**9)
    export(run, out)
    assert (out / "model.safetensors.index.json").exists() == (shard == "20KB")
    torch.testing.assert_close(weights_in(out), weights_in(source), rtol=0, atol=0)
    exported = reload(out)
    assert_same_logits(hf_logits(exported, TOKENS, first), expected)
    tied = exported.get_input_embeddings().weight is exported.get_output_embeddings().weight
    assert tied == original.config.tie_word_embeddings
    assert exported.generation_config.eos_token_id == 2


@pytest.mark.parametrize("family", ["mixtral", "olmoe", "qwen2_moe", "qwen3_moe"])
def test_transformers_rules_give_the_published_names_of_experts(family):
    mlp, matrices = "mlp", ["gate_proj", "up_proj", "down_proj"]
    if family == "mixtral":
        mlp, matrices = "block_sparse_moe", ["w1", "w3", "w2"]
    weights = {
        "experts.gate_up_proj": (1, 6, 4),
        "experts.down_proj": (1, 4, 3),
        "gate.weight": (1, 4),
    }
    parts = {}
    for name, shape in weights.items():
        parts |= weight_names.published_parts(f"a.mlp.{name}", shape, family)
    experts = [f"a.{mlp}.experts.0.{matrix}.weight" for matrix in matrices]
    assert list(parts) == [*experts, f"a.{mlp}.gate.weight"]
    assert list(parts.values()) == [(3, 4), (3, 4), (4, 3), (1, 4)]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_loads_in_peft_and_merges(ranks, tmp_path, monkeypatch, family):
    source, run = tmp_path / "source", tmp_path / "run"
    base = hf_logits(publish(source, family), TOKENS)
    lora = models.LoraConfig(rank=4, alpha=12)
    expected = ranks.run(2, import_and_save, source, run, lora=lora)[0]
    assert np.abs(expected - base).max() > 0.1

    export(run, tmp_path / "adapter")
    assert not (tmp_path / "adapter/config.json").exists()
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_same_logits(hf_logits(adapted, TOKENS), expected)

    monkeypatch.setattr(safetensors_files, "BLOCK_ELEMENTS", 100)
    export(run, tmp_path / "adapter", merge=True, overwrite=True)
    assert not list((tmp_path / "adapter").glob("adapter*"))
    assert_same_logits(hf_logits(reload(tmp_path / "adapter"), TOKENS), expected)


@pytest.mark.slow
def test_smollm2_gives_transformers_logits_imported_and_exported(ranks, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = models.from_pretrained(name).weights_folder()
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tokens = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(chat)["input_ids"]
    expected = hf_logits(reload(source, dtype=torch.float32), tokens)
    for ours in ranks.run(2, import_and_save, source, tmp_path / "run", tokens=tokens):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)  # the logits reach 30
    export(tmp_path / "run", tmp_path / "out")
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(source), rtol=0, atol=0)
    assert_same_logits(hf_logits(reload(tmp_path / "out", dtype=torch.float32), tokens), expected)


WEIGHTS = {
    "model.embed_tokens.weight": torch.arange(24.0).view(6, 4) / 7,
    "model.norm.weight": torch.arange(4.0) / 3,
}
EMBEDDING, NORM = WEIGHTS.values()


def imported(folder, stored=None):
    if stored is not None:
        save_file({name: t.clone() for name, t in stored.items()}, folder / "model.safetensors")
    target = {name: torch.zeros_like(tensor) for name, tensor in WEIGHTS.items()}
    try:
        import_weights(target, folder)
    except CheckpointError:
        assert not any(tensor.any() for tensor in target.values())
        raise
    return target


@pytest.mark.parametrize(
    "stored",
    [
        {"embed_tokens.weight": EMBEDDING, "norm.weight": NORM},
        {"lm_head.weight": EMBEDDING, "model.norm.weight": NORM},
        {**WEIGHTS, "lm_head.weight": EMBEDDING, "model.rotary_emb.inv_freq": NORM},
        {name: tensor.double() for name, tensor in WEIGHTS.items()},
    ],
)
def test_other_ways_to_store_the_same_weights(tmp_path, caplog, stored):
    torch.testing.assert_close(imported(tmp_path, stored), WEIGHTS, rtol=0, atol=0)
    assert not caplog.text


def test_tensors_without_a_place_are_reported(tmp_path, caplog):
    imported(tmp_path, {**WEIGHTS, "model.layers.9.bias": NORM})
    assert "model.layers.9.bias" in caplog.text


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (
            {"model.embed_tokens.weight": EMBEDDING[:5], "model.ln.weight": NORM},
            r"(?s)missing.*model.norm.weight.*embed_tokens.weight: stored as \[5, 4\], needed as "
            r"\[6, 4\].*unused.*model.ln.weight",
        ),
        ({**WEIGHTS, "model.norm.weight": NORM.to(torch.int8)}, r"(?s)quantized.*norm.weight"),
        ({**WEIGHTS, "model.norm.weight": NORM.to(torch.float8_e4m3fn)}, "quantized"),
        ({**WEIGHTS, "lm_head.weight": EMBEDDING + 1}, "tie_word_embeddings=false"),
    ],
)
def test_weights_that_do_not_fit_are_listed(tmp_path, stored, message):
    with pytest.raises(CheckpointError, match=message):
        imported(tmp_path, stored)


def test_broken_downloads_name_the_file(tmp_path):
    def refused(message):
        with pytest.raises(CheckpointError, match=message):
            imported(tmp_path)

    (tmp_path / "pytorch_model.bin").touch()
    refused("pickles")
    index, part = tmp_path / "model.safetensors.index.json", tmp_path / "part.safetensors"
    index.write_text("{")
    refused("index.json is not valid JSON")
    index.write_text(json.dumps({"weight_map": dict.fromkeys(WEIGHTS, f"../{part.name}")}))
    refused("files in the same folder")
    index.write_text(json.dumps({"weight_map": dict.fromkeys(WEIGHTS, part.name)}), "utf-8-sig")
    refused("part.safetensors is missing")
    part.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("part.safetensors is not a whole.*git lfs pull")
    save_file(WEIGHTS, part)
    torch.testing.assert_close(imported(tmp_path), WEIGHTS)
    shorten(part)
    refused("part.safetensors is not a whole")


def small_run(run, weights=WEIGHTS, config=None, **options):
    write_model_files(run, config=config or {}, save_tokenizer=None, **options)
    Checkpointer(run / "checkpoints", keep=1).save(1, training_state(weights), {}, blocking=True)
    return run


@pytest.mark.parametrize(
    ("source", "asked", "expected"),
    [
        (None, None, torch.bfloat16),
        (torch.float16, None, torch.float16),
        (torch.bfloat16, torch.float32, torch.float32),
    ],
)
def test_the_dtype_is_the_imported_one_else_bf16(tmp_path, source, asked, expected):
    if source:  # with fp32 norms, and a config that says otherwise
        imported(tmp_path, {**WEIGHTS, "model.embed_tokens.weight": EMBEDDING.to(source)})
    weights = {**WEIGHTS, "model.counts": torch.tensor([2**40 + 1])}
    run = small_run(
        tmp_path / "run", weights, {"torch_dtype": "float64"}, source=source and tmp_path
    )
    export(run, tmp_path / "out", asked)
    cast = weights | {name: tensor.to(expected) for name, tensor in WEIGHTS.items()}
    if source:
        cast["model.norm.weight"] = NORM
    torch.testing.assert_close(weights_in(tmp_path / "out"), cast, rtol=0, atol=0)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config == {"dtype": str(expected).removeprefix("torch.")}


def test_generation_stops_at_the_trained_end_token_too(tmp_path):
    imported(tmp_path, WEIGHTS)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 2, "top_p": 0.9}')
    export(small_run(tmp_path / "run", source=tmp_path, eos_ids=[5, 2]), tmp_path / "out")
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation == {"eos_token_id": [2, 5], "top_p": 0.9}


def test_a_refused_or_failed_export_changes_nothing(tmp_path, monkeypatch):
    run, out = small_run(tmp_path / "run", {"big": torch.tensor([1e6])}), tmp_path / "out"
    export(run, out)
    (out / "README.md").write_text("mine")
    before = contents(tmp_path)
    for arguments, options, message in [
        ((run, out), {}, "not empty.*--overwrite"),
        ((run, run), {"overwrite": True}, "the run's own files"),
        ((run, run / "model"), {"overwrite": True}, "the run's own files"),
        ((run, out / "README.md"), {}, "is a file"),
        ((run, out, torch.float16), {"overwrite": True}, "big has values too large for fp16"),
        ((run / "checkpoints/step-1", tmp_path / "new"), {}, "--step 1"),
        ((out, tmp_path / "new"), {}, "no checkpoints folder"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            export(*arguments, **options)

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SaveError, match="No space left"):
        patch.setattr(os, "fsync", full)
        export(run, out, overwrite=True)
    assert contents(tmp_path) == before

    shutil.copy(out / "model.safetensors", out / "model-00001-of-00002.safetensors")
    export(run, out, overwrite=True)
    assert names(out) == ["README.md", "config.json", "generation_config.json", "model.safetensors"]
