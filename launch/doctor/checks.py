"""Checks the nodes of a job before it spends GPU hours on them. Every rank takes part."""

import contextlib
import errno
import importlib.metadata
import os
import platform
import shutil
import socket
import statistics
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import torch
import torch.distributed as dist

from yafsdp import kernels
from yafsdp.errors import JobError, UsageError
from yafsdp.launch.doctor import bandwidth
from yafsdp.launch.process.hardware import usable_cores
from yafsdp.launch.process.ranks import run_rank
from yafsdp.models.attention import Packing, attend, resolve_backend
from yafsdp.parallel.dims import ParallelDims

MIN_SHARED_MEMORY = 2**30
SLOW_SHARE = 0.5  # of the median rank's bandwidth
VISIBLE_WITHIN_S = 10.0  # A network file system may show a new file late.
_LASTING_ERRORS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EEXIST,
)
_HEAD_DIM = 128

T = TypeVar("T")


@dataclass(frozen=True)
class Finding:
    """`FAIL` needs the user to change something; `ERROR` may pass on another try."""

    subject: str
    text: str
    level: Literal["ok", "warn", "ERROR", "FAIL"] = "ok"

    def __str__(self) -> str:
        return f"{self.level:<5} {self.subject:<14} {self.text}"


def _gather(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _name(ranks: list[int], hosts: list[str]) -> str:
    """Such as "ranks 8, 9, 10, 11 and 4 more on host-1"."""

    def some(items: list[str]) -> str:
        return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if items[4:] else "")

    places = list(dict.fromkeys(hosts[rank] for rank in ranks))
    return f"rank{'s' * (len(ranks) > 1)} {some(list(map(str, ranks)))} on {some(places)}"


def _merge(by_rank: list[Finding], hosts: list[str]) -> list[Finding]:
    """The most common finding, and then each other one with the ranks that had it."""
    groups: dict[Finding, list[int]] = {}
    for rank, finding in enumerate(by_rank):
        groups.setdefault(finding, []).append(rank)
    ordered = sorted(groups, key=lambda finding: (finding.level != "ok", -len(groups[finding])))
    merged: list[Finding] = []
    for finding in ordered:
        if len(groups) > 1 and (merged or finding.level != "ok"):
            level = "warn" if finding.level == "ok" else finding.level
            finding = Finding(
                finding.subject, f"{_name(groups[finding], hosts)}: {finding.text}", level
            )
        merged.append(finding)
    return merged


def _versions(device: torch.device) -> Finding:
    parts = [f"Python {platform.python_version()}"]
    for package in ("yafsdp", "torch", "triton", "flash-attn", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{package} {importlib.metadata.version(package)}")
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        parts += [f"CUDA {torch.version.cuda}", f"NCCL {nccl}"]
    return Finding("versions", ", ".join(parts))


def _hardware(device: torch.device) -> Finding:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        text = f"{torch.cuda.device_count()} x {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB each"
        return Finding("GPUs", text)
    reason = "this torch is built without CUDA"
    if torch.version.cuda:
        reason = f"no driver for CUDA {torch.version.cuda}, or a container without --gpus"
    return Finding("GPUs", f"none ({reason}); training runs on {usable_cores()} CPU cores", "warn")


def _shared_memory(device: torch.device) -> Finding:
    if not os.path.isdir("/dev/shm"):
        return Finding("shared memory", "this system has no /dev/shm")
    size = shutil.disk_usage("/dev/shm").total
    if device.type == "cuda" and size < MIN_SHARED_MEMORY:
        text = f"{size >> 20} MiB is too little for NCCL; give docker run --shm-size 16g"
        return Finding("shared memory", text, "warn")
    # Nodes report slightly different sizes, which should not read as a difference.
    text = "at least 1 GiB" if size >= MIN_SHARED_MEMORY else f"{size >> 20} MiB"
    return Finding("shared memory", f"{text} in /dev/shm")


def _attention(device: torch.device, brief: bool) -> Finding:
    """Names the back end of `auto`. The full check runs it, and a kernel of ours."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    try:
        backend = resolve_backend("auto", device, dtype, _HEAD_DIM)
        if brief:
            return Finding("attention", backend)
        values = torch.randn(64, 2, _HEAD_DIM, device=device)
        q = torch.empty_like(values, dtype=dtype)
        kernels.cast(q.view(-1), values.view(-1))
        bounds = torch.tensor([0, 24, 64], dtype=torch.int32, device=device)
        actual = attend(q, q, q, Packing(64, bounds, 40, backend))
        expected = attend(values, values, values, Packing(64, bounds, 40, "sdpa"))
        torch.testing.assert_close(actual.float(), expected, atol=0.05, rtol=0.05)
    except Exception as error:  # A failed import, compiler or driver is the finding.
        text = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        # A run may have chosen another back end, and so must not be stopped.
        return Finding("attention", text, "warn" if brief else "ERROR")
    triton = "; Triton compiles and runs" if device.type == "cuda" else ""
    return Finding("attention", f"{backend}, checked against fp32{triton}")


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + VISIBLE_WITHIN_S
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _storage(folder: Path) -> Finding:
    """Each rank writes a file, then looks for rank 0's."""
    stem = f".doctor-{_gather(uuid.uuid4().hex)[0]}"
    own, first = folder / f"{stem}-{dist.get_rank()}", folder / f"{stem}-0"
    failure = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with own.open("wb", buffering=0) as file:
            file.write(b"probe")
            os.fsync(file.fileno())
    except OSError as error:
        text = f"cannot write to {folder}: {error.strerror}"
        failure = Finding("storage", text, "FAIL" if error.errno in _LASTING_ERRORS else "ERROR")
    first_written = _gather(failure is None)[0]
    if first_written and not failure and not _appears(first):
        text = f"{folder} is not the folder that rank 0 sees; checkpoints need a shared volume"
        failure = Finding("storage", text, "FAIL")
    # This gather also keeps rank 0's file until every rank has looked for it.
    free = max(_gather(0 if failure else shutil.disk_usage(folder).free))
    with contextlib.suppress(OSError):
        own.unlink()
    return failure or Finding(
        "storage", f"{folder.absolute()} is writable, with {free / 1e9:,.0f} GB free"
    )


def _network(device: torch.device, hosts: list[str], per_node: int, brief: bool) -> list[Finding]:
    mebibytes = (256 if device.type == "cuda" else 8) // (4 if brief else 1)
    buffer = torch.zeros(mebibytes * 2**20 // 4, device=device)
    repeats = 2 if brief else 5
    bus = min(_gather(bandwidth.all_reduce_rate(buffer, repeats)))
    rates = _gather(bandwidth.own_rate(buffer, per_node, repeats))
    slowest, median = min(range(len(rates)), key=rates.__getitem__), statistics.median_high(rates)
    text = (
        f"{_name([slowest], hosts)}, {rates[slowest] / 1e9:.2f} GB/s to its best partner; "
        f"the median is {median / 1e9:.2f} GB/s"
    )
    shape = f"{len(hosts) // per_node} x {per_node} ranks"
    return [
        Finding("all-reduce", f"{bus / 1e9:.2f} GB/s bus bandwidth, {mebibytes} MiB on {shape}"),
        Finding("slowest rank", text, "warn" if rates[slowest] < SLOW_SHARE * median else "ok"),
    ]


def examine(device: torch.device, folder: Path, per_node: int, *, brief: bool) -> list[Finding]:
    """The same findings on every rank. The brief form draws no random numbers."""
    hosts = _gather(socket.gethostname())
    own = [
        _versions(device),
        _hardware(device),
        _attention(device, brief),
        _shared_memory(device),
        _storage(folder),
    ]
    findings = []
    for by_rank in zip(*_gather(own), strict=True):
        findings += _merge(list(by_rank), hosts)
    if len(hosts) > 1:
        findings += _network(device, hosts, per_node, brief)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return findings


def check_job(dims: ParallelDims, folder: str | Path, *, brief: bool = True) -> None:
    """Prints the findings on rank 0, and raises on every rank if the job cannot run."""
    findings = examine(dims.device, Path(folder).expanduser(), dims.node_size, brief=brief)
    if dist.get_rank() == 0:
        print(*findings, sep="\n", flush=True)
    dist.all_reduce(torch.zeros(1))  # A rank that raised first would cut the report short.
    for level, kind in (("FAIL", UsageError), ("ERROR", JobError)):
        for finding in findings:
            if finding.level == level:
                raise kind(f"{finding.subject}: {finding.text}")


if __name__ == "__main__":
    run_rank(lambda device: check_job(ParallelDims.current(device), sys.argv[1], brief=False))
