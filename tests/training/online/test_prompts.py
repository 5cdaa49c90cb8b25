"""From a recipe and its files to prompts, and what is refused before any rank starts."""

import json

import pyarrow.parquet
import pytest
import yaml
from typer.testing import CliRunner

from tests.training.online.support import grpo_recipe
from tests.training.runs import write_rows
from yafsdp import data, plugins
from yafsdp.errors import UsageError
from yafsdp.launch.cli import build_app
from yafsdp.launch.recipe.review import idle_settings
from yafsdp.launch.run.job import Job, prepare_job


def job_of(folder, rows, *keys):
    path = write_rows(folder / "rows.jsonl", rows)
    return prepare_job(grpo_recipe(folder, f"data.path={path}", *keys), 1, progress=False)


def turns(**contents):
    return [{"role": role, "content": content} for role, content in contents.items()]


def test_each_form_of_row_gives_its_prompt_and_keeps_its_columns(tmp_path):
    rows = [
        {"Prompt": "a", "ANSWER": 1, "tests": {"x": [1, None]}},
        {"prompt": " ", "answer": 2},
        {"prompt": turns(system="s", user="b"), "answer": "3"},
        {"messages": turns(user="c", assistant="4")},
        {"prompt": "d", "system": "t", "answer": 5},
    ]
    job = job_of(tmp_path, rows, "grpo={rewards: final_number, system_prompt: p}")
    prompts = list(Job.from_json(job.to_json()).corpus.prompts())
    decode = data.load_tokenizer("bytes").decode
    assert [decode(prompt.tokens, special=True) for prompt in prompts] == [
        f"<|system|>{system}<|endoftext|><|user|>{text}<|endoftext|><|assistant|>"
        for system, text in ("pa", "sb", "pc", "td")
    ]
    assert [(p.text, p.row["answer"], p.place[-1]) for p in prompts] == [
        *[("a", 1, "1"), ("b", "3", "3"), ("c", "4", "4"), ("d", 5, "5")]
    ]
    assert prompts[0].row == {**rows[0], "prompt": "a", "answer": 1}
    summary = "\n".join(job.corpus.summary())
    for line in ("dropped 1 with no text", "2 rows with a system turn", "1 rows that end with"):
        assert line in summary
    other = job_of(tmp_path, rows, "grpo={rewards: final_number, system_prompt: q}")
    assert other.corpus.fingerprint != job.corpus.fingerprint


def test_a_row_reaches_its_rewards_as_it_is_and_unused_context_is_named(tmp_path):
    row = {"messages": turns(user="a b", assistant="4"), "answer": "", "label": 0, "input": "b"}
    job = job_of(tmp_path, [row | {"Context": "c", "choices": {"z": 1, "a": 2}}])
    (prompt,), (_, *warnings) = job.corpus.prompts(), job.corpus.summary()
    assert (prompt.row["answer"], list(prompt.row["choices"])) == ("4", ["z", "a"])
    assert len(warnings) == 2 and "column 'Context' is not in the prompt" in warnings[1]


def test_a_table_that_json_cannot_hold_is_refused_with_its_row(tmp_path):
    kind = pyarrow.map_(pyarrow.date32(), pyarrow.int8())
    table = pyarrow.table({"prompt": ["a"], "days": pyarrow.array([[(1, 2)]], kind)})
    pyarrow.parquet.write_table(table, path := tmp_path / "rows.parquet")
    with pytest.raises(UsageError, match=r"rows.parquet, row 1: rewards get the row as JSON"):
        job_of(tmp_path, [], f"data.path={path}")


def test_rows_stay_with_their_prompts_across_shards_and_a_held_out_share(tmp_path, monkeypatch):
    from yafsdp.data import shards

    monkeypatch.setattr(shards, "_SHARD_BYTES", 1)
    (folder := tmp_path / "parts").mkdir()
    for part in range(3):
        numbers = range(10 * part, 10 * part + 10)
        write_rows(folder / f"{part}.jsonl", [{"q": str(n), "id": n} for n in numbers])
    keys = f"data={{path: {folder}, columns: {{prompt: q}}, eval_fraction: 0.2}}"
    job = prepare_job(grpo_recipe(tmp_path, keys), 1, progress=False)
    assert len(job.corpus.manifest["sources"][0]["parts"][0]["shards"]) == 3
    prompts = [*job.corpus.prompts(job.corpus.order(0, 0, 24)), *job.held_out.prompts()]
    assert sorted(prompt.row["id"] for prompt in prompts) == list(range(30))
    assert all(bytes(p.tokens[1:-2]).decode() == p.text == str(p.row["id"]) for p in prompts)


@pytest.mark.parametrize(
    ("row", "key", "message"),
    [
        ({}, "grpo.rewards=[nice]", "unknown reward 'nice'; there are exact_match, .* --plugin"),
        ({}, "grpo.rewards=[]", "name at least one reward"),
        ({}, "grpo.rewards=pattern", "grpo.pattern: the reward `pattern` needs"),
        ({}, "grpo.pattern=(", "grpo.pattern: not a regular expression"),
        ({}, r'grpo.pattern="\bso\b"', "grpo.pattern: in double quotes"),
        ({}, "grpo.reward_weights={digits: 2}", "'digits', and grpo.rewards has not"),
        ({}, "grpo.rewards=exact_match", "line 2: the reward exact_match needs an answer column"),
        ({"answer": ""}, "grpo.rewards=final_number", "line 2: .* this row's is empty"),
        ({"prompt": "x" * 22}, "train.seed=0", "line 2: a prompt of 25 tokens leaves no room.* 33"),
        (
            {"prompt": "x" * 9000},
            "train.seed=0",
            "line 2: a prompt of .* characters leaves no room",
        ),
        ({"prompt": 5}, "train.seed=0", "line 2: column 'prompt' must be text"),
        ({}, "grpo.max_new_tokens=32", "leaves no room for a prompt"),
        ({}, "grpo.group_size=1", "grpo.group_size: should be greater than or equal to 2"),
        ({}, "grpo.temperature=0", "grpo.temperature: should be greater"),
        ({}, "train.precision=fp8", "sampler and loss would disagree"),
    ],
)
def test_a_mistake_is_named_before_any_rank_starts(tmp_path, row, key, message):
    with pytest.raises(UsageError, match=message):
        job_of(tmp_path, [{"prompt": "x" * 21, "answer": 1}, {"prompt": "b", **row}], key)


def test_the_answers_and_not_the_prompts_must_split_over_the_ranks(tmp_path):
    recipe = grpo_recipe(tmp_path)
    recipe.check_ranks(12)
    with pytest.raises(UsageError, match=r"3, with 4 answers each, .* a multiple of 2, such as 4"):
        recipe.check_ranks(8)


def test_keys_without_effect_are_named(tmp_path):
    idle = idle_settings(
        grpo_recipe(tmp_path, "grpo={pattern: x, clip_high: 0.3}", "optim.decay_steps=null")
    )
    assert [line.split()[0] for line in idle] == ["grpo.pattern", "grpo.clip_high"]
    idle = idle_settings(grpo_recipe(tmp_path, "objective=sft"))
    assert "grpo.rewards has no effect, as objective is sft" in idle


def run_command(*words):
    result = CliRunner().invoke(build_app(), list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_k8s_carries_a_plugin_to_the_pods_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_files", [])
    monkeypatch.syspath_prepend(tmp_path)
    code = "\ufeffimport yafsdp\r\n@yafsdp.reward\r\ndef brief(a, b, c):\r\n"
    code += "\treturn 1  # $(HOME) é: ---\r\n"
    (file := tmp_path / "my-rewards.py").write_bytes(code.encode())
    words = "k8s", "llama3-8b-grpo", "grpo.rewards=brief", "--nodes=1", "--gpus-per-node=0"
    with pytest.raises(UsageError, match="unknown reward 'brief'"):
        run_command(*words)
    config_map, *_, job = yaml.safe_load_all(run_command(*words, "--plugin", file))
    assert config_map["data"]["my-rewards.py"] == code
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["command"][-2:] == ["--plugin", "/etc/yafsdp/my-rewards.py"]


def plan_of(*keys, recipe="llama3-8b-grpo"):
    return json.loads(run_command("plan", recipe, *keys, "--gpus=8", "--json"))


def test_a_plan_counts_the_cache_and_the_sampling():
    plan = plan_of()
    sampling = plan["sampling"]
    # 128 sequences of 1,024 tokens; 32 layers with keys and values of 8 heads of 128, in bf16.
    assert sampling["cache"] == 128 * 1024 * 32 * 2 * 8 * 128 * 2
    assert sampling["gathered"] and sampling["weights"] == pytest.approx(
        2 * plan["parameters"], 0.01
    )
    assert plan["fits"] and plan["peak_bytes"] == sampling["peak_bytes"]
    training_s = plan["step_s"] - sampling["seconds"]
    twice = plan_of("grpo.updates=2")
    assert twice["step_s"] == pytest.approx(sampling["seconds"] + 2 * training_s)
    stepping = plan_of("grpo.keep_gathered=false")["sampling"]
    assert stepping["weights"] == 0 and stepping["seconds"] > 2 * sampling["seconds"]
    large = plan_of("grpo.sampling_batch_size=512", "train.global_batch_size=512")
    assert not large["fits"] and large["advice"] == "It fits with grpo.sampling_batch_size=256"
