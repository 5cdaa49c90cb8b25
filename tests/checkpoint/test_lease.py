"""A stopped process stands for a lost machine whose lock the NFS server keeps."""

import contextlib
import signal
import subprocess
import sys

import pytest

from yafsdp.checkpoint import CheckpointError, lock, lock_files, lock_run, storage
from yafsdp.checkpoint.location import locate

HOLDER = """
import sys
from yafsdp.checkpoint import lock_files, lock_run
lock_files.FolderLock.renewal_s = lock_files.BucketLock.renewal_s = 0.05
with lock_run(sys.argv[1]):
    print(flush=True)
    input()
"""


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def place(request, tmp_path, monkeypatch):
    for kind in (lock_files.FolderLock, lock_files.BucketLock):
        monkeypatch.setattr(kind, "renewal_s", 0.2)
    return tmp_path if request.param == "folder" else request.getfixturevalue("s3").url


@contextlib.contextmanager
def held(place):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, place], **pipes) as holder:
        try:
            assert holder.stdout.readline() == b"\n"
            yield holder
        finally:
            holder.kill()


@pytest.mark.alone
def test_a_lost_holders_lock_expires_and_it_ends_if_it_wakes(place, monkeypatch, caplog):
    with held(place) as holder:
        with pytest.raises(CheckpointError, match=f"process {holder.pid} on"), lock_run(place, 0):
            pass
        holder.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(lock, "LEASE_S", 0.6)
        with lock_run(place, wait_s=60):
            assert "took over the lock" in caplog.text
            holder.send_signal(signal.SIGCONT)
            assert holder.wait(60) == 1
            assert b"another job has taken over" in holder.stderr.read()


def test_a_lock_is_free_at_once_after_its_holder_ends_or_dies_here(place, caplog):
    with lock_run(place):
        pass
    with held(place):
        pass
    with lock_run(place, wait_s=0):
        assert not caplog.text


@pytest.mark.alone
def test_a_rank_keeps_the_lock_of_its_stopped_launcher(tmp_path, monkeypatch):
    monkeypatch.setattr(lock_files.FolderLock, "renewal_s", 0.05)
    with held(tmp_path) as launcher, lock.keep_lock_alive(tmp_path):
        launcher.send_signal(signal.SIGSTOP)
        with pytest.raises(CheckpointError, match="in use"), lock_run(tmp_path, 0.3):
            pass


@pytest.mark.slow
def test_a_folders_lock_that_was_copied_into_a_bucket_expires(tmp_path, s3, monkeypatch, caplog):
    with lock_run(tmp_path):
        storage.replace_bytes(locate(s3.url) / ".lock", (tmp_path / ".lock").read_bytes())
    monkeypatch.setattr(lock, "LEASE_S", 0.3)
    with lock_run(s3.url, wait_s=0):
        assert "took over the lock" in caplog.text
