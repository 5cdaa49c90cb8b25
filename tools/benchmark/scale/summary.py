"""The figures by which the engine's lead on many nodes is judged, and the jobs that they need."""

import math
from collections.abc import Mapping
from typing import Any

from tools.benchmark.scale import host
from tools.benchmark.scale.contenders import Job
from tools.benchmark.scale.counts import Counts
from tools.benchmark.scale.names import NAMES, OURS

LARGE = Job("llama3-70b", 256, 2048, 20)
ONE_NODE = Job("llama3-8b", 8, 2048)
TWO_NODES = ONE_NODE._replace(gpus=16)
HOST_JOBS = (host.light_job(LARGE.gpus), host.light_job(LARGE.gpus, *host.TWO_PARTS))

Counted = Mapping[tuple[Job, str], Counts]


def recomputation_runs(name: str) -> list[tuple[Job, str]]:
    """`tiny` with no block recomputed, and with one. FSDP2 runs it on plain operations."""
    overrides = () if name == OURS else ("fused=false",)
    return [(Job("tiny", 16, 128, blocks, overrides), name) for blocks in (0, 1)]


RUNS = [
    *((job, name) for job in (LARGE, ONE_NODE, TWO_NODES) for name in NAMES),
    *(run for name in NAMES for run in recomputation_runs(name)),
]


def repeated_flops(counted: Counted, name: str) -> float:
    """The matmul FLOPs that recomputing one block adds."""
    once, again = (counted[run].matmul_flops for run in recomputation_runs(name))
    return again - once


def direct_gradients(job: Job, counts: Counts) -> dict[str, tuple[int, int]]:
    """How many were written straight into the reduce buffer, and of how many.

    Tensors are counted by the copies that were not made, and elements by the writes that were.
    """
    shapes = job.parameter_shapes()
    matrices = [shape for shape in shapes if len(shape) > 1]
    vectors = len(shapes) - len(matrices)
    return {
        "matrices": (len(matrices) - counts.copied_matrices, len(matrices)),
        "vectors": (vectors - counts.copied_vectors, vectors),
        "matrix_elements": (counts.direct_elements, sum(map(math.prod, matrices))),
    }


def figures(counted: Counted) -> dict[str, dict[str, Any]]:
    """Each figure for each contender."""
    by_name = {
        name: {
            "gradient_bytes_off_node": counted[LARGE, name].gradient_bytes_off_node,
            "direct_gradients": direct_gradients(TWO_NODES, counted[TWO_NODES, name]),
            "repeated_matmul_flops": repeated_flops(counted, name),
            "one_node_peak_live_bytes": counted[ONE_NODE, name].peak_live_bytes,
            "large_peak_live_bytes": counted[LARGE, name].peak_live_bytes,
        }
        for name in NAMES
    }
    return {key: {name: by_name[name][key] for name in NAMES} for key in by_name[OURS]}
