"""Saves a comparison as JSON, as a plot and as an MLflow run."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

from yafsdp.launch.recipe.schema import Tracking
from yafsdp.training.credentials import without_password
from yafsdp.training.tracking import MLFLOW_DEFAULTS, local_uri

_MLFLOW_BATCH = 1000


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, cases: list[dict[str, Any]]) -> None:
    """Writes the first case at the top level. A sweep also has every case under `sweep`."""
    result = {"version": 1, **cases[0], **({"sweep": cases} if len(cases) > 1 else {})}
    path.write_text(json.dumps(_finite(result), indent=1) + "\n")


def _rows(case: dict[str, Any]) -> dict[str, Any]:
    rows = case["engines"] | case["references"]
    return {name: row for name, row in rows.items() if "error" not in row}


def write_plot(path: Path, cases: list[dict[str, Any]]) -> None:
    """Plots step time with its quartiles beside peak memory, in one row of charts for each case."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.5 + 2.6 * len(cases)), layout="constrained")
    figure.suptitle(cases[0]["conditions"]["hardware"])
    panels = figure.subplots(len(cases), 2, squeeze=False, sharey="row")
    for case, (times, peaks) in zip(cases, panels, strict=True):
        for name, row in reversed(_rows(case).items()):
            colour = "tab:blue" if name.startswith("yafsdp") else "silver"
            median, (low, high) = row["step_s"], row["step_s_quartiles"]
            spread = [[1e3 * (median - low)], [1e3 * (high - median)]]
            bars = times.barh(name, 1e3 * median, xerr=spread, color=colour)
            times.bar_label(bars, fmt="{:,.0f}", padding=3)
            if "peak_bytes" in row:
                bars = peaks.barh(name, row["peak_bytes"] / 2**20, color=colour)
                peaks.bar_label(bars, fmt="{:,.0f}", padding=3)
        times.set_title(("" if case["valid"] else "VOID: ") + case["label"], loc="left", size=9)
        times.set_xlabel("step time, ms (median and quartiles)")
        peaks.set_xlabel("peak memory of a rank, MiB")
        for panel in (times, peaks):
            panel.margins(x=0.15)
            panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def log_to_mlflow(
    tracking: Tracking, folder: Path, cases: list[dict[str, Any]], files: list[Path]
) -> str:
    """Logs one run for each case, and returns the tracking URI."""
    for name, value in MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or local_uri(folder)
    client, now = MlflowClient(uri), int(1e3 * time.time())
    title = tracking.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "yafsdp-compare"
    if found := client.get_experiment_by_name(title):
        experiment = found.experiment_id
    else:
        # A local store would put artifacts in the working folder.
        local = (folder / "artifacts").resolve().as_uri() if uri.startswith("sqlite:") else None
        experiment = client.create_experiment(title, artifact_location=local)
    for case in cases:
        run = client.create_run(experiment, run_name=case["label"]).info.run_id
        params = [Param(key, str(value)[:6000]) for key, value in case["conditions"].items()]
        client.log_batch(run, params=params)
        metrics = []
        for name, row in _rows(case).items():
            prefix = name.replace("+", "_")
            for key, value in row.items():
                if isinstance(value, int | float):
                    metrics.append(Metric(f"{prefix}/{key}", value, now, 0))
            for step, loss in enumerate(row.get("losses", ()), 1):
                metrics.append(Metric(f"{prefix}/loss", loss, now, step))
        for start in range(0, len(metrics), _MLFLOW_BATCH):
            client.log_batch(run, metrics[start : start + _MLFLOW_BATCH])
        for file in files:
            client.log_artifact(run, str(file))
        client.set_terminated(run, "FINISHED" if case["valid"] else "FAILED")
    return without_password(uri)
