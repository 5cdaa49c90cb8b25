import importlib

import pytest
import torch

from tools.planner.memory import allocator_peak
from yafsdp import models
from yafsdp.kernels import cross_entropy, dispatch
from yafsdp.planning import stand_ins

TOKENS = 256


def test_the_slice_of_the_loss_is_the_kernels():
    assert cross_entropy.SLICE_LOGITS["cuda"] == stand_ins.SLICE_LOGITS


@pytest.fixture
def triton_path(monkeypatch):
    """CPU tensors take the kernels' own code, up to the launch, which allocates nothing."""
    pytest.importorskip("triton")
    for name in ("activation", "cross_entropy", "norm", "rotary"):
        module = importlib.import_module(f"yafsdp.kernels.{name}_triton")
        monkeypatch.setattr(module, "launch", lambda *args, **kwargs: None)
    monkeypatch.setattr(dispatch, "_interpreting", True)
    monkeypatch.setitem(cross_entropy.SLICE_LOGITS, "cpu", TOKENS * 128)  # three slices
    monkeypatch.setattr(stand_ins, "SLICE_LOGITS", TOKENS * 128)


def saved_and_peak(lora, ops=None):
    model = models.build(models.preset("tiny", hidden_size=128, intermediate_size=384), lora=lora)
    model.to_empty(device="cpu").init_weights(0)
    model.to(torch.bfloat16)
    for module in model.modules():
        if ops and "ops" in vars(module):
            module.ops = ops
    tokens, saved = torch.arange(TOKENS), {}
    weights = {parameter.data_ptr() for parameter in model.parameters()}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def step():
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(tokens, tokens, torch.tensor([0, TOKENS]), TOKENS, tokens).sum()
        loss.backward()

    peak = allocator_peak(step)
    return sum(saved.values()), peak


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, models.LoraConfig(4)])
def test_the_stand_ins_hold_what_the_triton_kernels_hold(triton_path, lora):
    assert saved_and_peak(lora, stand_ins.TRITON_OPS) == pytest.approx(
        saved_and_peak(lora), rel=0.03
    )
