"""Converts a fine-tuning row, in any of the supported formats, to conversations."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from yafsdp.data.columns import Columns
from yafsdp.data.errors import DataError
from yafsdp.data.messages import REASONING_KEYS, Message, is_null, parsed, read_message, text_of
from yafsdp.data.rows import Row

MAX_MESSAGES = 2000

BLANK_ANSWER = "with a blank answer, which teaches the model to say nothing"
ODD_WEIGHT = "with a message weight other than 0 or 1, which counts as 1"
QUOTED_TURNS = "with a list of messages in a text column, which is trained on as plain text"
ANSWERED = "that end with the assistant's turn, which is left out of the prompt"
OWN_SYSTEM = "with a system turn of their own, which grpo.system_prompt does not replace"

_ANSWER_COLUMNS = {"chosen", "rejected", "completion", "output", "messages", "conversations"}
_LABEL_COLUMNS = ("label", "kto_tag")  # KTO's data sets mark a bad answer with one of these.
# Other trainers give these columns to the chat template or the model.
_UNSUPPORTED_COLUMNS = ("chat_template_kwargs", "documents", "functions", "image", "images")
_TEXT_COLUMNS = ("context", "system_prompt", *REASONING_KEYS)
_WATCHED_COLUMNS = (*_LABEL_COLUMNS, *_UNSUPPORTED_COLUMNS, *_TEXT_COLUMNS)
_PROMPT_COLUMNS = ("context", "history", "input", "system_prompt", *_UNSUPPORTED_COLUMNS)
_TRAIN_KEYS = ("train", "training", "loss", "loss_mask")  # Other trainers' names for `weight`.
_TEXT_KEYS = ("thought", "tool_plan", "function_calls")  # Only a few templates read these.
_TURNS_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


@dataclass(frozen=True)
class Conversation:
    """`answers` index the turns to train on. A `plain` pair of texts needs no chat template.

    `unused` has the column and the text of whatever the row holds beside the conversation, and
    was probably meant to be in it.
    """

    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None = None
    plain: bool = False
    warnings: Sequence[str] = ()
    unused: Sequence[tuple[str, str]] = ()


def conversations(row: Row, columns: Columns) -> list[Conversation]:
    """Returns an SFT row's conversation, or a DPO row's chosen and rejected conversations.

    A row with no answer to train on has none. A rejected answer may be blank, but not null.
    """
    values = columns.select(row)
    if any(map(is_null, map(values.get, _ANSWER_COLUMNS & values.keys()))):
        return []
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
    tools = cells.tools() if values["tools"] else None
    texts = [n for n in ("prompt", "completion", "chosen", "rejected") if n in values]
    plain = bool(texts) and not (system or tools or any(map(cells.has_turns, texts)))
    doubts, unused = _other_columns(row, values, columns)
    doubts += cells.warnings
    unused += cells.unused
    result: list[Conversation] = []
    for reply in replies:
        messages = [*system, *prompt, *reply]
        answers = [
            index
            for index in range(len(messages) - len(reply), len(messages))
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0
        ]
        if not answers or any(message["content"] is None for message in messages):
            return []
        warnings, others = list(doubts), list(unused)
        if not result:
            blank = [_is_blank(messages[index]) for index in answers]
            if all(blank):
                return []
            warnings += [BLANK_ANSWER] * any(blank)
        for index in answers:
            if len(answer := messages[index]) > 2:
                warnings += _ignored_marks(answer)
                others += [(k, answer[k]) for k in _TEXT_KEYS if isinstance(answer.get(k), str)]
        result.append(Conversation(messages, answers, tools, plain, warnings, others))
    return result


@dataclass(frozen=True)
class Question:
    """A conversation that the model is to go on with. Its rewards see `text` and `row`."""

    messages: list[Message]
    tools: list[Any] | None
    plain: bool
    text: str  # of the user's last turn
    row: dict[str, Any]
    warnings: Sequence[str]


def question(row: Row, columns: Columns, system_prompt: str | None) -> Question | None:
    """Returns a GRPO row's prompt, or None if it is blank.

    A last turn of the assistant is the row's `answer`, unless a column has one.
    """
    values = columns.select(row)
    name, whole = next(iter(values)), columns.renamed(row)
    if is_null(values[name]):
        return None
    cells = _RowValues(row.place, values, columns)
    messages = cells.turns(name, "user" if name == "prompt" else None)
    warnings = list(cells.warnings)
    if messages and messages[-1]["role"] == "assistant":
        answer, given = messages.pop()["content"], whole.get("answer")
        whole["answer"] = answer if is_null(given) or given == "" else given
        warnings.append(ANSWERED)
    texts = [message["content"] for message in messages if message["role"] == "user"]
    if not (texts and texts[-1].strip()):
        return None
    if any(message["content"] is None for message in messages):
        raise DataError(f"{row.place}: an earlier turn of the assistant has no content")
    system = None if is_null(values["system"]) or not values["system"] else cells.text("system")
    if messages[0]["role"] == "system":
        warnings += [OWN_SYSTEM] * bool(system_prompt)
        if system and system != messages[0]["content"]:
            warnings.append("whose system column gives way to their system turn")
    elif system or system_prompt:
        warnings += [OWN_SYSTEM] * bool(system and system_prompt)
        messages.insert(0, {"role": "system", "content": system or system_prompt})
    tools = cells.tools() if values["tools"] and not is_null(values["tools"]) else None
    plain = len(messages) == 1 and name == "prompt" and not (tools or cells.has_turns(name))
    warnings += _left_out(row, messages, columns)
    return Question(messages, tools, plain, texts[-1], whole, warnings)


def _left_out(row: Row, messages: list[Message], columns: Columns) -> Iterator[str]:
    """Warns of columns that other trainers put into the prompt."""
    cells = row.values or {}
    for key in _named(tuple(cells), _PROMPT_COLUMNS):
        value, renamed = cells[key], _named((*columns.renames.values(),), (key.strip().lower(),))
        said = isinstance(value, str) and any(value in each["content"] for each in messages)
        if parsed(value) and not (is_null(value) or renamed or said):
            yield f"whose column {key!r} is not in the prompt, so that only rewards see it"


def _is_blank(answer: Message) -> bool:
    return not answer["content"].strip() and "tool_calls" not in answer


def _is_false(value: Any) -> bool:
    """Whether a cell says no. Every cell of a CSV file is text."""
    return value.strip().lower() in ("false", "0") if isinstance(value, str) else value == 0


def _ignored_marks(answer: Message) -> Iterator[str]:
    if answer.get("weight", 1) != 1:
        yield ODD_WEIGHT
    for key in _TRAIN_KEYS:
        if _is_false(answer.get(key)):
            yield f"with an answer marked `{key}: false`, which is trained on; use `weight: 0`"


@functools.lru_cache(maxsize=64)
def _named(keys: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in keys if key.strip().lower() in names)


def _other_columns(
    row: Row, values: dict[str, Any], columns: Columns
) -> tuple[list[str], list[tuple[str, str]]]:
    """Returns warnings about columns that are ignored, and the texts that may have been."""
    cells = row.values or {}
    keys = _named(tuple(cells), _WATCHED_COLUMNS)
    if not (keys or values["system"] or values.get("input") or values.get("history")):
        return [], []
    warnings = [
        f"with `{key}: false`, which marks a bad answer; sft trains on it all the same"
        for key in _named(keys, _LABEL_COLUMNS)
        if "chosen" not in values and _is_false(cells[key])
    ]
    for key in _named(keys, _UNSUPPORTED_COLUMNS):
        if parsed(cells[key]) and key not in columns.renames.values():
            warnings.append(f"whose column {key!r} is not used")
    texts = [(key, cells[key]) for key in _named(keys, _TEXT_COLUMNS)]
    # A system column gives way to a system turn. Only Alpaca's layout reads an input or a history.
    for name in ("system",) if "output" in values else ("system", "input", "history"):
        if value := values.get(name):
            pairs = parsed(value) if name == "history" else [[value]]
            for pair in pairs if isinstance(pairs, list) else [[value]]:
                if isinstance(pair, list):
                    texts += [(columns.renames.get(name, name), text) for text in pair]
    return warnings, [(name, text) for name, text in texts if isinstance(text, str)]


class _RowValues:
    """Reads one row's values, and checks their types."""

    def __init__(self, place: str, values: dict[str, Any], columns: Columns) -> None:
        self._place, self._values, self._renames = place, values, columns.renames
        self.unused: list[tuple[str, str]] = []
        self.warnings: list[str] = []

    def _where(self, name: str) -> str:
        return f"{self._place}: column {self._renames.get(name, name)!r}"

    def text(self, name: str) -> str:
        return text_of(self._values[name], self._where(name))

    def has_turns(self, name: str) -> bool:
        return isinstance(self._values[name], list | dict)

    def json_list(self, name: str) -> list[Any]:
        """Reads a list, which a table may hold as JSON text. An empty cell is an empty list."""
        value = parsed(self._values[name] or [])
        if not isinstance(value, list):
            raise DataError(f"{self._where(name)} must be a list, not {value!r:.80}")
        if len(value) > MAX_MESSAGES:
            raise DataError(f"{self._where(name)} has more than {MAX_MESSAGES:,} entries")
        return value

    def tools(self) -> list[Any] | None:
        tools = [parsed(tool) for tool in self.json_list("tools")]
        if not all(isinstance(tool, dict) for tool in tools):
            raise DataError(f"{self._where('tools')} must be a list of objects, not {tools!r:.80}")
        return tools or None

    def turns(self, name: str, role_of_text: str | None = None) -> list[Message]:
        value = self._values[name]
        if role_of_text and not self.has_turns(name):
            if _TURNS_START.match(text := self.text(name)):
                self.warnings.append(QUOTED_TURNS)
            return [{"role": role_of_text, "content": text}]
        entries = [value] if role_of_text and isinstance(value, dict) else self.json_list(name)
        where = self._where(name)
        return [read_message(entry, f"{where}, message {n}") for n, entry in enumerate(entries, 1)]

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
            if prompt[-shared:] != repeated:
                name = self._renames.get("prompt", "prompt")
                self.unused += [(name, message["content"] or "") for message in prompt]
                prompt = repeated
            chosen, rejected = chosen[shared:], rejected[shared:]
        if not prompt or any(
            side and side[0]["role"] != "assistant" for side in (chosen, rejected)
        ):
            raise DataError(
                f"{self._place}: chosen and rejected must be two answers of the assistant to "
                "one and the same prompt"
            )
        return prompt, [chosen, rejected]
