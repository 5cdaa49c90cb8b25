"""Renders the Kubernetes objects that run a recipe. Nothing here talks to a cluster."""

import json
import re
from typing import Any

import yaml

from yafsdp.errors import EXIT_RESUME, EXIT_USAGE, UsageError
from yafsdp.launch.k8s.cluster import REPLICATED_JOB, Cluster
from yafsdp.launch.k8s.head import head_comment
from yafsdp.launch.k8s.needs import Needs
from yafsdp.launch.k8s.pod import CONTAINER, PORT, Object, pod_spec
from yafsdp.launch.recipe.schema import Recipe

# `kubectl apply` keeps a copy of each object in an annotation, and those hold 256 KiB.
MAX_RECIPE_BYTES = 250_000


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads more bare words as numbers or booleans than PyYAML does: 1e3, 0o7, y.
        ambiguous = re.fullmatch(r"[yYnN]|[-+.]*\d[-+.\w]*", data)
        style = "|" if "\n" in data else '"' if ambiguous else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(str, _Dumper.represent_str)


def render(recipe: Recipe, cluster: Cluster, needs: Needs) -> str:
    """Returns one YAML file for `kubectl apply`. The recipe's paths are those inside the pods."""
    objects = [_config_map(recipe, cluster)]
    if cluster.jobset:
        objects.append(_jobset(cluster))
    else:
        objects += [_service(cluster)] if cluster.meets else []
        objects.append(_workload("batch/v1", "Job", cluster, _job_spec(cluster)))
    return head_comment(recipe, cluster, needs) + _dump(*objects)


def _dump(*documents: Object) -> str:
    # Without allow_unicode the text is ASCII, so no parser can see a line break that we did not.
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1_000)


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
    if len(json.dumps([text, *cluster.plugins.values()])) > MAX_RECIPE_BYTES:
        raise UsageError(
            f"--plugin: with the recipe, the files are over the {MAX_RECIPE_BYTES:,} bytes that "
            "fit in a ConfigMap; install the large part in the image, and import it"
        )
    return _object("v1", "ConfigMap", cluster, data={"recipe.yaml": text, **cluster.plugins})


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


def _jobset(cluster: Cluster) -> Object:
    job = _job_spec(cluster)
    spec = {
        "network": {
            "enableDNSHostnames": True,
            "subdomain": cluster.name,
            "publishNotReadyAddresses": True,
        },
        # The Job replaces single pods, and fails only when a restart of all would not help either.
        "failurePolicy": {"maxRestarts": 0},
        "replicatedJobs": [{"name": REPLICATED_JOB, "replicas": 1, "template": {"spec": job}}],
    }
    return _workload("jobset.x-k8s.io/v1alpha2", "JobSet", cluster, spec)


def _failure_policy(cluster: Cluster) -> Object:
    def on_exit(action: str, code: int) -> Object:
        codes = {"containerName": CONTAINER, "operator": "In", "values": [code]}
        return {"action": action, "onExitCodes": codes}

    mistake = on_exit("FailJob", EXIT_USAGE)
    if not cluster.resumes:
        return {"backoffLimit": 0, "podFailurePolicy": {"rules": [mistake]}}
    # The first rule that matches wins, so an evicted pod is spared whatever its exit code.
    evicted = {
        "action": "Ignore",
        "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
    }
    return {
        # One outage makes every pod exit, which would use up a limit that they shared.
        "backoffLimitPerIndex": cluster.retries,
        "maxFailedIndexes": 0,
        "podFailurePolicy": {"rules": [evicted, mistake, on_exit("Ignore", EXIT_RESUME)]},
    }


def _job_spec(cluster: Cluster) -> Object:
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    for kind, level in cluster.topology.items():
        annotations[f"kueue.x-k8s.io/podset-{kind}-topology"] = level
    metadata = {"labels": _labels(cluster), "annotations": annotations}
    return {
        "completionMode": "Indexed",
        "completions": cluster.nodes,
        "parallelism": cluster.nodes,
        # A pod's successor must not start while it still saves under the same node rank.
        "podReplacementPolicy": "Failed",
        **_failure_policy(cluster),
        "template": {"metadata": metadata, "spec": pod_spec(cluster)},
    }
