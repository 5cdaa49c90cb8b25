"""`yafsdp k8s`: its output, and what it refuses."""

import importlib.metadata
import json
import random
import re
import shlex

import pytest
import yaml

from tests.deploy.support import ROOT, objects, run_k8s
from yafsdp import models
from yafsdp.errors import UsageError
from yafsdp.launch.k8s.cluster import place_on_volumes
from yafsdp.launch.recipe.loading import load_recipe


def render(*arguments):
    """Two nodes of one CPU rank, unless the arguments say otherwise."""
    return run_k8s("demo", "--nodes=2", "--gpus-per-node=0", *arguments)


def pod_of(manifest):
    return objects(manifest)["Job"]["spec"]["template"]["spec"]


def recipe_of(manifest, folder):
    """The recipe as a pod would read it."""
    file = folder / "recipe.yaml"
    file.write_text(objects(manifest)["ConfigMap"]["data"]["recipe.yaml"])
    return load_recipe(file)


def test_the_shipped_manifests_are_the_commands_output():
    lines = re.findall(r"^yafsdp k8s (.*) > (.*)$", (ROOT / "k8s/render.sh").read_text(), re.M)
    for arguments, name in lines:
        result = run_k8s(*shlex.split(arguments))
        assert result.stdout == (ROOT / "k8s" / name).read_text(), "run k8s/render.sh"
        assert result.stderr == ""  # each one fits, and finds its paths
    others = {path.name for path in (ROOT / "k8s").glob("*.yaml")} - {name for _, name in lines}
    assert others == {"mlflow.yaml", "storage.yaml"}
    image = f"image: yafsdp:{importlib.metadata.version('yafsdp')}\n"
    assert image in (ROOT / "k8s/mlflow.yaml").read_text()


def test_the_head_of_the_70b_manifest_lists_what_to_set():
    head = (ROOT / "k8s/llama70b-pretrain.yaml").read_text().partition("apiVersion")[0]
    listed = re.findall(r"^#   (\w+) +\"", head, re.M)
    assert listed == ["image", "storage", "storage", "data", "tokenizer"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--name=My_Run", "--name: Kubernetes would reject 'My_Run'"),
        ("--name=70b", "--name: Kubernetes would reject"),
        ("--name=a.b", "--name: Kubernetes would reject"),
        ("--name=run\n", "--name: Kubernetes would reject"),
        ("--name=", "--name: Kubernetes would reject"),
        ("--name=" + "n" * 62, "longer than 61 characters"),
        ("--namespace=Team", "--namespace"),
        ("--data-claim=my_data", "--data-claim"),
        ("--checkpoint-claim=a..b", "--checkpoint-claim"),
        ("--checkpoint-claim=", "several nodes need a volume"),
        ("--secret=-x", "--secret"),
        ("--queue=" + "q" * 64, "--queue"),
        ("--image=my image", "--image"),
        ("--image=example.com/YaFSDP", "--image"),
        ("--image=https://example.com/yafsdp", "--image"),
        ("--rdma=ib", "--rdma"),
        ("--rdma=rdma/ib=0", "--rdma"),
        ("--rdma=kubernetes.io/ib", "--rdma"),
        ("--memory=64GB", "--memory"),
        ("--memory=64", "--memory"),
        ("--cpus=0", "--cpus"),
        ("--env=NCCL_DEBUG", "NAME=VALUE"),
        ("--env=PET_NNODES=3", "--env"),
        ("--gpu=v100", "--gpu: unknown GPU 'v100'; the known ones are"),
        ("--nodes=0", "--nodes"),
        ("--gpus-per-node=-1", "--gpus-per-node"),
        ("--gpus-per-node=8", "train.global_batch_size: 24 does not split over 16 ranks"),
        ("optim.learning_rate=1", "did you mean optim.lr"),
        ("data.path=[]", "data.path"),
        ("model.name=llama3-7b", "llama3-8b"),
        pytest.param("tracking.experiment=" + "x" * 250_000, "ConfigMap", id="large"),
    ],
)
def test_a_mistake_is_refused_by_name(argument, message):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        render(argument)
    assert isinstance(caught.value, UsageError)


def test_names_leave_room_for_the_last_pods_index_and_a_jobsets_suffixes():
    render("--nodes=12", "--name=" + "n" * 60)
    render("--jobset", "--name=" + "n" * 48)
    for arguments in (["--nodes=12", "--name=" + "n" * 61], ["--jobset", "--name=" + "n" * 49]):
        with pytest.raises(ValueError, match="longer than"):
            render(*arguments)


@pytest.mark.parametrize(
    ("file", "name"), [("My Run_v2.yaml", "my-run-v2"), ("70b.yml", "run-70b"), ("é.yaml", "run")]
)
def test_any_file_name_gives_a_valid_default_name(tmp_path, file, name):
    (tmp_path / file).write_text(load_recipe("demo").to_yaml())
    manifest = run_k8s(tmp_path / file, "--nodes=2", "--gpus-per-node=0").stdout
    assert {item["metadata"]["name"] for item in objects(manifest).values()} == {name}


def test_text_stays_text(tmp_path):
    pieces = ["'", '"', "$(id)", "$$", "`id`", "\n", "\r", "\n---\n", " #", ": ", "\\", "\t", " "]
    pieces += ["\x85", "\u2028", "é", "\U0001f600", "1e3", "y", "null", "{", "&a", "*a", "|", "%"]
    generator = random.Random(0)
    for _ in range(25):
        text = "".join(generator.choices(pieces, k=generator.randint(1, 6)))
        quoted = yaml.safe_dump(text, default_style='"', width=999).strip()
        keys = ["output_dir", "data.path", "data.tokenizer", "tracking.experiment"]
        overrides = [f"{key}={quoted}" for key in keys]
        manifest = render(*overrides, f"--env=NOTE={text}").stdout
        assert [item["kind"] for item in yaml.safe_load_all(manifest)] == [
            "ConfigMap",
            "Service",
            "Job",
        ]
        recipe = recipe_of(manifest, tmp_path)
        assert recipe.tracking.experiment == recipe.data.tokenizer == text
        assert recipe.data.path[0].path == f"/data/{text}"
        (container,) = pod_of(manifest)["containers"]
        assert container["command"] == ["yafsdp", "train", "/etc/yafsdp/recipe.yaml"]
        assert container["env"][-1] == {"name": "NOTE", "value": text.replace("$", "$$")}
    (container,) = pod_of(render("output_dir=$(HOME); id", "--run=doctor").stdout)["containers"]
    assert container["command"] == ["yafsdp", "doctor", "--dir", "/checkpoints/$$(HOME); id"]


def test_relative_paths_land_on_the_volumes_and_nothing_else_changes(tmp_path):
    sources = json.dumps([{"path": "./web/*.jsonl", "weight": 3}, {"path": "/data/b", "weight": 1}])
    changes = ["model.config={rms_norm_eps: 1e-6}", "lora={}", "sharding.memory_budget=1GiB"]
    result = render(f"data.path={sources}", "data.eval_path=e", "data.cache_dir=c", *changes)
    placed = [
        f"data.path={sources.replace('./', '/data/')}",
        "data.eval_path=/data/e",
        "data.cache_dir=/checkpoints/c",
        "output_dir=/checkpoints/runs/demo",
    ]
    assert recipe_of(result.stdout, tmp_path) == load_recipe("demo", [*placed, *changes])
    assert result.stderr == ""


@pytest.mark.parametrize(
    "arguments",
    [
        ["data.path=/home/me/corpus"],
        ["data.path=~/corpus"],
        ["data.path=../corpus"],
        ["data.path=corpus", "--data-claim="],
        ["data.tokenizer=./tokenizer"],
        ["output_dir=/data/run"],
    ],
)
def test_a_path_that_the_pods_cannot_reach_draws_a_warning(arguments):
    (warning,) = render(*arguments).stderr.splitlines()
    assert warning.startswith(f"warning: {arguments[0].partition('=')[0]}: ")


def test_rdma_adds_the_resource_and_the_one_capability_that_it_needs():
    (container,) = pod_of(render("--rdma=rdma/ib=4").stdout)["containers"]
    assert container["resources"]["limits"] == {"rdma/ib": 4}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}


def test_prepare_takes_one_pod_and_no_gpu_but_the_same_recipe():
    common = ["demo", "--nodes=3", "--gpus-per-node=8"]
    prepare, train = (run_k8s(*common, f"--run={run}").stdout for run in ("prepare", "train"))
    assert objects(prepare)["Job"]["spec"]["completions"] == 1
    assert "limits" not in pod_of(prepare)["containers"][0]["resources"]
    assert objects(prepare)["ConfigMap"]["data"] == objects(train)["ConfigMap"]["data"]
    assert objects(prepare)["Job"]["metadata"]["name"] == "demo-prepare"


def test_a_recipe_that_will_not_fit_is_rendered_with_a_warning():
    result = run_k8s("llama3-70b-pretrain", "--nodes=1")
    assert "Job" in objects(result.stdout)
    assert re.match(r"warning: .*fit", result.stderr)


def memory_of(*arguments):
    result = run_k8s(*arguments, "--nodes=1")
    return pod_of(result.stdout)["containers"][0]["resources"]["requests"]["memory"], result.stderr


def test_pods_request_the_plans_host_memory():
    offload = ["llama3-70b-pretrain", "sharding.offload=true"]
    memory, warnings = memory_of(*offload)
    assert int(memory.removesuffix("Gi")) == pytest.approx(2134 + 8 * 4, abs=8) and not warnings
    assert memory_of(*offload, "--run=doctor")[0] == memory_of("demo")[0] == "128Gi"
    assert memory_of(*offload, "--run=prepare")[0] == "16Gi"
    assert memory_of(*offload, "--memory=2.2Ti") == ("2.2Ti", "")
    memory, warnings = memory_of(*offload, "--memory=2.2T")
    assert memory == "2.2T" and re.match(r"warning: --memory: .* has 2,048\.9 GiB", warnings)


def test_offload_of_a_model_that_cannot_be_planned_asks_for_its_memory():
    unknown = ["demo", "model.path=/data/only-in-the-cluster", "sharding.offload=true"]
    assert memory_of(*unknown)[1].startswith("warning: --memory: model.path cannot be read")
    assert memory_of(*unknown, "--memory=1Ti") == ("1Ti", "")


def test_a_model_whose_shape_is_known_without_the_hub_is_checked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(models.preset("demo").hf_config))
    for path in (tmp_path, "meta-llama/Meta-Llama-3-8B"):
        with pytest.raises(ValueError, match=r"lora\.targets: .*query"):
            render(f"model.path={path}", "lora.targets=query")
    assert render("model.path=/data/only-in-the-cluster", "lora.targets=query").stderr == ""


def test_a_password_that_would_stand_in_the_config_map_draws_a_warning():
    (warning,) = render("tracking.uri=http://me:hunter2@mlflow:5000").stderr.splitlines()
    assert warning.startswith("warning: tracking.uri: ") and "hunter2" not in warning
    assert render("tracking.uri=http://mlflow:5000").stderr == ""


@pytest.mark.slow
def test_the_jobset_has_only_fields_and_types_of_jobsets_schema():
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    rendered = objects(render("--jobset", "--queue=team-a", "--gpus-per-node=1").stdout)
    assert set(rendered) == {"ConfigMap", "JobSet"}  # the controller makes the Service
    jobset = rendered["JobSet"]
    # The models check types and drop unknown fields, so only a valid object comes back whole.
    assert JobsetV1alpha2JobSet.from_dict(jobset).to_dict() == jobset
    assert jobset["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team-a"
    assert jobset["spec"]["suspend"] is True


def test_checkpoint_dir_lands_on_the_volume_and_a_hub_data_set_keeps_its_name():
    keys = ["checkpoint.dir=ck", "data.path=[{path: org/set, split: train}, org/set]"]
    recipe = place_on_volumes(load_recipe("demo", keys))
    assert recipe.checkpoint.dir == "/checkpoints/ck"
    assert [source.path for source in recipe.data.path] == ["org/set", "/data/org/set"]
