"""Ports for the servers that tests start."""

import contextlib
import itertools
import os
import random
import socket

# The system hands out ports from 32768 on, so one of those could go to another test's ranks before
# its server starts. Each of pytest's workers takes its own thousand below that.
_FIRST = 12_000 + 1_000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 16)
_PORTS = itertools.cycle(random.Random().sample(range(_FIRST, _FIRST + 1_000), 1_000))


def free_port():
    for port in itertools.islice(_PORTS, 1_000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"all ports from {_FIRST} to {_FIRST + 999} are taken")
