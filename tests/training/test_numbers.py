"""No number in a recipe ends in a traceback."""

import contextlib
import datetime
import re

import pytest
import torch
import torch.distributed as dist

from tests.training.runs import CPU, column, small_recipe, train, write_rows
from yafsdp.errors import JobError, UsageError
from yafsdp.launch.cli import plan
from yafsdp.launch.process.ranks import init_ranks
from yafsdp.launch.recipe.loading import stored_recipe
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.recipe.section import section_type
from yafsdp.launch.run import train as rank
from yafsdp.launch.run.job import Job, prepare_job

LARGEST = str(2**63 - 1)
NEVER_VALID = ["-1", "1e400", "nan", "inf", "9" * 5000]
EXTREMES = ["0", "1e-320", "1e18", LARGEST, "1e308"]  # These are in rising order.
KEYS = [
    f"{name}.{key}"
    for name, field in Recipe.model_fields.items()
    if (section := section_type(field.annotation))
    for key, inner in section.model_fields.items()
    if re.search(r"\b(int|float|ByteSize)\b", str(inner.annotation))
]


def override(key, number):
    return f"{key}=[{number}, {number}]" if key == "optim.betas" else f"{key}={number}"


def accepted(tmp_path, key):
    found = []
    for number in EXTREMES:
        with contextlib.suppress(UsageError):
            small_recipe(tmp_path, override(key, number))
            found.append(override(key, number))
    return found


def test_a_number_is_refused_by_its_key_or_reads_back(tmp_path):
    assert {"optim.betas", "train.epochs", "sharding.memory_budget", "lora.rank"} <= set(KEYS)
    for key in KEYS:
        for number in NEVER_VALID:
            with pytest.raises(UsageError, match=rf"^command line: {key}: .{{1,200}}$"):
                small_recipe(tmp_path, override(key, number))
        for given in accepted(tmp_path, key)[-1:]:
            recipe = small_recipe(tmp_path, given)
            assert stored_recipe(recipe.to_yaml()).to_yaml() == recipe.to_yaml()


def test_a_run_whose_numbers_are_all_extreme_ends_in_order(ranks, tmp_path):
    # These would make a run endless, or need other data, ranks or checkpoints.
    apart = (
        r"train\.(steps|epochs|timeout)|data\.(seq|eval)|.*(group_size|context|resume_from|ratio)"
    )
    choices = [accepted(tmp_path, key) for key in KEYS if not re.match(apart, key)]
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "1", "chosen": "a", "rejected": "b"}])
    for end in (0, -1):
        keys = [found[end] for found in choices if found]
        keys += ["objective=dpo", f"data.path={pairs}", "train.steps=2"]
        recipe = small_recipe(tmp_path, *keys, name=f"run{end}")
        ending, _ = train(ranks, 1, recipe)
        assert ending == 0 or "is not finite" in ending


def test_a_huge_epsilon_trains_as_in_the_first_release(ranks, tmp_path):
    recipe = small_recipe(tmp_path, "optim.eps=1e308", "train.steps=2")
    assert train(ranks, 1, recipe)[0] == 0 and column(recipe, "skipped_steps") == [0, 0]


def test_an_endless_run_is_prepared_and_planned(tmp_path, capsys):
    (tmp_path / "rare.txt").write_text("ab" * 2**20)
    weights = {"rare.txt": 1e-320, "corpus.txt": 1e308}
    mix = [{"path": str(tmp_path / name), "weight": weight} for name, weight in weights.items()]
    keys = [f"data.path={mix}", "data.seq_len=2", "train={epochs: 1e6, global_batch_size: 1}"]
    job = prepare_job(small_recipe(tmp_path, *keys), 1, progress=False)
    assert Job.from_json(job.to_json()).recipe.train.steps == int(LARGEST)
    counts = ("train.steps", "train.micro_batch_size", "sharding.memory_budget")
    plan.command("demo", [f"{key}={LARGEST}" for key in counts], gpus=1)
    assert f"{int(LARGEST):,} steps" in capsys.readouterr().out


def test_a_lack_of_host_memory_is_one_message(tmp_path, monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(rank, "check_same_job", lambda _: torch.empty(2**58))
    with pytest.raises(JobError, match=r"out of host memory: lower train\.micro_batch_size"):
        rank.train(prepare_job(small_recipe(tmp_path), 1, progress=False), CPU)


def test_a_timeout_too_short_to_join_is_one_message(monkeypatch):
    def join_alone(*_, **__):
        dist.HashStore().wait(["another rank"], datetime.timedelta(milliseconds=1))

    monkeypatch.setattr(dist, "init_process_group", join_alone)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(JobError, match=r"could not join the others in train\.timeout_s"):
        init_ranks(0.001)
