import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.models.helpers import config, logits_alone, make, row, stock_twin
from tests.models.hf.test_wrapper import family
from tests.models.llama.test_llama import LLAMA3_ROPE, LONG
from yafsdp import checkpoint, models

DEEPSEEK = {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "num_mtp_layers": 0,
}
CONFIGS = {
    "llama": config(tie_word_embeddings=True, rope_scaling=LLAMA3_ROPE, **LONG),
    "mixtral": family("mixtral", num_local_experts=12),
    "granitemoe": config("granitemoe", num_local_experts=4),
    "gpt_neox": family("gpt_neox"),
    "gemma3": family("gemma3_text"),
    "deepseek": config("deepseek_v3", **DEEPSEEK),  # Its router's bias is a stored buffer.
}


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_weights_travel_from_transformers_and_back(name, tmp_path):
    original, exported = tmp_path / "original", tmp_path / "exported"
    twin = stock_twin(CONFIGS[name], make(CONFIGS[name], seed=5))
    for key, tensor in twin.state_dict().items():
        if key.endswith("correction_bias"):
            tensor.copy_(torch.linspace(-1, 1, len(tensor)))
    twin.save_pretrained(original)
    inputs, _ = row([7, 4])
    expected, close = logits_alone(twin, inputs), {"atol": 3e-5, "rtol": 1e-4}

    def imported(folder):
        model = models.build(models.from_pretrained(folder)).to_empty(device="cpu")
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.fill_(torch.nan)
        model.init_buffers()
        checkpoint.import_weights(model.hf_parameters(), folder, convert=model.convert_stored)
        torch.testing.assert_close(model(*inputs), expected, **close)
        return model

    exported.mkdir()
    save_file(imported(original).hf_parameters(), exported / "model.safetensors")
    (exported / "config.json").write_text(json.dumps(models.from_pretrained(original).hf_config))
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(exported)
    torch.testing.assert_close(logits_alone(reloaded, inputs), expected, **close)
    imported(exported)
