"""The `yafsdp` command. Each subcommand is a module here, and imports torch only to run."""

import importlib
import sys

import typer

from yafsdp.errors import YafsdpError
from yafsdp.launch.process.console import escape_unprintable, show_warnings

COMMANDS = ("train", "plan", "inspect", "prepare", "export", "generate", "k8s", "doctor")


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def _root() -> None:
        """Pre-train, fine-tune and align language models on a sharded data-parallel engine."""

    for name in COMMANDS:
        app.command(name)(importlib.import_module(f"{__name__}.{name}").command)
    return app


def main() -> None:
    show_warnings()
    escape_unprintable()
    try:
        build_app()(prog_name="yafsdp")
    except YafsdpError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
