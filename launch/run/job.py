"""Checks and prepares a job before any rank starts: its model, its data, and any resume."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yafsdp import data, models, plugins
from yafsdp.checkpoint.location import is_url
from yafsdp.generation.vocabulary import Vocabulary
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run import bucket_copy, resume
from yafsdp.launch.run.corpora import prepare_corpora, samples_in
from yafsdp.launch.run.identity import Identity, weights_identity
from yafsdp.launch.run.nf4_base import fetch_originals
from yafsdp.launch.run.online import stop_ids_in
from yafsdp.launch.run.start import source_files
from yafsdp.training.stopping import grace_period_s


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    spec: models.ModelSpec
    corpus: data.Corpus
    held_out: data.Corpus | None
    start_weights: Identity | None = None  # It identifies the weights in `model.path`.
    vocabulary: Vocabulary | None = None  # An online objective has one.

    @property
    def run_dir(self) -> Path:
        return specs.run_dir(self.recipe)

    def to_json(self) -> str:
        corpora = [self.corpus, *([self.held_out] if self.held_out else [])]
        return json.dumps(
            {
                "recipe": self.recipe.model_dump(mode="json", exclude_unset=True),
                "spec": [self.spec.hf_config, self.spec.source],
                "corpora": [corpus.manifest for corpus in corpora],
                "start_weights": self.start_weights,
                "vocabulary": self.vocabulary and self.vocabulary.to_json(),
                "plugins": plugins.loaded_files(),
            }
        )

    @classmethod
    def from_json(cls, text: str) -> "Job":
        job = json.loads(text)
        plugins.load_plugins(job["plugins"])
        corpus, *held_out = map(data.Corpus, job["corpora"])
        recipe, spec = Recipe.model_validate(job["recipe"]), models.from_hf_config(*job["spec"])
        vocabulary = job["vocabulary"] and Vocabulary.from_json(job["vocabulary"])
        corpora = corpus, held_out[0] if held_out else None
        return cls(recipe, spec, *corpora, job["start_weights"], vocabulary)


def _with_steps(recipe: Recipe, corpus: data.Corpus, meta: dict[str, Any] | None) -> Recipe:
    """Turns `train.epochs`, which counts from the start of the phase, into `train.steps`."""
    phase, train = resume.phase_of(meta, recipe, corpus), recipe.train
    if train.epochs is None:
        return recipe
    position = meta["position"] if meta else {"step": 0, "samples": 0}
    left = phase.first_sample + samples_in(train.epochs, corpus) - position["samples"]
    steps = min(position["step"] + max(0, -(-left // train.global_batch_size)), 2**63 - 1)
    return recipe.model_copy(update={"train": train.model_copy(update={"steps": steps})})


def prepare_job(recipe: Recipe, world_size: int, *, progress: bool = True, nodes: int = 1) -> Job:
    """Checks a recipe, cheapest first, then tokenizes its data and fetches its weights."""
    grace_period_s()  # It refuses a faulty value before any work is done.
    specs.check_torchao(recipe)
    bucket_copy.restore_hub_files(recipe)
    spec = specs.model_spec(recipe)
    recipe.check_ranks(world_size, specs.divisible_heads(recipe, spec))
    specs.check_model(recipe, spec)
    last = resume.last_checkpoint(recipe)
    if meta := last.meta if last else None:
        resume.check_model(meta, recipe, spec)
        resume.check_weights(meta, recipe, spec)
    resumes = meta["data"] | {"consumed": meta.get("consumed", {})} if meta else None
    tokenizer, corpus, held_out = prepare_corpora(recipe, spec.vocab_size, progress, resumes, nodes)
    recipe = _with_steps(recipe, corpus, meta)
    if meta:
        # A resume reads nothing more from `model.path`, so the checkpoint has the stop tokens.
        stops = frozenset(meta.get("stop_ids", ()))
        vocabulary = Vocabulary(tokenizer.backend, stops) if recipe.is_online else None
        return Job(recipe, spec, corpus, held_out, meta.get("start_weights"), vocabulary)
    if spec.source and not is_url(spec.source):  # Download now, so that no rank waits for the hub.
        spec = models.from_hf_config(spec.hf_config, str(spec.weights_folder()))
    if specs.is_qlora(recipe):
        fetch_originals(spec)
    vocabulary = _vocabulary(tokenizer, spec) if recipe.is_online else None
    return Job(recipe, spec, corpus, held_out, weights_identity(recipe, spec), vocabulary)


def _vocabulary(tokenizer: data.Tokenizer, spec: models.ModelSpec) -> Vocabulary:
    """It stops where the run's export will."""
    of_model = stop_ids_in(source_files(spec)) if spec.source else ()
    return Vocabulary(tokenizer.backend, frozenset({*tokenizer.stop_ids, *of_model}))
