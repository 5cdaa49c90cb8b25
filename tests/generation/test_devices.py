"""Sampling, and training on the samples, in bf16 on each device, against transformers in fp32."""

import random

import numpy as np
import pytest
import torch

from tests.generation.support import queries_of, sampler_of
from tests.models.helpers import config, make, stock_twin
from yafsdp.generation.decoding import Sampling
from yafsdp.models.softmax import Softmax
from yafsdp.training.objective import token_losses
from yafsdp.training.online.batches import Episode, micro_batches
from yafsdp.training.online.judging import Scored

KNOWN, TEMPERATURE = 90, 0.7
SHAPE = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}


def twin_log_probs(twin, prompt, answer):
    logits = twin(torch.tensor([[*prompt, *answer[:-1]]])).logits[0, len(prompt) - 1 :, :KNOWN]
    return (logits / TEMPERATURE).log_softmax(1)[range(len(answer)), answer]


def gradient(loss, weights):
    return torch.cat([each.flatten().float().cpu() for each in torch.autograd.grad(loss, weights)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "hf_config",
    [config(**SHAPE), config("mistral", sliding_window=5, **SHAPE), config("olmo2", **SHAPE)],
    ids=lambda each: each["model_type"],
)
def test_log_probabilities_and_gradients_follow_transformers(hf_config, device):
    model, rng, device = make(hf_config), random.Random(0), torch.device(device)
    twin = stock_twin(hf_config, model)
    model.to(device, torch.bfloat16).init_buffers()
    sampler = sampler_of(model, stops=range(8), known=range(KNOWN))
    prompts = [rng.choices(range(8, KNOWN), k=length) for length in (19, 1, 7)]
    queries = queries_of(prompts, 3)
    answers = sampler.sample(queries, Sampling(20, TEMPERATURE))
    assert len({len(answer.tokens) for answer in answers}) > 3

    episodes, expected = [], []
    for query, answer in zip(queries, answers, strict=True):
        drawn = np.array(answer.tokens, np.int32), np.array(answer.log_probs, np.float32)
        episodes.append(Episode(query.prompt, Scored(*drawn, 0, False, [], 0), rng.gauss(0, 1)))
        expected.append(twin_log_probs(twin, query.prompt, answer.tokens))
    expected = torch.cat(expected)
    (batch,) = micro_batches(episodes, len(episodes), 0, 1)
    answered, moved = batch.targets >= 0, batch.to(device)
    softmax = Softmax(TEMPERATURE, sampler.excluded)
    log_probs = -token_losses(model, moved, softmax=softmax, prefixes=moved.prefixes).cpu()
    for found in (batch.sampled_log_probs, log_probs):
        assert (found[answered] - expected).abs().mean() < 0.02

    ours, theirs = model.hf_parameters(), dict(twin.named_parameters())
    found = gradient(log_probs @ batch.advantages, [ours[name] for name in theirs])
    wanted = gradient(expected @ batch.advantages[answered], list(theirs.values()))
    assert (found - wanted).norm() < 2**-5 * wanted.norm()
