"""The pod that runs on each node: its command, variables, volumes and resources."""

from typing import Any

from yafsdp.launch.k8s.cluster import Cluster, Program
from yafsdp.launch.k8s.paths import CHECKPOINTS, DATA, RECIPE_FOLDER

PORT = 29500
CONTAINER = "yafsdp"

_USER_ID = 1000  # The user that docker/Dockerfile creates.
_GPU = "nvidia.com/gpu"
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"

Object = dict[str, Any]


def pod_spec(cluster: Cluster) -> Object:
    volumes = _volumes(cluster)
    read_only = [RECIPE_FOLDER] if cluster.out else [RECIPE_FOLDER, DATA]
    mounts = [
        {"name": volume["name"], "mountPath": path}
        | ({"readOnly": True} if path in read_only else {})
        for path, volume in volumes.items()
    ]
    spec = {
        "restartPolicy": "Never",
        "subdomain": cluster.name,
        "terminationGracePeriodSeconds": cluster.grace_period_s,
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
        "containers": [_container(cluster) | {"volumeMounts": mounts}],
        "volumes": list({volume["name"]: volume for volume in volumes.values()}.values()),
    }
    gpu_taint = {"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}
    optional = {
        "tolerations": [gpu_taint] if cluster.gpus_per_node else [],
        "nodeSelector": dict(cluster.node_selector),
        "imagePullSecrets": [{"name": name} for name in dict.fromkeys(cluster.pull_secrets)],
        "priorityClassName": cluster.priority_class,
        "serviceAccountName": cluster.service_account,
    }
    return spec | {key: value for key, value in optional.items() if value}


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


def _container(cluster: Cluster) -> Object:
    capabilities = {"drop": ["ALL"]} | ({"add": ["IPC_LOCK"]} if cluster.rdma else {})
    secret = [{"secretRef": {"name": cluster.secret, "optional": True}}]
    return {
        "name": CONTAINER,
        "image": cluster.image,
        "command": [_escape_dollars(word) for word in _command(cluster)],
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


def _command(cluster: Cluster) -> list[str]:
    file = f"{RECIPE_FOLDER}/recipe.yaml"
    if cluster.program is Program.COMPARE:
        report = f"{CHECKPOINTS}/{cluster.name}.json"
        return ["python", "/opt/yafsdp/tools/compare.py", file, "--json", report]
    command = ["yafsdp", str(cluster.program), file]
    for name in cluster.plugins:
        command += ["--plugin", f"{RECIPE_FOLDER}/{name}"]
    if cluster.program is Program.PREPARE and (cluster.nodes > 1 or cluster.out):
        # Each pod takes its part from JOB_COMPLETION_INDEX, which the Job controller sets.
        command += ["--parts", str(cluster.nodes), "--workers", str(cluster.cpu_request)]
    return command + (["--out", cluster.out] if cluster.out else [])


def _escape_dollars(text: str) -> str:
    """The kubelet expands $(NAME) in commands and variables, and turns $$ into $."""
    return text.replace("$", "$$")


def _environment(cluster: Cluster) -> list[Object]:
    fields = {"YAFSDP_MACHINE": "spec.nodeName"}
    values = {"PET_NPROC_PER_NODE": str(cluster.ranks_per_node)}
    if cluster.meets:
        fields["PET_NODE_RANK"] = _INDEX
        values |= {
            "PET_NNODES": str(cluster.nodes),
            "PET_MASTER_ADDR": f"{cluster.job_name}-0.{cluster.name}",
            "PET_MASTER_PORT": str(PORT),
        }
    if cluster.gpus_per_node:
        values["YAFSDP_DEVICE"] = "cuda"
    values["YAFSDP_GRACE_PERIOD_S"] = str(cluster.grace_period_s)
    # On the shared volume a hub model is downloaded once, not by every pod.
    values |= {"HF_HOME": f"{CHECKPOINTS}/huggingface", "NCCL_DEBUG": "WARN", **cluster.env}
    from_pod: list[Object] = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
        for name, path in fields.items()
        if name not in values
    ]
    return from_pod + [{"name": name, "value": _escape_dollars(values[name])} for name in values]


def _resources(cluster: Cluster) -> Object:
    requests = {"cpu": cluster.cpu_request, "memory": cluster.memory_request}
    limits: Object = {_GPU: cluster.gpus_per_node} if cluster.gpus_per_node else {}
    if cluster.rdma:
        resource, _, count = cluster.rdma.partition("=")
        limits[resource] = int(count or 1)
    if cluster.hugepages:
        limits["hugepages-2Mi"] = cluster.hugepages
    return {"requests": requests} | ({"limits": limits} if limits else {})
