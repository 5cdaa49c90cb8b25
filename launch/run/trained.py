"""Opens a trained model: a run or one of its steps, an exported model or adapter, or a hub id."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from yafsdp import checkpoint, data, models, paths
from yafsdp.checkpoint.errors import format_list
from yafsdp.checkpoint.hf.exporter import ADAPTER_WEIGHTS
from yafsdp.checkpoint.hf.model_files import ADAPTER_CONFIG
from yafsdp.checkpoint.hf.safetensors_files import read_header
from yafsdp.checkpoint.reader import list_mismatches, load_tensors
from yafsdp.errors import UsageError
from yafsdp.generation.sampling import Sampler
from yafsdp.generation.vocabulary import Vocabulary
from yafsdp.json_files import read_json_object
from yafsdp.launch.process.hardware import free_bytes
from yafsdp.launch.recipe.earlier_run import EarlierRun
from yafsdp.launch.run import build
from yafsdp.launch.run.base_weights import load_base
from yafsdp.launch.run.online import stop_ids_in
from yafsdp.models.configure import with_vocabulary
from yafsdp.models.lora import PEFT_PREFIX
from yafsdp.parallel.dims import ParallelDims
from yafsdp.parallel.parallelize import ParallelConfig, parallelize

# PEFT's variants of LoRA that would load without complaint and compute something else.
_OTHER_LORAS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern")


def _lora(path: Path) -> tuple[models.LoraConfig, str | None]:
    """The adapter that `path` describes, and the name of its base model."""
    config = read_json_object(path, UsageError)
    try:
        if config["peft_type"] != "LORA" or any(map(config.get, _OTHER_LORAS)):
            raise TypeError
        layers, stacks = config["target_modules"] or (), config.get("target_parameters") or ()
        targets = (*([layers] if isinstance(layers, str) else layers), *stacks)
        shape = config["r"], config["lora_alpha"], 0.0, targets
        lora = models.LoraConfig(*shape, train_embeddings=bool(config.get("modules_to_save")))
    except (KeyError, TypeError):
        raise UsageError(f"{path} is not plain LoRA; merge it into its model with PEFT") from None
    return lora, config.get("base_model_name_or_path")


def _open_base(
    base: str, files: Path, lora: models.LoraConfig
) -> tuple[models.ModelSpec, data.Tokenizer, range]:
    """The base of the adapter in `files`, the tokenizer, and the tokens that the base lacks."""
    run = EarlierRun.at(base)
    base_files = str(run.files) if run else base
    spec = models.from_pretrained(base_files)
    if run:
        spec = dataclasses.replace(spec, source=run.pinned().source)
    if not paths.exists(files / "tokenizer_config.json"):
        return spec, data.load_tokenizer(base_files), range(0)
    tokenizer, old_size = data.load_tokenizer(files), spec.vocab_size
    with contextlib.suppress(data.DataError):  # The base may have no tokenizer of its own.
        old_size = data.load_tokenizer(base_files).vocab_size
    new_ids = range(old_size, tokenizer.vocab_size)
    size = tokenizer.vocab_size if new_ids else 0
    if lora.train_embeddings:
        stored = read_header(files / ADAPTER_WEIGHTS)
        size = max(
            (t.shape[0] for n, t in stored.items() if t.shape and ".lora_" not in n), default=0
        )
    return with_vocabulary(spec, size), tokenizer, new_ids


@dataclasses.dataclass
class Trained:
    folder: Path
    spec: models.ModelSpec
    lora: models.LoraConfig | None
    tokenizer: Any
    stop_ids: set[int]
    run: EarlierRun | None
    new_ids: range  # An adapter's tokens that its base model lacks.

    @classmethod
    def open(cls, path: str) -> "Trained":
        run = EarlierRun.at(path)
        if run and not run.steps():
            raise UsageError(f"{path} has no checkpoint yet")
        files = run.files if run else Path(path).expanduser()
        lora, base = (
            _lora(files / ADAPTER_CONFIG) if paths.exists(files / ADAPTER_CONFIG) else (None, None)
        )
        if lora and run and run.is_qlora():
            lora = dataclasses.replace(lora, base_precision="nf4")
        if lora and not run:
            if not base:
                raise UsageError(f"{path} names no base model; export its run with --merge")
            spec, tokenizer, new_ids = _open_base(base, files, lora)
        else:
            name, new_ids = str(files) if paths.exists(files) else path, range(0)
            spec, tokenizer = models.from_pretrained(name), data.load_tokenizer(name)
        stop_ids = {*tokenizer.stop_ids, *stop_ids_in(files)}
        return cls(files, spec, lora, tokenizer, stop_ids, run, new_ids)

    def load(self, device: torch.device) -> models.CausalLM:
        """The frozen model, sharded if there is a process group."""
        dtype = build.native_dtype(device)
        model = models.build(self.spec, lora=self.lora, frozen=True, frozen_dtype=dtype)
        if dist.is_initialized():
            parallelize(model, ParallelDims.current(device), ParallelConfig())
        else:
            model.to_empty(device=device).init_buffers()
        self.fill(model)
        return model.eval()

    def sampler(self, device: torch.device) -> Sampler:
        """It loads the model, and stops where the model's files say."""
        vocabulary = Vocabulary(self.tokenizer.backend, self.stop_ids)
        dtype, free = build.native_dtype(device), functools.partial(free_bytes, device)
        return Sampler(self.load(device), vocabulary, self.spec.vocab_size, device, dtype, free)

    def fill(self, model: models.CausalLM) -> None:
        """Loads the weights into a model that was built from `spec` and `lora`, sharded or not."""
        weights, adapters = model.hf_parameters(), model.adapter_parameters()
        if self.run:
            state = checkpoint.training_state(weights, adapters=adapters)
            checkpoint.open_checkpoint(self.run.checkpoints, self.run.step).load(state)
            return
        load_base(self.spec, model, self.new_ids)
        if adapters:
            path = self.folder / ADAPTER_WEIGHTS
            stored = read_header(path)
            unused = format_list("unused", [name for name in stored if name not in adapters])
            if faults := list_mismatches(adapters, stored) + unused or _untied(model, stored):
                raise UsageError(f"{path} does not fit its model; merge it with PEFT.{faults}")
            load_tensors(adapters, stored)


def _untied(model: models.CausalLM, stored: dict[str, Any]) -> str:
    """Lists a tied embedding and head that PEFT trained apart. The first rows tell."""
    if not (model.lora and model.lora.ensure_weight_tying):
        return ""
    names = [PEFT_PREFIX + name for name in model.token_tables()]
    first, second = (stored[name].read(range(min(64, stored[name].shape[0]))) for name in names)
    return "" if first.equal(second) else format_list("tied, but stored with other values", names)
