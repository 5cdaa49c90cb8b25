import collections

import pytest
import torch
import torch.distributed as dist

from tests.training.runs import CPU, small_recipe, start, train
from tests.training.test_objectives import recipe_for, stock_model
from yafsdp import checkpoint, data
from yafsdp.errors import UsageError
from yafsdp.generation.sampling import Sampling, generate
from yafsdp.launch.run.job import prepare_job
from yafsdp.launch.run.sampler import Request, _pieces, sample


def greedy(model, prompt, count, stops=None):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "eos_token_id": stops or 319, "pad_token_id": 0}
    return model.generate(ids, max_new_tokens=count, **options)[0, len(prompt) :].tolist()


def _generate(job, prompts, limits):
    run, rank = start(job), dist.get_rank()
    run.checkpointer.close()
    texts = [[] for _ in prompts[rank]]
    for index, token in generate(run.model.eval(), prompts[rank], Sampling(limits[rank], ()), CPU):
        texts[index].append(token)
    return texts


def test_ranks_that_stop_at_different_times_give_the_twins_tokens(ranks, tmp_path):
    twin = stock_model(tmp_path, "llama")
    prompts, limits = [[[5, 6, 7]], [[9], [70, 80, 90, 100]], []], [2, 8, 8]
    texts = ranks.run(3, _generate, prepare_job(recipe_for(tmp_path, "sft"), 3), prompts, limits)
    assert texts == [
        [greedy(twin, prompt, limit) for prompt in own]
        for own, limit in zip(prompts, limits, strict=True)
    ]


def test_sampling_follows_the_temperature_and_the_nucleus():
    def model(*_, last_only):
        return torch.tensor([[0.1, 0.4, 0.3, 0.2, 9.0]]).log()

    def draw(**options):
        sampling = Sampling(600, options.pop("stop_ids", ()), vocab_size=4, **options)
        return [token for _, token in generate(model, [[0]], sampling, CPU)]

    assert set(draw()) == {1}
    assert draw(stop_ids={1}) == []
    assert draw(temperature=1, seed=1) == draw(temperature=1, seed=1) != draw(temperature=1, seed=2)
    counts = collections.Counter(draw(temperature=0.5, top_p=0.6))  # 16 : 9 : 4 : 1
    assert set(counts) == {1, 2}
    assert counts[1] / 600 == pytest.approx(16 / 25, abs=0.06)


def test_a_character_of_several_tokens_is_printed_whole():
    pieces = list(_pieces(data.load_tokenizer("bytes"), "a€b".encode()))
    assert list(filter(None, pieces)) == ["a", "€", "b"]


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
