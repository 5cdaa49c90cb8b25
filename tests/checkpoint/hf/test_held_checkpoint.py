"""An export beside a run that keeps one checkpoint, and deletes the one that is being read."""

import errno
import itertools
import os
import resource
import threading

import pytest
import torch

from tests.checkpoint.helpers import alter, names
from tests.checkpoint.hf.support import assert_same_tensors, weights_in
from yafsdp.checkpoint import Checkpointer, CheckpointError, export, write_model_files
from yafsdp.checkpoint.hf import exporter, held_checkpoint


class Run:
    """Every weight of a checkpoint has the value of its step."""

    def __init__(self, folder, keep=1):
        write_model_files(folder, config={}, save_tokenizer=None)
        self.folder, self._steps = folder, itertools.count(1)
        self._saver = Checkpointer(folder / "checkpoints", keep=keep)
        self.save()

    def save(self, meta=None):
        step = next(self._steps)
        state = {f"model.{name}": value for name, value in weights_of(step).items()}
        self._saver.save(step, state, meta or {}, blocking=True)

    def export(self, out, **options):
        checkpoint = export(self.folder, out, torch.float32, overwrite=True, **options)
        assert checkpoint.path == self.folder / f"checkpoints/step-{checkpoint.step}"
        assert_same_tensors(weights_in(out), weights_of(checkpoint.step))
        assert names(out) == ["config.json", "generation_config.json", "model.safetensors"]
        return checkpoint.step


def weights_of(step):
    return {f"w{number}": torch.full((4, 4), float(step)) for number in range(5)}


def before_first_call(monkeypatch, module, name, action):
    original = getattr(module, name)

    def call(*arguments):
        monkeypatch.setattr(module, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(module, name, call)


@pytest.fixture(params=["out_dir", "checkpoints", "nowhere"])
def links_work_in(request, monkeypatch):
    link = os.link

    def limited(old, new):
        if request.param == "nowhere" or (request.param == "checkpoints" and "partial" in str(new)):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        link(old, new)

    monkeypatch.setattr(os, "link", limited)


@pytest.mark.parametrize(
    ("module", "function", "step"),
    [(held_checkpoint, "_hold", 2), (held_checkpoint, "_verify", 1), (exporter, "write_file", 1)],
)
def test_a_save_at_any_stage(tmp_path, monkeypatch, caplog, links_work_in, module, function, step):
    run = Run(tmp_path / "run")
    before_first_call(monkeypatch, module, function, run.save)
    assert run.export(tmp_path / "out") == step
    assert names(run.folder / "checkpoints") == ["step-2"] and not caplog.text


def test_exports_beside_a_run_that_saves_without_pause(tmp_path):
    run, done = Run(tmp_path / "run"), threading.Event()

    def train():
        while not done.is_set():
            run.save()

    thread = threading.Thread(target=train)
    thread.start()
    try:
        steps = [run.export(tmp_path / "out") for _ in range(25)]
    finally:
        done.set()
        thread.join()
    assert steps == sorted(steps) and steps[-1] > 1


def test_more_files_than_the_soft_limit_are_held_open(tmp_path):
    run = Run(tmp_path / "run")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = len(os.listdir("/proc/self/fd")) + 50
    for number in range(soft):
        (run.folder / f"checkpoints/step-1/file-{number}").touch()
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, limits[1]))
    try:
        with held_checkpoint.held_checkpoint(run.folder / "checkpoints", None, []) as (_, held):
            run.save()
            assert_same_tensors(held.group("model")["w0"].read(), weights_of(1)["w0"])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_damage_is_reported_under_the_files_own_path(tmp_path, caplog):
    run = Run(tmp_path / "run", keep=2)
    run.save()
    alter(damaged := run.folder / "checkpoints/step-2/__0_0.distcp")
    assert run.export(tmp_path / "out") == 1 and str(damaged) in caplog.text
    with pytest.raises(CheckpointError, match=f"{damaged} does not match"):
        run.export(tmp_path / "out", step=2)


def test_the_best_step_has_the_lowest_loss_on_the_latest_held_out_data(tmp_path):
    run = Run(tmp_path / "run", keep=None)
    with pytest.raises(CheckpointError, match=r"checkpoint\.keep_best"):
        run.export(tmp_path / "out", step="best")
    for loss, data in ((0.1, "old"), (0.5, "new"), (0.7, "new")):
        run.save({"eval": {"loss": loss, "data": data}})
    (run.folder / "checkpoints").rename(tmp_path / "elsewhere")  # As under `checkpoint.dir`.
    (run.folder / "checkpoints").symlink_to(tmp_path / "elsewhere")
    assert run.export(tmp_path / "out", step="best") == 3
    with pytest.raises(CheckpointError, match="the run's own files"):
        run.export(tmp_path / "elsewhere/out")
