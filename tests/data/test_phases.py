"""Epochs, later phases and held-out shares of a corpus."""

import json
import random

import numpy as np
import pytest

from tests.data.support import EOS, corpus_of, stream, texts, write_jsonl
from yafsdp.data import Corpus, DataError, eval_batches, order


def rows(tmp_path, name, count, weight=None):
    words = [f"{name}{i:03}" for i in range(count)]
    data = [
        {"text": w, "prompt": "q", "completion": w, "chosen": w, "rejected": "no"} for w in words
    ]
    return {"path": str(write_jsonl(tmp_path / f"{name}.jsonl", data)), "weight": weight}


def reopened(corpus):
    return Corpus(json.loads(json.dumps(corpus.manifest)))


def after(corpus, samples, following):
    later = reopened(following.continued(json.loads(json.dumps(corpus.consumed(samples)))))
    assert later.fingerprint == following.fingerprint
    return later


def answers(corpus, ids):
    return [bytes(corpus.read(i)[0].tokens[-5:-1].tolist()).decode() for i in ids]


def test_an_epoch_of_a_mix_ends_when_the_slowest_source_has_passed(tmp_path):
    assert corpus_of(tmp_path, [rows(tmp_path, "a", 7)], "sft").epoch_samples == 7
    for weights in [(3, 1, 1), (1, 1, 9), (0.1, 5, 2)]:
        mix = [rows(tmp_path, *each) for each in zip("abc", (7, 20, 3), weights, strict=True)]
        corpus = corpus_of(tmp_path, mix, "sft")
        ids = corpus.order(1, 0, corpus.epoch_samples)
        assert len(set(ids)) == 30 and len(set(ids[:-1])) == 29


def test_each_source_goes_on_where_it_stopped_whatever_the_mix(tmp_path):
    a, b, c = (rows(tmp_path, name, count) for name, count in zip("abc", (23, 9, 14), strict=True))
    mixes = [
        ([a], 10),
        ([b | {"weight": 1}, a | {"weight": 2}], 17),
        ([c | {"weight": 3}, b], 22),
        ([a | {"weight": 1}, c, b], 60),
    ]
    seen, corpus, done = [], None, 0
    for mix, samples in mixes:
        following = corpus_of(tmp_path, mix, "sft")
        corpus, done = after(corpus, done, following) if corpus else following, samples
        seen += answers(corpus, corpus.order(5, 0, 3) + corpus.order(5, 3, samples))
    for stream_number, (name, size) in enumerate(zip("abc", (23, 9, 14), strict=True)):
        own = [int(answer[1:]) for answer in seen if answer[0] == name]
        assert len(own) > size
        assert own == order.shuffled(np.arange(len(own)), size, 5, stream_number).tolist()
    assert "  goes on after 0.91 epochs" in corpus.summary()


def test_a_source_that_is_listed_twice_has_two_positions(tmp_path):
    corpus = corpus_of(tmp_path, [rows(tmp_path, "a", 9, 3), rows(tmp_path, "a", 9)], "sft")
    assert after(corpus, 8, corpus).order(0, 0, 20) == corpus.order(0, 8, 28)


def test_shorter_sequences_take_the_unread_tokens_first(tmp_path):
    source = [rows(tmp_path, "a", 51)]  # 254 inputs: 21 sequences of 12, and one more of 2
    long, short, shorter = (corpus_of(tmp_path, source, seq_len=n) for n in (12, 6, 2))
    short = after(long, 8, short)
    shorter = after(short, 5, shorter)
    read = [
        index * length + at
        for corpus, length, samples in [(long, 12, 8), (short, 6, 5), (shorter, 2, 64)]
        for _, index in corpus.order(3, 0, samples)
        for at in range(length)
    ]
    assert sorted(read) == list(range(254))
    assert sorted(index for _, index in shorter.order(3, 64, 191)) == list(range(127))


def test_longer_sequences_are_whole_and_keep_the_share_of_the_epoch(tmp_path):
    source = texts(tmp_path / "a.jsonl", ["x" * 800])
    short, long = (corpus_of(tmp_path, source, seq_len=n) for n in (8, 32))
    later = after(short, 140, long)
    assert later.order(0, 0, 30) == long.order(0, 35, 65)
    assert [len(document.tokens) for document in later.read(later.order(0, 0, 1)[0])] == [32]
    assert "warning: it goes on after 1.40 epochs in a new shuffle" in later.summary()[1]


def test_held_out_sources_stay_apart(tmp_path):
    sources = [rows(tmp_path, "a", 5), rows(tmp_path, "b", 3, 9), rows(tmp_path, "a", 5)]
    corpus = corpus_of(tmp_path, sources, "sft", held_out=True, separate=True)
    a, b = (source["path"] for source in sources[:2])
    assert corpus.sources == [(a, 5), (b, 3), (f"{a} #2", 5)]

    def samples(source):
        sizes = {"micro_batch_size": 2, "world_size": 2, "source": source}
        return sum(x.samples for rank in (0, 1) for x in eval_batches(corpus, rank=rank, **sizes))

    assert [samples(source) for source in (0, 1, None)] == [5, 3, 13]
    assert len(corpus_of(tmp_path, sources, "sft", held_out=True).sources) == 1


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_share_of_the_rows_is_held_out_by_seed(tmp_path, objective):
    whole = corpus_of(tmp_path, [rows(tmp_path, "a", 30, 2), rows(tmp_path, "b", 50)], objective)
    training, held_out = map(reopened, whole.hold_out(0.1, 0))
    assert [size for _, size in training.sources + held_out.sources] == [27, 45, 3, 5]
    trained = set(answers(training, training.order(0, 0, 500)))
    held = answers(held_out, held_out.in_file_order())
    assert sorted([*trained, *held]) == answers(whole, whole.in_file_order())
    other = whole.hold_out(0.1, 1)[1]
    assert answers(other, other.in_file_order()) != held
    for side in (training, held_out):
        assert side.stats["tokens"] == sum(side.counts(i)[0] for i in side.in_file_order())
    assert training.changes(whole.fingerprint) == ["data.eval_fraction was 0, and is 0.1"]
    assert whole.changes(training.fingerprint) == ["data.eval_fraction was 0.1, and is 0"]


def test_whole_documents_are_held_out_whatever_the_sequence_length(tmp_path):
    def words(corpus):
        text = "".join(" " if token == EOS else chr(token) for token in stream(corpus))
        return text.split()

    source = [rows(tmp_path, "a", 40)]
    training, held_out = corpus_of(tmp_path, source, seq_len=3).hold_out(0.2, 7)
    assert len(words(held_out)) == held_out.stats["rows"] == 8
    assert sorted(words(training) + words(held_out)) == [f"a{i:03}" for i in range(40)]
    assert words(corpus_of(tmp_path, source, seq_len=16).hold_out(0.2, 7)[1]) == words(held_out)


def test_one_long_text_gives_up_a_stretch(tmp_path):
    source = texts(tmp_path / "a.jsonl", ["".join(map(chr, range(1, 100)))])
    training, held_out = map(stream, corpus_of(tmp_path, source, seq_len=1).hold_out(0.1, 0))
    assert held_out == list(range(held_out[0], held_out[0] + 10))
    assert sorted(training + held_out) == [*range(1, 100), EOS]


@pytest.mark.parametrize(
    ("objective", "fraction"), [("sft", 0.01), ("sft", 0.99), ("pretrain", 0.01), ("pretrain", 0.8)]
)
def test_too_few_rows_to_hold_out(tmp_path, objective, fraction):
    with pytest.raises(DataError, match=rf"a\.jsonl has 4 rows.* too few to hold out {fraction}"):
        corpus_of(tmp_path, [rows(tmp_path, "a", 4)], objective).hold_out(fraction, 0)


def test_held_out_runs_are_disjoint_and_few():
    rng = random.Random(0)
    for _ in range(60):
        size = rng.choice([2, 10, 5000, 10**10])
        count = rng.randrange(1, size)
        runs = order.held_out_runs(size, count, rng.randrange(2**63))
        edges = [0, *np.ravel(runs).tolist(), size]
        assert edges == sorted(edges) and len(runs) <= 4096
        assert sum(stop - start for start, stop in runs) == count
