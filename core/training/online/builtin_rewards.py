"""The rewards that need no plugin. Each gives 1 or 0."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from yafsdp.data.messages import is_null

_DIGITS = (
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)
# A minus that follows a word or a bracket subtracts, and is no sign.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\N{MINUS SIGN}\N{EN DASH}]\\?[$€£]?)?"
    rf"(?P<digits>{_DIGITS})(?:/(?P<under>{_DIGITS}))?",
    re.ASCII,
)
_TEX_COMMA = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_TEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")
# With one of these, the digits in a row's answer are not its value. Ledgers write -7 as (7) or 7-.
_FORMULA = re.compile(r"[\^√π]|\\(?:[dt]?frac|sqrt|pi|log)|\D/\d|\d-\s*$|^\s*\([$\d.,]+\)\s*$")
_MARK = "####"  # In GSM8K this comes before the final number.
# Markdown's `#### Step 3` or `#### 1. Add`, with text below it.
_HEADING = re.compile(rf"^{_MARK}(?= [* ]*(?:\d+\. [* ]*)?[^\W\d].*\n\s*\S)", re.MULTILINE)


def _without_tex(text: str) -> str:
    """Spells fractions with a slash, and groups digits with commas."""
    return _TEX_FRACTION.sub(r"\1/\2", _TEX_COMMA.sub(",", text))


def _value(match: re.Match[str]) -> Fraction | None:
    try:
        over, under = (Fraction(n.replace(",", "")) for n in match.groups("1")[1:])
        value = over / under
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


def _spellings(answer: Any) -> list[str]:
    """A table may store 18 as 18.0, and in 32 bits 0.1 as 0.10000000149."""
    texts = [str(answer).strip()]
    if isinstance(answer, float) and answer.is_integer():
        texts.append(str(int(answer)))
    elif (
        isinstance(answer, float) and math.isfinite(answer) and float(np.float32(answer)) == answer
    ):
        texts.append(str(np.float32(answer)))
    return texts


def _texts(row: dict[str, Any]) -> list[str]:
    return [text for answer in _answers(row) for text in _spellings(answer)]


def _numbers(row: dict[str, Any]) -> list[Fraction]:
    numbers = []
    for text in _texts(row):
        plain = _without_tex(final := text.rpartition(_MARK)[2])
        found = [_value(match) for match in _NUMBER.finditer(plain)]
        if len(found) != 1 or found[0] is None or _FORMULA.search(plain):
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
    _, marked, final = _HEADING.sub("", completion).rpartition(_MARK)
    matches = list(_NUMBER.finditer(_without_tex(final)))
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
