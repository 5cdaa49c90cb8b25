"""What MLflow is told about a run, besides its metrics."""

import contextlib
import functools
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable
from typing import Any

from yafsdp.data.tokenizer import digest_of
from yafsdp.launch.recipe.review import flat_values
from yafsdp.launch.run.job import Job
from yafsdp.run_files import RECIPE_FILE
from yafsdp.training.tracking import Tracker, local_uri

_PACKAGES = ("yafsdp", "torch", "triton", "transformers", "flash-attn", "mlflow")


def _log_recipe(job: Job, client: Any, run_id: str) -> None:
    client.log_text(run_id, job.recipe.shareable().to_yaml(), RECIPE_FILE)


def _log_data(job: Job, client: Any, run_id: str) -> None:
    """The digest is that of the tokens, so runs on the same data share it wherever it lies."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    inputs = []
    for context, corpus in (("training", job.corpus), ("eval", job.held_out)):
        if corpus:
            name = ", ".join(name for name, _ in corpus.sources)
            dataset = Dataset(
                name=name[:500],
                digest=digest_of(corpus.fingerprint)[:32],
                source_type="local",
                source=json.dumps({"uri": name[:5000]}),
                profile=json.dumps({"num_rows": corpus.stats["rows"], **corpus.stats}),
            )
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
    client.log_inputs(run_id, inputs)


def _log_system_metrics(client: Any, run_id: str) -> None:
    """MLflow's own thread samples this node, until the run ends or the server fails."""
    from mlflow.environment_variables import MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING

    if MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        SystemMetricsMonitor(run_id, resume_logging=True, tracking_uri=client.tracking_uri).start()


def tracker_for(job: Job, world_size: int) -> Tracker:
    params = flat_values(job.recipe)
    params |= {"ranks": world_size, "parameters": job.spec.parameters}
    params["version.python"] = platform.python_version()
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            params[f"version.{package}"] = importlib.metadata.version(package)
    tracking = job.recipe.tracking
    uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or local_uri(job.run_dir)
    experiment = tracking.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "yafsdp"
    extras: dict[str, Callable[[Any, str], None]] = {
        "the recipe": functools.partial(_log_recipe, job),
        "the data's identity": functools.partial(_log_data, job),
        "system metrics": _log_system_metrics,
    }
    return Tracker(job.run_dir, uri, experiment, params, extras, samples=job.recipe.is_online)
