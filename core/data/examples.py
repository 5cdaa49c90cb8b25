"""Converts a fine-tuning row, in any of the supported formats, to conversations."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from yafsdp.data.columns import Columns
from yafsdp.data.errors import DataError
from yafsdp.data.rows import Row

MAX_MESSAGES = 2000
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
    "ipython": "ipython",
    "observation": "tool",
}

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """`answers` index the turns to train on. A `plain` pair of texts needs no chat template."""

    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None = None
    plain: bool = False

    @property
    def is_blank(self) -> bool:
        """Whether every answer is empty, which would only teach the model to say nothing."""
        answers = (self.messages[index] for index in self.answers)
        return not any(turn["content"].strip() or turn.get("tool_calls") for turn in answers)


def text_of(value: Any, what: str) -> str:
    """Returns `value` if a tokenizer can take it, or raises an error that starts with `what`."""
    if not isinstance(value, str):
        raise DataError(f"{what} must be text, not {'null' if value is None else repr(value):.80}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"{what} has half of a surrogate pair, {value[error.start]!r}") from None
    return value


def conversations(row: Row, columns: Columns) -> list[Conversation]:
    """Returns an SFT row's conversation, or a DPO row's chosen and rejected conversations."""
    values = columns.select(row)
    cells = _RowValues(row.place, values, columns)
    if "chosen" in values:
        if values.get("prompt") is None and not all(map(cells.has_turns, ("chosen", "rejected"))):
            raise columns.missing(row)
        prompt, replies = cells.preference_pair()
    elif "completion" in values:
        prompt, replies = cells.turns("prompt", "user"), [cells.turns("completion", "assistant")]
    elif "output" in values:
        prompt, replies = [], [cells.alpaca()]
    else:
        prompt, replies = [], [cells.turns("messages" if "messages" in values else "conversations")]

    system = []
    if values["system"] and not any(m["role"] == "system" for m in (prompt + replies[0])[:1]):
        system = [{"role": "system", "content": cells.text("system")}]
    tools = cells.json_list("tools") or None
    texts = [n for n in ("prompt", "completion", "chosen", "rejected") if n in values]
    plain = bool(texts) and not (system or tools or any(map(cells.has_turns, texts)))
    result = []
    for reply in replies:
        messages = [*system, *prompt, *reply]
        answers = [
            index
            for index in range(len(messages) - len(reply), len(messages))
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0
        ]
        result.append(Conversation(messages, answers, tools, plain))
    return result


class _RowValues:
    """Reads one row's values, and checks their types."""

    def __init__(self, place: str, values: dict[str, Any], columns: Columns) -> None:
        self._place, self._values, self._renames = place, values, columns.renames

    def _where(self, name: str) -> str:
        return f"{self._place}: column {self._renames.get(name, name)!r}"

    def text(self, name: str) -> str:
        return text_of(self._values[name], self._where(name))

    def has_turns(self, name: str) -> bool:
        return isinstance(self._values[name], list | dict)

    def json_list(self, name: str) -> list[Any]:
        """Reads a list, which a table may hold as JSON text. An empty cell is an empty list."""
        value = self._values[name] or []
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if not isinstance(value, list):
            raise DataError(f"{self._where(name)} must be a list, not {value!r:.80}")
        if len(value) > MAX_MESSAGES:
            raise DataError(f"{self._where(name)} has more than {MAX_MESSAGES:,} entries")
        return value

    def turns(self, name: str, role_of_text: str | None = None) -> list[Message]:
        value = self._values[name]
        if role_of_text and not self.has_turns(name):
            return [{"role": role_of_text, "content": self.text(name)}]
        if value is None:
            raise DataError(f"{self._where(name)} must be a list of messages, not null")
        entries = [value] if role_of_text and isinstance(value, dict) else self.json_list(name)
        where = self._where(name)
        return [_message(entry, f"{where}, message {n}") for n, entry in enumerate(entries, 1)]

    def alpaca(self) -> list[Message]:
        request = self.text("instruction")
        if self._values["input"] is not None and (detail := self.text("input")):
            request = f"{request}\n\n{detail}"
        messages = []
        for pair in [*self.json_list("history"), [request, self.text("output")]]:
            if not isinstance(pair, list) or len(pair) != 2:
                raise DataError(f"{self._where('history')} must hold [request, answer] pairs")
            for role, text in zip(("user", "assistant"), pair, strict=True):
                messages.append({"role": role, "content": text_of(text, self._where("history"))})
        return messages

    def preference_pair(self) -> tuple[list[Message], list[list[Message]]]:
        """Returns the prompt, and the messages that the chosen and rejected sides add to it."""
        chosen, rejected = self.turns("chosen", "assistant"), self.turns("rejected", "assistant")
        # Many data sets repeat the prompt at the start of both sides.
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        repeated = chosen[:shared]
        prompt = [] if self._values.get("prompt") is None else self.turns("prompt", "user")
        if repeated and (repeated[0]["role"] != "assistant" or not prompt):
            # Keep a prompt that ends in the repeated turns: it may add a system turn before them.
            prompt = prompt if prompt[-shared:] == repeated else repeated
            chosen, rejected = chosen[shared:], rejected[shared:]
        if not prompt or any(
            side and side[0]["role"] != "assistant" for side in (chosen, rejected)
        ):
            raise DataError(
                f"{self._place}: chosen and rejected must be two answers of the assistant to "
                "one and the same prompt"
            )
        return prompt, [chosen, rejected]


def _message(entry: Any, where: str) -> Message:
    if not isinstance(entry, dict):
        raise DataError(f"{where} must be an object with role and content, not {entry!r:.80}")
    # Parquet gives every message the keys of all the others, as nulls.
    message = {key: value for key, value in entry.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if content is None and message.get("tool_calls"):
        content = ""
    if role is None or content is None:
        found = ", ".join(key for key, value in entry.items() if value is not None)
        raise DataError(f"{where} needs role and content, or from and value; found: {found:.300}")
    if not isinstance(role, str) or role.strip().lower() not in ROLES:
        raise DataError(
            f"{where} has the unknown role {role!r:.80}; the roles are {', '.join(ROLES)}"
        )
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise DataError(f"{where} has a part that is not of type text")
        content = "".join(text_of(part.get("text"), f"{where}: a part") for part in content)
    content = text_of(content, f"{where}: its content")
    return {**message, "role": ROLES[role.strip().lower()], "content": content}
