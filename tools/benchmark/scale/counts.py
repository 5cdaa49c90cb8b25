"""The figures of one contender on one job, from its trace."""

from typing import NamedTuple

from tools.benchmark.scale import network, timing
from tools.benchmark.scale.contenders import Job, trace_of
from yafsdp.planning import Gpu, Machine


class Counts(NamedTuple):
    """Of one step. The bytes off a node are a whole node's, and the rest are one rank's."""

    gradient_bytes_off_node: int
    weight_bytes_off_node: int
    matmul_flops: float
    attention_flops: float
    peak_live_bytes: int
    direct_elements: int
    copied_matrices: int
    copied_vectors: int
    predicted_step_s: float


def count(job: Job, contender: str, gpu: Gpu) -> Counts:
    trace = trace_of(job, contender)
    copied_matrices = sum(len(shape) > 1 for shape in trace.copied_gradients)
    return Counts(
        *network.off_node(trace),
        trace.matmul_flops,
        trace.attention_flops,
        trace.peak_bytes,
        trace.direct_elements,
        copied_matrices,
        len(trace.copied_gradients) - copied_matrices,
        timing.step_s(trace, Machine(gpu, job.gpus)),
    )
