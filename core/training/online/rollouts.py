"""Turns a step's prompts into its micro-batches, and scores the model on held-out prompts."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from yafsdp.data import Step
from yafsdp.data.samples import Prompt
from yafsdp.generation.decoding import Sampling
from yafsdp.parallel.dims import ParallelDims
from yafsdp.training.errors import ObjectiveError
from yafsdp.training.objectives.grpo import GroupRelative
from yafsdp.training.online.batches import Episode, micro_batches
from yafsdp.training.online.judging import Group, Judge

_GROUPS_SHOWN = 2


@dataclass(frozen=True, kw_only=True)
class Rollout(Step):
    """`samples` counts prompts, and `tokens` each answer with its prompt."""

    metrics: dict[str, float]
    examples: list[dict[str, Any]]  # The best and the worst answer of a few groups.


@dataclass
class Rollouts:
    """Every rank builds one, and makes the same calls."""

    judge: Judge
    objective: GroupRelative
    sampling: Sampling
    group_size: int
    mask_truncated: bool
    micro_batch_size: int
    dims: ParallelDims

    def roll_out(self, prompts: Sequence[Prompt], first_position: int) -> Rollout:
        began = time.perf_counter()
        # Each token's batch has another size, and a compiled block would gain nothing.
        with torch.compiler.set_stance("force_eager"):
            groups = self.judge.groups(prompts, first_position, self.group_size, self.sampling)
        seconds = time.perf_counter() - began
        rewards = np.array([[answer.reward for answer in group.answers] for group in groups])
        equal = rewards.min(1) == rewards.max(1)
        episodes = self._episodes(groups, rewards, equal)
        answers = [answer for group in groups for answer in group.answers]
        drawn = sum(len(answer.tokens) for answer in answers)
        metrics = self.judge.means(groups) | {
            "reward_std": float(rewards.std(1, ddof=1).mean()),
            "equal_groups": float(equal.mean()),
            "entropy": sum(answer.entropy for answer in answers) / drawn,
            "sampling_s": seconds,
        }
        rank, ranks = self.dims.data_parallel_rank, self.dims.data_parallel_size
        return Rollout(
            batches=micro_batches(episodes, self.micro_batch_size, rank, ranks),
            targets=_targets(episodes),
            tokens=drawn + self.group_size * sum(len(prompt.tokens) for prompt in prompts),
            samples=len(prompts),
            metrics=metrics if episodes else metrics | {"logprob_gap": math.nan},
            examples=[each for group in groups[:_GROUPS_SHOWN] for each in self._extremes(group)],
        )

    def _episodes(
        self, groups: Sequence[Group], rewards: np.ndarray, equal: np.ndarray
    ) -> list[Episode]:
        """Those that the step trains on. See Note [Equal groups]."""
        advantages = self._advantages(rewards)
        by_group = [
            [
                Episode(group.prompt.tokens, answer, advantage)
                for answer, advantage in zip(group.answers, own, strict=True)
                if not (self.mask_truncated and answer.truncated)
            ]
            for group, own in zip(groups, advantages, strict=True)
        ]
        counted = list(itertools.chain(*by_group))
        if not self.objective.skips_equal_groups:
            return counted
        kept = list(itertools.chain(*itertools.compress(by_group, ~equal)))
        share = _targets(kept) / max(1, _targets(counted))
        return [episode._replace(advantage=share * episode.advantage) for episode in kept]

    def _advantages(self, rewards: np.ndarray) -> list[list[float]]:
        found = self.objective.advantages(torch.tensor(rewards))  # A copy, which it may write to.
        shaped = isinstance(found, torch.Tensor) and found.shape == rewards.shape
        if not (shaped and found.isfinite().all()):
            raise ObjectiveError(
                f"{type(self.objective).__name__}.advantages must return a finite tensor of the "
                f"rewards' shape {list(rewards.shape)}, not {found!r:.200}"
            )
        return found.tolist()

    def _extremes(self, group: Group) -> list[dict[str, Any]]:
        worst, *_, best = sorted(group.answers, key=lambda answer: answer.reward)
        return self.judge.records(Group(group.prompt, [best, worst]))

    def evaluate(
        self, held_out: Mapping[str, Iterable[Prompt]], interrupted: Callable[[], bool]
    ) -> dict[str, float]:
        """The means of one greedy answer to each prompt, or nothing once `interrupted`.

        The `loss` is minus the reward, so the best checkpoint is the one with the highest reward.
        """
        greedy, stopped = dataclasses.replace(self.sampling, temperature=0), False

        def stops() -> bool:
            nonlocal stopped
            return (stopped := stopped or interrupted())

        with torch.compiler.set_stance("force_eager"):
            sources = {
                name: list(self.judge.stream(prompts, 1, greedy, stops))
                for name, prompts in held_out.items()
            }
        if stopped:
            return {}
        means = self.judge.means(itertools.chain(*sources.values()))
        for name, groups in sources.items() if len(sources) > 1 else ():
            means[f"loss/{name}"] = 0 - self.judge.means(groups)["reward"]
        return {"loss": 0 - means["reward"], **means}


def _targets(episodes: Iterable[Episode]) -> int:
    return sum(len(episode.answer.tokens) for episode in episodes)
