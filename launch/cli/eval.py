"""`yafsdp eval`."""

import math
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from yafsdp.errors import UsageError
from yafsdp.launch.cli.arguments import OverridesArgument, PluginOption, TrainedArgument
from yafsdp.plugins import load_plugins


def command(
    path: TrainedArgument,
    overrides: OverridesArgument = None,
    recipe: Annotated[
        str | None,
        typer.Option(help="Take the prompts and rewards from this recipe. Default: the run's."),
    ] = None,
    samples: Annotated[int, typer.Option(min=1, max=2**16, help="Answers to each prompt.")] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    answers: Annotated[
        str | None,
        typer.Option(metavar="FILE.jsonl", help="Write each answer and its rewards to a new file."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    nproc: Annotated[int, typer.Option(min=1, max=1024, help="Shard over this many ranks.")] = 1,
    plugin: PluginOption = None,
) -> None:
    """Score a run or a model on held-out prompts, with grpo's rewards."""
    if not math.isfinite(temperature):
        raise UsageError(f"--temperature: should be a finite number, not {temperature}")
    if samples > 1 and not temperature:
        raise UsageError("--samples: at temperature 0 they are all the same; give --temperature")
    load_plugins(plugin)
    import torch

    from yafsdp.launch.process.launcher import launch
    from yafsdp.launch.run import evaluation

    loaded = evaluation.recipe_for(path, recipe, overrides or [])
    answers = answers and os.path.expanduser(answers)
    request = evaluation.Request(path, samples, temperature, answers, as_json)
    with evaluation.new_answers_file(answers), tempfile.TemporaryDirectory() as cache:
        task = evaluation.prepare_task(request, loaded, Path(cache))
        if nproc > 1:
            stdin = task.to_json().encode()
            raise typer.Exit(launch(evaluation.__name__, [], stdin=stdin, nproc=nproc))
        evaluation.evaluate(task, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
