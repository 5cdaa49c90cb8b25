"""From a recipe to a plain description of its model."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yafsdp import data, models
from yafsdp.checkpoint import storage
from yafsdp.checkpoint.location import CHECKPOINTS, BucketPath, Location, locate
from yafsdp.checkpoint.manifest import step_folders
from yafsdp.errors import UsageError
from yafsdp.kernels import nf4
from yafsdp.launch.recipe.earlier_run import EarlierRun
from yafsdp.launch.recipe.hub_copies import HubCopies
from yafsdp.launch.recipe.schema import Recipe, check_context_size
from yafsdp.models.configure import configured, context_length, with_vocabulary
from yafsdp.models.presets import preset_config, preset_entries, without_nulls
from yafsdp.models.spec import read_config
from yafsdp.run_files import is_run

logger = logging.getLogger(__name__)


def model_spec(recipe: Recipe) -> models.ModelSpec:
    """The recipe's model. An earlier run's `source` is `<run>/checkpoints/step-N`."""
    model = recipe.model
    try:
        base, source = _base_config(recipe)
        if (spec := _as_started(recipe, base, source)) is None:
            asked = model.config
            if model.name:
                base, asked = preset_entries(base, asked)
            spec = configured(base, asked, source)
        return _with_new_tokens(recipe, spec) if model.add_special_tokens else spec
    except models.ModelError as error:
        keys = [key for key in ("name", "path", "config") if getattr(model, key)]
        raise UsageError(f"{', '.join(f'model.{key}' for key in keys)}: {error}") from None


def _base_config(recipe: Recipe) -> tuple[dict[str, Any], str | None]:
    """The config that `model.config` changes, and the source of the weights."""
    path, earlier = recipe.model.path, EarlierRun.at(recipe.model.path)
    if not path:
        return preset_config(recipe.model.name) if recipe.model.name else {}, None
    folder, own = earlier.folder if earlier else Path(path).expanduser().resolve(), run_dir(recipe)
    if folder in (own.resolve(), own.resolve() / "model"):
        raise UsageError(
            f"model.path: {path} is this run's own output_dir. To start from it, choose another "
            "output_dir; to resume it, give the model that it started from"
        )
    if earlier and folder == checkpoint_location(recipe):
        raise UsageError(f"model.path: {path} is this run's own checkpoint.dir; choose another")
    if isinstance(folder, Path) and folder.name == "model" and is_run(folder.parent):
        raise UsageError(f"model.path: {path} holds no weights; give its run, {folder.parent}")
    if earlier:
        return read_config(earlier.files)[0], earlier.pinned().source
    if (config := HubCopies(own).config(path)) and has_checkpoints(recipe):
        return config, path
    return read_config(path)


def _as_started(
    recipe: Recipe, base: Mapping[str, Any], source: str | None
) -> models.ModelSpec | None:
    """The model of a run that holds checkpoints and took `model.config` entry for entry.

    The first release did so without a check, and its runs must resume as they were trained.
    """
    if not (asked := recipe.model.config):
        return None
    place = checkpoint_location(recipe)
    # A bucket's copy comes first, since a node's own `output_dir` may be empty or out of date.
    runs: list[Location] = [place] if isinstance(place, BucketPath) else []
    files = (run / "model" / "config.json" for run in [*runs, run_dir(recipe)])
    recorded = next((file for file in files if storage.exists(file)), None)
    if not (recorded and has_checkpoints(recipe)):
        return None
    config, started = {**base, **asked}, storage.read_object(recorded, UsageError)
    config = without_nulls(config) if recipe.model.name else config
    keys = {*config, *started} - {"dtype", "torch_dtype", "eos_token_id"}
    same = all(config.get(key) == started.get(key) for key in keys)
    return models.from_hf_config(config, source) if same else None


def _with_new_tokens(recipe: Recipe, spec: models.ModelSpec) -> models.ModelSpec:
    tokens, asked = recipe.model.add_special_tokens, recipe.model.config
    size = data.load_tokenizer(tokenizer_name(recipe), None, tokens).vocab_size
    if size > spec.vocab_size and "vocab_size" in {**asked, **(asked.get("text_config") or {})}:
        raise UsageError(
            f"model.config: vocab_size is {spec.vocab_size:,}, and with model.add_special_tokens "
            f"the tokenizer has {size:,} tokens; raise it, or leave it out"
        )
    return with_vocabulary(spec, size)


def tokenizer_name(recipe: Recipe) -> str:
    """What `data.load_tokenizer` takes. A run with checkpoints has a copy of one from the hub."""
    name = named_tokenizer(recipe)
    copy = HubCopies(run_dir(recipe)).tokenizer(name)
    return copy if copy and has_checkpoints(recipe) else name


def named_tokenizer(recipe: Recipe) -> str:
    """`data.tokenizer`, else the model's own, else bytes."""
    if recipe.data.tokenizer:
        return recipe.data.tokenizer
    earlier = EarlierRun.at(recipe.model.path)
    return str(earlier.files) if earlier else recipe.model.path or "bytes"


def lora_config(recipe: Recipe) -> models.LoraConfig | None:
    if (lora := recipe.lora) is None:
        return None
    return models.LoraConfig(
        lora.rank,
        lora.alpha,
        lora.dropout,
        tuple(lora.targets),
        train_embeddings=lora.train_embeddings,
        base_precision=lora.base_precision,
    )


def is_qlora(recipe: Recipe) -> bool:
    return recipe.lora is not None and recipe.lora.base_precision == "nf4"


def check_torchao(recipe: Recipe) -> None:
    """Raises UsageError if the recipe needs torchao, and it cannot be imported here."""
    if not is_qlora(recipe):
        return
    try:
        nf4.import_quantizer()
    except ImportError as error:
        raise UsageError(
            f"lora.base_precision=nf4 needs torchao 0.18 or later ({error}); "
            "install yafsdp with its extra, `yafsdp[qlora]`"
        ) from None


def check_model(recipe: Recipe, spec: models.ModelSpec) -> None:
    """Raises UsageError where the recipe asks for what this model does not have.

    It also warns of a `data.seq_len` that the model can take but was not made for.
    """
    seq_len, lora = recipe.data.seq_len, recipe.lora
    if spec.max_positions and seq_len > spec.max_positions:
        raise UsageError(
            f"data.seq_len: the model has {spec.max_positions} positions, not {seq_len}"
        )
    if recipe.model.attention not in models.ATTENTION_BACKENDS:
        raise UsageError(
            f"model.attention: should be one of {', '.join(models.ATTENTION_BACKENDS)}, "
            f"not {recipe.model.attention!r}"
        )
    if lora and lora.train_embeddings and recipe.has_reference:
        raise UsageError(
            f"lora.train_embeddings: under LoRA the reference of {recipe.objective} is the frozen "
            "base, which this would change. Teach new tokens in an sft run, and give that run as "
            "model.path"
        )
    check_blocks(recipe, spec)
    if lora and lora.targets:
        _check_targets(recipe, spec)
    # Under torchrun every rank comes here.
    if seq_len > (length := context_length(spec) or seq_len) and os.getenv("RANK", "0") == "0":
        logger.warning(
            "%s",
            f"data.seq_len ({seq_len:,}) is above the model's max_position_embeddings "
            f"({length:,}), so servers will cut the export's context at {length:,}. To extend it, "
            "set max_position_embeddings, and rope_scaling or rope_theta, in model.config",
        )


def _check_targets(recipe: Recipe, spec: models.ModelSpec) -> None:
    given = lora_config(recipe)
    try:
        found = models.build(spec, lora=given).lora
    except models.ModelError as error:
        raise UsageError(f"lora.targets: {error}") from None
    assert given and found
    idle = "all-linear" in given.targets and not found.target_parameters
    if idle and os.getenv("RANK", "0") == "0":
        logger.warning(
            "all-linear has no effect, as lora.targets also names single linear layers; "
            "only these are adapted: %s",
            ", ".join(found.targets),
        )


def check_blocks(recipe: Recipe, spec: models.ModelSpec) -> None:
    """A model that lacks fp8, NF4, selective recomputation or split rows names the key."""
    train = recipe.train
    check_context_size(recipe.sharding.context_size, 0, divisible_heads(recipe, spec))
    if is_qlora(recipe):
        _check_nf4(recipe, spec)
    if train.precision == "fp8":
        models.build(spec, fused=recipe.model.fused).use_fp8()
    if train.recompute_mode == "selective" and train.recompute_layers and spec.llama is None:
        models.build(spec).recompute_blocks(1, train.recompute_mode)


def _check_nf4(recipe: Recipe, spec: models.ModelSpec) -> None:
    if recipe.train.precision == "fp8":
        raise UsageError(
            "lora.base_precision=nf4 and train.precision=fp8 do not combine, as each rounds the "
            "same weights in its own way; set one of them to auto"
        )
    try:
        models.build(spec, lora=models.LoraConfig(base_precision="nf4"))
    except models.ModelError as error:
        raise UsageError(f"lora.base_precision: {error}; set it to auto") from None


def divisible_heads(recipe: Recipe, spec: models.ModelSpec) -> int:
    """The heads that the ranks of a row divide among them; 0 if the recipe keeps rows whole."""
    if recipe.sharding.context_size == 1:
        return 0
    model = models.build(spec, fused=recipe.model.fused)
    try:
        return model.divisible_heads()
    except models.ModelError as error:
        raise UsageError(f"sharding.context_size: {error}. Otherwise set it to 1") from None


def run_dir(recipe: Recipe) -> Path:
    return Path(recipe.output_dir).expanduser()


def checkpoint_location(recipe: Recipe) -> Location:
    """Where the recipe puts its checkpoints. No storage is asked."""
    if not recipe.checkpoint.dir:
        return run_dir(recipe) / CHECKPOINTS
    place = locate(recipe.checkpoint.dir)
    return place.expanduser().absolute() if isinstance(place, Path) else place


def has_checkpoints(recipe: Recipe) -> bool:
    return bool(step_folders(checkpoint_location(recipe)))
