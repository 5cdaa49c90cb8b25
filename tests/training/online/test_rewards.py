"""The built-in rewards, and what users' own may return."""

import random

import numpy as np
import pytest
import torch

from yafsdp import plugins
from yafsdp.data import DataError
from yafsdp.data.samples import Prompt
from yafsdp.errors import UsageError
from yafsdp.training.errors import RewardError
from yafsdp.training.online.rewards import Rewards


def score(name, completion, answer=None, pattern=None):
    rewards, prompt = (
        Rewards([name], {}, pattern),
        Prompt([1], "f, line 3", "?", {"answer": answer}),
    )
    rewards.check(prompt)
    return rewards.score(prompt, completion)[0]


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("3 * 6 = 18.", "3 * 6 = <<3*6=18>>18\n#### 18", True),
        ("#### 18 eggs, after 2 days", "18", True),
        ("#### 17\n#### 18", 18, True),
        ("#### Step 3\n\n3 * 6 = 18", 18, True),
        ("#### 1. **Add**\n9 + 9 = 18", 18, True),
        ("#### 18 eggs\nQuestion 2", 18, True),
        ("3 * 6\n#### The sum is 18, after 2 days\n", 18, True),
        ("It is 18. #### ", 18, False),
        ("18, or 19", 18, False),
        ("$1,234.50", 1234.5, True),
        ("1,2,3", 3, True),
        ("12,3456", 3456, True),
        (r"\boxed{-7}", "-7", True),
        ("-$7", "\N{MINUS SIGN}7", True),
        ("10-7", -7, False),
        ("-7", 7, False),
        ("3/4", 4, False),
        ("3/4", 0.75, True),
        ("about .5", "1/2", True),
        ("18.0", "The answer is 18.", True),
        ("0.00001", 1e-5, True),
        ("18", "1.80E+01", True),
        ("0.1", float(np.float32(0.1)), True),
        (r"$\boxed{\frac{1}{2}}$", 2, False),
        (r"\boxed{-\dfrac{3}{4}}", r"\frac{-3}{4}", True),
        (r"\boxed{1{,}200}", r"1\,200", True),
        ("1/2,000", 0.0005, True),
        ("\N{EN DASH}€7", "-7 km/h", True),
        ("4", [3, 4], True),
        ("1/0", 1, False),
        ("9" * 5000, 9, False),
        ("", 0, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number(completion, answer, right):
    assert score("final_number", completion, answer) == right


@pytest.mark.parametrize("seed", range(3))
def test_any_number_is_found_however_it_is_grouped(seed):
    rng = random.Random(seed)
    for _ in range(200):
        cents = rng.randint(-(10 ** rng.randint(1, 12)), 10 ** rng.randint(1, 12))
        text = f"{rng.randint(0, 99)} times gives {cents / 100:{rng.choice([',', ''])}.2f}."
        assert score("final_number", text, f"#### {cents / 100:.2f}") == 1
        assert score("final_number", text, f"#### {(cents + 1) / 100:.2f}") == 0


def test_exact_match_and_the_pattern():
    cases = [(" Paris\n", "Paris "), ("paris", "Paris"), ("4", 4), ("4", 4.0), ("b", ["a", "b"])]
    assert [score("exact_match", *case) for case in cases] == [1, 0, 1, 1, 1]
    texts = ["so <a>1\n2</a>", "<a></a>", "<a>1</a> more"]
    assert [score("pattern", text, pattern="<a>.+</a>$") for text in texts] == [1, 0, 0]


@pytest.mark.parametrize(
    "answer",
    [
        *(None, " ", float("nan"), [], {"a": 1}, "two", "1 or 2", float("inf")),
        *("(18)", "18-", "#DIV/0!", r"2\pi", r"\sqrt{2}", "x^2", r"\frac{x}{2}"),
    ],
)
def test_an_answer_without_one_number_is_refused_with_its_row(answer):
    with pytest.raises(DataError, match="f, line 3: the reward final_number needs an answer"):
        score("final_number", "1", answer)


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.True_, torch.tensor(1.0)])
def test_a_reward_may_be_any_kind_of_number(monkeypatch, value):
    monkeypatch.setitem(plugins.REWARDS, "own", lambda *_: value)
    assert type(found := score("own", "")) is float and found == 1


@pytest.mark.parametrize(
    "value",
    [None, "1", [1], np.ones(2), 1j, float("inf"), 10**400, 1e300],
    ids=lambda value: str(value)[:9],
)
def test_and_nothing_else(monkeypatch, value):
    monkeypatch.setitem(plugins.REWARDS, "own", lambda *_: value)
    with pytest.raises(RewardError, match=r"f, line 3: the reward own gave .*not a finite number"):
        score("own", "")


def test_a_reward_cannot_change_the_row_for_the_next(monkeypatch):
    monkeypatch.setitem(plugins.REWARDS, "own", lambda prompt, text, row: row["answer"].pop())
    prompt = Prompt([1], "f", "?", {"answer": [1, 2]})
    assert Rewards(["own", "exact_match"], {}, None).score(prompt, "2") == [2, 1]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import yafsdp\n\nimport no_such_module", r"own.py:3: ModuleNotFoundError"),
        ("def (", r"SyntaxError: .*own.py, line 1"),
        ("raise SystemExit(0)", "own.py:1: SystemExit"),
        ("import yafsdp\n@yafsdp.reward\ndef f(completion): ...", "own.py:2: .* must take"),
        ("import yafsdp\n@yafsdp.reward\ndef f(completion, prompt, row): ...", "in this order"),
        ("import yafsdp\n@yafsdp.objective\nclass A: ...", "own.py:2: name the objective"),
        ("import yafsdp\n@yafsdp.reward\nasync def f(a, b, c): ...", "not async"),
        ("import yafsdp\nyafsdp.reward(lambda a, b, c: 1)", "a function with a name"),
        ("import yafsdp\n@yafsdp.reward\ndef letters(a, b, c): ...", "defined in .*support.py too"),
    ],
)
def test_a_faulty_plugin_is_a_usage_error_with_its_line(tmp_path, monkeypatch, code, message):
    import tests.training.online.support  # noqa: F401

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(UsageError, match=f"--plugin: .*{message}"):
        plugins.load_plugins([tmp_path / "own.py"])
    assert not plugins.loaded_files()
