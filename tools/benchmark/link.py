"""Makes a slow link from a network namespace for each node, a bridge and token buckets."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from yafsdp.errors import UsageError

INTERFACE = "eth0"
MAX_NODES = 250
_CLONE_NEWNET = 0x40000000


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise UsageError(
            f"--link needs root and a kernel with veth, bridges and tbf; "
            f"`{command}` said: {done.stderr.strip()}"
        )


@contextlib.contextmanager
def shaped_link(nodes: int, mbit: float) -> Iterator[list[str]]:
    """Yields the path of each node's namespace. The machine's own network is never touched.

    The namespaces lose their names once they are set up, and live only while this process and
    the ranks hold them open, so even a kill leaves none behind.
    """
    if not (shutil.which("ip") and shutil.which("tc")):
        raise UsageError("--link needs Linux, with iproute2's `ip` and `tc` on PATH")
    if nodes > MAX_NODES:
        raise UsageError(f"--link takes at most {MAX_NODES} nodes; group the ranks with --nodes")
    switch, *hosts = (f"yafsdp-{os.getpid()}-{name}" for name in ("switch", *range(nodes)))
    # The bucket holds 8 ms at full rate. It limits only sending, so both ends of a veth get one.
    bucket = f"root tbf rate {mbit:f}mbit burst {max(int(mbit * 1000), 65536)} latency 50ms"
    with contextlib.ExitStack() as held:
        with contextlib.ExitStack() as named:
            paths = []
            for name in (switch, *hosts):
                _run(f"ip netns add {name}")
                named.callback(_run, f"ip netns delete {name}")
                handle = held.enter_context(open(f"/var/run/netns/{name}", "rb"))
                paths.append(f"/proc/{os.getpid()}/fd/{handle.fileno()}")
            _run(f"ip -n {switch} link add name bridge0 up type bridge")
            for node, host in enumerate(hosts):
                port = f"port{node}"
                _run(f"ip -n {switch} link add {port} type veth peer name {INTERFACE} netns {host}")
                _run(f"ip -n {switch} link set {port} master bridge0 up")
                _run(f"ip -n {host} address add 192.0.2.{node + 1}/24 dev {INTERFACE}")
                _run(f"ip -n {host} link set {INTERFACE} up")
                _run(f"ip -n {host} link set lo up")
                _run(f"tc -n {switch} qdisc add dev {port} {bucket}")
                _run(f"tc -n {host} qdisc add dev {INTERFACE} {bucket}")
        yield paths[1:]


def enter(namespace: str) -> None:
    """Moves the calling thread, and the threads that it starts later, into a node's namespace.

    The ranks of a node reach each other through its loopback device, which is not shaped.
    """
    with open(namespace, "rb") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {namespace}")
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE


def sent_bytes() -> int:
    """Returns the bytes that the calling thread's node has sent over its link, with headers."""
    # Unlike /sys/class/net, this file follows the thread into its namespace.
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    counters = {name.strip(): rest for name, _, rest in (line.partition(":") for line in lines)}
    return int(counters[INTERFACE].split()[8])  # The eight receive counters come first.
