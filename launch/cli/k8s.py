"""`yafsdp k8s`."""

import dataclasses
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from yafsdp.errors import UsageError
from yafsdp.launch.cli.arguments import OverridesArgument, RecipeArgument
from yafsdp.launch.k8s.cluster import (
    Cluster,
    Program,
    default_name,
    path_warnings,
    place_on_volumes,
)
from yafsdp.launch.k8s.manifest import render
from yafsdp.launch.recipe.loading import load_recipe
from yafsdp.launch.recipe.schema import Recipe

if TYPE_CHECKING:
    from yafsdp.planning import Plan


def command(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    *,
    nodes: Annotated[int, Option(help="The number of pods, one a node.")],
    gpus_per_node: Annotated[int, Option(help="0 runs on CPUs.")] = Cluster.gpus_per_node,
    gpu: Annotated[str, Option(help="The GPU, for the warning about fit.")] = "a100-80gb",
    image: Annotated[str | None, Option(help="The image. Default: yafsdp:VERSION.")] = None,
    name: Annotated[str | None, Option(help="The objects' name. Default: the recipe's.")] = None,
    namespace: Annotated[str | None, Option(help="Default: kubectl's current one.")] = None,
    data_claim: Annotated[
        str, Option(help="The claim mounted at /data; '' for none.")
    ] = Cluster.data_claim,
    checkpoint_claim: Annotated[
        str, Option(help="The claim mounted at /checkpoints; '' keeps nothing.")
    ] = Cluster.checkpoint_claim,
    secret: Annotated[
        str, Option(help="A Secret whose keys, if it exists, become variables.")
    ] = Cluster.secret,
    rdma: Annotated[str | None, Option(help="The RDMA resource: NAME or NAME=COUNT.")] = None,
    queue: Annotated[str | None, Option(help="Submit through this Kueue queue.")] = None,
    jobset: Annotated[bool, Option("--jobset", help="Render a JobSet, not a Job.")] = False,
    cpus: Annotated[int | None, Option(help="Cores a pod requests. Default: 2 a GPU.")] = None,
    memory: Annotated[
        str | None, Option(help="Memory it requests. Default: the plan's, and 16Gi a GPU or more.")
    ] = None,
    env: Annotated[list[str] | None, Option(help="NAME=VALUE for the pods; repeatable.")] = None,
    run: Annotated[Program, Option(help="What the pods run.")] = Program.TRAIN,
) -> None:
    """Print the Kubernetes manifests that run a recipe."""
    loaded = load_recipe(recipe, overrides or [])
    repository = "yafsdp-compare" if run is Program.COMPARE else "yafsdp"
    cluster = Cluster(
        name=default_name(recipe, run) if name is None else name,
        nodes=nodes,
        image=f"{repository}:{importlib.metadata.version('yafsdp')}" if image is None else image,
        gpus_per_node=gpus_per_node,
        program=run,
        namespace=namespace,
        data_claim=data_claim,
        checkpoint_claim=checkpoint_claim,
        secret=secret,
        rdma=rdma,
        queue=queue,
        jobset=jobset,
        cpus=cpus,
        memory=memory,
        env=dict(map(_variable, env or [])),
    )
    placed = place_on_volumes(loaded)
    plan = _check(placed, cluster, gpu)
    if plan and run in (Program.TRAIN, Program.COMPARE):
        cluster = dataclasses.replace(cluster, planned_host_bytes=plan.node_host_bytes)
    warnings = [*_warnings(placed, cluster, plan), *path_warnings(placed, cluster)]
    if run is Program.PREPARE:
        cluster = dataclasses.replace(cluster, nodes=1, gpus_per_node=0, rdma=None)
    sys.stdout.write(render(placed, cluster))
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def _variable(assignment: str) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise UsageError(f"--env: write {assignment!r} as NAME=VALUE")
    return name, value


def _check(recipe: Recipe, cluster: Cluster, gpu: str) -> "Plan | None":
    """Raises what the pods would raise, as far as that is known here.

    Returns the plan, if the pods have GPUs and the model's shape is known.
    """
    from yafsdp.launch.recipe import specs
    from yafsdp.launch.run import plans
    from yafsdp.planning import Machine

    entry = plans.find_gpu(gpu)
    ranks = cluster.nodes * cluster.ranks_per_node
    recipe.check_ranks(ranks)
    if not recipe.data.path and cluster.program in (Program.TRAIN, Program.PREPARE):
        raise UsageError("data.path: a value is missing; name your data, under /data")
    # Any other model.path may be readable in the cluster only.
    is_here = recipe.model.path and os.path.isdir(recipe.model.path)
    if spec := specs.model_spec(recipe) if is_here else plans.known_shape(recipe):
        specs.check_model(recipe, spec)
        if cluster.gpus_per_node:
            return plans.make_plan(recipe, spec, Machine(entry, ranks, cluster.gpus_per_node))
    return None


def _warnings(recipe: Recipe, cluster: Cluster, plan: "Plan | None") -> Iterator[str]:
    from yafsdp.launch.run import plans
    from yafsdp.training.credentials import without_password

    if plan and (shortfall := plans.gpu_shortfall(plan)):
        yield shortfall
    if cluster.program is Program.TRAIN and cluster.gpus_per_node:
        if plan and (shortfall := plans.host_shortfall(plan, cluster.memory_request_bytes)):
            yield f"--memory: {shortfall}"
        if not plan and recipe.sharding.offload and not cluster.memory:
            yield (
                f"--memory: model.path cannot be read here, so the pods' {cluster.memory_request} "
                "do not count sharding.offload; `yafsdp plan` on its config.json gives the size"
            )
    if (uri := recipe.tracking.uri) and without_password(uri) != uri:
        yield (
            "tracking.uri: its password will stand in a ConfigMap; leave the key out, and put "
            "MLFLOW_TRACKING_URI in the Secret"
        )
