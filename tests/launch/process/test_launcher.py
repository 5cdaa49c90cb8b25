import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.launch.processes import Command, is_gone, wait_for
from tests.ports import free_port
from yafsdp.errors import JobError, UsageError
from yafsdp.launch.process import hardware, launcher
from yafsdp.launch.process.launcher import launch, this_node
from yafsdp.launch.process.rendezvous import Node, failing_alone, listen
from yafsdp.launch.process.retry_policy import RetryPolicy

SHORT_HEARTBEAT_S = 6  # for tests that wait for a node to be given up


@pytest.fixture
def start(tmp_path):
    port, commands = free_port(), []
    with contextlib.ExitStack() as stack:

        def start(nproc=2, node=0, nodes=1, timeout_s=200, heartbeat_s=200):
            command = Command(
                [sys.executable, "-m", "scripted_rank", nproc, timeout_s, heartbeat_s],
                tmp_path / f"{len(commands)}.log",
                PYTHONPATH=Path(__file__).parent,
                PET_NNODES=nodes,
                PET_NODE_RANK=node,
                PET_MASTER_ADDR="127.0.0.1",
                PET_MASTER_PORT=port,
                YAFSDP_MACHINE=f"machine-{node}",
            )
            commands.append(stack.enter_context(command))
            return command

        start.port = port
        yield start


def running(start):
    launcher = start()
    launcher.until("is up", 2)
    family = launcher.children()
    assert len(family) == 4
    return launcher, lambda: wait_for(lambda: all(map(is_gone, family)), "the ranks to go")


def pid_of(launcher, rank):
    return int(re.findall(rf"rank {rank} of \d+ is up, pid (\d+)", launcher.output)[-1])


@pytest.mark.parametrize(
    ("order", "code", "message"),
    [
        ("a-0", 0, None),
        ("a-75", 75, None),
        ("1-9", 9, "error: rank 1 exited with code 9"),
        ("a-mistake", 2, "error: optim.lr is wrong on rank"),
        ("a-bug", 1, "KeyError: 'a bug on rank"),
    ],
)
def test_exit_code_and_one_error_are_passed_on(start, tmp_path, order, code, message):
    launcher, all_gone = running(start)
    (tmp_path / f"order-{order}").touch()
    output = launcher.expect(code)
    assert output.count("error: ") == (message is not None)
    assert output.count("Traceback") == (order == "a-bug")
    assert message is None or message in output
    all_gone()


def test_a_killed_rank_ends_the_others(start):
    launcher, all_gone = running(start)
    os.kill(pid_of(launcher, 1), signal.SIGKILL)
    assert "error: rank 1 was killed by SIGKILL" in launcher.expect(1)
    all_gone()


@pytest.mark.parametrize(("order", "code"), [("a-75", 75), ("a-bug", 1)])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_stop_exits_with_75_only_if_the_save_worked(start, tmp_path, number, order, code):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    launcher, _ = running(start)
    signal.signal(signal.SIGHUP, inherited)
    launcher.process.send_signal(number)
    launcher.until("is saving", 2)
    (tmp_path / f"order-{order}").touch()
    launcher.expect(code)


def test_a_killed_launcher_takes_its_ranks_along(start):
    launcher, all_gone = running(start)
    launcher.process.kill()
    all_gone()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_each_rank_once_and_the_save_ends(start, tmp_path, number, send):
    launcher, all_gone = running(start)
    send(launcher.process.pid, number)
    launcher.until("is saving", 2)
    launcher.process.terminate()  # a second SIGTERM hurries nothing
    (tmp_path / "order-a-75").touch()
    assert launcher.expect(75).count("is saving") == 2
    assert "without saving" not in launcher.output
    all_gone()


@pytest.mark.slow
def test_a_save_may_take_40_seconds(start, tmp_path):
    launcher, _ = running(start)
    launcher.process.terminate()
    launcher.until("is saving", 2)
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.process.wait(40)
    assert not any(map(is_gone, launcher.children()))
    (tmp_path / "order-a-75").touch()
    launcher.expect(75)


def test_ctrl_c_again_gives_up_the_save(start):
    launcher, all_gone = running(start)
    launcher.process.send_signal(signal.SIGINT)
    launcher.until("is saving", 2)
    time.sleep(1.1)  # a sooner one is taken for an echo of the first
    launcher.process.send_signal(signal.SIGINT)
    assert "stopped without saving" in launcher.expect(75)
    all_gone()


@pytest.mark.parametrize("lost", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_survivors_rejoin_a_replaced_node(start, tmp_path, lost):
    nodes = [start(1, index, 3, heartbeat_s=SHORT_HEARTBEAT_S) for index in range(3)]
    for index, node in enumerate(nodes):
        node.until(f"rank {index} of 3 is up")
    nodes[lost].process.kill()
    nodes[1].until("rejoining")
    assert f"error: node {lost} is gone" in nodes[1].output
    nodes[lost].process.wait()
    nodes[lost] = start(1, lost, 3)
    for index, node in enumerate(nodes):
        node.until("is up", 1 if index == lost else 2)
    (tmp_path / "order-a-0").touch()
    for node in nodes:
        node.expect(0)


@pytest.mark.slow
def test_a_replacement_ends_an_attempt_whose_node_is_frozen(start, tmp_path):
    first, frozen = start(1, 0, 2), start(1, 1, 2)
    frozen.until("is up")
    frozen.process.send_signal(signal.SIGSTOP)
    replacement = start(1, 1, 2)
    first.until("node 1 was replaced")
    replacement.until("is up")
    (tmp_path / "order-a-0").touch()
    first.expect(0)
    replacement.expect(0)


@pytest.mark.slow
def test_a_silent_node_0_is_given_up_with_no_noise_from_torch(start, tmp_path):
    frozen, survivor = start(1, 0, 2), start(1, 1, 2, heartbeat_s=SHORT_HEARTBEAT_S)
    survivor.until("is up")
    frozen.process.send_signal(signal.SIGSTOP)
    survivor.until("error: node 0 is gone")
    frozen.process.kill()
    frozen.process.wait()
    replacement = start(1, 0, 2)
    survivor.until("is up", 2)
    (tmp_path / "order-a-0").touch()
    for output in (replacement.expect(0), survivor.expect(0)):
        assert "c10d" not in output
        assert "a line on stderr" in output and "warning: the launcher has" in output


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["node 1 is gone", "rank 1 was killed"])
def test_every_node_names_a_loss_and_not_the_error_that_it_caused(start, tmp_path, cause):
    first, second = start(1, 0, 2, heartbeat_s=SHORT_HEARTBEAT_S), start(1, 1, 2)
    first.until("is up")
    second.until("is up")
    second.process.send_signal(signal.SIGSTOP)  # so that the effect is reported first
    rank = psutil.Process(pid_of(second, 1))
    rank.kill()
    wait_for(lambda: is_gone(rank), "rank 1 to go")
    (tmp_path / "order-0-bug").touch()
    if cause == "rank 1 was killed":
        second.process.send_signal(signal.SIGCONT)
        second.until(cause)
    first.until("rejoining")
    assert first.output.partition("error: ")[2].startswith(cause)


def test_a_mistake_that_node_0_did_not_meet_is_worth_a_retry():
    def start(index):
        with failing_alone(Node(1, 2, index, port=port)):
            raise UsageError("data.path: no such file")

    with socket.create_server(("127.0.0.1", 0)) as node_0:
        port = node_0.getsockname()[1]
        with pytest.raises(JobError, match=r"not on node 0: data\.path"):
            start(1)
        with pytest.raises(UsageError):
            start(0)
    with pytest.raises(UsageError):
        start(1)


def test_one_node_listens_on_loopback_only():
    with listen(Node(nproc=2), 0) as server:
        assert server.getsockname()[0] == "127.0.0.1"


@pytest.mark.slow
def test_waiting_nodes_are_reminded_of_the_missing_one_and_can_be_stopped(start):
    nodes = [start(1, index, 3) for index in range(2)]
    for node in nodes:
        node.until("waiting for node 2\n")
    nodes[1].process.terminate()
    assert "error" not in nodes[1].expect(75)
    nodes[0].until("waiting for nodes 1, 2\n", nodes[0].output.count("nodes 1, 2\n") + 1)


def test_a_port_in_use_is_named(start):
    with socket.create_server(("127.0.0.1", start.port)):
        assert "PET_MASTER_PORT: cannot listen" in start(1, 0, 2).expect(1)


@pytest.mark.slow
def test_only_the_signalled_node_exits(start, tmp_path):
    staying, leaving = start(1, 0, 2), start(1, 1, 2)
    staying.until("is up")
    leaving.until("is up")
    leaving.process.terminate()
    leaving.until("is saving")
    (tmp_path / "order-a-75").touch()
    leaving.expect(75)
    staying.until("rejoining")
    staying.process.terminate()
    assert "error" not in staying.expect(75)


@pytest.mark.slow
def test_a_mistake_ends_every_node(start, tmp_path):
    (tmp_path / "order-1-mistake").touch()
    for node in [start(1, index, 3) for index in range(3)]:
        assert node.expect(2).count("error:") == 1
        assert "on rank 1" in node.output


@pytest.mark.slow
@pytest.mark.parametrize("order", ["1-bug", "0-accuse1"])
def test_only_the_faulty_node_exits_and_the_job_goes_on(start, tmp_path, order):
    (tmp_path / f"order-{order}").touch()
    first, faulty = start(1, 0, 2), start(1, 1, 2)
    assert "node 1 on machine-1 failed 2 times" in faulty.expect(1)
    first.until("rejoining", 2)
    assert first.output.count("at fault: node 1 on machine-1") == 2
    (tmp_path / f"order-{order}").rename(tmp_path / "order-a-0")
    start(1, 1, 2).expect(0)
    first.expect(0)


@pytest.mark.slow
def test_a_fault_of_all_nodes_ends_them_all(start, tmp_path):
    nodes = [start(1, index, 2) for index in range(2)]
    for node in nodes:
        node.until("is up")
    (tmp_path / "order-a-together").touch()
    for node in nodes:
        assert "the job failed 3 times" in node.expect(1)
        assert "at fault" not in node.output


@pytest.mark.parametrize(
    ("events", "exits_at"),
    [
        ([1, 1], 2),
        ([1, 0, 1], 3),
        ([1, "saved", 1, "saved", 1], None),
        ([None, None, None], 3),
        ([None, None, "saved", None, None], None),
        ([0] * 9, None),
        ([0, 2] * 5, 10),
    ],
)
def test_when_node_1_exits(events, exits_at):
    policy = RetryPolicy(1)
    reasons = [policy.reset() if e == "saved" else policy.reason_to_exit(e) for e in events]
    assert next((n for n, reason in enumerate(reasons, 1) if reason), None) == exits_at


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({"YAFSDP_DEVICE": "cuda"}, 0),
        ({"YAFSDP_DEVICE": "cuda", "PET_NPROC_PER_NODE": "8"}, 7),
        ({"PET_NPROC_PER_NODE": "gpu"}, 0),
    ],
)
def test_a_node_without_its_gpus_exits_with_1(monkeypatch, variables, gpus):
    monkeypatch.setattr(os, "environ", variables | {"YAFSDP_MACHINE": "gpu-17"})
    monkeypatch.setattr(hardware, "count_gpus", lambda: gpus)
    with pytest.raises(JobError, match=f"gpu-17 has {gpus} usable GPUs"):
        this_node()


def test_ranks_that_lose_the_launchers_gpus_do_not_take_the_cpu(tmp_path, monkeypatch, capfd):
    (tmp_path / "rank.py").write_text(
        "from yafsdp.launch.process.ranks import run_rank\nrun_rank(print)"
    )
    monkeypatch.setattr(hardware, "count_gpus", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    node = this_node()
    monkeypatch.setattr(hardware, "count_gpus", lambda: 0)
    assert launch("rank", [], node=node) == 1
    assert "does not fall back to the CPU" in capfd.readouterr().err


def test_a_node_whose_rank_cannot_be_killed_exits(tmp_path, monkeypatch):
    (tmp_path / "rank.py").write_text(
        "import os, time\nos._exit(1) if os.environ['RANK'] == '0' else time.sleep(600)"
    )
    spared, kill = [], launcher._Rank.kill
    monkeypatch.setattr(launcher._Rank, "kill", lambda rank: spared.append(rank))
    monkeypatch.setattr(launcher, "REAP_TIMEOUT_S", 0.1)
    monkeypatch.chdir(tmp_path)
    try:
        with pytest.raises(JobError, match=r"rank 1 on .* outlives SIGKILL"):
            launch("rank", [], nproc=2)
    finally:
        kill(spared[1])
        spared[1].process.wait()


@pytest.mark.slow
def test_a_node_says_whom_it_waited_for(start):
    assert f"for node 0 at 127.0.0.1:{start.port}" in start(1, 1, 4, timeout_s=0.1).expect(1)
    assert "for nodes 1, 2, 3" in start(1, 0, 4, timeout_s=0.1).expect(1)


@pytest.mark.slow
def test_strangers_at_the_meeting_place_change_nothing(start, tmp_path):
    first = start(1, 0, 2)

    def health_check():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", start.port)) as s:
            s.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return True

    wait_for(health_check, "node 0 to listen")
    assert "but node 0 runs 2 nodes of 1 ranks" in start(2, 1, 2).expect(1)
    second = start(1, 1, 2)
    first.until("is up")
    assert health_check()
    (tmp_path / "order-a-0").touch()
    assert "error" not in first.expect(0) + second.expect(0)


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"PET_NNODES": "1:4"}, "PET_NNODES"),
        ({"PET_NNODES": "2", "PET_NODE_RANK": "1"}, "PET_MASTER_ADDR"),
        ({"PET_NNODES": "2", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "a"}, "PET_NODE_RANK"),
        ({"PET_NPROC_PER_NODE": "0"}, "PET_NPROC_PER_NODE"),
        ({"YAFSDP_DEVICE": "tpu"}, "YAFSDP_DEVICE"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, variables, named):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(UsageError, match=named):
        this_node()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 96),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "350000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        (
            "5:memory:/box\n4:cpu,cpuacct:/box",
            {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 96),
    ],
)
def test_cores_follow_a_container_limit(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("cores", "ranks", "threads"), [(1, 1, 1), (2, 2, 1), (7, 2, 3)])
def test_ranks_and_threads_follow_the_cores(tmp_path, monkeypatch, capfd, cores, ranks, threads):
    monkeypatch.setattr(hardware, "usable_cores", lambda: cores)
    monkeypatch.setattr(hardware, "count_gpus", lambda: 0)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "order-a-0").touch()
    assert launch("scripted_rank", []) == 0
    assert re.findall(r"(\d+) threads", capfd.readouterr().out) == [str(threads)] * ranks
