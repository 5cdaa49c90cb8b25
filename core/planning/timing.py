"""How long a replayed step takes, with one stream that computes and one for each process group.

The groups' streams overlap their latencies, but take turns with their bytes on a link.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from yafsdp.planning.machine import BANDWIDTH_SHARE, HOST_BANDWIDTH, Group, Machine
from yafsdp.planning.muon import muon_rounds
from yafsdp.planning.replay import Compute, Copy, Event, Issue, Step, Wait
from yafsdp.planning.setting import Setting
from yafsdp.planning.sharding import Sharded
from yafsdp.planning.tally import Cost
from yafsdp.planning.trace import StageCost

_ADAMW_KERNELS = 2 * 3  # for matrices and for vectors: a table, the update and the step counts


class Time(NamedTuple):
    compute_s: float
    exposed_s: float


class _Clock:
    def __init__(self, setting: Setting, machine: Machine, costs: Sequence[StageCost]) -> None:
        gpu, self._machine = machine.gpu, machine
        peak = gpu.fp32_flops if setting.dtype.itemsize == 4 else gpu.bf16_flops
        self._flops = peak * machine.matmul_share
        self._fp8_flops = gpu.fp8_flops * machine.matmul_share
        self._bandwidth = gpu.memory_bandwidth * BANDWIDTH_SHARE
        self._host_bandwidth = gpu.host_bandwidth * BANDWIDTH_SHARE
        self._costs, self._context = costs, Group(setting.context_size)
        self._free_at: defaultdict[Group, float] = defaultdict(float)
        self._links_free_at = [0.0, 0.0]
        self._done_at: dict[Issue, float] = {}
        self._now = 0.0

    def seconds(self, cost: Cost, share: float = 1.0) -> float:
        work = (cost.flops - cost.fp8_flops) / self._flops + cost.fp8_flops / self._fp8_flops
        work += cost.moved / self._bandwidth
        return share * work + cost.kernels * self._machine.launch_s

    def run(self, events: Sequence[Event], share: float) -> Time:
        """`share` is this micro-batch's size, of that for which the costs were traced."""
        start, exposed = self._now, 0.0
        for event in events:
            if isinstance(event, Compute):
                cost = self._costs[event.stage].of(event.phase)
                waits = self._exchange_s(cost, share)
                self._now += self.seconds(cost, share) + waits
                exposed += waits
            elif isinstance(event, Copy):
                self._now += self.seconds(Cost(moved=event.device_bytes, kernels=1))
                self._now += (staging := event.host_bytes / self._host_bandwidth)
                exposed += staging
            elif isinstance(event, Wait):
                self._now += (idle := max(0.0, self._done_at.get(event.issue, 0) - self._now))
                exposed += idle
            else:
                self._start(event)
                # A collective reads and writes memory that the compute stream would have used.
                moved = round(self._machine.transfer_traffic * event.nbytes)
                self._now += self.seconds(Cost(moved=moved, kernels=1))
        return Time(self._now - start - exposed, exposed)

    def _start(self, issue: Issue) -> None:
        machine, links = self._machine, self._links_free_at
        ready = self._done_at[issue.after] if issue.after else 0.0
        done = start = max(self._now, ready, self._free_at[issue.group])
        for link, busy in enumerate(machine.busy_s(issue.collective, issue.group, issue.nbytes)):
            if busy:
                links[link] = max(start, links[link]) + busy
                done = max(done, links[link])
        done += machine.delay_s(issue.collective, issue.group)
        self._done_at[issue] = self._free_at[issue.group] = done

    def _exchange_s(self, cost: Cost, share: float) -> float:
        """Nothing computes while the ranks of a split row exchange tokens for heads."""
        return sum(
            self._machine.collective_s(collective, self._context, round(share * nbytes))
            for collective, nbytes in cost.exchanges
        )


def compute_seconds(setting: Setting, machine: Machine, cost: Cost, share: float) -> float:
    return _Clock(setting, machine, ()).seconds(cost, share)


def time_step(
    setting: Setting, machine: Machine, model: Sharded, step: Step, costs: Sequence[StageCost]
) -> Time:
    count, size, last = setting.micro_batches(machine.gpus)
    clock, replayed = _Clock(setting, machine, costs), len(step.micro_batches)
    times = [
        clock.run(events, last / size if number == replayed else 1.0)
        for number, events in enumerate(step.micro_batches, 1)
    ]
    if count > replayed:
        times.append(Time(*(seconds * (count - replayed) for seconds in times[1])))

    # AdamW reads the shards and moments, and writes the master and the moments.
    trained = [flat for flat in model.flats if flat.trainable]
    copy = model.dtype.itemsize % 4
    moved = sum((16 + 12 + copy * (not f.fp8_groups)) * f.layout.shard_numel for f in trained)
    update = clock.seconds(Cost(moved=moved, kernels=_ADAMW_KERNELS))
    times.append(Time(max(update, model.offloaded * moved / HOST_BANDWIDTH), 0.0))
    for each in muon_rounds(model):  # Nothing overlaps a round's exchanges.
        waits = (machine.collective_s(e.collective, e.group, e.nbytes) for e in each.exchanges)
        times.append(Time(clock.seconds(each.cost), sum(waits)))
    return Time(*map(sum, zip(*times, strict=True)))
