"""Holds the planner against real runs. See docs/planning.md.

memory   tensor memory on real CPU ranks, within 3%
time     step time on a shaped link, after calibrating on other settings, within 15%; as root
cluster  the engine as one rank of 256 on Llama 3 70B, with fake tensors and a fake process group
"""

import argparse
import os
import signal
import sys
from pathlib import Path

# Last on the path: first, our kernels/ folder would hide the `kernels` that transformers imports.
sys.path.append(str(Path(__file__).resolve().parent.parent))

from yafsdp.errors import EXIT_USAGE, UsageError


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=("memory", "time", "cluster"))
    check = parser.parse_args().check
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # All three are about CPU ranks.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # Ends the ranks.
    from tools.planner import cluster, memory, step_time

    module = {"memory": memory, "time": step_time, "cluster": cluster}[check]
    try:
        return 0 if module.check() else 1
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_USAGE


if __name__ == "__main__":
    sys.exit(main())
