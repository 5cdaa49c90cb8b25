"""What a new run takes from `model.path`: its weights, and the files that an export needs."""

import functools
import re
from pathlib import Path

from yafsdp import checkpoint, data, models, paths
from yafsdp.errors import UsageError
from yafsdp.json_files import read_json_object
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.earlier_run import EarlierRun
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run.base_weights import base_weights, load_base
from yafsdp.launch.run.corpora import data_spec
from yafsdp.launch.run.nf4_base import is_rounded_already, load_nf4_base
from yafsdp.launch.run.untrained import untrained_tokens
from yafsdp.run_files import writing

_TOKENS_SHOWN = 8
# These entries of a config do not change the logits at inference.
_TRAINING_ONLY = re.compile(r"drop|router|use_cache|token_id")


def fill_fresh(recipe: Recipe, spec: models.ModelSpec, model: models.CausalLM) -> None:
    """The weights that a run starts from."""
    seed = recipe.train.seed
    if spec.source:
        load = load_nf4_base if specs.is_qlora(recipe) else load_base
        load(spec, model, new_token_ids(recipe, spec))
        model.init_adapters(seed)
    else:
        model.init_weights(seed)


def source_files(spec: models.ModelSpec) -> Path:
    """The folder with the config, tokenizer and companion files of the starting weights."""
    earlier = EarlierRun.at(spec.source)
    return earlier.files if earlier else spec.weights_folder()


def new_token_ids(recipe: Recipe, spec: models.ModelSpec) -> list[int]:
    """The ids of those of `model.add_special_tokens` that the starting weights have never had."""
    if not (tokens := recipe.model.add_special_tokens):
        return []
    files = source_files(spec)
    name = recipe.data.tokenizer or files
    old, grown = data.load_tokenizer(name), data.load_tokenizer(name, None, tokens)
    new = {(grown.backend.token_to_id(t), t) for t in tokens if old.backend.token_to_id(t) is None}
    if paths.is_file(files / "tokenizer.json"):  # `data.tokenizer` may be older than the weights.
        known = read_json_object(files / "tokenizer.json", UsageError).get("added_tokens") or []
        new -= {(token["id"], token["content"]) for token in known}
    return sorted(token_id for token_id, _ in new)


def start_warnings(recipe: Recipe, spec: models.ModelSpec, corpus: data.Corpus) -> list[str]:
    """What the user should hear before a run starts anew."""
    warnings = []
    named, used = EarlierRun.at(recipe.model.path), EarlierRun.at(spec.source)
    if named and used and named.step is None and (newest := used.steps()[-1]) != used.step:
        warnings.append(
            f"model.path: the checkpoint of step {newest} is damaged, or was saved just now, so "
            f"this run starts from step {used.step}"
        )
    if spec.source and specs.is_qlora(recipe) and is_rounded_already(spec):
        warnings.append(
            "the weights of model.path lie close to NF4's levels, as those of a QLoRA run's merged "
            "export do. lora.base_precision=nf4 rounds them back, which undoes most of what that "
            "run learnt. Give the QLoRA run's own folder as model.path, or set the key to auto"
        )
    changed = [key for key in recipe.model.config if not _TRAINING_ONLY.search(key)]
    if recipe.lora and spec.source and changed:
        warnings.append(
            f"an adapter cannot hold model.config ({', '.join(changed)}), and would be loaded on "
            "the base model as it is; export this run with --merge"
        )
    if recipe.lora and not recipe.lora.train_embeddings and spec.source:
        tokenizer = data_spec(recipe).load_tokenizer()
        if ids := untrained_tokens(spec, corpus, tokenizer, new_token_ids(recipe, spec)):
            shown = ", ".join(map(tokenizer.backend.id_to_token, ids[:_TOKENS_SHOWN]))
            more = f" and {len(ids) - _TOKENS_SHOWN} more" if len(ids) > _TOKENS_SHOWN else ""
            where = " in an sft run before this one" * recipe.has_reference
            warnings.append(
                f"the base model's rows for {shown}{more} look untrained, and LoRA leaves the "
                "embedding and the head frozen, so the model may never learn to use them, or to "
                f"stop. Set lora.train_embeddings=true{where}"
            )
    return warnings


def write_model_files(recipe: Recipe, spec: models.ModelSpec, corpus: data.Corpus) -> None:
    tokenizer, earlier = data_spec(recipe).load_tokenizer(), EarlierRun.at(spec.source)
    # No rank starts on weights that are missing, damaged or of another shape.
    if earlier:
        earlier.verify()
    if spec.source:
        base_weights(spec, models.build(spec), new_token_ids(recipe, spec), warn=False)
    adapter_config = None
    if lora := specs.lora_config(recipe):
        spelled_out = models.build(spec, lora=lora).lora or lora
        # `spec.source` is the download's folder by now, and an adapter should name the hub id.
        path = recipe.model.path
        base = spec.source if earlier or (path and paths.is_dir(Path(path).expanduser())) else path
        adapter_config = spelled_out.peft_config(base)
    chat = not corpus.layout.packed
    write = functools.partial(
        checkpoint.write_model_files,
        specs.run_dir(recipe),
        config=spec.hf_config,
        save_tokenizer=lambda folder: tokenizer.save(folder, chat=chat),
        eos_ids=tokenizer.stop_ids if chat else [tokenizer.eos_id],
        source=source_files(spec) if spec.source else None,
        adapter_config=adapter_config,
    )

    def attempt() -> None:
        try:
            write()
        except checkpoint.SaveError as error:  # Only the cause tells whether it may pass.
            raise error.__cause__ or error from None

    writing(specs.run_dir(recipe) / "model", attempt)
