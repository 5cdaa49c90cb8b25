"""Whole runs whose checkpoints are in a bucket, and whose `output_dir` is lost between starts."""

import contextlib
import json
import os
import shutil
import threading

import numpy as np
import pytest
import torch

from tests.launch.cli.test_train import logged
from tests.launch.processes import YAFSDP, Command, wait_for
from tests.launch.run.test_start import filled, group
from tests.ports import free_port
from tests.training.runs import TEXT, column, saved, small_overrides, small_recipe, train
from tests.training.test_tracking import only_run
from yafsdp import checkpoint
from yafsdp.checkpoint.location import locate
from yafsdp.checkpoint.manifest import step_folders
from yafsdp.data.token_files import TokenWriter
from yafsdp.errors import UsageError
from yafsdp.launch.recipe.specs import model_spec
from yafsdp.launch.run.bucket_copy import DumpUploader
from yafsdp.launch.run.job import prepare_job
from yafsdp.launch.run.run_folder import owned
from yafsdp.training import tracking

pytestmark = pytest.mark.slow


def _set_variables(values):
    for name, value in values.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


@pytest.fixture
def bucket(s3, ranks):
    """The setting for a run in a new bucket, which the long-lived ranks reach too."""
    for size in (2, 3):
        ranks.run(size, _set_variables, s3.env)
    yield f"checkpoint.dir={s3.url}/run"
    for size in (2, 3):
        ranks.run(size, _set_variables, dict.fromkeys(s3.env))


def steps(s3):
    return sorted(step_folders(locate(f"{s3.url}/run")))


def assert_losses(run_dir, whole):
    torch.testing.assert_close(logged(run_dir), logged(whole), atol=1e-5, rtol=1e-4)


def test_two_nodes_killed_in_a_save_resume_on_three_ranks_from_the_bucket_alone(
    ranks, tmp_path, s3, bucket
):
    (tmp_path / "tokens").mkdir()
    with contextlib.closing(TokenWriter(tmp_path / "tokens/text", 256)) as writer:
        writer.write(np.frombuffer(TEXT.encode(), np.uint8))
        writer.end_document()
        writer.finish()
    keys = [f"data.path={tmp_path / 'tokens/text.bin'}", "checkpoint.every=2"]
    train(ranks, 2, small_recipe(tmp_path, *keys, name="whole"))
    held = threading.Event()

    def hold_the_commit(request):
        if request.method == "PUT" and request.key == "run/step-4/manifest.json":
            held.set()
            return 503

    s3.fault, port = hold_the_commit, free_port()
    with contextlib.ExitStack() as stack:
        nodes = []
        for index in range(2):
            settings = [
                "model.name=tiny",
                *small_overrides(tmp_path, f"node{index}"),
                *keys,
                bucket,
            ]
            place = {"PET_NNODES": 2, "PET_NODE_RANK": index, "PET_MASTER_PORT": port}
            place |= {"PET_MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
            argv = [*YAFSDP, "train", "demo", *settings, "--nproc", 1]
            nodes.append(stack.enter_context(Command(argv, tmp_path / f"{index}.log", **place)))
        wait_for(lambda: held.is_set() or any(n.process.poll() for n in nodes), "the second save")
        assert held.is_set(), [node.output for node in nodes]
    s3.fault = lambda _: None
    assert steps(s3) == [2] and s3.fs.exists(f"{s3.url}/run/step-4/__1_0.distcp")
    assert "saved step 2: " in nodes[0].output and len(os.listdir(tmp_path / "tokens")) == 2

    code, output = train(ranks, 3, small_recipe(tmp_path, *keys, bucket, name="empty"))
    assert code == 0 and "resuming from step 2" in output and steps(s3) == [2, 4, 6]
    assert_losses(tmp_path / "empty", tmp_path / "whole")
    checkpoint.export(f"{s3.url}/run", tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists()


def test_going_back_phases_and_the_best_step_need_no_output_dir(ranks, tmp_path, s3, bucket):
    (tmp_path / "other.txt").write_text(TEXT.upper())
    common = f"data.eval_path={tmp_path / 'corpus.txt'}", "checkpoint={every: 2, keep: 2}"
    other = tmp_path / "other.txt"
    later = f"data={{path: {other}, eval_path: {other}, phase: 2}}", "train.steps=8"
    for keys in (
        ["train.steps=4"],
        ["train.steps=4", "checkpoint.resume_from=2", "optim.lr=2e-2"],
        later,
    ):
        keys = [*common, "checkpoint.keep_best=true", *keys]
        whole = small_recipe(tmp_path, *keys, name="whole")
        recipe = small_recipe(tmp_path, *keys, bucket)
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        assert train(ranks, 2, recipe)[0] == train(ranks, 2, whole)[0] == 0
    assert logged(tmp_path / "run") == logged(tmp_path / "whole")
    # Step 4 stays as the best on the first held-out data.
    assert steps(s3) == sorted(step_folders(tmp_path / "whole/checkpoints")) == [4, 6, 8]

    shutil.rmtree(tmp_path / "run")
    with owned(prepare_job(recipe, 2), 2):  # A finished run gets its files back too.
        assert column(recipe, "step") == list(range(1, 9))
    for keys in ([], [f"checkpoint.dir={s3.url}/other"]):
        with pytest.raises(UsageError, match=f"checkpoints went to {s3.url}/run"):
            prepare_job(small_recipe(tmp_path, *keys), 2)
    with pytest.raises(UsageError, match="own"):
        prepare_job(
            small_recipe(tmp_path, bucket, "model.name=null", f"model.path={s3.url}/run"), 2
        )

    for last in (1, 2):
        keys = "model.name=null", f"model.path={s3.url}/run", f"train.steps={last}"
        tuned = small_recipe(tmp_path, *keys, name="tuned")
        assert train(ranks, 2, tuned)[0] == 0
    expected = group(saved(whole), "model.")
    torch.testing.assert_close(filled(tuned).hf_parameters(), expected, rtol=0, atol=0)


def test_the_mlflow_run_goes_on(ranks, tmp_path, s3, bucket, monkeypatch):
    for name, value in tracking.MLFLOW_DEFAULTS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path / 'server.db'}"
    for last in (2, 4):
        keys = bucket, f"train.steps={last}", f"tracking={{enabled: true, uri: '{uri}'}}"
        assert train(ranks, 2, small_recipe(tmp_path, *keys, name=f"to-{last}"))[0] == 0
    _, history = only_run(uri)
    assert history("loss") == logged(tmp_path / "to-4") and len(history("loss")) == 4


def test_files_that_are_not_from_a_run_are_left_alone(tmp_path, s3):
    s3.fs.pipe(f"{s3.url}/model/weights.bin", b"precious")
    job = prepare_job(small_recipe(tmp_path, f"checkpoint.dir={s3.url}"), 1)
    with pytest.raises(UsageError, match="model is not from a run"), owned(job, 1):
        pass
    assert s3.keys() == ["model/weights.bin"]


def test_a_finished_run_moves_to_a_bucket_and_spoils_nothing_there(ranks, tmp_path, s3):
    run = tmp_path / "run"
    train(ranks, 2, small_recipe(tmp_path, "train.steps=2"))
    (run / ".lock").unlink()
    s3.fs.put(str(run), f"{s3.url}/copy", recursive=True)
    for prefix in ("used", "free"):
        s3.fs.put(str(run / "checkpoints/step-2"), f"{s3.url}/{prefix}/step-2", recursive=True)
    s3.fs.pipe(f"{s3.url}/used/model/config.json", b"precious")
    shutil.rmtree(run / "checkpoints")

    def start(prefix, name="run"):
        keys = "train.steps=2", f"checkpoint.dir={s3.url}/{prefix}"
        with owned(prepare_job(small_recipe(tmp_path, *keys, name=name), 2), 2):
            pass

    before = s3.keys()
    with pytest.raises(UsageError, match="copy of an output_dir"):
        start("copy", name="empty")
    with pytest.raises(UsageError, match="model is not from a run"):
        start("used")
    assert s3.keys() == before

    s3.fault = lambda r: 503 if (r.method, r.key) == ("PUT", "free/resolved-recipe.yaml") else None
    with pytest.raises(checkpoint.SaveError):
        start("free")
    s3.fault = lambda _: None
    (run / "model/.partial-of-a-peer").touch()
    start("free")
    assert ".partial" not in "".join(s3.keys())
    start("free", name="empty")
    assert logged(tmp_path / "empty") == logged(run)
    assert checkpoint.export(f"{s3.url}/free", tmp_path / "out").step == 2


def test_a_config_that_only_the_first_release_took_resumes_from_the_bucket_alone(tmp_path, s3):
    keys = f"checkpoint.dir={s3.url}", "model.config.attn_implementation=eager"
    with pytest.raises(UsageError, match="has no effect"):
        model_spec(small_recipe(tmp_path, *keys))
    started = model_spec(small_recipe(tmp_path)).hf_config | {"attn_implementation": "eager"}
    s3.fs.pipe(f"{s3.url}/model/config.json", json.dumps(started).encode())
    s3.fs.pipe(f"{s3.url}/step-2/manifest.json", b"{}")
    assert model_spec(small_recipe(tmp_path, *keys)).hf_config == started


def test_a_node_uploads_its_own_dumps_once_and_outlasts_the_bucket(tmp_path, s3, caplog):
    dumps = tmp_path / "run/flight-recorder"
    dumps.mkdir(parents=True)
    for name in ("stacks_1.txt", "stacks_2.txt", "gloo_2"):
        (dumps / name).write_text(json.dumps(name))
    uploader = DumpUploader(small_recipe(tmp_path, f"checkpoint.dir={s3.url}"), range(2, 4))
    s3.fault = lambda _: 503
    uploader.upload_new()
    assert "was not copied" in caplog.text
    s3.fault = lambda _: None
    uploader.upload_new()
    assert s3.keys() == ["flight-recorder/gloo_2", "flight-recorder/stacks_2.txt"]
    s3.requests.clear()
    uploader.upload_new()
    assert not s3.requests
