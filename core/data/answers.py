"""Finds the assistant's answers in the text that a chat template gives.

Few templates mark their answers, and searching for an answer's text fails when a template trims
it or a user quotes it. So the template is rendered again on parts of the conversation.
"""

import re
from typing import Any, NamedTuple

from yafsdp.data.chat_format import PLACEHOLDER, PLACEHOLDER_ANSWER, ChatFormat, shared_length
from yafsdp.data.errors import DataError
from yafsdp.data.messages import Message

_SPACE = re.compile(r"\s*")
_MAX_HEADER_CHARS = 100
_HEADER_END_CHARS = 6  # Two headers that end in the same characters are taken to be the same.


class Answer(NamedTuple):
    """Character offsets. The stop token, if there is one, lies between `body_end` and `end`."""

    start: int
    body_end: int
    end: int

    @property
    def stops(self) -> bool:
        return self.end > self.body_end


def _skip_space(text: str, position: int) -> int:
    found = _SPACE.match(text, position)
    assert found
    return found.end()


class AnswerFinder:
    def __init__(self, chat: ChatFormat, messages: list[Message], tools: list[Any] | None) -> None:
        self._chat, self._messages, self._tools = chat, messages, tools

    def last(self, index: int) -> tuple[str, Answer, bool]:
        """Returns the sample's text, its last answer, and whether that continues its prompt.

        The text is the prompt of inference and what the model must generate after it. For most
        templates, that is also the text of the finished conversation.
        """
        chat, prompt = self._chat, self._prompt(index)
        text = self._render(self._messages[: index + 1])
        start = self._start(text, index, index, prompt)
        follows = prompt is None or text.startswith(prompt)
        if prompt is not None:
            header = text[max(start - _HEADER_END_CHARS, 0) : start]
            aligned = follows or prompt.removesuffix(chat.opener).endswith(header)
            message = self._messages[index]
            if aligned and (generated := self._generation(prompt, text[start:], message, follows)):
                text, start, follows = prompt + generated, len(prompt), True
            elif not follows:
                start = self._after_opener(text, start)
        answer = self._answer(text, start)
        if index + 1 < len(self._messages):
            # Keep the turns after the last answer, unless they make the template rewrite it.
            whole = self._render(self._messages)
            if whole.startswith(text[: answer.end]):
                closed = answer if answer.stops else self._closed(whole, start, answer.end)
                if closed.stops:
                    return whole, closed, follows
        if not answer.stops:  # The model would never learn to stop.
            text, answer = text + chat.eos, answer._replace(end=len(text) + len(chat.eos))
        return text, answer, follows

    def earlier(self, text: str, index: int, last: int, limit: int) -> Answer:
        """Finds an answer in the sample's text, which ends it before the offset `limit`."""
        chat, message, prompt = self._chat, self._messages[index], self._prompt(index)
        start = self._start(text, index, last, prompt)
        if prompt and chat.opener and prompt.endswith(chat.opener) and not text.startswith(prompt):
            start = self._after_opener(text, start)
        content = chat.split(message)[1].strip()
        # Most answers are their content and a closing token, which needs no more rendering.
        if "tool_calls" not in message:
            end = self._end_of(content, text, start)
            if end is not None and chat.closer_pattern.match(text, _skip_space(text, end)):
                return self._closed(text, start, end)

        own = self._render(self._messages[: index + 1])
        found = self._answer(own, self._start(own, index, index, prompt))
        body = own[found.start : found.body_end]
        if text.startswith(body, start):
            return self._closed(text, start, start + len(body))
        end = self._end_of(body.rpartition(chat.think_close)[2].lstrip(), text, start)
        if end is None and (closer := chat.closer_pattern.search(text, start, limit)):
            end = closer.start()
        if end is None:
            raise _not_found(index)
        return self._closed(text, start, end)

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        return self._chat.render(messages, prompt=prompt, tools=self._tools)

    def _prompt(self, index: int) -> str | None:
        return self._render(self._messages[:index], prompt=True) if index else None

    def _start(self, text: str, index: int, last: int, prompt: str | None) -> int:
        """Finds where an answer's header ends in `text`, whose last answer is message `last`."""
        if prompt is not None:
            if text.startswith(prompt):
                return len(prompt)
            if text.startswith(head := prompt.removesuffix(self._chat.opener)):
                return len(head)
        # The template rewrites earlier turns, so mark the answer's place with a placeholder. The
        # rest of its tool calls and results go too, as a template may check their order. System
        # turns stay, as a template may move them to the front.
        messages = self._messages
        users = (n for n in range(index + 1, last) if messages[n]["role"] == "user")
        question = next(users, last)
        later = [m for m in messages[index:question] if m["role"] in ("system", "developer")]
        later += messages[question:last]
        marked = self._render([*messages[:index], PLACEHOLDER_ANSWER, *later], prompt=bool(later))
        before, found, _ = marked.partition(PLACEHOLDER)
        if prompt is not None:
            before = before.removesuffix(next(filter(before.endswith, self._chat.leads)))
        start = len(before) if text.startswith(before) else shared_length(before, text)
        # The texts may part within the header, but not within an earlier turn.
        header = before[start:]
        if not found or len(header) > _MAX_HEADER_CHARS or self._chat.stop_pattern.search(header):
            raise _not_found(index)
        return start

    def _after_opener(self, text: str, start: int) -> int:
        """Skips what stands where a prompt has its opener, because the model does not write it."""
        return start + len(next(lead for lead in self._chat.leads if text.startswith(lead, start)))

    def _generation(self, prompt: str, written: str, message: Message, follows: bool) -> str | None:
        """Returns what must follow `prompt`, given how the template has `written` the answer.

        None means that it stays as it is written, whether or not that `follows` the prompt.
        """
        chat = self._chat
        reasoning = chat.reasoning(message)
        is_kept = all(map(written.__contains__, reasoning))
        if follows and is_kept:
            return None
        opener = chat.opener if not follows and prompt.endswith(chat.opener) else ""
        is_open = prompt.rstrip().endswith(chat.think_open)
        lead = next(filter(written.startswith, chat.leads))
        if not reasoning and opener:
            return None if is_open else written[len(lead) :]
        if reasoning and is_kept and is_open:
            return written.lstrip().removeprefix(chat.think_open).lstrip()
        if reasoning and chat.think_close not in written[len(lead) :]:
            # The template has removed the reasoning, as it does for the history of a chat.
            content, (thought, text) = message["content"], chat.split(message)
            thought = thought and content[: len(content) - len(text.lstrip())].lstrip()
            answer = written[len(lead) :].lstrip()
            if is_open:
                thought = thought or f"{reasoning[0]}\n{chat.think_close}\n\n"
                return thought.removeprefix(chat.think_open).lstrip() + answer
            is_closed = opener.strip() or prompt.rstrip().endswith(chat.think_close)
            if thought and not is_closed and not lead.strip():
                return lead + thought + answer
        return written[len(opener) :] if written.startswith(opener) else None

    def _answer(self, text: str, start: int) -> Answer:
        """Finds the stop token of the answer that `text` ends with. The model writes no more."""
        chat, trimmed = self._chat, text.rstrip()
        without_eos = trimmed.removesuffix(chat.eos).rstrip()
        for stop in chat.stops:
            if stop not in (chat.end_of_turn, chat.eos) and without_eos.endswith(stop, start):
                return Answer(start, len(without_eos) - len(stop), len(without_eos))
        if chat.end_of_turn and (at := text.rfind(chat.end_of_turn, start)) >= 0:
            return Answer(start, at, at + len(chat.end_of_turn))
        if trimmed.endswith(chat.eos, start):
            return Answer(start, len(trimmed) - len(chat.eos), len(trimmed))
        return Answer(start, len(text), len(text))

    def _end_of(self, body: str, text: str, start: int) -> int | None:
        """Returns where `body` ends in `text`, if only a lead and white space come before it."""
        for lead in self._chat.leads:
            if text.startswith(lead, start):
                at = _skip_space(text, start + len(lead))
                if text.startswith(body, at):
                    return at + len(body)
        return None

    def _closed(self, text: str, start: int, body_end: int) -> Answer:
        stop = self._chat.stop_pattern.match(text, _skip_space(text, body_end))
        return Answer(start, *stop.span()) if stop else Answer(start, body_end, body_end)


def _not_found(index: int) -> DataError:
    return DataError(
        f"message {index + 1} cannot be found in the text that the chat template gives; "
        "set data.chat_template to another one"
    )
