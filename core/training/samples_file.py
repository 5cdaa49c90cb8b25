"""`samples.jsonl`: a few of the model's answers from each logged step, and their way to MLflow."""

from pathlib import Path
from typing import Any

from yafsdp import paths
from yafsdp.training.metrics import Row, RowFollower

SAMPLES_FILE = "samples.jsonl"
_FOLDER = "samples"


class SampleSender:
    """Sends each row as an artifact. A step that is redone replaces its own."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / SAMPLES_FILE
        self._rows = RowFollower(self._path)
        self._stored: set[str] | None = None

    def send(self, client: Any, run_id: str) -> None:
        if not paths.exists(self._path):
            return
        if self._stored is None:
            self._stored = {each.path for each in client.list_artifacts(run_id, _FOLDER)}
        for row in self._rows.new_rows():
            if (name := f"{_FOLDER}/step-{row['step']:08}.txt") not in self._stored:
                client.log_text(run_id, _as_text(row), name)
        self._stored = set()  # The rows from now on were written by this start of the run.


def _as_text(row: Row) -> str:
    text = "\n".join(
        f"=== {each['row']}: reward {each['reward']:g}{', truncated' * each['truncated']}\n"
        f"{each['prompt']}\n--- completion\n{each['completion']}\n"
        for each in row["answers"]
    )
    return text.encode(errors="replace").decode()  # A file's name need not be UTF-8.
