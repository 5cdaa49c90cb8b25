"""Pre-training: cross-entropy, as the mean over all target tokens."""

from torch import Tensor

from yafsdp.data import IGNORE, Batch, Step
from yafsdp.data.layouts import TEXT
from yafsdp.training.objective import Objective, token_losses
from yafsdp.training.protocols import LanguageModel


class NextToken(Objective):
    layout = TEXT

    def sums(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        return {"loss": token_losses(model, batch).sum(), "count": (batch.targets != IGNORE).sum()}

    def count(self, step: Step) -> int:
        return step.targets


OBJECTIVE = NextToken
