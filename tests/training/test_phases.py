"""How long a run is, at which rate it learns, and what it reads after a change of phase."""

import contextlib

import pytest
import torch

from tests.training.runs import TEXT, column, metrics, saved, small_recipe, start, train, write_rows
from yafsdp.errors import UsageError
from yafsdp.launch.run import build
from yafsdp.launch.run.job import prepare_job
from yafsdp.launch.run.run_folder import is_finished
from yafsdp.launch.run.same_job import check_same_job


def rates(tmp_path, *keys):
    schedule = build.lr_schedule(small_recipe(tmp_path, "optim.lr=1", *keys))
    return [schedule(step) for step in range(1, 12)]


def test_wsd_warms_up_holds_and_decays(tmp_path):
    keys = "optim={schedule: wsd, decay_steps: 10, decay_ratio: 0.4, min_lr_ratio: 0}"
    assert rates(tmp_path, keys) == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]


def test_a_warmup_ratio_rounds_up_to_whole_steps(tmp_path):
    for ratio, steps in ((0.07, 7), (0.071, 8)):
        given = [f"optim.warmup_ratio={ratio}", f"optim.warmup_steps={steps}"]
        first, second = (rates(tmp_path, "optim.decay_steps=100", key) for key in given)
        assert first == second


def test_epochs_become_steps_whatever_batch_size_a_resume_has(ranks, tmp_path):
    recipe = small_recipe(tmp_path, "train.epochs=1")  # The corpus has 26 sequences.
    train(ranks, 2, recipe)
    assert column(recipe, "step") == [1, 2, 3, 4, 5]
    assert is_finished(prepare_job(recipe, 2).recipe)
    longer = small_recipe(tmp_path, "train.epochs=1.5", "train.global_batch_size=4")
    assert prepare_job(longer, 2).recipe.train.steps == 5 + 3


def _next_documents(job, steps):
    run = start(job)
    with contextlib.closing(run.loader()) as loader, contextlib.closing(run.checkpointer):
        batches = [batch for _ in range(steps) for batch in next(loader).batches]
    return [bytes(byte % 256 for byte in batch.tokens.tolist()) for batch in batches]


def test_a_new_phase_keeps_the_optimizer_and_each_sources_position(ranks, tmp_path):
    one = ["train.micro_batch_size=1", "train.steps=2"]
    (tmp_path / "other.txt").write_text(TEXT.upper())
    mix = [{"path": str(tmp_path / name), "weight": 1} for name in ("other.txt", "corpus.txt")]
    first = small_recipe(tmp_path, *one)
    epoch = ranks.run(1, _next_documents, prepare_job(first, 1), 4)[0]
    train(ranks, 2, first)
    with pytest.raises(UsageError, match=r"set data\.phase=2"):
        prepare_job(small_recipe(tmp_path, *one, f"data.path={mix}"), 1)

    keys = [*one, f"data.path={mix}", "data.phase=2"]
    coming = ranks.run(1, _next_documents, prepare_job(small_recipe(tmp_path, *keys), 1), 4)[0]
    assert sorted(text for text in coming if text.islower()) == sorted(epoch[12:])
    second = small_recipe(tmp_path, *keys, "train.steps=3")
    train(ranks, 2, second)
    assert ranks.run(1, _next_documents, prepare_job(second, 1), 3)[0] == coming[6:]
    assert saved(second)["optimizer.model.model.norm.weight.step"] == 3
    with pytest.raises(UsageError, match=r"data\.phase was 2 and is now 1"):
        prepare_job(first, 1)

    third = small_recipe(tmp_path, *keys, "data.phase=3", "data.seq_len=8", "train.steps=4")
    train(ranks, 2, third)
    assert column(third, "tokens") == [96, 192, 288, 336]


def test_each_held_out_source_has_its_own_loss(ranks, tmp_path):
    def rows(name, answer):
        path = tmp_path / name
        return str(write_rows(path, [{"prompt": f"{n}?", "completion": answer} for n in range(3)]))

    short, long = rows("a b.jsonl", "yes"), rows("long.jsonl", "not at all")
    keys = ["objective=sft", f"data.path={short}", "train.steps=2"]
    last = {}
    for name, held_out in (("both", [short, long]), ("short", [short]), ("long", [long])):
        recipe = small_recipe(tmp_path, *keys, f"data.eval_path={held_out}", name=name)
        train(ranks, 2, recipe)
        last[name] = metrics(recipe)[-1]
    alone = [last[name]["eval_loss"] for name in ("short", "long")]
    both = last["both"]
    torch.testing.assert_close([both["eval_loss/a_b_jsonl"], both["eval_loss/long_jsonl"]], alone)
    assert both["eval_loss"] == pytest.approx((4 * alone[0] + 11 * alone[1]) / 15)


def _compare(jobs):
    try:
        check_same_job(jobs[torch.distributed.get_rank()])
    except UsageError as error:
        return str(error)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("optim.lr=0.5", "optim.lr is 0.5 there and 0.01 on rank 0"),
        ("model.config.hidden_size=64", "model.config.hidden_size is 64"),
        ("data.path={}/other.txt", "data.path gives other contents"),
        ("data.eval_path={}/other.txt", "data.eval_path gives other contents"),
        ("data.path={}/copy.txt", None),
    ],
)
def test_nodes_that_were_given_different_runs_are_refused(ranks, tmp_path, change, named):
    (tmp_path / "other.txt").write_text(TEXT.upper())
    (tmp_path / "copy.txt").write_text(TEXT)
    recipes = small_recipe(tmp_path), small_recipe(tmp_path, change.format(tmp_path))
    first, second = ranks.run(2, _compare, [prepare_job(recipe, 2) for recipe in recipes])
    assert first == second and (first is None if named is None else named in first)
