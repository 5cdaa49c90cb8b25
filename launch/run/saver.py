"""Decides what a run's checkpoints hold, which of them stay, and what a failed save means."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp import checkpoint
from yafsdp.checkpoint import retention
from yafsdp.checkpoint.errors import RankLostError, ReadError
from yafsdp.checkpoint.location import Location
from yafsdp.checkpoint.manifest import read_manifests
from yafsdp.checkpoint.state import is_frozen
from yafsdp.data import Corpus
from yafsdp.data.tokenizer import digest_of
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run.bucket_copy import upload_progress
from yafsdp.launch.run.job import Job
from yafsdp.launch.run.resume import Phase, checkpoint_dir, fixed_settings, run_keys
from yafsdp.launch.run.save_times import SaveTimes
from yafsdp.parallel.dims import ParallelDims
from yafsdp.training import divergence
from yafsdp.training.errors import DivergenceError
from yafsdp.training.meters import Position
from yafsdp.training.stopping import StopVote, grace_period_s

logger = logging.getLogger(__name__)

RETRY_AFTER_S: tuple[float, ...] = (1, 4, 15)


class RunCheckpointer(checkpoint.Checkpointer):
    """A checkpointer whose saves are timed."""

    def __init__(self, folder: Location, **options: Any) -> None:
        self.times = SaveTimes()
        super().__init__(folder, on_saved=self.times.report, **options)


def checkpointer_for(recipe: Recipe) -> RunCheckpointer:
    keys = recipe.checkpoint
    return RunCheckpointer(
        checkpoint_dir(recipe),
        keep=keys.keep,
        timeout_s=recipe.train.group_timeout_s,
        also_keep=functools.partial(
            retention.steps_to_keep, every=keys.keep_every, best=keys.keep_best
        ),
        retry_after_s=RETRY_AFTER_S,
        before_commit=functools.partial(upload_progress, recipe),
    )


@dataclasses.dataclass
class RunSaver:
    """Every rank builds one, and makes every call but `way_back`."""

    job: Job
    dims: ParallelDims
    checkpointer: RunCheckpointer
    state: Mapping[str, Tensor]
    position: Position
    phase: Phase
    corpus: Corpus  # This one starts where the phase does.
    probe_loss: Callable[[], float]
    lowest_loss: float  # The lowest `probe_loss` of this phase. It is infinite until one is known.

    def __post_init__(self) -> None:
        held_out = self.job.held_out
        self._eval_data = digest_of(held_out.fingerprint) if held_out else ""
        self._best_loss, self._warned = self._best_saved_loss(), False
        minutes = self.job.recipe.checkpoint.every_minutes
        self.stop, self._times = StopVote(minutes and 60 * minutes), self.checkpointer.times
        self._last_meta: dict[str, Any] = {}

    def _best_saved_loss(self) -> float:
        saved = self.checkpointer.manifests() if self.job.recipe.checkpoint.keep_best else []
        return retention.best_by_data(saved).get(self._eval_data, (math.inf, 0))[0]

    def begin(self) -> None:
        """Measures the starting weights, unless an earlier save has measured this phase's data."""
        if self.lowest_loss == math.inf:
            self.lowest_loss = min(math.inf, self.probe_loss())
        self.stop.restart_clock()
        self._times.step_begins()

    def wants(self, step: int, eval_loss: float | None) -> bool:
        self._times.step_ended(step)
        keys = self.job.recipe.checkpoint
        best = keys.keep_best and eval_loss is not None and eval_loss < self._best_loss
        return best or bool(keys.keep_every and step % keys.keep_every == 0)

    def save(self, eval_loss: float | None) -> None:
        self._times.step_ended(self.position.step)
        step, failed_before = self.position.step, self._last_save_failed()
        trained = {name: tensor for name, tensor in self.state.items() if not is_frozen(tensor)}
        if name := divergence.first_not_finite(trained):
            raise DivergenceError(f"{name} is not finite after step {step}, which is not saved.")
        diverged = self._has_diverged()
        meta = self._meta() | {"diverged": diverged}
        if self.job.recipe.checkpoint.keep_best and eval_loss is not None and eval_loss < math.inf:
            meta["eval"] = {"loss": eval_loss, "data": self._eval_data}
            self._best_loss = min(self._best_loss, eval_loss)
        self._last_meta = meta
        # To train on after two failures in a row would only add to the steps that may be lost.
        if failed_before:
            self._save_until_stored()
        else:
            self.checkpointer.save(step, self.state, meta)
        self._times.step_begins()

    def close(self) -> None:
        """Returns once the step that training ended on is stored, or raises SaveError."""
        try:
            if self._last_save_failed():
                self._save_until_stored()
        finally:
            self.checkpointer.close()

    def _save_until_stored(self) -> None:
        """Holds up training and tries, for `checkpoint.retry_s` or what a signal has left of it."""
        step, retry_s = self.position.step, self.job.recipe.checkpoint.retry_s
        deadline, grace_s = time.monotonic() + retry_s, grace_period_s()
        if self.dims.rank == 0:
            message = "training waits up to %g s (checkpoint.retry_s) for step %d to be saved"
            logger.warning(message, retry_s, step)
        while True:
            began = time.monotonic()
            try:
                return self.checkpointer.save(step, self.state, self._last_meta, blocking=True)
            except RankLostError:
                raise
            except checkpoint.SaveError:
                now = time.monotonic()
                killed_at = math.inf if grace_s is None else self.stop.signalled_at + grace_s
                # The next try is taken to last as long as this one. The ranks' clocks differ.
                late = now >= deadline or now + (now - began) >= killed_at
                gives_up = torch.tensor(int(late), device="cpu")
                dist.all_reduce(gives_up, dist.ReduceOp.MAX)
                if gives_up:
                    raise

    def _has_diverged(self) -> bool:
        loss, lowest = self.probe_loss(), self.lowest_loss
        diverged = divergence.has_diverged(loss, lowest)
        last = self.position.step == self.job.recipe.train.steps
        if diverged and (last or not self._warned) and self.dims.rank == 0:
            before = f", and was once {lowest:.3g}" if lowest < math.inf else ""
            found = f"after step {self.position.step}, the loss on a fixed batch is {loss:.3g}"
            logger.warning("%s%s: the run may have diverged. %s", found, before, self.way_back())
        self._warned, self.lowest_loss = diverged, min(lowest, loss)
        return diverged

    def _last_save_failed(self) -> bool:
        try:
            self.checkpointer.wait()
        except RankLostError:
            raise
        except checkpoint.SaveError:  # It was logged when it happened.
            try:
                self._best_loss = self._best_saved_loss()
            except ReadError:  # The storage is still down. A save too many does no harm.
                self._best_loss = math.inf
            return True
        return False

    def _meta(self) -> dict[str, Any]:
        job, recipe = self.job, self.job.recipe
        # A run from the first release has a source, and does not know its identity.
        known = job.start_weights or not job.spec.source
        return ({"start_weights": job.start_weights} if known else {}) | {
            **({"stop_ids": sorted(job.vocabulary.stop_ids)} if job.vocabulary else {}),
            "position": dataclasses.asdict(self.position),
            "fixed": fixed_settings(recipe, self.job.spec),
            "data": self.job.corpus.fingerprint,
            "phase": self.phase._asdict(),
            "consumed": self.corpus.consumed(self.position.samples - self.phase.first_sample),
            "lowest_loss": self.lowest_loss if self.lowest_loss < math.inf else None,
            "resume_from": recipe.checkpoint.resume_from,
            "recipe": recipe.shareable().to_yaml(),
            "code": recipe.code_origins(),
            "ranks": self.dims.world_size,
        }

    def way_back(self) -> str:
        """Tells the user how to return to the last checkpoint from before the run went wrong."""
        step = retention.last_good_step(read_manifests(self.checkpointer.folder))
        if step is None:
            keys = run_keys(self.job.recipe)
            return f"Lower optim.lr or check the data, and start again in another {keys}."
        return (
            f"Step {step} is kept. To go back to it, lower optim.lr or check the data, and run "
            f"the command with --resume-from {step}."
        )
