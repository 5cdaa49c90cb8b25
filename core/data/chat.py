"""Turns a conversation into a sample's text, and tells which of its tokens are targets."""

import bisect
from typing import Any

import numpy as np

from yafsdp.data.answers import Answer, AnswerFinder
from yafsdp.data.chat_format import ChatFormat
from yafsdp.data.errors import DataError
from yafsdp.data.examples import Conversation
from yafsdp.data.left_out import has_no_call, holds, left_out
from yafsdp.data.messages import REASONING_KEYS, Message
from yafsdp.data.tokenizer import Tokenizer, chat_format_of

OFF_PROMPT = "whose last answer does not continue the chat template's generation prompt"
NO_STOP = "with an earlier answer that the chat template does not end with a stop token"
EARLY_STOP = "with a stop token inside an answer"
FORMATTED = "with a stop token inside a question, as if the chat template was applied already"


class RenderedChat:
    """A conversation with an answer, as the text that the model reads.

    `warnings` has the reasons to doubt the row. It is complete once `targets` has been called.
    """

    def __init__(self, conversation: Conversation, tokenizer: Tokenizer) -> None:
        self._conversation, self._tokenizer = conversation, tokenizer
        self.warnings = list(conversation.warnings)
        self._chat: ChatFormat | None = None
        if conversation.plain and not tokenizer.has_chat_template:
            prompt, answer = (message["content"] for message in conversation.messages)
            self.text = prompt + _without_end(answer, tokenizer.eos, tokenizer.eos) + tokenizer.eos
            self._last = Answer(len(prompt), len(self.text) - len(tokenizer.eos), len(self.text))
            return
        self._chat = chat = chat_format_of(tokenizer)
        self._messages = [_adapted(message, chat) for message in conversation.messages]
        if any("tool_calls" in message for message in self._messages):
            if not chat.has_tool_calls:
                raise DataError(
                    f"the chat template of {tokenizer.name} would leave out the row's tool_calls; "
                    "set data.chat_template to one that writes them"
                )
            self._messages = chat.tools.adapt_messages(self._messages, self.warnings)
        self._tools = conversation.tools and chat.tools.adapt_tools(conversation.tools)
        self._finder = AnswerFinder(chat, self._messages, self._tools)
        self.text, self._last, follows = self._finder.last(conversation.answers[-1])
        if not follows:
            self.warnings.append(OFF_PROMPT)

    def start_ids(self, ids: list[int]) -> list[int]:
        """Returns the BOS to put before `ids`, if any. A chat template writes its own BOS."""
        start = self._tokenizer.start_ids
        return start if self._chat is None and ids[: len(start)] != start else []

    def targets(self, encoding: Any, added: int) -> np.ndarray:
        """Returns a mask of the answers' tokens, for `added` tokens and then the text's."""
        tokens, span = range(len(encoding)), encoding.token_to_chars
        mask = np.zeros(added + len(tokens), bool)
        for start, _, end in self._checked_answers():
            first = bisect.bisect_right(tokens, start, key=lambda token: span(token)[1])
            stop = bisect.bisect_left(tokens, end, first, key=lambda token: span(token)[0])
            mask[added + first : added + stop] = True
        return mask

    def _checked_answers(self) -> list[Answer]:
        """Finds the earlier answers, which is put off until the row is known to fit."""
        for column, piece in self._conversation.unused:
            if not holds(self.text, piece):
                self.warnings.append(f"whose column {column!r} is not in the sample")
        if (chat := self._chat) is None:
            return [self._last]
        *earlier, last = indices = self._conversation.answers
        answers = [self._last]
        for index in reversed(earlier):
            answers.insert(0, self._finder.earlier(self.text, index, last, answers[0].start))
        for answer in answers:
            if not answer.stops:
                self.warnings.append(NO_STOP)
            if chat.stop_pattern.search(self.text, answer.start, answer.body_end):
                self.warnings.append(EARLY_STOP)
        if any(
            m["role"] == "user" and chat.stop_pattern.search(m["content"]) for m in self._messages
        ):
            self.warnings.append(FORMATTED)
        by_index = dict(zip(indices, answers, strict=True))
        self.warnings += left_out(chat, self._messages, self._tools, self.text, by_index)
        # An answer that has lost its calls would teach the model to stop where a call belongs.
        return [
            answer
            for index, answer in by_index.items()
            if "tool_calls" not in self._messages[index]
            or not has_no_call(self._messages[index], self.text[answer.start : answer.end])
        ]


def _without_end(answer: str, eos: str, end_of_turn: str | None) -> str:
    """Strips an end token that was saved with an answer, because another one will be added."""
    return answer.removesuffix(eos).removesuffix(end_of_turn or "")


def _adapted(message: Message, chat: ChatFormat) -> Message:
    """Gives an answer's reasoning the key that the template reads."""
    if message["role"] != "assistant":
        return message
    message = {**message, "content": _without_end(message["content"], chat.eos, chat.end_of_turn)}
    for key in REASONING_KEYS:
        if key in message and chat.reasoning_key:
            message.setdefault(chat.reasoning_key, message[key])
    return message
