"""Whole runs against TRL's GRPOTrainer, which is handed the token ids that we drew."""

import contextlib
import json

import pytest
import torch

from tests.training.online.support import grpo_recipe, letters
from tests.training.runs import start
from tests.training.test_objectives import stock_model, with_adapters
from yafsdp import data
from yafsdp.launch.run.job import prepare_job
from yafsdp.training.passes import accumulate_gradients, global_means

STEPS, STOPS = 2, [256, *range(20)]  # With these, about half of the answers end in time.


def _run(job):
    """Each step's groups, and each update's loss and gradients."""
    run, rollouts, updates = start(job), [], []
    run.checkpointer.close()
    judge = run.rollouts.judge
    groups = judge.groups
    judge.groups = lambda *arguments: rollouts.append(groups(*arguments)) or rollouts[-1]
    with contextlib.closing(run.loader()) as loader:
        for number in range(STEPS):
            step = run.rollouts.roll_out(next(loader).prompts, number * 3)
            for _ in range(run.objective.updates):
                means = global_means(accumulate_gradients(run.model, run.objective, step, run.dims))
                trained = run.model.adapter_parameters() or run.model.hf_parameters()
                updates.append(
                    (means, {n: t.grad.full_tensor().numpy() for n, t in trained.items()})
                )
                run.optimizer.step()
                run.optimizer.zero_grad()
    return rollouts, updates


def trl_updates(folder, recipe, model, rollouts):
    import datasets
    import transformers
    import trl

    data.load_tokenizer("bytes").save(folder / "base")
    tokenizer, keys = transformers.AutoTokenizer.from_pretrained(folder / "base"), recipe.grpo
    pending, updates = iter(rollouts), []

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            pairs = [(group.prompt, each) for group in next(pending) for each in group.answers]
            assert prompt_ids == [prompt.tokens for prompt, _ in pairs]
            return [answer.tokens.tolist() for _, answer in pairs], None, None

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            named = ((n.replace(".default", ""), p) for n, p in model.named_parameters())
            updates.append({name: p.grad.clone() for name, p in named if p.grad is not None})

    def reward(completion_ids, id, **_):
        ended = (ids[:-1] if ids[-1] in STOPS else ids for ids in completion_ids)
        pairs = zip(map(tokenizer.decode, ended), id, strict=True)
        return [letters("", text, {"id": number}) for text, number in pairs]

    prompts = [group.prompt for groups in rollouts for group in groups]
    rows = [{"prompt": [{"role": "user", "content": p.text}], "id": p.row["id"]} for p in prompts]
    arguments = trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
        shuffle_dataset=False,
        max_steps=STEPS * keys.updates,
        max_grad_norm=0,
        per_device_train_batch_size=3 * keys.group_size,
        num_generations=keys.group_size,
        max_completion_length=keys.max_new_tokens,
        temperature=keys.temperature,
        beta=keys.beta,
        num_iterations=keys.updates,
        epsilon=keys.clip_low,
        epsilon_high=keys.clip_high,
        mask_truncated_completions=keys.mask_truncated,
        lr_scheduler_type="constant",
    )
    trained, optim = [p for p in model.parameters() if p.requires_grad], recipe.optim
    trainer = Trainer(
        model,
        reward,
        arguments,
        datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Recorder()],
        optimizers=(torch.optim.AdamW(trained, optim.lr, optim.betas, optim.eps, 0), None),
    )
    trainer.eos_token_ids = STOPS
    trainer.train()
    return list(zip(trainer.state.log_history, updates, strict=False))


@pytest.mark.parametrize(
    ("size", "keys"),
    [
        (3, ["grpo.temperature=0.7"]),
        (2, ["grpo={beta: 0.5, updates: 3, clip_low: 0.03, clip_high: 0.06, temperature: 1.3}"]),
        (2, ["grpo={mask_truncated: true, updates: 2, clip_low: 0.02}", "sharding.context_size=2"]),
        (2, ["grpo={beta: 0.5, keep_gathered: false}", "lora.rank=4", "train.recompute_layers=2"]),
    ],
    ids=["plain", "clipped with KL", "masked on split rows", "LoRA with KL"],
)
def test_the_losses_and_gradients_are_trls(ranks, tmp_path, size, keys):
    import transformers

    stock_model(tmp_path, "llama", ids=261)  # TRL would give unknown ids a probability too.
    (tmp_path / "base/generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    recipe = grpo_recipe(
        tmp_path, f"model.path={tmp_path / 'base'}", "optim.max_grad_norm=null", *keys
    )
    rollouts, ours = ranks.run(size, _run, prepare_job(recipe, size, progress=False))[0]
    groups = [group for step in rollouts for group in step]
    assert {answer.truncated for group in groups for answer in group.answers} == {True, False}
    assert {len({answer.reward for answer in group.answers}) > 1 for group in groups} == {
        True,
        False,
    }

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = with_adapters(model, recipe) if recipe.lora else model
    theirs = trl_updates(tmp_path, recipe, model, rollouts)
    for (means, gradients), (row, expected) in zip(ours, theirs, strict=True):
        found = {name: torch.from_numpy(gradient) for name, gradient in gradients.items()}
        assert max(gradient.abs().max() for gradient in expected.values()) > 1e-2
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
        assert means["loss"] == pytest.approx(row["loss"], abs=1e-5)
        assert means.get("kl") == pytest.approx(row.get("kl"), abs=1e-6)
        assert means["logprob_gap"] < 1e-5
    if recipe.grpo.updates > 1:
        assert max(means["clipped"] for means, _ in ours) > 0.1
    if recipe.grpo.beta:
        assert ours[-1][0]["kl"] > 1e-5
