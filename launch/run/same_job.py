"""Refuses a job whose nodes were given different recipes, plugins, models or data."""

from typing import Any

import torch.distributed as dist

from yafsdp.errors import UsageError
from yafsdp.launch.recipe.review import flat_values, shown
from yafsdp.launch.run.job import Job
from yafsdp.launch.run.resume import fixed_settings

# Nodes may mount the same files in different places, so the contents of these are compared.
_PLACES = (
    "output_dir",
    "checkpoint.dir",
    "model.path",
    "data.path",
    "data.eval_path",
    "data.cache_dir",
    "data.tokenizer",
    "data.chat_template",
    "tracking.",
)


def _description(job: Job) -> dict[str, Any]:
    values = flat_values(job.recipe) | fixed_settings(job.recipe, job.spec)
    values |= job.recipe.code_origins()
    return {name: value for name, value in values.items() if not name.startswith(_PLACES)}


def _contents(job: Job) -> dict[str, Any]:
    return {
        "model.path": job.start_weights and job.start_weights["digest"],
        "data.path": job.corpus.fingerprint,
        "data.eval_path": job.held_out and job.held_out.fingerprint,
    }


def check_same_job(job: Job) -> None:
    """Every rank calls this, and all raise UsageError if any differs from rank 0."""
    mine = _description(job), _contents(job)
    shared: list[Any] = [mine]
    dist.broadcast_object_list(shared, 0)
    values, contents = shared[0]
    lines = [
        f"{name} is {shown(mine[0].get(name))} there and {shown(values.get(name))} on rank 0"
        for name in values | mine[0]
        if values.get(name) != mine[0].get(name)
    ]
    lines += [
        f"{name} gives other contents" for name in contents if contents[name] != mine[1][name]
    ]
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, lines)
    for rank, found in enumerate(by_rank):
        if found:
            raise UsageError(
                "\n  ".join([f"the node of rank {rank} was started for another run:", *found])
                + "\nGive every node the same recipe, overrides and files."
            )
