"""Parquet and Arrow files give the rows that their writer had."""

import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.data.support import bpe, byte_stream, corpus_of, marked, stream, write_jsonl
from yafsdp.data import DataError
from yafsdp.data.rows import read_rows

WRITERS = {"a.parquet": pyarrow.parquet.write_table, "a.arrow": pyarrow.feather.write_feather}
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def to_file(table):
        WRITERS[request.param](table, tmp_path / request.param)
        return tmp_path / request.param

    return to_file


def test_tool_calls_have_the_targets_of_the_same_rows_in_jsonl(tmp_path, write):
    def row(arguments):
        call = {"function": {"name": "go", "arguments": arguments}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": "q"}, answer]}

    rows, tokenizer = [row({"port": "x"}), row({"hill": "y"})], bpe(TEMPLATE)
    table, lines = (
        marked(corpus_of(tmp_path, path, "sft", tokenizer=tokenizer), tokenizer)
        for path in (write(pa.Table.from_pylist(rows)), write_jsonl(tmp_path / "a.jsonl", rows))
    )
    assert table == lines and '"arguments": {"port": "x"}}' in table[0]


def test_nested_values_come_back_as_they_were_written(write):
    nested = [[{"a": {"b": [{"c": 1}, {"d": ""}]}}, {"e": False}], [None, {"a": {}}], None]
    maps = [{"k": {"c": 1}}, {"l": {"d": 2}, "m": None}, None]
    free = [{"x": None}, [1, "a"], "text"]
    columns = {
        "nested": nested,
        "maps": pa.array(maps, pa.map_(pa.string(), pa.struct({"c": pa.int8(), "d": pa.int8()}))),
        "free": pa.array(map(json.dumps, free), pa.json_()),
        "kind": pa.array(["u", "v", "u"]).dictionary_encode(),
    }
    rows = [dict(row.values) for row in read_rows(write(pa.table(columns)), bool)]
    assert [list(row.values()) for row in rows] == [
        list(row) for row in zip(nested, maps, free, "uvu", strict=True)
    ]


def test_unused_columns_may_hold_anything(tmp_path, write):
    items = [f"row {i}" for i in range(2500)]
    unused = {
        "tags": pa.array([{"k": 1}] * 2500, pa.map_(pa.string(), pa.int8())),
        "image": [{"bytes": b"\xff"}] * 2500,
        "far": pa.array([2**60] * 2500, pa.timestamp("us")),
        "latin": pa.array([b"caf\xe9"] * 2500).view(pa.string()),
    }
    path = write(pa.table({**unused, "Text": items}))
    assert stream(corpus_of(tmp_path, path, held_out=True, seq_len=4096)) == byte_stream(items)


def test_a_column_may_be_asked_for_late_and_in_any_order(write):
    path = write(pa.table({"a": range(3000), "a.b": [f"{i}" for i in range(3000)]}))
    rows = list(read_rows(path, bool))
    for index in (2999, 5, 1024, 2048):
        assert dict(rows[index].values) == {"a": index, "a.b": f"{index}"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table({"text": [b"a"], "id": [1]}), "row 1: column 'text' must be text, not b'a'"),
        (pa.table({"body": ["a"], "image": [b"a"]}), "found: body, image"),
        (pa.table([["a"], ["b"]], ["text", "text"]), "two columns have one name"),
        (
            pa.table({"text": pa.array([b"a"] * 1500 + [b"caf\xe9"]).view(pa.string())}),
            "row 1501: column 'text' is not readable",
        ),
    ],
)
def test_a_bad_table_is_named_with_its_place(tmp_path, write, table, message):
    with pytest.raises(DataError, match=message):
        corpus_of(tmp_path, write(table))
