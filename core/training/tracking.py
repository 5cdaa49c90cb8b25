"""Sends `metrics.jsonl` to MLflow from a thread, so that a step never waits for a server.

The file is the queue. Whatever the server lacks, after an outage or a crash, is found by
comparing the two, so nothing is lost and nothing is sent twice.
"""

import contextlib
import json
import logging
import math
import os
import shlex
import threading
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from yafsdp import paths
from yafsdp.retries import retried
from yafsdp.training.credentials import without_password, without_secrets_of
from yafsdp.training.metrics import METRICS_FILE, RowFollower
from yafsdp.training.samples_file import SampleSender

logger = logging.getLogger(__name__)

TRACKING_FILE = "tracking.json"
RUN_TAG = "yafsdp.run"
POLL_S = 2.0
RETRY_S = 5.0
CLOSE_S = 120.0
_SQLITE = "sqlite:///"
_MAX_METRICS, _MAX_PARAMS, _MAX_PARAM_CHARS = 1000, 50, 6000  # within MLflow's limits for a call
_MARKER_METRICS = ("loss", "eval_loss", "reward")  # A row counts as sent if the server has these.

MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # We retry by ourselves, and MLflow's own retries would hold up the exit for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}


def local_uri(run_dir: Path) -> str:
    # SQLAlchemy reads "?" as the start of options, and undoes percent escapes.
    return _SQLITE + str(run_dir.resolve() / "mlflow.db").replace("%", "%25").replace("?", "%3F")


class Tracker:
    """One run folder's MLflow run. The process that holds the folder's lock owns it.

    Each of `extras` gets the client and the run's id once the metrics flow. One that fails costs a
    warning with its name, and no metric. With `samples`, the run's sampled answers are sent too.
    """

    def __init__(
        self,
        run_dir: Path,
        uri: str,
        experiment: str,
        params: Mapping[str, object],
        extras: Mapping[str, Callable[[Any, str], None]] | None = None,
        samples: bool = False,
    ) -> None:
        self._extras = dict(extras or {})
        self._run_dir, self._uri, self._experiment = run_dir, uri, experiment
        self._params = {
            name: without_password(str(value))[:_MAX_PARAM_CHARS] for name, value in params.items()
        }
        self._state = {"version": 1, "key": uuid.uuid4().hex, "delivered": None}
        stored = run_dir / TRACKING_FILE
        with contextlib.suppress(OSError, ValueError, TypeError):
            # Taking an I/O error for a missing file would start a second MLflow run.
            self._state |= json.loads(retried(f"reading {stored}", stored.read_bytes))
        self._client: Any = None
        self._run_id = ""
        self._sent: dict[str, dict[int, list[float]]] = {}
        self._rows = RowFollower(run_dir / METRICS_FILE)
        self._samples = SampleSender(run_dir) if samples else None
        self._samples_failed = False
        self._failing = False
        self._status: str | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._send_loop, name="yafsdp-tracking", daemon=True)

    @property
    def delivered(self) -> bool:
        """Whether this server is known to hold every row."""
        return self._state["delivered"] == self._delivery_record()

    def _delivery_record(self) -> list[object]:
        path = self._run_dir / METRICS_FILE
        size = retried(f"looking at {path}", path.stat).st_size if paths.exists(path) else 0
        return [without_password(self._uri), self._experiment, size]

    def hint(self) -> str:
        """Returns a line that tells the user where to view the run."""
        if self._uri.startswith(("http://", "https://")):
            return f"MLflow: {without_password(self._uri)}, experiment {self._experiment}"
        return f"MLflow: mlflow ui --backend-store-uri {shlex.quote(without_password(self._uri))}"

    def start(self) -> None:
        for name, value in MLFLOW_DEFAULTS.items():
            os.environ.setdefault(name, value)
        self._store_state(delivered=None)
        self._thread.start()

    def close(self, status: str) -> None:
        """Makes one last try to send what is left, and ends the run with MLflow's `status`."""
        self._status = status
        self._closing.set()
        self._thread.join(CLOSE_S)
        if self._state["delivered"] is None and not self._failing:
            self._warn("it is too slow")

    def _store_state(self, **changes: Any) -> None:
        self._state |= changes
        draft = self._run_dir / f".{TRACKING_FILE}"
        with contextlib.suppress(OSError):  # the trainer reports a full disk
            draft.write_text(json.dumps(self._state) + "\n")
            draft.replace(self._run_dir / TRACKING_FILE)

    def _warn(self, cause: str) -> None:
        message = (
            f"MLflow at {without_password(self._uri)} is not taking metrics: {cause}. They are "
            f"kept in {self._run_dir / METRICS_FILE}, and are sent once it answers, or when the "
            "command is run again"
        )
        logger.warning("%s", message)

    def _describe(self, error: Exception) -> str:
        return without_secrets_of(self._uri, " ".join(str(error).split()))[:300]

    def _send_loop(self) -> None:
        while True:
            status = self._status  # Read this first, so that all rows before `close` are sent.
            try:
                self._send_pending(status)
                self._failing = False
            except Exception as error:  # whatever MLflow's many stores and clients raise
                if not self._failing:
                    self._warn(self._describe(error))
                # A request that timed out may still have been stored, so ask again what is there.
                self._failing, self._run_id = True, ""
                self._rows = RowFollower(self._run_dir / METRICS_FILE)
            if status:
                return
            self._closing.wait(RETRY_S if self._failing else POLL_S)

    def _send_pending(self, status: str | None) -> None:
        if not self._run_id:
            self._connect()
        self._send_rows()
        while self._extras:
            name, send = self._extras.popitem()
            try:
                send(self._client, self._run_id)
            except Exception as error:  # For example, the artifact store needs other credentials.
                logger.warning("%s", f"MLflow did not take {name}: {self._describe(error)}")
        self._send_samples(last_try=bool(status))
        if status:
            self._client.set_terminated(self._run_id, status)
            self._store_state(delivered=self._delivery_record())

    def _send_samples(self, last_try: bool) -> None:
        """The artifact store may fail alone. It is then tried again only when the run ends."""
        if not self._samples or (self._samples_failed and not last_try):
            return
        try:
            self._samples.send(self._client, self._run_id)
        except Exception as error:  # whatever the store's client raises
            if not self._samples_failed:
                logger.warning("%s", f"MLflow did not take the samples: {self._describe(error)}")
            self._samples, self._samples_failed = SampleSender(self._run_dir), True

    def _connect(self) -> None:
        from mlflow import MlflowClient

        if self._client is None:
            self._create_database()
            self._client = MlflowClient(self._uri)
        run = self._find_run()
        run_id = run.info.run_id
        self._client.update_run(run_id, status="RUNNING")
        self._send_params(run)
        self._sent = {name: {} for name in _MARKER_METRICS}
        for name in set(_MARKER_METRICS) & set(run.data.metrics):
            for point in self._client.get_metric_history(run_id, name):
                self._sent[name].setdefault(point.step, []).append(point.value)
        self._store_state(run_id=run_id)
        self._run_id = run_id

    def _create_database(self) -> None:
        """Builds the local store under a temporary name, as a half-migrated one never opens."""
        from mlflow import MlflowClient

        path = self._run_dir / "mlflow.db"
        if self._uri == local_uri(self._run_dir) and not paths.exists(path):
            for leftover in self._run_dir.glob("mlflow.db.partial-*"):
                leftover.unlink()
            suffix = f".partial-{uuid.uuid4().hex[:8]}"
            MlflowClient(self._uri + suffix).search_experiments(max_results=1)
            path.with_name(path.name + suffix).rename(path)

    def _find_run(self) -> Any:
        """Finds or creates the run by our own tag, which we store before the run exists."""
        client, key = self._client, self._state["key"]
        experiment = client.get_experiment_by_name(self._experiment)
        if experiment:
            experiment_id = experiment.experiment_id
        else:  # MLflow would put a local store's artifacts into the working folder.
            local = self._uri == local_uri(self._run_dir)
            artifacts = (self._run_dir.resolve() / "mlartifacts").as_uri() if local else None
            experiment_id = client.create_experiment(self._experiment, artifacts)
        query = f"tags.`{RUN_TAG}` = '{key}'"
        if found := client.search_runs([experiment_id], query, max_results=1):
            return found[0]
        return client.create_run(
            experiment_id, tags={RUN_TAG: key}, run_name=self._run_dir.resolve().name
        )

    def _send_params(self, run: Any) -> None:
        """MLflow never changes a parameter, so a value that a resume changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        items, known = list(self._params.items()), run.data.params
        for start in range(0, len(items), _MAX_PARAMS):
            part = items[start : start + _MAX_PARAMS]
            params = [Param(name, value) for name, value in part if name not in known]
            tags = [
                RunTag(f"resumed.{name}", value)
                for name, value in part
                if run.data.tags.get(f"resumed.{name}", known.get(name, value)) != value
            ]
            if params or tags:
                self._client.log_batch(run.info.run_id, params=params, tags=tags, synchronous=True)

    def _is_sent(self, step: int, values: dict[str, float]) -> bool:
        """A step that is redone after a crash is sent again only if its losses differ."""
        return all(
            any(_same(values[name], sent) for sent in self._sent[name].get(step, ()))
            for name in _MARKER_METRICS
            if name in values
        )

    def _send_rows(self) -> None:
        from mlflow.entities import Metric

        batch: list[Any] = []
        for row in self._rows.new_rows():
            values = {name: math.nan if value is None else value for name, value in row.items()}
            step, time_ms = int(values.pop("step")), int(values.pop("time", 0) * 1000)
            if self._is_sent(step, values):
                continue
            if len(batch) + len(values) > _MAX_METRICS:  # a row is never split
                self._client.log_batch(self._run_id, batch, synchronous=True)
                batch = []
            batch += [Metric(name, value, time_ms, step) for name, value in values.items()]
            for name in set(_MARKER_METRICS) & set(values):
                self._sent[name].setdefault(step, []).append(values[name])
        if batch:
            self._client.log_batch(self._run_id, batch, synchronous=True)


def _same(first: float, second: float) -> bool:
    """Whether two losses are equal, up to the rounding that another number of ranks causes."""
    return math.isclose(first, second, rel_tol=1e-3) or (math.isnan(first) and math.isnan(second))
