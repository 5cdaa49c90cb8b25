"""Decides what a run's checkpoints hold, which of them stay, and what a failed save means."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from yafsdp import checkpoint
from yafsdp.checkpoint import retention
from yafsdp.checkpoint.errors import RankLostError
from yafsdp.checkpoint.manifest import read_manifests
from yafsdp.checkpoint.state import is_frozen
from yafsdp.data import Corpus
from yafsdp.data.tokenizer import digest_of
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run.job import Job
from yafsdp.launch.run.resume import Phase, checkpoint_dir, fixed_settings, run_keys
from yafsdp.parallel.dims import ParallelDims
from yafsdp.training import divergence
from yafsdp.training.errors import DivergenceError
from yafsdp.training.meters import Position

logger = logging.getLogger(__name__)

RETRY_AFTER_S: tuple[float, ...] = (1, 4, 15)


def checkpointer_for(recipe: Recipe) -> checkpoint.Checkpointer:
    keys = recipe.checkpoint
    return checkpoint.Checkpointer(
        checkpoint_dir(recipe),
        keep=keys.keep,
        timeout_s=recipe.train.timeout_s,
        also_keep=functools.partial(
            retention.steps_to_keep, every=keys.keep_every, best=keys.keep_best
        ),
        retry_after_s=RETRY_AFTER_S,
    )


@dataclasses.dataclass
class RunSaver:
    """Every rank builds one, and makes every call but `way_back`."""

    job: Job
    dims: ParallelDims
    checkpointer: checkpoint.Checkpointer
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

    def _best_saved_loss(self) -> float:
        saved = self.checkpointer.manifests() if self.job.recipe.checkpoint.keep_best else []
        return retention.best_by_data(saved).get(self._eval_data, (math.inf, 0))[0]

    def begin(self) -> None:
        """Measures the starting weights, unless an earlier save has measured this phase's data."""
        if self.lowest_loss == math.inf:
            self.lowest_loss = min(math.inf, self.probe_loss())

    def wants(self, step: int, eval_loss: float | None) -> bool:
        keys = self.job.recipe.checkpoint
        best = keys.keep_best and eval_loss is not None and eval_loss < self._best_loss
        return best or bool(keys.keep_every and step % keys.keep_every == 0)

    def save(self, eval_loss: float | None) -> None:
        step, failed_before = self.position.step, self._last_save_failed()
        trained = {name: tensor for name, tensor in self.state.items() if not is_frozen(tensor)}
        if name := divergence.first_not_finite(trained):
            raise DivergenceError(f"{name} is not finite after step {step}, which is not saved.")
        diverged = self._has_diverged()
        meta = self._meta() | {"diverged": diverged}
        if self.job.recipe.checkpoint.keep_best and eval_loss is not None and eval_loss < math.inf:
            meta["eval"] = {"loss": eval_loss, "data": self._eval_data}
            self._best_loss = min(self._best_loss, eval_loss)
        # Two failures in a row end the job at once, so that it does not train on for nothing.
        self.checkpointer.save(step, self.state, meta, blocking=failed_before)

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
            self._best_loss = self._best_saved_loss()
            return True
        return False

    def _meta(self) -> dict[str, Any]:
        job, recipe = self.job, self.job.recipe
        # A run from the first release has a source, and does not know its identity.
        known = job.start_weights or not job.spec.source
        return ({"start_weights": job.start_weights} if known else {}) | {
            "position": dataclasses.asdict(self.position),
            "fixed": fixed_settings(recipe, self.job.spec),
            "data": self.job.corpus.fingerprint,
            "phase": self.phase._asdict(),
            "consumed": self.corpus.consumed(self.position.samples - self.phase.first_sample),
            "lowest_loss": self.lowest_loss if self.lowest_loss < math.inf else None,
            "resume_from": recipe.checkpoint.resume_from,
            "recipe": recipe.shareable().to_yaml(),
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
