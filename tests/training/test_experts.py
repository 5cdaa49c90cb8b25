"""Whole runs of mixtures of experts, against transformers and PEFT on one sample at a time."""

import contextlib
import json
from pathlib import Path

import pytest
import torch

from tests.models.helpers import logits_alone, make, row
from tests.models.moe.test_model import BALANCED, CLOSE, expected_routing, looping_twin, mixture
from tests.training.runs import CPU, TEXT, metrics, saved, small_recipe, start, train, write_rows
from tests.training.test_objectives import ROWS, _first_gradients
from yafsdp import data, models
from yafsdp.checkpoint.hf.exporter import export
from yafsdp.launch.recipe import specs
from yafsdp.launch.run.base_weights import base_weights
from yafsdp.launch.run.job import prepare_job
from yafsdp.launch.run.trained import Trained
from yafsdp.training.expert_load import summarize
from yafsdp.training.objectives import objective_class

SLOW = pytest.mark.slow


def published(folder, name, **changes):
    hf_config = mixture(name, vocab_size=320, initializer_range=0.1, **changes)
    twin = looping_twin(hf_config, make(hf_config))
    twin.save_pretrained(folder / "base")
    data.load_tokenizer("bytes").save(folder / "base")
    return twin


def recipe_for(folder, objective, *overrides, name="run"):
    texts = [{"text": TEXT[7 * n : 8 * n + 3]} for n in range(30)]  # Several make up a sample.
    return small_recipe(
        folder,
        "model.name=null",
        f"model.path={folder / 'base'}",
        f"objective={objective}",
        f"data.path={write_rows(folder / 'rows.jsonl', ROWS.get(objective, texts))}",
        f"data.seq_len={23 if objective == 'pretrain' else 64}",
        "train={steps: 2, global_batch_size: 6}",
        "optim={lr: 3e-2, schedule: constant, warmup_steps: 0}",
        *overrides,
        name=name,
    )


def loads(recipe):
    lines = Path(recipe.output_dir, "expert-load.jsonl").read_text().splitlines()
    return {row["step"]: row["tokens"] for row in map(json.loads, lines)}


def _first_samples(job):
    run = start(job)
    with contextlib.closing(run.checkpointer):
        ids = run.corpus.order(job.recipe.train.seed, 0, job.recipe.train.global_batch_size)
        return [run.corpus.read(sample) for sample in ids]


def first_step_by_hand(twin, samples, objective):
    """Returns the balancing loss and the load, and leaves the gradients in `twin`."""
    counts = [sum(int((d.targets >= 0).sum()) for d in sample) for sample in samples]
    weights = torch.tensor([1] * len(samples) if objective == "dpo" else counts)
    tokens = torch.cat([torch.from_numpy(d.tokens) for sample in samples for d in sample])
    lengths = [[len(d.tokens) for d in sample] for sample in samples]
    balancing, load = expected_routing(twin, tokens, lengths, weights / weights.sum())
    batch, kind = data.loader.pack(samples), objective_class(objective)

    def model(tokens, positions, bounds, longest, targets):
        logits = logits_alone(twin, (tokens, positions, bounds, longest))
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    loss = kind(model, **({"beta": 0.1} if objective == "dpo" else {})).sums(model, batch)["loss"]
    (loss / weights.sum() + balancing).backward()
    return balancing.item(), load


@pytest.mark.parametrize(
    ("objective", "family", "size", "overrides"),
    [
        ("sft", "qwen3_moe", 2, ["train.micro_batch_size=2"]),
        ("pretrain", "mixtral", 2, ["sharding.context_size=2", "train.recompute_layers=2"]),
        pytest.param("dpo", "olmoe", 3, ["train.micro_batch_size=1"], marks=SLOW),
        pytest.param("dpo", "mixtral", 2, ["sharding.context_size=2"], marks=SLOW),
        pytest.param("sft", "qwen2_moe", 1, ["train.micro_batch_size=6"], marks=SLOW),
    ],
)
def test_no_split_changes_the_balancing_loss_or_the_load(
    ranks, tmp_path, objective, family, size, overrides
):
    twin = published(tmp_path, family, **BALANCED)
    recipe = recipe_for(tmp_path, objective, *overrides)
    job = prepare_job(recipe, size, progress=False)
    balancing, load = first_step_by_hand(twin, ranks.run(size, _first_samples, job)[0], objective)
    gradients = ranks.run(size, _first_gradients, job)[0]
    for name, theirs in twin.named_parameters():
        torch.testing.assert_close(torch.tensor(gradients[f"model.{name}"]), theirs.grad, **CLOSE)
    code, output = train(ranks, size, recipe)
    assert code == 0 and "busiest expert" in output
    first = metrics(recipe)[0]
    assert first["aux_loss"] == pytest.approx(balancing, rel=1e-5)
    assert loads(recipe)[1] == load.tolist() and summarize(load).items() <= first.items()


@SLOW
def test_a_bf16_run_with_recomputed_blocks_learns_through_the_experts_alone(ranks, tmp_path):
    published(tmp_path, "mixtral", router_jitter_noise=0.1, **BALANCED)
    keys = "train={precision: bf16, recompute_layers: 2, steps: 4}", "optim.lr=3e-3"
    recipe = recipe_for(tmp_path, "sft", *keys, "lora={rank: 4, targets: [experts]}")
    assert train(ranks, 2, recipe)[0] == 0
    first, *_, last = metrics(recipe)
    assert last["loss"] < first["loss"] - 0.05 and first["aux_loss"] > 0


def test_the_export_of_a_balanced_run_generates_from_a_padded_batch(ranks, tmp_path):
    import transformers

    published(tmp_path, "mixtral")
    keys = "model.config={output_router_logits: true}", "train.steps=1"
    recipe = recipe_for(tmp_path, "sft", *keys)
    assert train(ranks, 1, recipe)[0] == 0 and metrics(recipe)[0]["aux_loss"] > 0
    export(recipe.output_dir, tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", experts_implementation="eager"
    )
    rows, lengths = torch.tensor([[0, 5, 6], [7, 8, 9]]), {"min_new_tokens": 2, "max_new_tokens": 2}
    assert model.generate(rows, attention_mask=rows.sign(), **lengths).shape == (2, 5)


def test_a_filler_adds_nothing_and_a_row_without_bounds_is_one_sample():
    model, objective = make(mixture("mixtral", **BALANCED)), objective_class("sft")()
    sums = objective(model, data.loader.pack([]))
    (sums["loss"] + sums["aux_loss"]).backward()
    assert sums["aux_loss"] == 0 and not sums["expert_load"].any()
    assert not any(parameter.grad.any() for parameter in model.parameters())

    (tokens, positions, bounds, longest), targets = row([5, 3])
    sums = objective(model, data.Batch(tokens, positions, targets, bounds, longest, 2))
    model(tokens, positions, bounds, longest, targets)
    torch.testing.assert_close(sums["aux_loss"], sums["count"] * model.pop_auxiliary_loss())


@pytest.mark.parametrize(
    ("family", "others", "adapted"),
    [
        ("mixtral", ["q_proj"], "q_proj"),
        ("qwen2_moe", ["down_proj"], "shared_expert.down_proj"),
        ("mixtral", ["down_proj"], None),
        ("mixtral", ["experts"], None),
        ("mixtral", [], None),
    ],
)
def test_all_linear_counts_beside_experts_and_warns_beside_a_layer(
    tmp_path, caplog, family, others, adapted
):
    recipe = small_recipe(tmp_path, f"lora.targets={['all-linear', *others]}")
    specs.check_model(recipe, models.from_hf_config(mixture(family)))
    warned = [line.rpartition(": ")[2] for line in caplog.messages if "all-linear" in line]
    assert warned == ([adapted] if adapted else [])


def test_the_summary_of_a_load():
    assert summarize(torch.tensor([[2, 2, 2, 2], [6, 0, 2, 0]])) == {
        "expert_load_max": 3.0,
        "expert_load_mean": 2.0,
        "idle_experts": 2,
        "expert_load/0": 1.0,
        "expert_load/1": 3.0,
    }


@pytest.mark.parametrize(
    ("objective", "family", "targets"),
    [
        ("sft", "qwen3_moe", "[all-linear, experts]"),
        pytest.param("dpo", "gpt_oss", "[experts]", marks=SLOW),
        pytest.param("sft", "mixtral", "[down_proj]", marks=SLOW),
    ],
)
def test_adapted_experts_resume_and_reach_every_reader(ranks, tmp_path, objective, family, targets):
    import peft
    import transformers

    base, inputs = published(tmp_path, family), row([9])[0]
    untrained = logits_alone(base, inputs)
    keys = f"lora={{rank: 3, targets: {targets}}}", "checkpoint.every=1"
    recipe = recipe_for(tmp_path, objective, *keys)
    assert train(ranks, 2, recipe)[0] == 0
    whole, load, first = saved(recipe), loads(recipe), metrics(recipe)[0]
    assert list(load) == [1, 2] and "expert_load/1" in first and "aux_loss" not in first

    again = recipe_for(tmp_path, objective, *keys, "checkpoint.resume_from=1")
    assert train(ranks, 1, again)[0] == 0
    torch.testing.assert_close(saved(again), whole, atol=1e-4, rtol=1e-4)
    assert loads(again) == load
    assert len(Path(again.output_dir, "expert-load.jsonl").read_text().splitlines()) == 2

    export(recipe.output_dir, tmp_path / "adapter")
    expected = logits_alone(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), inputs)
    assert (expected - untrained).abs().max() > 0.05
    export(recipe.output_dir, tmp_path / "merged", merge=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "merged", experts_implementation="eager"
    )
    torch.testing.assert_close(logits_alone(merged, inputs), expected, **CLOSE)
    for path in (recipe.output_dir, tmp_path / "adapter"):  # This is how `generate` loads them.
        model = Trained.open(str(path)).load(CPU)
        torch.testing.assert_close(model(*inputs), expected, **CLOSE)

    spec = specs.model_spec(
        recipe_for(tmp_path, "sft", f"model.path={recipe.output_dir}", name="b")
    )
    for name, stored in base_weights(spec, make(spec)).items():
        right = merged.get_parameter(name)
        torch.testing.assert_close(stored.read().view(right.shape), right)
        if right.ndim == 3:  # A rank may hold only some rows of an expert.
            torch.testing.assert_close(stored.read(range(2, 3), range(1, 4)), right[2:3, 1:4])
