"""An export has the files that came with its source, unless the run has made them stale."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.checkpoint.helpers import contents, names
from tests.checkpoint.hf.support import assert_same_tensors, save_run, weights_in
from tests.data.support import bpe
from yafsdp import data
from yafsdp.checkpoint import export
from yafsdp.checkpoint.hf import companion_files

WEIGHTS = {"weight": torch.arange(4.0)}
CONFIG = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}}
TEMPLATE = "{{ messages[0].content }}"
COMPANIONS = {
    ".gitattributes": "*.safetensors filter=lfs",
    "LICENSE": "free",
    "README.md": "# A model",
    "chat_template.json": json.dumps({"chat_template": TEMPLATE}),
    "config.json": json.dumps(CONFIG),
    "figures/plot.svg": "<svg/>",
    "generation_config.json": '{"eos_token_id": [2], "top_p": 0.9}',
    "modeling_own.py": "raise SystemExit('this is copied, and never run')",
    "preprocessor_config.json": '{"size": 8}',
    "processor_config.json": '{"image_seq_length": 4}',
    "special_tokens_map.json": "{}",
    "tokenizer.model": "pieces",
}
OTHERS = [
    ".cache/download.lock",
    "consolidated.safetensors",
    "flax_model.msgpack",
    "model-q4.GGUF",
    "model.ckpt.data-00000-of-00001",
    "model.safetensors.index.json",
    "onnx/config.json",
    "onnx/model.onnx",
    "optimizer.pt",
    "original/consolidated.00.pth",
    "original/params.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "tf_model.h5",
]


def files_in(folder):
    found = {str(path.relative_to(folder)): text for path, text in contents(folder).items()}
    return {name: text for name, text in found.items() if name != "model.safetensors"}


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    tokenizer = data.load_tokenizer("bytes")
    tokenizer.save(folder, chat=False)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    files = {"tokenizer_config.json": json.dumps(settings | {"chat_template": TEMPLATE})}
    for name, text in (files | COMPANIONS | dict.fromkeys(OTHERS, "other")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    save_file(WEIGHTS, folder / "model.safetensors")
    # The hub's cache holds links to read-only files.
    (folder / "LICENSE").rename(tmp_path / "blob").chmod(0o444)
    (folder / "LICENSE").symlink_to("../blob")
    return folder


def exported(source, tokenizer, run=None, **options):
    run, out = run or source.parent / "run", source.parent / "out"
    save_run(run, CONFIG, WEIGHTS, source=source, save_tokenizer=tokenizer.save, eos_ids=[2])
    export(run, out, **options)
    return out


def companions(source):
    return {name: text for name, text in files_in(source).items() if name not in OTHERS}


def test_they_come_back_byte_for_byte_without_other_weights(source, caplog):
    expected = companions(source)
    out = exported(source, data.load_tokenizer(source), run=source / "runs/first")
    assert files_in(out) == expected
    assert not (out / "LICENSE").is_symlink() and not caplog.text


def test_added_tokens_and_another_template_replace_the_sources(source, tmp_path):
    (tmp_path / "mine.jinja").write_text("mine")
    out = exported(source, data.load_tokenizer(source, tmp_path / "mine.jinja", ["<|new|>"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == "mine" and len(tokenizer.encode("<|new|>")) == 1
    stale = {"chat_template.json", "special_tokens_map.json"}
    assert files_in(out).keys() == companions(source).keys() - stale | {"chat_template.jinja"}


def test_another_tokenizer_leaves_nothing_of_the_sources_or_an_earlier_exports(source, caplog):
    exported(source, data.load_tokenizer(source), run=source.parent / "first")
    other = bpe()
    out = exported(source, other, overwrite=True)
    assert not {"tokenizer.model", "chat_template.json", "special_tokens_map.json"} & {*names(out)}
    assert data.load_tokenizer(out).vocabulary_digest == other.vocabulary_digest
    assert (out / "preprocessor_config.json").exists() and "the run's tokenizer" in caplog.text


def test_a_dtype_reaches_every_part_of_the_config(source):
    out = exported(source, data.load_tokenizer(source), dtype=torch.float16)
    config = json.loads((out / "config.json").read_text())
    assert config == {"torch_dtype": "float16", "text_config": {"dtype": "float16"}}


def test_a_file_that_is_too_large_is_named(source, monkeypatch, caplog):
    monkeypatch.setattr(companion_files, "MAX_BYTES", 2**20)
    (source / "train.jsonl").write_bytes(bytes(2**20 + 1))
    assert "train.jsonl" not in names(exported(source, data.load_tokenizer(source)))
    assert "train.jsonl is over 1 MiB" in caplog.text


def test_a_released_lora_runs_model_folder_serves_as_a_source(tmp_path):
    earlier = tmp_path / "earlier/model"
    shutil.copytree(Path(__file__).parent.parent / "lora-dpo-v1/run/model", earlier)
    config = json.loads((earlier / "config.json").read_text())
    export(save_run(tmp_path / "run", config, WEIGHTS, source=earlier), tmp_path / "out")
    expected = files_in(earlier)
    del expected["adapter_config.json"]
    assert files_in(tmp_path / "out") == expected
    assert_same_tensors(weights_in(tmp_path / "out"), {"weight": WEIGHTS["weight"].bfloat16()})
