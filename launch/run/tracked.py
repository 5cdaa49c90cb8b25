"""What MLflow is told about a run, besides its metrics."""

import contextlib
import importlib.metadata
import os
import platform
from typing import Any

from yafsdp.launch.run.job import Job
from yafsdp.training.tracking import Tracker, local_uri

_PACKAGES = ("yafsdp", "torch", "triton", "transformers", "flash-attn", "mlflow")


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, dict) and not prefix
        flat |= _flat(value, f"{key}.") if nested else {prefix + key: value}
    return flat


def tracker_for(job: Job, world_size: int) -> Tracker:
    params = _flat(job.recipe.model_dump(mode="json"))
    params |= {"ranks": world_size, "parameters": job.spec.parameters}
    params["version.python"] = platform.python_version()
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            params[f"version.{package}"] = importlib.metadata.version(package)
    tracking = job.recipe.tracking
    uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or local_uri(job.run_dir)
    experiment = tracking.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "yafsdp"
    return Tracker(job.run_dir, uri, experiment, params)
