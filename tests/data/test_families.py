"""On random conversations, the targets are what each family's model must generate."""

import random
from dataclasses import replace

import pytest

from tests.data.families import FAMILIES, Turn, dumps
from tests.data.support import WORDS, encoded
from yafsdp.data.chat import NO_STOP, OFF_PROMPT

VOCABULARY = [*WORDS.split(), "é", "😀", "assistant", "user", '"quoted"', "a\nb", "{}"]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Finds a {name}."}}
    for name in ("port", "hill")
]


def random_rows(rng, family):
    """Yields a row for each answer of one conversation, with the messages that a server would
    give the template and the answers since each question."""

    def text():
        return " ".join(rng.choices(VOCABULARY, k=rng.randint(1, 4)))

    def unique(kind):
        return f"{text()} {kind}{rng.randrange(10**6)}"

    tools = TOOLS if family.max_calls and rng.random() < 0.7 else None
    stored = [{"role": "system", "content": unique("system")}] * rng.randint(0, 1)
    served, rounds = list(stored), []
    for _ in range(rng.randint(1, 3)):
        # Questions repeat, and answers repeat them, so that a search for their text would fail.
        question = {"role": "user", "content": rng.choice(["again", text()])}
        stored, served, rounds = [*stored, question], [*served, question], [*rounds, []]
        for steps_left in range(rng.randint(0, 2) if tools else 0, -1, -1):
            calls = [
                (rng.choice(["port", "hill"]), {"at": text(), "n": n}, f"{rng.randrange(10**9):09}")
                for n in range(rng.randint(1, family.max_calls) if steps_left else 0)
            ]
            content = "" if calls else rng.choice([question["content"], text()])
            turn = Turn(rng.choice(["", unique("thought")]), content, calls, bool(rounds[-1]))
            rounds[-1].append(turn)
            stored = [*stored, as_stored(rng, turn)]
            yield {"messages": stored, "tools": tools}, served, [list(each) for each in rounds]
            results = [{"role": "tool", "content": text(), "tool_call_id": c[2]} for c in calls]
            stored, served = stored + results, [*served, as_served(turn, family), *results]


def call(name, arguments, id):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def as_stored(rng, turn):
    """Spells an answer in one of the ways that data sets do."""
    message = {"role": "assistant", "content": turn.text or rng.choice(["", None])}
    if turn.thought:
        message[rng.choice(["reasoning_content", "thinking", "reasoning"])] = turn.thought
    message["tool_calls"] = [
        rng.choice(
            [
                call(name, arguments, id),
                call(name, dumps(arguments), id),
                {"id": id, "name": name, "arguments": arguments},
            ]
        )
        for name, arguments, id in turn.calls
    ]
    return message


def as_served(turn, family):
    """Spells an answer in the way that the family's template expects."""
    message = {"role": "assistant", "content": turn.text}
    if turn.thought:
        message |= {"reasoning_content": turn.thought, "thinking": turn.thought}
    if turn.calls:
        message["tool_calls"] = [call(*each) for each in turn.calls]
        if family is FAMILIES["deepseek-r1"]:
            message["content"] = None
            message["tool_calls"] = [call(name, dumps(args), id) for name, args, id in turn.calls]
    return message


def in_the_sample(rounds, family):
    """The answers, each without its reasoning if the family's format has no place for it."""
    turns, last = [], rounds[-1][-1]
    for answers in rounds:
        for turn in answers:
            kept = {
                "none": False,
                "last": turn is last and not turn.after_result,
                "since the question": answers is rounds[-1],
            }[family.keeps]
            turns.append(turn if kept else replace(turn, thought=""))
    return turns


@pytest.mark.parametrize("name", FAMILIES)
def test_targets_are_what_the_model_must_generate(tmp_path, name):
    family, rng = FAMILIES[name], random.Random(name)
    tokenizer, hf = family.tokenizer()
    cases = [case for _ in range(25) for case in random_rows(rng, family)]
    samples, contents = encoded(tmp_path, [row for row, _, _ in cases], tokenizer)
    assert set(hf.convert_ids_to_tokens(tokenizer.stop_ids)) == family.stops

    warnings = {}
    for line, (sample, (row, served, rounds)) in enumerate(zip(samples, cases, strict=True), 1):
        *earlier, last = turns = in_the_sample(rounds, family)
        targets = [text for text, is_target in sample if is_target]
        assert targets[:-1] == [(family.recalls or family.generates)(turn) for turn in earlier]
        assert targets[-1] == family.generates(last)
        assert targets[-1].endswith(tuple(family.stops))

        prompt = hf.apply_chat_template(
            served, tools=row["tools"], add_generation_prompt=True, tokenize=False
        )
        unopened = prompt.endswith("<think>\n") and not last.thought
        before_last = max(n for n, (_, is_target) in enumerate(sample) if is_target)
        context = "".join(text for text, _ in sample[:before_last])
        assert context + "<think>\n" * unopened == prompt

        expected = {
            "whose reasoning the chat template leaves out": turns != sum(rounds, []),  # noqa: RUF017
            "whose system text the chat template leaves out": served[0]["content"] not in prompt,
            "whose tools the chat template leaves out": row["tools"] and "Finds" not in prompt,
            NO_STOP: not all(text.endswith(tuple(family.stops)) for text in targets),
            OFF_PROMPT: unopened,
        }
        for reason in filter(expected.get, expected):
            count, place = warnings.get(reason, (0, f"{tmp_path / 'rows.jsonl'}, line {line}"))
            warnings[reason] = count + 1, place
    assert contents.warnings == warnings
    assert NO_STOP not in warnings or name == "gpt-oss"
