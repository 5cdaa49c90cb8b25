"""A rank's side of the launcher: joins the process group, and reports how it ended."""

import contextlib
import datetime
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NoReturn

from yafsdp.errors import EXIT_FAILED, JobError, UsageError, YafsdpError
from yafsdp.launch.process.compile_cache import keep_caches_on_node
from yafsdp.launch.process.console import outlive_output, show_warnings
from yafsdp.launch.process.rendezvous import Outcome

if TYPE_CHECKING:
    import torch

# These variables name file descriptors that a rank inherits from our launcher, but not from
# torchrun: a pipe to the launcher, and on rank 0 the socket on which its store listens.
PIPE_FD = "YAFSDP_PIPE_FD"
STORE_FD = "YAFSDP_STORE_FD"


def under_launcher() -> bool:
    """Whether this process is a rank that torchrun or our launcher started."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_timeout(error: BaseException) -> bool:
    """gloo has no error type for this, only wordings. NCCL's watchdog aborts the process."""
    import torch.distributed as dist

    worded = re.search("Timed out waiting|timeout caused pair closure", str(error))
    return bool(worded) or any(isinstance(e, dist.DistStoreError) for e in (error, error.__cause__))


def init_ranks(timeout_s: float = 600) -> "torch.device":
    """Creates the default process group, which takes host tensors too, and picks the device."""
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = datetime.timedelta(seconds=timeout_s)
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        index, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if index >= gpus:
            raise UsageError(f"--nproc: each rank needs a GPU of its own, and there are {gpus}")
        device, backend = torch.device("cuda", index), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    store = None
    if PIPE_FD in os.environ:
        store = dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            is_master=rank == 0,
            # Ranks start at different times, which a short collective timeout is not meant for.
            timeout=max(timeout, datetime.timedelta(minutes=5)),
            world_size=size,
            master_listen_fd=int(os.environ[STORE_FD]) if rank == 0 else None,
        )
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    except RuntimeError as error:
        late = f" in train.timeout_s ({timeout_s:g} s)" if is_timeout(error) else ""
        raise JobError(f"rank {rank} could not join the others{late}: {error}") from error
    return device


def _die_with_launcher(pipe: Connection) -> None:
    """Kills this rank and its children once the launcher is gone, however it went."""
    with contextlib.suppress(EOFError, OSError):
        pipe.recv_bytes()
    os.killpg(0, signal.SIGKILL)


def _describe(error: BaseException) -> tuple[int, str]:
    if isinstance(error, YafsdpError):
        return error.exit_code, str(error)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return EXIT_FAILED, f"rank {os.environ['RANK']} failed:\n{trace}"


def run_rank(function: "Callable[[torch.device], int | None]", timeout_s: float = 600) -> NoReturn:
    """Runs `function` in the process group and exits with the code that it returns."""
    supervise(lambda: function(init_ranks(timeout_s)))


def supervise(body: Callable[[], int | None]) -> NoReturn:
    """Does what `run_rank` does, for a `body` that calls `init_ranks` itself."""
    show_warnings()
    outlive_output()
    keep_caches_on_node()
    pipe = watcher = None
    if PIPE_FD in os.environ:
        pipe = Connection(int(os.environ[PIPE_FD]))
        os.set_inheritable(pipe.fileno(), False)
        watcher = threading.Thread(target=_die_with_launcher, args=(pipe,), daemon=True)
        watcher.start()
    try:
        code = body() or 0
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            _leave_together()
    except Exception as error:
        code, message = _describe(error)
        sys.stdout.flush()
        if pipe and watcher:
            pipe.send(Outcome(code, message, time=time.time()))
            # Exiting would fail the peers' collectives, and their errors could overtake this one.
            watcher.join()
        print(f"error: {message}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # The interpreter's teardown takes a second, and waits for stuck collectives.


def _leave_together() -> None:
    import torch
    import torch.distributed as dist

    dist.all_reduce(torch.zeros(1))  # Rank 0's store must outlive every rank's last use of it.
    dist.destroy_process_group()
