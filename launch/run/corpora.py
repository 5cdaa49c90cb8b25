"""From a recipe to its tokenizer, its training data and its held-out data."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from yafsdp.data import Corpus, DataError, DataSpec, Tokenizer, parse_sources
from yafsdp.data.cache import prepare_within
from yafsdp.data.errors import Unprepared
from yafsdp.data.sources import overlap_warnings
from yafsdp.errors import UsageError
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.recipe.specs import run_dir, tokenizer_name

# One node tokenizes while the GPUs of all wait, so a job of several reads no more raw data.
MAX_RAW_BYTES = 2**30


class Corpora(NamedTuple):
    tokenizer: Tokenizer
    training: Corpus
    held_out: Corpus | None


def data_spec(recipe: Recipe, held_out: bool = False) -> DataSpec:
    """The training data, or with `held_out` that of `data.eval_path`."""
    data = recipe.data
    sources = data.eval_path if held_out else data.path
    if not sources:
        key = "data.eval_path" if held_out else "data.path"
        raise UsageError(f"{key}: give a file, folder or glob, or a list of them")
    return DataSpec(
        objective=recipe.objective_class.layout.name,
        sources=parse_sources([source.model_dump(exclude_none=True) for source in sources]),
        columns=data.columns,
        seq_len=data.seq_len,
        tokenizer=tokenizer_name(recipe),
        chat_template=data.chat_template,
        special_tokens=recipe.model.add_special_tokens,
        cache_dir=Path(data.cache_dir).expanduser() if data.cache_dir else run_dir(recipe) / "data",
        held_out=held_out,
        separate=held_out,
        run_dir=run_dir(recipe),
        system_prompt=recipe.grpo.system_prompt,
    )


def samples_in(epochs: float, corpus: Corpus) -> int:
    """Rounds up to whole samples, but not for a float's error: 1.1 * 50 exceeds 55."""
    return max(1, math.ceil(round(epochs * corpus.epoch_samples, 6)))


def _copies(training: Mapping[str, Any], held_out: Mapping[str, Any]) -> list[str]:
    """Warns of the same tokens in other files, as when a hub data set has only one split."""
    trained = {part["digest"] for source in training["sources"] for part in source["parts"]}
    return [
        f"warning: not held out, as data.path has the same tokens: {source['name']}"
        for source in held_out["sources"]
        if any(part["digest"] in trained for part in source["parts"])
    ]


def prepare_corpora(
    recipe: Recipe,
    vocab_size: int,
    progress: bool,
    resumes: Mapping[str, Any] | None = None,
    nodes: int = 1,
) -> Corpora:
    """Tokenizes what the cache lacks. `resumes` is the fingerprint that a checkpoint stored."""
    spec, data = data_spec(recipe), recipe.data
    if data.eval_path and data.eval_fraction:
        raise UsageError("give data.eval_path or data.eval_fraction, not both")
    if recipe.is_online:
        recipe.rewards()  # A wrong name should not wait for the tokenizing.
    tokenizer = spec.load_tokenizer()
    limit = MAX_RAW_BYTES if nodes > 1 else math.inf
    training, held_out = prepare_within(limit, spec, vocab_size, progress, tokenizer, resumes), None
    if data.eval_path:
        eval_spec = data_spec(recipe, held_out=True)
        manifest = prepare_within(limit, eval_spec, vocab_size, progress, tokenizer, None).manifest
        overlap = overlap_warnings(spec, eval_spec) or _copies(training.manifest, manifest)
        notes = manifest["notes"] + overlap
        held_out = Corpus({**manifest, "notes": notes})
    elif data.eval_fraction:
        training, held_out = training.hold_out(data.eval_fraction, recipe.train.seed)
    if recipe.is_online:
        for corpus in (training, *([held_out] if held_out else [])):
            check_prompts(recipe, corpus)
    return Corpora(tokenizer, training, held_out)


def check_prompts(recipe: Recipe, corpus: Corpus) -> None:
    """Refuses a prompt with no room for its answer, or without what a built-in reward needs."""
    rewards, seq_len, new = recipe.rewards(), recipe.data.seq_len, recipe.grpo.max_new_tokens
    too_long, first, longest = 0, "", 0
    for prompt in corpus.prompts():
        rewards.check(prompt)
        if (length := len(prompt.tokens)) + new > seq_len:
            first = first or f"{prompt.place}: a prompt of {length:,} tokens"
            too_long, longest = too_long + 1, max(longest, length)
    if too_long:
        others = f" {too_long - 1:,} more rows have none either." if too_long > 1 else ""
        lower = f", lower grpo.max_new_tokens to {seq_len - longest:,}" * (longest < seq_len)
        raise DataError(
            f"{first} leaves no room for an answer of grpo.max_new_tokens ({new:,}) in "
            f"data.seq_len ({seq_len:,}).{others} Raise data.seq_len to {longest + new:,}{lower}, "
            "or remove such rows"
        )


@contextmanager
def advising_prepare(recipe: str, overrides: Sequence[str]) -> Iterator[None]:
    """Adds the commands that prepare a corpus to its refusal. It takes the user's arguments."""
    try:
        yield
    except Unprepared as error:
        given = shlex.join([str(recipe), *overrides])
        raise Unprepared(
            f"{error}. A job of several nodes tokenizes at most {MAX_RAW_BYTES / 2**30:g} GiB, as "
            "all its GPUs would wait. Prepare the data first, into a data.cache_dir that the nodes "
            f"share:\n  yafsdp prepare {given}\nor on N pods with no GPU, with the recipe and the "
            f"image and volume flags of this job:\n  yafsdp k8s {given} --run prepare --nodes N"
        ) from None
