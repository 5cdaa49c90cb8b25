"""Arguments that several commands take."""

from typing import Annotated

import typer

RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped name such as demo.")
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys to replace: optim.lr=1e-4."),
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE.py", help="Import your own rewards and objectives; repeatable."),
]
TrainedArgument = Annotated[
    str, typer.Argument(help="A run or one of its checkpoints (s3:// too), an export or a hub id.")
]
