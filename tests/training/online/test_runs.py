"""Whole grpo runs: on any ranks, resumed, tracked, evaluated, and with rewards that fail."""

import json
import re
import statistics

import pytest
import torch

import yafsdp
from tests.launch.processes import YAFSDP, Command
from tests.training import runs
from tests.training.online.support import grpo_recipe, samples
from tests.training.runs import CPU, column, metrics, saved, start
from yafsdp import checkpoint
from yafsdp.errors import UsageError
from yafsdp.launch.run import evaluation
from yafsdp.launch.run.job import prepare_job

DRAWN = ("reward", "reward_std", "equal_groups", "answer_length", "truncated", "tokens")


@yafsdp.objective(like="grpo")
class Contrary:
    def advantages(self, rewards):
        return -super().advantages(rewards)


@yafsdp.objective(like="grpo")
class Unguarded:
    def advantages(self, rewards):
        return (rewards - rewards[:, :1]) / (rewards - rewards[:, :1]).std(1, keepdim=True)


@yafsdp.objective(like="grpo")
class Flat:
    def advantages(self, rewards):
        return rewards.flatten()


@yafsdp.objective(like="grpo")
class Uncounted:
    def sums(self, model, batch):
        return {"loss": super().sums(model, batch)["loss"]}


def _know_plugins(run):
    """A rank imports this file to find this function, and so learns its rewards and objective."""


def train(ranks, size, recipe):
    return runs.train(ranks, size, recipe, _know_plugins)


def _first_answers(job):
    run = start(job)
    run.checkpointer.close()
    rollouts, prompts = run.rollouts, list(job.corpus.prompts())[:5]
    groups = rollouts.judge.groups(prompts, 0, 4, rollouts.sampling)
    return [answer.tokens.tolist() for group in groups for answer in group.answers]


def test_one_two_and_three_ranks_draw_the_same_samples(ranks, tmp_path):
    found = []
    for size, key in [
        (1, "train.seed=0"),
        (2, "grpo.sampling_batch_size=3"),
        (3, "sharding.mode=zero2"),
        (3, "grpo.keep_gathered=false"),
    ]:
        job = prepare_job(
            grpo_recipe(tmp_path, "grpo.max_new_tokens=16", key), size, progress=False
        )
        found += ranks.run(size, _first_answers, job)
    assert all(each == found[0] for each in found)
    assert len(set(map(tuple, found[0]))) == 20
    assert max(map(max, found[0])) <= 260  # The model has 320 ids.


@pytest.mark.parametrize("key", ["grpo.updates=2", "lora.rank=4"])
def test_a_resumed_run_is_the_unbroken_one(ranks, tmp_path, key):
    keys = key, "grpo.beta=0.1", "data.eval_fraction=0.25"
    unbroken = grpo_recipe(tmp_path, *keys, "train.steps=5", name="unbroken")
    train(ranks, 2, unbroken)
    for steps in (2, 5):
        broken = grpo_recipe(tmp_path, *keys, f"train.steps={steps}")
        assert train(ranks, 2, broken)[0] == 0
    names = *DRAWN, "loss", "kl", "entropy", "grad_norm"
    assert metrics(broken, *names) == metrics(unbroken, *names)
    assert samples(broken) == samples(unbroken)
    torch.testing.assert_close(saved(broken), saved(unbroken), atol=0, rtol=0)
    assert max(column(broken, "logprob_gap")) < 1e-5
    assert column(broken, "eval_loss")[-1] == -column(broken, "eval_reward")[-1]


def test_a_resume_cannot_gain_a_reference_that_its_checkpoint_lacks(ranks, tmp_path):
    train(ranks, 1, grpo_recipe(tmp_path, "train.steps=1"))
    with pytest.raises(UsageError, match=r"grpo.beta > 0 was false and is now true"):
        prepare_job(grpo_recipe(tmp_path, "grpo.beta=0.1"), 1)
    recipe = grpo_recipe(tmp_path)
    rows = tmp_path / "prompts.jsonl"
    rows.write_text(rows.read_text().replace('"id": 5', '"id": 6'))  # Only a reward sees this.
    with pytest.raises(UsageError, match=r"the data of data.path .* changed"):
        prepare_job(recipe, 1)


def test_groups_of_equal_rewards_change_nothing(ranks, tmp_path):
    recipe = grpo_recipe(
        tmp_path, "grpo={rewards: [constant], group_size: 6}", "checkpoint.every=1"
    )
    train(ranks, 2, recipe)
    assert metrics(recipe, "loss", "grad_norm", "equal_groups") == [(0, 0, 1)] * 3
    first, last = ({n: t for n, t in saved(recipe, step).items() if t.ndim} for step in (1, 3))
    torch.testing.assert_close(first, last, atol=0, rtol=0)


def test_the_tiny_model_learns_a_toy_reward_and_eval_agrees(ranks, tmp_path, capsys):
    keys = "train={steps: 60, micro_batch_size: 24}", "optim={lr: 1e-2, eps: 1e-8}"
    grpo = "grpo={rewards: [digits, constant], reward_weights: {constant: -1}, group_size: 8}"
    recipe = grpo_recipe(tmp_path, *keys, grpo, "data.eval_fraction=0.25")
    train(ranks, 1, recipe)
    rows, rewards = metrics(recipe), column(recipe, "reward/digits")
    assert statistics.mean(rewards[:5]) < 0.1 < 0.8 < statistics.mean(rewards[-5:])
    assert rows[0]["initial_eval_reward"] < 0.2 < 0.8 < rows[-1]["eval_reward"]
    assert column(recipe, "reward") == pytest.approx([reward - 0.1 for reward in rewards])

    checkpoint.export(recipe.output_dir, tmp_path / "export", dtype=torch.float32)
    (tmp_path / "recipe.yaml").write_text(recipe.to_yaml())
    for path, named in [(recipe.output_dir, None), (tmp_path / "export", tmp_path / "recipe.yaml")]:
        request = evaluation.Request(str(path), answers_file=tmp_path / "answers", as_json=True)
        loaded = evaluation.recipe_for(str(path), named, [])
        evaluation.evaluate(evaluation.prepare_task(request, loaded, tmp_path / "cache"), CPU)
        result = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert (result["prompts"], result["reward"]) == (3, rows[-1]["eval_reward"])
    assert len((tmp_path / "answers").read_text().splitlines()) == 6
    with pytest.raises(UsageError, match=r"optim.lr: `yafsdp eval` does not read this key"):
        evaluation.recipe_for(recipe.output_dir, None, ["optim.lr=1"])
    with pytest.raises(UsageError, match=r"data.path: .* scores the prompts of data.eval_path"):
        evaluation.recipe_for(recipe.output_dir, None, ["data={path: a, eval_path: b}"])
    for key in ("train.seed=1", "data.eval_fraction=0.5", "grpo.max_new_tokens=4"):
        loaded = evaluation.recipe_for(recipe.output_dir, None, [key])
        evaluation.prepare_task(evaluation.Request(recipe.output_dir), loaded, tmp_path / "cache")
        assert ("may have trained on these" in capsys.readouterr().err) != key.startswith("grpo")


def test_a_plugins_objective_trains_and_its_run_opens_without_it(ranks, tmp_path, monkeypatch):
    from yafsdp import plugins
    from yafsdp.launch.recipe.loading import stored_recipe

    usual, own = (
        grpo_recipe(tmp_path, f"objective={name}", "train.steps=1", name=name)
        for name in ("grpo", "contrary")
    )
    for recipe in (usual, own):
        train(ranks, 1, recipe)
    assert column(own, "grad_norm") == pytest.approx(column(usual, "grad_norm"), rel=1e-5)
    first, second = saved(usual), saved(own)
    for name in (name for name in first if name.endswith("exp_avg")):
        torch.testing.assert_close(first[name], -second[name])
    meta = checkpoint.peek(f"{own.output_dir}/checkpoints").meta
    assert meta["code"]["the objective contrary"].startswith("test_runs.py with SHA-256")
    monkeypatch.delitem(plugins.OBJECTIVES, "contrary")
    assert stored_recipe(own.to_yaml()).objective == "contrary"
    with pytest.raises(UsageError, match="give its file with --plugin"):
        grpo_recipe(tmp_path, "objective=contrary")


@pytest.mark.parametrize(
    ("first_id", "cause"),
    [(0, r"support.py:\d+: ZeroDivisionError"), (100, "gave nan, not a finite number")],
)
def test_a_reward_that_fails_ends_the_run_on_all_ranks(ranks, tmp_path, first_id, cause):
    keys = "grpo.rewards=fragile", "train={steps: 12, global_batch_size: 1}", "checkpoint.every=1"
    recipe = grpo_recipe(tmp_path, *keys, first_id=first_id)
    message, _ = train(ranks, 2, recipe)
    assert re.search(f"prompts.jsonl, line 8: the reward fragile .*{cause}", message)
    assert 0 < checkpoint.peek(f"{recipe.output_dir}/checkpoints").step == len(metrics(recipe)) < 12


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unguarded", r"Unguarded.advantages must return a finite .*nan"),
        ("flat", r"Flat.advantages .* shape \[3, 4\]"),
        ("uncounted", "Uncounted.sums must return .* `count`"),
    ],
)
def test_an_objective_that_returns_something_else_is_named(ranks, tmp_path, name, message):
    recipe = grpo_recipe(tmp_path, f"objective={name}", "grpo.rewards=constant")
    assert re.search(message, train(ranks, 1, recipe)[0], re.DOTALL)


PLUGIN = """
import os, pathlib, signal, yafsdp

@yafsdp.reward
def short(prompt, completion, row):
    mark = pathlib.Path("kill-me")
    if mark.exists() and os.path.exists("run/checkpoints/step-2"):
        mark.unlink(missing_ok=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return -len(completion) / 10
"""


@pytest.mark.slow
def test_the_command_takes_a_plugin_survives_a_kill_and_reports_to_mlflow(ranks, tmp_path):
    from mlflow import MlflowClient

    (tmp_path / "rewards.py").write_text(PLUGIN)
    keys = "grpo.rewards=short", "train.steps=40", "checkpoint.every=2", "data.eval_fraction=0.25"
    recipe = grpo_recipe(tmp_path, *keys, "tracking.enabled=true")
    (tmp_path / "recipe.yaml").write_text(recipe.to_yaml())

    def yafsdp_(code, *words):
        with Command([*YAFSDP, *words], tmp_path / "log") as command:
            return command.expect(code)

    command = "train", "recipe.yaml", "--nproc=2", "--plugin=rewards.py"
    assert "unknown reward 'short'" in yafsdp_(2, *command[:-1])
    assert not (tmp_path / "run").exists()
    (tmp_path / "kill-me").touch()
    yafsdp_(1, *command)
    assert "resuming from step" in yafsdp_(0, *command)
    yafsdp_(0, *command[:2], "output_dir=unbroken", "tracking.enabled=false", *command[2:])
    unbroken = recipe.model_copy(update={"output_dir": tmp_path / "unbroken"})
    assert metrics(recipe, *DRAWN, "loss") == metrics(unbroken, *DRAWN, "loss")

    client = MlflowClient(f"sqlite:///{tmp_path}/run/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("yafsdp").experiment_id])
    assert {*DRAWN, "entropy", "logprob_gap", "sampling_s"} <= set(run.data.metrics)
    assert len(client.list_artifacts(run.info.run_id, "samples")) == 40
    output = yafsdp_(0, "eval", "run", "--json", *command[2:])
    assert json.loads(output.splitlines()[-1])["reward"] == column(recipe, "eval_reward")[-1]
