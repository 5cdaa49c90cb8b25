"""Applies a chat template, and finds the assistant's answers in the text that it gives.

Few templates mark their answers, and searching for an answer's text fails when a template trims
it or a user quotes it. So the template is rendered again on parts of the conversation.
"""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from yafsdp.data.errors import DataError
from yafsdp.data.examples import Conversation
from yafsdp.data.tokenizer import PLACEHOLDER, Tokenizer

Span = tuple[int, int]  # character offsets; the end is exclusive


class RenderedChat:
    """A conversation, rendered as the text that the model reads."""

    def __init__(self, conversation: Conversation, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._plain = conversation.plain and not tokenizer.has_chat_template
        self._end = tokenizer.eos if self._plain else tokenizer.end_of_turn
        # Strip an end token that was saved with an answer, because another one will be added.
        messages = [
            {**m, "content": m["content"].removesuffix(tokenizer.eos).removesuffix(self._end or "")}
            if m["role"] == "assistant"
            else m
            for m in conversation.messages
        ]
        self._conversation = replace(conversation, messages=messages)
        if self._plain:
            self._rendered = "".join(message["content"] for message in messages) + tokenizer.eos
        else:
            calls = any(message.get("tool_calls") for message in messages)
            if calls and "tool_calls" not in str(tokenizer.template):
                raise DataError(
                    f"the chat template of {tokenizer.name} would leave out the row's tool_calls; "
                    "set data.chat_template to one that writes them"
                )
            self._rendered = self._render(messages)
        # If the template writes no end token, add EOS, or the model would never learn to stop.
        self._adds_eos = self._end is None and messages[-1]["role"] == "assistant"
        self._adds_eos &= not self._rendered.rstrip().endswith(tokenizer.eos)
        self.text = self._rendered + tokenizer.eos * self._adds_eos

    def start_ids(self, ids: list[int]) -> list[int]:
        """Returns the BOS to put before `ids`, if any. A chat template writes its own BOS."""
        start = self._tokenizer.start_ids
        return start if self._plain and ids[: len(start)] != start else []

    def targets(self, offsets: list[Span]) -> np.ndarray:
        """Returns a mask of the tokens that belong to an answer, including its end token."""
        starts, ends = np.array(offsets).T
        mask = np.zeros(len(offsets), bool)
        for index in self._conversation.answers:
            start, end = self._span(index)
            mask |= (ends > start) & (starts < end)
        return mask

    def _render(self, messages: list[Any], prompt: bool = False) -> str:
        return self._tokenizer.render(messages, prompt=prompt, tools=self._conversation.tools)

    def _span(self, index: int) -> Span:
        messages, whole = self._conversation.messages, self._rendered
        if self._plain:
            return len(messages[0]["content"]), len(whole)
        last = index == len(messages) - 1
        start, end = self._span_by_prefix(index, last) or self._span_by_placeholder(index)
        return start, len(self.text) if last and self._end is None else end

    def _span_by_prefix(self, index: int, last: bool) -> Span | None:
        """Finds the text after the generation prompt, or None if the template rewrites turns."""
        if index == 0:
            return None
        messages, whole = self._conversation.messages, self._rendered
        prompt = self._render(messages[:index], prompt=True)
        answered = whole if last else self._render(messages[: index + 1])
        if not (whole.startswith(answered) and answered.startswith(prompt)):
            return None
        # Text after the end token, such as a newline, is never generated, so it is no target.
        if self._end and (at := answered.rfind(self._end, len(prompt))) >= 0:
            return len(prompt), at + len(self._end)
        return len(prompt), len(answered)

    def _span_by_placeholder(self, index: int) -> Span:
        """Finds an answer by replacing it, which works when a template rewrites earlier turns."""
        messages, whole = list(self._conversation.messages), self._rendered
        messages[index] = {"role": "assistant", "content": PLACEHOLDER}
        before, found, after = self._render(messages).partition(PLACEHOLDER)
        if end_token := self._tokenizer.leading_special(after):
            after = after.lstrip().removeprefix(end_token)
        start = len(os.path.commonprefix([before, whole]))  # noqa: RUF071
        end = len(whole) - len(after)
        if not found or not whole.endswith(after) or start > end:
            raise DataError(
                f"message {index + 1} cannot be found in the text that the chat template of "
                f"{self._tokenizer.name} gives; set data.chat_template to another one"
            )
        return start, end
