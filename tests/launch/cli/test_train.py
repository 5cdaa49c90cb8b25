"""`yafsdp train` as a user runs it: real processes, signals and MLflow."""

import contextlib
import importlib.metadata
import json
import os
import pty
import signal
import subprocess
import sys
import urllib.request

import pytest

from tests.launch.processes import YAFSDP, Command, is_gone, wait_for
from tests.ports import free_port
from tests.training.runs import metrics, small_overrides, small_recipe, train
from tests.training.test_tracking import only_run
from yafsdp.checkpoint import peek
from yafsdp.launch import cli
from yafsdp.launch.cli import train as train_command
from yafsdp.training import tracking

SYSTEM_METRICS = {
    "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING": "true",
    "MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL": "0.5",
}


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name, value in tracking.MLFLOW_DEFAULTS.items():
        monkeypatch.setenv(name, value)


def small_run(folder, *overrides, launcher=YAFSDP, log="train.log", **variables):
    argv = ["train", "demo", "model.name=tiny", *small_overrides(folder), *overrides]
    return Command([*launcher, *argv], folder / log, **variables)


def logged(run_dir, name="loss"):
    lines = (run_dir / "metrics.jsonl").read_text().split("\n")[:-1]
    return [(row["step"], row[name]) for row in map(json.loads, lines)]


@pytest.mark.slow
def test_the_demo_learns_survives_a_signal_and_is_read_back_from_mlflow(tmp_path):
    argv = [*YAFSDP, "train", "demo", "train.steps=30", "optim.decay_steps=100", "--nproc", 2]
    (tmp_path / "tokenize.py").write_text("raise SystemExit('a file of the user was imported')")
    with Command(argv, tmp_path / "first.log") as first:
        first.until("step 1/30")
        family = first.children()
        os.killpg(first.process.pid, signal.SIGINT)
        assert "run the same command to resume" in first.expect(75)
    assert len(family) >= 2 and all(map(is_gone, family))
    with Command(argv, tmp_path / "second.log", **SYSTEM_METRICS) as second:
        output = second.expect(0)
    assert "resuming from step" in output
    assert "warning" not in (first.output + output).lower() and "\x1b" not in output

    losses = logged(tmp_path / "runs/demo")
    assert [step for step, _ in losses] == [1, 5, 10, 15, 20, 25, 30]
    assert losses[-1][1] < 0.85 * losses[0][1]
    run, history = only_run(output.partition("--backend-store-uri ")[2].split()[0])
    assert (run.info.status, history("loss")) == ("FINISHED", losses)
    assert {"lr", "grad_norm", "tokens_per_s", "peak_memory_bytes"} <= set(run.data.metrics)
    assert (run.data.params["optim.lr"], run.data.params["ranks"]) == ("0.003", "2")
    assert "version.torch" in run.data.params
    (artifact,) = (tmp_path / "runs/demo/mlartifacts").rglob("*.yaml")
    assert artifact.read_text() == (tmp_path / "runs/demo/resolved-recipe.yaml").read_text()
    assert "system/cpu_utilization_percentage" in run.data.metrics
    (given,) = run.inputs.dataset_inputs
    assert (given.dataset.name, given.tags[0].value) == ("builtin:python-stdlib", "training")


def run_here(monkeypatch, capsys, *argv):
    """The command in this process, for cases in which no rank may start."""
    monkeypatch.setattr(sys, "argv", ["yafsdp", *map(str, argv)])
    monkeypatch.setattr(
        "yafsdp.launch.process.launcher.launch", lambda *_, **__: pytest.fail("launched")
    )
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli, "show_warnings", lambda: None)
    capsys.readouterr()
    with pytest.raises(SystemExit) as ending:
        cli.main()
    return ending.value.code, capsys.readouterr()


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("trian.steps=1", "did you mean train?"),
        ("optim.lr=fast", "optim.lr"),
        ("model.name=llama3-9b", "llama3-8b"),
        ("model.path=./nowhere", "model.path"),
        ("model.attention=quick", "model.attention"),
        ("lora.targets=qproj", "lora.targets"),
        ("data.path=absent.jsonl", "absent.jsonl"),
        ("data.path=empty.txt", "empty.txt"),
        ("data.path=[]", "data.path"),
        ("data.eval_path=absent.jsonl", "data.eval_path"),
        ("train.global_batch_size=5", "train.global_batch_size"),
        ("output_dir=empty.txt", "empty.txt"),
        ("output_dir=s3://bucket/run", "checkpoint.dir"),
        ("checkpoint.dir=run/checkpoints/new", "choose a folder outside"),
        ("checkpoint.keep_best=true", "needs held-out data"),
        ("checkpoint.resume_from=3", "no checkpoint of step 3"),
        ("train={steps: 3, epochs: 1}", "train.steps or train.epochs"),
    ],
)
def test_a_mistake_exits_2_before_any_rank_starts(tmp_path, monkeypatch, capsys, mistake, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    argv = ["train", "demo", *small_overrides(tmp_path), mistake, "--nproc", 2]
    code, output = run_here(monkeypatch, capsys, *argv)
    assert code == 2
    assert output.err.count("error: ") == 1 and named in output.err.partition("error: ")[2]


def test_a_finished_run_starts_no_rank(ranks, tmp_path, monkeypatch, capsys, caplog):
    train(ranks, 2, small_recipe(tmp_path))
    argv = ["train", "demo", "model.name=tiny", *small_overrides(tmp_path), "--nproc", 2]
    code, output = run_here(monkeypatch, capsys, *argv)
    assert code == 0 and "raise train.steps" in output.out and not caplog.text
    assert run_here(monkeypatch, capsys, *argv, "optim.lr=0.5")[0] == 0
    assert "optim.lr was 0.01 and is now 0.5" in caplog.text


def test_a_signal_after_a_failure_does_not_change_the_exit_code(tmp_path, monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr("yafsdp.launch.process.launcher.launch", lambda *_, **__: 1)
    assert train_command._run(small_recipe(tmp_path), 1, as_rank=False) == 1
    with pytest.raises(SystemExit, match=r"^1$"):
        handlers[signal.SIGINT]()


def test_nproc_is_refused_if_torchrun_started_other_ranks(monkeypatch, capsys):
    for name, value in {"LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    code, output = run_here(monkeypatch, capsys, "train", "demo", "--nproc", 4)
    assert code == 2 and "--nproc-per-node" in output.err


def test_the_version(monkeypatch, capsys):
    code, output = run_here(monkeypatch, capsys, "--version")
    assert (code, output.out) == (0, f"yafsdp {importlib.metadata.version('yafsdp')}\n")


def test_no_file_of_a_run_holds_a_password(ranks, tmp_path, capsys):
    recipe = small_recipe(tmp_path, "tracking.uri=postgresql://me:hun/ter2@db/x?password=ter2")
    output = train(ranks, 2, recipe)[1] + "".join(capsys.readouterr())
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert "ter2" not in output and not any(b"ter2" in path.read_bytes() for path in files)
    assert "postgresql://***@db" in (tmp_path / "run/resolved-recipe.yaml").read_text()


@pytest.mark.slow
def test_ctrl_c_saves_although_it_also_ends_the_reader_of_the_output(tmp_path):
    argv = [*YAFSDP, "train", "demo", "model.name=tiny", *small_overrides(tmp_path)]
    argv += ["train.steps=1e6", "checkpoint.every=0", "--nproc", "2"]
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(argv, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, **pipe) as process:
        assert any(line.startswith(b"step 2/") for line in process.stdout)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 75
    assert peek(tmp_path / "run/checkpoints").step == logged(tmp_path / "run")[-1][0]


@pytest.mark.slow
def test_two_nodes_of_two_ranks_reduce_in_two_hops_with_the_losses_of_one_rank(ranks, tmp_path):
    keys = ["train.precision=bf16", "train.global_batch_size=8", "train.micro_batch_size=1"]
    twin = small_recipe(tmp_path, *keys, name="twin")
    train(ranks, 1, twin)
    job = {"PET_NNODES": 2, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}
    keys += ["sharding.reduce=two_hop", "--nproc", "2"]
    with (
        small_run(tmp_path, *keys, PET_NODE_RANK=0, **job) as first,
        small_run(tmp_path, *keys, log="second.log", PET_NODE_RANK=1, **job) as second,
    ):
        first.expect(0)
        second.expect(0)
    expected = dict(metrics(twin, "step", "loss"))
    assert dict(logged(tmp_path / "run")) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_under_torchrun_and_with_a_bar_on_a_terminal(ranks, tmp_path):
    twin = small_recipe(tmp_path, name="twin")
    train(ranks, 2, twin)
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--no-python"]
    with small_run(tmp_path, "train.steps=3", launcher=[*torchrun, *YAFSDP]) as command:
        assert command.expect(0).count("step 3/3") == 1

    ours, terminal = pty.openpty()
    argv = [*YAFSDP, "train", "demo", "model.name=tiny", *small_overrides(tmp_path), "--nproc", "2"]
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(argv, stdout=terminal, env=variables) as process:
        os.close(terminal)
        screen = b""
        with open(ours, "rb", 0) as reader, contextlib.suppress(OSError):
            while chunk := reader.read(4096):
                screen += chunk
    assert process.returncode == 0
    assert all(part in screen.decode() for part in ("6/6", "━", "loss", "tokens/s"))
    assert b"step 6/6" not in screen
    assert dict(logged(tmp_path / "run")) == pytest.approx(dict(metrics(twin, "step", "loss")))


@pytest.mark.slow
def test_generate_says_the_same_on_two_ranks(ranks, tmp_path, monkeypatch, capsys):
    train(ranks, 2, small_recipe(tmp_path, "train.steps=40", "optim.schedule=constant"))
    argv = ["generate", tmp_path / "run", "--prompt", "7 and", "--prompt", " ma"]
    argv += ["--max-new-tokens", 8]
    code, alone = run_here(monkeypatch, capsys, *argv)
    assert code == 0 and alone.out.split("\n\n")[1].startswith("ke ")
    with Command([*YAFSDP, *argv, "--nproc", 2], tmp_path / "generate.log") as command:
        assert command.expect(0) == alone.out


@pytest.mark.slow
def test_a_hung_rank_ends_the_job(tmp_path):
    endless = ["train={steps: 1e6, timeout_s: 8}", "checkpoint.every=0"]
    with small_run(tmp_path, *endless, "--nproc", 2) as command:
        command.until("step 2/")
        family = command.children()
        family[1].suspend()
        output = command.expect(1)
    assert output.count("error: ") == 1 and "train.timeout_s" in output
    assert "no answer from rank 1 on" in output
    assert "Timed out" not in output  # The watchdog came before the group's own timeout.
    assert list(tmp_path.glob("run/flight-recorder/*/gloo_0"))
    assert all(map(is_gone, family))


@contextlib.contextmanager
def mlflow_server(folder, port):
    argv = [sys.executable, "-P", "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port]
    argv += ["--workers", 1, "--backend-store-uri", f"sqlite:///{folder}/server.db"]
    quiet = tracking.MLFLOW_DEFAULTS | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with Command(argv, folder / "server.log", **quiet) as server:

        def healthy():
            assert server.process.poll() is None, server.output
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).read()

        wait_for(healthy, "the MLflow server")
        yield


@pytest.mark.slow
def test_no_metric_is_lost_when_the_server_restarts(tmp_path):
    from mlflow import MlflowClient

    port, run_dir = free_port(), tmp_path / "run"
    uri = f"http://127.0.0.1:{port}"
    overrides = ["train={steps: 1e6, log_every: 20}", f"tracking={{enabled: true, uri: '{uri}'}}"]

    def arrived(count):
        experiment = MlflowClient(uri).get_experiment_by_name("yafsdp")
        runs = experiment and MlflowClient(uri).search_runs([experiment.experiment_id])
        return runs and len(only_run(uri)[1]("loss")) >= count

    with contextlib.ExitStack() as stack:
        with mlflow_server(tmp_path, port):
            command = stack.enter_context(small_run(tmp_path, *overrides, "--nproc", 1))
            wait_for(lambda: arrived(2), "the first metrics")
        command.until("is not taking metrics")
        before = len(logged(run_dir))
        wait_for(lambda: len(logged(run_dir)) > before + 2, "steps without a server")
        with mlflow_server(tmp_path, port):
            wait_for(lambda: arrived(before + 3), "the backlog")
            command.process.terminate()
            command.expect(75)
            history = only_run(uri)[1]
            for name in ("loss", "grad_norm"):
                assert history(name) == logged(run_dir, name)
