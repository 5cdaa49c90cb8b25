import os
import socket
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from tests.launch.processes import Command
from tests.ports import free_port
from yafsdp.launch.process import compile_cache

VARIABLES = ("TRITON_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR")
NAME = f"yafsdp-{os.getuid()}-{socket.gethostname()}"

RANK = """
import os
from yafsdp.launch.process.launcher import launch
from yafsdp.launch.process.ranks import supervise, under_launcher

def say_folders():
    import triton
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    os.write(1, f"caches: {triton.knobs.cache.dir} {cache_dir()}\\n".encode())

if under_launcher():
    supervise(say_folders)
raise SystemExit(launch("rank", [], nproc=1))
"""


@pytest.fixture
def unset():
    with mock.patch.dict(os.environ):
        for name in (*VARIABLES, "LOCAL_RANK"):
            os.environ.pop(name, None)
        yield


@pytest.fixture
def parents(unset, tmp_path, monkeypatch):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    monkeypatch.setattr(compile_cache, "_parents", lambda: folders)
    return folders


def chosen():
    compile_cache.keep_caches_on_node()
    return [os.environ.get(name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")]


def under(parent, name=NAME):
    return [str(parent / name / "triton"), str(parent / name / "inductor")]


@pytest.mark.parametrize("torchrun", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_triton_and_inductor_take_the_folder_in_a_rank(unset, tmp_path, torchrun):
    (tmp_path / "rank.py").write_text(RANK)
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={free_port()}"]
    argv = [sys.executable, *(launcher if torchrun else []), "rank.py"]
    with Command(argv, tmp_path / "log", TMPDIR=tmp_path) as command:
        assert f"caches: {' '.join(under(tmp_path))}\n" in command.expect(0)
    assert (tmp_path / NAME).stat().st_mode & 0o777 == 0o700


def test_the_command_line_leaves_inductors_folder_open_until_it_is_a_rank(unset):
    code = "from yafsdp.launch import cli; cli.build_app()"
    code += "; from yafsdp.launch.recipe import loading; loading.load_recipe('demo')"
    code += "; import os; assert 'TORCHINDUCTOR_CACHE_DIR' not in os.environ"
    subprocess.run([sys.executable, "-Pc", code], check=True)


def test_nodes_that_share_a_temporary_folder_get_one_each(parents, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7")
    assert chosen() == under(parents[0], f"yafsdp-{os.getuid()}-node-7")


@pytest.mark.parametrize("name", VARIABLES)
def test_the_users_own_folder_stands(parents, name):
    os.environ[name] = "/mine"
    triton, inductor = under(parents[0])
    expected = {
        "TRITON_CACHE_DIR": ["/mine", inductor],
        "TRITON_HOME": [None, inductor],
        "TORCHINDUCTOR_CACHE_DIR": [triton, "/mine"],
    }
    assert chosen() == expected[name]


def open_to_all(path):
    path.mkdir()
    path.chmod(0o777)


@pytest.mark.parametrize(
    "spoil", [open_to_all, Path.touch, lambda path: path.symlink_to(path.parent)]
)
def test_a_name_that_is_not_a_private_folder_is_passed_over(parents, spoil):
    spoil(parents[0] / NAME)
    assert chosen() == under(parents[1])


def test_a_mount_that_cannot_load_libraries_is_passed_over(parents, monkeypatch):
    def statvfs(path):
        return types.SimpleNamespace(f_flag=os.ST_NOEXEC if path.parent == parents[0] else 0)

    monkeypatch.setattr(os, "statvfs", statvfs)
    assert chosen() == under(parents[1])


def test_another_users_folders_are_not_used_and_the_user_is_told(parents, monkeypatch):
    someone_else = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: someone_else)
    with mock.patch.object(compile_cache.logger, "warning") as warning:
        assert chosen() == [None, None]
    warning.assert_called_once()
    assert "TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR" in warning.call_args.args
