"""A small grpo recipe, and rewards of the kind that a plugin holds."""

import json

import yafsdp
from tests.training.runs import small_recipe, write_rows

PROMPTS = [f"{n} and {'1' * (n % 4 + 1)}?" for n in range(12)]


@yafsdp.reward
def letters(prompt, completion, row):
    """Answers to every third prompt get equal rewards."""
    return 0.1 if row["id"] % 3 == 0 else sum(c.isascii() and c.isalpha() for c in completion) / 8


@yafsdp.reward
def digits(prompt, completion, row):
    return sum(c in "0123456789" for c in completion) / 8


@yafsdp.reward
def constant(prompt, completion, row):
    return 0.1


@yafsdp.reward
def fragile(prompt, completion, row):
    return {7: lambda: 1 / 0, 107: lambda: float("nan")}.get(row["id"], lambda: len(completion))()


def grpo_recipe(folder, *overrides, name="run", first_id=0):
    rows = [{"prompt": prompt, "id": first_id + n} for n, prompt in enumerate(PROMPTS)]
    return small_recipe(
        folder,
        "objective=grpo",
        f"data.path={write_rows(folder / 'prompts.jsonl', rows)}",
        "data={seq_len: 32, tokenizer: bytes}",
        "grpo={rewards: [letters], group_size: 4, max_new_tokens: 8}",
        "train={steps: 3, global_batch_size: 3, micro_batch_size: 5}",
        "optim={lr: 3e-3, schedule: constant, warmup_steps: 0, eps: 1e-3, weight_decay: 0}",
        *overrides,
        name=name,
    )


def samples(recipe):
    with open(f"{recipe.output_dir}/samples.jsonl") as file:
        return [json.loads(line) for line in file]
