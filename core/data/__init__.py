"""Reading, tokenizing, packing and ordering of training data.

Importing this package loads only numpy. Every heavier library is imported on use.
"""

from yafsdp.data.cache import prepare
from yafsdp.data.corpus import IGNORE, Corpus, Document
from yafsdp.data.errors import DataError
from yafsdp.data.loader import Batch, Loader, Step, eval_batches, pack
from yafsdp.data.spec import DataSpec, Source, parse_sources
from yafsdp.data.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "IGNORE",
    "Batch",
    "Corpus",
    "DataError",
    "DataSpec",
    "Document",
    "Loader",
    "Source",
    "Step",
    "Tokenizer",
    "eval_batches",
    "load_tokenizer",
    "pack",
    "parse_sources",
    "prepare",
]
