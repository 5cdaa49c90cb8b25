"""Which files a folder or a glob means, and what the user is told of the others."""

import dataclasses

import pytest

from tests.data.support import byte_stream, corpus_of, stream, texts
from tests.training.runs import small_recipe, train
from yafsdp.data import DataError, DataSpec, Source, files, prepare


def read(tmp_path, path, split=None, **keys):
    corpus = corpus_of(tmp_path, [{"path": str(path), "split": split}], seq_len=1, **keys)
    return stream(corpus), "\n".join(corpus.summary()[1:])


def data_set(items):
    import datasets

    return datasets.Dataset.from_dict({"text": items})


def test_a_saved_data_set_is_its_own_rows(tmp_path):
    import datasets

    items, folder = [f"{i}" for i in range(500)], tmp_path / "sets/saved"
    data_set(items).save_to_disk(folder, num_shards=2)
    datasets.load_from_disk(folder).map(lambda row: {"text": "mapped"})
    for path in (folder, folder.parent, folder / "*.arrow", tmp_path / "**/*.arrow"):
        tokens, notes = read(tmp_path, path)
        assert tokens == byte_stream(items) and "cache-" in notes

    spec = DataSpec(
        objective="pretrain", sources=[Source(str(folder))], seq_len=4, cache_dir=tmp_path / ".old"
    )
    every_file = [Source(str(path)) for path in sorted(folder.glob("*.arrow"))]
    released = prepare(dataclasses.replace(spec, sources=every_file), 300)
    resumed = prepare(spec, 300, resumes=released.fingerprint)
    assert resumed.stats["rows"] == 1000 and "an earlier release" in resumed.summary()[-1]
    assert prepare(spec, 300).stats["rows"] == 500

    files.saved_files(folder)[1].unlink()
    with pytest.raises(DataError, match=r"00001-of-00002\.arrow is missing"):
        read(tmp_path, folder)


def test_a_saved_dictionary_gives_one_split(tmp_path):
    import datasets

    splits = {name: data_set([name]) for name in ("train", "test", "extra")}
    datasets.DatasetDict(splits).save_to_disk(folder := tmp_path / "saved")
    tokens, notes = read(tmp_path, folder)
    assert tokens == byte_stream(["train"])
    assert "has the splits train, test, extra, and only train is read" in notes
    assert read(tmp_path, folder, "extra") == (byte_stream(["extra"]), "")
    assert read(tmp_path, folder, held_out=True)[0] == byte_stream(["test"])
    with pytest.raises(DataError, match="no split 'tran'; its splits are train, test, extra"):
        read(tmp_path, folder, "tran")


def test_a_folder_tells_of_its_splits_formats_and_other_files(tmp_path):
    folder = tmp_path / "set"
    for name in ("data/train-0", "data/test-0", "contest"):
        texts(folder / f"{name}.jsonl", [name])
    for name in ("CHANGES.md", "notice.jsonl", "more.jsonl.xz"):
        (folder / name).write_text("x")
    tokens, notes = read(tmp_path, folder)
    assert tokens == byte_stream(["x", "contest", "data/test-0", "data/train-0"])
    assert "more.jsonl.xz (no data suffix)" in notes and "notice.jsonl (a README" in notes
    assert "several splits, and all are read, such as data/test-0.jsonl, data/train-0" in notes
    assert "several file formats, and all are read, such as CHANGES.md, contest.jsonl" in notes
    tokens, notes = read(tmp_path, folder, "test")
    assert tokens == byte_stream(["data/test-0"]) and "warning" not in notes
    twice = corpus_of(tmp_path, [folder / "data", folder / "data/test-0.jsonl"])
    assert "read more than once" in twice.summary()[-1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "train.jsonl", "split": "train"}, "has no split 'train'"),
        ({"path": "*.jsonl", "split": "train"}, "has no split 'train'"),
        ({"path": ".", "split": "test"}, "has no split 'test'"),
        ({"path": "builtin:python-stdlib", "split": "train"}, "has no split 'train'"),
        ({"path": ".", "subset": "en"}, "only a hub data set has a `subset`"),
        ({"path": "sets/typo"}, "sets/typo: no such file or folder$"),
        ({"path": "other/a.jsonl"}, "other/a.jsonl: no such file or folder$"),
    ],
)
def test_a_local_source_has_only_what_is_there(tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sets").mkdir()
    texts(tmp_path / "train.jsonl", ["a"])
    with pytest.raises(DataError, match=message):
        corpus_of(tmp_path, [keys])


@pytest.mark.parametrize("path", [".", "*", "**/*.json*"])
def test_what_runs_write_is_never_data(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    texts(tmp_path / "a.jsonl", ["data"])
    corpus_of(tmp_path, "a.jsonl", seq_len=2, cache_dir="runs/only-prepared/data")
    for name in [
        "runs/own/metrics.jsonl",
        "runs/other/metrics.jsonl",
        "runs/other/resolved-recipe.yaml",
        "saves/step-5/manifest.json",
        "saves/step-5/__0_0.distcp",
        "export/config.json",
        "export/model.safetensors",
        "mlruns/0/table.json",
    ]:
        texts(tmp_path / name, ["not data"])
    for _ in range(2):
        tokens, notes = read(tmp_path, path, cache_dir="runs/own/data", run_dir="runs/own")
        assert tokens == byte_stream(["data"])
        assert "mlruns, runs/other, runs/own (written by a run)" in notes


def test_a_run_inside_its_data_folder_resumes(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = ["data.path=.", f"checkpoint.dir={tmp_path / 'saves'}"]
    assert train(ranks, 1, small_recipe(tmp_path, *keys, "train.steps=1"))[0] == 0
    code, output = train(ranks, 1, small_recipe(tmp_path, *keys, "train.steps=2"))
    assert code == 0 and "resuming from step 1" in output


def test_data_may_lie_in_the_runs_own_folder(tmp_path):
    texts(tmp_path / "data/a.json", ["data"])
    texts(tmp_path / "metrics.jsonl", ["not data"])
    texts(tmp_path / "b.jsonl", ["data"])
    keys = {"cache_dir": tmp_path / "data", "run_dir": tmp_path}
    for path in ("data", "data", "data/*.json", "*.jsonl"):
        assert read(tmp_path, tmp_path / path, **keys)[0] == byte_stream(["data"])
    with pytest.raises(DataError, match="is a run's output_dir"):
        read(tmp_path, tmp_path, **keys)


def test_the_outermost_split_name_decides_and_sparks_leftovers_are_not_data(tmp_path):
    for name in ("train/unit_test.txt", "test/a.txt", "test/_temporary/0/a.txt"):
        (path := tmp_path / "set" / name).parent.mkdir(parents=True)
        path.write_text(name)
    tokens, notes = read(tmp_path, tmp_path / "set", "test")
    assert tokens == byte_stream(["test/a.txt"]) and "_temporary" in notes
