"""`yafsdp doctor`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from yafsdp.errors import UsageError
from yafsdp.launch.cli.arguments import OverridesArgument, PluginOption
from yafsdp.launch.process.launcher import launch
from yafsdp.launch.process.ranks import run_rank, under_launcher
from yafsdp.plugins import load_plugins


def command(
    recipe: Annotated[
        str | None,
        typer.Argument(
            metavar="[RECIPE]", help="Judge the network and the storage by this recipe's needs."
        ),
    ] = None,
    overrides: OverridesArgument = None,
    folder: Annotated[
        Any,
        typer.Option(
            "--dir",
            parser=str,  # A Path would drop one of the slashes of s3://.
            metavar="FOLDER",
            help="Where checkpoints will go: a folder, which is created if missing, or s3://...",
        ),
    ] = Path("."),
    nproc: Annotated[
        int | None, typer.Option(min=1, help="Ranks on this node. Default: one for each GPU.")
    ] = None,
    plugin: PluginOption = None,
) -> None:
    """Check versions, GPUs, storage and bandwidth, on one node or on many."""
    from yafsdp.checkpoint.location import locate
    from yafsdp.launch.recipe.loading import load_recipe

    if recipe and str(folder) != ".":
        raise UsageError("--dir: a recipe says where its checkpoints go; give checkpoint.dir=...")
    try:
        locate(folder)
    except UsageError as error:
        raise UsageError(f"--dir: {error}") from None
    load_plugins(plugin)
    loaded = load_recipe(recipe, overrides or []) if recipe else None

    from yafsdp.launch.run import preflight

    task = preflight.describe_task(str(folder), loaded)
    if under_launcher():
        run_rank(lambda device: preflight.doctor(task, device))
    raise typer.Exit(launch(preflight.__name__, [], stdin=task.encode(), nproc=nproc))
