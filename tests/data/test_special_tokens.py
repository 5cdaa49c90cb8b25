import pytest

from tests.data.support import hf_tokenizer
from tests.data.test_chat import template
from yafsdp.data import DataError, load_tokenizer


@pytest.fixture(params=["bytes", "bytes with a template", "folder"])
def load(request, tmp_path):
    (tmp_path / "t.jinja").write_text(template())
    if request.param == "folder":
        hf_tokenizer().save_pretrained(tmp_path / "model")
    name = tmp_path / "model" if request.param == "folder" else "bytes"
    source = None if request.param == "bytes" else tmp_path / "t.jinja"
    return lambda *tokens: load_tokenizer(name, source, tokens)


def identity(tokenizer):
    return tokenizer.vocab_size, tokenizer.digest, tokenizer.vocabulary_digest


def test_new_tokens_get_the_next_ids_and_are_saved(load, tmp_path):
    import transformers

    old = load()
    new, size = load("<plan>", old.eos, "[中]", "<plan>"), old.vocab_size
    assert new.vocab_size == size + 2
    assert new.digest != old.digest and new.vocabulary_digest != old.vocabulary_digest
    text, ids = "a<plan>b[中]", [*old.encode("a"), size, *old.encode("b"), size + 1]
    assert new.encode(text) == ids and new.decode(ids, special=True) == text
    new.save(tmp_path / "saved")
    hf = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert hf.encode(text, add_special_tokens=False) == ids and len(hf) == size + 2
    again = load_tokenizer(tmp_path / "saved", special_tokens=["[中]", "<plan>"])
    assert again.vocabulary_digest == new.vocabulary_digest


def test_tokens_that_exist_change_nothing(load):
    old = load()
    assert identity(load(old.eos, "a")) == identity(old)


@pytest.mark.parametrize(("token", "message"), [(" ", "is blank"), ("é", "name for other text")])
def test_a_token_that_cannot_be_added(token, message):
    with pytest.raises(DataError, match=rf"model\.add_special_tokens: .*{message}"):
        load_tokenizer("bytes", special_tokens=[token])
