"""The models under the engine, against an unsharded twin."""

import pytest
import torch
import torch.distributed as dist

import yafsdp
from tests.models.helpers import config, make, row
from tests.models.hf.test_wrapper import family
from tests.models.llama.test_llama import LLAMA3_ROPE, LONG
from yafsdp import models

CASES = {
    "llama": (config(tie_word_embeddings=True, rope_scaling=LLAMA3_ROPE, **LONG), None),
    "llama-lora": (config(), models.LoraConfig(2)),
    "gemma2": (family("gemma2"), None),
    "mixtral": (family("mixtral", output_router_logits=True), None),
    "lfm2-lora": (family("lfm2"), models.LoraConfig(2)),
}
ROWS = [[[5, 1, 9], [1]], [[12], [2, 3, 3, 4]]]  # By step and rank.


def loss_of(model, lengths):
    inputs, targets = row(lengths, seed=len(lengths))
    loss = model(*inputs, targets).sum() / 16
    return loss + (model.pop_auxiliary_loss() or 0)


def train_beside_the_twin(name, backend=None):
    hf_config, lora = CASES[name]
    twin = make(hf_config, lora=lora)
    model = models.build(models.from_hf_config(hf_config), lora=lora, recompute_layers=1)
    for unit in [*model.units(), model]:
        yafsdp.fully_shard(unit)
    model.to_empty(device="cpu")
    with torch.no_grad():
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.fill_(torch.nan)
    model.init_weights(0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
    if backend:
        torch.compiler.reset()
        model.compile_blocks(backend=backend)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, twin)]
    for step, rows in enumerate(ROWS * 2):
        with torch.compiler.set_stance("fail_on_recompile" if step >= 2 else "default"):
            # New lengths after the warm-up.
            rows = [[length + step // 2 for length in lengths] for lengths in rows]
            loss_of(model, rows[dist.get_rank()]).backward()
        (sum(loss_of(twin, lengths) for lengths in rows) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    weights = {key: parameter.full_tensor() for key, parameter in model.named_parameters()}
    torch.testing.assert_close(weights, dict(twin.named_parameters()), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "name", [n if "llama" in n else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_ranks_with_different_documents_train_as_the_twin(ranks, name):
    ranks.run(2, train_beside_the_twin, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_compiled_blocks_train_as_the_twin_and_do_not_recompile(ranks, name):
    ranks.run(2, train_beside_the_twin, name, "aot_eager")
