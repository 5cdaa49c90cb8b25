"""The sampler against transformers' own generation, and against itself on other ranks."""

import collections
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from tests.generation.support import queries_of, sampler_of
from tests.models.helpers import config, make, stock_twin, wrapped
from tests.training.runs import CPU, small_recipe, start, train
from tests.training.test_objectives import recipe_for, stock_model
from yafsdp import checkpoint, data
from yafsdp.errors import UsageError
from yafsdp.generation import decoding, drawing
from yafsdp.generation.decoding import Answer, Query, Sampling
from yafsdp.launch.run.job import prepare_job
from yafsdp.launch.run.sampler import Request, _Printer, sample
from yafsdp.models import kv_cache
from yafsdp.models.hf.wrapper import PACKED_MODEL_TYPES
from yafsdp.models.softmax import Softmax

PROMPTS = [[5, 6, 7], [9], [70, 80, 90, 11, 12, 13, 14, 15, 16], [40, 41]]


def greedy(model, prompt, count, stops=None, **options):
    ids = torch.tensor([prompt])
    options |= {"do_sample": False, "eos_token_id": stops or 319, "pad_token_id": 0}
    return model.generate(ids, max_new_tokens=count, **options)[0, len(prompt) :].tolist()


def assert_transformers_tokens(hf_config, spec=None, cached=True, **options):
    model = make(spec or hf_config, **options)
    twin, stops = stock_twin(hf_config, model).eval(), list(range(20, 26))
    assert bool(model.cached_per_token(9 + 12)) == cached
    # The cache then grows twice, and the prompts need three prefills.
    with (
        mock.patch.object(kv_cache, "_FIRST_ROOM", 3),
        mock.patch.object(decoding, "PREFILL_TOKENS", 8),
    ):
        answers = sampler_of(model, stops=stops).sample(queries_of(PROMPTS, 2), Sampling(12))
    expected = [greedy(twin, prompt, 12, stops, use_cache=False) for prompt in PROMPTS]
    assert [answer.tokens for answer in answers] == [each for each in expected for _ in range(2)]
    assert [a.truncated for a in answers[::2]] == [each[-1] not in stops for each in expected]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "hf_config",
    [config(), config("qwen2"), config("qwen3", head_dim=16), config("mistral", sliding_window=4)],
    ids=lambda each: each["model_type"],
)
def test_cached_greedy_decoding_gives_transformers_tokens(hf_config, fused):
    assert_transformers_tokens(hf_config, fused=fused)


FAMILY_KEYS = {
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gemma3_text": {"head_dim": 8, "sliding_window": 4},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


@pytest.mark.parametrize("family", sorted(PACKED_MODEL_TYPES))
def test_so_it_does_for_each_packed_family_on_transformers_code(family):
    hf_config = config(family, **FAMILY_KEYS.get(family, {}))
    assert_transformers_tokens(hf_config, wrapped(hf_config))


def test_a_model_that_cannot_have_a_cache_runs_its_whole_texts():
    assert_transformers_tokens(config("bloom"), cached=False)
    # Past its original length, this scaling changes the keys of earlier tokens.
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    scaling = {"rope_type": "longrope", "original_max_position_embeddings": 14, **factors}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 14}
    hf_config = config("phi3", rope_parameters=scaling, **lengths)
    model = make(hf_config)
    assert model.cached_per_token(14) and not model.cached_per_token(15)


@pytest.mark.parametrize("seed", range(6))
def test_the_samplers_log_probabilities_are_those_of_the_loss(seed):
    """Random prompts end at random times, so rows move in the cache."""
    rng = random.Random(seed)
    caps = {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 2.0}
    hf_config = [config(), config("gemma2", **caps), config("phi")][seed % 3]
    model, known = make(hf_config, fused=seed < 3), [t for t in range(80) if t != 33]
    prompts = [rng.choices(range(3, 30), k=rng.randint(1, 12)) for _ in range(5)]
    sampler = sampler_of(model, stops=range(8), known=known, batch_size=rng.randint(4, 15))
    queries = queries_of(prompts, 3)
    answers = sampler.sample(queries, Sampling(20, temperature=0.7, seed=seed))
    assert len({len(answer.tokens) for answer in answers}) > 3
    for query, answer in zip(queries, answers, strict=True):
        assert set(answer.tokens) <= set(known)
        text = torch.tensor([*query.prompt, *answer.tokens])
        count, first = len(text) - 1, len(query.prompt) - 1
        row = text[:-1], torch.arange(count), torch.tensor([0, count], dtype=torch.int32), count
        with torch.no_grad():
            losses = model(*row, text[1:], softmax=Softmax(0.7, sampler.excluded))
            plain = torch.distributions.Categorical(logits=model(*row)[first:, known] / 0.7)
        expected = plain.log_prob(torch.tensor(list(map(known.index, answer.tokens))))
        torch.testing.assert_close(torch.tensor(answer.log_probs), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(-losses[first:], expected, atol=1e-4, rtol=0)
        assert answer.entropy == pytest.approx(plain.entropy().sum().item(), rel=1e-4)


def test_a_group_has_one_prefill_and_finished_sequences_leave_the_batch():
    model, rows = make(config()), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    sampling = Sampling(30, temperature=1)
    answers = sampler_of(model, stops=range(10)).sample(queries_of(PROMPTS, 4), sampling)
    lengths = [len(answer.tokens) for answer in answers]
    assert rows[0] == sum(map(len, PROMPTS))
    assert rows[1:] == [sum(n > step for n in lengths) for step in range(1, max(lengths))]


def test_the_matmuls_of_a_token_do_not_grow_with_its_position():
    def flops(new_tokens):
        with FlopCounterMode(display=False) as counter:
            sampler_of(make(config(), fused=False)).sample([Query([5], 0)], Sampling(new_tokens))
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    assert flops(40) == 10 * flops(4)


def test_draws_follow_the_probabilities_and_the_nucleus():
    probabilities = torch.tensor([0.05, 0.4, 0.0, 0.25, 0.1, 0.0, 0.2])
    logits = probabilities.log().clamp(min=-1e9).expand(4000, -1)

    def shares(top_p):
        generators = [drawing.generator_for(1, 0, number) for number in range(len(logits))]
        counts = collections.Counter(drawing.draw(logits, generators, top_p).tokens)
        return {token: count / len(logits) for token, count in counts.items()}

    assert shares(1) == pytest.approx({0: 0.05, 1: 0.4, 3: 0.25, 4: 0.1, 6: 0.2}, abs=0.025)
    assert shares(0.6) == pytest.approx({1: 0.4 / 0.65, 3: 0.25 / 0.65}, abs=0.025)
    assert shares(0) == {1: 1}


def test_draws_depend_on_the_seed_the_position_and_the_number_and_not_on_the_batch():
    model = make(config())

    def tokens(queries, seed=0, **options):
        answers = sampler_of(model, **options).sample(queries, Sampling(10, 1.0, seed=seed))
        return [tuple(answer.tokens) for answer in answers]

    queries = queries_of([[5], [5], [8, 9]], 2)
    together = tokens(queries)
    assert len({*together, *tokens(queries, seed=1)}) == 12
    assert together == tokens(queries, batch_size=1) == tokens(queries[::-1])[::-1]


def _sample(job, prompts, limits, free):
    run, rank = start(job), dist.get_rank()
    run.checkpointer.close()
    sampler = sampler_of(run.model, 320, free=free[rank])
    answers = sampler.sample(queries_of(prompts[rank]), Sampling(limits[rank]))
    assert run.model.training
    stats = run.model.engine_stats()
    return [answer.tokens for answer in answers], sampler.stepped_together, stats.gathers


@pytest.mark.parametrize("fits", [True, False])
def test_ranks_that_stop_at_different_times_give_the_twins_tokens(ranks, tmp_path, fits):
    twin = stock_model(tmp_path, "llama", layers=4)
    prompts, limits = [[[5, 6, 7]], [[9], [70, 80, 90, 100]], []], [2, 8, 8]
    job, free = prepare_job(recipe_for(tmp_path, "sft"), 3), [2**40, 2**40, 2**40 * fits]
    texts, together, gathers = zip(*ranks.run(3, _sample, job, prompts, limits, free), strict=True)
    assert list(texts) == [
        [greedy(twin, prompt, limit) for prompt in own]
        for own, limit in zip(prompts, limits, strict=True)
    ]
    # There are four blocks, the final norm, and the tied embedding.
    assert set(together) == {not fits} and set(gathers) == {6 if fits else 8 * 6}


def test_answers_are_printed_in_order_and_a_character_of_several_tokens_whole(capsys):
    printer, first = _Printer(data.load_tokenizer("bytes"), {256}), Answer()
    second, pieces = Answer([*b"z", 256], done=True), []
    for token in [*"a€b".encode(), 256]:
        first.tokens.append(token)
        first.done = token == 256
        printer([first, second])
        pieces.append(capsys.readouterr().out)
    assert pieces == ["a", "", "", "€", "b", "\n\nz\n"]


@pytest.mark.parametrize("lora", ["lora=null", "lora.rank=4"])
def test_a_run_and_its_exports_say_what_transformers_says(ranks, tmp_path, capsys, lora):
    import transformers

    stock_model(tmp_path, "llama")
    train(ranks, 2, recipe_for(tmp_path, "sft", lora, "train.steps=8", "optim.lr=2e-2"))
    checkpoint.export(tmp_path / "run", tmp_path / "export")
    checkpoint.export(tmp_path / "run", tmp_path / "merged", merge=True)
    tokenizer = data.load_tokenizer("bytes")
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    prompt = tokenizer.prompt_ids("question ???", chat=True)
    expected = tokenizer.decode(greedy(twin, prompt, 12, tokenizer.stop_ids))
    assert expected
    for name in ("run", "export", "merged"):
        capsys.readouterr()
        sample(Request(str(tmp_path / name), ["question ???"], None, 12, 0, 1, 0), CPU)
        assert capsys.readouterr().out == expected + "\n"


def test_a_run_with_no_checkpoint_says_so(tmp_path):
    from yafsdp.launch.run.run_folder import owned

    with owned(prepare_job(small_recipe(tmp_path), 1), 1):
        pass
    with pytest.raises(UsageError, match="no checkpoint yet"):
        sample(Request(str(tmp_path / "run"), ["a"], None, 1, 0, 1, 0), CPU)
