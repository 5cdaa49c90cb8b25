"""One setting on one machine: its memory, and its time."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from yafsdp.engine.gather_schedule import Phase
from yafsdp.planning.host import HostMemory, host_memory
from yafsdp.planning.machine import GIB, Group, Machine
from yafsdp.planning.muon import muon_rounds
from yafsdp.planning.replay import REPLAYED_MICRO_BATCHES, Compute, Issue, Step, replay
from yafsdp.planning.sampling import SamplingCosts, SamplingMemory
from yafsdp.planning.setting import Setting
from yafsdp.planning.sharding import Sharded, shard
from yafsdp.planning.timing import Time, time_step
from yafsdp.planning.trace import Costs, StageCost, stage_costs

# Assumed: CUDA's context, NCCL's rings and cuBLAS's buffers, and what the allocator cannot reuse.
_FIXED_RESERVE = 2 * GIB
_RESERVE_SHARE = 0.05
_CPU_RESERVE = GIB // 2


class Memory(NamedTuple):
    """Bytes on one GPU, at the peak of a step."""

    shards: int
    optimizer: int
    buffers: int
    activations: int
    logits: int
    reserve: int


@dataclass(frozen=True)
class Plan:
    """Each figure is worked out when it is first asked for."""

    setting: Setting
    machine: Machine

    @functools.cached_property
    def _model(self) -> Sharded:
        return shard(self.setting, self.machine)

    @functools.cached_property
    def _reference(self) -> Sharded | None:
        needed = self.setting.has_reference and self.setting.lora is None
        return shard(self.setting, self.machine, reference=True) if needed else None

    @functools.cached_property
    def _step(self) -> Step:
        count = min(self.micro_batches, REPLAYED_MICRO_BATCHES)
        sinks = tuple(cost.backward.sinks for cost in self._costs)
        return replay(self._model, self._reference, self.setting.has_reference, count, sinks)

    @functools.cached_property
    def _traced(self) -> Costs:
        setting, gpus = self.setting, self.machine.gpus
        if gpus % setting.context_size:
            raise ValueError(f"context_size {setting.context_size} does not divide {gpus} GPUs")
        _, size, _ = setting.micro_batches(gpus)
        return stage_costs(setting, size, self.machine.gpu.cuda, self._model.sinks)

    @property
    def _costs(self) -> list[StageCost]:
        return self._traced.stages

    @property
    def estimated(self) -> bool:
        """Whether the model cannot be traced, so that a LLaMA of its size stands in for it."""
        return self._traced.estimated

    @property
    def _state_bytes(self) -> tuple[int, int]:
        reference = self._reference.shard_bytes if self._reference else 0
        return self._model.shard_bytes + reference, self._model.optimizer_bytes

    @property
    def micro_batches(self) -> int:
        return self.setting.micro_batches(self.machine.gpus)[0]

    @property
    def trained_parameters(self) -> int:
        return sum(sum(flat.layout.numels) for flat in self._model.flats if flat.trainable)

    @property
    def trained_state_bytes(self) -> int:
        """Of all ranks together: fp32 weights, each with AdamW's two moments or Muon's one."""
        return 4 * (3 * self.trained_parameters - self._model.muon_numel)

    @property
    def _frozen_bytes(self) -> int:
        """Of all ranks together: a LoRA base or a reference, as a checkpoint holds it."""
        flats = (*self._model.flats, *(self._reference.flats if self._reference else ()))
        frozen = (flat for flat in flats if not flat.trainable)
        return sum(sum(flat.layout.numels) * flat.copy_size(self.setting.dtype) for flat in frozen)

    @property
    def checkpoint_bytes(self) -> int:
        """What is trained with its optimizer's state, and any LoRA base or reference."""
        return self.trained_state_bytes + self._frozen_bytes

    @property
    def flops(self) -> float:
        """What one rank computes for an update, with all that it computes twice."""
        count, size, last = self.setting.micro_batches(self.machine.gpus)
        each = sum(cost.forward.flops + cost.backward.flops for cost in self._costs)
        if self.setting.has_reference:
            each += sum(cost.inference.flops for cost in self._costs)
        muon = sum(part.first_rank_flops for part in muon_rounds(self._model))
        return each * (count - 1 + last / size) + muon

    @functools.cached_property
    def memory(self) -> Memory:
        costs, model, machine = self._costs, self._model, self.machine
        live, peaks = 0, []
        for cost in (*(c.forward for c in costs), *(c.backward for c in reversed(costs))):
            peaks.append(live + cost.peak)
            live += cost.change
        head, peak, buffers = costs[-1], max(peaks), self._step.buffer_bytes
        logits = max(head.forward.peak, head.forward.change + head.backward.peak)
        shards = optimizer = 0
        if not model.offloaded:
            shards, optimizer = self._state_bytes
            # Gradient shards count for what they add to the peak of the passes.
            shards += self._peak_with_gradients(peaks) - peak - model.gradient_bytes
        rounds = muon_rounds(model)
        # Muon's scratch memory comes when the activations have gone, and all gradients are there.
        scratch = max((each.cost.peak for each in rounds), default=0)
        optimizer += max(0, scratch + (not model.offloaded) * self._state_bytes[0] - shards - peak)
        reserve = _FIXED_RESERVE if machine.gpu.cuda else _CPU_RESERVE
        reserve += int(_RESERVE_SHARE * (shards + optimizer + buffers + peak))
        if model.route.collective == "all_to_all":
            reserve += sum(map(machine.connection_bytes, model.hops))
        if any(issue.collective == "all_to_all" for each in rounds for issue in each.exchanges):
            reserve += machine.connection_bytes(model.shards)  # Muon has the mesh's own group.
        reserve += machine.connection_bytes(Group(self.setting.context_size))
        return Memory(shards, optimizer, buffers, peak - logits, logits, reserve)

    def _peak_with_gradients(self, peaks: Sequence[int]) -> int:
        """`peaks` are those of each stage's forward and then of its backward, in their order.

        A step starts with no gradient shards. Its first backward makes them one by one.
        """
        _, size, last = self.setting.micro_batches(self.machine.gpus)
        most = whole = self._model.gradient_bytes
        for events in self._step.micro_batches:
            visits = [event for event in events if isinstance(event, Compute)]
            backward = {v.stage: v.gradient_bytes for v in visits if v.phase is Phase.BACKWARD}
            stages = range(len(self._costs))
            held = [visits[0].gradient_bytes for _ in stages]
            held += [backward.get(stage, whole) for stage in reversed(stages)]
            samples = last if events is self._step.micro_batches[-1] else size
            most = max(most, *(p * samples // size + h for p, h in zip(peaks, held, strict=True)))
        return most

    @property
    def host_bytes(self) -> int:
        """What each rank offloads."""
        return sum(self._state_bytes) if self._model.offloaded else 0

    @functools.cached_property
    def host_memory(self) -> HostMemory:
        return host_memory(self._model, self._reference, self.machine)

    @property
    def node_host_bytes(self) -> int:
        """All that a node's ranks keep in host memory, beside what `memory` counts."""
        return sum(self.host_memory)

    @functools.cached_property
    def _sampling(self) -> SamplingCosts:
        return SamplingCosts(self.setting, self.machine, self._model, self._costs)

    @property
    def _resting_bytes(self) -> int:
        """What a GPU holds between steps, with the reserve of a step."""
        model, memory = self._model, self.memory
        state = 0 if model.offloaded else sum(self._state_bytes) - model.gradient_bytes
        return state + memory.buffers + memory.reserve

    @functools.cached_property
    def sampling_memory(self) -> SamplingMemory | None:
        """`memory` is that of the training passes, which come after the sampling."""
        if self.setting.rollout is None:
            return None
        return self._sampling.memory(self.machine.gpu.memory_bytes - self._resting_bytes)

    @property
    def sampling_peak_bytes(self) -> int:
        if (memory := self.sampling_memory) is None:
            return 0
        return self._resting_bytes + memory.cache + memory.weights + memory.scratch

    @functools.cached_property
    def sampling_time(self) -> Time:
        """It is a part of `time`."""
        memory = self.sampling_memory
        return self._sampling.time(memory.gathered) if memory else Time(0.0, 0.0)

    @property
    def peak_bytes(self) -> int:
        return max(sum(self.memory), self.sampling_peak_bytes)

    @property
    def tensor_bytes(self) -> int:
        return self.peak_bytes - self.memory.reserve

    @property
    def spare_bytes(self) -> int:
        """Negative if the plan does not fit."""
        return self.machine.gpu.memory_bytes - self.peak_bytes

    @property
    def spare_tensor_bytes(self) -> int:
        """The tensors that would still fit, with their share of the reserve."""
        return int(self.spare_bytes / (1 + _RESERVE_SHARE))

    @property
    def fits(self) -> bool:
        state = sum(self._state_bytes) - self.host_bytes  # This often decides, with no replay.
        return state <= self.machine.gpu.memory_bytes and self.spare_bytes >= 0

    @property
    def _update_time(self) -> Time:
        return time_step(self.setting, self.machine, self._model, self._step, self._costs)

    @functools.cached_property
    def time(self) -> Time:
        times = [self._update_time, self.sampling_time]
        if (rollout := self.setting.rollout) and rollout.updates > 1:
            # Only the first update runs the reference.
            later = dataclasses.replace(rollout, has_reference=False)
            plan = Plan(dataclasses.replace(self.setting, rollout=later), self.machine)
            times += [plan._update_time] * (rollout.updates - 1)
        return Time(*map(sum, zip(*times, strict=True)))

    @property
    def step_s(self) -> float:
        return sum(self.time)

    @property
    def tokens_per_s(self) -> float:
        return self.setting.tokens_per_step / self.step_s

    @property
    def mfu(self) -> float:
        """Attention counts only the keys that a query may see, as in the trainer's `mfu`."""
        peak = self.machine.gpus * self.machine.gpu.bf16_flops
        return self.tokens_per_s * self.setting.bf16_flops_per_token(self.setting.seq_len) / peak

    def collectives(self) -> Iterator[Issue]:
        """Those of one update, in the order in which a rank issues them."""
        replayed, context = self._step.micro_batches, Group(self.setting.context_size)
        count, size, last = self.setting.micro_batches(self.machine.gpus)
        for number in range(1, count + 1):
            samples = last if number == count else size
            for event in replayed[-1 if number == count else min(number - 1, 1)]:
                if isinstance(event, Issue):
                    yield event
                elif isinstance(event, Compute):
                    for collective, nbytes in self._costs[event.stage].of(event.phase).exchanges:
                        yield Issue(collective, context, nbytes * samples // size)
        yield from (issue for each in muon_rounds(self._model) for issue in each.issued)
