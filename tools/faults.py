"""Kills real runs with SIGKILL at random moments, and checks that they resume as if unbroken.

python tools/faults.py [key=value ...] [--trials 50] [--ranks 1 2 3] [--seed 0] [--json FILE]

A trial is one kill and the resume after it. A run takes `--chain` trials in a row, so that a resume
is itself killed, and then goes on to its last step. Needs psutil, from the `dev` extra.
"""

import argparse
import contextlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from yafsdp.checkpoint import CheckpointError
from yafsdp.checkpoint.manifest import read_manifest, step_folders

# Another number of ranks sums in another order. The same number must give the same bits.
ROUNDING = 1e-5
TIMEOUT_S = 600
MOMENTS = ("save", "save", "step", "step", "start-up")
VICTIMS = ("job", "job", "launcher", "rank")

Rows = list[dict[str, Any]]


class Fault(Exception):
    """A run did not survive as it should."""


@dataclass
class Trial:
    ranks: int
    moment: str
    victim: str
    logged_step: int
    saved_step: int
    cut_a_save: bool


def write_recipe(folder: Path, steps: int) -> Path:
    """A tiny model on so little text that a run goes through many epochs."""
    draw = random.Random(0)
    pairs = [(draw.randrange(1000), draw.randrange(1000)) for _ in range(300)]
    lines = [json.dumps({"text": f"{a} plus {b} is {a + b}."}) for a, b in pairs]
    (folder / "sums.jsonl").write_text("\n".join(lines))
    recipe = {
        "model": {"name": "tiny"},
        "data": {"path": str(folder / "sums.jsonl"), "seq_len": 32},
        "train": {"steps": steps, "global_batch_size": 6, "micro_batch_size": 3, "log_every": 1},
        "optim": {"lr": 1e-3, "warmup_steps": 5},
        "checkpoint": {"every": 3, "keep": 1},  # An older checkpoint could hide a broken one.
        "tracking": {"enabled": False},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def logged_rows(run: Path) -> Rows:
    path = run / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole_lines]


def leftovers(run: Path) -> set[tuple[str, int]]:
    """The hidden folders of a save or a deletion that is under way or was interrupted."""
    found = set()
    for path in run.glob("checkpoints/.*-step-*"):
        with contextlib.suppress(FileNotFoundError):
            found.add((path.name, path.stat().st_mtime_ns))
    return found


def saved_step(run: Path) -> int:
    """The newest checkpoint's step, or 0. No kill may leave a damaged one."""
    paths = step_folders(run / "checkpoints")
    for path in paths.values():
        try:
            manifest = read_manifest(path)
            manifest.verify(manifest.files)
        except CheckpointError as error:
            raise Fault(f"a kill left a damaged checkpoint: {error}") from None
    return max(paths, default=0)


def largest_difference(rows: Rows, unbroken: Rows, tolerance: float) -> float:
    """The largest relative difference in loss. Raises Fault unless `rows` begin `unbroken`."""
    if [row["step"] for row in rows] != [row["step"] for row in unbroken[: len(rows)]]:
        raise Fault(f"steps are missing or repeated: {[row['step'] for row in rows]}")
    largest = 0.0
    for row, expected in zip(rows, unbroken, strict=False):
        loss = float("nan") if row["loss"] is None else row["loss"]
        difference = abs(loss / expected["loss"] - 1)
        if not difference <= tolerance or row["lr"] != expected["lr"]:
            raise Fault(f"the unbroken run logged {expected}, and the resumed one {row}")
        largest = max(largest, difference)
    return largest


class Job:
    """One start of a run: `yafsdp train` and its ranks."""

    def __init__(self, arguments: Sequence[str], run: Path, ranks: int) -> None:
        self.run, self.ranks, self.started = run, ranks, time.monotonic()
        self._log = run.with_suffix(".log")
        command = [sys.executable, "-P", "-m", "yafsdp.launch", "train", *arguments]
        with self._log.open("w") as log:
            self.launcher = psutil.Popen(
                [*command, f"output_dir={run}", f"--nproc={ranks}"],
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def until(self, condition: Callable[[], object], poll_s: float = 0.02) -> bool:
        """Waits for `condition`. Returns False if the run finished first."""
        while not condition():
            code = self.launcher.poll()
            if code == 0:
                return False
            if code is not None or time.monotonic() - self.started > TIMEOUT_S:
                ending = "hangs" if code is None else f"exited with {code}"
                raise Fault(f"the run {ending} on {self.ranks} ranks:\n{self._log.read_text()}")
            time.sleep(poll_s)
        return True

    def kill(self, victim: str, draw: random.Random) -> bool:
        """Kills the victim and waits for the rest to end. Returns False if the run had finished."""
        ranks = self.launcher.children()
        victims = {"job": [*ranks, self.launcher], "launcher": [self.launcher]}
        _kill(victims.get(victim) or draw.sample(ranks, min(1, len(ranks))) or [self.launcher])
        deadline = time.monotonic() + 60
        while self.launcher.poll() is None or any(map(_is_alive, ranks)):
            if time.monotonic() > deadline:
                _kill(ranks)
                raise Fault(f"part of the job outlived the killed {victim} by a minute")
            time.sleep(0.02)
        return bool(self.launcher.returncode != 0)

    def close(self) -> None:
        if self.launcher.poll() is None:
            _kill([*self.launcher.children(), self.launcher])
            self.launcher.wait()


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


class Campaign:
    """Runs the job once unbroken, and then compares each trial with that run."""

    def __init__(self, arguments: list[str], folder: Path, ranks: list[int], seed: int) -> None:
        self.arguments, self.folder, self.ranks = arguments, folder, ranks
        self.tolerance = ROUNDING if len(set(ranks)) > 1 else 0.0
        self.draw = random.Random(seed)
        self.difference = 0.0
        with contextlib.closing(Job(arguments, folder / "unbroken", ranks[0])) as job:
            job.until(lambda: logged_rows(job.run))
            self.start_up_s = time.monotonic() - job.started
            job.until(lambda: False)
        self.unbroken = logged_rows(job.run)
        self.step_s = (self.unbroken[-1]["time"] - self.unbroken[0]["time"]) / len(self.unbroken)

    def chain(self, kills: int) -> Iterator[Trial]:
        """Kills one run up to `kills` times, then lets it finish."""
        run = self.folder / "broken"
        shutil.rmtree(run, ignore_errors=True)
        for left in range(kills, -1, -1):
            saved = saved_step(run)
            kept = [row for row in logged_rows(run) if row["step"] <= saved]
            with contextlib.closing(Job(self.arguments, run, self.draw.choice(self.ranks))) as job:
                trial = self._kill_once(job, saved) if left else None
                if not trial:
                    job.until(lambda: False)
            rows = logged_rows(run)
            if rows[: len(kept)] != kept or saved_step(run) < saved:  # Rows hold their time.
                raise Fault(f"the run did not keep its work up to the checkpoint of step {saved}")
            difference = largest_difference(rows, self.unbroken, self.tolerance)
            self.difference = max(self.difference, difference)
            if not trial:
                break
            yield trial
        if not saved_step(run) == rows[-1]["step"] == self.unbroken[-1]["step"]:
            raise Fault(f"the run ended early, at step {rows[-1]['step']}")

    def _kill_once(self, job: Job, saved: int) -> Trial | None:
        draw, run, began, old_leftovers = self.draw, job.run, time.time(), leftovers(job.run)
        moment, victim = draw.choice(MOMENTS), draw.choice(VICTIMS)
        step, share = saved + draw.randint(1, 6), draw.random()

        def reached() -> bool:
            rows = logged_rows(run)
            return bool(rows) and rows[-1]["step"] >= step and rows[-1]["time"] > began

        if moment == "start-up":  # Most kills come late, when files are read and written.
            deadline = job.started + self.start_up_s * share**0.25
            running = job.until(lambda: time.monotonic() > deadline or reached())
        else:
            running = job.until(reached)
            if moment == "save":
                running = running and job.until(lambda: leftovers(run) - old_leftovers, 0.001)
            time.sleep(share * self.step_s)
        if not (running and job.kill(victim, draw)):
            return None
        logged = max((row["step"] for row in logged_rows(run)), default=0)
        cut_a_save = bool(leftovers(run) - old_leftovers)
        return Trial(job.ranks, moment, victim, logged, saved_step(run), cut_a_save)


def run_trials(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    chain = min(options.chain, options.trials)
    arguments = [str(write_recipe(folder, steps=20 + 8 * chain)), *options.overrides]
    campaign = Campaign(arguments, folder, options.ranks, options.seed)
    trials: list[Trial] = []
    while (before := len(trials)) < options.trials:
        for trial in campaign.chain(min(chain, options.trials - len(trials))):
            trials.append(trial)
            print(f"{len(trials):3} {trial}", flush=True)
        if len(trials) == before:
            raise Fault("the run finishes before it can be killed; raise train.steps")
    return {
        "trials": [asdict(trial) for trial in trials],
        "cut_saves": sum(trial.cut_a_save for trial in trials),
        "largest_loss_difference": campaign.difference,
    }


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to the recipe")
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--chain", type=int, default=10, help="kills that one run takes")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3], help="drawn from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="scratch space on the storage to try")
    parser.add_argument("--json", type=Path, help="write the results here too")
    options = parser.parse_args(arguments)
    if min(options.trials, options.chain, *options.ranks) < 1:
        parser.error("--trials, --chain and --ranks must be at least 1")
    folder = Path(tempfile.mkdtemp(prefix="yafsdp-faults-", dir=options.folder))
    try:
        results = run_trials(options, folder)
    except Fault as fault:
        print(f"FAILED: {fault}\nThe runs are kept in {folder}", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    print(
        f"{options.trials} kills, {results['cut_saves']} of them inside a save; the losses are "
        f"within {results['largest_loss_difference']:.1e} of the unbroken run's"
    )
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
