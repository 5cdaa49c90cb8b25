import json
import pickle
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from yafsdp.engine.collectives import wait_all
from yafsdp.launch.process import flight_recorder
from yafsdp.launch.process.flight_recorder import Wait
from yafsdp.launch.process.launcher import launch
from yafsdp.launch.process.watchdog import HangTimeout, judge
from yafsdp.launch.recipe.loading import load_recipe
from yafsdp.launch.run.worker import hang_timeout

LONG, SHORT, RUNNING = Wait(60, "a", False), Wait(0.1, "a", False), Wait(60, "a", True)


@pytest.mark.parametrize(
    ("answers", "ranks"),
    [
        ({0: LONG, 2: None}, [1]),
        ({0: LONG, 1: LONG, 2: None}, [2]),
        ({0: SHORT, 1: LONG, 2: LONG}, [0]),  # Its save may still exchange heartbeats.
        ({0: RUNNING, 1: LONG, 2: RUNNING}, [1]),
        ({0: LONG, 1: LONG, 2: LONG}, []),
        ({0: RUNNING, 1: RUNNING, 2: RUNNING}, []),
        ({0: None, 1: None, 2: None}, []),
    ],
)
def test_the_rank_that_the_others_wait_for_is_at_fault(answers, ranks):
    assert judge(answers, 3, timeout_s=60).ranks == ranks


def record(monkeypatch, *entries):
    dump = json.dumps({"entries": entries})
    monkeypatch.setattr(flight_recorder, "_dumps", lambda _: {"nccl": dump})


def test_a_finished_batch_of_sends_is_no_wait(monkeypatch):
    """NCCL leaves these entries after `batch_isend_irecv`, which the checks at the start call."""
    issued = {"is_p2p": True, "retired": False, "state": "scheduled"}
    issued["time_created_ns"] = time.time_ns() - 10**12
    parts = [issued | {"profiling_name": name} for name in ("nccl:send 0->1", "nccl:recv 0<-1")]
    whole = issued | {"profiling_name": "nccl:coalesced"}
    record(monkeypatch, *parts, whole | {"retired": True, "state": "completed"})
    assert flight_recorder.longest_wait() is None
    record(monkeypatch, *parts, whole)
    assert flight_recorder.longest_wait().name == "nccl:coalesced"


def test_the_engines_wait_counts_without_the_recorder(monkeypatch):
    record(monkeypatch)
    seen = []
    wait_all([SimpleNamespace(wait=lambda: seen.append(flight_recorder.longest_wait()))])
    assert seen[0].name == "a collective of the engine"
    assert flight_recorder.longest_wait() is None


def after(timeout, step_times):
    now = 0
    for seconds in step_times:
        now += seconds
        timeout.step_ended(now)
    return timeout.seconds


@pytest.mark.parametrize(
    ("overrides", "step_times", "seconds"),
    [
        ([], [900, 200, 49, 49], 600),
        ([], [900, 200, 49, 49, 49], 147),
        ([], [900, 200, 49, 400, 49, 49], 147),
        ([], [1] * 5, 60),
        ([], [1] * 30 + [49] * 11, 147),
        ([], [300] * 5, 600),
        (["train.compile=true"], [1] * 5, 300),
        (["train.timeout_s=600"], [1] * 5, 600),
        (["train.timeout_s=20"], [49] * 5, 20),
    ],
)
def test_the_timeout_follows_the_steps_unless_it_is_set(overrides, step_times, seconds):
    assert after(hang_timeout(load_recipe("demo", overrides).train), step_times) == seconds


def test_a_save_gets_the_whole_timeout():
    timeout = HangTimeout(600, floor_s=60)
    timeout.is_saving = lambda: True
    assert after(timeout, [1] * 9) == 600
    timeout.is_saving = lambda: False
    assert timeout.seconds == 600  # A rank may still be reading the data that the save held up.
    timeout.step_ended(10)
    assert timeout.seconds == 60


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize(
    ("fault", "rank", "message"),
    [
        ("hangs", 1, "rank 1 on machine-1 did not reach it"),
        ("stops", 0, "no answer from rank 0 on machine-0"),
        ("never-comes", 1, "rank 0 could not reach rank 1"),
    ],
)
def test_a_hung_rank_is_named(tmp_path, monkeypatch, capfd, fault, rank, message):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    assert launch("hanging_rank", [fault, str(rank)], nproc=2) == 1
    errors = capfd.readouterr().err
    assert message in errors and errors.count("error: ") == 1
    if fault != "never-comes":
        (dumps,) = (tmp_path / "dumps").iterdir()
        last = pickle.loads((dumps / f"gloo_{1 - rank}").read_bytes())["entries"][-1]
        assert last["profiling_name"] == "gloo:all_reduce" and not last["retired"]
        assert "from the step time" in errors
    if fault == "hangs":
        assert "stuck_in_the_data_loader" in (dumps / "stacks_1.txt").read_text()
