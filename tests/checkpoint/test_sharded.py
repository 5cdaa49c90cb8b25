"""Saving and resuming on real ranks."""

import contextlib
import datetime
import json
import resource
import shutil
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.checkpoint.helpers import Run, alter, contents, logged, names, shorten, values
from yafsdp.checkpoint import Checkpointer, CheckpointError, SaveError, manifest, rank_group
from yafsdp.checkpoint.writer import CheckpointWriter


def opened(folder, keep=None):
    return contextlib.closing(Checkpointer(folder, keep=keep, timeout_s=100))


def train_and_save(folder, mode="full"):
    """Saves steps 2 and 4; returns the state at each, and the losses of steps 5 and 6."""
    run, states = Run(mode=mode), {}
    with opened(folder) as saver:
        for step in (2, 4):
            run.step()
            run.step()
            saver.save(step, run.state, {"next_sample": 8 * step})
            states[step] = run.values()
        return states, [run.step(), run.step()]


def resume(folder, mode="full"):
    run = Run(seed=99, mode=mode)
    with torch.no_grad():
        run.model(torch.zeros(1, 13))  # whatever the engine keeps of the old weights must go
    with opened(folder) as saver, logged() as warnings:
        checkpoint = saver.newest()
    checkpoint.load(run.state)
    checkpoint.restore_random_state()
    return checkpoint.step, checkpoint.meta, run.values(), warnings, [run.step(), run.step()]


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, ranks.run(2, train_and_save, folder)[0][0]


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "checkpoints")


@pytest.mark.parametrize("mode", ["full", "bf16", "hybrid"])
def test_a_resume_on_the_same_ranks_is_bit_identical(ranks, tmp_path, mode):
    before = ranks.run(2, train_and_save, tmp_path, mode)
    after = ranks.run(2, resume, tmp_path, mode)
    for (states, losses), resumed in zip(before, after, strict=True):
        assert resumed == (4, {"next_sample": 32}, states[4], [], losses)
    assert before[0][1] != before[1][1]  # each rank has its own random state


@pytest.mark.parametrize(
    ("size", "mode"), [(1, "full"), (3, "full"), (3, "zero2"), (2, "hybrid"), (2, "offload")]
)
def test_other_ranks_and_modes_get_the_same_weights_and_moments(ranks, saved, size, mode):
    folder, states = saved
    assert any(name.endswith("exp_avg_sq") for name in states[4])
    for step, meta, state, _, _ in ranks.run(size, resume, folder, mode):
        assert (step, meta, state) == (4, {"next_sample": 32}, states[4])


def test_replicas_share_the_writing(ranks, tmp_path):
    ranks.run(2, train_and_save, tmp_path, "hybrid")
    index = json.loads((tmp_path / "step-4/tensors.json").read_text())
    assert all(len(entry["pieces"]) == 1 for entry in index.values())
    moments = [entry for name, entry in index.items() if name.endswith("exp_avg")]
    assert {entry["pieces"][0][0] for entry in moments} == {"__0_0.distcp", "__1_0.distcp"}


def load_with_stock_dcp(path):
    run = Run(seed=99)
    dcp.load(run.state, checkpoint_id=path)
    return run.values()


def test_stock_dcp_reads_the_files(ranks, saved, tmp_path):
    folder, states = saved
    assert ranks.run(3, load_with_stock_dcp, folder / "step-4") == [states[4]] * 3
    dcp_to_torch_save(folder / "step-4", tmp_path / "whole.pt")
    converted = values(torch.load(tmp_path / "whole.pt")["model"])
    assert {f"model.{name}": value for name, value in converted.items()} == {
        name: value for name, value in states[4].items() if name.startswith("model.")
    }


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), shorten, alter])
@pytest.mark.parametrize("file", ["__1_0.distcp", "__0_1.distcp"])
def test_all_ranks_fall_back_from_a_damaged_checkpoint(ranks, saved, copy, damage, file):
    damage(copy / "step-4" / file)
    resumed = ranks.run(3, resume, copy)
    assert [(step, state) for step, _, state, _, _ in resumed] == [(2, saved[1][2])] * 3
    (warning,), *others = [warnings for _, _, _, warnings, _ in resumed]
    assert f"step-4/{file}" in warning
    assert others == [[], []]


def refusal(folder, **options):
    with opened(folder) as saver, pytest.raises(CheckpointError) as caught:
        saver.newest().load(Run(**options).state)
    return str(caught.value)


def test_all_ranks_refuse_when_none_is_whole(ranks, copy):
    alter(copy / "step-4/__1_0.distcp")
    shorten(copy / "step-2/__0_0.distcp")
    before = contents(copy)
    for message in ranks.run(2, refusal, copy):
        assert "step-4/__1_0.distcp" in message and "step-2/__0_0.distcp" in message
    assert contents(copy) == before


@pytest.mark.parametrize(
    ("blocks", "expected"), [(1, ["not in this model", "model.1.gain"]), (3, ["missing", "2.gain"])]
)
def test_another_depth_is_refused_by_name(ranks, saved, blocks, expected):
    for message in ranks.run(2, refusal, saved[0], blocks=blocks):
        assert all(words in message for words in expected)


def files_checked(folder):
    with (
        opened(folder) as saver,
        mock.patch.object(manifest, "checksum", wraps=manifest.checksum) as checksum,
    ):
        saver.newest()
    return [call.args[0].name for call in checksum.call_args_list]


def test_each_data_file_is_verified_by_one_rank(ranks, saved):
    checked = ranks.run(2, files_checked, saved[0])
    for rank, mine in enumerate(checked):
        written = [name for name in names(saved[0] / "step-4") if name.startswith(f"__{rank}_")]
        assert written and sorted(name for name in mine if "distcp" in name) == written


def train_during_a_slow_save(folder):
    run, release, write_data = Run(), threading.Event(), CheckpointWriter.write_data

    def slowly(*args):
        assert release.wait(100)
        return write_data(*args)

    run.step()
    requested = run.values()
    with opened(folder) as saver, mock.patch.object(CheckpointWriter, "write_data", slowly):
        meta = {"at": "the request"}
        saver.save(1, run.state, meta)
        meta["at"] = "later"
        if dist.get_rank() == 0:  # it now waits for rank 1, while both go on training
            release.set()
        for _ in range(3):
            run.step()
        assert not (folder / "step-1").exists()
        dist.barrier()
        release.set()
    assert run.values() != requested
    return requested


def test_a_slow_save_holds_the_state_at_the_request(ranks, tmp_path):
    requested = ranks.run(2, train_during_a_slow_save, tmp_path)[0]
    assert ranks.run(2, resume, tmp_path)[0][:3] == (1, {"at": "the request"}, requested)


def save_while_rank_1_hangs(folder, where):
    """Rank 1 hangs in its storage, where it still has a pulse, or before it comes to save."""
    saver, release = Checkpointer(folder, keep=1, timeout_s=100), threading.Event()
    stuck = dist.get_rank() == 1

    def write_data(*_):
        if stuck:
            release.wait(100)

    if where == "before":
        saver._ranks._group.set_timeout(datetime.timedelta(seconds=0.2))
    message = None
    if not (stuck and where == "before"):
        with (
            mock.patch.object(CheckpointWriter, "write_data", write_data),
            mock.patch.object(rank_group, "STORAGE_TIMEOUT_S", 0),
            pytest.raises(SaveError) as caught,
        ):
            saver.save(1, {"model.x": torch.ones(3)}, {}, blocking=True)
        message = str(caught.value)
    dist.barrier()
    release.set()
    saver.close()
    return message


def test_a_rank_that_hangs_ends_the_wait(ranks, tmp_path):
    for message in ranks.run(2, save_while_rank_1_hangs, tmp_path, "in storage"):
        assert "the storage has kept a rank waiting" in message
    assert "stopped answering" in ranks.run(2, save_while_rank_1_hangs, tmp_path, "before")[0]
    assert not list(tmp_path.glob("step-*"))


def save_with_no_room_on_rank_1(folder):
    run = Run()
    with opened(folder, keep=1) as saver:
        saver.newest().load(run.state)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if dist.get_rank() == 1:  # the kernel then fails a write in the middle of the file
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            saver.save(6, run.state, {})
            with pytest.raises(SaveError) as caught:
                saver.wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        dist.barrier()
        left = names(folder), saver.newest().step
        saver.save(6, run.state, {})
    return str(caught.value), left


def test_a_failed_write_fails_the_save_on_all_ranks_and_loses_nothing(ranks, copy):
    for message, left in ranks.run(2, save_with_no_room_on_rank_1, copy):
        assert "step 6" in message and "__1_0.distcp: File too large (rank 1)" in message
        assert left == (["step-2", "step-4"], 4)
    assert names(copy) == ["step-6"]


def save_to_a_folder_of_its_own(folder):
    with opened(folder / str(dist.get_rank()), keep=1) as saver, pytest.raises(SaveError) as caught:
        saver.save(1, {"model.x": torch.ones(3)}, {}, blocking=True)
    return str(caught.value)


def test_storage_that_is_not_shared_is_named(ranks, tmp_path):
    for message in ranks.run(2, save_to_a_folder_of_its_own, tmp_path):
        assert "storage that all nodes share" in message
    assert not list(tmp_path.rglob("step-*"))
