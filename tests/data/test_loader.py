import collections
import contextlib
import itertools
import json
import random
import threading

import numpy as np
import pytest
import torch

from tests.data.support import EOS, byte_stream, corpus_of, texts, write_jsonl
from yafsdp.data import IGNORE, Corpus, Loader, eval_batches, order, pack
from yafsdp.data.loader import assign


def steps(corpus, count, batch=6, micro=1, rank=0, ranks=1, start=0, seed=0):
    loader = Loader(
        corpus,
        seed=seed,
        global_batch_size=batch,
        micro_batch_size=micro,
        rank=rank,
        world_size=ranks,
        start_sample=start,
    )
    with contextlib.closing(loader):
        return list(itertools.islice(loader, count))


def unpack(batches):
    """The documents of real batches, as (tokens, targets), checking each batch's shape."""
    found = []
    for batch in batches:
        spans = list(itertools.pairwise(batch.cu_seqlens.tolist()))
        assert batch.cu_seqlens.dtype == torch.int32 and batch.tokens.dtype == torch.int64
        assert batch.positions.tolist() == [i for a, b in spans for i in range(b - a)]
        assert batch.max_seqlen == max(b - a for a, b in spans) and all(a < b for a, b in spans)
        if batch.samples:
            found += [(batch.tokens[a:b].tolist(), batch.targets[a:b].tolist()) for a, b in spans]
        else:
            assert (batch.targets == IGNORE).all()
    return found


def make_corpus(tmp_path, objective, rows=17, **keys):
    rng = random.Random(0)
    words = [f"{i}{'x' * rng.randint(0, 20)}" for i in range(rows)]
    data = [{"text": w, "prompt": w, "completion": w, "chosen": w, "rejected": "no"} for w in words]
    return corpus_of(tmp_path, write_jsonl(tmp_path / "a.jsonl", data), objective, **keys)


@pytest.mark.parametrize("objective", ["pretrain", "sft", "dpo"])
def test_a_step_is_the_same_however_it_is_split(tmp_path, objective):
    corpus = make_corpus(tmp_path, objective)
    whole = steps(corpus, 8)
    for ranks, micro in [(1, 4), (2, 1), (2, 2), (3, 2), (4, 1), (7, 3)]:
        reopened = Corpus(json.loads(json.dumps(corpus.manifest)))
        split = [steps(reopened, 8, micro=micro, rank=r, ranks=ranks) for r in range(ranks)]
        for step, *shares in zip(whole, *split, strict=True):
            batches = [batch for share in shares for batch in share.batches]
            found = unpack(batches)
            assert sorted(found) == sorted(unpack(step.batches))
            assert len({len(share.batches) for share in shares}) == 1
            assert max(batch.samples for batch in batches) <= micro
            tokens = sum(len(tokens) for tokens, _ in found)
            targets = sum(target != IGNORE for _, targets in found for target in targets)
            assert {(s.tokens, s.targets, s.samples) for s in shares} == {(tokens, targets, 6)}
            if objective == "dpo":
                assert all(tokens[-3:] == [*b"no", EOS] for tokens, _ in found[1::2])


def test_packing_cuts_at_documents_and_at_seq_len(tmp_path):
    rng = random.Random(1)
    for trial in range(20):
        items = ["ab"[i % 2] * rng.randint(1, 12) for i in range(rng.randint(8, 20))]
        seq_len, tokens = rng.randint(1, 15), byte_stream(items)
        corpus = corpus_of(tmp_path, texts(tmp_path / f"{trial}.jsonl", items), seq_len=seq_len)
        assert len(corpus) == (len(tokens) - 1) // seq_len
        for index in range(len(corpus)):
            start = index * seq_len
            batch = pack([corpus.read((0, index))])
            assert batch.tokens.tolist() == tokens[start : start + seq_len]
            assert batch.targets.tolist() == tokens[start + 1 : start + seq_len + 1]
            inner = [i for i in range(1, seq_len) if tokens[start + i - 1] == EOS]
            assert batch.cu_seqlens.tolist() == [0, *inner, seq_len]


def test_a_resume_in_the_second_epoch_reads_only_what_is_to_come(tmp_path, monkeypatch):
    corpus = make_corpus(tmp_path, "sft")
    unbroken, reads, read = steps(corpus, 7), [], corpus.read
    monkeypatch.setattr(corpus, "read", lambda sample: reads.append(sample) or read(sample))
    resumed = steps(corpus, 3, start=24)
    assert [unpack(s.batches) for s in resumed] == [unpack(s.batches) for s in unbroken[4:]]
    assert sorted(reads[:6]) == sorted(corpus.order(0, 24, 30))
    assert steps(corpus, 1, start=10**11)[0].samples == 6


def test_loading_runs_ahead_of_the_step(tmp_path, monkeypatch):
    corpus, ahead = make_corpus(tmp_path, "sft"), threading.Event()
    plain = corpus.order

    def watched(seed, start, stop):
        if start == 2:
            ahead.set()
        return plain(seed, start, stop)

    monkeypatch.setattr(corpus, "order", watched)
    sizes = {"global_batch_size": 1, "micro_batch_size": 1, "rank": 0, "world_size": 1}
    with contextlib.closing(Loader(corpus, seed=0, **sizes)) as loader:
        next(loader)
        assert ahead.wait(120)


@pytest.mark.parametrize(("objective", "rows"), [("sft", 2), ("dpo", 101), ("pretrain", 17)])
def test_evaluation_has_each_sample_once_and_equal_ranks(tmp_path, objective, rows):
    corpus = make_corpus(tmp_path, objective, rows, held_out=True)
    ranks = [list(eval_batches(corpus, micro_batch_size=2, rank=r, world_size=3)) for r in range(3)]
    assert len({len(batches) for batches in ranks}) == 1
    found = unpack(itertools.chain(*ranks))
    assert sorted(found) == sorted(unpack(pack([corpus.read(s)]) for s in corpus.in_file_order()))
    assert sum(len(t) for t, _ in found) == corpus.stats["tokens"] - (objective == "pretrain")


def test_ranks_get_like_amounts_of_work():
    lengths = [100, 1, 90, 2, 80, 3, 70, 4]
    work = [[sum(lengths[i] for i in batch) for batch in assign(lengths, 2, r, 2)] for r in (0, 1)]
    assert work == [[170, 5], [170, 5]]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 64, 1000, 4097])
def test_each_epoch_is_a_fresh_permutation(size):
    epochs = order.shuffled(np.arange(3 * size), size, 5, 0).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    if size >= 16:
        others = [order.shuffled(np.arange(size), size, *key) for key in [(6, 0), (5, 1)]]
        assert len({tuple(epoch) for epoch in [*epochs, *others]}) == 5


def test_the_shuffle_is_even():
    size, epochs = 10, 5000
    orders = order.shuffled(np.arange(size * epochs), size, 0, 0).reshape(epochs, size)
    counts = np.stack([np.bincount(place, minlength=size) for place in orders.T])
    assert abs(counts - 500).max() < 5 * 21  # the standard deviation is 21
    large = order.shuffled(np.arange(10_000), 10**9, 0, 0)
    assert abs(np.corrcoef(large[:-1], large[1:])[0, 1]) < 0.05
    assert abs(large.mean() / 10**9 - 0.5) < 0.02


def test_the_order_of_stored_runs_never_changes():
    assert order.shuffled(np.arange(8, 13), 10, 7, 1).tolist() == [7, 4, 7, 2, 8]
    assert order.shuffled(np.array([10**10]), 10**9 + 7, 0, 0).tolist() == [822161061]
    assert order.mixed(np.arange(10), order.shares([5, 3, 2]))[0].tolist() == [
        0,
        1,
        0,
        2,
        0,
        1,
        0,
        2,
        0,
        1,
    ]


def test_a_mix_keeps_its_proportions_from_any_position():
    rng = random.Random(2)
    for _ in range(30):
        weights = [rng.choice([0.01, 0.3, 1, 2, 50]) for _ in range(rng.randint(1, 6))]
        start = rng.choice([0, rng.randrange(10**11)])
        sources, counts = order.mixed(np.arange(start, start + 2000), order.shares(weights))
        for source, weight in enumerate(weights):
            own = counts[sources == source]
            assert abs(len(own) - 2000 * weight / sum(weights)) <= len(weights)
            assert (np.diff(own) == 1).all() and (start or not own[:1].any())


def test_weighted_sources_repeat_at_their_own_pace(tmp_path):
    def source(name, rows):
        data = [{"prompt": "q", "completion": f"{name}{i}"} for i in range(rows)]
        return str(write_jsonl(tmp_path / f"{name}.jsonl", data))

    corpus = corpus_of(tmp_path, [{"path": source("a", 3), "weight": 3}, source("b", 10)], "sft")
    found = unpack(batch for step in steps(corpus, 5, batch=8) for batch in step.batches)
    seen = collections.Counter(bytes(tokens[-3:-1]).decode() for tokens, _ in found)
    assert seen == {**{f"a{i}": 10 for i in range(3)}, **{f"b{i}": 1 for i in range(10)}}
    assert corpus.epochs(40) == [10, 1]


@pytest.mark.gpu
def test_a_batch_moves_to_the_gpu(tmp_path):
    batch = steps(make_corpus(tmp_path, "sft"), 1, micro=6)[0].batches[0]
    moved = batch.to("cuda")
    assert moved.tokens.is_cuda and moved.cu_seqlens.is_cuda
    assert unpack([moved]) == unpack([batch])
