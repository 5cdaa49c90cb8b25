"""Locks a run's folder, writes its files and starts its tracking. One process does this."""

import contextlib
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from yafsdp import checkpoint
from yafsdp.checkpoint.commit import set_aside
from yafsdp.checkpoint.manifest import Manifest, step_folders
from yafsdp.errors import EXIT_FAILED, EXIT_RESUME, JobError, UsageError
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.review import idle_settings
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run.job import RECIPE_FILE, Job
from yafsdp.launch.run.resume import (
    changed_keys,
    checkpoint_dir,
    default_checkpoint_dir,
    last_checkpoint,
    phase_of,
    run_keys,
)
from yafsdp.launch.run.start import start_warnings, write_model_files
from yafsdp.launch.run.tracked import tracker_for
from yafsdp.training.metrics import METRICS_FILE, MetricsFile
from yafsdp.training.tracking import TRACKING_FILE

logger = logging.getLogger(__name__)

_STATUS = {0: "FINISHED", EXIT_RESUME: "KILLED"}


def is_finished(recipe: Recipe) -> bool:
    return _is_last_step(last_checkpoint(recipe), recipe)


def _is_last_step(last: Manifest | None, recipe: Recipe) -> bool:
    return last is not None and last.step >= recipe.train.steps


def _write_files(job: Job, last: Manifest | None) -> None:
    """Records the recipe, and for a run with no checkpoint yet what an export will need."""
    folder, text = job.run_dir, job.recipe.shareable().to_yaml()
    record, fresh = folder / RECIPE_FILE, last is None
    if fresh and not record.exists():
        for name in ("model", METRICS_FILE):
            if (folder / name).exists():
                raise UsageError(
                    f"output_dir: {folder / name} is not from a run, and a run would replace it; "
                    "choose another folder"
                )
    try:
        if fresh:
            (folder / METRICS_FILE).unlink(missing_ok=True)
            if record.exists() and record.read_text("utf-8") != text:
                (folder / TRACKING_FILE).unlink(missing_ok=True)  # A new recipe is a new run.
        record.write_text(text, "utf-8")
        _link_checkpoints(job.recipe)
        _go_back(job, last)
    except OSError as error:
        raise JobError(f"cannot write {error.filename or record}: {error.strerror}") from None
    if fresh or not (folder / "model").exists():
        write_model_files(job.recipe, job.spec, job.corpus)


def _link_checkpoints(recipe: Recipe) -> None:
    """Links `<output_dir>/checkpoints` to `checkpoint.dir`, for the commands that read a run."""
    link, folder = default_checkpoint_dir(recipe), checkpoint_dir(recipe)
    if link.resolve() != folder.resolve():
        if link.is_symlink():
            link.unlink()
        elif link.exists():
            link.rmdir()
        link.symlink_to(folder)


def _abandoned(recipe: Recipe, start: Manifest | None) -> list[Path]:
    """The checkpoints that `--resume-from` leaves behind, newest first."""
    if start is None or start.step != recipe.checkpoint.resume_from:
        return []
    return [path for step, path in step_folders(start.path.parent).items() if step > start.step]


def _go_back(job: Job, last: Manifest | None) -> None:
    paths = _abandoned(job.recipe, last)
    for path in paths:
        aside = set_aside(path, "abandoned")
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(job.run_dir / METRICS_FILE, aside / METRICS_FILE)
        print(f"moved {path} to {aside.name}; delete it to free its space")
    if paths:
        MetricsFile(job.run_dir, job.recipe.checkpoint.resume_from or 0)  # It drops later rows.


def _folders(recipe: Recipe) -> Iterable[Path]:
    elsewhere = [checkpoint_dir(recipe)] if recipe.checkpoint.dir else []
    return {folder.resolve(): folder for folder in (specs.run_dir(recipe), *elsewhere)}.values()


def _lock(job: Job, folder: Path, stack: contextlib.ExitStack, wait_for_lock: bool) -> None:
    try:
        stack.enter_context(checkpoint.lock_run(folder))
    except checkpoint.CheckpointError as busy:
        if not (wait_for_lock and os.access(folder, os.W_OK)):
            raise
        # The holder may be this node's own predecessor, still saving or not yet known to be dead.
        wait_s = job.recipe.train.join_timeout_s
        print(f"waiting up to {wait_s:g} s: {busy}", file=sys.stderr, flush=True)
        try:
            stack.enter_context(checkpoint.lock_run(folder, wait_s))
        except checkpoint.CheckpointError as still_busy:
            raise JobError(str(still_busy)) from None


class ExitStatus:
    """The owner sets `code` to the run's exit code."""

    code = EXIT_FAILED


@contextlib.contextmanager
def owned(job: Job, world_size: int, *, wait_for_lock: bool = False) -> Iterator[ExitStatus]:
    """Holds the run's folder and tracks the run. `wait_for_lock` waits for a holder to go."""
    with contextlib.ExitStack() as stack:
        for folder in _folders(job.recipe):
            _lock(job, folder, stack, wait_for_lock)
        last = last_checkpoint(job.recipe)  # Each look reads up to 1 GiB for its checksums.
        finished, status = _is_last_step(last, job.recipe), ExitStatus()
        _print_changes(job, last, finished)
        # A finished run may still go back, or have only its checkpoint.dir left.
        if not finished or _abandoned(job.recipe, last) or not (job.run_dir / RECIPE_FILE).exists():
            _write_files(job, last)
        if not finished:
            _print_summary(job, last)
        if job.recipe.tracking.enabled:
            tracker = tracker_for(job, world_size)
            print(tracker.hint(), flush=True)
            if not (finished and tracker.delivered):
                tracker.start()
                stack.callback(lambda: tracker.close(_STATUS.get(status.code, "FAILED")))
        yield status


def _print_changes(job: Job, last: Manifest | None, finished: bool) -> None:
    changes = changed_keys(last.meta, job.recipe) if last else []
    changes = [line for line in changes if not line.startswith("checkpoint.resume_from ")]
    if finished:
        key = "train.epochs" if job.recipe.train.epochs else "train.steps"
        print(f"{job.run_dir} has finished its steps; raise {key} to continue it", flush=True)
    if last and (back := job.recipe.checkpoint.resume_from) and back != last.step:
        print(
            f"--resume-from: the run already went back to step {back}, and has reached step "
            f"{last.step}. Leave it out when you change a key, or the run goes back again"
        )
    if finished and changes:
        keys = run_keys(job.recipe)
        title = f"nothing was trained with these changes; for a new run, choose another {keys}:"
        logger.warning("%s", "\n  ".join([title, *changes]))
    elif last and changes:
        print("\n  ".join([f"changed since step {last.step}:", *changes]))


def _print_summary(job: Job, last: Manifest | None) -> None:
    for line in idle_settings(job.recipe):
        logger.warning("%s", line)
    if epochs := job.recipe.train.epochs:
        print(f"train.epochs: {epochs:g} ends at step {job.recipe.train.steps:,}")
    for note in job.spec.notes:
        print(f"note: {note}")
    ids = job.spec.vocab_size
    if not (job.recipe.data.tokenizer or job.recipe.model.path) and ids > 4096:
        print(f"note: data.tokenizer is not set, so a model of {ids:,} ids reads bytes")
    phase = phase_of(last.meta if last else None, job.recipe, job.corpus)
    for corpus in filter(None, (phase.of(job.corpus), job.held_out)):
        print("\n".join(corpus.summary()))
    sys.stdout.flush()
    for line in [] if last else start_warnings(job.recipe, job.spec, job.corpus):
        logger.warning("%s", line)
