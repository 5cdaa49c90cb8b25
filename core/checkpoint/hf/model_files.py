"""Writes `<run>/model/`, which holds all that an export needs besides the weights."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from yafsdp.checkpoint.errors import CheckpointError, SaveError, describe
from yafsdp.checkpoint.hf.importer import stored_dtype
from yafsdp.checkpoint.storage import sync, write_json
from yafsdp.json_files import read_json_object

MODEL_FOLDER = "model"
CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
)


def write_model_files(
    run_dir: Path,
    *,
    config: Mapping[str, Any],
    save_tokenizer: Callable[[Path], object] | None,
    eos_ids: Sequence[int] = (),
    source: Path | None = None,
    adapter_config: Mapping[str, Any] | None = None,
) -> None:
    """Writes `<run_dir>/model/`. One process calls it when a run starts anew, not on a resume.

    `config` is the model's config.json and `adapter_config` PEFT's, for a LoRA run.
    `save_tokenizer` writes a Hugging Face tokenizer into the folder that it is given. `eos_ids` are
    the tokens that end a text or a turn in training, so that generation stops at them. `source` is
    the folder of imported weights, which gives the default dtype and the generation config.
    """
    config = {key: value for key, value in config.items() if key != "torch_dtype"}
    config["dtype"] = str(stored_dtype(Path(source))).split(".")[1] if source else "bfloat16"
    generation = _generation_config(config, eos_ids, source)
    if not source and eos_ids:  # Without this, transformers assumes Llama 2's end token.
        config["eos_token_id"] = generation["eos_token_id"]
    final, draft = Path(run_dir) / MODEL_FOLDER, Path(run_dir) / f".partial-{MODEL_FOLDER}"
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        if save_tokenizer is not None:
            save_tokenizer(draft)
        write_json(draft / CONFIG, config)
        write_json(draft / GENERATION_CONFIG, generation)
        if adapter_config is not None:
            write_json(draft / ADAPTER_CONFIG, dict(adapter_config))
        for path in [*draft.rglob("*"), draft]:
            sync(path)
        shutil.rmtree(final, ignore_errors=True)
        draft.rename(final)
        sync(final.parent)
    except OSError as error:
        raise SaveError(f"cannot write {describe(error)}") from error


def _generation_config(
    config: Mapping[str, Any], eos_ids: Sequence[int], source: Path | None
) -> dict[str, Any]:
    if source and (Path(source) / GENERATION_CONFIG).exists():
        generation = read_json_object(Path(source) / GENERATION_CONFIG, CheckpointError)
    else:
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        generation = {key: config[key] for key in keys if config.get(key) is not None}
    # A preset's ids were not chosen for this tokenizer; an imported model's were.
    known = generation.get("eos_token_id") if source or not eos_ids else None
    known = [] if known is None else known if isinstance(known, list) else [known]
    if ends := list(dict.fromkeys([*known, *eos_ids])):
        generation["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    return generation
