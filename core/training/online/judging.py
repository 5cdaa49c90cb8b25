"""Has the model answer prompts on all ranks, and gives each rank all answers and rewards."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from yafsdp.data.samples import Prompt
from yafsdp.generation.decoding import Query, Sampling
from yafsdp.generation.sampling import Sampler
from yafsdp.training.errors import RewardError
from yafsdp.training.online.rewards import Rewards


class Scored(NamedTuple):
    tokens: np.ndarray  # int32, as they were drawn, with any stop token
    log_probs: np.ndarray  # fp32, the sampler's
    entropy: float  # summed over the tokens
    truncated: bool
    scores: list[float]  # of each reward
    reward: float  # their weighted sum


class Group(NamedTuple):
    prompt: Prompt
    answers: Sequence[Scored]


def _ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@dataclass
class Judge:
    """Every rank builds one, and makes the same calls with the same prompts."""

    sampler: Sampler
    rewards: Rewards

    def groups(
        self, prompts: Sequence[Prompt], first_position: int, size: int, sampling: Sampling
    ) -> list[Group]:
        """`size` answers to each prompt. A reward's failure is raised on all ranks."""
        (rank, ranks), count = _ranks(), len(prompts) * size
        own = [divmod(n, size) for n in range(count * rank // ranks, count * (rank + 1) // ranks)]
        queries = [Query(prompts[at].tokens, first_position + at, number) for at, number in own]
        scored: list[Scored] = []
        failure = None
        try:
            for (at, _), answer in zip(own, self.sampler.sample(queries, sampling), strict=True):
                text = self.sampler.vocabulary.text(answer.tokens)
                scores = self.rewards.score(prompts[at], text)
                arrays = np.array(answer.tokens, np.int32), np.array(answer.log_probs, np.float32)
                total = sum(map(float.__mul__, scores, self.rewards.weights))
                scored.append(Scored(*arrays, answer.entropy, answer.truncated, scores, total))
        except RewardError as error:
            failure = str(error)
        by_rank: list[Any] = [(scored, failure)] * ranks
        if ranks > 1:
            dist.all_gather_object(by_rank, (scored, failure))
        if failure := next((failure for _, failure in by_rank if failure), None):
            raise RewardError(failure)
        answers = [answer for part, _ in by_rank for answer in part]
        return [Group(p, answers[at * size : (at + 1) * size]) for at, p in enumerate(prompts)]

    def stream(
        self,
        prompts: Iterable[Prompt],
        size: int,
        sampling: Sampling,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> Iterator[Group]:
        """The groups of any number of prompts, a batch for each rank at a time."""
        at_once = max(1, self.sampler.batch_size * _ranks()[1] // size)
        prompts = iter(prompts)
        for position in itertools.count(0, at_once):
            if not (part := list(itertools.islice(prompts, at_once))) or interrupted():
                return
            yield from self.groups(part, position, size, sampling)

    def means(self, groups: Iterable[Group]) -> dict[str, float]:
        """Over the answers: the reward, and each of several, the length and the share truncated."""
        names = ["reward", "answer_length", "truncated"]
        names += [f"reward/{name}" for name in self.rewards.names]
        totals, count = np.zeros(len(names)), 0
        for answer in (answer for group in groups for answer in group.answers):
            totals += [answer.reward, len(answer.tokens), answer.truncated, *answer.scores]
            count += 1
        shown = None if len(self.rewards.names) > 1 else -1
        return dict(zip(names[:shown], (totals / max(1, count)).tolist(), strict=False))

    def records(self, group: Group) -> list[dict[str, Any]]:
        """The group's answers as JSON, for people to read."""
        return [
            {
                "row": group.prompt.place,
                "prompt": group.prompt.text,
                "completion": self.sampler.vocabulary.text(answer.tokens.tolist()),
                "truncated": answer.truncated,
                "reward": answer.reward,
                "rewards": dict(zip(self.rewards.names, answer.scores, strict=True)),
            }
            for answer in group.answers
        ]
