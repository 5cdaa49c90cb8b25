"""Checks that each piece of a row's text is in its sample, and that answers are targets."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from yafsdp.data.answers import Answer
from yafsdp.data.chat_format import ChatFormat
from yafsdp.data.messages import Message
from yafsdp.data.tool_calls import function_of

_PIECES = {
    "system": "system text",
    "developer": "system text",
    "user": "user text",
    "assistant": "assistant text",
    "tool": "tool results",
    "ipython": "tool results",
}


def holds(text: str, piece: str) -> bool:
    """Whether `text` has the piece, perhaps trimmed, or quoted as JSON or Python does it."""
    piece = piece.strip()
    return (
        piece in text
        or json.dumps(piece, ensure_ascii=False)[1:-1] in text
        or json.dumps(piece)[1:-1] in text
        or repr(piece)[1:-1] in text
    )


def left_out(
    chat: ChatFormat,
    messages: list[Message],
    tools: list[Any] | None,
    text: str,
    answers: Mapping[int, Answer],
) -> list[str]:
    """Returns a warning for each kind of piece that is not in `text`, where it belongs.

    `answers` maps the indices of messages, in order, to their targets. Any other message must lie
    between the answers around it, so that an answer that repeats it does not hide its loss.
    """
    missing: list[str] = []
    gaps, position = [], 0
    for answer in answers.values():
        gaps.append(text[position : answer.start])
        position = answer.end
    # Templates move the system text and the tools to the first turn, or to the last.
    context, passed = "".join(gaps), 0
    for index, message in enumerate(messages[: max(answers) + 1]):
        kind = _PIECES[message["role"]]
        if own := answers.get(index):
            region, passed = text[own.start : own.end], passed + 1
        else:
            region = context if kind == "system text" else gaps[passed]
        # Most messages are only a role and a content, which the template writes unchanged.
        if len(message) == 2 and message["content"] in region:
            continue
        if message["role"] == "assistant":
            missing += _missing_from_answer(chat, message, region)
        elif not holds(region, message["content"]):
            missing.append(kind)
    for function in map(function_of, tools or ()):
        described = [function.get("name"), function.get("description")]
        if not all(holds(context, piece) for piece in described if isinstance(piece, str)):
            missing.append("tools")
    return [f"whose {kind} the chat template leaves out" for kind in missing]


def has_no_call(message: Message, written: str) -> bool:
    """Whether a message has tool calls, and the template has `written` no piece of them."""
    functions = map(function_of, message.get("tool_calls", ()))
    pieces = [piece for function in functions for piece in _leaves(list(function.values()))]
    return bool(pieces) and not any(holds(written, piece) for piece in pieces)


def _missing_from_answer(chat: ChatFormat, message: Message, region: str) -> Iterator[str]:
    if not holds(region, chat.split(message)[1]):
        yield _PIECES["assistant"]
    if not all(holds(region, piece) for piece in chat.reasoning(message)):
        yield "reasoning"
    for function in map(function_of, message.get("tool_calls", ())):
        pieces = _leaves(list(function.values()))
        if not all(holds(region, piece) for piece in pieces):
            yield "tool calls"


def _leaves(stack: list[Any]) -> Iterator[str]:
    """Yields the keys, texts and whole numbers in JSON values. Other scalars vary in form."""
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            stack += [*value, *value.values()]
        elif isinstance(value, list):
            stack += value
        elif type(value) in (str, int):
            yield str(value)
