"""Each rank's own time, and who is blamed for it."""

import errno
import json
import logging
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.training.runs import metrics, small_recipe, start
from yafsdp import data
from yafsdp.launch.run.job import prepare_job
from yafsdp.launch.run.run_folder import owned
from yafsdp.training import stragglers
from yafsdp.training.stragglers import OwnTimeMeter, RankTimesFile, StragglerWatch

MACHINES = [f"node-{rank // 2}" for rank in range(6)]


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _train_with_a_slow_rank(job, place):
    """Rank 1 is late in each step by twice the longest that a step has taken it otherwise."""
    run, rank, said = start(job), dist.get_rank(), []
    owner, name = (run.model, "forward") if place == "forward" else (run.optimizer, "_update")
    real, last = getattr(owner, name), [None, 0.02]

    def slowed(*args):
        if rank == 1 and torch.is_grad_enabled() == (place == "forward"):
            if last[0] and run.position.step > 1:
                last[1] = max(last[1], time.perf_counter() - last[0])
            time.sleep(2 * last[1])
            last[0] = time.perf_counter()
        return real(*args)

    with (
        mock.patch.object(owner, name, slowed),
        mock.patch.multiple(stragglers, WINDOW_S=0, WINDOW_STEPS=2),
        mock.patch.object(stragglers.logger, "warning", lambda _, text: said.append(text)),
        mock.patch.dict("os.environ", YAFSDP_MACHINE=f"node-{rank}"),
    ):
        assert run.train() == 0
    return said


# The peers wait in the engine for a slow forward. A slow update is followed by the vote to stop.
@pytest.mark.alone
@pytest.mark.parametrize("place", ["forward", pytest.param("update", marks=pytest.mark.slow)])
def test_a_slowed_rank_is_named_with_its_machine(ranks, tmp_path, place):
    recipe = small_recipe(tmp_path, "train.steps=8", "train.log_every=2", "checkpoint.every=3")
    job = prepare_job(recipe, 3, progress=False)
    with owned(job, 3):
        (warning,), *others = ranks.run(3, _train_with_a_slow_rank, job, place)
    assert others == [[], []]
    assert warning.startswith("straggler at step 8: rank 1 on node-1 needs ")
    record = rows_of(tmp_path / "run/rank-times.jsonl")
    assert record[0]["machines"] == ["node-0", "node-1", "node-2"]
    for row, times in list(zip(metrics(recipe), record, strict=True))[2:]:
        assert (times["step"], times["tokens"]) == (row["step"], [32, 32, 32])
        assert row["slowest_rank"] == 1 and row["slowest_rank_ratio"] > 1.5
        assert times["own_ms"][1] == pytest.approx(1000 * row["own_s_max"], abs=0.1)
        assert 0 < row["own_s"] < row["own_s_max"] < row["step_s"]


def _own_time_on_a_made_clock(context_size):
    now, model = [0.0], mock.Mock()
    stats = model.engine_stats.return_value
    stats.wait_s = 7.0
    meter = OwnTimeMeter(
        [model], torch.device("cpu"), lambda length: 100 + 10 * length, context_size
    )
    batch = data.Batch(torch.zeros(5), None, None, torch.tensor([0, 2, 5]), 3, 2)
    with mock.patch("time.perf_counter", lambda: now[0]):
        with meter.step():
            now[0] += 1 + dist.get_rank() + 10
            stats.wait_s += 10
            with meter.waiting():
                now[0] += 100
        meter.count(data.Step([batch], 0, 0, 0))
        with meter.between_steps():
            now[0] += 1000
            stats.wait_s += 0.5
            with meter.waiting():  # A split row also waits in an evaluation.
                now[0] += 0.25
    totals = meter.gather()
    return totals if totals is None else totals.tolist()


@pytest.mark.parametrize("context_size", [1, 2])
def test_own_time_leaves_out_each_kind_of_wait(ranks, context_size):
    flops, tokens = (2 * 120 + 3 * 130) / context_size, 5 / context_size
    totals = ranks.run(2, _own_time_on_a_made_clock, context_size)
    assert totals == [[[1, 2], [flops] * 2, [tokens] * 2], None]


def warnings_of(folder, caplog, seconds, flops=lambda _: [1] * 6, step_s=2.0, rows=30):
    """`seconds` and `flops` give each rank's mean for a logged row of ten steps."""
    watch = StragglerWatch(folder, 0, MACHINES)
    with caplog.at_level(logging.WARNING):
        for row in range(rows):
            totals = torch.tensor([seconds(row), flops(row), [1] * 6], dtype=torch.float64)
            watch.observe(10 * row + 10, step_s, 10 * totals)
    return caplog.messages


def test_a_slow_machine_is_named_once_an_hour(tmp_path, caplog, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def seconds(row):
        clock[0] = 200 * row
        return [1, 1, 1.3, 1.5, 1, 1]

    first, second = warnings_of(tmp_path, caplog, seconds)
    assert first == (
        "straggler at step 40: rank 3 on node-1 needs 1.5 s a step for work that its peers do in "
        "1 s, and they wait for it. Also slow: rank 2 on node-1. rank-times.jsonl has each rank's "
        "times"
    )
    assert second.startswith("straggler at step 220: rank 3")


@pytest.mark.parametrize(
    "case",
    [
        {"seconds": lambda _: [1, 1, 1.9, 1, 1, 1], "flops": lambda _: [1, 1, 2, 1, 1, 1]},
        {"seconds": lambda _: [1, 1, 0.3, 1, 1, 1], "flops": lambda _: [1, 1, 0.001, 1, 1, 1]},
        {"seconds": lambda _: [2, *[0.3] * 5], "flops": lambda _: [1, *[0.001] * 5]},
        {"seconds": lambda row: [2 if rank == row % 6 else 1 for rank in range(6)]},
        {"seconds": lambda row: [2 if row % 3 else 1, 1, 1, 1, 1, 1]},
        {"seconds": lambda _: [1.1, 1, 1, 1, 1, 1]},
        {"seconds": lambda _: [0.02, *[0.01] * 5]},
        {"seconds": lambda _: [0.02, *[0.01] * 5], "step_s": 0.02},
    ],
    ids=["more work", "a filler", "fillers", "noise", "pauses", "slight", "hidden", "brief"],
)
def test_work_and_noise_are_not_blamed(tmp_path, caplog, case):
    assert warnings_of(tmp_path, caplog, **case) == []


def test_the_record_is_bounded_and_a_resume_drops_lost_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(stragglers, "MAX_FILE_BYTES", 100)
    older, newer = tmp_path / "rank-times.1.jsonl", tmp_path / "rank-times.jsonl"
    record = RankTimesFile(tmp_path, 0, ["a"])
    for step in range(101, 140):
        record.append({"step": step})
    steps = [row["step"] for row in rows_of(older) + rows_of(newer)]
    assert steps == list(range(steps[0], 140))
    for path in (older, newer):
        assert path.stat().st_size < 120 and rows_of(path)[0]["machines"] == ["a"]
    RankTimesFile(tmp_path, steps[1], ["b"]).append({"step": steps[2]})
    assert [row["step"] for row in rows_of(older)] == steps[:2]
    assert rows_of(newer) == [{"step": steps[2], "machines": ["b"]}]


def test_a_full_disk_leaves_a_gap_and_one_warning(tmp_path, caplog):
    record, path = RankTimesFile(tmp_path, 0, ["a"]), tmp_path / "rank-times.jsonl"
    record.append({"step": 1})
    with path.open("a") as file:
        file.write('{"st')
    with mock.patch.object(Path, "open", side_effect=OSError(errno.ENOSPC, "No space")):
        record.append({"step": 2})
        record.append({"step": 3})
    record.append({"step": 4})
    assert [row["step"] for row in rows_of(path)] == [1, 4]
    assert caplog.messages == [f"cannot write {path}, so it has a gap: No space"]
