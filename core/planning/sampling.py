"""The memory and time of a rollout, in which every answer is taken to reach its limit."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from yafsdp import models
from yafsdp.generation.decoding import PREFILL_TOKENS
from yafsdp.generation.sampling import USABLE_SHARE
from yafsdp.planning.machine import BANDWIDTH_SHARE, Machine
from yafsdp.planning.setting import Setting
from yafsdp.planning.sharding import Sharded, count_blocks
from yafsdp.planning.timing import Time, compute_seconds
from yafsdp.planning.trace import StageCost

# Assumed: what Python needs to launch a kernel. With one token a row, the GPU often waits for that.
_HOST_LAUNCH_S = 15e-6
_CACHE_KERNELS = 2  # In each block, the writes of the new key and value.
_LOGIT_COPIES = 4  # In fp32: the logits, their log-softmax, its exponential, and that in blocks.


class SamplingMemory(NamedTuple):
    """Bytes on one GPU while it samples, beside the shards, the optimizer and the buffers."""

    cache: int
    weights: int  # 0 if they are gathered for each token
    scratch: int
    gathered: bool


@functools.lru_cache(maxsize=64)
def _cached_per_token(spec: models.ModelSpec, fused: bool, longest: int) -> int:
    return models.build(spec, fused=fused).cached_per_token(longest)


class SamplingCosts:
    def __init__(
        self, setting: Setting, machine: Machine, model: Sharded, costs: Sequence[StageCost]
    ) -> None:
        assert setting.rollout
        self._setting, self._rollout = setting, setting.rollout
        self._machine, self._model, self._costs = machine, model, costs
        self._answers = -(-setting.samples_per_step // machine.gpus)
        self._prompt = setting.seq_len - self._rollout.max_new_tokens
        self._flat_bytes = [f.layout.numel * f.gather_size(model.dtype) for f in model.flats]
        per_token = _cached_per_token(setting.model, setting.fused, setting.seq_len)
        self._token_bytes = per_token * model.dtype.itemsize
        # The stages were traced for one rank's share of a micro-batch.
        size = setting.micro_batches(machine.gpus)[1]
        self._traced_tokens = size * setting.seq_len / setting.context_size

    def memory(self, free_bytes: int) -> SamplingMemory:
        """It decides as the sampler does whether the weights stay gathered."""
        setting, rollout = self._setting, self._rollout
        batch = min(self._answers, rollout.batch_size)
        cache = batch * setting.seq_len * self._token_bytes
        weights = sum(itertools.compress(self._flat_bytes, self._model.slots.sharing()))
        fits = not weights or weights + cache <= USABLE_SHARE * free_bytes
        gathered = fits if rollout.keep_gathered == "auto" else rollout.keep_gathered
        prefill = min(self._prefill_tokens(batch), max(PREFILL_TOKENS, self._prompt))
        tokens = prefill if self._token_bytes else batch * setting.seq_len
        block = max(cost.inference.peak for cost in self._costs[:-1])
        logits = _LOGIT_COPIES * 4 * batch * setting.model.vocab_size
        scratch = logits + int(block * tokens / self._traced_tokens)
        return SamplingMemory(cache, weights * gathered, scratch, gathered)

    def time(self, gathered: bool) -> Time:
        machine, rollout = self._machine, self._rollout
        gathers = sum(
            machine.collective_s("all_gather", self._model.shards, n) for n in self._flat_bytes
        )
        whole, rest = divmod(self._answers, rollout.batch_size)
        compute, exposed = 0.0, gathers * gathered
        for count, batch in ((whole, rollout.batch_size), (bool(rest), rest)):
            tokens = self._prefill_tokens(batch)
            prefills = -(-tokens // max(PREFILL_TOKENS, self._prompt))
            steps = (rollout.max_new_tokens - 1, self._token_s(batch))
            for calls, seconds in ((prefills, self._forward_s(tokens / max(1, prefills))), steps):
                compute += count * calls * seconds
                exposed += 0 if gathered else count * calls * max(0.0, gathers - seconds)
        return Time(compute, exposed)

    def _prefill_tokens(self, batch: int) -> int:
        return -(-batch // self._rollout.group_size) * self._prompt

    def _forward_s(self, tokens: float) -> float:
        """Of the blocks. The head sees only one token of each text."""
        share, setting = tokens / self._traced_tokens, self._setting
        costs = (cost.inference for cost in self._costs[:-1])
        return sum(compute_seconds(setting, self._machine, cost, share) for cost in costs)

    def _token_s(self, batch: int) -> float:
        """One more token for each of `batch` sequences, halfway through their answers."""
        setting, machine = self._setting, self._machine
        length = self._prompt + self._rollout.max_new_tokens / 2
        if not self._token_bytes:
            return self._forward_s(batch * length)
        bandwidth = machine.gpu.memory_bandwidth * BANDWIDTH_SHARE
        matmuls = max(sum(self._flat_bytes) / bandwidth, self._forward_s(batch))
        kernels = sum(cost.inference.kernels for cost in self._costs[:-1])
        kernels += _CACHE_KERNELS * count_blocks(setting.model)
        device = matmuls + batch * length * self._token_bytes / bandwidth
        return max(device, kernels * _HOST_LAUNCH_S)
