"""`yafsdp train`."""

import contextlib
import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from yafsdp.errors import EXIT_RESUME, UsageError
from yafsdp.launch.cli.arguments import OverridesArgument, PluginOption, RecipeArgument
from yafsdp.launch.process.console import outlive_output
from yafsdp.plugins import load_plugins

if TYPE_CHECKING:
    from yafsdp.launch.recipe.schema import Recipe


def command(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    nproc: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Ranks on this node: one for each GPU, or 2 on CPU."),
    ] = None,
    resume_from: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="STEP", help="Go back to this checkpoint, and set later ones aside."
        ),
    ] = None,
    plugin: PluginOption = None,
) -> None:
    """Train a recipe, or resume it from its output_dir."""
    from yafsdp.launch.process.ranks import supervise, under_launcher
    from yafsdp.launch.recipe.loading import load_recipe

    # Until ranks are training there is nothing to save, and all that is written is atomic.
    _exit_on_signals(EXIT_RESUME)
    outlive_output()
    back = [f"checkpoint.resume_from={resume_from}"] if resume_from else []
    load_plugins(plugin)
    loaded = load_recipe(recipe, [*(overrides or []), *back])

    flags = [f"--plugin={file}" for file in plugin or []]

    def run(as_rank: bool) -> int:
        from yafsdp.launch.run.corpora import advising_prepare

        with advising_prepare(recipe, [*(overrides or []), *flags]):
            return _run(loaded, nproc, as_rank)

    if under_launcher():
        if nproc and str(nproc) != os.environ.get("LOCAL_WORLD_SIZE", str(nproc)):
            raise UsageError("--nproc: torchrun has started the ranks; use its --nproc-per-node")
        supervise(lambda: run(as_rank=True))
    raise typer.Exit(run(as_rank=False))


def _exit_on_signals(code: int) -> None:
    # Ctrl-C unwinds, to restore the terminal; a library could swallow that, so SIGTERM does not.
    signal.signal(signal.SIGINT, lambda *_: sys.exit(code))
    signal.signal(signal.SIGTERM, lambda *_: os._exit(code))


def _run(recipe: "Recipe", nproc: int | None, as_rank: bool) -> int:
    from yafsdp.launch.process.launcher import launch, this_node
    from yafsdp.launch.process.rendezvous import failing_alone
    from yafsdp.launch.run import job as jobs
    from yafsdp.launch.run import run_folder
    from yafsdp.launch.run.bucket_copy import DumpUploader
    from yafsdp.launch.run.polls import Polls

    if as_rank:
        ranks, leads, waits = int(os.environ["WORLD_SIZE"]), os.environ["RANK"] == "0", False
        nodes = ranks // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    else:
        node = this_node(nproc)
        ranks, nodes = node.world_size, node.count
        leads, waits = node.index == 0, nodes > 1
    with contextlib.nullcontext() if as_rank else failing_alone(node):
        job = jobs.prepare_job(recipe, ranks, progress=leads, nodes=nodes)
    not_owner = contextlib.nullcontext(run_folder.ExitStatus())
    with run_folder.owned(job, ranks, wait_for_lock=waits) if leads else not_owner as status:
        if run_folder.is_finished(job.recipe):
            status.code = 0
        elif as_rank:
            from yafsdp.launch.run.worker import run_job

            status.code = run_job(job)
        else:
            first = node.index * node.nproc
            polls, dumps = Polls(job.recipe), DumpUploader(recipe, range(first, first + node.nproc))

            def progress() -> object:
                dumps.upload_new()  # The launcher asks after each failure, and may then wait long.
                return polls.progress()

            status.code = launch(
                "yafsdp.launch.run.worker",
                [],
                stdin=job.to_json().encode(),
                node=node,
                join_timeout_s=recipe.train.join_timeout_s,
                progress=progress,
                finished=polls.finished,
            )
            dumps.upload_new()
        _exit_on_signals(status.code)  # MLflow may take minutes yet, but the outcome stands.
    return status.code
