"""Gives a chat template its tools and tool calls in the shape that it expects.

A call's name and arguments may be nested under `function` or not, and its arguments may be an
object or JSON text. Rendering a sample call in each shape shows which ones a template takes.
"""

import hashlib
import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from yafsdp.data.messages import Message, parsed

NOT_AN_OBJECT = "whose tool arguments are not a JSON object, which the chat template expects"
NULL_ARGUMENT = "with a null tool argument, which the model learns to write"

PROBE_VALUE = "probe_value"
_NAME, _ARGUMENTS = "probe_name", {"probe_key": PROBE_VALUE}
_FUNCTION = {
    "name": _NAME,
    "description": "d",
    "parameters": {
        "type": "object",
        "properties": {"probe_key": {"type": "string", "description": "d"}},
        "required": ["probe_key"],
    },
}
_QUESTION = {"role": "user", "content": "q"}
_CALL_KEYS = ("id", "type", "index")  # These stay beside `function` in a nested call.
_ID_CHARS = 9  # Mistral's templates take no other length.


class _Shape(NamedTuple):
    nested: bool
    text: bool


def function_of(entry: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool or a call that holds its name."""
    function = entry.get("function")
    if isinstance(function, dict):
        return function
    return {key: value for key, value in entry.items() if key not in _CALL_KEYS}


def _reshaped(entry: dict[str, Any], function: dict[str, Any], nested: bool) -> dict[str, Any]:
    if nested == isinstance(entry.get("function"), dict):
        return {**entry, "function": function} if nested else {**entry, **function}
    kept = {key: entry[key] for key in _CALL_KEYS if key in entry}
    return {"type": "function", **kept, "function": function} if nested else {**kept, **function}


class ToolFormat:
    """`attempt` renders messages, and returns no text if the template refuses them."""

    def __init__(self, attempt: Callable[..., str]) -> None:
        self._attempt = attempt
        self._tool_nestings = [
            nested
            for nested in (True, False)
            if _NAME in attempt([_QUESTION], prompt=True, tools=[_reshaped({}, _FUNCTION, nested)])
        ]
        self.probe_tools = [_reshaped({}, _FUNCTION, self._tool_nestings != [False])]
        # DeepSeek's templates write the calls only of a message that has no content.
        self._blank: str | None = ""
        if not (shapes := self._find_shapes()):
            self._blank = None
            shapes = self._find_shapes()
        self._shapes = shapes
        self._needs_ids = bool(shapes) and not self._written(shapes[0], ids=False)

    def probe(self, calls: int) -> list[Message] | None:
        """A question, a turn of tool calls and a result, or None if the template has no calls."""
        return self._probe(self._shapes[0], calls) if self._shapes else None

    def _probe(self, shape: _Shape, calls: int = 1, ids: bool = True) -> list[Message]:
        arguments = json.dumps(_ARGUMENTS) if shape.text else _ARGUMENTS
        call_id = "0" * _ID_CHARS
        function = {"name": _NAME, "arguments": arguments}
        call = _reshaped({"id": call_id} if ids else {}, function, shape.nested)
        return [
            _QUESTION,
            {"role": "assistant", "content": self._blank, "tool_calls": [call] * calls},
            {"role": "tool", "content": "r", "name": _NAME, "tool_call_id": call_id},
        ]

    def _written(self, shape: _Shape, ids: bool = True) -> str:
        """The sample call's text without white space, or no text if its arguments are garbled."""
        text = self._attempt(self._probe(shape, ids=ids)[:2], tools=self.probe_tools)
        if shape.text:
            intact = json.dumps(_ARGUMENTS) in text
        else:
            intact = PROBE_VALUE in text and repr(_ARGUMENTS) not in text
        return "".join(text.split()) if intact else ""

    def _find_shapes(self) -> list[_Shape]:
        """A template that takes objects takes text only if it writes both in the same way."""
        shapes = itertools.starmap(_Shape, itertools.product((True, False), (False, True)))
        written = {shape: text for shape in shapes if (text := self._written(shape))}
        objects = {text for shape, text in written.items() if not shape.text}
        return [shape for shape, text in written.items() if text in objects or not objects]

    def adapt_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        adapted = []
        for tool in tools:
            function = function_of(tool)
            if "name" in function:
                nested = isinstance(tool.get("function"), dict)
                if self._tool_nestings == [not nested]:
                    nested = not nested
                if isinstance(schema := parsed(function.get("parameters")), dict):
                    function = {**function, "parameters": schema}
                tool = _reshaped(tool, function, nested)
            adapted.append(tool)
        return adapted

    def adapt_messages(self, messages: list[Message], warnings: list[str]) -> list[Message]:
        """Returns the messages with their calls in the template's shape, and adds to `warnings`."""
        if not self._shapes:
            return messages
        adapted, unanswered = [], []
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                calls = [self._adapt_call(call, warnings) for call in message["tool_calls"]]
                if self._needs_ids:
                    calls = [{"id": _call_id(index, n, c), **c} for n, c in enumerate(calls)]
                    unanswered = [call["id"] for call in calls]
                content = message["content"] or self._blank
                message = {**message, "content": content, "tool_calls": calls}
            elif message["role"] == "tool" and unanswered:
                message = {"tool_call_id": unanswered.pop(0), **message}
            adapted.append(message)
        return adapted

    def _adapt_call(self, call: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
        function = dict(function_of(call))
        if "name" not in function:
            return call
        arguments = function.get("arguments")
        if arguments is None:
            arguments = function.pop("parameters", {})
        # A table that is saved as JSON gives each call the arguments of all the others, as nulls.
        if isinstance(arguments, dict) and None in arguments.values():
            warnings.append(NULL_ARGUMENT)
        given = _Shape(isinstance(call.get("function"), dict), isinstance(arguments, str))
        shape = min(self._shapes, key=lambda s: (s.text != given.text, s.nested != given.nested))
        if shape.text and not given.text:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        elif isinstance(arguments, str) and not shape.text:
            # The second pass reads arguments that were encoded twice.
            if isinstance(found := parsed(parsed(arguments.strip() or "{}")), dict):
                arguments = found
            else:
                warnings.append(NOT_AN_OBJECT)
        return _reshaped(call, {**function, "arguments": arguments}, shape.nested)


def _call_id(*identity: Any) -> str:
    """An id that looks random, so that the model learns no fixed one, yet is the same each time."""
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:_ID_CHARS]
