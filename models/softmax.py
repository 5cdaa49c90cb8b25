"""The distribution over tokens that a sampler draws from, for a loss that must agree with it."""

from typing import Any, NamedTuple

from torch import Tensor

# As a logit's bias this leaves no probability. It is finite, since a slice of the vocabulary
# that held only infinities would give NaN.
_NEVER = -1e9


class Softmax(NamedTuple):
    temperature: float = 1.0
    # bool [V]: the ids that have no probability. Some heads give no logits to the last of them.
    excluded: Tensor | None = None

    def logits(self, logits: Tensor) -> Tensor:
        """From the model's logits [..., V] to this distribution's, in fp32."""
        logits = logits.float() if self.temperature == 1 else logits.float() / self.temperature
        if self.excluded is None:
            return logits
        return logits.masked_fill(self.excluded[: logits.shape[-1]], _NEVER)

    def loss_options(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> dict[str, Any]:
        """The keywords of `linear_cross_entropy`, for a head that has these of its own.

        A cap would lift the excluded logits again, so the two do not go together.
        """
        if self.excluded is not None:
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            bias = bias.masked_fill(self.excluded[: len(weight)], _NEVER)
        # cap * tanh(x / cap) / t is the same function of x / t with the cap cap / t.
        cap = softcap and softcap / self.temperature
        return {"bias": bias, "scale": scale / self.temperature, "softcap": cap}


PLAIN = Softmax()
