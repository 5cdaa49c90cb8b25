"""The learning rate as a pure function of the step, so that it has no state to save."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LRSchedule:
    peak: float
    warmup_steps: int
    decay_steps: int
    shape: str = "cosine"  # or "linear", "constant", "wsd"
    floor_ratio: float = 0.1
    decay_ratio: float = 0.1  # "wsd" holds the peak until this last share of `decay_steps`.

    def __call__(self, step: int) -> float:
        """The rate of `step`, counted from 1.

        The decay starts from the peak and would reach the floor one step after `decay_steps`,
        so that no step is wasted on a rate of zero.
        """
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.shape == "constant":
            return self.peak
        start = self.warmup_steps
        if self.shape == "wsd":
            start = max(start, self.decay_steps - round(self.decay_ratio * self.decay_steps))
        done = min(1, max(0, step - 1 - start) / max(1, self.decay_steps - start))
        left = (1 + math.cos(math.pi * done)) / 2 if self.shape == "cosine" else 1 - done
        return self.peak * (self.floor_ratio + (1 - self.floor_ratio) * left)
