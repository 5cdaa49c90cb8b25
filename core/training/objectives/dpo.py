"""DPO: the mean over pairs of -log sigmoid(chosen reward - rejected reward).

The reward of an answer is beta * log(policy / reference).
"""

import torch.nn.functional as F
from torch import Tensor

from yafsdp.data import Batch, Step
from yafsdp.data.layouts import PREFERENCES
from yafsdp.training.objective import Objective, token_losses
from yafsdp.training.protocols import LanguageModel


class DirectPreference(Objective):
    layout = PREFERENCES
    has_reference = True

    def __init__(self, reference: LanguageModel | None, beta: float) -> None:
        super().__init__(reference)
        self.beta = beta

    def sums(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        # Subtracting per token makes equal models cancel exactly, and leaves small terms to sum.
        log_ratios = self.reference_losses(model, batch) - token_losses(model, batch)  # [T]
        running = F.pad(log_ratios.double().cumsum(0), (1, 0))
        totals = running.index_select(0, batch.cu_seqlens)  # [D + 1]
        rewards = self.beta * totals.diff()[: 2 * batch.samples].float()  # empty for a filler
        chosen, rejected = rewards.view(batch.samples, 2).unbind(1)
        margins = chosen - rejected
        return {
            "loss": -F.logsigmoid(margins).sum(),
            "count": margins.new_full((), batch.samples),
            "reward_margin": margins.sum(),
            "reward_accuracy": (margins > 0).sum(),
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
        }

    def count(self, step: Step) -> int:
        return step.samples


OBJECTIVE = DirectPreference
