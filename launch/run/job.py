"""Checks and prepares a job before any rank starts: its model, its data, and any resume."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yafsdp import checkpoint, data, models
from yafsdp.errors import UsageError
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run.corpora import prepare_corpora

# Entries of config.json that say how it was saved or is served, and not what the model computes.
_INCIDENTAL = {
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    spec: models.ModelSpec
    corpus: data.Corpus
    held_out: data.Corpus | None

    @property
    def run_dir(self) -> Path:
        return specs.run_dir(self.recipe)

    def to_json(self) -> str:
        corpora = [self.corpus, *([self.held_out] if self.held_out else [])]
        return json.dumps(
            {
                "recipe": self.recipe.model_dump(mode="json"),
                "spec": [self.spec.hf_config, self.spec.source],
                "corpora": [corpus.manifest for corpus in corpora],
            }
        )

    @classmethod
    def from_json(cls, text: str) -> "Job":
        job = json.loads(text)
        corpus, *held_out = map(data.Corpus, job["corpora"])
        recipe, spec = Recipe.model_validate(job["recipe"]), models.from_hf_config(*job["spec"])
        return cls(recipe, spec, corpus, held_out[0] if held_out else None)


def last_checkpoint(recipe: Recipe) -> checkpoint.Manifest | None:
    return checkpoint.peek(specs.run_dir(recipe) / "checkpoints")


def fixed_settings(recipe: Recipe, spec: models.ModelSpec) -> dict[str, Any]:
    """What a resume may not change, besides the data, by the names that the user knows."""
    config = {key: value for key, value in spec.hf_config.items() if key not in _INCIDENTAL}
    lora = recipe.lora and {
        "lora.rank": recipe.lora.rank,
        "lora.alpha": recipe.lora.alpha,
        "lora.targets": sorted(recipe.lora.targets),
    }
    settings = {
        "objective": recipe.objective,
        "train.seed": recipe.train.seed,
        **(lora or {}),
        **{f"model.config.{key}": value for key, value in config.items()},
    }
    return dict(json.loads(json.dumps(settings)))  # These are the values as JSON gives them back.


def check_resume(
    meta: dict[str, Any], recipe: Recipe, spec: models.ModelSpec, corpus: data.Corpus | None
) -> None:
    """Raises UsageError, naming what changed, unless this is the run that stored `meta`."""
    if not {"fixed", "data", "position"} <= meta.keys():
        raise UsageError(f"output_dir: `yafsdp train` did not write {recipe.output_dir}")
    before, now = meta["fixed"], fixed_settings(recipe, spec)
    changes = [
        f"{name} was {json.dumps(before.get(name))} and is now {json.dumps(now.get(name))}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if changes := changes or (corpus.changes(meta["data"]) if corpus else []):
        raise UsageError(
            "\n  ".join([f"{recipe.output_dir} holds another run:", *changes])
            + "\nUndo the change to resume it, or choose another output_dir."
        )


def prepare_job(recipe: Recipe, world_size: int, *, progress: bool = True) -> Job:
    """Checks a recipe, cheapest first, then tokenizes its data and fetches its weights."""
    recipe.check_ranks(world_size)
    spec = specs.model_spec(recipe)
    specs.check_model(recipe, spec)
    if last := last_checkpoint(recipe):
        check_resume(last.meta, recipe, spec, None)
    _, corpus, held_out = prepare_corpora(recipe, spec.vocab_size, progress)
    if last:
        check_resume(last.meta, recipe, spec, corpus)
    elif spec.source:  # Download now, so that no rank waits for the hub.
        spec = models.from_hf_config(spec.hf_config, str(spec.weights_folder()))
    return Job(recipe, spec, corpus, held_out)
