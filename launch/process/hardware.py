"""Which machine this is, and how many cores and GPUs and how much memory the process may use."""

import math
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from yafsdp.errors import JobError, UsageError

if TYPE_CHECKING:
    import torch

DEVICE_VARIABLE = "YAFSDP_DEVICE"


def machine_name() -> str:
    """A pod's host name does not say where it runs, so our manifests set the variable."""
    return os.environ.get("YAFSDP_MACHINE") or socket.gethostname()


def _cpu_quota(folder: Path) -> float:
    """One control group's limit in cores: `cpu.max` in version 2, two files in version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((folder / name).read_text() for name in names).split()
        except OSError:
            continue
        return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that affinity and a container's CPU limit leave; `os.cpu_count` sees the host's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits: list[float] = [cores or 1]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            inner = Path(group.lstrip("/"))
            limits += [_cpu_quota(mount / folder) for folder in (inner, *inner.parents)]
    return max(1, int(min(limits)))


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes of host memory, or a container's limit if that is lower."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = root / "sys/fs/cgroup/memory.max"
    if limit.exists() and (text := limit.read_text().strip()).isdecimal():
        memory = min(memory, int(text))
    return memory


def free_bytes(device: "torch.device") -> int:
    """What this rank may still allocate: on its GPU, or of its share of the host's memory."""
    import torch

    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return usable_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - resident


def count_gpus() -> int:
    """The visible CUDA devices. Counting them creates no CUDA context."""
    import torch

    return torch.cuda.device_count()


def gpus_required() -> bool:
    """Whether the job asked for GPUs, and so must never run on CPUs."""
    if (device := os.environ.get(DEVICE_VARIABLE, "")).lower() not in ("", "cuda"):
        raise UsageError(f"{DEVICE_VARIABLE}: should be cuda or unset, not {device!r}")
    return bool(device) or os.environ.get("PET_NPROC_PER_NODE") == "gpu"


def missing_gpus(found: int, needed: int) -> JobError:
    return JobError(
        f"{machine_name()} has {found} usable GPUs, and the job needs {needed} there. It does "
        "not fall back to the CPU: check the driver with nvidia-smi, or replace the node"
    )


def default_nproc() -> int:
    """One rank for each GPU; without GPUs two, which is enough to shard."""
    return count_gpus() or min(2, usable_cores())
