import json

import peft
import pytest
import torch
from safetensors.torch import save_file

from tests.models.helpers import assert_same_training, config, make, row, stock_twin
from tests.models.hf.test_wrapper import family
from yafsdp import models


def trained(hf_config, lora, **options):
    model = make(hf_config, lora=lora, **options)
    with torch.no_grad():
        for seed, parameter in enumerate(model.adapter_parameters().values()):
            parameter.normal_(0, 0.1, generator=torch.Generator().manual_seed(seed))
    return model


@pytest.mark.parametrize(
    ("hf_config", "targets"),
    [
        (config(tie_word_embeddings=True), ()),
        (config(), ("q_proj", "layers.1.mlp.down_proj")),
        (family("gpt2"), ()),
        (family("qwen2"), ()),
        (family("mixtral"), ()),
    ],
    ids=["llama", "llama-some", "gpt2", "qwen2", "mixtral"],
)
def test_peft_loads_the_adapter_and_trains_it_alike(hf_config, targets, tmp_path):
    model = trained(hf_config, models.LoraConfig(4, 12, 0, targets), recompute_layers=1)
    adapters = model.adapter_parameters()
    assert {p for p in model.parameters() if p.requires_grad} == set(adapters.values())
    save_file(adapters, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(model.lora.peft_config(None)))
    twin = peft.PeftModel.from_pretrained(stock_twin(hf_config, model), tmp_path, is_trainable=True)
    theirs = {n.replace(".default", ""): p for n, p in twin.named_parameters() if p.requires_grad}
    assert theirs.keys() == adapters.keys()
    pairs = {name: (adapters[name], theirs[name]) for name in adapters}
    assert_same_training(model, twin, *row([5, 1, 9]), pairs)


@pytest.mark.parametrize(
    "hf_config",
    [config(tie_word_embeddings=True), config(), family("gpt2"), family("phi")],
    ids=["tied", "untied", "gpt2", "biased-head"],
)
def test_peft_loads_trained_embeddings_and_trains_them_alike(hf_config, tmp_path):
    lora = models.LoraConfig(4, 12, train_embeddings=True)
    model = trained(hf_config, lora)
    adapters = model.adapter_parameters()
    assert {p for p in model.parameters() if p.requires_grad} == set(adapters.values())
    save_file({n: p.clone() for n, p in adapters.items()}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(model.lora.peft_config(None)))
    base = stock_twin(hf_config, make(hf_config))
    twin = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    theirs = {
        name.replace(".modules_to_save", "").replace(".default", ""): parameter
        for name, parameter in twin.named_parameters(remove_duplicate=False)
        if parameter.requires_grad
    }
    assert theirs.keys() == adapters.keys()
    pairs = {name: (adapters[name], theirs[name]) for name in adapters}
    assert_same_training(model, twin, *row([5, 1, 9]), pairs)

    mixed = models.build(models.from_hf_config(hf_config), lora=lora, frozen_dtype=torch.bfloat16)
    assert all((p.dtype == torch.float32) == p.requires_grad for p in mixed.parameters())
    with pytest.raises(models.ModelError, match="train_embeddings"), model.adapters_disabled():
        pass


def test_fresh_and_disabled_adapters_give_the_base_model():
    inputs, _ = row([6, 3])
    base = make(config(), frozen=True, frozen_dtype=torch.bfloat16)
    assert not any(p.requires_grad for p in base.parameters())
    options = {"lora": models.LoraConfig(2, dropout=0.5), "frozen_dtype": torch.bfloat16}
    assert torch.equal(make(config(), **options)(*inputs), base(*inputs))

    model = trained(config(), **options)
    assert {p.dtype for p in model.hf_parameters().values()} == {torch.bfloat16}
    assert {p.dtype for p in model.adapter_parameters().values()} == {torch.float32}
    with model.adapters_disabled():
        assert torch.equal(model(*inputs), base(*inputs))
    assert not torch.equal(model(*inputs), model(*inputs))
    assert torch.equal(model.eval()(*inputs), model(*inputs))
    assert not torch.equal(model(*inputs), base(*inputs))


def test_an_unknown_target_is_refused_with_the_known_ones():
    with pytest.raises(models.ModelError, match=r"'proj'.*down_proj, gate_proj, k_proj"):
        models.build(models.preset("tiny"), lora=models.LoraConfig(targets=("q_proj", "proj")))


@pytest.mark.parametrize("bad", [{"rank": 0}, {"alpha": float("nan")}, {"dropout": 1.0}])
def test_bad_settings_are_named(bad):
    with pytest.raises(models.ModelError, match=next(iter(bad))):
        models.LoraConfig(**bad)
