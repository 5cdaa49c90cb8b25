"""What a run starts from: a folder or an earlier run, with new tokens or without."""

import fnmatch
import json
import math
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models.helpers import config, make
from tests.training.runs import CPU, column, saved, small_recipe, start, train, write_rows
from tests.training.test_objectives import END, recipe_for
from yafsdp import checkpoint, data, models, planning
from yafsdp.errors import UsageError
from yafsdp.launch.recipe import specs
from yafsdp.launch.run import base_weights, plans
from yafsdp.launch.run.identity import weights_changes, weights_identity
from yafsdp.launch.run.job import prepare_job
from yafsdp.launch.run.start import fill_fresh, start_warnings, write_model_files
from yafsdp.launch.run.trained import Trained

BYTES = 261  # The size of the byte tokenizer.
NEW = 'model.add_special_tokens=["<a>", "<b>", "<|tool|>"]'  # It has the last one already.
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def base_model(folder, family="llama", seed=0, **changes):
    """Saves a model and the byte tokenizer in `folder / "base"`."""
    hf_config = config(family, **{"vocab_size": BYTES, "pad_token_id": None} | changes)
    torch.manual_seed(seed)
    parsed = transformers.AutoConfig.for_model(**hf_config)
    model = transformers.AutoModelForCausalLM.from_config(parsed)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    model.save_pretrained(folder / "base")
    data.load_tokenizer("bytes").save(folder / "base")
    return model


def filled(recipe):
    spec = specs.model_spec(recipe)
    model = make(spec, seed=9, lora=specs.lora_config(recipe))
    fill_fresh(recipe, spec, model)
    return model


def identity(recipe):
    return json.loads(json.dumps(weights_identity(recipe, specs.model_spec(recipe))))


def changes(stored, recipe):
    return weights_changes(stored, recipe, specs.model_spec(recipe))


def _starting_state(job):
    run = start(job)
    run.checkpointer.close()
    kept = (name for name in run.state if name.startswith(("model.", "reference.")))
    return {name: run.state[name].detach().full_tensor().numpy() for name in kept}


def starting_state(ranks, size, recipe):
    state = ranks.run(size, _starting_state, prepare_job(recipe, size, progress=False))[0]
    return {name: torch.tensor(value) for name, value in state.items()}


def group(state, name):
    return {key.removeprefix(name): value for key, value in state.items() if key.startswith(name)}


def test_rope_scaling_keeps_the_base_in_the_export(ranks, tmp_path):
    base_model(tmp_path, rope_theta=5e5)
    scaling = "model.config.rope_scaling={rope_type: linear, factor: 2.0}"
    recipe = recipe_for(tmp_path, "sft", scaling, "train.steps=1")
    assert specs.model_spec(recipe).llama.rope_theta == 5e5
    assert train(ranks, 1, recipe)[0] == 0
    checkpoint.export(tmp_path / "run", tmp_path / "out")
    rope = transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters
    assert rope == {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}


def test_a_resume_with_other_weights_is_refused(ranks, tmp_path):
    base_model(tmp_path)
    assert train(ranks, 1, recipe_for(tmp_path, "sft", "train.steps=1"))[0] == 0
    shutil.copytree(tmp_path / "base", tmp_path / "copy")
    base_model(tmp_path, seed=1)
    with pytest.raises(
        UsageError, match=r"another run:\n  model\.path .* does not hold the weights"
    ):
        prepare_job(recipe_for(tmp_path, "sft"), 1, progress=False)
    copied = recipe_for(tmp_path, "sft", f"model.path={tmp_path / 'copy'}", "train.steps=2")
    assert "resuming from step 1" in train(ranks, 1, copied)[1]


def test_a_run_that_took_its_config_unchecked_keeps_it(tmp_path):
    recipe = small_recipe(tmp_path, "model.config.pretraining_tpp=1")
    with pytest.raises(UsageError, match=r"model\.config: pretraining_tpp is not a setting"):
        specs.model_spec(recipe)
    started = models.preset("tiny").hf_config | {"pretraining_tpp": 1}
    for folder in ("model", "checkpoints/step-1"):
        (tmp_path / "run" / folder).mkdir(parents=True)
    (tmp_path / "run/model/config.json").write_text(json.dumps(started | {"dtype": "bfloat16"}))
    assert specs.model_spec(recipe).hf_config == started


@pytest.mark.parametrize("family", ["llama", "qwen2", "olmo2"])
def test_a_sequence_longer_than_the_context_is_warned_of(tmp_path, monkeypatch, family):
    warnings = []
    monkeypatch.setattr(specs.logger, "warning", lambda _, text: warnings.append(text))
    for length in (16, 15):
        entries = json.dumps(config(family, max_position_embeddings=length))
        recipe = small_recipe(tmp_path, "model.name=null", f"model.config={entries}")
        specs.check_model(recipe, specs.model_spec(recipe))
    (warning,) = warnings
    assert "data.seq_len (16) is above the model's max_position_embeddings (15)" in warning


@pytest.mark.parametrize("whole_elements", [2**25, 0], ids=["whole", "sampled"])
def test_weights_are_known_by_their_values(tmp_path, monkeypatch, whole_elements):
    monkeypatch.setattr(base_weights, "_DIGEST_ELEMENTS", whole_elements)
    monkeypatch.setattr(base_weights, "_DIGEST_ROWS", 64)
    model, recipe, fresh = base_model(tmp_path), recipe_for(tmp_path, "sft"), small_recipe(tmp_path)
    stored = identity(recipe)
    model.save_pretrained(tmp_path / "copy", max_shard_size="20KB")
    assert changes(stored, recipe_for(tmp_path, "sft", f"model.path={tmp_path / 'copy'}")) == []
    assert identity(fresh) is None
    assert changes(None, fresh) == []
    with torch.no_grad():
        model.lm_head.weight[-1, 3] += 1
    model.save_pretrained(tmp_path / "base")
    for before, now in [(stored, recipe), (stored, fresh), (None, recipe)]:
        (line,) = changes(before, now)
        assert line.startswith("model.path")
    (tmp_path / "base/model.safetensors").unlink()
    assert changes(stored, recipe) == []


def test_a_hub_model_comes_with_its_companions_and_only_once(tmp_path, monkeypatch):
    base_model(tmp_path)
    for name in ("LICENSE", "pytorch_model.bin"):
        (tmp_path / "base" / name).touch()
    snapshot, asked = tmp_path / "snapshot", []
    snapshot.mkdir()

    def download(hub_id, allow_patterns):
        asked.extend(allow_patterns)
        for path in (tmp_path / "base").iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    recipe = recipe_for(tmp_path, "sft", "model.path=owner/model")
    stored = identity(recipe)
    left = {
        path.name for path in (tmp_path / "base").iterdir() if not (snapshot / path.name).exists()
    }
    assert left == {"pytorch_model.bin"}
    asked.clear()
    assert changes(stored, recipe) == []
    assert asked == ["config.json"]
    assert changes(stored, recipe_for(tmp_path, "sft")) == []


def test_an_offline_cache_need_not_hold_the_companions(tmp_path, monkeypatch, caplog):
    def download(hub_id, allow_patterns):
        if "README.md" in allow_patterns:
            raise OSError("The cached snapshot is incomplete")
        return tmp_path / "base"

    base_model(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert models.from_pretrained("owner/model").weights_folder() == tmp_path / "base"
    assert "an export may lack" in caplog.text


@pytest.mark.slow
def test_a_run_starts_from_an_earlier_one_and_outlives_its_step(ranks, tmp_path):
    base_model(tmp_path).bfloat16().save_pretrained(tmp_path / "base")
    first = tmp_path / "first"
    earlier = [f"output_dir={first}", "checkpoint={every: 1, keep: 2}", "optim.decay_steps=9"]
    assert train(ranks, 2, recipe_for(tmp_path, "sft", *earlier))[0] == 0
    weights = {n: group(saved(recipe_for(tmp_path, "sft", *earlier), n), "model.") for n in (2, 3)}

    later = recipe_for(tmp_path, "dpo", f"model.path={first}", "train.steps=1")
    state = starting_state(ranks, 3, later)
    for name in ("model.", "reference."):
        torch.testing.assert_close(group(state, name), weights[3], rtol=0, atol=0)
    by_step = recipe_for(tmp_path, "dpo", f"model.path={first}/checkpoints/step-2", "lora.rank=2")
    torch.testing.assert_close(filled(by_step).hf_parameters(), weights[2], rtol=0, atol=0)
    own_tokenizer = recipe_for(tmp_path, "dpo", f"model.path={first}", "data.tokenizer=null")
    assert specs.tokenizer_name(own_tokenizer) == str(first / "model")

    assert train(ranks, 2, later)[0] == 0
    assert column(later, "loss")[-1] == pytest.approx(math.log(2))
    checkpoint.export(tmp_path / "run", tmp_path / "out")
    assert {t.dtype for t in load_file(tmp_path / "out/model.safetensors").values()} == {
        torch.bfloat16
    }

    stored, stored_by_step = identity(later), identity(by_step)
    assert "at step 3" in changes(stored, by_step)[0]
    for steps in (4, 6):  # At first step 3 is still there, and then it is pruned.
        assert (
            train(ranks, 2, recipe_for(tmp_path, "sft", *earlier, f"train.steps={steps}"))[0] == 0
        )
        assert changes(stored, later) == changes(stored_by_step, by_step) == []
    longer = recipe_for(tmp_path, "dpo", f"model.path={first}", "train.steps=2")
    assert "resuming from step 1" in train(ranks, 2, longer)[1]
    with pytest.raises(UsageError, match=r"model\.path: .* no checkpoint of step 2, only of 5, 6"):
        filled(by_step)
    shutil.move(first, tmp_path / "moved")
    assert changes(stored, recipe_for(tmp_path, "dpo", f"model.path={tmp_path / 'moved'}")) == []
    other = recipe_for(tmp_path, "sft", *earlier, "optim.lr=1e-2", "train.steps=6")
    assert train(ranks, 2, other)[0] == 0
    assert changes(stored, later)[0].startswith("model.path")


@pytest.mark.parametrize("inside", ["", "checkpoints/step-1", "model"])
def test_a_run_cannot_start_from_itself(tmp_path, inside):
    for folder in ("model", "checkpoints"):
        (tmp_path / "run" / folder).mkdir(parents=True)
    (tmp_path / "run/model/config.json").write_text(json.dumps(config()))
    with pytest.raises(UsageError, match=r"model\.path: .* own output_dir"):
        specs.model_spec(recipe_for(tmp_path, "sft", f"model.path={tmp_path / 'run' / inside}"))
    paths = f"model.path={tmp_path / 'run/model'}", f"output_dir={tmp_path / 'later'}"
    with pytest.raises(UsageError, match="holds no weights; give its run"):
        specs.model_spec(recipe_for(tmp_path, "sft", *paths))


@pytest.mark.parametrize(
    ("family", "entries"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"vocab_size": BYTES + 1}),
        ("llama", {"vocab_size": 320}),
        ("phi", {}),  # Its head has a bias.
    ],
    ids=["tied", "some-room", "room", "bias"],
)
def test_new_tokens_start_as_the_mean_of_the_old(ranks, tmp_path, family, entries):
    expected = base_model(tmp_path, family, **entries).state_dict()
    recipe = recipe_for(tmp_path, "sft", NEW)
    size = max(BYTES + 2, entries.get("vocab_size", 0))
    assert specs.model_spec(recipe).vocab_size == size
    for name in {HEAD, EMBEDDING, "lm_head.bias"} & expected.keys():
        old = expected[name][:BYTES]
        mean = old.double().mean(0, keepdim=True).float()
        expected[name] = torch.cat([old, mean, mean, expected[name][BYTES + 2 :]])
    alone = filled(recipe).hf_parameters()
    torch.testing.assert_close(alone, {name: expected[name] for name in alone}, rtol=0, atol=1e-7)
    sharded = group(starting_state(ranks, 3, recipe), "model.")
    torch.testing.assert_close(sharded, alone, rtol=0, atol=0)


def logits_of(path, ids):
    model = Trained.open(str(path)).load(CPU)
    bounds = torch.tensor([0, len(ids)], dtype=torch.int32)
    return model(ids, torch.arange(len(ids)), bounds, len(ids))


@pytest.mark.parametrize(
    ("family", "tied", "tables"),
    [
        ("llama", False, True),
        pytest.param("gpt2", True, True, marks=pytest.mark.slow),
        pytest.param("llama", False, False, marks=pytest.mark.slow),
    ],
)
def test_lora_with_new_tokens_gives_one_model_in_every_form(ranks, tmp_path, family, tied, tables):
    base = base_model(tmp_path, family, tie_word_embeddings=tied).eval()
    rows = write_rows(tmp_path / "new.jsonl", [{"prompt": "<a>?", "completion": "<b>!"}] * 6)
    lora = f"lora={{rank: 2, train_embeddings: {tables}}}"
    recipe = recipe_for(tmp_path, "sft", NEW, lora, f"data.path={rows}", "optim.lr=3e-2")
    before = filled(recipe).token_tables()
    assert train(ranks, 2, recipe)[0] == 0
    checkpoint.export(tmp_path / "run", tmp_path / "adapter")
    checkpoint.export(tmp_path / "run", tmp_path / "merged", merge=True)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    ids = torch.tensor(tokenizer.encode("x<a>?<b>"))
    assert ids.tolist() == [120, BYTES, 63, BYTES + 1]
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert torch.equal(merged.lm_head.weight, before[HEAD]) != tables
    expected = merged(ids[None]).logits[0]
    if tables:
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        twin = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        torch.testing.assert_close(twin(ids[None]).logits[0], expected, atol=1e-4, rtol=1e-4)
    for form in ("run", "run/checkpoints/step-3", "adapter"):
        torch.testing.assert_close(logits_of(tmp_path / form, ids), expected, atol=1e-4, rtol=1e-4)

    # A later run merges the adapters, and keeps the rows of the tokens that it names again.
    paths = f"model.path={tmp_path / 'run'}", f"output_dir={tmp_path / 'later'}"
    state = group(starting_state(ranks, 3, recipe_for(tmp_path, "sft", NEW, *paths)), "model.")
    torch.testing.assert_close(state, dict(merged.named_parameters()))


def test_trained_embeddings_have_fp32_masters_that_the_planner_counts(ranks, tmp_path):
    settings = "lora.rank=2", "train={precision: bf16, steps: 2}", "model.config.vocab_size=4096"
    recipe = small_recipe(tmp_path, *settings, "lora.train_embeddings=true")
    assert train(ranks, 2, recipe)[0] == 0
    state = saved(recipe)
    for name, start_value in filled(recipe).token_tables().items():
        trained = state[f"adapter.base_model.model.{name}"]
        assert trained.dtype == torch.float32
        assert 0 < (trained - start_value).abs().max() < 0.05
    assert state["model.model.norm.weight"].dtype == torch.bfloat16

    machine = planning.Machine(planning.GPUS["a100-80gb"], 1, 1)
    frozen, whole = (
        plans.make_plan(each, specs.model_spec(each), machine).tensor_bytes
        for each in (small_recipe(tmp_path, *settings), recipe)
    )
    assert whole - frozen >= 2 * 4096 * 32 * (16 - 2)  # 16 bytes of training state replace 2.


def test_a_config_that_the_weights_or_an_adapter_cannot_follow(tmp_path):
    def job_of(*overrides):
        job = prepare_job(recipe_for(tmp_path, "sft", *overrides), 1, progress=False)
        return job.recipe, job.spec, job.corpus

    base_model(tmp_path)
    with pytest.raises(UsageError, match="do not fit the model"):
        write_model_files(*job_of("model.config.vocab_size=320"))
    entries = "model.config={rope_theta: 5, pad_token_id: 1}"
    (warning,) = start_warnings(*job_of("lora.train_embeddings=true", entries))
    assert "an adapter cannot hold model.config (rope_theta)" in warning


def test_dpo_under_lora_cannot_train_its_reference(tmp_path):
    recipe = small_recipe(tmp_path, "objective=dpo", "lora.train_embeddings=true")
    with pytest.raises(UsageError, match=r"lora\.train_embeddings: .* reference"):
        specs.check_model(recipe, specs.model_spec(recipe))


@pytest.mark.parametrize("table", [HEAD, EMBEDDING])
@pytest.mark.parametrize("fault", ["zero", "small", "like-padding", "mean"])
def test_lora_warns_of_an_end_token_that_was_never_trained(tmp_path, table, fault):
    def warnings(*overrides):
        job = prepare_job(recipe_for(tmp_path, "sft", *overrides), 1, progress=False)
        return start_warnings(job.recipe, job.spec, job.corpus)

    base_model(tmp_path, vocab_size=320)
    weights = load_file(tmp_path / "base/model.safetensors")
    rows = weights[table]
    rows[BYTES - 1 :] = rows[-1].clone()  # The data has no tool turn, and none of the padding.
    save_file(weights, tmp_path / "base/model.safetensors")
    assert warnings("lora.rank=2") == []
    rows[END] = {
        "zero": 0,
        "small": rows[END] / 20,
        "like-padding": rows[-1] + 1e-3,
        "mean": rows[:256].mean(0),
    }[fault]
    save_file(weights, tmp_path / "base/model.safetensors")
    (warning,) = warnings("lora.rank=2")
    assert "rows for <|endoftext|> look untrained" in warning
    assert "lora.train_embeddings=true" in warning
    if (table, fault) == (HEAD, "zero"):
        assert warnings() == warnings("lora.train_embeddings=true") == []
        assert "<|endoftext|>, <a>, <b> look" in warnings("lora.rank=2", NEW)[0]
