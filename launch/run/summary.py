"""What the user is told before a run starts or goes on."""

import logging
import sys

from yafsdp.checkpoint.manifest import Manifest
from yafsdp.launch.recipe.review import changed_code, idle_settings
from yafsdp.launch.run.job import Job
from yafsdp.launch.run.resume import changed_keys, phase_of, run_keys
from yafsdp.launch.run.start import start_warnings

logger = logging.getLogger(__name__)


def print_changes(job: Job, last: Manifest | None, finished: bool) -> None:
    changes = (
        changed_keys(last.meta, job.recipe) + changed_code(last.meta, job.recipe) if last else []
    )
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


def print_summary(job: Job, last: Manifest | None) -> None:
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
