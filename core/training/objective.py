"""The base class of what a run minimises. Each file in `objectives/` holds one subclass.

Note [Sums, then one division]
An objective returns sums over a micro-batch, never means. The step divides them by its global
count, so the split over ranks and micro-batches changes only rounding, and a micro-batch with no
targets adds zero.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from yafsdp.data import Batch, Step
from yafsdp.data.layouts import DataLayout
from yafsdp.training.errors import ObjectiveError
from yafsdp.training.protocols import LanguageModel

EXPERT_LOAD = "expert_load"


def token_losses(model: LanguageModel, batch: Batch, **options: Any) -> Tensor:
    """fp32 [T]: the negative log-likelihood of each target, and 0 where there is none."""
    inputs = batch.tokens, batch.positions, batch.cu_seqlens, batch.max_seqlen, batch.targets
    return model(*inputs, **options)


def _are_sums(sums: Any) -> bool:
    named = isinstance(sums, dict) and {"loss", "count"} <= sums.keys()
    return named and all(isinstance(each, Tensor) and each.ndim == 0 for each in sums.values())


class Objective(abc.ABC):
    """A subclass also takes the keys of the recipe's section of its name, if there is one."""

    layout: ClassVar[DataLayout]
    # Whether the loss always compares the model with its starting weights.
    has_reference: ClassVar[bool] = False
    updates = 1  # Optimizer updates on each step's batches.

    def __init__(self, reference: LanguageModel | None = None) -> None:
        self.reference = reference

    @abc.abstractmethod
    def sums(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        """0-d sums: `loss`, the `count` of its terms, and whatever else is logged as a mean."""

    @abc.abstractmethod
    def count(self, step: Step) -> int:
        """The sum of `count` over all ranks and micro-batches, known before they run."""

    def count_by_sample(self, batch: Batch, bounds: Tensor, count: Tensor) -> Tensor:
        """Each sample's part of the batch's `count`. `bounds` are their places in the row."""
        samples = len(bounds) - 1
        return count.expand(samples) / max(1, samples)

    def __call__(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        """`sums`, and the model's `aux_loss` if it has one, which is minimised with `loss`.

        A mixture of experts also gives `EXPERT_LOAD`: this rank's counts, [layers, experts].
        """
        sums, extra = self.sums(model, batch), None
        if not _are_sums(sums):
            raise ObjectiveError(
                f"{type(self).__name__}.sums must return a dict of 0-d tensors that has `loss` and "
                f"`count`, not {sums!r:.200}"
            )
        if (routing := model.pop_routing()) is not None:
            bounds = batch.sample_bounds
            if bounds is None:
                bounds = batch.cu_seqlens[:: len(batch.cu_seqlens) - 1].contiguous()
            counts = self.count_by_sample(batch, bounds, sums["count"])
            extra = routing.balancing_loss(bounds, counts)
            sums = sums | {EXPERT_LOAD: routing.load * min(1, batch.samples)}
        if (mean := model.pop_auxiliary_loss()) is not None:
            extra = mean * sums["count"]
        return sums if extra is None else sums | {"aux_loss": extra}

    @classmethod
    def allows_dropout(cls) -> bool:
        """Not where the model must agree with a reference, or with its own sampling."""
        return not (cls.has_reference or cls.layout.online)

    @torch.no_grad()
    def reference_losses(self, model: LanguageModel, batch: Batch, **options: Any) -> Tensor:
        """Under LoRA the frozen base serves as the reference."""
        if self.reference is not None:
            return token_losses(self.reference, batch, **options)
        with model.adapters_disabled():
            return token_losses(model, batch, **options)

    @classmethod
    def flops_per_token(cls, model_flops: Callable[[int], int], seq_len: int, lora: bool) -> float:
        """PaLM's count, less the weight gradients that LoRA spares, plus a reference's forward."""
        full = model_flops(seq_len)
        spared = model_flops(0) / 3 if lora else 0
        return full - spared + (full / 3 if cls.has_reference else 0)
