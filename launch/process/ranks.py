"""A rank's side of the launcher: joins the process group, and reports how it ended."""

import contextlib
import datetime
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from yafsdp.errors import EXIT_FAILED, UsageError, YafsdpError
from yafsdp.launch.process.compile_cache import keep_caches_on_node
from yafsdp.launch.process.console import escape_unprintable, show_warnings

if TYPE_CHECKING:
    import torch

# File descriptors that a rank inherits from our launcher. torchrun sets neither.
LINK_FD = "YAFSDP_LINK_FD"
STORE_FD = "YAFSDP_STORE_FD"


def under_launcher() -> bool:
    """Whether this process is a rank that torchrun or our launcher started."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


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
    if LINK_FD in os.environ:
        store = dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            is_master=rank == 0,
            # Ranks start at different times, which a short collective timeout is not meant for.
            timeout=max(timeout, datetime.timedelta(minutes=5)),
            world_size=size,
            master_listen_fd=int(os.environ[STORE_FD]) if rank == 0 else None,
        )
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    return device


def _end_with(link: socket.socket) -> None:
    """Kills this rank and its children once the launcher is gone, however it went."""
    with contextlib.suppress(OSError):
        link.recv(1)
    os.killpg(0, signal.SIGKILL)


def _describe(error: BaseException) -> tuple[int, str]:
    if isinstance(error, YafsdpError):
        return error.exit_code, str(error)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return EXIT_FAILED, f"rank {os.environ['RANK']} failed:\n{trace}"


def run_rank(function: "Callable[[torch.device], int | None]", timeout_s: float = 600) -> NoReturn:
    """Runs `function` in the process group and exits with the code that it returns."""

    def body() -> int | None:
        return function(init_ranks(timeout_s))

    supervise(body)


def supervise(body: Callable[[], int | None]) -> NoReturn:
    """`run_rank` for a rank that calls `init_ranks` itself."""
    show_warnings()
    escape_unprintable()
    keep_caches_on_node()
    link = watcher = None
    if LINK_FD in os.environ:
        link = socket.socket(fileno=int(os.environ[LINK_FD]))
        link.set_inheritable(False)
        watcher = threading.Thread(target=_end_with, args=(link,), daemon=True)
        watcher.start()
    try:
        code = body() or 0
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            _leave_together()
    except Exception as error:
        code, message = _describe(error)
        sys.stdout.flush()
        if link and watcher:
            report = {"time": time.time(), "code": code, "message": message}
            link.sendall(json.dumps(report).encode() + b"\n")
            # Exiting would fail the peers' collectives, and their errors could overtake this one.
            watcher.join()
        print(f"error: {message}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # the interpreter's teardown takes a second, and waits for stuck collectives


def _leave_together() -> None:
    import torch
    import torch.distributed as dist

    dist.all_reduce(torch.zeros(1))  # rank 0's store must outlive every rank's last use of it
    dist.destroy_process_group()
