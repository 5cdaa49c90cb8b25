"""QLoRA runs against transformers and PEFT on torchao's NF4, with no sharding."""

import contextlib
import copy
import math
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.kernels.test_nf4 import torchao_values
from tests.training.runs import CPU, column, metrics, saved, small_recipe, start, train
from tests.training.test_objectives import (
    PAIRS,
    _first_gradients,
    assert_same_step,
    plain_loss,
    recipe_for,
    with_adapters,
)
from yafsdp import checkpoint, models
from yafsdp.checkpoint import nf4_tensors
from yafsdp.checkpoint.hf.safetensors_files import read_header
from yafsdp.errors import UsageError
from yafsdp.kernels import nf4
from yafsdp.launch.recipe.loading import load_recipe
from yafsdp.launch.run import build, plans
from yafsdp.launch.run.job import prepare_job
from yafsdp.launch.run.start import start_warnings
from yafsdp.launch.run.trained import Trained
from yafsdp.planning import GPUS, Machine
from yafsdp.training.passes import accumulate_gradients

QLORA = "lora={rank: 2, base_precision: nf4}"
SELECTIVE = "train={recompute_layers: 2, recompute_mode: selective}"
SPLIT_ROWS = "sharding={mode: hpz, group_size: 2, context_size: 2}"
slow = pytest.mark.slow


def base_model(folder, family="llama", width=128, seed=0):
    """At this width, torchao takes every matrix as it is."""
    import transformers

    shape = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"intermediate_size": 2 * width, "num_key_value_heads": 4, "vocab_size": 320}
    config = transformers.AutoConfig.for_model(family, pad_token_id=None, **shape)
    for key in [key for key in vars(config) if key.endswith("pdrop")]:
        setattr(config, key, 0.0)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.1)
    model.save_pretrained(folder / "base")
    return model


def on_torchao(model):
    """Has the blocks' linear layers run on `to_nf4`'s tensors, whose `F.linear` is `linear_nf4`."""
    from torchao.quantization import to_nf4

    for name, layer in model.named_modules():
        if "lora_" in name or layer is model.get_output_embeddings():
            continue
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(to_nf4(layer.weight.detach()), False)
        elif type(layer).__name__ == "Conv1D":
            layer.weight.data = to_nf4(layer.weight.detach()).get_original_weight()
    return model


@pytest.mark.parametrize(
    ("objective", "size", "family", "overrides"),
    [
        ("sft", 2, "llama", ["train.recompute_layers=1"]),
        pytest.param("dpo", 1, "llama", ["model.fused=false"], marks=slow),
        pytest.param("dpo", 3, "qwen2", ["sharding.offload=true"], marks=slow),
        pytest.param("sft", 3, "llama", [SELECTIVE], marks=slow),
        pytest.param("dpo", 4, "llama", [SPLIT_ROWS], marks=slow),
        pytest.param("sft", 2, "gpt2", ["train.recompute_layers=1"], marks=slow),
        pytest.param("dpo", 2, "phi3", ["sharding.mode=zero2"], marks=slow),
        pytest.param("sft", 2, "rwkv", [], marks=slow),
    ],
)
def test_a_run_equals_peft_on_torchao(ranks, tmp_path, objective, size, family, overrides):
    model = base_model(tmp_path, family)
    recipe = recipe_for(tmp_path, objective, QLORA, *overrides)
    gradients = ranks.run(size, _first_gradients, prepare_job(recipe, size))[0]
    code, output = train(ranks, size, recipe)
    assert code == 0 and "on an nf4 base" in output

    reference, model = on_torchao(copy.deepcopy(model)), on_torchao(with_adapters(model, recipe))
    named = model.named_parameters()
    trained = {f"adapter.{n.replace('.default', '')}": p for n, p in named if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), 3e-3, (0.9, 0.95), 1e-3, weight_decay=0.1)
    for row in metrics(recipe):
        loss, _ = plain_loss(objective, model, reference, PAIRS)
        assert_same_step(row, gradients, loss, trained, optimizer)
    state = saved(recipe, 3)
    torch.testing.assert_close({name: state[name] for name in trained}, trained)


def _gathered_bytes(job):
    run = start(job)
    with contextlib.closing(run.loader()) as loader, contextlib.closing(run.checkpointer):
        accumulate_gradients(run.model, build.objective(job.recipe, None), next(loader), run.dims)
    return run.model.engine_stats().gathered_bytes


def test_the_base_is_gathered_in_4_bits(ranks, tmp_path):
    def gathered(precision):
        # A block has 40 records. Aligned shards hold a multiple of 4, so nothing is padding.
        words = "model.config={hidden_size: 256, intermediate_size: 512, num_key_value_heads: 4}"
        words = words, "train={precision: bf16, micro_batch_size: 3}", "sharding.mode=zero2"
        recipe = small_recipe(tmp_path, *words, f"lora={{rank: 2, base_precision: {precision}}}")
        job = prepare_job(recipe, 2)
        matrices = [p for p in models.build(job.spec).layers.parameters() if p.ndim == 2]
        return ranks.run(2, _gathered_bytes, job)[0], sum(p.numel() for p in matrices)

    (plain, weights), (packed, _) = gathered("auto"), gathered("nf4")
    assert 16 - 8 * (plain - packed) / weights == pytest.approx(4.13, abs=0.1)


@slow
def test_records_are_the_same_from_any_cut_and_decode_from_any_box(tmp_path, monkeypatch):
    monkeypatch.setattr(nf4_tensors, "_SPAN_RECORDS", 64)
    weight = torch.randn(2101, 1003).bfloat16()  # It has two tiles and a bit.
    save_file({"weight": weight}, tmp_path / "plain")
    source = nf4_tensors.QuantizedTensor(read_header(tmp_path / "plain")["weight"], CPU)
    packed = torch.cat([source.read(range(*cut)) for cut in [(0, 3), (3, 70), (70, 129)]])
    assert packed.equal(nf4.quantize(weight, weight.shape))
    save_file({"a.nf4_weight": packed, "b.nf4_weight": packed[1:].clone()}, tmp_path / "packed")
    stored = read_header(tmp_path / "packed")
    with pytest.raises(checkpoint.CheckpointError, match=r"b\.nf4_weight is damaged"):
        nf4_tensors.dequantized(stored)
    del stored["b.nf4_weight"]
    matrix, expected = nf4_tensors.dequantized(stored)["a.weight"], torchao_values(weight)
    assert matrix.read().equal(expected)
    assert matrix.read(range(17, 1500), range(5, 9)).equal(expected[17:1500, 5:9])


@slow
def test_a_resume_is_exact_and_the_base_is_the_same_on_any_ranks(ranks, tmp_path):
    base_model(tmp_path, width=160)  # Its matrices end within a record.

    def run(name, size, steps, *words):
        words = f"model.path={tmp_path / 'base'}", "data.tokenizer=bytes", QLORA, *words
        recipe = small_recipe(tmp_path, *words, f"train.steps={steps}", name=name)
        assert train(ranks, size, recipe)[0] == 0
        return recipe

    whole = run("whole", 2, 4)
    run("same", 2, 2)
    torch.testing.assert_close(saved(run("same", 2, 4)), saved(whole), rtol=0, atol=0)
    run("other", 3, 2)
    other = run("other", 1, 4)
    assert column(other, "loss") == pytest.approx(column(whole, "loss"), rel=1e-5)
    bases = [{n: t for n, t in saved(r).items() if n.startswith("model.")} for r in (other, whole)]
    assert sum(tensor.dtype == torch.uint8 for tensor in bases[0].values()) == 14
    torch.testing.assert_close(*bases, rtol=0, atol=0)
    with pytest.raises(UsageError, match=r'lora\.base_precision was "nf4" and is now "auto"'):
        run("whole", 2, 6, "lora.base_precision=auto")


@slow
@pytest.mark.parametrize(("family", "targets"), [("llama", "q_proj"), ("gpt2", "all-linear")])
def test_exports_and_generation_are_the_trained_model(ranks, tmp_path, family, targets):
    import peft
    import transformers

    base = base_model(tmp_path, family)
    recipe = recipe_for(tmp_path, "sft", QLORA, f"lora.targets=[{targets}]")
    assert train(ranks, 2, recipe)[0] == 0
    checkpoint.export(recipe.output_dir, tmp_path / "adapter")
    checkpoint.export(recipe.output_dir, tmp_path / "merged", merge=True)
    adapted = on_torchao(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    names = [load_file(tmp_path / f / "model.safetensors").keys() for f in ("base", "merged")]
    assert names[0] == names[1]
    for model in (adapted, merged):
        loss = plain_loss("sft", model, None, PAIRS[:5])[0].item()
        assert loss == pytest.approx(column(recipe, "eval_loss")[-1], rel=1e-5)

    tokens = torch.arange(9)
    ours = Trained.open(recipe.output_dir).load(CPU)
    logits = ours(tokens, tokens, torch.tensor([0, 9], dtype=torch.int32), 9)
    torch.testing.assert_close(logits, adapted(tokens[None]).logits[0])

    words = f"model.path={recipe.output_dir}", f"output_dir={tmp_path / 'next'}", "train.steps=1"
    later = recipe_for(tmp_path, "sft", *words, "lora.rank=2")
    assert train(ranks, 2, later)[0] == 0
    assert column(later, "initial_eval_loss")[0] == pytest.approx(loss, rel=1e-5)


@slow
def test_a_later_qlora_run_rounds_the_first_base_with_all_updates(ranks, tmp_path):
    def stage(name, source, objective="sft"):
        words = f"model.path={tmp_path / source}", f"output_dir={tmp_path / name}"
        return recipe_for(tmp_path, objective, QLORA, "lora.targets=[q_proj]", *words)

    def warnings(source):
        job = prepare_job(stage("new", source), 2)
        return "".join(start_warnings(job.recipe, job.spec, job.corpus))

    weights, layer = base_model(tmp_path).state_dict(), "model.layers.1.self_attn"
    query, key = (weights[f"{layer}.{name}_proj.weight"] for name in "qk")
    for names in ("a", "base"), ("b", "a", "dpo"), ("c", "b"):
        recipe = stage(*names)
        assert train(ranks, 2, recipe)[0] == 0
        state = saved(recipe)
        for name, expected in {"q": query, "k": key}.items():
            records = state[f"model.{layer}.{name}_proj.nf4_weight"]
            assert nf4.nf4_dequantize(records, key, 128, 128).equal(torchao_values(expected))
        a, b = (state[f"adapter.base_model.model.{layer}.q_proj.lora_{m}.weight"] for m in "AB")
        assert b.any()
        query = query + b @ a * (recipe.lora.alpha / recipe.lora.rank)

    checkpoint.export(tmp_path / "a", tmp_path / "merged", merge=True)
    assert "close to NF4's levels" in warnings("merged")
    assert "NF4" not in warnings("base") + warnings("a")
    base_model(tmp_path, seed=1)
    with pytest.raises(UsageError, match=r"a is a QLoRA run.*base now holds others"):
        warnings("c")
    (tmp_path / "base" / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=r"a is a QLoRA run.*base cannot be read"):
        warnings("a")


@slow
def test_fresh_weights_in_bf16_under_muon_and_dpo_start_at_ln_2(ranks, tmp_path):
    words = "model={path: null, config: {model_type: phi3, hidden_size: 64, pad_token_id: 0}}"
    shape = "model.config={intermediate_size: 96, num_hidden_layers: 2, num_attention_heads: 4}"
    words = words, shape, "model.config.vocab_size=320", "optim.name=muon", "train.precision=bf16"
    recipe = recipe_for(tmp_path, "dpo", QLORA, "sharding.quantize_gathers=true", *words)
    assert train(ranks, 2, recipe)[0] == 0
    first, _, last = column(recipe, "loss")
    assert first == pytest.approx(math.log(2)) and last < first


def test_a_model_that_reads_a_layers_weight_gets_the_decoded_one():
    spec = models.preset("tiny")
    plain, packed = (
        models.build(spec, lora=models.LoraConfig(base_precision=precision)).to_empty(device="cpu")
        for precision in ("auto", "nf4")
    )
    plain.init_weights(0)
    packed.init_weights(0)
    expected = torchao_values(plain.layers[1].mlp.up_proj.weight)
    assert packed.layers[1].mlp.up_proj.weight.equal(expected)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.precision=fp8", "lora.base_precision=nf4 and train.precision=fp8 do not combine"),
        ("lora.base_precision=int4", "lora.base_precision"),
        pytest.param(
            "model={name: qwen3-30b-a3b, config: {num_hidden_layers: 1}}",
            "lora.base_precision: .* experts",
            marks=slow,
        ),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, word, message):
    with pytest.raises(UsageError, match=message):
        prepare_job(small_recipe(tmp_path, QLORA, word), 2)


def test_without_torchao_a_run_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)  # Python's mark of absence
    with pytest.raises(UsageError, match=r"needs torchao .*yafsdp\[qlora\]"):
        prepare_job(small_recipe(tmp_path, QLORA), 2)
    assert not (tmp_path / "run").exists()


@slow
def test_the_shipped_recipe_fits_two_gpus_only_in_4_bits():
    def plan(*words):
        recipe = load_recipe("llama3.1-70b-qlora", list(words))
        return plans.make_plan(recipe, plans.known_shape(recipe), Machine(GPUS["a100-80gb"], 2))

    assert plan().fits and not plan("lora.base_precision=auto").fits
