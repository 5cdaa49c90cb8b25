"""Runs a rendered two-node manifest as two local processes, with a stand-in for the kubelet."""

import json
import os
import re
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.deploy.support import objects, run_k8s
from tests.launch.processes import wait_for
from tests.ports import free_port
from yafsdp.launch.recipe.loading import load_recipe
from yafsdp.launch.run.corpora import prepare_corpora

pytestmark = pytest.mark.slow

STEPS = 200  # enough that the run cannot end before the test has stopped a pod
SMALL = [
    "model.config={num_hidden_layers: 1}",
    "data.path=corpus.jsonl",
    "data.seq_len=32",
    f"train.steps={STEPS}",
    "train.global_batch_size=4",
    "train.log_every=1",
    "checkpoint.every=10",
    "tracking.enabled=false",
]


class Pods:
    """Only two things differ from a cluster: the volumes' paths, and node 0's address."""

    def __init__(self, folder, *arguments):
        manifest = objects(
            run_k8s("demo", *SMALL, *arguments, "--nodes=2", "--gpus-per-node=0").stdout
        )
        (self._container,) = manifest["Job"]["spec"]["template"]["spec"]["containers"]
        self._folder, self._started = folder, []
        self._port = free_port()
        for mount in self._container["volumeMounts"]:
            (folder / mount["mountPath"][1:]).mkdir(parents=True)
        for name, text in manifest["ConfigMap"]["data"].items():
            (folder / "etc/yafsdp" / name).write_text(self._local(text))
        rows = (json.dumps({"text": f"{n} squared is {n * n}."}) for n in range(500))
        (folder / "data/corpus.jsonl").write_text("\n".join(rows))

    def _local(self, text):
        return re.sub(r"(?<!\S)(?=/(data|checkpoints|etc/yafsdp)\b)", str(self._folder), text)

    def start(self, index):
        fields = {
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
            "spec.nodeName": f"machine-{index}",
        }
        variables = {"JOB_COMPLETION_INDEX": str(index)}
        for variable in self._container["env"]:
            if source := variable.get("valueFrom"):
                variables[variable["name"]] = fields[source["fieldRef"]["fieldPath"]]
            else:
                variables[variable["name"]] = self._local(variable["value"])
        variables |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(self._port)}
        image = {"PATH": sysconfig.get_path("scripts"), "HOME": f"{self._folder}/home/yafsdp"}
        host = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        image["PATH"] += os.pathsep + os.defpath
        with (self._folder / f"{index}.log").open("a") as log:
            process = subprocess.Popen(
                list(map(self._local, self._container["command"])),
                cwd=self._local(self._container["workingDir"]),
                env=image | host | variables,
                stdout=log,
                stderr=log,
            )
        self._started.append(process)
        return process

    def log(self, index):
        return (self._folder / f"{index}.log").read_text()

    def losses(self):
        file = self._folder / "checkpoints/runs/demo/metrics.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [(row["step"], row["loss"]) for row in map(json.loads, lines)]

    def wait_for_step(self, step, nodes):
        def reached():
            assert all(node.poll() is None for node in nodes), self.log(0) + self.log(1)
            return len(self.losses()) >= step

        wait_for(reached, f"step {step}")

    def finish(self, nodes):
        assert [node.wait(300) for node in nodes] == [0, 0], self.log(0) + self.log(1)

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()


@pytest.fixture
def pods(tmp_path):
    made = []

    def make(*arguments):
        made.append(Pods(tmp_path / str(len(made)), *arguments))
        return made[-1]

    yield make
    for job in made:
        job.close()


def test_a_run_outlives_a_killed_pod_and_an_evicted_one(pods):
    unbroken = pods()
    unbroken.finish([unbroken.start(0), unbroken.start(1)])
    assert [step for step, _ in unbroken.losses()] == list(range(1, STEPS + 1))
    assert "slowest rank" in unbroken.log(0)  # the brief doctor

    job = pods()
    nodes = [job.start(0), job.start(1)]
    for index, step, number, code in [(0, 15, signal.SIGKILL, -9), (1, 45, signal.SIGTERM, 75)]:
        job.wait_for_step(step, nodes)
        nodes[index].send_signal(number)
        assert nodes[index].wait(120) == code
        nodes[index] = job.start(index)  # as in a Job, the other pod stays
    job.finish(nodes)
    assert job.losses() == unbroken.losses()

    # A pod that is replaced after the last step has no peer left to wait for.
    assert job.start(1).wait(120) == 0


def test_a_node_whose_peer_never_comes_names_it_and_does_not_fail_the_job(pods):
    job = pods("train.join_timeout_s=0.5")
    assert job.start(0).wait(120) == 1
    assert "waited 0.5 s for node 1" in job.log(0)


def test_the_pods_of_a_prepare_job_leave_training_nothing_to_tokenize(pods, tmp_path):
    job = pods("--run=prepare")
    job.finish([job.start(0), job.start(1)])
    recipe = load_recipe(tmp_path / "0/etc/yafsdp/recipe.yaml")

    def token_files():
        return {file: file.stat().st_mtime_ns for file in Path(recipe.output_dir).rglob("*.bin")}

    prepared = token_files()
    prepare_corpora(recipe, vocab_size=2**16, progress=False)
    assert prepared and token_files() == prepared


def test_the_doctor_runs_across_nodes(pods):
    job = pods("--run=doctor")
    job.finish([job.start(0), job.start(1)])
    assert re.search(r"ok +all-reduce .* on 2 x 1 ranks", job.log(0))
