"""`yafsdp inspect`."""

import itertools
import math
from typing import TYPE_CHECKING, Annotated

import typer

from yafsdp.launch.cli.arguments import OverridesArgument, PluginOption, RecipeArgument
from yafsdp.launch.cli.prepare import fill_cache
from yafsdp.plugins import load_plugins

if TYPE_CHECKING:
    from yafsdp.data import Corpus, Tokenizer


def command(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    examples: Annotated[
        int, typer.Option(min=0, help="How many samples of each source to print.")
    ] = 3,
    plugin: PluginOption = None,
) -> None:
    """Print a recipe's data as the model will see it, and count rows, tokens and dropped rows."""
    from yafsdp.launch.recipe.loading import load_recipe
    from yafsdp.launch.run.corpora import samples_in

    load_plugins(plugin)
    loaded = load_recipe(recipe, overrides or ())
    tokenizer, corpora = fill_cache(loaded)
    _print_samples(corpora[0], tokenizer, examples)
    for corpus in corpora:
        typer.echo("\n".join(corpus.summary()))
    steps, batch = loaded.train.steps, loaded.train.global_batch_size
    if loaded.train.epochs:
        steps = math.ceil(samples_in(loaded.train.epochs, corpora[0]) / batch)
    epochs = ", ".join(f"{count:,.2f}" for count in corpora[0].epochs(steps * batch))
    typer.echo(f"{steps:,} steps of {batch:,} samples are {epochs} epochs")
    if loaded.data.phase > 1:
        typer.echo("  as if from step 0: only `yafsdp train` reads where earlier phases stopped")


def _print_samples(corpus: "Corpus", tokenizer: "Tokenizer", count: int) -> None:
    from yafsdp.data.preview import printable, runs

    packed, sides = corpus.layout.packed, corpus.layout.sides
    if corpus.layout.online:
        return _print_prompts(corpus, tokenizer, count)
    if count:
        # The brackets keep the targets visible in a log, where colours are stripped.
        legend = "Every token is a target." if packed else f"Targets look {_marked('like this')}."
        typer.echo(f"{legend}\n")
    for source, (name, size) in enumerate(corpus.sources):
        for index in range(min(count, size)):
            tokens, targets = corpus.counts((source, index))
            title = f"{name}, sample {index + 1}: {tokens:,} tokens, {targets:,} targets"
            typer.secho(f"=== {title}", bold=True)
            for number, document in enumerate(corpus.read((source, index))):
                if sides:
                    typer.secho(f"--- {sides[number]}", bold=True)
                elif number:
                    typer.secho("--- next document", bold=True)
                if packed:
                    typer.echo(printable(tokenizer.decode(document.tokens, special=True)))
                else:
                    parts = runs(document, tokenizer)
                    typer.echo("".join(_marked(text) if on else text for text, on in parts))
            typer.echo()


def _print_prompts(corpus: "Corpus", tokenizer: "Tokenizer", count: int) -> None:
    from yafsdp.data.preview import printable

    for source in range(len(corpus.sources)):
        for prompt in corpus.prompts(itertools.islice(corpus.in_file_order(source), count)):
            typer.secho(f"=== {prompt.place}: {len(prompt.tokens):,} tokens", bold=True)
            typer.echo(printable(tokenizer.decode(prompt.tokens, special=True)))
            typer.secho("--- the row that rewards get", bold=True)
            typer.echo(printable(repr(prompt.row)) + "\n")


def _marked(text: str) -> str:
    return typer.style(f"«{text}»", fg="green")
