"""Finds the rewards that a recipe names, and calls them. It loads no torch."""

import copy
import inspect
from collections.abc import Mapping, Sequence

from yafsdp import plugins
from yafsdp.data import DataError
from yafsdp.data.samples import Prompt
from yafsdp.errors import UsageError
from yafsdp.training.errors import RewardError
from yafsdp.training.online import builtin_rewards as builtin

_LARGEST = 1e38  # A larger reward is not finite in fp32.


class Rewards:
    """A user's reward takes the place of a built-in one of its name."""

    def __init__(
        self, names: Sequence[str], weights: Mapping[str, float], pattern: str | None
    ) -> None:
        known: dict[str, plugins.Reward | None] = {
            "exact_match": builtin.exact_match,
            "final_number": builtin.final_number,
            "pattern": None if pattern is None else builtin.pattern(pattern),
            **plugins.REWARDS,
        }
        choices = (
            f"there are {', '.join(known)}. For one of your own, mark it with @yafsdp.reward and "
            "give its file with --plugin"
        )
        if not names:
            raise UsageError(f"grpo.rewards: name at least one reward; {choices}")
        self._functions: dict[str, plugins.Reward] = {}
        for name in names:
            if name not in known:
                raise UsageError(f"grpo.rewards: unknown reward {name!r:.80}; {choices}")
            if (function := known[name]) is None:
                raise UsageError("grpo.pattern: the reward `pattern` needs a regular expression")
            self._functions[name] = function
        self.names = list(names)
        self.weights = [weights.get(name, 1.0) for name in names]

    def check(self, prompt: Prompt) -> None:
        """Raises DataError if a built-in reward could not score an answer to it."""
        for name, function in self._functions.items():
            try:
                builtin.ROW_CHECKS.get(function, id)(prompt.row)
            except ValueError as error:
                raise DataError(f"{prompt.place}: the reward {name} {error}") from None

    def score(self, prompt: Prompt, completion: str) -> list[float]:
        """Each reward's value, before its weight. A reward may change its copy of the row."""
        values = []
        for name, function in self._functions.items():
            start = f"{prompt.place}: the reward {name}"
            answer = f"The completion was {completion!r:.200}"
            try:
                value = function(prompt.text, completion, copy.deepcopy(prompt.row))
            except (Exception, SystemExit) as error:  # It is the user's program.
                code = getattr(inspect.unwrap(function), "__code__", None)
                cause = plugins.describe_failure(error, code.co_filename if code else name)
                raise RewardError(f"{start} failed at {cause}. {answer}") from None
            if (number := _finite(value)) is None:
                raise RewardError(f"{start} gave {value!r:.80}, not a finite number. {answer}")
            values.append(number)
        return values


def _finite(value: object) -> float | None:
    """Takes numpy's and torch's numbers too, but no text that spells one."""
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        return None
    try:
        number = float(value)
    except (ArithmeticError, TypeError, ValueError, RuntimeError):  # For example, an array.
        return None
    return number if abs(number) < _LARGEST else None
