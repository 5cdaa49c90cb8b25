"""Times a token of sampling, and a step of GRPO beside TRL's on FSDP2.

python tools/grpo_bench.py token [--model ID] [--batch 8] [--lengths 64 640]
python tools/grpo_bench.py step RECIPE [KEY=VALUE ...] [--nproc 2] [--steps 10] [--no-reshard]
"""

import argparse
import dataclasses
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Last on the path: first, our kernels/ folder would hide the `kernels` that transformers imports.
sys.path.append(str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist

import yafsdp
from tools.benchmark.trl_grpo import train_with_trl
from yafsdp.errors import UsageError
from yafsdp.generation.decoding import Answer, Query, Sampling, last_logits
from yafsdp.launch.process.launcher import launch
from yafsdp.launch.process.ranks import run_rank, under_launcher
from yafsdp.launch.recipe.loading import load_recipe
from yafsdp.launch.run import build
from yafsdp.launch.run.job import Job, prepare_job
from yafsdp.launch.run.train import Run
from yafsdp.launch.run.trained import Trained
from yafsdp.training.passes import accumulate_gradients

_TIMED_TOKENS = 16


@yafsdp.reward
def checksum(prompt: str, completion: str, row: dict[str, Any]) -> float:
    """Different answers get different rewards, so that no group is spared its passes."""
    return zlib.crc32(completion.encode()) / 2**32


def now(device: torch.device) -> float:
    """The time once every rank's device has done its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    if dist.is_initialized():
        dist.all_reduce(torch.zeros(1))
    return time.perf_counter()


def time_tokens(options: argparse.Namespace) -> dict[str, Any]:
    """Median times around each length. The rounds interleave the lengths."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    endless = dataclasses.replace(Trained.open(options.model), stop_ids=set())
    sampler = dataclasses.replace(endless.sampler(device), batch_size=options.batch)

    def cached(length: int) -> list[float]:
        ends: list[float] = []

        def note(_: Sequence[Answer]) -> None:
            ends.append(now(device))

        prompt = [1] * max(1, length - _TIMED_TOKENS // 2)
        queries = [Query(prompt, 0, number) for number in range(options.batch)]
        sampler.sample(queries, Sampling(_TIMED_TOKENS + 1, temperature=1), note)
        return [end - start for start, end in itertools.pairwise(ends)]

    @torch.no_grad()
    def uncached(length: int) -> list[float]:
        start = now(device)
        last_logits(sampler.model, [[1] * length] * options.batch, device)
        return [now(device) - start]

    times: dict[str, list[float]] = {}
    for _, measure, length in itertools.product(range(3), (cached, uncached), options.lengths):
        times.setdefault(f"{measure.__name__}_ms_at_{length}", []).extend(measure(length))
    return {name: round(1000 * statistics.median(each), 1) for name, each in times.items()}


def time_steps(job: Job, device: torch.device, reshard: bool) -> None:
    """On the same ranks, one of our steps follows each of TRL's. The first of each is not timed."""
    recipe, run = job.recipe, Run(job, build.parallel_dims(job.recipe, device))
    run.checkpointer.close()
    rollouts = run.rollouts
    assert rollouts
    size = recipe.train.global_batch_size
    order = job.corpus.order(recipe.train.seed, 0, recipe.train.steps * size)
    prompts, marks, tokens = list(job.corpus.prompts(order)), [], []
    sampling: list[float] = []

    def our_step() -> None:
        first = len(sampling) * size
        marks.append(now(device))
        step = rollouts.roll_out(prompts[first : first + size], first)
        accumulate_gradients(run.model, run.objective, step, run.dims)
        run.optimizer.step()
        run.optimizer.zero_grad()
        marks.append(now(device))
        assert not step.metrics["equal_groups"], "a group was spared; raise grpo.temperature"
        sampling.append(step.metrics["sampling_s"])
        tokens.append(step.tokens)
        if len(marks) > 2 and dist.get_rank() == 0:
            times = f"{marks[-1] - marks[-2]:.1f} s, and TRL {marks[-2] - marks[-3]:.1f} s"
            print(f"step {len(tokens) - 1} took {times}", file=sys.stderr, flush=True)

    trainer = train_with_trl(
        recipe, prompts, checksum, device=device, reshard=reshard, after_step=our_step
    )
    assert isinstance(trainer.model, torch.distributed.fsdp.FSDPModule)
    spans = [end - start for start, end in itertools.pairwise(marks)]
    theirs, ours = spans[1::2], spans[2::2]
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    result = {
        "steps": len(ours),
        "yafsdp_step_s": statistics.median(ours),
        "yafsdp_sampling_s": statistics.median(sampling[1:]),
        "trl_step_s": statistics.median(theirs),
        "ratio": statistics.median(ratios),
        "least_ratio": min(ratios),
        "greatest_ratio": max(ratios),
        "yafsdp_tokens": sum(tokens),
        "trl_tokens": trainer.state.num_input_tokens_seen,
    }
    if dist.get_rank() == 0:
        print(json.dumps({name: round(value, 3) for name, value in result.items()}), flush=True)


def start_ranks(options: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        keys = f"output_dir={folder}", f"train.steps={options.steps + 1}", "optim.lr=1e-7"
        rewards = "grpo={rewards: [checksum], reward_weights: null}"
        recipe = load_recipe(options.recipe, [*options.overrides, *keys, rewards])
        answers = recipe.train.global_batch_size * recipe.grpo.group_size
        if not (recipe.is_online and recipe.model.path) or recipe.lora or recipe.grpo.updates > 1:
            raise UsageError("this takes a grpo recipe with a model.path, one update and no LoRA")
        if answers % (options.nproc * recipe.train.micro_batch_size):
            raise UsageError("train.micro_batch_size: TRL needs it to divide each rank's answers")
        task = json.dumps([prepare_job(recipe, options.nproc).to_json(), not options.no_reshard])
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))  # It has this folder.
        os.environ["PYTHONSAFEPATH"] = "1"
        return launch(Path(__file__).stem, [], stdin=task.encode(), nproc=options.nproc)


def main() -> int:
    if under_launcher():
        job, reshard = json.load(sys.stdin)
        run_rank(lambda device: time_steps(Job.from_json(job), device, reshard))
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    token, step = modes.add_parser("token"), modes.add_parser("step")
    token.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    token.add_argument("--batch", type=int, default=8)
    token.add_argument("--lengths", type=int, nargs="+", default=[64, 640])
    step.add_argument("recipe")
    step.add_argument("overrides", nargs="*")
    step.add_argument("--nproc", type=int, default=2)
    step.add_argument("--steps", type=int, default=10)
    step.add_argument("--no-reshard", action="store_true", help="FSDP2 keeps the weights whole")
    options = parser.parse_args()
    try:
        if options.mode == "step":
            return start_ranks(options)
        print(json.dumps(time_tokens(options)))
    except UsageError as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
