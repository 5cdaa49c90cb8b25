"""`yafsdp prepare`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yafsdp.launch.cli.arguments import OverridesArgument, RecipeArgument

if TYPE_CHECKING:
    from yafsdp.data import Corpus, Tokenizer
    from yafsdp.launch.recipe.schema import Recipe


def command(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PREFIX",
            help="Write data.path as Megatron's PREFIX.bin and PREFIX.idx, not into the cache.",
        ),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Tokenizer threads. Default: one a core.")
    ] = None,
) -> None:
    """Tokenize a recipe's data ahead of the run, into its cache or into token files."""
    # The tokenizers library reads both when it first works on a batch.
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    if workers:
        os.environ["RAYON_NUM_THREADS"] = str(workers)
    from yafsdp.data.convert import convert
    from yafsdp.data.corpus import warning_lines
    from yafsdp.data.rows import title_notes
    from yafsdp.data.sources import list_inputs
    from yafsdp.launch.recipe.loading import load_recipe
    from yafsdp.launch.run.corpora import data_spec

    loaded = load_recipe(recipe, overrides or ())
    if out is None:
        for corpus in fill_cache(loaded)[1]:
            typer.echo("\n".join(corpus.summary()))
        return
    prefix = (out.with_suffix("") if out.suffix in (".bin", ".idx") else out).expanduser()
    spec = data_spec(loaded)
    inputs, notes = list_inputs(spec, progress=True)
    contents = convert(spec, prefix)
    typer.echo(
        f"Wrote {contents.rows:,} documents, {contents.tokens:,} tokens to {prefix}.bin, "
        f"with the tokenizer {spec.tokenizer}"
    )
    for reason, (count, place) in contents.dropped.items():
        typer.echo(f"  dropped {count:,} {reason}, the first at {place}")
    notes += title_notes((path, columns.is_header) for files in inputs for path, columns in files)
    if loaded.data.eval_fraction:
        notes.append(
            "note: the files hold every row; data.eval_fraction applies when they are read"
        )
    for line in warning_lines(contents.warnings) + notes:
        typer.echo(f"  {line}")


def fill_cache(recipe: "Recipe") -> tuple["Tokenizer", list["Corpus"]]:
    """The training data, then any held-out data, as `yafsdp train` will find them."""
    from yafsdp.launch.recipe.specs import model_spec
    from yafsdp.launch.run.corpora import prepare_corpora

    tokenizer, *corpora = prepare_corpora(recipe, model_spec(recipe).vocab_size, progress=True)
    return tokenizer, [corpus for corpus in corpora if corpus]
