"""Finds the checkpoint that a run goes on from, and refuses one that belongs to another run."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from yafsdp import checkpoint, data, models, paths
from yafsdp.checkpoint import storage
from yafsdp.checkpoint.errors import BucketError
from yafsdp.checkpoint.location import CHECKPOINTS, Location, is_url, locate
from yafsdp.checkpoint.manifest import step_folders
from yafsdp.errors import JobError, UsageError
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.loading import stored_recipe
from yafsdp.launch.recipe.review import differences, flat_values
from yafsdp.launch.recipe.schema import ALTERNATIVES, Recipe
from yafsdp.launch.run.identity import weights_changes
from yafsdp.training.metrics import METRICS_FILE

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
# These may differ from node to node, and from one start to the next, in one and the same job.
_OWN_PLACES = ("output_dir ", "checkpoint.dir ", "data.cache_dir ")


class Phase(NamedTuple):
    """A stretch of a run with one mix of data. It is stored with each checkpoint."""

    number: int = 1
    first_sample: int = 0  # The run had seen this many samples when the phase began.
    consumed: dict[str, Any] | None = None  # Each source's position at that time.

    def of(self, corpus: data.Corpus) -> data.Corpus:
        """The corpus in which each source goes on where the phase before left it."""
        return corpus.continued(self.consumed) if self.consumed else corpus


def checkpoint_dir(recipe: Recipe) -> Location:
    """Where the checkpoints go. Raises UsageError if the run has its checkpoints elsewhere."""
    usual, place = specs.run_dir(recipe) / CHECKPOINTS, specs.checkpoint_location(recipe)
    if isinstance(place, Path) and usual.absolute() in place.parents:
        raise UsageError(f"checkpoint.dir: choose a folder outside {usual}, which will link to it")
    target = paths.link_target(usual)
    if target and is_url(target):
        if locate(target) != place and not step_folders(place):
            _refuse_leaving_bucket(target, usual)
    elif target and _is_gone(usual, recipe) and not step_folders(place):
        raise JobError(  # Only this node may lack the mount, or only for now.
            f"checkpoint.dir: the run's checkpoints were in {target}, which is gone; "
            f"mount it or give its new place, or delete the link {usual} to start anew"
        )
    elif not _leads_to(usual, target, place) and step_folders(usual):
        raise UsageError(
            f"checkpoint.dir: the run's checkpoints are in {usual.resolve()}; move them to {place}"
        )
    return place


def _is_gone(link: Path, recipe: Recipe) -> bool:
    """A `checkpoint.dir` that was used has its lock file, so an empty one is a bare mount point."""
    if recipe.checkpoint.dir and paths.exists(link.with_name(METRICS_FILE)):
        return not storage.list_folder(link)
    return not paths.exists(link)


def _leads_to(usual: Path, target: str | None, place: Location) -> bool:
    # The texts are compared first, because `resolve` passes over a link that it fails to read.
    if place == usual or str(place) == target:
        return True
    return isinstance(place, Path) and place.resolve() == usual.resolve()


def _refuse_leaving_bucket(url: str, link: Path) -> None:
    with contextlib.suppress(BucketError):  # A bucket that refuses us may still have them.
        if not step_folders(locate(url)):
            return
    raise UsageError(
        f"checkpoint.dir: the run's checkpoints went to {url}; give that or their new place, or "
        f"delete the link {link} to start anew"
    )


def changed_keys(meta: dict[str, Any], recipe: Recipe) -> list[str]:
    """How `recipe` differs from the one that a checkpoint was saved under."""
    with contextlib.suppress(UsageError):  # An earlier release may have allowed other values.
        return differences(_given_values(meta.get("recipe", "")), _given_values(recipe.to_yaml()))
    return []


def _given_values(text: str) -> dict[str, Any]:
    values = flat_values(stored_recipe(text))
    for section, usual, other in ALTERNATIVES:
        if values[f"{section}.{other}"] is not None:
            del values[f"{section}.{usual}"]
    return values


def run_keys(recipe: Recipe) -> str:
    """The keys that need other values for a new run."""
    return "output_dir and checkpoint.dir" if recipe.checkpoint.dir else "output_dir"


def last_checkpoint(recipe: Recipe) -> checkpoint.Manifest | None:
    """The newest checkpoint, or that of `checkpoint.resume_from`.

    A preempted job repeats its command, and must not go back a second time. So a checkpoint that
    this very recipe has saved counts as the way on from `resume_from`.
    """
    folder, step = checkpoint_dir(recipe), recipe.checkpoint.resume_from
    newest = checkpoint.peek(folder)
    if step is None or (
        newest
        and newest.meta.get("resume_from") == step
        and all(line.startswith(_OWN_PLACES) for line in changed_keys(newest.meta, recipe))
    ):
        return newest
    try:
        return checkpoint.peek(folder, step)
    except checkpoint.CheckpointError as error:
        raise UsageError(f"--resume-from: {error}") from None


def fixed_settings(recipe: Recipe, spec: models.ModelSpec) -> dict[str, Any]:
    """What a resume may not change, besides the data, by the names that the user knows."""
    config = {key: value for key, value in spec.hf_config.items() if key not in _INCIDENTAL}
    lora = recipe.lora and {
        "lora.rank": recipe.lora.rank,
        "lora.alpha": recipe.lora.alpha,
        "lora.targets": sorted(recipe.lora.targets),
        "lora.train_embeddings": recipe.lora.train_embeddings or None,  # Old runs have no value.
        "lora.base_precision": recipe.lora.base_precision,
    }
    settings = {
        "objective": recipe.objective,
        "train.seed": recipe.train.seed,
        "optim.name": recipe.optim.name,
        # Only then do the checkpoints hold a reference.
        **({"grpo.beta > 0": recipe.has_reference} if recipe.is_online and not lora else {}),
        **(lora or {}),
        **{f"model.config.{key}": value for key, value in config.items()},
    }
    return dict(json.loads(json.dumps(settings)))  # These are the values as JSON gives them back.


def _refuse(recipe: Recipe, changes: list[str], advice: str = "") -> None:
    if changes:
        folder = recipe.checkpoint.dir or recipe.output_dir
        raise UsageError(
            "\n  ".join([f"{folder} holds another run:", *changes])
            + f"\nUndo the change to resume it, or choose another {run_keys(recipe)}.{advice}"
        )


def check_model(meta: dict[str, Any], recipe: Recipe, spec: models.ModelSpec) -> None:
    """Raises UsageError, naming what changed, unless this model is the one that stored `meta`."""
    if not {"fixed", "data", "position"} <= meta.keys():
        raise UsageError(f"output_dir: `yafsdp train` did not write {recipe.output_dir}")
    stored = {"optim.name": "adamw"} | meta["fixed"]  # Earlier releases had no other.
    if "lora.rank" in stored:
        stored.setdefault("lora.base_precision", "auto")
    _refuse(recipe, differences(stored, fixed_settings(recipe, spec)))


def phase_of(meta: dict[str, Any] | None, recipe: Recipe, corpus: data.Corpus) -> Phase:
    """The phase that follows a checkpoint. Raises UsageError if its data changed unasked."""
    number = recipe.data.phase
    if meta is None:
        return Phase(number)
    stored, changes = Phase(**meta.get("phase", {})), corpus.changes(meta["data"])
    if number < stored.number:
        _refuse(recipe, [f"data.phase was {stored.number} and is now {number}"])
    if meta["data"]["data.tokenizer"] != corpus.fingerprint["data.tokenizer"]:
        _refuse(recipe, changes)
    if number == stored.number:
        _refuse(recipe, changes, f" To go on with other data, set data.phase={number + 1}.")
        return stored
    if "consumed" not in meta:
        raise UsageError(
            "data.phase: this checkpoint is from a release that did not store each source's "
            "position; train one more step on the old data first"
        )
    return Phase(number, meta["position"]["samples"], meta["consumed"])


def check_weights(meta: dict[str, Any], recipe: Recipe, spec: models.ModelSpec) -> None:
    """Raises UsageError if `model.path` names other weights than the run started from."""
    if "start_weights" in meta:  # The first release did not store them.
        _refuse(recipe, weights_changes(meta["start_weights"], recipe, spec))
