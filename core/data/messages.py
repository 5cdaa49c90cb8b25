"""Reads one message of a row, in OpenAI's or ShareGPT's form, into the form that templates take."""

import json
import math
from contextlib import suppress
from typing import Any

from yafsdp.data.errors import DataError

ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "ipython": "ipython",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_ROLES = ("function_call", "tool_call")
# If a message has no content and any other key, that key is probably its content, misnamed.
_KEYS_BESIDE_CONTENT = {"name", "weight", "refusal", *REASONING_KEYS}

Message = dict[str, Any]


def text_of(value: Any, what: str) -> str:
    """Returns `value` if a tokenizer can take it, or raises an error that starts with `what`."""
    if not isinstance(value, str):
        raise DataError(f"{what} must be text, not {'null' if value is None else repr(value):.80}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"{what} has half of a surrogate pair, {value[error.start]!r}") from None
    return value


def is_null(value: Any) -> bool:
    """Whether a cell is empty. pandas writes NaN for one."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def parsed(value: Any) -> Any:
    """Returns what a JSON text holds. Any other value is returned as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def read_message(entry: Any, where: str) -> Message:
    """Checks a message and gives it a `role` and a `content`, which is None for a null answer."""
    if not isinstance(entry, dict):
        raise DataError(f"{where} must be an object with role and content, not {entry!r:.80}")
    message = {key: value for key, value in entry.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if role is None:
        raise _incomplete(entry, where)
    if not isinstance(role, str) or (name := role.strip().lower()) not in ROLES:
        raise DataError(
            f"{where} has the unknown role {role!r:.80}; the roles are {', '.join(ROLES)}"
        )
    if name in _CALL_ROLES and content is not None:
        content, message["tool_calls"] = _calls_in_content(content, where)
    if message:
        _check_extras(message, where)
    if is_null(content):
        explicit = "content" in entry or "value" in entry
        if "tool_calls" in message:
            content = ""
        elif ROLES[name] == "assistant" and (explicit or message.keys() <= _KEYS_BESIDE_CONTENT):
            return {**message, "role": "assistant", "content": None}
        else:
            raise _incomplete(entry, where)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise DataError(f"{where} has a part that is not of type text")
        content = "".join(text_of(part.get("text"), f"{where}: a part") for part in content)
    return {**message, "role": ROLES[name], "content": text_of(content, f"{where}: its content")}


def _incomplete(entry: dict[str, Any], where: str) -> DataError:
    found = ", ".join(key for key, value in entry.items() if value is not None)
    return DataError(f"{where} needs role and content, or from and value; found: {found:.300}")


def _calls_in_content(content: Any, where: str) -> tuple[str, list[Any]]:
    """Splits the content of a `function_call` turn into its reasoning, if any, and its calls."""
    thought = ""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        reasoning, close, content = content.partition("</think>")
        thought = reasoning + close
    found = parsed(content)
    calls = found if isinstance(found, list) and found else [found]
    if not all(isinstance(call, dict) and ("name" in call or "function" in call) for call in calls):
        raise DataError(
            f'{where} is a tool call, and must hold JSON such as {{"name": "f", "arguments": {{}}}}'
            f", not {content!r:.80}"
        )
    return thought, [c if "function" in c else {"type": "function", "function": c} for c in calls]


def _check_extras(message: Message, where: str) -> None:
    """Checks a message's reasoning, and leaves its tool calls as a list that is not empty."""
    for key in [key for key, value in message.items() if is_null(value)]:
        del message[key]
    for key in REASONING_KEYS:
        if key in message:
            text_of(message[key], f"{where}: its {key}")
    # Some templates take any message that has this key for a tool call.
    calls = parsed(message.pop("tool_calls", None))
    if not calls and message.get("function_call"):  # OpenAI's older form of a single call
        calls = _calls_in_content(message["function_call"], where)[1]
    if calls:
        calls = [parsed(call) for call in calls] if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) for call in calls):
            raise DataError(f"{where}: its tool_calls must be a list of objects, not {calls!r:.80}")
        message["tool_calls"] = calls
