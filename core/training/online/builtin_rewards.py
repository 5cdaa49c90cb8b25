"""The rewards that need no plugin. Each gives 1 or 0."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from yafsdp.data.messages import is_null

# A minus that follows a word or a bracket subtracts, and is no sign.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\N{MINUS SIGN}]\\?\$?)?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<under>\d+))?",
    re.ASCII,
)
_MARK = "####"  # In GSM8K this comes before the final number.


def _value(match: re.Match[str]) -> Fraction | None:
    try:
        value = Fraction(match["digits"].replace(",", "")) / int(match["under"] or 1)
    except (ValueError, ZeroDivisionError):  # Python refuses a number of thousands of digits.
        return None
    return -value if match["minus"] else value


def _answers(row: dict[str, Any]) -> list[Any]:
    """The row's right answers: its `answer`, or the items of that list."""
    answer = row.get("answer")
    answers = answer if isinstance(answer, list) else [answer]
    if "answer" not in row:
        raise ValueError(
            f"needs an answer column; found: {', '.join(row):.300}. data.columns maps another "
            "name, as in {answer: solution}"
        )
    if not answers or any(is_null(each) or not str(each).strip() for each in answers):
        raise ValueError("needs an answer, and this row's is empty")
    if not all(isinstance(each, str | int | float) for each in answers):
        raise ValueError(f"needs an answer that is text or a number, not {answer!r:.80}")
    return answers


def _texts(row: dict[str, Any]) -> list[str]:
    texts = [str(answer).strip() for answer in _answers(row)]
    # A table with one fraction or gap in a column stores its whole numbers as 18.0.
    return texts + [str(int(a)) for a in _answers(row) if isinstance(a, float) and a.is_integer()]


def _numbers(row: dict[str, Any]) -> list[Fraction]:
    numbers = []
    for answer in _answers(row):
        if isinstance(answer, float) and math.isfinite(answer):
            numbers.append(Fraction(repr(answer)))
            continue
        final = str(answer).rpartition(_MARK)[2]
        found = [_value(match) for match in _NUMBER.finditer(final)]
        if len(found) != 1 or found[0] is None:
            raise ValueError(
                f"needs an answer with one number, alone or after {_MARK}, not {final!r:.80}"
            )
        numbers.append(found[0])
    return numbers


def exact_match(prompt: str, completion: str, row: dict[str, Any]) -> float:
    """Whether the completion is the row's answer, apart from white space at the ends."""
    return completion.strip() in _texts(row)


def final_number(prompt: str, completion: str, row: dict[str, Any]) -> float:
    """Whether the first number after the last `####`, or else the last number, is the row's."""
    _, marked, final = completion.rpartition(_MARK)
    matches = list(_NUMBER.finditer(final))
    return bool(matches) and _value(matches[0 if marked else -1]) in _numbers(row)


def pattern(expression: str) -> Callable[[str, str, dict[str, Any]], float]:
    """Whether the regular expression is found in the completion. A dot matches a line break."""
    compiled = re.compile(expression, re.DOTALL)
    return lambda prompt, completion, row: bool(compiled.search(completion))


# Each raises ValueError for a row that its reward cannot use.
ROW_CHECKS: dict[Any, Callable[[dict[str, Any]], object]] = {
    exact_match: _texts,
    final_number: _numbers,
}
