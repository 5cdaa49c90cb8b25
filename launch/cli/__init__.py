"""The `yafsdp` command. Each subcommand is a module here, and imports torch only to run."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from yafsdp.errors import YafsdpError
from yafsdp.launch.process.console import escape_unprintable, hide_bars_from_logs, show_warnings

COMMANDS = (
    "train",
    "plan",
    "inspect",
    "prepare",
    "export",
    "generate",
    "eval",
    "k8s",
    "doctor",
    "run",
)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"yafsdp {importlib.metadata.version('yafsdp')}")
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def _root(
        version: Annotated[
            bool,
            typer.Option("--version", callback=_version, is_eager=True, help="Print the version."),
        ] = False,
    ) -> None:
        """Pre-train, fine-tune and align language models on a sharded data-parallel engine."""

    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        app.command(name, context_settings=settings)(module.command)
    return app


def main() -> None:
    if sys.argv[1:2] != ["run"]:  # A user's script gets the process as Python would give it.
        show_warnings()
        escape_unprintable()
        hide_bars_from_logs()
    try:
        build_app()(prog_name="yafsdp")
    except YafsdpError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
