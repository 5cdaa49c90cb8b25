import copy
import json
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoint.helpers import names
from tests.checkpoint.hf.support import assert_same_tensors, publish, save_run, weights_in
from tests.checkpoint.hf.test_round_trip import SOURCES
from tests.training.runs import saved, small_recipe, train, write_rows
from yafsdp import data
from yafsdp.launch import cli

LORA = "lora={rank: 2, targets: [o_proj]}"


@pytest.fixture
def export(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["yafsdp", "export", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            cli.main()
        output = capsys.readouterr()
        return ending.value.code, output.out + output.err

    return run


def test_a_trained_run_exports_a_folder_that_transformers_loads(ranks, tmp_path, export):
    recipe, out = small_recipe(tmp_path, "checkpoint.every=4"), tmp_path / "out"
    assert train(ranks, 2, recipe)[0] == 0

    assert export(recipe.output_dir, out) == (0, f"Exported the model of step 6 to {out}\n")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    trained = saved(recipe)
    assert model.dtype == torch.bfloat16
    for name, weight in model.state_dict().items():
        assert torch.equal(weight, trained[f"model.{name}"].bfloat16())
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.decode(tokenizer.encode("1 and é"), skip_special_tokens=True) == "1 and é"
    ends = model.generation_config.eos_token_id
    assert tokenizer.eos_token_id in (ends if isinstance(ends, list) else [ends])
    assert model.config.eos_token_id == ends

    code, output = export(recipe.output_dir, out)
    assert code == 2 and "--overwrite" in output and "Traceback" not in output
    assert export(recipe.output_dir, out, "--overwrite", "--step=4", "--dtype=FP32")[0] == 0
    earlier = saved(recipe, 4)
    for name, weight in load_file(out / "model.safetensors").items():
        torch.testing.assert_close(weight, earlier[f"model.{name}"], rtol=0, atol=0)


def test_a_lora_run_exports_an_adapter_or_a_merged_model(ranks, tmp_path, export):
    rows = [{"prompt": f"{n}?", "completion": f"{n + 1}"} for n in range(12)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    options = ["objective=sft", f"data.path={path}", "data.seq_len=64", "train.steps=2"]
    recipe = small_recipe(tmp_path, *options, "lora={rank: 2, alpha: 6, targets: [v_proj]}")
    assert train(ranks, 2, recipe)[0] == 0

    assert "the adapter of step 2" in export(recipe.output_dir, tmp_path / "adapter")[1]
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (2, 6, ["v_proj"])
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")

    assert export(recipe.output_dir, tmp_path / "merged", "--merge", "--dtype", "float32")[0] == 0
    layer = "model.layers.1.self_attn.v_proj"
    down, up = (adapter[f"base_model.model.{layer}.lora_{matrix}.weight"] for matrix in "AB")
    assert up.abs().max() > 1e-3
    torch.testing.assert_close(
        load_file(tmp_path / "merged/model.safetensors")[f"{layer}.weight"],
        saved(recipe)[f"model.{layer}.weight"] + 3 * up @ down,
    )


def tuned(ranks, tmp_path, name, *overrides):
    """A source's tensors, and the recipe of a run that has trained on it in bf16."""
    source, settings = tmp_path / "source", copy.deepcopy(SOURCES[name])
    settings["config"].get("text_config", settings["config"])["vocab_size"] = 320
    stored = publish(source, **settings)
    data.load_tokenizer("bytes").save(source)
    (source / "preprocessor_config.json").write_text("{}")
    options = ["train.steps=2", "train.precision=bf16", "optim.weight_decay=0.5", *overrides]
    recipe = small_recipe(tmp_path, "model.name=null", f"model.path={source}", *options)
    assert train(ranks, 2, recipe)[0] == 0
    return stored, recipe


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides", "trained"),
    [
        pytest.param("deepseek_v3", [LORA], r"layers\.[01]\..*o_proj", id="deepseek_v3"),
        pytest.param("gemma3", [], "language_model", id="gemma3"),
        pytest.param("qwen3_5", [], "language_model|lm_head", id="qwen3_5"),
    ],
)
def test_what_a_run_does_not_train_comes_back_as_it_was(
    ranks, tmp_path, export, name, overrides, trained
):
    stored, recipe = tuned(ranks, tmp_path, name, *overrides)
    assert export(recipe.output_dir, tmp_path / "out", "--merge")[0] == 0
    exported = weights_in(tmp_path / "out")
    changed = {key for key in stored if re.search(trained, key)}
    assert_same_tensors(exported | {key: stored[key] for key in changed}, stored)
    assert all(exported[key].dtype == stored[key].dtype for key in changed)
    assert not any(exported[key].equal(stored[key]) for key in changed if "proj." in key)
    assert names(tmp_path / "out") == names(tmp_path / "source")


def test_a_folder_that_is_no_run_is_a_users_mistake(tmp_path, export):
    code, output = export(tmp_path / "nothing", tmp_path / "out")
    assert code == 2 and "nothing has no checkpoints folder" in output
    assert not (tmp_path / "out").exists()


def test_a_step_is_a_number_or_best(tmp_path, export):
    run, weights = tmp_path / "run", {"weight": torch.ones(2)}
    for step in (1, 2):
        save_run(run, {}, weights, step=step, meta={"eval": {"loss": step, "data": ""}})
    code, output = export(run, tmp_path / "out", "--step", "best")
    assert code == 0 and "the model of step 1" in output
    code, output = export(run, tmp_path / "other", "--step", "last")
    assert code == 2 and "neither" in output and "Traceback" not in output
