"""Whole runs against plain transformers code, which sees one unpacked example at a time."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F

from tests.training.runs import column, metrics, saved, small_recipe, start, train, write_rows
from yafsdp import data, models
from yafsdp.errors import UsageError
from yafsdp.launch.run import build
from yafsdp.launch.run.job import prepare_job
from yafsdp.training.passes import accumulate_gradients, global_means

END, USER, ASSISTANT = 256, 258, 259  # the byte tokenizer's
BETA, STEPS = 0.5, 3
# With the end token, the answers are 2, 3, 9, 27, 4 and 6 targets long.
ANSWERS = ["4", "no", "maybe so", "the quick brown fox jumped", "yes", "never"]
PAIRS = [
    (f"question {'?' * n}", answer, ANSWERS[n - 1].upper()) for n, answer in enumerate(ANSWERS)
]
ROWS = {
    "sft": [{"prompt": prompt, "completion": good} for prompt, good, _ in PAIRS],
    "dpo": [{"prompt": prompt, "chosen": good, "rejected": bad} for prompt, good, bad in PAIRS],
}


def stock_model(folder, family, layers=2, ids=320):
    import transformers

    shape = {
        "vocab_size": ids,
        "hidden_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    config = transformers.AutoConfig.for_model(
        family, intermediate_size=64, num_key_value_heads=2, initializer_range=0.1, **shape
    )
    config.tie_word_embeddings = True
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder / "base")
    return model


def recipe_for(folder, objective, *overrides, held_out=5):
    return small_recipe(
        folder,
        f"objective={objective}",
        f"model.path={folder / 'base'}",
        f"data.path={write_rows(folder / 'rows.jsonl', ROWS[objective])}",
        f"data.eval_path={write_rows(folder / 'held.jsonl', ROWS[objective][:held_out])}",
        "data={tokenizer: bytes, seq_len: 64}",
        f"train.steps={STEPS}",
        "optim={lr: 3e-3, schedule: constant, warmup_steps: 0, eps: 1e-3}",
        f"dpo.beta={BETA}",
        *overrides,
    )


def log_likelihood(model, prompt, answer):
    context = [USER, *prompt.encode(), END, ASSISTANT]
    ids = torch.tensor([*context, *answer.encode(), END])
    logits = model(ids[None]).logits[0, len(context) - 1 : -1]
    return -F.cross_entropy(logits, ids[len(context) :], reduction="sum")


def plain_loss(objective, model, reference, pairs):
    if objective == "sft":
        total = sum(log_likelihood(model, prompt, good) for prompt, good, _ in pairs)
        return -total / sum(len(good) + 1 for _, good, _ in pairs), None

    def reward(prompt, answer):
        with torch.no_grad():
            base = log_likelihood(reference, prompt, answer)
        return BETA * (log_likelihood(model, prompt, answer) - base)

    margins = torch.stack(
        [reward(prompt, good) - reward(prompt, bad) for prompt, good, bad in pairs]
    )
    return -F.logsigmoid(margins).mean(), margins.detach()


def with_adapters(model, recipe):
    import peft

    lora = models.LoraConfig(recipe.lora.rank, recipe.lora.alpha)
    ours = models.build(models.from_pretrained(recipe.model.path), lora=lora)
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    peft.set_peft_model_state_dict(model, dict(ours.initial_adapters(recipe.train.seed)))
    return model


def _first_gradients(job):
    run = start(job)
    with contextlib.closing(run.loader()) as loader, contextlib.closing(run.checkpointer):
        objective = build.objective(job.recipe, run.reference)
        accumulate_gradients(run.model, objective, next(loader), run.dims)
    return {n: t.grad.full_tensor().numpy() for n, t in run.state.items() if t.requires_grad}


def assert_same_step(row, first_gradients, loss, trained, optimizer):
    """Takes the plain model's step from `loss`, and compares it with a run's row of metrics."""
    loss.backward()
    if row["step"] == 1:
        ours = {name: torch.from_numpy(gradient) for name, gradient in first_gradients.items()}
        theirs = {name: parameter.grad for name, parameter in trained.items()}
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0).item()
    assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-4)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("objective", "size", "family", "overrides"),
    [
        ("sft", 1, "llama", ["train.micro_batch_size=4"]),
        ("sft", 2, "llama", ["train.micro_batch_size=1", "train.recompute_layers=1"]),
        ("sft", 3, "llama", []),
        ("sft", 2, "llama", ["lora.rank=2"]),
        ("sft", 2, "qwen2", []),
        ("sft", 2, "granite", []),
        ("dpo", 1, "llama", ["model.fused=false"]),
        ("dpo", 2, "llama", []),
        ("dpo", 3, "llama", ["train.micro_batch_size=1"]),
        ("dpo", 3, "llama", ["lora.rank=2", "train.recompute_layers=2"]),
    ],
)
def test_a_run_equals_plain_transformers(ranks, tmp_path, objective, size, family, overrides):
    model = stock_model(tmp_path, family)
    reference, recipe = copy.deepcopy(model), recipe_for(tmp_path, objective, *overrides)
    gradients = ranks.run(size, _first_gradients, prepare_job(recipe, size))[0]
    assert train(ranks, size, recipe)[0] == 0

    model = with_adapters(model, recipe) if recipe.lora else model
    group = "adapter" if recipe.lora else "model"
    trained = {
        f"{group}.{name.replace('.default', '')}": parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in trained.values()]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), eps=1e-3)
    rows = metrics(recipe)
    before = plain_loss(objective, model, reference, PAIRS[:5])[0].item()
    assert rows[0]["initial_eval_loss"] == pytest.approx(before, rel=1e-5)
    assert len(rows) == STEPS
    for row in rows:
        loss, margins = plain_loss(objective, model, reference, PAIRS)
        if row["step"] != 1 and objective == "dpo":
            assert row["reward_margin"] == pytest.approx(margins.mean().item(), rel=1e-4)
            assert row["reward_accuracy"] == pytest.approx((margins > 0).float().mean().item())
        assert_same_step(row, gradients, loss, trained, optimizer)
    after = plain_loss(objective, model, reference, PAIRS[:5])[0].item()
    assert rows[-1]["eval_loss"] == pytest.approx(after, rel=1e-4)
    assert after < before
    state = saved(recipe)
    torch.testing.assert_close({name: state[name] for name in trained}, trained)
    assert sum(name.endswith(".exp_avg") for name in state) == len(trained)


@pytest.mark.parametrize("extra", ["lora=null", "lora.dropout=0.5", "sharding.quantize_gathers=1"])
def test_dpo_starts_at_ln_2_in_bf16(ranks, tmp_path, extra):
    stock_model(tmp_path, "llama")
    recipe = recipe_for(tmp_path, "dpo", "train.precision=bf16", "train.steps=2", extra)
    train(ranks, 2, recipe)
    first, second = metrics(recipe)
    assert (first["loss"], first["reward_margin"]) == (pytest.approx(math.log(2), abs=1e-7), 0)
    assert second["reward_margin"] > 0


@pytest.mark.parametrize("extra", ["lora=null", "lora.rank=2"])
def test_a_resumed_dpo_run_keeps_its_reference(ranks, tmp_path, extra):
    base = stock_model(tmp_path, "llama")
    unbroken = recipe_for(tmp_path, "dpo", extra, f"output_dir={tmp_path / 'unbroken'}")
    train(ranks, 2, unbroken)
    train(ranks, 2, recipe_for(tmp_path, "dpo", extra, "train.steps=1"))
    torch.nn.init.zeros_(base.lm_head.weight)
    base.save_pretrained(tmp_path / "base")
    resumed = recipe_for(tmp_path, "dpo", extra)
    with pytest.raises(UsageError, match=r"model\.path"):
        prepare_job(resumed, 2)
    (tmp_path / "base/model.safetensors").unlink()
    train(ranks, 2, resumed)
    assert metrics(resumed, "loss", "reward_margin") == metrics(unbroken, "loss", "reward_margin")


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_evaluation_with_an_idle_rank_counts_each_sample_once(ranks, tmp_path, objective):
    model = stock_model(tmp_path, "llama")
    recipe = recipe_for(tmp_path, objective, "optim.lr=0", "train.eval_every=2", held_out=2)
    train(ranks, 3, recipe)
    loss = pytest.approx(plain_loss(objective, model, model, PAIRS[:2])[0].item(), rel=1e-5)
    assert column(recipe, "eval_loss") == [None, loss, loss]


def _masked_step(job, counts):
    """`counts` gives, for each rank and micro-batch, each of its rows' number of targets."""
    run = start(job)
    run.checkpointer.close()

    def row(count):
        tokens = torch.arange(count, count + 30)
        targets = torch.where(torch.arange(30) < count, tokens + 1, data.IGNORE)
        return [data.Document(tokens.numpy(), targets.numpy())]

    batches = [data.pack(list(map(row, rows))) for rows in counts[torch.distributed.get_rank()]]
    total = sum(sum(rows) for rank in counts for rows in rank)
    step = data.Step(batches, targets=total, tokens=0, samples=0)
    sums = accumulate_gradients(run.model, build.objective(job.recipe, None), step, run.dims)
    return global_means(sums)["loss"], run.state[
        "model.model.norm.weight"
    ].grad.full_tensor().tolist()


def test_any_split_gives_the_mean_over_all_targets(ranks, tmp_path):
    model = stock_model(tmp_path, "llama")
    job = prepare_job(recipe_for(tmp_path, "sft"), 1)
    total = 0
    for count in (1, 3, 9, 27):
        tokens = torch.arange(count, 2 * count)
        total += F.cross_entropy(model(tokens[None]).logits[0], tokens + 1, reduction="sum")
    (total / 40).backward()
    for counts in (
        [[[1, 3, 9, 27]]],
        [[[27], [1]], [[3], [9]]],
        [[[1, 3], [9, 27]], [[0], [0, 0]]],
        [[[1, 3, 9]], [[27]], [[]]],
    ):
        for loss, gradient in ranks.run(len(counts), _masked_step, job, counts):
            assert loss == pytest.approx(total.item() / 40, rel=1e-6)
            assert gradient == pytest.approx(model.model.norm.weight.grad.tolist(), abs=1e-6)
    assert ranks.run(2, _masked_step, job, [[[0]], [[0]]]) == [(0, [0] * 32)] * 2
