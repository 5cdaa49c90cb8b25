import json
import pickle

import huggingface_hub
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tests.models.helpers import config, make, row, wrapped
from yafsdp import models

PUBLISHED = {
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama2-34b": 33_743_970_304,
    "llama2-70b": 68_976_648_192,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "mixtral-8x7b": 46_702_792_704,
}


def test_presets_have_the_published_sizes():
    assert {name: models.preset(name).parameters for name in PUBLISHED} == PUBLISHED
    assert 27e6 < models.preset("llama-27m").parameters < 28e6


@pytest.mark.parametrize("name", models.PRESETS)
def test_transformers_reads_a_preset_as_we_do(name):
    spec = pickle.loads(pickle.dumps(models.preset(name, num_hidden_layers=1)))
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(spec.hf_config)))
    assert models.from_hf_config(parsed.to_dict()).llama == spec.llama
    with torch.device("meta"):
        twin = transformers.AutoModelForCausalLM.from_config(parsed)
    ours = {key: p.shape for key, p in models.build(spec).hf_parameters().items()}
    assert ours == {key: p.shape for key, p in twin.named_parameters()}
    assert spec.parameters == twin.num_parameters()


@pytest.mark.parametrize("read", [models.from_hf_config, wrapped])
@pytest.mark.parametrize("hf_config", [config(), config("qwen2", tie_word_embeddings=True)])
def test_flops_equal_a_count_of_the_matmuls(hf_config, read):
    model, (inputs, targets) = make(read(hf_config), fused=False), row([16])
    math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math_only, FlopCounterMode(display=False) as counter:
        model(*inputs, targets).sum().backward()
    assert counter.get_total_flops() == 16 * read(hf_config).flops_per_token(16)


@pytest.mark.parametrize(
    "changes",
    [
        {"mlp_bias": True},
        {"hidden_act": "gelu"},
        {"attention_dropout": 0.1},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"model_type": "olmo2"},
    ],
    ids=str,
)
def test_what_our_llama_lacks_goes_to_transformers(changes):
    assert models.from_hf_config(config(**changes)).llama is None


@pytest.mark.parametrize(
    ("make_spec", "message"),
    [
        (lambda: models.preset("Llama3-8B"), "did you mean 'llama3-8b'"),
        (lambda: models.preset("tiny", hiden_size=8), "did you mean 'hidden_size'"),
        (lambda: models.preset("tiny", hidden_size="64"), "hidden_size must be a whole number"),
        (lambda: models.preset("tiny", num_hidden_layers=10**9), "num_hidden_layers must be"),
        (lambda: models.preset("tiny", num_key_value_heads=3), "multiple of num_key_value_heads"),
        (lambda: models.preset("tiny", rope_scaling={"rope_type": "llama3"}), "factor of the"),
        (lambda: models.from_hf_config({}), "no model_type"),
        (lambda: models.from_hf_config({"model_type": "mine"}), "never run"),
        (lambda: models.from_hf_config({"model_type": "vit"}), "not a causal"),
        (lambda: models.from_hf_config({"model_type": "bert"}), "is_decoder"),
        (lambda: models.from_hf_config({"model_type": "bert-generation"}), "is_decoder"),
        (lambda: models.from_hf_config(config("qwen2", hidden_size="x")), "hidden_size"),
        (lambda: models.from_hf_config(config("olmo2", hidden_size="x")), "hidden_size"),
        (lambda: models.from_hf_config(config("opt", layerdrop=0.1)), "layerdrop"),
        (lambda: models.from_hf_config(config(quantization_config={"bits": 4})), "quantized"),
        (lambda: models.from_pretrained("./no/such/model"), "no such folder"),
        (lambda: models.build(models.preset("tiny"), attention="fast"), "auto, flash"),
    ],
)
def test_mistakes_are_named(make_spec, message):
    with pytest.raises(models.ModelError, match=message):
        make_spec()


def test_a_folder_is_read_however_its_config_was_saved(tmp_path):
    with pytest.raises(models.ModelError, match=r"no config\.json"):
        models.from_pretrained(tmp_path)
    path, text = tmp_path / "config.json", json.dumps(config(), indent=1)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(text, encoding=encoding, newline="\r\n")
        assert models.from_pretrained(tmp_path).hf_config == config()
    assert models.from_pretrained(tmp_path, num_hidden_layers=1).llama.num_hidden_layers == 1
    with pytest.raises(models.ModelError, match="Pickled weights"):
        models.from_pretrained(tmp_path).weights_folder()
    for damaged, cause in [(text[:-9], "line"), ("[]", "object"), ("[" * 10**5, "recursion")]:
        path.write_text(damaged)
        with pytest.raises(models.ModelError, match=rf"config\.json.*{cause}"):
            models.from_pretrained(tmp_path)


def test_a_hub_model_downloads_only_what_is_needed(tmp_path, monkeypatch):
    shard, asked = "model-1-of-1.safetensors", []
    (tmp_path / "config.json").write_text(json.dumps(config()))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    (tmp_path / shard).touch()

    def download(hub_id, allow_patterns):
        asked.append(allow_patterns)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    spec = models.from_pretrained("owner/model")
    assert asked == [["config.json"]]
    assert spec.weights_folder() == tmp_path
    assert asked[-1] == [shard]


def test_a_saved_config_may_hold_an_infinity(tmp_path):
    transformers.Mamba2Config().save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    assert models.from_pretrained(tmp_path).vocab_size == transformers.Mamba2Config().vocab_size
