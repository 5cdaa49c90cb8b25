"""Measures the links between ranks. Every rank calls each function."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

# A slow rank is slow with every partner, a healthy one with that rank only. Three rounds give
# each rank two partners even where it sits one round out.
ROUNDS = 3


def partner(rank: int, world_size: int, per_node: int, round_: int) -> int | None:
    """The rank that `rank` exchanges with in this round: on another node, if there is one."""
    if per_node == world_size:
        per_node = 1
    nodes = world_size // per_node
    node, local = divmod(rank, per_node)
    # A round-robin tournament. With an even count, the last node plays whoever would sit out.
    circle = nodes if nodes % 2 else nodes - 1
    sitting_out = round_ * (circle + 1) // 2 % circle  # twice this is the round, on the circle
    other = sitting_out if node == circle else (round_ - node) % circle
    if other == node:
        if circle == nodes:
            return None
        other = circle
    shift = round_ if node < other else -round_  # so that two nodes also vary their pairs
    return other * per_node + (local + shift) % per_node


def _best_time(operation: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The first call also connects and waits for latecomers, so it does not count."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        operation()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def all_reduce_rate(buffer: torch.Tensor, repeats: int) -> float:
    """Bytes a second through this rank's link: what nccl-tests calls bus bandwidth."""
    size = dist.get_world_size()
    seconds = _best_time(lambda: dist.all_reduce(buffer), buffer.device, repeats)
    return buffer.nbytes * 2 * (size - 1) / size / seconds


def exchange(buffer: torch.Tensor, peer: int) -> None:
    """Sends one half of `buffer` while receiving the other."""
    outgoing, incoming = buffer.chunk(2)
    both = [dist.P2POp(dist.isend, outgoing, peer), dist.P2POp(dist.irecv, incoming, peer)]
    for work in dist.batch_isend_irecv(both):
        work.wait()


def own_rate(buffer: torch.Tensor, per_node: int, repeats: int) -> float:
    """Bytes a second each way with this rank's fastest partner.

    A collective cannot show which rank is slow, since all of them wait for it.
    """

    def rate_with(peer: int) -> float:
        seconds = _best_time(lambda: exchange(buffer, peer), buffer.device, repeats)
        return buffer.nbytes / 2 / seconds

    rank, size = dist.get_rank(), dist.get_world_size()
    peers = [partner(rank, size, per_node, round_) for round_ in range(ROUNDS)]
    return max(rate_with(peer) for peer in peers if peer is not None)
