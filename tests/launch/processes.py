"""Starts real commands, and waits on conditions rather than on clocks."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

YAFSDP = [sys.executable, "-P", "-m", "yafsdp.launch"]
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def run_ranks(folder, launcher, *arguments):
    """Runs ranks that end as plain scripts do, with the interpreter's own shutdown."""
    paths = str(Path(__file__).parents[1] / "clean_exit"), os.environ.get("PYTHONPATH")
    done = subprocess.run(
        [sys.executable, "-m", *launcher, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return done


def wait_for(condition, what, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    """A process in a session of its own, with its output in a file."""

    def __init__(self, argv, log, cwd=None, **variables):
        self.log = log
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "PET_"))}
        variables = {"CUDA_VISIBLE_DEVICES": "", **variables}
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                list(map(str, argv)),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                cwd=cwd or log.parent,
                env=inherited | {name: str(value) for name, value in variables.items()},
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def until(self, text, times=1):
        def printed():
            ended = self.process.poll() is not None
            found = self.output.count(text) >= times
            assert found or not ended, f"it ended without {text!r}:\n{self.output}"
            return found

        wait_for(printed, repr(text))

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def expect(self, code):
        assert self.process.wait(400) == code, self.output
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in [*self.children(), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
