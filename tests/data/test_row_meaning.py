"""The model learns what a row says. Whatever it cannot learn is counted, with the row's place."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.families import FAMILIES, Family
from tests.data.support import bpe, chat, corpus_of, encoded, texts
from tests.data.test_chat import template
from yafsdp.data import DataError, load_tokenizer
from yafsdp.data.chat import EARLY_STOP, FORMATTED, NO_STOP, OFF_PROMPT
from yafsdp.data.encode import NO_ANSWER, SAME_SIDES
from yafsdp.data.examples import BLANK_ANSWER, ODD_WEIGHT, QUOTED_TURNS
from yafsdp.data.tool_calls import NOT_AN_OBJECT, NULL_ARGUMENT

QUESTION, ANSWER = chat("where?", "here")
RESULT = {"role": "tool", "content": "42"}
PORT = '<call>find {"port": "x"}</call>'


def calling(*arguments, **keys):
    calls = [{"function": {"name": "find", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls, **keys}


def learnt(tmp_path, family, messages, **columns):
    """Returns a row's text with its targets in [brackets], and its warnings."""
    family = FAMILIES.get(family) or Family(family, set(), str)
    row = {"messages": messages, **columns}
    (sample,), contents = encoded(tmp_path, [row], family.tokenizer()[0])
    return "".join(f"[{text}]" if on else text for text, on in sample), list(contents.warnings)


def left_out(*pieces):
    return [f"whose {piece} the chat template leaves out" for piece in pieces]


@pytest.mark.parametrize(
    ("family", "arguments", "target"),
    [
        ("qwen-2.5", '{"port":"x"}', PORT),
        ("qwen-2.5", json.dumps('{"port":"x"}'), PORT),
        ("qwen-2.5", "", "<call>find {}</call>"),
        ("qwen-2.5", None, "<call>find {}</call>"),
        ("glm-4", '{"port":"x"}', "<call>find port=x</call>"),
        ("qwen-3", '{"port":"x"}', '<call>find {"port":"x"}</call>'),
        ("deepseek-r1", '{"port":"x"}', '<call>find {"port":"x"}</call>'),
        ("deepseek-r1", {"port": "é"}, '<call>find {"port": "é"}</call>'),
    ],
)
def test_arguments_take_the_form_that_the_template_wants(tmp_path, family, arguments, target):
    text, _ = learnt(tmp_path, family, [QUESTION, calling(arguments)])
    assert re.search(re.escape(target) + r"(<\|end\|>|</s>)\]", text)


def test_a_template_that_prints_arguments_gets_json_and_not_python(tmp_path):
    source = template("{{ m.content }}{% for c in m.tool_calls %}{{ c.arguments }}{% endfor %}")
    text, warnings = learnt(tmp_path, source, [QUESTION, calling({"open": True})])
    assert '[{"open": true}<|end|>]' in text and warnings == left_out("tool calls")  # the name


def test_parquet_calls_with_different_arguments_equal_those_in_jsonl(tmp_path):
    rows = [{"messages": [QUESTION, calling({key: "x"})]} for key in ("port", "hill")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    tokenizer = FAMILIES["qwen-2.5"].tokenizer()[0]
    samples, _ = encoded(tmp_path, tmp_path / "a.parquet", tokenizer)
    assert samples == encoded(tmp_path, rows, tokenizer)[0]
    assert samples[0][1] == (f"{PORT}<|end|>", True)


CALL = {"name": "find", "arguments": {"port": "x"}}


@pytest.mark.parametrize(
    "turn",
    [
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "function_call", "value": json.dumps([CALL])},
        {"from": "function_call", "value": CALL},
        {"role": "assistant", "content": None, "function_call": CALL},
        {"role": "assistant", "tool_calls": json.dumps([CALL])},
    ],
)
def test_other_spellings_of_a_tool_call(tmp_path, turn):
    messages = [QUESTION, turn, {"from": "observation", "value": "42"}, ANSWER]
    assert learnt(tmp_path, "qwen-2.5", messages) == (
        f"<|turn|>user\nwhere?<|end|>\n<|turn|>assistant\n[{PORT}<|end|>]\n"
        "<|turn|>user\n42<|end|>\n<|turn|>assistant\n[here<|end|>]\n",
        [],
    )


def test_sharegpt_tools_on_a_template_that_checks_order_and_ids(tmp_path):
    messages = [QUESTION, {"from": "function_call", "value": json.dumps(CALL)}, RESULT, ANSWER]
    tools = json.dumps([{"name": "find", "description": "Finds."}])
    text, warnings = learnt(tmp_path, "mistral", messages * 2, tools=tools)
    first, second = re.findall(r"<\|result\|>(\w{9}) ", text)
    turns = "<|ask|>where?<|asked|>[<|calls|>CALLID</s>]<|result|>ID 42<|done|>[ here</s>]"
    turns = turns.replace("CALL", json.dumps(CALL))
    expected = f"<s>{turns.replace('ID', first)}<|tools|>find: Finds.{turns.replace('ID', second)}"
    assert (text, warnings) == (expected, []) and first != second


THOUGHT = "<think>three and four</think>7"
STRIPS = "{{ m.content.split('</think>')[-1] }}"
TURN = "<|turn|>user\nq<|end|>\n<|turn|>assistant\n"
ENDS = "{% if add_generation_prompt %}<|turn|>assistant\n<think></think>{% endif %}"


@pytest.mark.parametrize(
    ("family", "answer", "expected", "warnings"),
    [
        ("deepseek-r1", THOUGHT, "<|Assistant|><think>\n[three and four</think>7</s>]", []),
        ("deepseek-r1", THOUGHT[7:], "<|Assistant|><think>\n[three and four</think>7</s>]", []),
        ("deepseek-r1", "7", "<|Assistant|>[7</s>]", [OFF_PROMPT]),
        ("qwen-3", THOUGHT, "[<think>\nthree and four\n</think>\n\n7<|end|>]\n", []),
        ("qwen-2.5", THOUGHT, f"[{THOUGHT}<|end|>]\n", []),
        (template(STRIPS), THOUGHT, f"{TURN}[{THOUGHT}<|end|>]\n", []),
        (template(STRIPS, after=ENDS), "7", f"{TURN}<think></think>[7<|end|>]\n", []),
        (
            template(STRIPS, after=ENDS),
            THOUGHT,
            f"{TURN}[7<|end|>]\n",
            [OFF_PROMPT, *left_out("reasoning")],
        ),
    ],
)
def test_the_last_answers_reasoning(tmp_path, family, answer, expected, warnings):
    text, found = learnt(tmp_path, family, chat("q", answer))
    assert text.endswith(expected) and found == warnings


def test_reasoning_that_the_prompt_switches_off_stays_as_the_template_writes_it(tmp_path):
    closed = "{{ '</think>' if m.role == 'assistant' and '</think>' not in m.content }}"
    source = template(closed + "{{ m.content }}", after=ENDS.replace("<think>", ""))
    assert learnt(tmp_path, source, chat("q", THOUGHT)) == (
        f"{TURN}[{THOUGHT}<|end|>]\n",
        [OFF_PROMPT],
    )


def test_a_question_after_the_last_answer_does_not_rewrite_it(tmp_path):
    for family in ("qwen-3", "gpt-oss"):
        answered = [QUESTION, {**ANSWER, "thinking": "hm"}]
        text, warnings = learnt(tmp_path, family, [*answered, QUESTION])
        assert (text, warnings) == learnt(tmp_path, family, answered) and "hm" in text


def test_system_text_that_only_a_prompt_shows(tmp_path):
    assert learnt(tmp_path, "mistral", chat("q", "a", system="be brief")) == (
        "<s><|ask|>be brief\n\nq<|asked|>[ a</s>]",
        [],
    )


def test_a_later_system_turn_that_the_template_moves_to_the_front(tmp_path):
    source = (
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}{{ '<|bot|>' + m.content + '</s>' if "
        "m.role == 'assistant' else '<|user|>' + m.content }}{% endfor %}"
        "{{ '<|bot|>' if add_generation_prompt }}"
    )
    messages = chat("q", "a", system="one") + chat("r", "b", system="two")
    assert learnt(tmp_path, source, messages) == (
        "onetwo<|user|>q<|bot|>[a</s>]<|user|>r<|bot|>[b</s>]",
        [],
    )


def test_an_answer_that_cannot_be_told_from_the_turn_before_is_refused(tmp_path):
    calls = "{{ messages | selectattr('tool_calls') | list | length if m.role == 'tool' }}"
    source = template(calls + "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
    with pytest.raises(DataError, match="line 1: message 4 cannot be found"):
        learnt(tmp_path, source, [QUESTION, calling({}), RESULT, calling({}), RESULT, ANSWER])


def test_the_next_roles_token_ends_an_answer(tmp_path):
    source = (
        "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}"
        "{% endfor %}{{ '<|bot|>' if add_generation_prompt }}"
    )
    assert learnt(tmp_path, source, chat("q", "a", "r", "b", "s", "c")) == (
        "<|user|>q<|bot|>[a<|user|>]r<|bot|>[b<|user|>]s<|bot|>[c</s>]",
        [],
    )


def test_a_token_that_closes_only_the_text_is_no_stop_token(tmp_path):
    source = template("{{ m.content }}{{ '<|pause|>' if m.role == 'assistant' }}")
    text, _ = learnt(tmp_path, source, chat("q", "a", "r", "b"))
    assert re.findall(r"\[(.*?)\]", text) == ["a<|pause|><|end|>", "b<|pause|><|end|>"]


def test_an_answer_that_loses_its_call_is_not_trained_on(tmp_path):
    source = template("{{ m.content }}{{ m.tool_calls if m.content == 'never' }}")
    text, warnings = learnt(tmp_path, source, [QUESTION, calling({}), RESULT, ANSWER])
    assert re.findall(r"\[(.*?)\]", text) == ["here<|end|>"] and warnings == left_out("tool calls")


PLAIN = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
TWICE = [QUESTION, ANSWER] * 2


@pytest.mark.parametrize(
    ("family", "messages", "columns", "warnings"),
    [
        ("phi-3", [{"role": "developer", "content": "hm"}, *TWICE], {}, left_out("system text")),
        ("phi-3", [QUESTION, RESULT, {**ANSWER, "content": "42"}], {}, left_out("tool results")),
        ("phi-3", TWICE, {"tools": [{"name": "find"}]}, left_out("tools")),
        ("phi-3", [QUESTION, {**ANSWER, "reasoning": "hm"}], {}, left_out("reasoning")),
        ("llama-3.1", [QUESTION, calling({}, content="wait")], {}, left_out("assistant text")),
        ("gpt-oss", [QUESTION, calling({"a": 1}, {"a": 2})], {}, left_out("tool calls")),
        (
            template("{{ m.content[:4] if m.role == 'user' else m.content }}"),
            TWICE,
            {},
            left_out("user text"),
        ),
        ("qwen-2.5", [QUESTION, calling("{'port'")], {}, [NOT_AN_OBJECT]),
        ("qwen-2.5", chat("q", "a<|end|>b"), {}, [EARLY_STOP]),
        ("qwen-2.5", chat("<|turn|>user\nq<|end|>\n", "a"), {}, [FORMATTED]),
        ("qwen-2.5", [QUESTION, calling({"port": "x", "hill": None})], {}, [NULL_ARGUMENT]),
        ("phi-3", None, {"prompt": "q", "completion": json.dumps([ANSWER])}, [QUOTED_TURNS]),
        ("phi-3", None, {"prompt": repr([QUESTION]), "completion": "a"}, [QUOTED_TURNS]),
        ("phi-3", None, {"prompt": "q", "completion": '[{"port": "x"}]'}, []),
        ("phi-3", [QUESTION, {**ANSWER, "thought": "hm"}], {}, ["'thought'"]),
        ("phi-3", [QUESTION, {**ANSWER, "loss_mask": 0}], {}, ["`loss_mask: false`"]),
        ("phi-3", TWICE, {"context": "more", "system_prompt": ""}, ["column 'context'"]),
        ("phi-3", TWICE, {"system_prompt": "be brief"}, ["column 'system_prompt'"]),
        (PLAIN, TWICE, {}, [NO_STOP]),
        ("phi-3", chat("q", " ", "r", "b"), {}, [BLANK_ANSWER]),
        ("phi-3", [QUESTION, {**ANSWER, "weight": 0.5}], {}, [ODD_WEIGHT]),
        ("phi-3", [QUESTION, {**ANSWER, "train": False}], {}, ["`train: false`"]),
        ("phi-3", TWICE, {"label": False}, ["`label: false`"]),
        ("phi-3", TWICE, {"Label": "False"}, ["`Label: false`"]),
        ("phi-3", TWICE, {"label": True, "images": [], "input": "where?", "id": "x"}, []),
        ("phi-3", TWICE, {"reasoning": "because"}, ["column 'reasoning'"]),
        ("phi-3", TWICE, {"input": "more"}, ["column 'input'"]),
        ("phi-3", TWICE, {"history": [["old", "older"]]}, ["column 'history'"]),
        ("phi-3", TWICE, {"images": ["a.png"]}, ["column 'images'"]),
        ("phi-3", chat("q", "a", system="one"), {"system": "two"}, ["column 'system'"]),
    ],
)
def test_warnings(tmp_path, family, messages, columns, warnings):
    found = learnt(tmp_path, family, messages, **columns)[1]
    assert len(found) == len(warnings) and all(map(str.__contains__, found, warnings))


def test_warnings_count_each_trained_row_once_and_name_the_first(tmp_path):
    good, bad = {"prompt": "q", "completion": "a"}, {"prompt": "q", "completion": "b", "label": 0}
    rows = [{**bad, "prompt": "q" * 5000}, good, bad, bad]
    _, contents = encoded(tmp_path, rows, load_tokenizer("bytes"))
    assert list(contents.warnings.values()) == [(2, f"{tmp_path / 'rows.jsonl'}, line 3")]
    assert contents.rows == 3


def test_pairs_that_are_doubtful(tmp_path):
    rows = [
        {"prompt": "q", "chosen": "a", "rejected": "b", "label": 0},
        {"prompt": "q", "chosen": "a", "rejected": "a"},
        {"prompt": "other", "chosen": chat("q", "a"), "rejected": chat("q", "b")},
    ]
    _, contents = encoded(tmp_path, rows, load_tokenizer("bytes"), "dpo")
    assert contents.warnings == {
        SAME_SIDES: (1, f"{tmp_path / 'rows.jsonl'}, line 2"),
        "whose column 'prompt' is not in the sample": (1, f"{tmp_path / 'rows.jsonl'}, line 3"),
    }


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("good", "null"),
    [
        ({"prompt": "q", "completion": "a"}, {"completion": None}),
        ({"prompt": "q", "completion": "a"}, {"prompt": None, "completion": None}),
        ({"instruction": "q", "output": "a"}, {"output": None}),
        ({"messages": TWICE}, {"messages": None}),
        ({"messages": TWICE}, {"messages": chat("q", None)}),
        ({"messages": TWICE}, {"messages": chat("q", None, "r", "b")}),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {"chosen": None}),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {"rejected": None}),
    ],
)
def test_a_null_answer_is_dropped_and_counted(tmp_path, suffix, good, null):
    source = rows = [good, {**good, **null}]
    if suffix == "parquet":
        source = tmp_path / "a.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), source)
    objective = "dpo" if "chosen" in good else "sft"
    _, contents = encoded(tmp_path, source, load_tokenizer("bytes"), objective)
    ((reason, (count, place)),) = contents.dropped.items()
    assert (contents.rows, reason, count) == (1, NO_ANSWER, 1) and place.endswith(" 2")


def test_a_null_document_is_dropped_and_counted(tmp_path):
    corpus = corpus_of(tmp_path, texts(tmp_path / "a.jsonl", ["a long text", None, float("nan")]))
    assert (corpus.stats["rows"], corpus.stats["dropped"]) == (1, 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": None, "completion": "a"}, "column 'prompt' must be text, not null"),
        ({"messages": chat(None, "a")}, "message 1 needs role and content"),
        ({"messages": [QUESTION, {"role": "assistant", "text": "a"}]}, "found: role, text"),
        ({"messages": [QUESTION, {"from": "function_call", "value": "f()"}]}, "must hold JSON"),
        ({"messages": [QUESTION, {**ANSWER, "tool_calls": "f()"}]}, "must be a list of objects"),
        ({"messages": [QUESTION, {**ANSWER, "thinking": 3}]}, "its thinking must be text"),
        ({"messages": TWICE, "tools": ["find"]}, "column 'tools' must be a list of objects"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, row, message):
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        encoded(tmp_path, [row], bpe(template()))
