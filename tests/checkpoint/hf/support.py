"""Sources as the hub stores them, and runs of them in one process."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from yafsdp import models
from yafsdp.checkpoint import Checkpointer, import_weights, training_state, write_model_files


def weights_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def assert_same_tensors(ours, theirs):
    """They have the same names, dtypes, shapes and values."""
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def publish(folder, config, edit=None, dtype=torch.bfloat16, auto="AutoModelForCausalLM"):
    """Saves a model as transformers does, and returns the tensors in its file.

    Every value is random, and a router's bias is fp32. `edit` may return other tensors to store.
    """
    torch.manual_seed(0)
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    getattr(transformers, auto).from_config(parsed, dtype=dtype).save_pretrained(folder)
    stored = {
        name: (torch.randn(t.shape) / 5).to(torch.float32 if "correction_bias" in name else t.dtype)
        if t.is_floating_point()
        else t
        for name, t in weights_in(folder).items()
    }
    stored = {name: t.clone() for name, t in (edit(stored) if edit else stored).items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return stored


def imported(source, lora=None, **overrides):
    """The description and the model that a bf16 run starts with."""
    spec = models.from_pretrained(source, **overrides)
    model = models.build(spec, lora=lora, frozen_dtype=torch.bfloat16).to_empty(device="cpu")
    import_weights(model.hf_parameters(), source, convert=model.convert_stored)
    model.init_adapters(0)
    return spec, model


def save_run(run, config, weights, adapters=None, step=1, meta=None, **options):
    write_model_files(run, config=config, **{"save_tokenizer": None} | options)
    state = training_state(weights, adapters=adapters)
    Checkpointer(run / "checkpoints", keep=None).save(step, state, meta or {}, blocking=True)
    return run


def run_of(run, source, spec, model):
    return save_run(
        run,
        spec.hf_config,
        model.hf_parameters(),
        model.adapter_parameters(),
        source=source,
        adapter_config=model.lora and model.lora.peft_config(str(source)),
    )
