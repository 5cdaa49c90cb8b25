import json
import subprocess
import sys

import pytest
import torch

from tools import checkpoint_bench

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_meter_sees_private_memory():
    with checkpoint_bench.peak_growth() as peak:
        held = torch.ones(2**24)
    assert 0.9 * held.nbytes < peak[0] < 1.5 * held.nbytes


@pytest.mark.slow
def test_three_ranks_import_600_mb_within_a_shard_and_a_unit(tmp_path):
    output = tmp_path / "results.json"
    options = ["--nproc=3", "--rounds=1", "--steps=0", f"--folder={tmp_path}", f"--json={output}"]
    subprocess.run([sys.executable, checkpoint_bench.__file__, *options], check=True)
    results = json.loads(output.read_text())
    assert results["stock_async_s"] > 0
    assert round(results["model_bytes"] / 1e6) == 600
    assert results["import_peak_bytes"] <= results["shard_bytes"] + results["unit_bytes"]
    assert results["export_peak_bytes"] <= results["unit_bytes"]
    assert (
        results["device"] == "cuda" or results["import_peak_bytes"] > 0.9 * results["shard_bytes"]
    )
