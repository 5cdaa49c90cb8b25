"""`yafsdp doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from yafsdp.launch.process.launcher import launch
from yafsdp.launch.process.ranks import run_rank, under_launcher


def command(
    folder: Annotated[
        Path, typer.Option("--dir", help="Where checkpoints will go. It is created if missing.")
    ] = Path("."),
    nproc: Annotated[
        int | None, typer.Option(min=1, help="Ranks on this node. Default: one for each GPU.")
    ] = None,
) -> None:
    """Check versions, GPUs, storage and bandwidth, on one node or on many."""
    if under_launcher():
        from yafsdp.launch.doctor.checks import check_job
        from yafsdp.parallel.dims import ParallelDims

        run_rank(lambda device: check_job(ParallelDims.current(device), folder, brief=False))
    raise typer.Exit(launch("yafsdp.launch.doctor.checks", [str(folder)], nproc=nproc))
