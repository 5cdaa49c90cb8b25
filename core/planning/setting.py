"""What a plan needs to know of a run. The fields mean what a recipe's keys do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from yafsdp.engine.topology import Reduction
from yafsdp.models import LoraConfig, ModelSpec
from yafsdp.planning.flops import causal_flops_per_token
from yafsdp.training.objectives import objective_class


@dataclass(frozen=True)
class Rollout:
    """The recipe's `grpo` keys that cost memory or time."""

    group_size: int = 8
    max_new_tokens: int = 256
    batch_size: int = 64
    keep_gathered: bool | Literal["auto"] = "auto"
    updates: int = 1
    has_reference: bool = False


@dataclass(frozen=True)
class Setting:
    model: ModelSpec
    seq_len: int
    global_batch_size: int
    micro_batch_size: int = 1
    objective: str = "pretrain"
    dtype: torch.dtype = torch.bfloat16
    recompute_layers: int = 0
    lora: LoraConfig | None = None
    fused: bool = True
    compile: bool = False
    attention: str = "auto"
    mode: Literal["full", "zero2", "hybrid", "hpz"] = "full"
    group_size: int | None = None
    offload: bool = False
    memory_budget: int = 0
    reduce: Literal["auto"] | Reduction = "auto"
    quantize_gathers: bool = False
    recompute_mode: Literal["full", "selective"] = "full"
    fp8: bool = False
    optimizer: Literal["adamw", "muon"] = "adamw"
    auto: tuple[str, ...] = ()  # the fields whose values `advice.choose` picks
    context_size: int = 1
    rollout: Rollout | None = None  # Without it, a plan for grpo has only the training passes.

    @property
    def has_reference(self) -> bool:
        asked = self.rollout is not None and self.rollout.has_reference
        return asked or objective_class(self.objective).has_reference

    @property
    def answers_per_prompt(self) -> int:
        return self.rollout.group_size if self.rollout else 1

    @property
    def samples_per_step(self) -> int:
        return self.global_batch_size * self.answers_per_prompt

    @property
    def documents_per_sample(self) -> int:
        return objective_class(self.objective).layout.documents_per_sample

    @property
    def tokens_per_step(self) -> int:
        """Every example counts as `seq_len` tokens long."""
        return self.samples_per_step * self.documents_per_sample * self.seq_len

    def micro_batches(self, ranks: int) -> tuple[int, int, int]:
        """How many a rank runs in a step, their size, and the size of the last.

        The ranks that split a row run the same ones.
        """
        samples = -(-self.samples_per_step // max(1, ranks // self.context_size))
        size = min(self.micro_batch_size, samples)
        count = -(-samples // size)
        return count, size, samples - (count - 1) * size

    @property
    def model_flops_per_token(self) -> float:
        return self._flops_per_token(self.model.flops_per_token, self.seq_len)

    def _flops_per_token(self, model_flops: Callable[[int], int], length: int) -> float:
        count, rollout = objective_class(self.objective).flops_per_token, self.rollout
        flops = count(model_flops, length, self.lora is not None)
        if rollout is None:
            return flops
        # Sampling and the reference cost a forward each.
        return rollout.updates * flops + (1 + rollout.has_reference) * model_flops(length) / 3

    def bf16_flops_per_token(self, length: int, causal: bool = True) -> float:
        """What MFU holds against the bf16 peak.

        Attention counts only the keys that a query may see, or without `causal` all of them, as
        PaLM does. An fp8 FLOP counts half, as its peak is double.
        """
        model, spared = self.model, 0
        if self.fp8 and model.llama:
            head = 6 * model.llama.vocab_size * model.llama.hidden_size
            spared = (model.flops_per_token(0) - head) // 2
        flops = causal_flops_per_token if causal else ModelSpec.flops_per_token
        return self._flops_per_token(lambda tokens: flops(model, tokens) - spared, length)
