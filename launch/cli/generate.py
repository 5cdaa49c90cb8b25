"""`yafsdp generate`."""

import dataclasses
import json
from typing import Annotated

import typer

from yafsdp.launch.cli.arguments import TrainedArgument


def command(
    path: TrainedArgument,
    prompt: Annotated[list[str], typer.Option(help="The text to continue; may be repeated.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Sample from this share of the probability.")
    ] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes the sample.")] = 0,
    chat: Annotated[
        bool | None,
        typer.Option(help="Make the prompt a user's turn. The default with a chat template."),
    ] = None,
    nproc: Annotated[int, typer.Option(min=1, max=1024, help="Shard over this many ranks.")] = 1,
) -> None:
    """Sample text from a run or an exported model."""
    import torch

    from yafsdp.launch.process.launcher import launch
    from yafsdp.launch.run.sampler import Request, sample

    request = Request(path, prompt, chat, max_new_tokens, temperature, top_p, seed)
    if nproc > 1:
        stdin = json.dumps(dataclasses.asdict(request)).encode()
        raise typer.Exit(launch("yafsdp.launch.run.sampler", [], stdin=stdin, nproc=nproc))
    sample(request, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
