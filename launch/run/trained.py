"""Opens a trained model: a run's folder, an exported model or adapter, or a hub id."""

import dataclasses
from pathlib import Path
from typing import Any

from yafsdp import checkpoint, data, models
from yafsdp.checkpoint.hf.exporter import ADAPTER_WEIGHTS
from yafsdp.checkpoint.hf.model_files import ADAPTER_CONFIG, GENERATION_CONFIG, MODEL_FOLDER
from yafsdp.checkpoint.hf.safetensors_files import read_header
from yafsdp.checkpoint.reader import list_mismatches, load_tensors
from yafsdp.errors import UsageError
from yafsdp.json_files import read_json_object

# PEFT's variants of LoRA that would load without complaint and compute something else.
_OTHER_LORAS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save")


def _lora(path: Path) -> tuple[models.LoraConfig, str | None]:
    """The adapter that `path` describes, and the name of its base model."""
    config = read_json_object(path, UsageError)
    try:
        if config["peft_type"] != "LORA" or any(map(config.get, _OTHER_LORAS)):
            raise TypeError
        lora = models.LoraConfig(config["r"], config["lora_alpha"], 0.0, config["target_modules"])
    except (KeyError, TypeError):
        raise UsageError(f"{path} is not plain LoRA; merge it into its model with PEFT") from None
    return lora, config.get("base_model_name_or_path")


@dataclasses.dataclass
class Trained:
    folder: Path
    spec: models.ModelSpec
    lora: models.LoraConfig | None
    tokenizer: Any
    stop_ids: set[int]
    saved: checkpoint.Manifest | None  # For a run's folder, this is its newest checkpoint.

    @classmethod
    def open(cls, path: str) -> "Trained":
        folder = Path(path).expanduser()
        saved = checkpoint.peek(folder / "checkpoints")
        if not saved and (folder / MODEL_FOLDER / GENERATION_CONFIG).exists():
            raise UsageError(f"{path} has no checkpoint yet")
        files = folder / MODEL_FOLDER if saved else folder
        described_by = tokenizer = str(files) if files.exists() else path
        lora = None
        if (files / ADAPTER_CONFIG).exists():
            lora, base = _lora(files / ADAPTER_CONFIG)
            if not saved:
                if not base:
                    raise UsageError(f"{path} names no base model; export its run with --merge")
                described_by = base
                tokenizer = tokenizer if (files / "tokenizer_config.json").exists() else base
        spec, loaded = models.from_pretrained(described_by), data.load_tokenizer(tokenizer)
        stop_ids = set(loaded.stop_ids)
        if (files / GENERATION_CONFIG).exists():
            ends = read_json_object(files / GENERATION_CONFIG, UsageError).get("eos_token_id")
            listed = ends if isinstance(ends, list) else [ends]
            stop_ids.update(end for end in listed if isinstance(end, int))
        return cls(folder, spec, lora, loaded, stop_ids, saved)

    def fill(self, model: models.CausalLM) -> None:
        """Loads the weights into a model that was built from `spec` and `lora`, sharded or not."""
        weights, adapters = model.hf_parameters(), model.adapter_parameters()
        if self.saved:
            state = checkpoint.training_state(weights, adapters=adapters)
            checkpoint.open_checkpoint(self.folder / "checkpoints").load(state)
            return
        checkpoint.import_weights(weights, self.spec.weights_folder(), convert=model.convert_stored)
        if adapters:
            stored = read_header(self.folder / ADAPTER_WEIGHTS)
            if faults := list_mismatches(adapters, stored):
                raise UsageError(f"{self.folder / ADAPTER_WEIGHTS} does not fit its model.{faults}")
            load_tensors(adapters, stored)
