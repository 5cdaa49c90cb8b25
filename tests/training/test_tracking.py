"""Tests the tracker against real MLflow stores and servers, all on loopback."""

import contextlib
import http.server
import json
import math
import socket
import threading

import pytest

from tests.launch.processes import wait_for
from tests.ports import free_port
from yafsdp.training import tracking
from yafsdp.training.metrics import METRICS_FILE, MetricsFile, RowFollower
from yafsdp.training.tracking import Tracker, local_uri


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name, value in tracking.MLFLOW_DEFAULTS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tracking, "POLL_S", 0.05)
    monkeypatch.setattr(tracking, "RETRY_S", 0.2)


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(tracking.logger, "warning", lambda form, text: said.append(form % text))
    return said


def only_run(uri, experiment="yafsdp"):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

    def history(name):
        points = client.get_metric_history(run.info.run_id, name)
        return [(p.step, p.value) for p in sorted(points, key=lambda p: (p.step, p.timestamp))]

    return run, history


def log(folder, after, losses, time=1):
    metrics = MetricsFile(folder, after)
    for step, loss in enumerate(losses, after + 1):
        metrics.append({"step": step, "loss": loss, "lr": 0.5, "time": time})


def test_rows_past_a_checkpoint_and_a_torn_row_are_dropped(tmp_path):
    log(tmp_path, 0, [3.0, math.nan, 1.0])
    path = tmp_path / "metrics.jsonl"
    with path.open("a") as file:
        file.write('{"step": 4, "lo')
    log(tmp_path, 4, [])
    log(tmp_path, 2, [5.0])
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(row["step"], row["loss"]) for row in rows] == [(1, 3.0), (2, None), (3, 5.0)]


def test_a_resumed_run_is_one_run_with_each_step_once(tmp_path, warnings):
    folder = tmp_path / "it's 50%20?"
    folder.mkdir()
    uri, losses = local_uri(folder), [float(step) for step in range(1, 701)]
    first = Tracker(folder, uri, "yafsdp", {"train.steps": 700, "uri": "db://me:secret@host/x"})
    first.start()
    log(folder, 0, losses)
    first.close("KILLED")
    assert only_run(uri)[0].info.status == "KILLED"

    second = Tracker(folder, uri, "yafsdp", {"train.steps": 702})
    assert second.delivered
    second.start()
    wait_for(lambda: (last := second._rows._last_row) and last[1]["step"] == 700, "the last row")
    log(folder, 697, [698.0001, 699.0, 0.25, 701.0, math.inf], time=2)  # step 700 has another loss
    second.close("FINISHED")

    run, history = only_run(uri)
    assert history("loss")[:-1] == [*enumerate(losses, 1), (700, 0.25), (701, 701.0)]
    assert math.isnan(history("loss")[-1][1])
    assert run.data.params == {"train.steps": "700", "uri": "db://***@host/x"}
    assert run.data.tags["resumed.train.steps"] == "702"
    assert (run.info.status, run.info.run_name, warnings) == ("FINISHED", folder.name, [])
    assert sorted(path.name for path in folder.iterdir()) == [
        "metrics.jsonl",
        "mlflow.db",
        "tracking.json",
    ]


def test_rows_that_a_resume_rewrites_while_they_are_sent_are_read_again(tmp_path):
    log(tmp_path, 0, [1.0, 2.0, 3.0])
    follower = RowFollower(tmp_path / METRICS_FILE)
    rows = follower.new_rows()
    losses = [next(rows)["loss"]]
    log(tmp_path, 2, [0.5, 4.0])
    losses += [row["loss"] for row in (*rows, *follower.new_rows())]
    assert losses == [1.0, 2.0, 3.0, 1.0, 2.0, 0.5, 4.0]
    log(tmp_path, 4, [5.0])
    assert [row["loss"] for row in (*follower.new_rows(), *follower.new_rows())] == [5.0]


@contextlib.contextmanager
def broken_server(fault):
    if fault == "refuses":
        yield free_port()
    elif fault == "stalls":
        with socket.create_server(("127.0.0.1", 0)) as silent:
            yield silent.getsockname()[1]
    else:

        class Failing(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_error(500)

        with http.server.HTTPServer(("127.0.0.1", 0), Failing) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield server.server_port
            server.shutdown()


@pytest.mark.parametrize("fault", ["refuses", "stalls", "returns 500"])
def test_a_broken_server_costs_one_warning(tmp_path, monkeypatch, warnings, fault):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with broken_server(fault) as port:
        tracker = Tracker(tmp_path, f"http://me:secret@127.0.0.1:{port}", "yafsdp", {})
        tracker.start()
        log(tmp_path, 0, [2.0, 1.0])
        wait_for(lambda: warnings, "a warning")
        tracker.close("FINISHED")
    (warning,) = warnings
    assert "metrics.jsonl" in warning
    assert "secret" not in warning + tracker.hint() + (tmp_path / "tracking.json").read_text()
    assert not tracker.delivered
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2
