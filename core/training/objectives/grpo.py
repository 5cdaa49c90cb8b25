"""GRPO: the mean over answer tokens of -min(r A, clip(r) A) + beta r KL.

A is the advantage of the token's answer within its group. r is the token's probability over the one
that it had before the rollout's first update. KL estimates the divergence from the reference as
q - log q - 1, where q is the reference's probability over the model's. With the factor r, its
gradient is that of the divergence.

Note [Equal groups]
A group of equal rewards has no advantage, so without a KL term it is not run through the model.
The mean is still over the tokens of all groups: the other advantages are scaled to make it so.
"""

import torch
from torch import Tensor

from yafsdp.data import IGNORE, Batch
from yafsdp.data.layouts import PROMPTS
from yafsdp.models.softmax import Softmax
from yafsdp.training.objective import token_losses
from yafsdp.training.objectives.pretrain import NextToken
from yafsdp.training.online.batches import RolloutBatch
from yafsdp.training.protocols import LanguageModel

_LEAST_SPREAD = 1e-4  # It is added to a group's standard deviation.


class GroupRelative(NextToken):
    layout = PROMPTS

    def __init__(
        self,
        reference: LanguageModel | None,
        *,
        softmax: Softmax,
        beta: float,
        updates: int,
        clip_low: float,
        clip_high: float,
    ) -> None:
        super().__init__(reference)
        self.softmax, self.beta, self.updates = softmax, beta, updates
        self.clip_range = 1 - clip_low, 1 + clip_high

    @property
    def skips_equal_groups(self) -> bool:
        """A user's variant may have a use for them."""
        return not self.beta and type(self) is GroupRelative

    def advantages(self, rewards: Tensor) -> Tensor:
        """Both are fp64 [prompts, group_size]."""
        rewards = rewards - rewards[:, :1]  # Equal rewards now cancel exactly, unlike their mean.
        spread = rewards.std(1, keepdim=True) + _LEAST_SPREAD
        return (rewards - rewards.mean(1, keepdim=True)) / spread

    def sums(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(batch, RolloutBatch)
        options = {"softmax": self.softmax, "prefixes": batch.prefixes}
        if self.beta and "reference" not in batch.kept:
            batch.kept["reference"] = -self.reference_losses(model, batch, **options)
        # Where there is no target, all log-probabilities are 0, and so is every term.
        log_probs = -token_losses(model, batch, **options)
        old = batch.kept.setdefault("old", log_probs.detach())
        ratios = (log_probs - old).exp()
        plain = ratios * batch.advantages
        clipped = ratios.clamp(*self.clip_range) * batch.advantages
        sums = {
            "loss": -torch.minimum(plain, clipped).sum(),
            "count": (batch.targets != IGNORE).sum(),
            "logprob_gap": (old - batch.sampled_log_probs).abs().sum(),
        }
        if self.updates > 1:
            sums["clipped"] = (clipped < plain).sum()
        if self.beta:
            log_q = batch.kept["reference"] - log_probs
            sums["kl"] = (ratios * (log_q.expm1() - log_q)).sum()
            sums["loss"] = sums["loss"] + self.beta * sums["kl"]
        return sums


OBJECTIVE = GroupRelative
