"""The work of `yafsdp eval`, in one process or, as the launcher's module, in each rank."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from yafsdp import checkpoint, data, plugins
from yafsdp.errors import UsageError
from yafsdp.generation.decoding import Sampling
from yafsdp.generation.vocabulary import Vocabulary
from yafsdp.launch.process.ranks import run_rank
from yafsdp.launch.recipe.earlier_run import EarlierRun
from yafsdp.launch.recipe.loading import load_recipe, recipe_from_text
from yafsdp.launch.recipe.review import changed_code, flat_values, idle_settings
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run import build
from yafsdp.launch.run.corpora import check_prompts, data_spec
from yafsdp.launch.run.online import judge_for
from yafsdp.launch.run.trained import Trained
from yafsdp.run_files import writing
from yafsdp.training.online.judging import Group

_READ_KEYS = (
    "data.",
    "train.seed",
    "grpo.rewards",
    "grpo.reward_weights",
    "grpo.pattern",
    "grpo.system_prompt",
    "grpo.max_new_tokens",
    "grpo.sampling_batch_size",
    "grpo.keep_gathered",
)


@dataclasses.dataclass(frozen=True)
class Request:
    path: str
    samples: int = 1
    temperature: float = 0.0
    answers_file: str | None = None
    as_json: bool = False


@dataclasses.dataclass(frozen=True)
class Task:
    """What the ranks get. The prompts are checked and tokenized."""

    request: Request
    recipe: Recipe
    corpus: data.Corpus
    vocabulary: Vocabulary

    def to_json(self) -> str:
        request, recipe = dataclasses.asdict(self.request), self.recipe.model_dump(mode="json")
        parts = [request, recipe, self.corpus.manifest, self.vocabulary.to_json()]
        return json.dumps([plugins.loaded_files(), *parts])

    @classmethod
    def from_json(cls, text: str) -> "Task":
        files, request, recipe, manifest, vocabulary = json.loads(text)
        plugins.load_plugins(files)
        parts = Recipe.model_validate(recipe), data.Corpus(manifest)
        return cls(Request(**request), *parts, Vocabulary.from_json(vocabulary))


def recipe_for(path: str, named: str | None, overrides: Sequence[str]) -> Recipe:
    """The named recipe, or else that of the run at `path`, or else the defaults."""
    run = None if named else EarlierRun.at(path)
    stored = run and run.steps() and checkpoint.peek(run.checkpoints, run.step)
    text = stored.meta["recipe"] if stored else "model: {name: tiny}"
    # A run's own folder has its tokenizer and its template.
    own = [] if named else ["data.tokenizer=null", "data.chat_template=null"]

    def load(*words: str) -> Recipe:
        return load_recipe(named, words) if named else recipe_from_text(text, [*own, *words])

    # These keys concern training alone, and could only keep a recipe from loading as grpo's.
    neutral = ["train.precision=auto", "checkpoint.keep_best=false"]
    plain, changed = (
        flat_values(load(*neutral, "objective=pretrain", *words)) for words in ((), overrides)
    )
    for key in changed:
        read = key.startswith(_READ_KEYS) and key != "data.phase"
        read |= (key, changed[key]) == ("objective", "grpo")
        if changed[key] != plain.get(key) and not read:
            hint = "; give --temperature" * (key == "grpo.temperature")
            raise UsageError(f"{key}: `yafsdp eval` does not read this key{hint}")
    for key in ("data.path", "data.eval_fraction") if changed["data.eval_path"] else ():
        if changed[key] and changed[key] != plain[key]:
            raise UsageError(
                f"{key}: `yafsdp eval` scores the prompts of data.eval_path; give that key instead"
            )
    recipe = load(*neutral, *overrides, "objective=grpo")
    if not recipe.data.eval_path:
        if not recipe.data.eval_fraction:
            raise UsageError(
                "data.eval_path: a value is missing; name the held-out prompts"
                + f". {path} is not a run, so only --recipe could bring them" * (not (named or run))
            )
        if stored and stored.meta["data"]["objective"] != "grpo":
            raise UsageError(
                "data.eval_fraction: this run read its rows in another way, so it may have held "
                "out others; name the held-out prompts with data.eval_path"
            )
    return recipe


def prepare_task(request: Request, recipe: Recipe, cache_dir: Path) -> Task:
    """Raises UsageError for a mistake. The tokens go to `cache_dir`, if the recipe names none."""
    recipe.rewards()
    trained, keys = Trained.open(request.path), recipe.data
    if (limit := trained.spec.max_positions) and keys.seq_len > limit:
        raise UsageError(f"data.seq_len: the model has {limit} positions, not {keys.seq_len}")
    tokenizer = trained.tokenizer
    if keys.tokenizer or keys.chat_template:
        name, added = keys.tokenizer or tokenizer.name, recipe.model.add_special_tokens
        tokenizer = data.load_tokenizer(name, keys.chat_template, added)
    spec = data_spec(recipe, held_out=bool(keys.eval_path))
    spec = spec if keys.cache_dir else dataclasses.replace(spec, cache_dir=cache_dir)
    corpus = data.prepare(spec, trained.spec.vocab_size, tokenizer=tokenizer)
    rest = None
    if not keys.eval_path:
        rest, corpus = corpus.hold_out(keys.eval_fraction, recipe.train.seed)
    check_prompts(recipe, corpus)
    warnings = [f"warning: {line}" for line in _warnings(recipe, trained.run, rest)]
    print("\n".join(corpus.summary() + warnings), file=sys.stderr)
    if trained.run:  # All ranks must read one step, although the run may train on.
        request = dataclasses.replace(request, path=trained.run.pinned().source)
    stop_ids = frozenset({*trained.stop_ids, *tokenizer.stop_ids})
    return Task(request, recipe, corpus, Vocabulary(tokenizer.backend, stop_ids))


def _warnings(recipe: Recipe, run: EarlierRun | None, rest: data.Corpus | None) -> Iterator[str]:
    """`rest` has the rows that `data.eval_fraction` did not hold out."""
    yield from (line for line in idle_settings(recipe) if line.startswith("grpo.pattern"))
    stored = run and checkpoint.peek(run.checkpoints, run.step)
    if not stored:
        return
    code = changed_code(stored.meta, recipe)
    yield from (f"{line}, so scores may differ" for line in code if line.startswith("the reward"))
    if rest is not None:
        changes, seed = rest.changes(stored.meta["data"]), stored.meta["fixed"]["train.seed"]
        if seed != recipe.train.seed:
            changes.append(f"train.seed was {seed}, and is {recipe.train.seed}")
        if changes:
            yield f"the run may have trained on these prompts, as {'; '.join(changes)}"


def evaluate(task: Task, device: torch.device) -> None:
    """Prints the means. Every rank of a process group calls it."""
    request, recipe = task.request, task.recipe
    trained, dtype = Trained.open(request.path), build.native_dtype(device)
    judge = judge_for(recipe, trained.load(device), trained.spec, task.vocabulary, device, dtype)
    sampling = Sampling(recipe.grpo.max_new_tokens, request.temperature, seed=recipe.train.seed)
    leads = not dist.is_initialized() or dist.get_rank() == 0

    def groups() -> Iterator[Group]:
        for group in judge.stream(task.corpus.prompts(), request.samples, sampling):
            if leads and request.answers_file:
                _append(request.answers_file, judge.records(group))
            yield group

    with contextlib.redirect_stdout(sys.stderr):  # A user's reward may print.
        result = {"prompts": len(task.corpus), "samples": request.samples, **judge.means(groups())}
    if leads:
        lines = (f"{name:<23} {value:.6g}" for name, value in result.items())
        print(json.dumps(result) if request.as_json else "\n".join(lines), flush=True)


def _append(path: str, records: Sequence[dict[str, Any]]) -> None:
    def write() -> None:
        with open(path, "a") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records))

    writing(path, write)


@contextlib.contextmanager
def new_answers_file(path: str | None) -> Iterator[None]:
    """Creates the file, and removes it again if no answer reaches it."""
    if path is None:
        yield
        return
    try:
        Path(path).touch(exist_ok=False)
    except OSError as error:
        raise UsageError(f"--answers: cannot create {path}: {error.strerror}") from None
    try:
        yield
    finally:
        if not Path(path).stat().st_size:
            Path(path).unlink()


if __name__ == "__main__":
    run_rank(lambda device: evaluate(Task.from_json(sys.stdin.read()), device))
