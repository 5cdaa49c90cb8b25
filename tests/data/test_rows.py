import bz2
import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.support import byte_stream, corpus_of, stream, texts
from yafsdp.data import DataError, rows

# Text that type inference, quoting or line splitting would alter.
TEXTS = ["2020-01-01", "007", "NaN", 'a "b", c; d\te', "two\n\nlines", "é 中 \u2028 😀", " padded "]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def windows(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def parquet():
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), out, row_group_size=3)
    return out.getvalue()


def arrow(new=pyarrow.ipc.new_stream):
    out, data = io.BytesIO(), pyarrow.Table.from_pylist(ROWS)
    with new(out, data.schema) as writer:
        writer.write_table(data, max_chunksize=3)
    return out.getvalue()


FORMS = {
    "plain.jsonl": JSONL.encode(),
    "windows.JSONL": windows("\n" + JSONL.replace("}\n", "}\n \n")),
    "unterminated.ndjson": JSONL.rstrip("\n").encode(),
    "joined.jsonl": b"".join(windows(line + "\n") for line in JSONL.split("\n")),
    "a.jsonl.gz": gzip.compress(windows(JSONL)),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "frames.jsonl.zst": zstd(JSONL.encode()[:50]) + zstd(JSONL.encode()[50:]),
    "array.json": json.dumps(ROWS).encode(),
    "pretty.json": windows(json.dumps(ROWS, indent=2)),
    "lines.json": JSONL.encode(),
    "plain.csv": table().encode(),
    "excel.csv": windows("sep=;\n" + table(";", ("ID", "Text ")) + ";\n\n"),
    "titled.csv": ("Texts, 2nd export\n\n" + table()).encode(),
    "a.tsv.gz": gzip.compress(table("\t").encode()),
    "part[1].parquet": parquet(),
    "a.arrow": arrow(),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "a.feather": arrow(pyarrow.ipc.new_file),
    "padded.csv": ("Texts,\n" + table()).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tokens(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert stream(corpus_of(tmp_path, tmp_path / name, held_out=True)) == byte_stream(TEXTS)


@pytest.mark.parametrize("content", [b"one\n\n  two", windows("\n\none\n\n  two\n\n")])
def test_a_text_file_is_one_document(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    corpus = corpus_of(tmp_path, tmp_path / "a.txt", held_out=True)
    assert stream(corpus) == byte_stream(["one\n\n  two"])


def test_titles_above_a_header_are_noted(tmp_path):
    for name, noted in [("titled.csv", True), ("excel.csv", False)]:
        (tmp_path / name).write_bytes(FORMS[name])
        note = f"  note: not read: the titles above the header at {tmp_path / name}, line 3"
        summary = corpus_of(tmp_path, tmp_path / name).summary()
        assert [line for line in summary if "note" in line[:6]] == [note] * noted


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("id,text\n1,a\nid,text\n2,b\n", rows.REPEATED_HEADER),
        ("id,text\n1,a\ntext,id\nb,2\n", rows.REPEATED_HEADER),
        ('\ufeff"id","text"\n1,a\n\ufeff"id","text"\n2,b\n', rows.REPEATED_HEADER),
        ("text\na\n\ufefftext\nb\n", rows.REPEATED_HEADER),
        ('text\na\n""\n\n \nb\n', rows.EMPTY_CELLS),
        ("id,text\n1,a\n,\n\n2,b\n", rows.EMPTY_CELLS),
    ],
)
def test_a_csv_line_without_data_is_counted(tmp_path, content, reason):
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    corpus = corpus_of(tmp_path, path, held_out=True)
    assert stream(corpus) == byte_stream(["a", "b"])
    assert corpus.summary()[1:] == [f"  dropped 1 {reason}, the first at {path}, line 3"]


def test_a_tsv_file_of_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "a.tsv").write_text("text\na, b\n")
    assert stream(corpus_of(tmp_path, tmp_path / "a.tsv", held_out=True)) == byte_stream(["a, b"])


GOOD = b'{"text": "a good row"}\n'
BAD = {
    "quote.jsonl": (GOOD + b'\n{"text": "b\n' + GOOD, "line 3: the row is not valid JSON"),
    "brace.jsonl": (GOOD + b'{"text": "b"\n' + GOOD, "line 2: the row is not valid JSON"),
    "cut.jsonl": (GOOD * 9000 + GOOD[:9], "line 9001: the row is not valid JSON"),
    "prose.jsonl": (GOOD + b"hello\n", "line 2: a row must be a JSON object, not 'hello'"),
    "list.jsonl": (GOOD + b"[]\n" + GOOD, "line 2: a row must be a JSON object, not '[]'"),
    "cut.json": (b"[\n" + GOOD, "ends inside its JSON array"),
    "column.jsonl": (GOOD + b'{"id": 1, "body": "b"}', "line 2: a column is missing"),
    "found.csv": (b"id;body\n1;b\n", "need text; found: id, body"),
    "kind.csv": (b"id,kind,body\n1,text,A story\n2,text,Another\n", "found: id, kind, body"),
    "later.csv": (b"id,kind\na,image\n\nb,text\nc,text\n", "found: id, kind"),
    "indexed.csv": (b",kind,body\n0,text,A story\n1,text,Another\n", "found: , kind, body"),
    "spaced.csv": (b"kind,body\r\r\ntext,A story\r\r\ntext,Another\r\r\n", "found: kind, body"),
    "gap.csv": (b"id,kind\n\n1,text\n2,text\n", "found: id, kind"),
    "word.csv": (b"word\ntext\nbook\n", "found: word"),
    "inside.csv": (b'id,body\n1,"a\ntext\nb"\n', "found: id, body"),
    "commas.csv": (b"id;body\n1;a, text, b\n2;c, d, e\n", "found: id, body"),
    "number.jsonl": (b'{"text": 5}', "line 1: column 'text' must be text, not 5"),
    "null.jsonl": (b'{"text": null}', "1 with no text"),
    "surrogate.jsonl": (b'{"text": "\\ud83d"}', "line 1: column 'text' has half of a surrogate"),
    "deep.jsonl": (b'{"text": ' + b"[" * 100_000, "line 1: the row is nested too deeply"),
    "latin.txt": ("a\nb\ncafé".encode("latin-1"), "line 3: this is not UTF-8"),
    "wide.csv": ("text\na".encode("utf-16"), "line 1: this is not UTF-8"),
    "comma.csv": (b'id,text\n1,"a\nb"\n2,b,c\n', "line 4: the row has 3 cells"),
    "short.csv": (b"id,text\n1\n", "line 2: the row has 1 cells"),
    "unnamed.csv": (b"id,text,\n1,a,b\n", "line 2: the row has a cell in a column with no name"),
    "open.csv": (b'id,text\n1,"a\n2,b\n', "line 2: the row is not valid CSV"),
    "twice.csv": (b"text,text\na,b\n", "line 1: two columns have one name"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "cut short or damaged"),
    "cut.jsonl.zst": (zstd(JSONL.encode())[:-20], "cut short or damaged"),
    "cut.parquet": (parquet()[:-20], "not readable as parquet"),
    "cut.arrow": (arrow()[:-20], "row 7: not readable as arrow"),
    "joined.arrow": (arrow() * 2, "more bytes follow the end of its stream"),
    "cut.feather": (arrow(pyarrow.ipc.new_file)[:-20], "not readable as arrow"),
    "wide.txt": ("some words".encode("utf-16-le"), "a tar archive or UTF-16"),
    "a.tar.gz": (gzip.compress(b"a.txt".ljust(512, b"\0") + b"a" * 9999), "a tar archive"),
    "lfs.txt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "rows.dat": (GOOD, "looks like JSON"),
    "a.jsonl.xz": (b"\xfd7zXZ", "or as one of .txt"),
    "empty.jsonl": (b"\n\n", "is empty"),
    "empty.csv": (b"", "is empty"),
    "blank.txt": (b" \n", "1 with no text"),
    "small.txt": (b"abc", "has only 4 tokens, and one sequence needs 9"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_place(tmp_path, name):
    content, message = BAD[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError) as caught:
        corpus_of(tmp_path, tmp_path / name)
    assert name in str(caught.value) and message in str(caught.value)
    assert not list(tmp_path.glob(".cache/.*partial"))


def test_a_parquet_row_is_named_by_its_number(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": [None, 5]}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"a\.parquet, row 2: column 'text' must be text"):
        corpus_of(tmp_path, tmp_path / "a.parquet")


def test_json_rows_and_lines_do_not_depend_on_where_chunks_end(tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "a.json"
    for _ in range(60):
        monkeypatch.setattr(rows, "_CHUNK_CHARS", rng.randint(1, 30))
        values = [{"text": rng.choice(TEXTS), "x": [True, None, -1.5e-9]} for _ in range(5)]
        pieces = [
            json.dumps(v, indent=rng.choice([None, 1])) + "\n" * rng.randint(0, 2) for v in values
        ]
        path.write_text(f"[{','.join(pieces)}]" if rng.random() < 0.5 else "".join(pieces))
        lines = [1 + "".join(pieces[:i]).count("\n") for i in range(5)]
        read = [(row.place, row.values) for row in rows.read_rows(path, bool)]
        assert read == [(f"{path}, line {n}", v) for n, v in zip(lines, values, strict=True)]


@pytest.mark.parametrize(("name", "head"), [("a.json", '{"text": "'), ("a.csv", "text\n")])
def test_an_endless_row_is_refused(tmp_path, monkeypatch, name, head):
    monkeypatch.setattr(rows, "MAX_ROW_CHARS", 100_000)
    (tmp_path / name).write_text(head + "a" * 1_000_000)
    with pytest.raises(DataError, match="up to 100,000 characters"):
        corpus_of(tmp_path, tmp_path / name)


def test_folders_globs_and_lists(tmp_path):
    folder = tmp_path / "set"
    texts(folder / "b.jsonl", ["second"])
    texts(folder / "a" / "a.jsonl", ["first"])
    texts(folder / ".git" / "x.jsonl", ["hidden"])
    for name in ("README.md", "dataset_info.json", "logo.png", "._b.jsonl", "c.txt", "d.py"):
        (folder / name).write_text(name)
    (folder / "a" / "loop").symlink_to(folder)

    def read(sources):
        return stream(corpus_of(tmp_path, sources, held_out=True, cache_dir=folder / "cache"))

    for _ in range(2):  # the second time, the cache lies in the folder
        assert read(folder) == byte_stream(["first", "second", "c.txt"])
    assert read(f"{folder}/*.py") == byte_stream(["d.py"])
    assert read([folder / "b.jsonl", f"{folder}/a/*.jsonl"]) == byte_stream(["second", "first"])
    assert read(f"{folder}/[ab]/a.*") == byte_stream(["first"])


def test_a_missing_path_names_its_key(tmp_path):
    with pytest.raises(DataError, match=r"data\.eval_path: .*none\.jsonl: no such file"):
        corpus_of(tmp_path, tmp_path / "none.jsonl", held_out=True)
    with pytest.raises(DataError, match=r"data\.path: .* holds no data files"):
        corpus_of(tmp_path, tmp_path)


def test_column_names(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "no", "body": "yes"}')
    other = {"path": str(texts(tmp_path / "b.jsonl", ["own"])), "columns": {}}
    corpus = corpus_of(tmp_path, [path, other], columns={"text": "body"}, held_out=True)
    assert stream(corpus) == byte_stream(["yes", "own"])
    with pytest.raises(DataError, match=r"no column 'bdy', which data\.columns\.text names; found"):
        corpus_of(tmp_path, path, columns={"text": "bdy"})
    with pytest.raises(DataError, match=r"unknown key 'body'.*\{text: text\}"):
        corpus_of(tmp_path, path, columns={"body": "text"})
