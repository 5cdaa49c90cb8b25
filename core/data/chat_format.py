"""Learns how a chat template opens and closes an answer, by rendering a few tiny conversations.

For DeepSeek-R1, whose prompt is `<User>q<Assistant><think>`, the opener is `<think>`: the part of
the prompt that a finished conversation does not have. For Qwen 3, which writes a last answer as
`assistant\\n<think></think>a`, one lead is `<think></think>`: what comes between the answer's
header and its text.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from yafsdp.data.errors import DataError
from yafsdp.data.messages import REASONING_KEYS, Message
from yafsdp.data.tool_calls import PROBE_VALUE, ToolFormat

PLACEHOLDER = "\ue000yafsdp\ue001"  # private-use characters, which no template treats specially
PLACEHOLDER_ANSWER = {"role": "assistant", "content": PLACEHOLDER}

_QUESTION_TEXT, _REASONING_TEXT = "probe_question", "probe_reasoning"
_QUESTION = {"role": "user", "content": _QUESTION_TEXT}
_REASONING_TAG = re.compile(r"</([\w:]*(?:think|thought)\w*)>")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


def shared_length(*texts: str) -> int:
    """The length of the texts' common start, which does not end within a tag such as `<think>`."""
    return len(_UNFINISHED_TAG.sub("", os.path.commonprefix(texts)))  # noqa: RUF071


def leading_token(text: str, tokens: Iterable[str]) -> str | None:
    """The longest of `tokens` that `text` starts with, after any white space."""
    return max(filter(text.lstrip().startswith, tokens), key=len, default=None)


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))


class ChatFormat:
    """`render` applies the template whose text is `source`; `added` lists the added tokens."""

    def __init__(
        self, render: Callable[..., str], source: str, added: Sequence[str], eos: str
    ) -> None:
        self.render, self.eos = render, eos
        self._added = [token for token in added if token.strip()]
        self.has_tool_calls = "tool_calls" in source
        tag = found[1] if (found := _REASONING_TAG.search(source)) else "think"
        self.think_open, self.think_close = f"<{tag}>", f"</{tag}>"

        # Each of these is the text from the end of the first question on.
        last, earlier, prompt = (
            text.split(_QUESTION_TEXT, 1)[-1]
            for text in (
                render([_QUESTION, PLACEHOLDER_ANSWER]),
                self._attempt([_QUESTION, PLACEHOLDER_ANSWER, _QUESTION], prompt=True),
                self._attempt([_QUESTION], prompt=True),
            )
        )
        last_head, _, last_tail = last.partition(PLACEHOLDER)
        earlier_head, _, earlier_tail = (earlier or last).partition(PLACEHOLDER)

        header = prompt[: shared_length(prompt, last_head, earlier_head)]
        leads = {last_head[len(header) :], earlier_head[len(header) :]}
        self.opener = prompt[len(header) :]
        if all(lead.strip() and prompt.endswith(lead) for lead in leads):
            # The template adds text to the last question, and the header comes after that.
            self.opener, leads = "", set()
        self.leads = sorted({*leads, ""}, key=len, reverse=True)

        answer = {**PLACEHOLDER_ANSWER, **dict.fromkeys(REASONING_KEYS, _REASONING_TEXT)}
        reasoned = self._attempt([_QUESTION, answer]).partition(_REASONING_TEXT)[2]
        self._after_reasoning = reasoned.rpartition(PLACEHOLDER)[0]

        self.end_of_turn = first = self._leading(last_tail)
        # Some formats, such as Cohere's, close an answer's text with one token, and then its turn
        # with another.
        if first and first != eos:
            second, other = (
                self._leading(t.partition(first)[2]) for t in (last_tail, earlier_tail)
            )
            ends_turn = second in (self._leading(prompt), eos) and first != self._leading(prompt)
            if second and second == other and (ends_turn or first in self._after_reasoning):
                self.end_of_turn = second
        earlier_end = self._leading(earlier_tail)
        self._earlier_end = None if earlier_end == first else earlier_end

    def _attempt(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.render(messages, **options)
        except DataError:
            return ""

    def _leading(self, text: str) -> str | None:
        return leading_token(text, self._added)

    @functools.cached_property
    def tools(self) -> ToolFormat:
        return ToolFormat(self._attempt)

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which the template reads its reasoning, if it has one."""
        for key in REASONING_KEYS:
            answer = {**PLACEHOLDER_ANSWER, key: _REASONING_TEXT}
            if _REASONING_TEXT in self._attempt([_QUESTION, answer]):
                return key
        return None

    @functools.cached_property
    def stops(self) -> tuple[str, ...]:
        """The tokens at which generation stops: those that end an answer, and never occur in one.

        In GLM's formats, these are the tokens that open the next turn.
        """
        inside = self._after_reasoning
        if probe := self.tools.probe(calls=2):
            text = self._attempt(probe[:2], tools=self.tools.probe_tools)
            inside += text.partition(PROBE_VALUE)[2].rpartition(PROBE_VALUE)[0]
        call_end = next((end for end in self._call_ends() if end and end not in inside), None)
        earlier_end = self._earlier_end if str(self._earlier_end) not in inside else None
        found = (self.end_of_turn, earlier_end, call_end, self.eos)
        return tuple(dict.fromkeys(token for token in found if token))

    def _call_ends(self) -> list[str | None]:
        """The last token of a tool call's turn, and the first token of the result's turn."""
        if not (probe := self.tools.probe(calls=1)):
            return []
        called, answered = (
            self._attempt(messages, tools=self.tools.probe_tools).rpartition(PROBE_VALUE)[2]
            for messages in (probe[:2], probe)
        )
        # A template may put an EOS after the last turn, whichever that is.
        called = called.rstrip()
        if not answered.startswith(called):
            called = called.removesuffix(self.eos).rstrip()
        if (self.end_of_turn or self.eos) in called:
            return []
        own = max(filter(called.endswith, self._added), key=len, default=None)
        return [self.end_of_turn and own, self._leading(answered.removeprefix(called))]

    @functools.cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        return re.compile(_any_of(self.stops))

    @functools.cached_property
    def closer_pattern(self) -> re.Pattern[str]:
        """Matches whatever can end an earlier answer. gpt-oss ends one with no stop token."""
        return re.compile(_any_of({*self.stops, self._earlier_end or self.eos}))

    def split(self, message: Message) -> tuple[str, str]:
        """Splits a message's content after the tag that closes its reasoning, if it has one."""
        reasoning, close, text = (message["content"] or "").rpartition(self.think_close)
        return reasoning + close, text

    def reasoning(self, message: Message) -> list[str]:
        """The texts of a message's reasoning, from its content and from its keys, without tags."""
        if len(message) == 2 and self.think_close not in message["content"]:
            return []
        found = [message[key].strip() for key in REASONING_KEYS if key in message]
        if thought := self.split(message)[0]:
            thought = thought.lstrip().removeprefix(self.think_open)
            found.append(thought.removesuffix(self.think_close).strip())
        return [text for text in found if text]
