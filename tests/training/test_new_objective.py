"""An objective is one file: the recipe, the data, the loop and the planner all follow it."""

import json
import subprocess
import sys

import pytest

from tests.ports import free_port
from tests.training.runs import small_overrides, write_rows

SQUARED_MARGIN = """
from yafsdp.data.layouts import PREFERENCES
from yafsdp.training.objective import Objective, token_losses


class SquaredMargin(Objective):
    layout = PREFERENCES
    has_reference = True

    def sums(self, model, batch):
        margin = (self.reference_losses(model, batch) - token_losses(model, batch)).sum()
        return {"loss": (margin - 3) ** 2, "count": margin.new_full((), batch.samples)}

    def count(self, step):
        return step.samples


OBJECTIVE = SquaredMargin
"""
COMMAND = """
import os, sys
from yafsdp.training import objectives
objectives.__path__.append(sys.argv.pop(1))
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
os.environ.update(MASTER_PORT=sys.argv.pop(1), CUDA_VISIBLE_DEVICES="")
from yafsdp.launch.cli import main
main()
"""


@pytest.mark.slow
def test_a_new_file_gives_an_objective_that_trains_and_plans(tmp_path):
    (folder := tmp_path / "objectives").mkdir()
    (folder / "squared.py").write_text(SQUARED_MARGIN)
    rows = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(6)]
    keys = ["demo", "model.name=tiny", *small_overrides(tmp_path), "train.micro_batch_size=1"]
    keys += [f"data.path={write_rows(tmp_path / 'pairs.jsonl', rows)}"]

    def yafsdp(*words):
        command = [sys.executable, "-Pc", COMMAND, str(folder), str(free_port()), *words]
        return subprocess.check_output(command, text=True)

    yafsdp("train", *keys, "objective=squared")
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    first, *_, last = (json.loads(line)["loss"] for line in lines)
    assert first == 9 > last  # At first the model equals its reference.
    new, dpo = (
        json.loads(yafsdp("plan", *keys, f"objective={name}", "--gpus=2", "--json"))
        for name in ("squared", "dpo")
    )
    assert (new["memory"], new["mfu"]) == (dpo["memory"], dpo["mfu"])
