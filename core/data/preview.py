"""Decodes a sample for `yafsdp inspect`, with its targets marked."""

import itertools
import re

import numpy as np

from yafsdp.data.corpus import IGNORE, Document
from yafsdp.data.tokenizer import Tokenizer

_MAX_SHOWN_CHARS = 2000
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would act on these.


def runs(document: Document, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """Splits a document's text into stretches, and says of each whether it is a target."""
    is_target = np.append(False, document.targets[:-1] != IGNORE)
    edges = [0, *(np.flatnonzero(np.diff(is_target)) + 1).tolist(), len(is_target)]
    # Decoders drop a space at the start, so decode once and cut the result.
    text = tokenizer.decode(document.tokens, special=True)
    cuts = [len(tokenizer.decode(document.tokens[:edge], special=True)) for edge in edges]
    return [
        (printable(text[start:end]), bool(is_target[edge]))
        for edge, (start, end) in zip(edges, itertools.pairwise(cuts), strict=False)
    ]


def printable(text: str) -> str:
    """Escapes control characters, and leaves out the middle of a long text."""
    if (extra := len(text) - _MAX_SHOWN_CHARS) > 0:
        half = _MAX_SHOWN_CHARS // 2
        text = f"{text[:half]} [... {extra:,} characters not shown ...] {text[-half:]}"
    return _CONTROLS.sub(lambda match: repr(match.group())[1:-1], text)
