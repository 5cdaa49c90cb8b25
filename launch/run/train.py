"""A rank's part of a run: build, resume or start anew, train, save."""

import contextlib
import logging
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from yafsdp import checkpoint, data
from yafsdp.data.corpus import numbered
from yafsdp.errors import EXIT_RESUME, JobError
from yafsdp.launch.process.hardware import machine_name
from yafsdp.launch.process.watchdog import HangTimeout
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.recipe.section import MAX_BATCH
from yafsdp.launch.recipe.specs import is_qlora
from yafsdp.launch.run import auto, build, online, plans, resume
from yafsdp.launch.run.job import Job
from yafsdp.launch.run.preflight import check_recipe
from yafsdp.launch.run.same_job import check_same_job
from yafsdp.launch.run.saver import RunSaver, checkpointer_for
from yafsdp.launch.run.start import fill_fresh
from yafsdp.parallel.dims import ParallelDims
from yafsdp.training import divergence
from yafsdp.training.errors import DivergenceError, TrainingError
from yafsdp.training.loop import Cadence, Trainer
from yafsdp.training.meters import Position
from yafsdp.training.online.rollouts import Rollouts

logger = logging.getLogger(__name__)
T = TypeVar("T")


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def flops_per_token(job: Job) -> float:
    """Fine-tuning rows attend over their mean length, and not over `data.seq_len`."""
    recipe, layout, stats = job.recipe, job.corpus.layout, job.corpus.stats
    length = recipe.data.seq_len
    if not layout.packed:
        length = stats["tokens"] // (stats["rows"] * layout.documents_per_sample)
    return plans.setting_of(recipe, job.spec).bf16_flops_per_token(length)


def _planned(question: Callable[[], T]) -> T | None:
    """The planner's answer. It only advises, so a fault in it must not stop the job."""
    try:
        return question()
    except Exception as error:
        logger.warning("%s", f"the planner failed, and the run goes on without it: {error!r}")
        return None


def peak_tokens_per_s(job: Job, dims: ParallelDims) -> float | None:
    """The speed at 100% MFU, on a GPU whose peak is known."""
    if dims.device.type != "cuda" or job.recipe.is_online:  # Sampling has no count of FLOPs.
        return None
    peak = _planned(lambda: plans.peak_flops(torch.cuda.get_device_name(dims.device)))
    return peak and _planned(lambda: dims.world_size * peak / flops_per_token(job))


class Run:
    """Everything that a rank holds, at the newest checkpoint or else at the start."""

    def __init__(self, job: Job, dims: ParallelDims) -> None:
        self.job, self.dims = job, dims
        recipe, device = auto.resolve(job.recipe, job.spec, dims), dims.device
        self.checkpointer = checkpointer_for(recipe)
        newest = self.checkpointer.newest()
        self.model, self.reference = build.sharded_model(recipe, job.spec, dims), None
        if build.needs_reference(recipe):
            self.reference = build.sharded_model(recipe, job.spec, dims, reference=True)
        # A back end that cannot run should fail before the weights are read.
        self.model.attention_backend(device, build.compute_dtype(recipe, device))
        self.optimizer = build.optimizer(recipe, self.model)
        self.state = checkpoint.training_state(
            self.model.hf_parameters(),
            self.optimizer,
            adapters=self.model.adapter_parameters(),
            reference=self.reference.hf_parameters() if self.reference else None,
        )
        self.position = Position(**newest.meta["position"]) if newest else Position()
        self.phase = resume.phase_of(newest.meta if newest else None, recipe, job.corpus)
        self.corpus = self.phase.of(job.corpus)
        same_data = self.position.samples > self.phase.first_sample
        # A new phase has a loss of its own, but must not make ruined weights count as good.
        carries_on = newest and (same_data or newest.meta.get("diverged"))
        lowest = newest.meta.get("lowest_loss") if newest and carries_on else None
        self.rollouts = self._rollouts(recipe)
        self.objective = (
            self.rollouts.objective if self.rollouts else build.objective(recipe, self.reference)
        )
        self.saver = RunSaver(
            job=job,
            dims=dims,
            checkpointer=self.checkpointer,
            state=self.state,
            position=self.position,
            phase=self.phase,
            corpus=self.corpus,
            probe_loss=self._probe_loss,
            lowest_loss=math.inf if lowest is None else lowest,
        )
        if newest:
            resume.check_model(newest.meta, recipe, job.spec)
            newest.load(self.state)
        else:
            for model in filter(None, (self.model, self.reference)):
                fill_fresh(recipe, job.spec, model)
        # Seed by rank and step, so that a rank with no saved state does not repeat earlier masks.
        torch.manual_seed(hash((recipe.train.seed, dims.rank, self.position.step)))
        if newest:
            newest.restore_random_state()

    def _rollouts(self, recipe: Recipe) -> Rollouts | None:
        job, device = self.job, self.dims.device
        if job.vocabulary is None:
            return None
        dtype = build.compute_dtype(recipe, device)
        judge = online.judge_for(recipe, self.model, job.spec, job.vocabulary, device, dtype)
        return online.rollouts_for(recipe, judge, self.reference, self.dims)

    def trainer(self, loader: data.Loader) -> Trainer:
        recipe = self.job.recipe
        train, saves = recipe.train, recipe.checkpoint
        return Trainer(
            model=self.model,
            optimizer=self.optimizer,
            objective=self.objective,
            learning_rate=build.lr_schedule(recipe),
            data=loader,
            held_out=self._held_out if self.job.held_out else None,
            saver=self.saver,
            cadence=Cadence(
                train.steps,
                train.log_every,
                train.eval_every or (saves.every if saves.keep_best else 0),
                saves.every,
                train.max_skipped_steps,
                train.profile,
            ),
            position=self.position,
            run_dir=self.job.run_dir,
            dims=self.dims,
            reference=self.reference,
            peak_tokens_per_s=peak_tokens_per_s(self.job, self.dims),
            stop=self.saver.stop,
            machine=machine_name(),
            flops_per_token=self.job.spec.flops_per_token,
            rollouts=self.rollouts,
        )

    def _held_out(self) -> dict[str, Iterable[Any]]:
        corpus = self.job.held_out
        assert corpus
        # MLflow allows only some characters in a metric's name.
        names = [
            re.sub(r"[^\w-]+", "_", Path(name).name or name)[:200] for name, _ in corpus.sources
        ]
        return {
            name.replace(" #", "."): corpus.prompts(corpus.in_file_order(index))
            if self.rollouts
            else data.eval_batches(corpus, source=index, **self._data_split())
            for index, name in enumerate(numbered(names))
        }

    def _probe_loss(self) -> float:
        if self.rollouts:  # Prompts alone have no loss, and a rollout would hold up each save.
            return 0.0
        with contextlib.closing(self._loader(divergence.PROBE_SAMPLES, 0)) as loader:
            batches = next(loader).batches
        return divergence.probe_loss(self.model, self.objective, batches, self.dims.device)

    def loader(self) -> data.Loader:
        start = self.position.samples - self.phase.first_sample
        return self._loader(self.job.recipe.train.global_batch_size, start)

    def _loader(self, batch: int, start: int) -> data.Loader:
        seed, split = self.job.recipe.train.seed, self._data_split()
        return data.Loader(
            self.corpus, seed=seed, global_batch_size=batch, start_sample=start, **split
        )

    def _data_split(self) -> dict[str, int]:
        return {
            "micro_batch_size": min(self.job.recipe.train.micro_batch_size, MAX_BATCH),
            "rank": self.dims.data_parallel_rank,
            "world_size": self.dims.data_parallel_size,
        }

    def describe(self) -> str:
        recipe, device = self.job.recipe, self.dims.device
        dtype = build.compute_dtype(recipe, device)
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        adapters = f" and {trained:,} in adapters" if recipe.lora else ""
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        kernels = "Triton" if device.type == "cuda" else "PyTorch"
        precision = "fp8" if recipe.train.precision == "fp8" else str(dtype).removeprefix("torch.")
        precision += " on an nf4 base" * is_qlora(recipe)
        split = f", {self.dims.context_size} ranks to a row" if self.dims.context else ""
        return (
            f"{recipe.objective}: {self.job.spec.parameters:,} parameters{adapters} on "
            f"{self.dims.world_size} x {where}; {precision}, "
            f"{recipe.sharding.mode} sharding{split}, "
            f"{self.model.attention_backend(device, dtype)} attention, {kernels} kernels"
        )

    def train(self, hang_timeout: HangTimeout | None = None) -> int:
        """Trains to the last step or to a signal, and returns the exit code."""
        position, steps = self.position, self.job.recipe.train.steps
        _say(self.describe())
        if position.step:
            _say(f"resuming from step {position.step}")
        with contextlib.closing(self.loader()) as loader:
            trainer = self.trainer(loader)
            if hang_timeout:
                trainer.after_step = hang_timeout.step_ended
                hang_timeout.is_saving = self.checkpointer.is_saving
            with trainer.stop.on_signals():
                try:
                    self.saver.begin()
                    trainer.run()
                except (TrainingError, data.DataError) as error:
                    # The checkpointer has its own group, which the error spares.
                    with contextlib.suppress(checkpoint.SaveError):  # It was logged.
                        self.checkpointer.wait()
                    if isinstance(error, DivergenceError):
                        raise DivergenceError(f"{error} {self.saver.way_back()}") from None
                    raise
                self.saver.close()
                trainer.sync_metrics()  # The last save may have outlasted a full disk.
        if position.step >= steps:
            _say(f"finished {steps} steps in {self.job.run_dir}")
            return 0
        _say(f"stopped after step {position.step}; run the same command to resume")
        return EXIT_RESUME


def _train(job: Job, device: torch.device, hang_timeout: HangTimeout | None) -> int:
    check_same_job(job)
    dims = build.parallel_dims(job.recipe, device)
    check_recipe(job.recipe, job.spec, dims)
    setting = job.recipe, device, dims.world_size, dims.node_size, job.spec
    if dims.rank == 0 and (warning := _planned(lambda: plans.fit_warning(*setting))):
        logger.warning("%s", warning)
    try:
        return Run(job, dims).train(hang_timeout)
    except torch.OutOfMemoryError as error:
        asked = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
        detail = f", asking for {asked[1]} more" if asked else ""
        advice = _planned(lambda: plans.out_of_memory_advice(*setting)) or "lower the micro-batch"
        raise JobError(f"rank {dims.rank} ran out of memory{detail}: {advice}") from error


def train(job: Job, device: torch.device, hang_timeout: HangTimeout | None = None) -> int:
    """Every rank calls this, in a process group."""
    try:
        return _train(job, device, hang_timeout)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise JobError(
                f"rank {dist.get_rank()} ran out of host memory: lower train.micro_batch_size, "
                "train.global_batch_size or data.seq_len, or take a smaller model"
            ) from error
        raise
