"""Locks a run's folder, writes its files and starts its tracking. One process does this."""

import contextlib
import os
import sys
from collections.abc import Iterator

from yafsdp import checkpoint
from yafsdp.errors import EXIT_FAILED, EXIT_RESUME, JobError, UsageError
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run.job import Job, last_checkpoint
from yafsdp.launch.run.start import write_model_files
from yafsdp.launch.run.tracked import tracker_for
from yafsdp.training.metrics import METRICS_FILE
from yafsdp.training.tracking import TRACKING_FILE, without_password

RECIPE_FILE = "resolved-recipe.yaml"
_STATUS = {0: "FINISHED", EXIT_RESUME: "KILLED"}


def is_finished(recipe: Recipe) -> bool:
    last = last_checkpoint(recipe)
    return last is not None and last.step >= recipe.train.steps


def _write_files(job: Job) -> None:
    """Records the recipe, and for a run with no checkpoint yet what an export will need."""
    folder, text = job.run_dir, without_password(job.recipe.to_yaml())
    record, fresh = folder / RECIPE_FILE, last_checkpoint(job.recipe) is None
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
    except OSError as error:
        raise JobError(f"cannot write {record}: {error.strerror}") from None
    if fresh:
        write_model_files(job.recipe, job.spec, job.corpus)


def _lock(job: Job, stack: contextlib.ExitStack, wait_for_lock: bool) -> None:
    try:
        stack.enter_context(checkpoint.lock_run(job.run_dir))
    except checkpoint.CheckpointError as busy:
        if not (wait_for_lock and os.access(job.run_dir, os.W_OK)):
            raise
        # The holder may be this node's own predecessor, still saving or not yet known to be dead.
        wait_s = job.recipe.train.join_timeout_s
        print(f"waiting up to {wait_s:g} s: {busy}", file=sys.stderr, flush=True)
        try:
            stack.enter_context(checkpoint.lock_run(job.run_dir, wait_s))
        except checkpoint.CheckpointError as still_busy:
            raise JobError(str(still_busy)) from None


class ExitStatus:
    """The owner sets `code` to the run's exit code."""

    code = EXIT_FAILED


@contextlib.contextmanager
def owned(job: Job, world_size: int, *, wait_for_lock: bool = False) -> Iterator[ExitStatus]:
    """Holds the run's folder and tracks the run. `wait_for_lock` waits for a holder to go."""
    with contextlib.ExitStack() as stack:
        _lock(job, stack, wait_for_lock)
        finished, status = is_finished(job.recipe), ExitStatus()
        if not finished:
            _write_files(job)
            _print_summary(job)
        if job.recipe.tracking.enabled:
            tracker = tracker_for(job, world_size)
            print(tracker.hint(), flush=True)
            if not (finished and tracker.delivered):
                tracker.start()
                stack.callback(lambda: tracker.close(_STATUS.get(status.code, "FAILED")))
        yield status


def _print_summary(job: Job) -> None:
    for note in job.spec.notes:
        print(f"note: {note}")
    ids = job.spec.vocab_size
    if not (job.recipe.data.tokenizer or job.recipe.model.path) and ids > 4096:
        print(f"note: data.tokenizer is not set, so a model of {ids:,} ids reads bytes")
    for corpus in filter(None, (job.corpus, job.held_out)):
        print("\n".join(corpus.summary()))
    sys.stdout.flush()
