"""`yafsdp k8s`."""

import dataclasses
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from yafsdp.errors import UsageError
from yafsdp.launch.cli.arguments import OverridesArgument, PluginOption, RecipeArgument
from yafsdp.launch.k8s.cluster import Cluster, Program, default_name
from yafsdp.launch.k8s.manifest import render
from yafsdp.launch.k8s.needs import STEPS_TO_STOP, Needs, estimate
from yafsdp.launch.k8s.paths import path_warnings, place_on_volumes, saves_to_bucket, token_folder
from yafsdp.launch.k8s.plugin_files import plugin_warnings, read_plugins
from yafsdp.launch.recipe.loading import load_recipe
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.plugins import load_plugins, loaded_files

if TYPE_CHECKING:
    from yafsdp.models import ModelSpec
    from yafsdp.planning import Plan


def command(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    *,
    nodes: Annotated[int, Option(help="The number of pods: one a node, or those that prepare.")],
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
    retries: Annotated[
        int, Option(help="How often each pod may fail and be replaced.")
    ] = Cluster.retries,
    grace_period: Annotated[
        int, Option(help="Seconds that an evicted pod has to save.")
    ] = Cluster.grace_period_s,
    node_selector: Annotated[
        list[str] | None, Option(help="LABEL=VALUE that the nodes must have; repeatable.")
    ] = None,
    pull_secret: Annotated[
        list[str] | None, Option(help="A Secret for pulling the image; repeatable.")
    ] = None,
    priority_class: Annotated[str | None, Option(help="The pods' PriorityClass.")] = None,
    service_account: Annotated[
        str | None, Option(help="The pods' account, as for a bucket's credentials.")
    ] = None,
    preferred_topology: Annotated[
        str | None, Option(help="A node label whose value Kueue tries to have all pods share.")
    ] = None,
    required_topology: Annotated[
        str | None, Option(help="The same, but the job waits until they can.")
    ] = None,
    hugepages: Annotated[str | None, Option(help="2Mi pages for EFA, such as 5120Mi.")] = None,
    out: Annotated[
        str | None, Option(help="With --run prepare: write token files to this folder of /data.")
    ] = None,
    plugin: PluginOption = None,
) -> None:
    """Print the Kubernetes manifests that run a recipe."""
    load_plugins(plugin)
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
        env=_assignments("--env", env),
        hugepages=hugepages,
        grace_period_s=grace_period,
        retries=retries,
        node_selector=_assignments("--node-selector", node_selector),
        pull_secrets=pull_secret or (),
        priority_class=priority_class,
        service_account=service_account,
        preferred_topology=preferred_topology,
        required_topology=required_topology,
        out=None if out is None else token_folder(out),
        plugins=read_plugins(loaded_files()),
    )
    _print_manifest(place_on_volumes(loaded), cluster, gpu)


def _assignments(option: str, words: list[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for word in words or []:
        name, equals, value = word.partition("=")
        if not equals:
            raise UsageError(f"{option}: write {word!r} as NAME=VALUE")
        if option == "--node-selector" and values.get(name, value) != value:
            raise UsageError(f"{option}: no node has two values of {name!r}")
        values[name] = value
    return values


def _print_manifest(recipe: Recipe, cluster: Cluster, gpu: str) -> None:
    from yafsdp.launch.run import plans
    from yafsdp.planning import Machine

    entry = plans.find_gpu(gpu)
    if cluster.program is Program.PREPARE:
        cluster = _for_prepare(cluster)
    spec, plan = _check(recipe, cluster), None
    if spec and cluster.gpus_per_node:
        machine = Machine(entry, cluster.nodes * cluster.gpus_per_node, cluster.gpus_per_node)
        plan = plans.make_plan(recipe, spec, machine)
    if plan and cluster.program in (Program.TRAIN, Program.COMPARE):
        cluster = dataclasses.replace(cluster, planned_host_bytes=plan.node_host_bytes)
    can_be_timed = plan and not plans.past_limit(plan.setting, plan.machine.gpus)
    needs = estimate(recipe, spec, plan if can_be_timed else None)
    sys.stdout.write(render(recipe, cluster, needs))
    for warning in (
        *_fit_warnings(recipe, cluster, plan),
        *_cluster_warnings(cluster, needs),
        *_secret_warnings(recipe, cluster),
        *path_warnings(recipe, cluster),
        *plugin_warnings(loaded_files()),
    ):
        print(f"warning: {warning}", file=sys.stderr)


def _for_prepare(cluster: Cluster) -> Cluster:
    """Takes away what only training needs, so that one command line renders both."""
    nodes = cluster.nodes if cluster.checkpoint_claim or cluster.out else 1
    return dataclasses.replace(cluster, nodes=nodes, gpus_per_node=0, rdma=None, hugepages=None)


def _check(recipe: Recipe, cluster: Cluster) -> "ModelSpec | None":
    """Raises what the pods would raise, as far as that is known here.

    Returns the model's shape, if that is known.
    """
    from yafsdp.data.convert import check_convertible
    from yafsdp.launch.recipe import specs
    from yafsdp.launch.run import plans

    # Any other model.path may be readable in the cluster only.
    is_here = recipe.model.path and os.path.isdir(recipe.model.path)
    spec = specs.model_spec(recipe) if is_here else plans.known_shape(recipe)
    if cluster.program is not Program.PREPARE:
        heads = specs.divisible_heads(recipe, spec) if spec else 0
        recipe.check_ranks(cluster.nodes * cluster.ranks_per_node, heads)
    if cluster.program is Program.COMPARE and recipe.sharding.context_size > 1:
        raise UsageError("sharding.context_size: the baselines cannot split a row; set it to 1")
    if cluster.program is Program.COMPARE and (recipe.is_online or cluster.plugins):
        raise UsageError("--run compare: the baselines take neither grpo nor a --plugin")
    if recipe.is_online:
        recipe.rewards()
    if not recipe.data.path and cluster.resumes:
        raise UsageError("data.path: a value is missing; name your data, under /data")
    if cluster.out:
        check_convertible(
            recipe.objective_class.layout, [source.weight for source in recipe.data.path]
        )
    shared = cluster.checkpoint_claim or saves_to_bucket(recipe)
    if cluster.program is Program.TRAIN and cluster.nodes > 1 and not shared:
        raise UsageError(
            "--checkpoint-claim: several nodes need a volume that all can write, or a bucket as "
            "checkpoint.dir"
        )
    if spec:
        specs.check_model(recipe, spec)
    return spec


def _fit_warnings(recipe: Recipe, cluster: Cluster, plan: "Plan | None") -> Iterator[str]:
    from yafsdp.launch.run import plans

    trains = cluster.program is Program.TRAIN
    if plan:
        if shortfall := plans.gpu_shortfall(plan):
            yield shortfall
        if trains and (shortfall := plans.host_shortfall(plan, cluster.memory_request_bytes)):
            yield f"--memory: {shortfall}"
    elif cluster.gpus_per_node:
        yield (
            "model.path: it cannot be read here, so whether the run fits the GPUs was not checked; "
            "run `yafsdp plan` with a folder that holds its config.json as model.path"
        )
        if trains and recipe.sharding.offload and not cluster.memory:
            yield (
                f"--memory: model.path cannot be read here, so the pods' {cluster.memory_request} "
                "do not count sharding.offload; `yafsdp plan` on its config.json gives the size"
            )


def _cluster_warnings(cluster: Cluster, needs: Needs) -> Iterator[str]:
    if cluster.has_gpu_network and not cluster.rdma:
        yield (
            "--rdma: the pods ask for no RDMA device, so NCCL will use TCP unless the cluster "
            f"gives them one. {needs.tcp_cost}"
        ).rstrip()
    if cluster.program is Program.TRAIN and needs.save_s(cluster.grace_period_s) <= 0:
        yield (
            f"--grace-period: an evicted job may run {STEPS_TO_STOP} more steps, of a predicted "
            f"{needs.step_s:,.0f} s each on this --gpu, so {cluster.grace_period_s} s leave no "
            "time to save"
        )
    if not cluster.resumes and cluster.retries != Cluster.retries:
        yield f"--retries: a {cluster.program} job is not retried"
    if cluster.program is Program.PREPARE and not (cluster.checkpoint_claim or cluster.out):
        yield "--checkpoint-claim: without one, a single pod checks the data and keeps no tokens"


def _secret_warnings(recipe: Recipe, cluster: Cluster) -> Iterator[str]:
    from yafsdp.training.credentials import without_password

    if (uri := recipe.tracking.uri) and without_password(uri) != uri:
        yield (
            "tracking.uri: its password will stand in a ConfigMap; leave the key out, and put "
            "MLFLOW_TRACKING_URI in the Secret"
        )
    for name, value in cluster.env.items():
        if re.search(r"(TOKEN|PASSWORD|ACCESS_KEY)$", name) or without_password(value) != value:
            yield f"--env: whoever can read the Job will see {name}; put it in the Secret"
