"""Small corpora, and a real Hugging Face tokenizer that needs no download."""

import functools
import json

from yafsdp.data import IGNORE, DataSpec, parse_sources, prepare
from yafsdp.data.columns import Columns
from yafsdp.data.encode import write_examples
from yafsdp.data.layouts import LAYOUTS
from yafsdp.data.preview import runs
from yafsdp.data.tokenizer import Tokenizer

EOS = 256  # of the byte tokenizer
SPECIALS = ["<s>", "</s>", "<|turn|>", "<|end|>", "<|pause|>"]
WORDS = "the quick brown fox jumps over a lazy dog and then sleeps\n\n 12 34"


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def texts(path, items):
    return write_jsonl(path, [{"text": item} for item in items])


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def corpus_of(tmp_path, sources, objective="pretrain", *, vocab=1000, tokenizer=None, **keys):
    keys = {"seq_len": 8 if objective == "pretrain" else 512, **keys}
    keys.setdefault("cache_dir", tmp_path / ".cache")
    spec = DataSpec(objective=objective, sources=parse_sources(sources), **keys)
    return prepare(spec, vocab, tokenizer=tokenizer)


def documents(corpus):
    return [document for sample in corpus.in_file_order() for document in corpus.read(sample)]


def stream(corpus):
    """All tokens of a held-out pre-training corpus."""
    found = documents(corpus)
    return [token for d in found for token in d.tokens.tolist()] + [int(found[-1].targets[-1])]


def byte_stream(items):
    return [token for item in items for token in [*item.encode(), EOS]]


def marked(corpus, tokenizer):
    """Each fine-tuning document as text, with its targets in [brackets]."""
    for document in documents(corpus):
        used = document.targets[:-1] != IGNORE
        assert (document.targets[:-1][used] == document.tokens[1:][used]).all()
        assert document.targets[-1] == IGNORE
    return [
        "".join(f"[{text}]" if on else text for text, on in runs(document, tokenizer))
        for document in documents(corpus)
    ]


@functools.cache
def _trained():
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=SPECIALS, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([WORDS], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return backend.to_str()


def hf_tokenizer(template=None):
    """Adds a BOS, as Llama's do, and pads with its end token, as SmolLM2's does."""
    import tokenizers
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_trained()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def bpe(template=None):
    hf = hf_tokenizer(template)
    return Tokenizer("bpe", hf.backend_tokenizer, hf.eos_token, template, hf)


def encoded(tmp_path, rows, tokenizer, objective="sft"):
    """Returns each document as stretches of (text, is a target), and the rows' `Contents`."""
    path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
    inputs, prefix = [(path, Columns(LAYOUTS[objective], {}))], tmp_path / "tokens"
    contents = write_examples(inputs, tokenizer, 4096, prefix, lambda count: None)
    if not contents.rows:
        return [], contents
    corpus = corpus_of(tmp_path, path, objective, tokenizer=tokenizer, seq_len=4096)
    return [runs(document, tokenizer) for document in documents(corpus)], contents
