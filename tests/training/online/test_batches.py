"""Micro-batches of sampled answers, and the prompts that they compute once."""

import random

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.models.helpers import config, make
from yafsdp.training.objective import token_losses
from yafsdp.training.online.batches import Episode, micro_batches
from yafsdp.training.online.judging import Scored


def episodes_of(rng, groups, longest_prompt=9, longest_answer=6):
    """Each has its number, from 1, as its advantage."""
    episodes = []
    for _ in range(groups):
        prompt = rng.choices(range(3, 90), k=rng.randint(1, longest_prompt))
        for _ in range(rng.randint(1, 5)):
            tokens = np.array(rng.choices(range(3, 90), k=rng.randint(1, longest_answer)), np.int32)
            answer = Scored(tokens, -tokens.astype(np.float32), 0, False, [], 0)
            episodes.append(Episode(prompt, answer, len(episodes) + 1))
    return episodes


@pytest.mark.parametrize("seed", range(20))
def test_each_answer_is_on_one_rank_with_the_ids_that_were_drawn(seed):
    rng = random.Random(seed)
    episodes, size, ranks = (
        episodes_of(rng, rng.randint(0, 6)),
        rng.randint(1, 7),
        rng.randint(1, 5),
    )
    by_rank = [micro_batches(episodes, size, rank, ranks) for rank in range(ranks)]
    assert {len(own) for own in by_rank} == {max(1, -(-len(episodes) // (size * ranks)))}
    found = {}
    for batch in (batch for own in by_rank for batch in own):
        assert batch.samples <= size
        answered = batch.targets >= 0
        assert torch.equal(batch.advantages != 0, answered)
        assert torch.equal(-batch.sampled_log_probs, batch.targets.clamp(min=0).float())
        for start, end in batch.sample_bounds.unfold(0, 2, 1).tolist() if batch.samples else ():
            text = [*batch.tokens[start:end].tolist(), int(batch.targets[end - 1])]
            assert found.setdefault(int(batch.advantages[end - 1]), text) is text
        if shared := batch.prefixes:
            for row in (batch.tokens, batch.positions, batch.targets):
                assert torch.equal(shared.join(shared.share(row), len(row)), row)
    assert found == {each.advantage: [*each.prompt, *each.answer.tokens] for each in episodes}


@pytest.mark.parametrize(
    ("hf_config", "saves"),
    [
        (config("qwen3", head_dim=16), True),
        (config("gemma2", head_dim=8, sliding_window=4), True),
        (config("gpt2"), True),
        (config("mixtral", num_local_experts=4), False),
        (config("bloom"), False),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else "",
)
def test_a_shared_prompt_saves_work_and_changes_no_gradient(hf_config, saves):
    model, results = make(hf_config, dropout=False), []
    model.recompute_blocks(1)
    (batch,) = micro_batches(episodes_of(random.Random(1), 4, 40, 4), 20, 0, 1)
    for prefixes in (None, batch.prefixes):
        losses = token_losses(model, batch, prefixes=prefixes)
        gradients = torch.autograd.grad((losses * batch.advantages).mean(), model.parameters())
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            token_losses(model, batch, prefixes=prefixes)
        results.append((counter.get_total_flops(), losses, gradients))
    (whole, *expected), (shared, *found) = results
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert shared < 0.6 * whole if saves else shared == whole
