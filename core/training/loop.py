"""The one training loop."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from yafsdp.data import Step
from yafsdp.parallel.dims import ParallelDims
from yafsdp.training.display import Display
from yafsdp.training.expert_load import ExpertLoadLog
from yafsdp.training.meters import Position, SkipCounter, SpeedMeter, traced
from yafsdp.training.metrics import MetricsFile, Row
from yafsdp.training.objective import EXPERT_LOAD, Objective
from yafsdp.training.online.rollouts import Rollout, Rollouts
from yafsdp.training.passes import accumulate_gradients, add_sums, evaluate, global_means
from yafsdp.training.protocols import BatchSource, Optimizer, Saver, ShardedModel
from yafsdp.training.samples_file import SAMPLES_FILE
from yafsdp.training.stopping import StopVote
from yafsdp.training.stragglers import OwnTimeMeter, StragglerWatch


@dataclass(frozen=True)
class Cadence:
    """When things happen. An interval of 0 means at the last step only."""

    steps: int
    log_every: int
    eval_every: int
    save_every: int
    max_skipped_steps: int
    profile: bool = False

    def due(self, every: int, step: int) -> bool:
        return step == self.steps or (every > 0 and step % every == 0)


@dataclass
class Trainer:
    """Trains a sharded model from `position` on. Every rank builds one and calls `run`."""

    model: ShardedModel
    optimizer: Optimizer
    objective: Objective
    learning_rate: Callable[[int], float]
    data: BatchSource
    # It gives each source by name: its batches, or its prompts for `rollouts`.
    held_out: Callable[[], Mapping[str, Iterable[Any]]] | None
    saver: Saver
    cadence: Cadence
    position: Position
    run_dir: Path
    dims: ParallelDims
    reference: ShardedModel | None = None  # Its waits count in the metrics too.
    peak_tokens_per_s: float | None = None  # The speed at 100% MFU.
    stop: StopVote = dataclasses.field(default_factory=StopVote)
    machine: str = "an unnamed machine"  # Where this rank runs.
    flops_per_token: Callable[[int], float] = lambda _: 1  # It takes a document's length.
    after_step: Callable[[], None] = lambda: None
    rollouts: Rollouts | None = None  # An online objective's batches and evaluations come from it.

    def __post_init__(self) -> None:
        leads, position = self.dims.rank == 0, self.position
        self._metrics = MetricsFile(self.run_dir, position.step) if leads else None
        samples = leads and self.rollouts
        self._samples = MetricsFile(self.run_dir, position.step, SAMPLES_FILE) if samples else None
        self._loads = ExpertLoadLog(self.run_dir, position.step, writes=leads)
        self._display = Display(position.step, self.cadence.steps, shown=leads)
        self._skips = SkipCounter(position, self.cadence.max_skipped_steps)
        models = [model for model in (self.model, self.reference) if model is not None]
        self._speed = SpeedMeter(position, models, self.dims.device, self.peak_tokens_per_s)
        self._own = OwnTimeMeter(
            models, self.dims.device, self.flops_per_token, self.dims.context_size
        )
        self.optimizer.around_all_reduce = self._own.waiting
        if self.dims.context:
            self.dims.context.around_collective = self._own.waiting
        machines = [""] * self.dims.world_size
        dist.gather_object(self.machine, machines if leads else None, dst=0)
        compares = leads and len(machines) > 1
        self._ranks = StragglerWatch(self.run_dir, position.step, machines) if compares else None
        self._baseline: dict[str, float] = {}

    def run(self) -> None:
        """Trains to the last step, or until a rank wants to `stop`, and begins that step's save."""
        cadence, position, steps = self.cadence, self.position, iter(self.data)
        with self._display, self._profiler() as profiler:
            with self._own.between_steps():
                stopping = self.stop.poll() or self._evaluate_baseline()
            while position.step < cadence.steps and not stopping:
                with self._own.step(), record_function("data"):
                    step = next(steps)
                if self.rollouts:
                    step = self._roll_out(self.rollouts, step)
                with self._own.step():
                    sums = self._train(step)
                evaluates = bool(self.held_out) and cadence.due(cadence.eval_every, position.step)
                eval_loss = None
                if evaluates or position.step == 1 or cadence.due(cadence.log_every, position.step):
                    eval_loss = self._log(step, sums, evaluates).get("eval_loss")
                stopping = self.stop.poll()
                due = self.stop.save_due or cadence.due(cadence.save_every, position.step)
                if stopping or due or self.saver.wants(position.step, eval_loss):
                    self._save(eval_loss)
                self._display.advance(position.step)
                self.after_step()
                if profiler:
                    profiler.step()
        self.stop.finish()

    def _roll_out(self, rollouts: Rollouts, step: Step) -> Step:
        sampler = rollouts.judge.sampler
        was_slow = sampler.stepped_together
        # Answers differ in length, so this time says nothing of a rank's speed.
        with record_function("rollout"), self._own.between_steps():
            rollout = rollouts.roll_out(step.prompts, self.position.samples)
        if sampler.stepped_together and not was_slow and sampler.keep_gathered == "auto":
            self._display.say(
                "note: the whole model does not fit beside the cache, so sampling gathers it for "
                "each token. A lower grpo.sampling_batch_size may make room"
            )
        self.stop.poll()  # A signal during the rollout then ends the run with this very step.
        return rollout

    def _train(self, step: Step) -> dict[str, Tensor]:
        position = self.position
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate(position.step + 1)
        sums: dict[str, Tensor] = {}
        norms = []
        for _ in range(self.objective.updates):
            add_sums(sums, accumulate_gradients(self.model, self.objective, step, self.dims))
            with record_function("optimizer"):
                self.optimizer.step()
                self.optimizer.zero_grad()
            norms.append(self.optimizer.grad_norm.clone())
            self._own.count(step)
        self._skips.record(torch.stack(norms).max())  # One skipped update marks its step.
        position.step += 1
        position.samples += step.samples
        position.tokens += step.tokens
        return sums

    def _log(self, step: Step, sums: dict[str, Tensor], evaluates: bool) -> Row:
        position = self.position
        self._count_skips()
        row = {
            "step": position.step,
            **global_means(sums),
            "grad_norm": float(self.optimizer.grad_norm),
            "lr": self.learning_rate(position.step),
            **self._times(),
            "tokens": position.tokens,
            "skipped_steps": position.skipped_steps,
            **(self._baseline if position.step == 1 else {}),
        }
        if isinstance(step, Rollout):
            row |= step.metrics
            if self._samples:
                self._samples.append({"step": position.step, "answers": step.examples})
        if EXPERT_LOAD in sums:
            row |= self._loads.observe(position.step, sums[EXPERT_LOAD])
        if evaluates:
            with self._own.between_steps():
                row |= self._evaluate("eval_")
        row["time"] = round(time.time(), 3)
        if self._metrics:
            self._metrics.append(row)
        self._display.show(row)
        self._speed.restart()
        return row

    def _times(self) -> Row:
        speed, by_rank = self._speed.read(), self._own.gather()
        if self._ranks and by_rank is not None:
            return speed | self._ranks.observe(self.position.step, speed["step_s"], by_rank)
        return speed

    def _evaluate(self, prefix: str) -> dict[str, float]:
        assert self.held_out
        # A finished run is never resumed, so its last evaluation has no second chance.
        last = self.position.step == self.cadence.steps

        def interrupted() -> bool:
            return not last and self.stop.poll()

        with record_function("evaluation"):
            if self.rollouts:
                means = self.rollouts.evaluate(self.held_out(), interrupted)
            else:
                sources, device = self.held_out(), self.dims.device
                means = evaluate(self.model, self.objective, sources, device, interrupted)
        return {prefix + name: value for name, value in means.items()}

    def _evaluate_baseline(self) -> bool:
        """Evaluates a new run before its first step. Returns whether a stop cut that short."""
        if self.held_out and self.position.step == 0:
            self._baseline = self._evaluate("initial_eval_")
            if not self._baseline:
                return True
            name = "eval_reward" if self.rollouts else "eval_loss"
            self._display.say(f"before training: {name} {self._baseline[f'initial_{name}']:.4f}")
        self._speed.restart()
        return False

    def _count_skips(self) -> None:
        if skipped := self._skips.read():
            steps = ", ".join(map(str, skipped))
            self._display.say(f"warning: skipped step {steps}: the gradient was not finite")

    def sync_metrics(self) -> None:
        """Puts the rows on disk, also those that have waited for the storage."""
        for file in filter(None, (self._metrics, self._samples)):
            file.sync()
        self._loads.sync()

    def _save(self, eval_loss: float | None) -> None:
        self._count_skips()
        self.sync_metrics()
        with record_function("checkpoint"), self._own.between_steps():
            self.saver.save(eval_loss)
        self.stop.restart_clock()

    def _profiler(self) -> contextlib.AbstractContextManager[Any]:
        steps_left = self.cadence.steps - self.position.step
        if self.cadence.profile and self.dims.rank == 0 and steps_left > 0:
            return traced(self.run_dir / "profile", steps_left)
        return contextlib.nullcontext()
