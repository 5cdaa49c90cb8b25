"""Plugin files as people write, change and combine them."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from tests.training.online.support import grpo_recipe
from yafsdp import plugins
from yafsdp.errors import UsageError
from yafsdp.launch.cli import build_app
from yafsdp.launch.recipe.review import changed_code, idle_settings

REWARD = "@yafsdp.reward\ndef {}(prompt, completion, row):\n    return {}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a plugin and loads it. What it registers is forgotten after the test."""
    for name in ("REWARDS", "OBJECTIVES", "_files", "_defined_in", "_digests"):
        monkeypatch.setattr(plugins, name, getattr(plugins, name).copy())
    monkeypatch.syspath_prepend(tmp_path)

    def load(code, name="own.py"):
        (tmp_path / name).write_text(f"import yafsdp\n{code}")
        plugins.load_plugins([tmp_path / name])

    yield load
    sys.modules.pop("own_helper", None)


def test_the_manuals_examples_load(load, tmp_path):
    manual = Path(__file__).parents[3] / "docs" / "grpo.md"
    load("\n".join(re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)))
    for name, like in (("unscaled", "grpo"), ("focal", "sft")):
        recipe = grpo_recipe(tmp_path, f"objective={name}", "grpo.rewards=short")
        assert (recipe.builtin_objective, recipe.rewards().names) == (like, ["short"])


@pytest.mark.parametrize(
    ("name", "like", "methods", "message"),
    [
        ("Own", "GRPO", ["advantage"], "can replace sums or advantages, but has advantage"),
        ("Own", "sft", ["advantages", "sums"], "can replace sums, but has advantages, sums"),
        ("DPO", "sft", ["sums"], "has the name of another built-in one"),
    ],
)
def test_an_objective_that_would_be_ignored_is_refused(
    load, tmp_path, name, like, methods, message
):
    body = "".join(f"    def {method}(self): ...\n" for method in methods)
    load(f"@yafsdp.objective(like={like!r})\nclass {name}:\n{body}")
    with pytest.raises(UsageError, match=message):
        grpo_recipe(tmp_path, f"objective={name}")


def test_a_changed_missing_or_unused_plugin_is_named(load, tmp_path):
    recipe, metas = grpo_recipe(tmp_path, "grpo.rewards=exact_match"), []
    for value in (1, 22):
        plugins._files.clear()
        load(REWARD.format("exact_match", value))
        metas.append(json.loads(json.dumps({"code": recipe.code_origins()})))
    assert changed_code(metas[1], recipe) == changed_code({}, recipe) == []
    (line,) = changed_code(metas[0], recipe)
    assert re.fullmatch('the reward exact_match was "own.py .*" and is now "own.py .*"', line)
    assert not any("--plugin" in line for line in idle_settings(recipe))
    plugins._defined_in.clear()
    assert changed_code(metas[1], recipe)[0].endswith('is now "built in"')
    assert any("--plugin: the recipe names none" in line for line in idle_settings(recipe))


def test_two_plugins_cannot_have_two_helpers_of_one_name(load, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "own_helper.py").write_text(f"NAME = {folder!r}")
    load("import own_helper", "a/first.py")
    load("from own_helper import NAME", "a/second.py")
    with pytest.raises(UsageError, match=r"would import .*a/own_helper.py for .*b/own_helper.py"):
        load("import own_helper", "b/third.py")


def test_k8s_prints_only_the_manifest_and_names_a_module_that_stays_behind(load, tmp_path):
    (helper := tmp_path / "own_helper.py").write_text("print('loading: ...')")
    (file := tmp_path / "own.py").write_text("import yafsdp, own_helper\n" + REWARD.format("f", 1))
    words = ["k8s", "llama3-8b-grpo", "grpo.rewards=f", "--nodes=1", "--gpus-per-node=0"]
    for files in ([file], [file, helper]):
        result = CliRunner().invoke(build_app(), words + [f"--plugin={each}" for each in files])
        assert result.stdout.startswith("# Rendered")
        assert len(next(yaml.safe_load_all(result.stdout))["data"]) == 1 + len(files)
        assert ("own_helper.py, which does not travel" in result.stderr) == (helper not in files)
