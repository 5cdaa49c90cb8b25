"""Measures how long a save stalls training, and the memory that import and export take.

python tools/checkpoint_bench.py [--nproc 3] [--layers 12] [--hidden 1024] [--json FILE]
"""

import argparse
import contextlib
import json
import os
import platform
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, ones

import yafsdp
from yafsdp import models
from yafsdp.checkpoint import (
    Checkpointer,
    export,
    import_weights,
    training_state,
    write_model_files,
)
from yafsdp.launch.process.launcher import launch
from yafsdp.launch.process.ranks import run_rank, under_launcher


def private_bytes() -> int:
    """Resident memory that no file backs, which the kernel cannot take back."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * sum(int(fields[key].split()[0]) for key in ("RssAnon", "RssShmem"))


@contextlib.contextmanager
def peak_growth() -> Iterator[list[int]]:
    """Yields a list whose one entry ends as the most private memory that the block added."""
    start, peak, done = private_bytes(), [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            peak[0] = max(peak[0], private_bytes() - start)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()
        peak[0] = max(peak[0], private_bytes() - start)


def model_spec(options: argparse.Namespace) -> models.ModelSpec:
    return models.preset(
        "llama-27m",
        hidden_size=options.hidden,
        intermediate_size=options.hidden * 11 // 4,
        num_hidden_layers=options.layers,
    )


def publish(spec: models.ModelSpec, folder: Path) -> None:
    """A Hugging Face folder of fp32 weights."""
    shapes = models.build(spec).hf_parameters()
    folder.mkdir()
    weights = {name: torch.empty(t.shape).uniform_(-0.02, 0.02) for name, t in shapes.items()}
    save_file(weights, folder / "model.safetensors")


def sharded_model(spec: models.ModelSpec, device: torch.device) -> models.CausalLM:
    model, mesh = models.build(spec), init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*model.units(), model]:
        yafsdp.fully_shard(module, mesh=mesh)
    return model.to_empty(device=device)


def worst(value: float) -> float:
    values = torch.tensor(float(value), dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def timed(work: Callable[[], object], device: torch.device) -> float:
    """Seconds until the slowest rank, and its device, could go on."""
    worst(0)
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return worst(time.perf_counter() - start)


def as_dtensor(tensor: torch.Tensor) -> torch.Tensor:
    """A stand-in of this shape, sharded as FSDP2 would, which is what `dcp.async_save` expects."""
    if not isinstance(tensor, DTensor):
        return tensor
    return ones(tensor.shape, device_mesh=tensor.device_mesh, placements=[Shard(0)])


def time_saves(
    model: models.CausalLM, run: Path, device: torch.device, options: argparse.Namespace
) -> dict[str, Any]:
    """Interleaves the ways to save. `*_lost_s` adds what the writing takes from the next steps."""
    optimizer = yafsdp.AdamW(model.parameters(), lr=1e-5)
    state = training_state(model.hf_parameters(), optimizer)
    tokens = torch.arange(options.tokens, device=device)
    bounds = torch.tensor([0, options.tokens], dtype=torch.int32, device=device)
    saver = Checkpointer(run / "checkpoints", keep=1)
    group = dist.new_group(backend="gloo")  # DCP's thread must not use the group that trains.
    dtensors = {name: as_dtensor(tensor) for name, tensor in state.items()}
    pending: list[Any] = []

    def start_async_save() -> None:
        pending.append(dcp.async_save(dtensors, checkpoint_id=run / "stock", process_group=group))

    def remove_stock() -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(run / "stock")

    def train() -> None:
        for _ in range(options.steps):
            model(tokens, tokens, bounds, options.tokens, tokens).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def one_round(step: int) -> dict[str, float]:
        times = {"train_s": timed(train, device)}
        times["background_s"] = timed(lambda: saver.save(step, state, {}), device)
        beside = timed(train, device) + timed(saver.wait, device)
        times["background_lost_s"] = times["background_s"] + beside - times["train_s"]
        times["blocking_s"] = timed(lambda: saver.save(step + 1, state, {}, blocking=True), device)
        times["stock_dcp_s"] = timed(lambda: dcp.save(state, checkpoint_id=run / "stock"), device)
        remove_stock()
        times["stock_async_s"] = timed(start_async_save, device)
        beside = timed(train, device) + timed(lambda: pending.pop().result(), device)
        times["stock_async_lost_s"] = times["stock_async_s"] + beside - times["train_s"]
        remove_stock()
        return times

    first, *rounds = (one_round(2 * number) for number in range(options.rounds + 1))
    saver.close()
    medians = {key: statistics.median(times[key] for times in rounds) for key in first}
    return {**medians, "first_background_s": first["background_s"], "rounds": rounds}


def measure_on_ranks(options: argparse.Namespace, device: torch.device) -> None:
    spec, source, run = model_spec(options), options.folder / "source", options.folder / "run"
    # A first model triggers torch's lazy imports, which must not count as the import's memory.
    sharded_model(models.preset("tiny"), device).init_weights(0)
    with peak_growth() as peak:
        model = sharded_model(spec, device)
        import_weights(model.hf_parameters(), source)
    results = {"import_peak_bytes": int(worst(peak[0])), "device": device.type}
    results |= time_saves(model, run, device, options)
    if dist.get_rank() == 0:
        write_model_files(run, config=spec.hf_config, save_tokenizer=None, source=source)
        (options.folder / "ranks.json").write_text(json.dumps(results))


def measure(options: argparse.Namespace, arguments: list[str], folder: Path) -> dict[str, Any]:
    spec = model_spec(options)
    publish(spec, folder / "source")
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [*filter(None, sys.path), str(Path(__file__).parent)]
    )
    if code := launch(Path(__file__).stem, [*arguments, f"--folder={folder}"], nproc=options.nproc):
        sys.exit(code)
    with peak_growth() as peak:
        export(folder / "run", folder / "export")
    units = [sum(p.nbytes for p in unit.parameters()) for unit in models.build(spec).units()]
    return {
        "torch": torch.__version__,
        "machine": f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "nproc": options.nproc,
        "model_bytes": 4 * spec.parameters,
        "shard_bytes": 4 * spec.parameters // options.nproc,
        "unit_bytes": max(units),
        "export_peak_bytes": peak[0],
        **json.loads((folder / "ranks.json").read_text()),
    }


def report(results: dict[str, Any]) -> None:
    print(f"torch {results['torch']}, {results['nproc']} {results['device']} ranks", end=", ")
    print(results["machine"])
    for key in ("model", "shard", "unit", "import_peak", "export_peak"):
        print(f"{key.replace('_', ' '):<18}{results[f'{key}_bytes'] / 1e6:8.0f} MB")
    ours = ("background", "first_background", "background_lost")
    for key in ("blocking", "stock_dcp", *ours, "stock_async", "stock_async_lost"):
        seconds = results[f"{key}_s"]
        share = seconds / results["blocking_s"]
        print(f"{key.replace('_', ' '):<18}{seconds:8.3f} s {share:6.0%} of blocking")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=32, help="tokens per rank and step")
    parser.add_argument("--steps", type=int, default=2, help="steps trained beside a save")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds, after a first one")
    parser.add_argument("--folder", type=Path, help="scratch space on the storage to measure")
    parser.add_argument("--json", type=Path, help="write the results here too")
    options = parser.parse_args(arguments)
    if under_launcher():
        run_rank(lambda device: measure_on_ranks(options, device))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        results = measure(options, arguments, Path(folder))
    report(results)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
