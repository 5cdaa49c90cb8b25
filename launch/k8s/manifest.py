"""Renders the Kubernetes objects that run a recipe. Nothing here talks to a cluster."""

import json
import re
from typing import Any

import yaml

from yafsdp.errors import EXIT_RESUME, EXIT_USAGE, UsageError
from yafsdp.launch.k8s.cluster import CHECKPOINTS, DATA, REPLICATED_JOB, Cluster, Program
from yafsdp.launch.recipe.schema import Recipe

RECIPE_FOLDER = "/etc/yafsdp"
PORT = 29500
GRACE_PERIOD_S = 600
RETRIES = 10
# `kubectl apply` keeps a copy of each object in an annotation, and those hold 256 KiB.
MAX_RECIPE_BYTES = 250_000

_CONTAINER = "yafsdp"
_USER_ID = 1000  # The user that docker/Dockerfile creates.
_GPU = "nvidia.com/gpu"

Object = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads more bare words as numbers or booleans than PyYAML does: 1e3, 0o7, y.
        ambiguous = re.fullmatch(r"[yYnN]|[-+.]*\d[-+.\w]*", data)
        style = "|" if "\n" in data else '"' if ambiguous else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(str, _Dumper.represent_str)


def render(recipe: Recipe, cluster: Cluster) -> str:
    """Returns one YAML file for `kubectl apply`. The recipe's paths are those inside the pods."""
    objects = [_config_map(recipe, cluster)]
    if cluster.jobset:
        objects.append(_jobset(recipe, cluster))
    else:
        objects += [_service(cluster)] if cluster.nodes > 1 else []
        objects.append(_workload("batch/v1", "Job", cluster, _job_spec(recipe, cluster)))
    return _header_comment(recipe, cluster) + _dump(*objects)


def _dump(*documents: Object) -> str:
    # Without allow_unicode the text is ASCII, so no parser can see a line break that we did not.
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1_000)


def _header_comment(recipe: Recipe, cluster: Cluster) -> str:
    """The comment that lists what a user must set."""
    target = "the compare target of " if cluster.program is Program.COMPARE else ""
    rows = [("image", cluster.image, f"{target}docker/Dockerfile, pushed to your registry")]
    if cluster.checkpoint_claim:
        mode = "ReadWriteMany claim" if cluster.nodes > 1 else "claim"
        rows.append(("storage", cluster.checkpoint_claim, f"a {mode}, mounted at {CHECKPOINTS}"))
    if cluster.data_claim:
        rows.append(("storage", cluster.data_claim, f"the claim with your data, mounted at {DATA}"))
    if cluster.data_claim and cluster.program in (Program.TRAIN, Program.PREPARE):
        rows += [("data", source.path, "data.path below") for source in recipe.data.path[:1]]
        origin = f"a hub id, or a folder under {DATA}"
        if recipe.model.path:
            rows.append(("model", recipe.model.path, f"model.path below: {origin}"))
        if recipe.data.tokenizer or not recipe.model.path:
            rows.append(
                ("tokenizer", recipe.data.tokenizer or "bytes", f"data.tokenizer below: {origin}")
            )
    lines = [
        f"Rendered by `yafsdp k8s`: {cluster.program} on {cluster.nodes} x "
        f"{cluster.gpus_per_node} GPUs. Set these, then `kubectl apply -f` this file:",
        # Values are written as JSON, so that a line break in one cannot end the comment.
        *(f"  {what:<10} {json.dumps(value):<32} {meaning}" for what, value, meaning in rows),
    ]
    if cluster.checkpoint_claim or cluster.data_claim:
        lines.append("The claims must exist; k8s/storage.yaml creates such a pair.")
    if cluster.secret:
        lines += [
            "A gated model or tokenizer needs a token:",
            f"  kubectl create secret generic {cluster.secret} --from-literal=HF_TOKEN=...",
        ]
    return "".join(f"# {line}\n" for line in lines)


def _labels(cluster: Cluster) -> dict[str, str]:
    return {"app.kubernetes.io/name": "yafsdp", "app.kubernetes.io/instance": cluster.name}


def _object(api_version: str, kind: str, cluster: Cluster, **body: Any) -> Object:
    namespace = {"namespace": cluster.namespace} if cluster.namespace else {}
    metadata = {"name": cluster.name, **namespace, "labels": _labels(cluster)}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def _config_map(recipe: Recipe, cluster: Cluster) -> Object:
    text = _dump(recipe.model_dump(mode="json", exclude_unset=True))
    if len(json.dumps(text)) > MAX_RECIPE_BYTES:
        raise UsageError(
            f"the recipe is over the {MAX_RECIPE_BYTES:,} bytes that fit in a ConfigMap; "
            "name data by folder or glob, not file by file"
        )
    return _object("v1", "ConfigMap", cluster, data={"recipe.yaml": text})


def _service(cluster: Cluster) -> Object:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": _labels(cluster),
        "ports": [{"name": "rendezvous", "port": PORT}],
    }
    return _object("v1", "Service", cluster, spec=spec)


def _workload(api_version: str, kind: str, cluster: Cluster, spec: Object) -> Object:
    workload = _object(api_version, kind, cluster, spec=spec)
    if cluster.queue:
        workload["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = cluster.queue
        workload["spec"] = {"suspend": True, **spec}
    return workload


def _retries(cluster: Cluster) -> int:
    """Only training survives the loss of a pod; in other programs, the peers would wait in vain."""
    return RETRIES if cluster.program is Program.TRAIN else 0


def _jobset(recipe: Recipe, cluster: Cluster) -> Object:
    # A crash fails the Job, and so restarts every pod; the Job's own policy still handles the rest.
    job = _job_spec(recipe, cluster) | {"backoffLimit": 0}
    spec = {
        "network": {
            "enableDNSHostnames": True,
            "subdomain": cluster.name,
            "publishNotReadyAddresses": True,
        },
        "failurePolicy": {
            "maxRestarts": _retries(cluster),
            "rules": [
                {
                    "name": "mistake",
                    "action": "FailJobSet",
                    "onJobFailureReasons": ["PodFailurePolicy"],
                }
            ],
        },
        "replicatedJobs": [{"name": REPLICATED_JOB, "replicas": 1, "template": {"spec": job}}],
    }
    return _workload("jobset.x-k8s.io/v1alpha2", "JobSet", cluster, spec)


def _job_spec(recipe: Recipe, cluster: Cluster) -> Object:
    def on_exit(action: str, code: int) -> Object:
        codes = {"containerName": _CONTAINER, "operator": "In", "values": [code]}
        return {"action": action, "onExitCodes": codes}

    rules = [on_exit("FailJob", EXIT_USAGE)]
    if cluster.program in (Program.TRAIN, Program.PREPARE):
        # The first rule that matches wins, so an evicted pod is spared whatever its exit code.
        disrupted = [{"type": "DisruptionTarget", "status": "True"}]
        rules.insert(0, {"action": "Ignore", "onPodConditions": disrupted})
        rules.append(on_exit("Ignore", EXIT_RESUME))
    metadata = {
        "labels": _labels(cluster),
        "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
    }
    return {
        "completionMode": "Indexed",
        "completions": cluster.nodes,
        "parallelism": cluster.nodes,
        "backoffLimit": _retries(cluster),
        # A pod's successor must not start while it still saves under the same node rank.
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": metadata, "spec": _pod_spec(recipe, cluster)},
    }


def _pod_spec(recipe: Recipe, cluster: Cluster) -> Object:
    volumes = _volumes(cluster)
    mounts = [
        {"name": volume["name"], "mountPath": path}
        | ({"readOnly": True} if path in (DATA, RECIPE_FOLDER) else {})
        for path, volume in volumes.items()
    ]
    spec = {
        "restartPolicy": "Never",
        "subdomain": cluster.name,
        "terminationGracePeriodSeconds": GRACE_PERIOD_S,
        # This makes the pod's own init PID 1, so orphans are reaped and SIGTERM always reaches us.
        "shareProcessNamespace": True,
        "automountServiceAccountToken": False,
        # A Service named mlflow would otherwise set MLFLOW_PORT and others in every pod.
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER_ID,
            "runAsGroup": _USER_ID,
            "fsGroup": _USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(recipe, cluster) | {"volumeMounts": mounts}],
        "volumes": list({volume["name"]: volume for volume in volumes.values()}.values()),
    }
    if cluster.gpus_per_node:
        spec["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    return spec


def _volumes(cluster: Cluster) -> dict[str, Object]:
    """Volumes by the path at which they are mounted."""

    def claim(name: str) -> Object:
        return {"persistentVolumeClaim": {"claimName": name}} if name else {"emptyDir": {}}

    volumes: dict[str, Object] = {
        RECIPE_FOLDER: {"name": "recipe", "configMap": {"name": cluster.name}},
        CHECKPOINTS: {"name": "checkpoints", **claim(cluster.checkpoint_claim)},
        "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}},
        "/tmp": {"name": "tmp", "emptyDir": {}},
        "/home/yafsdp": {"name": "home", "emptyDir": {}},
    }
    if cluster.data_claim and cluster.data_claim == cluster.checkpoint_claim:
        # A pod that lists one claim as two volumes may never start.
        volumes[DATA] = volumes[CHECKPOINTS]
    elif cluster.data_claim:
        volumes[DATA] = {"name": "data", **claim(cluster.data_claim)}
    return volumes


def _container(recipe: Recipe, cluster: Cluster) -> Object:
    capabilities = {"drop": ["ALL"]} | ({"add": ["IPC_LOCK"]} if cluster.rdma else {})
    secret = [{"secretRef": {"name": cluster.secret, "optional": True}}]
    return {
        "name": _CONTAINER,
        "image": cluster.image,
        "command": [_escape_dollars(word) for word in _command(recipe, cluster)],
        "workingDir": CHECKPOINTS,
        "env": _environment(cluster),
        **({"envFrom": secret} if cluster.secret else {}),
        "resources": _resources(cluster),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": capabilities,
        },
    }


def _command(recipe: Recipe, cluster: Cluster) -> list[str]:
    file = f"{RECIPE_FOLDER}/recipe.yaml"
    if cluster.program is Program.COMPARE:
        report = f"{CHECKPOINTS}/{cluster.name}.json"
        return ["python", "/opt/yafsdp/tools/compare.py", file, "--json", report]
    if cluster.program is Program.DOCTOR:
        return ["yafsdp", "doctor", "--dir", recipe.output_dir]
    return ["yafsdp", str(cluster.program), file]


def _escape_dollars(text: str) -> str:
    """The kubelet expands $(NAME) in commands and variables, and turns $$ into $."""
    return text.replace("$", "$$")


def _environment(cluster: Cluster) -> list[Object]:
    values = {"PET_NPROC_PER_NODE": str(cluster.ranks_per_node)}
    from_pod = []
    if cluster.nodes > 1:
        values |= {
            "PET_NNODES": str(cluster.nodes),
            "PET_MASTER_ADDR": f"{cluster.job_name}-0.{cluster.name}",
            "PET_MASTER_PORT": str(PORT),
        }
        index = {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
        from_pod = [{"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": index}}]
    # On the shared volume a hub model is downloaded once, not by every pod.
    values |= {"HF_HOME": f"{CHECKPOINTS}/huggingface", "NCCL_DEBUG": "WARN", **cluster.env}
    plain = [{"name": name, "value": _escape_dollars(text)} for name, text in values.items()]
    return from_pod + plain


def _resources(cluster: Cluster) -> Object:
    requests = {
        "cpu": cluster.cpus or 2 * cluster.ranks_per_node,
        "memory": cluster.memory_request,
    }
    limits = {_GPU: cluster.gpus_per_node} if cluster.gpus_per_node else {}
    if cluster.rdma:
        resource, _, count = cluster.rdma.partition("=")
        limits[resource] = int(count or 1)
    return {"requests": requests} | ({"limits": limits} if limits else {})
