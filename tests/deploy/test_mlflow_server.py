"""The MLflow server's command, as Kubernetes and Compose would start it, on a loopback port."""

import http.client
import json
import sysconfig
from pathlib import Path

import pytest
import yaml

from tests.deploy.support import ROOT, objects
from tests.launch.processes import Command, wait_for
from tests.ports import free_port

pytestmark = pytest.mark.slow


def in_kubernetes():
    server = objects((ROOT / "k8s/mlflow.yaml").read_text())["StatefulSet"]
    (container,) = server["spec"]["template"]["spec"]["containers"]
    variables = {item["name"]: item.get("value", "team") for item in container["env"]}
    return [word.replace("$(NAMESPACE)", "team") for word in container["command"]], variables


def in_compose():
    service = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["mlflow"]
    return service["entrypoint"][2:] + service["command"], service["environment"]


def test_the_server_stores_on_its_volume_and_answers_to_the_names_in_the_docs(tmp_path):
    (program, *words), variables = in_kubernetes()
    port = free_port()
    local = {"--host=0.0.0.0": "--host=127.0.0.1", "--port=5000": f"--port={port}"}
    assert set(local) < set(words)
    argv = [Path(sysconfig.get_path("scripts")) / program, *(local.get(w, w) for w in words)]

    def status(host):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        headers = {"Host": host, "Content-Type": "application/json"}
        try:
            path, body = "/api/2.0/mlflow/experiments/create", json.dumps({"name": host})
            connection.request("POST", path, body, headers)
            return connection.getresponse().status
        except ConnectionRefusedError:
            assert server.process.poll() is None, server.output
            return None
        finally:
            connection.close()

    with Command(argv, tmp_path / "log", **variables) as server:
        assert wait_for(lambda: status("mlflow:5000"), "the server") == 200
        for host in ("mlflow.team:5000", "mlflow.team.svc.cluster.local:5000", "localhost:5000"):
            assert status(host) == 200
        assert status("example.com") == 403
    assert b"mlflow.team:5000" in b"".join(map(Path.read_bytes, tmp_path.glob("mlflow.db*")))


def test_compose_starts_the_same_server_under_fewer_names():
    (words, variables), (ours, our_variables) = in_kubernetes(), in_compose()

    def without_cluster_names(word):
        return ",".join(part for part in word.split(",") if not part.startswith("mlflow.team"))

    assert ours == list(map(without_cluster_names, words))
    assert our_variables | {"NAMESPACE": "team"} == variables
