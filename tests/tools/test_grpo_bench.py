import argparse
import json
import subprocess
import sys

import pytest

from tests.training.runs import write_rows
from tests.training.test_objectives import stock_model
from tools import grpo_bench
from yafsdp import data

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    stock_model(tmp_path, "llama", ids=261)
    data.load_tokenizer("bytes").save(tmp_path / "base")
    return str(tmp_path / "base")


def test_a_token_is_timed_at_each_length_with_the_cache_and_without(model):
    times = grpo_bench.time_tokens(argparse.Namespace(model=model, batch=2, lengths=[16, 40]))
    assert set(times) == {f"{way}_ms_at_{n}" for way in ("cached", "uncached") for n in (16, 40)}
    assert min(times.values()) > 0


def test_both_trainers_work_on_about_the_same_tokens(model, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "1" * n} for n in range(1, 13)])
    keys = [
        f"model.path={model}",
        f"data.path={prompts}",
        "grpo={pattern: null, max_new_tokens: 4}",
    ]
    command = [sys.executable, grpo_bench.__file__, "step", "smollm2-grpo", *keys, "--steps=2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["steps"] == 2
    assert result["yafsdp_tokens"] == pytest.approx(result["trl_tokens"], rel=0.03)
    assert result["least_ratio"] <= result["ratio"] <= result["greatest_ratio"]
