"""Runs a recipe as `yafsdp train` does, but on the tests' long-lived ranks."""

import contextlib
import io
import json

import torch

from tests.engine.twin import on_nodes_of
from yafsdp import checkpoint
from yafsdp.launch.recipe.loading import load_recipe
from yafsdp.launch.run import build
from yafsdp.launch.run.job import prepare_job
from yafsdp.launch.run.run_folder import owned
from yafsdp.launch.run.train import Run

CPU = torch.device("cpu")
TEXT = "".join(f"{n} and {n + 1} make {2 * n + 1}. " for n in range(24))  # 26 sequences of 16


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def small_overrides(folder, name="run"):
    corpus = folder / "corpus.txt"
    if not corpus.exists():
        corpus.write_text(TEXT)
    return [
        f"output_dir={folder / name}",
        f"data.path={corpus}",
        "data.seq_len=16",
        "train={steps: 6, global_batch_size: 6, micro_batch_size: 2, log_every: 1}",
        "optim={lr: 1e-2, warmup_steps: 2, decay_steps: 8, eps: 1e-4}",
        "tracking.enabled=false",
    ]


def small_recipe(folder, *overrides, name="run"):
    return load_recipe("demo", ["model.name=tiny", *small_overrides(folder, name), *overrides])


def start(job):
    return Run(job, build.parallel_dims(job.recipe, CPU))


def _train(job, meddle, per_node):
    with on_nodes_of(per_node):
        run = start(job)
    if meddle:
        meddle(run)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            return run.train(), output.getvalue()
        except Exception as error:
            if not type(error).__module__.startswith("yafsdp."):
                raise
            return str(error), output.getvalue()


def train(ranks, size, recipe, meddle=None, per_node=None):
    """The exit code, or our error's message, and rank 0's output. `meddle` gets each rank's Run."""
    job = prepare_job(recipe, size, progress=False)
    with owned(job, size):
        results = ranks.run(size, _train, job, meddle, per_node or size)
    assert len({ending for ending, _ in results}) == 1, results
    assert not any(output for _, output in results[1:])
    return results[0]


def metrics(recipe, *names):
    with open(f"{recipe.output_dir}/metrics.jsonl") as file:
        rows = [json.loads(line) for line in file]
    return [tuple(row.get(name) for name in names) for row in rows] if names else rows


def column(recipe, name):
    return [value for (value,) in metrics(recipe, name)]


def saved(recipe, step=None):
    """A checkpoint's tensors, whole, without the ranks' random states."""
    stored = checkpoint.open_checkpoint(f"{recipe.output_dir}/checkpoints", step).tensors
    return {
        name: tensor.read().view(tensor.shape)
        for name, tensor in stored.items()
        if not name.startswith("random.")
    }
