"""Each template here imitates a quirk of one family of published models."""

import random

import pytest

from tests.data.support import (
    WORDS,
    bpe,
    chat,
    corpus_of,
    documents,
    hf_tokenizer,
    marked,
    stream,
    texts,
    write_jsonl,
)
from yafsdp.data import IGNORE, DataError, encode, load_tokenizer

ASK = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"


def template(content="{{ m.content }}", before="", end="<|end|>", after=ASK):
    turn = "<|turn|>{{ m.role + '\n' }}" + content + end + "{{ '\n' }}"
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + after


def turns(first, second):
    return (
        f"<|turn|>user\nq<|end|>\n<|turn|>assistant\n{first}\n"
        f"<|turn|>user\nr<|end|>\n<|turn|>assistant\n{second}\n"
    )


USUAL = turns("[a<|end|>]", "[b<|end|>]")
CASES = {
    "default system turn": (template(before="<|turn|>system\ns<|end|>\n"), "a", "b",
        f"<|turn|>system\ns<|end|>\n{USUAL}"),
    "BOS and trimming": (template("{{ m.content | trim }}", "{{ bos_token }}"), " a\n", "\nb ",
        f"<s>{USUAL}"),
    "answers that quote the prompt": (template(), "q", "r", turns("[q<|end|>]", "[r<|end|>]")),
    "answers saved with their end": (template(), "a<|end|>", "b</s>", USUAL),
    "thoughts cut from earlier turns": (
        template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}"),
        "hm</think>a", "so</think>b", turns("[a<|end|>]", "[so</think>b<|end|>]")),
    "empty thought added to the last turn": (
        template("{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
        "a", "b", turns("[a<|end|>]", "[<think></think>b<|end|>]")),
    "a prompt that no answer starts with": (template(after=ASK.replace("\n", "\n<think>")),
        "a", "b", USUAL),
    "EOS after the last turn": (
        template(after=ASK.replace("{% endif", "{% else %}</s>{% endif")),
        "a", "b", f"{USUAL}</s>"),
    "a prompt whether asked for or not": (template(after="{{ '<|turn|>assistant\n' }}"), "a", "b",
        f"{USUAL}<|turn|>assistant\n"),
    "another end for earlier answers": (
        template(end="{{ '<|pause|>' if m.role == 'assistant' and not loop.last else '<|end|>' }}"),
        "a", "b", turns("[a<|pause|>]", "[b<|end|>]")),
    "a space before the end, and no header": (
        "{% for m in messages %}{{ '<s>(' + m.content + ')' if m.role == 'user' "
        "else ' ' + m.content + ' </s>' }}{% endfor %}",
        "a", "b", "<s>(q)[ a </s>]<s>(r)[ b </s>]"),
    "no end token": (
        "{% for m in messages %}{{ m.role + ':' + m.content + '\n' }}{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}",
        "a", "b", "user:q\nassistant:[a\n]user:r\nassistant:[b\n</s>]"),
}  # fmt: skip


def sft(tmp_path, rows, tokenizer, objective="sft"):
    return corpus_of(
        tmp_path, write_jsonl(tmp_path / "a.jsonl", rows), objective, tokenizer=tokenizer
    )


@pytest.mark.parametrize("habit", CASES)
def test_only_answers_and_their_end_are_targets(tmp_path, habit):
    source, first, second, expected = CASES[habit]
    tokenizer = bpe(source)
    corpus = sft(tmp_path, [{"messages": chat("q", first, "r", second)}], tokenizer)
    assert marked(corpus, tokenizer) == [expected]


def test_tool_calls_are_targets_and_their_results_are_not(tmp_path):
    calls = "{{ m.content }}{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}"
    tokenizer = bpe(template(calls, before="{{ tools[0].name if tools }}"))
    middle = [{"role": "assistant", "tool_calls": [{"x": 1}]}, {"role": "tool", "content": "2"}]
    row = {"messages": [*chat("q"), *middle, chat("q", "a")[1]], "tools": [{"name": "f"}]}
    assert marked(sft(tmp_path, [row], tokenizer), tokenizer) == [
        "f" + turns('[{"x": 1}<|end|>]', "[a<|end|>]").replace("user\nr", "tool\n2")
    ]


def check_against_transformers(corpus, conversations, hf):
    for document, messages in zip(documents(corpus), conversations, strict=True):
        ids = hf.apply_chat_template(messages, return_dict=False)
        labels = [IGNORE] * len(ids)
        for turn in range(1, len(messages), 2):
            ask = hf.apply_chat_template(
                messages[:turn], add_generation_prompt=True, return_dict=False
            )
            end = len(hf.apply_chat_template(messages[: turn + 1], return_dict=False)) - 1
            labels[len(ask) : end] = ids[len(ask) : end]
        assert document.tokens.tolist() == ids
        assert document.targets.tolist() == [*labels[1:], IGNORE]


def random_conversations():
    rng, words = random.Random(0), [*WORDS.split(), "é", "😀", "assistant"]
    return [
        chat(*(" ".join(rng.choices(words, k=rng.randint(1, 9))) for _ in range(rng.randint(2, 7))))
        for _ in range(30)
    ]


def test_tokens_equal_transformers_when_the_pad_token_is_the_end_token(tmp_path):
    hf = hf_tokenizer(template(before="{{ bos_token }}", end="</s>"))
    hf.backend_tokenizer.enable_truncation(4)  # as some published tokenizer.json files have it
    hf.backend_tokenizer.enable_padding(length=300, pad_id=hf.pad_token_id)
    hf.save_pretrained(tmp_path / "model")
    conversations = random_conversations()
    rows = [{"messages": messages} for messages in conversations]
    corpus = sft(tmp_path, rows, load_tokenizer(tmp_path / "model"))
    check_against_transformers(corpus, conversations, hf)


@pytest.mark.slow
def test_smollm2(tmp_path):
    import transformers

    name, conversations = "HuggingFaceTB/SmolLM2-135M-Instruct", random_conversations()
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages} for messages in conversations])
    corpus = corpus_of(tmp_path, path, "sft", vocab=49152, tokenizer=load_tokenizer(name))
    hf = transformers.AutoTokenizer.from_pretrained(name)
    check_against_transformers(corpus, conversations, hf)


def test_without_a_template_texts_are_joined_and_chats_refused(tmp_path):
    tokenizer = bpe()
    rows = [{"prompt": "2+2=", "completion": "4"}, {"prompt": "<s>the", "completion": " fox</s>"}]
    corpus = sft(tmp_path, rows, tokenizer)
    assert marked(corpus, tokenizer) == ["<s>2+2=[4</s>]", "<s>the[ fox</s>]"]
    assert "no chat template" in corpus.summary()[-1]
    pairs = sft(tmp_path, [{"prompt": "1=", "chosen": "1", "rejected": "2"}], tokenizer, "dpo")
    assert marked(pairs, tokenizer) == ["<s>1=[1</s>]", "<s>1=[2</s>]"]
    with pytest.raises(DataError, match=r"no chat template\. Set data\.chat_template"):
        sft(tmp_path, [{"messages": chat("q", "a")}], tokenizer)


def test_a_template_that_refuses_a_row_names_its_line(tmp_path):
    tokenizer = bpe(
        template("{{ raise_exception('no system') if m.role == 'system' else m.content }}")
    )
    rows = [{"messages": chat("q", "a")}, {"messages": chat("q", "a", system="s")}]
    with pytest.raises(DataError, match=r"line 2: the chat template of bpe fails: no system"):
        sft(tmp_path, rows, tokenizer)


def test_a_template_file_replaces_the_tokenizers_own(tmp_path):
    hf_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf" + template().replace("\n", "\r\n").encode())
    load_tokenizer(tmp_path / "base", tmp_path / "t.jinja").save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    prompt = saved.decode(saved.prompt_ids("q", chat=True), special=True)
    assert prompt == "<|turn|>user\nq<|end|>\n<|turn|>assistant\n"
    assert saved.decode(saved.stop_ids, special=True) == "</s><|end|>"
    assert saved.decode(saved.prompt_ids("q", chat=False), special=True) == "<s>q"


def test_documents_get_one_bos_and_one_eos_however_they_are_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "_PIECE_CHARS", 16)
    monkeypatch.setattr(encode, "_BATCH_CHARS", 100)
    hf, items = hf_tokenizer(), [WORDS * 9, "a dog", WORDS]
    path = texts(tmp_path / "a.jsonl", [*items[:2], " ", f"<s>{items[2]}</s>"])
    corpus = corpus_of(tmp_path, path, tokenizer=bpe(), held_out=True)
    assert stream(corpus) == [i for item in items for i in [*hf.encode(item), hf.eos_token_id]]
    assert (corpus.stats["rows"], corpus.stats["dropped"]) == (3, 1)


def test_the_saved_byte_tokenizer_is_the_same_in_transformers(tmp_path):
    import transformers

    ours, text = load_tokenizer("bytes"), "".join(map(chr, range(300))) + " 中 . 😀"
    ours.save(tmp_path / "chat")
    ours.save(tmp_path / "base", chat=False)
    hf = transformers.AutoTokenizer.from_pretrained(tmp_path / "chat")
    assert hf.encode(text) == ours.encode(text) == list(text.encode())
    assert hf.decode(ours.encode(text)) == ours.decode(ours.encode(text)) == text
    assert hf.eos_token_id == ours.eos_id == 256
    messages = chat("q", "a", "r", system="s")
    expected = hf.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ours.encode(ours.render(messages, prompt=True)) == expected
    base = load_tokenizer(tmp_path / "base")
    assert not base.has_chat_template and base.vocabulary_digest == ours.vocabulary_digest


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(DataError, match="no such folder"):
        load_tokenizer(tmp_path / "none")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(DataError, match=r"data\.tokenizer takes a Hugging Face folder"):
        load_tokenizer(tmp_path)
