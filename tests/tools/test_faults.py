import json

import pytest

from tools import faults
from tools.fault_injection import cluster_faults, kills, runs

UNBROKEN = [{"step": step, "loss": 6.0 - step, "lr": 0.1} for step in (1, 2, 3)]


@pytest.mark.parametrize(
    "rows",
    [
        [UNBROKEN[0], UNBROKEN[2]],
        [UNBROKEN[0], UNBROKEN[0]],
        [*UNBROKEN, UNBROKEN[2]],
        [UNBROKEN[0] | {"loss": 5.001}],
        [UNBROKEN[0] | {"loss": None}],
        [UNBROKEN[0] | {"lr": 0.2}],
    ],
)
def test_a_run_that_strays_is_a_fault(rows):
    with pytest.raises(runs.Fault):
        runs.largest_difference(rows, UNBROKEN, kills.ROUNDING)


def test_rounding_is_measured():
    rows = [UNBROKEN[0] | {"loss": 5.00001}, UNBROKEN[1]]
    assert runs.largest_difference(rows, UNBROKEN, kills.ROUNDING) == pytest.approx(2e-6)


def test_a_damaged_checkpoint_is_a_fault(tmp_path):
    (tmp_path / "checkpoints/step-3").mkdir(parents=True)
    with pytest.raises(runs.Fault, match="step-3"):
        runs.saved_step(tmp_path)


@pytest.mark.slow
def test_killed_runs_end_with_the_unbroken_losses(tmp_path):
    output = tmp_path / "results.json"
    assert faults.main(["--trials=3", "--seed=1", f"--folder={tmp_path}", f"--json={output}"]) == 0
    results = json.loads(output.read_text())
    assert len(results["trials"]) == 3
    assert results["trials"][-1]["saved_step"] > 0
    assert results["largest_loss_difference"] <= kills.ROUNDING


LOG = """step 6/90  loss 5.4
step 7/90  loss 5.4
error: node 2 is gone
pretrain: 9 parameters on 3 x CPU
resuming from step 5
pretrain: 9 parameters on 3 x CPU
resuming from step 5
step 6/90  loss 5.4
step 7/90  loss 5.4
step 11/90  loss 5.3
resuming from step 10
step 11/90  loss 5.3
"""


def test_lost_steps_are_those_that_ran_twice():
    assert cluster_faults.repeated_steps(LOG) == 3
    assert cluster_faults.repeated_steps(LOG.partition("error")[0]) == 0


def test_a_resume_from_before_a_complete_save_is_noticed():
    assert not cluster_faults.passes_over_a_checkpoint(LOG, 5)
    assert cluster_faults.passes_over_a_checkpoint(LOG, 6)
    assert cluster_faults.passes_over_a_checkpoint(f"saved step 8: 1 MB\n{LOG}", 0)


@pytest.mark.slow
@pytest.mark.alone
def test_a_job_of_three_nodes_outlives_one_fault_of_each_kind(tmp_path):
    output, kinds = tmp_path / "results.json", cluster_faults.KINDS
    arguments = ["--nodes=3", f"--trials={len(kinds)}", f"--folder={tmp_path}", f"--json={output}"]
    assert faults.main(arguments) == 0
    results = json.loads(output.read_text())
    assert sorted(trial["kind"] for trial in results["trials"]) == sorted(kinds)
    assert results["largest_loss_difference"] == 0
    assert 0 < results["useful_share"] < 1
