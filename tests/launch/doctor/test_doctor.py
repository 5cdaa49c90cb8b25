"""The doctor's findings, on real ranks."""

import itertools
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from yafsdp.errors import UsageError
from yafsdp.launch.doctor import bandwidth, checks
from yafsdp.parallel.dims import ParallelDims

CPU = torch.device("cpu")


def test_partners_are_mutual_on_other_nodes_and_vary():
    for nodes, per_node in itertools.product([1, 2, 3, 4, 5, 32], [1, 2, 3, 8]):
        size = nodes * per_node
        for rank in range(size if size > 1 else 0):
            met = set()
            for round_ in range(bandwidth.ROUNDS):
                if (peer := bandwidth.partner(rank, size, per_node, round_)) is not None:
                    assert bandwidth.partner(peer, size, per_node, round_) == rank != peer
                    assert nodes == 1 or peer // per_node != rank // per_node
                    met.add(peer)
            assert len(met) >= min(2, size - 1)


def _healthy(folder):
    full = checks.examine(CPU, folder, 1, brief=False)
    state = torch.get_rng_state()
    checks.check_job(ParallelDims.current(CPU), folder)
    assert torch.equal(torch.get_rng_state(), state)
    return full


def test_a_healthy_job_gets_every_check_and_keeps_no_trace(ranks, tmp_path):
    first, second = ranks.run(2, _healthy, tmp_path / "new/run")
    assert first == second
    found = {finding.subject: finding for finding in first}
    subjects = "versions,GPUs,attention,shared memory,storage,all-reduce,slowest rank"
    assert ",".join(finding.subject for finding in first) == subjects
    assert f"torch {torch.__version__.partition('+')[0]}" in found["versions"].text
    assert found["attention"] == checks.Finding("attention", "sdpa, checked against fp32")
    assert found["storage"].level == "ok"
    assert os.listdir(tmp_path / "new/run") == []


def _refusal(folders):
    with mock.patch.object(checks, "VISIBLE_WITHIN_S", 0), pytest.raises(UsageError) as caught:
        checks.check_job(ParallelDims.current(CPU), folders[dist.get_rank()])
    return str(caught.value)


def test_storage_that_one_node_lacks_stops_all_ranks(ranks, tmp_path):
    (message,) = set(ranks.run(2, _refusal, [tmp_path / "a", tmp_path / "b"]))
    assert message.startswith("storage: rank 1 on ")
    assert "is not the folder that rank 0 sees" in message

    (tmp_path / "file").touch()
    (message,) = set(ranks.run(2, _refusal, [tmp_path / "file/run", tmp_path / "a"]))
    assert message.startswith("storage: rank 0 on ")
    assert message.endswith(f"cannot write to {tmp_path}/file/run: Not a directory")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["file"]


def _with_an_odd_rank(folder, odd):
    real_exchange, real_clock, delay = bandwidth.exchange, time.perf_counter, [0.0]
    rank = dist.get_rank()

    def exchange(buffer, peer):
        real_exchange(buffer, peer)
        delay[0] += 1000 * (odd in (rank, peer))  # both ends of a slow link wait for it

    with (
        mock.patch.object(bandwidth, "exchange", exchange),
        mock.patch("time.perf_counter", lambda: real_clock() + delay[0]),
        mock.patch("socket.gethostname", lambda: f"host-{rank}"),
        mock.patch("platform.python_version", lambda: "3.99" if rank == odd else "3.11"),
    ):
        return checks.examine(CPU, Path(folder), 1, brief=True)


@pytest.mark.parametrize("odd", [0, 2])
def test_the_slow_rank_and_the_odd_version_are_named(ranks, tmp_path, odd):
    findings = ranks.run(3, _with_an_odd_rank, tmp_path, odd)[1]
    warnings = {finding.subject: finding.text for finding in findings if finding.level == "warn"}
    assert warnings["slowest rank"].startswith(f"rank {odd} on host-{odd}, 0.00 GB/s")
    assert warnings["versions"].startswith(f"rank {odd} on host-{odd}: Python 3.99")
