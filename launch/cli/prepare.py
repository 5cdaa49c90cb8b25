"""`yafsdp prepare`."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yafsdp.errors import UsageError
from yafsdp.launch.cli.arguments import OverridesArgument, PluginOption, RecipeArgument
from yafsdp.plugins import load_plugins
from yafsdp.retries import retried

if TYPE_CHECKING:
    from yafsdp.data import Corpus, Tokenizer
    from yafsdp.data.encode import Contents
    from yafsdp.data.shards import Share
    from yafsdp.launch.recipe.schema import Recipe

_INDEX_VARIABLE = "JOB_COMPLETION_INDEX"  # Kubernetes sets it in the pods of an Indexed Job.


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
    parts: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Be one of N workers that divide the files. --out then names a folder.",
        ),
    ] = None,
    part: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="I", help=f"Which worker, from 0. Default: ${_INDEX_VARIABLE}."
        ),
    ] = None,
    plugin: PluginOption = None,
) -> None:
    """Tokenize a recipe's data ahead of the run, into its cache or into token files."""
    # The tokenizers library reads both when it first works on a batch.
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    if workers:
        os.environ["RAYON_NUM_THREADS"] = str(workers)
    from yafsdp.launch.recipe.loading import load_recipe

    worker = _worker(part, parts)
    load_plugins(plugin)
    loaded = load_recipe(recipe, overrides or ())
    if out is not None:
        prefix = (out.with_suffix("") if out.suffix in (".bin", ".idx") else out).expanduser()
        _write_token_files(loaded, prefix, worker, parts)
    elif parts and parts > 1:
        _fill_share_of_cache(loaded, worker, parts)
    else:
        for corpus in fill_cache(loaded)[1]:
            typer.echo("\n".join(corpus.summary()))


def _worker(part: int | None, parts: int | None) -> int:
    if parts is None and part is not None:
        raise UsageError("--part needs --parts, the number of workers")
    if parts is None or (parts == 1 and part is None):
        return 0
    name, given = "--part", str(part)
    if part is None:
        name, given = _INDEX_VARIABLE, os.environ.get(_INDEX_VARIABLE, "")
        if not given:
            raise UsageError(f"--parts {parts} needs --part, from 0 to {parts - 1}, or {name}")
    if not given.isdecimal() or int(given) >= parts:
        raise UsageError(f"{name} is {given}, and --parts {parts} has the parts 0 to {parts - 1}")
    return int(given)


def _echo_rows(headline: str, contents: "Contents", notes: Sequence[str] = ()) -> None:
    from yafsdp.data.corpus import warning_lines

    typer.echo(headline)
    for reason, (count, place) in contents.dropped.items():
        typer.echo(f"  dropped {count:,} {reason}, the first at {place}")
    for line in [*warning_lines(contents.warnings), *notes]:
        typer.echo(f"  {line}")


def _share_line(share: "Share", worker: int, parts: int) -> str:
    return (
        f"part {worker} of {parts} has {len(share.shards):,} of {share.total:,} shards, with "
        f"{share.contents.rows:,} rows, {share.contents.tokens:,} tokens"
    )


def _fill_share_of_cache(recipe: "Recipe", worker: int, parts: int) -> None:
    from yafsdp.data.cache import prepare_share
    from yafsdp.launch.recipe.specs import model_spec
    from yafsdp.launch.run.corpora import data_spec

    specs = [data_spec(recipe), *([data_spec(recipe, True)] if recipe.data.eval_path else [])]
    vocab_size, tokenizer = model_spec(recipe).vocab_size, specs[0].load_tokenizer()
    for spec in specs:
        share = prepare_share(spec, vocab_size, tokenizer, worker, parts)
        line = f"{spec.key}: {_share_line(share, worker, parts)}, in {spec.cache_dir}"
        _echo_rows(line, share.contents)


def _write_token_files(recipe: "Recipe", prefix: Path, worker: int, parts: int | None) -> None:
    from yafsdp.data.convert import convert, convert_share
    from yafsdp.data.given import missing_shards
    from yafsdp.data.rows import title_notes
    from yafsdp.data.sources import list_inputs
    from yafsdp.launch.run.corpora import data_spec

    spec = data_spec(recipe)
    sources, notes = list_inputs(spec, progress=True)
    if parts:
        share = convert_share(spec, prefix, worker, parts)
        contents, inputs = share.contents, [item for s in share.shards for item in s.inputs]
        line = f"{prefix}: {_share_line(share, worker, parts)}"
        if missing := missing_shards(prefix):
            notes.append(f"{len(missing):,} shards of other parts are not yet there")
        else:
            notes.append(f"all shards are there; train with {shlex.quote(f'data.path={prefix}')}")
    else:
        contents, inputs = convert(spec, prefix), [item for files in sources for item in files]
        line = f"Wrote {contents.rows:,} documents, {contents.tokens:,} tokens to {prefix}.bin"
    headers = [(path, columns.is_header) for path, columns in inputs]
    notes += retried("reading the tables' titles", lambda: title_notes(headers))
    if recipe.data.eval_fraction:
        notes.append(
            "note: the files hold every row; data.eval_fraction applies when they are read"
        )
    _echo_rows(f"{line}, with the tokenizer {spec.tokenizer}", contents, notes)


def fill_cache(recipe: "Recipe") -> tuple["Tokenizer", list["Corpus"]]:
    """The training data, then any held-out data, as `yafsdp train` will find them."""
    from yafsdp.launch.recipe.specs import model_spec
    from yafsdp.launch.run.corpora import prepare_corpora

    tokenizer, *corpora = prepare_corpora(recipe, model_spec(recipe).vocab_size, progress=True)
    return tokenizer, [corpus for corpus in corpora if corpus]
