"""A run folder from the first release. Every later one must resume and export it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.training.runs import metrics, saved, train
from yafsdp.checkpoint import export
from yafsdp.launch.recipe.loading import load_recipe

FIXTURE = Path(__file__).parent / "run-v1"


@pytest.fixture
def recipe(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "moved")
    places = [f"output_dir={folder / 'run'}", f"data.path={folder / 'corpus.txt'}"]
    return load_recipe(folder / "run/resolved-recipe.yaml", places)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_it_resumes_into_the_unbroken_run(ranks, recipe, size):
    before = metrics(recipe)
    code, output = train(ranks, size, recipe)
    assert code == 0 and "resuming from step 6" in output
    rows = metrics(recipe)
    assert rows[:6] == before
    unbroken = map(json.loads, (FIXTURE / "unbroken.jsonl").read_text().splitlines())
    for row, expected in zip(rows, unbroken, strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_it_exports(recipe, tmp_path):
    export(recipe.output_dir, tmp_path / "out", torch.float32)
    weights = {f"model.{k}": v for k, v in load_file(tmp_path / "out/model.safetensors").items()}
    stored = {name: value for name, value in saved(recipe).items() if name.startswith("model.")}
    torch.testing.assert_close(weights, stored, rtol=0, atol=0)
    assert (tmp_path / "out/tokenizer.json").is_file()
