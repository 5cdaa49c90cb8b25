"""Writes prompts that a model is to answer, each with the row that its rewards will see.

Beside the token files, `.rows` has two lines of JSON for each prompt, its place and its contents,
and `.ends` has the offset at which each pair ends, as int64.
"""

import hashlib
import json
import struct
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yafsdp.data.chat import FORMATTED
from yafsdp.data.columns import Columns
from yafsdp.data.encode import (
    EMPTY,
    MAX_CHARS_PER_TOKEN,
    Advance,
    Contents,
    Input,
    in_batches,
    kept_rows,
)
from yafsdp.data.errors import DataError
from yafsdp.data.examples import Question, question
from yafsdp.data.messages import text_of
from yafsdp.data.rows import Row
from yafsdp.data.token_files import TokenWriter, sync_and_close
from yafsdp.data.tokenizer import Tokenizer, chat_format_of, digest_of


class _Rendered(NamedTuple):
    place: str
    text: str
    contents: bytes
    warnings: Sequence[str]


def write_prompts(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    seq_len: int,
    system_prompt: str | None,
    prefix: Path,
    advance: Advance,
) -> Contents:
    """A prompt has no targets, so its `.mask` and `.counts` are zero."""
    contents, rows_digest = Contents(), hashlib.sha256()
    if system_prompt and not tokenizer.has_chat_template:
        raise DataError(
            f"grpo.system_prompt needs a chat template, and the tokenizer of {tokenizer.name} has "
            "none; set it to null, or set data.chat_template to a Jinja file"
        )

    def render(row: Row, columns: Columns) -> _Rendered | None:
        if (asked := question(row, columns, system_prompt)) is None:
            contents.drop(EMPTY, row.place)
            return None
        return _render(row.place, asked, tokenizer, seq_len)

    rendered = filter(None, (render(*each) for each in kept_rows(inputs, advance, contents)))
    # A chat template writes its own BOS.
    start = [] if tokenizer.has_chat_template else tokenizer.start_ids
    with ExitStack() as stack:
        writer = stack.enter_context(closing(TokenWriter(prefix, tokenizer.vocab_size)))
        suffixes = ("mask", "counts", "rows", "ends")
        files = [stack.enter_context(open(f"{prefix}.{suffix}", "wb")) for suffix in suffixes]
        masks, counts, rows, ends = files
        for batch in in_batches(rendered, lambda each: len(each.text) + len(each.contents)):
            encoded = tokenizer.encode_texts([each.text for each in batch])
            for each, tokens in zip(batch, encoded, strict=True):
                if tokens[: len(start)].tolist() != start:
                    tokens = np.concatenate([start, tokens])
                if not len(tokens):
                    contents.drop(EMPTY, each.place)
                    continue
                for reason in dict.fromkeys(each.warnings):
                    contents.warn(reason, each.place)
                contents.count_tokens(tokens, each.place)
                contents.rows += 1
                writer.write(tokens)
                writer.document_hash.update(each.contents)
                writer.end_document()
                rows_digest.update(each.contents)
                masks.write(bytes(len(tokens)))
                counts.write(struct.pack("<i", 0))
                rows.write(json.dumps(each.place).encode() + b"\n" + each.contents)
                ends.write(struct.pack("<q", rows.tell()))
        contents.digest = digest_of([writer.finish(), rows_digest.hexdigest()])
        contents.chain = writer.chain
        for file in files:
            sync_and_close(file)
    return contents


def _render(place: str, asked: Question, tokenizer: Tokenizer, seq_len: int) -> _Rendered:
    text, warnings = asked.text, list(asked.warnings)
    try:
        if tokenizer.has_chat_template or not asked.plain:
            chat, messages = chat_format_of(tokenizer), asked.messages
            if tokenizer.has_chat_template and any("tool_calls" in each for each in messages):
                messages = chat.tools.adapt_messages(messages, warnings)
            tools = asked.tools and chat.tools.adapt_tools(asked.tools)
            text = tokenizer.render(messages, prompt=True, tools=tools)
            warnings += [FORMATTED] * bool(chat.stop_pattern.search(asked.text))
    except DataError as error:
        raise DataError(f"{place}: {error}") from None
    if len(text) > seq_len * MAX_CHARS_PER_TOKEN:
        raise DataError(
            f"{place}: a prompt of {len(text):,} characters leaves no room for an answer in "
            f"data.seq_len ({seq_len:,})"
        )
    # The order of the columns must not change the digest. That within a value may mean something.
    row = {name: asked.row[name] for name in sorted(asked.row)}
    try:  # A table may hold dates, decimals and bytes, which JSON lacks.
        contents = json.dumps([asked.text, row], default=str) + "\n"
    except (TypeError, RecursionError) as error:
        raise DataError(f"{place}: rewards get the row as JSON, and in that {error}") from None
    return _Rendered(place, text_of(text, f"{place}: the row"), contents.encode(), warnings)
