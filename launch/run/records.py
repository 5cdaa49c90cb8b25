"""Writes what a run's folder holds besides checkpoints. The holder of its lock does this."""

import functools
import os
from pathlib import Path

from yafsdp import paths
from yafsdp.checkpoint import storage
from yafsdp.checkpoint.commit import set_aside
from yafsdp.checkpoint.location import CHECKPOINTS, Location
from yafsdp.checkpoint.manifest import Manifest, step_folders
from yafsdp.errors import UsageError
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.hub_copies import HubCopies
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run import bucket_copy
from yafsdp.launch.run.job import Job
from yafsdp.launch.run.resume import checkpoint_dir
from yafsdp.launch.run.start import write_model_files
from yafsdp.run_files import RECIPE_FILE, writing
from yafsdp.training.metrics import METRICS_FILE, MetricsFile
from yafsdp.training.samples_file import SAMPLES_FILE
from yafsdp.training.tracking import TRACKING_FILE


def update_records(job: Job, last: Manifest | None, finished: bool) -> None:
    """Records the recipe, and for a run with no checkpoint yet what an export will need."""
    recipe, folder, fresh = job.recipe, job.run_dir, last is None
    in_bucket = bucket_copy.holds_run(recipe)
    if (fresh or in_bucket) and not paths.exists(folder / RECIPE_FILE):
        _refuse_foreign_files(folder, recipe.is_online)
    bucket_copy.refuse_foreign_files(recipe, fresh)
    bucket_copy.restore(recipe)
    writing(folder / CHECKPOINTS, lambda: _link_checkpoints(recipe))
    # A finished run may still go back, or have only its checkpoint.dir left.
    if finished and paths.exists(folder / RECIPE_FILE) and not _abandoned(recipe, last):
        if not in_bucket:  # Its checkpoints may just have been moved to one.
            bucket_copy.upload(recipe, fresh)
        return
    writing(folder / RECIPE_FILE, lambda: _write_recipe(recipe, fresh))
    _go_back(job, last)
    if fresh or not paths.exists(folder / "model"):
        write_model_files(recipe, job.spec, job.corpus)
    copies = HubCopies(folder)
    if fresh:
        writing(folder, copies.forget)
    writing(folder, lambda: copies.add(recipe.model.path, specs.named_tokenizer(recipe)))
    bucket_copy.upload(recipe, fresh)


def _refuse_foreign_files(folder: Path, writes_samples: bool) -> None:
    for name in ("model", METRICS_FILE, *[SAMPLES_FILE] * writes_samples):
        if paths.exists(folder / name):
            raise UsageError(
                f"output_dir: {folder / name} is not from a run, and a run would replace it; "
                "choose another folder"
            )


def _write_recipe(recipe: Recipe, fresh: bool) -> None:
    folder, text = specs.run_dir(recipe), recipe.shareable().to_yaml().encode()
    record = folder / RECIPE_FILE
    before = storage.read_bytes(record) if paths.exists(record) else None
    if fresh:
        for name in (METRICS_FILE, *[SAMPLES_FILE] * recipe.is_online):
            (folder / name).unlink(missing_ok=True)
        if before not in (None, text):
            (folder / TRACKING_FILE).unlink(missing_ok=True)  # A new recipe is a new run.
    if before != text:  # A restart writes nothing, and so gets by on a full disk.
        storage.replace_bytes(record, text)


def _link_checkpoints(recipe: Recipe) -> None:
    """Links `<output_dir>/checkpoints` to `checkpoint.dir`, for the commands that read a run.

    For a bucket the link holds its URL, and leads nowhere for other programs.
    """
    link, place = specs.run_dir(recipe) / CHECKPOINTS, checkpoint_dir(recipe)
    target = paths.link_target(link)
    if place == link and target and "://" in target:
        link.unlink()  # That bucket has no checkpoint, or `checkpoint_dir` would have refused.
    if target == str(place) or (isinstance(place, Path) and link.resolve() == place.resolve()):
        return
    if target:
        link.unlink()
    elif paths.exists(link):
        link.rmdir()
    os.symlink(str(place), link)


def _abandoned(recipe: Recipe, start: Manifest | None) -> list[Location]:
    """The checkpoints that `--resume-from` leaves behind, newest first."""
    if start is None or start.step != recipe.checkpoint.resume_from:
        return []
    return [path for step, path in step_folders(start.path.parent).items() if step > start.step]


def _go_back(job: Job, last: Manifest | None) -> None:
    later, metrics = _abandoned(job.recipe, last), job.run_dir / METRICS_FILE
    for path in later:
        aside = writing(path, functools.partial(set_aside, path, "abandoned"))
        if paths.exists(metrics):
            copy, rows = aside / METRICS_FILE, storage.read_bytes(metrics)
            writing(copy, functools.partial(storage.replace_bytes, copy, rows))
        done = f"set {path} aside" if aside == path else f"moved {path} to {aside.name}"
        print(f"{done}; delete it to free its space")
    if later:
        MetricsFile(job.run_dir, job.recipe.checkpoint.resume_from or 0)  # It drops later rows.
