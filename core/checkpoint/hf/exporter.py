"""Streams a run's checkpoint into a Hugging Face model or a PEFT adapter, in one process."""

import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from yafsdp.checkpoint.errors import CheckpointError, SaveError, describe
from yafsdp.checkpoint.hf.importer import WEIGHTS, WEIGHTS_INDEX
from yafsdp.checkpoint.hf.model_files import ADAPTER_CONFIG, CONFIG, MODEL_FOLDER
from yafsdp.checkpoint.hf.safetensors_files import StreamedTensor, write_file
from yafsdp.checkpoint.hf.weight_names import as_published
from yafsdp.checkpoint.index import DTYPES
from yafsdp.checkpoint.reader import Checkpoint, open_checkpoint
from yafsdp.checkpoint.state import ADAPTER, MODEL
from yafsdp.checkpoint.storage import sync, write_json
from yafsdp.checkpoint.stored_tensor import StoredTensor, full_box
from yafsdp.json_files import read_json_object

ADAPTER_WEIGHTS = "adapter_model.safetensors"
FILE_BYTES = 5 * 10**9
BLOCK_ELEMENTS = 2**20
_DRAFT = ".partial-export"

# An update reads a LoRA pair, and returns a function that gives what the pair adds to some rows.
Update = Callable[[], Callable[[range], torch.Tensor]]


def export(
    run_dir: Path,
    out_dir: Path,
    dtype: torch.dtype | None = None,
    merge: bool = False,
    *,
    step: int | None = None,
    overwrite: bool = False,
) -> Checkpoint:
    """Writes the newest whole checkpoint, or that of `step`, to `out_dir`, and returns it.

    A LoRA run gives a PEFT adapter, or with `merge` a whole model. `dtype` defaults to that of the
    imported weights, else bf16; an adapter stays as it was trained. `out_dir` must be empty or
    absent, unless `overwrite` lets the export replace the model in it.
    """
    run_dir, out_dir = Path(run_dir), Path(out_dir)
    files, draft = run_dir / MODEL_FOLDER, out_dir / _DRAFT
    _check_folders(run_dir, out_dir, overwrite)
    checkpoint = open_checkpoint(run_dir / "checkpoints", step)
    config = read_json_object(files / CONFIG, CheckpointError)
    adapters = checkpoint.group(ADAPTER)
    lora = read_json_object(files / ADAPTER_CONFIG, CheckpointError) if adapters else {}
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _copy_files(files, draft)
        if adapters and not merge:
            tensors = [_stream(name, t, dtype or t.dtype) for name, t in adapters.items()]
            write_file(draft / ADAPTER_WEIGHTS, tensors)
            write_json(draft / ADAPTER_CONFIG, lora)
        else:
            dtype = dtype or _default_dtype(config, files / CONFIG)
            weights = checkpoint.group(MODEL)
            updates, family = _updates(weights, adapters, lora), str(config.get("model_type"))
            tensors = [
                _stream(part_name, part, dtype, updates.get(name))
                for name, weight in weights.items()
                for part_name, part in as_published(name, weight, family).items()
            ]
            _write_model(draft, tensors)
            write_json(draft / CONFIG, config | {"dtype": str(dtype).removeprefix("torch.")})
        _publish(draft, out_dir)
    except OSError as error:
        raise SaveError(f"the export failed: {describe(error)}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return checkpoint


def _check_folders(run_dir: Path, out_dir: Path, overwrite: bool) -> None:
    if not (run_dir / "checkpoints").is_dir():
        hint = "Give the output_dir of a run that has saved one."
        if run_dir.name.startswith("step-"):
            hint = f"Give the run's output_dir, and --step {run_dir.name.removeprefix('step-')}."
        raise CheckpointError(f"{run_dir} has no checkpoints folder. {hint}")
    target, run = out_dir.resolve(), run_dir.resolve()
    if target == run or any(map(target.is_relative_to, (run / MODEL_FOLDER, run / "checkpoints"))):
        raise CheckpointError(f"{out_dir} holds the run's own files. Export to another folder.")
    if out_dir.exists() and not out_dir.is_dir():
        raise CheckpointError(f"{out_dir} is a file, not a folder")
    if not overwrite and any(path.name != _DRAFT for path in out_dir.glob("*")):
        raise CheckpointError(
            f"{out_dir} is not empty. Choose another folder, or pass --overwrite to replace "
            "the model in it."
        )


def _default_dtype(config: dict[str, Any], path: Path) -> torch.dtype:
    dtype = DTYPES.get(str(config.get("dtype")))
    if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise CheckpointError(f'{path} has no usable "dtype". Pass --dtype.')
    return dtype


def _copy_files(files: Path, draft: Path) -> None:
    """Copies the tokenizer and generation config, but not the modes of a read-only run folder."""
    for path in sorted(files.rglob("*")):
        if path.is_dir():
            (draft / path.relative_to(files)).mkdir()
        elif path.name not in (CONFIG, ADAPTER_CONFIG):
            sync(shutil.copyfile(path, draft / path.relative_to(files)))


def _stream(
    name: str, stored: StoredTensor, dtype: torch.dtype, update: Update | None = None
) -> StreamedTensor:
    dtype = dtype if stored.dtype.is_floating_point else stored.dtype
    every_row = full_box(stored.shape)[0] if stored.numel else range(0)
    stride = max(1, BLOCK_ELEMENTS // max(1, math.prod(stored.shape[1:])))

    def blocks() -> Iterator[torch.Tensor]:
        added = update() if update else None
        for start in every_row[::stride]:
            rows = every_row[start : start + stride]
            block = stored.read(rows)
            if added:
                block = block.float() + added(rows)  # The sum is in fp32, so it is rounded once.
            cast = block.to(dtype)
            if dtype == torch.float16 and (cast.isinf() & block.isfinite()).any():
                raise CheckpointError(f"{name} has values too large for fp16. Use --dtype bf16.")
            yield cast

    return StreamedTensor(name, dtype, stored.shape, blocks)


def _updates(
    weights: dict[str, StoredTensor], adapters: dict[str, StoredTensor], lora: dict[str, Any]
) -> dict[str, Update]:
    """The update (alpha / rank) * B @ A for each base weight that has an adapter."""

    def update(module: str) -> Update:
        def load() -> Callable[[range], torch.Tensor]:
            down = adapters[f"{module}.lora_A.weight"].read().float()  # [rank, in]
            up = adapters[f"{module}.lora_B.weight"].read().float()  # [out, rank]
            if lora.get("fan_in_fan_out"):  # GPT-2's Conv1D holds [in, out].
                up, down = down.T, up.T
            scale = lora["lora_alpha"] / lora["r"]
            return lambda rows: (up[rows.start : rows.stop] @ down).mul_(scale)

        return load

    updates = {}
    for module in {name.rpartition(".lora_")[0] for name in adapters}:
        name = module.removeprefix("base_model.model.") + ".weight"
        if name not in weights:
            raise CheckpointError(
                f"cannot merge the adapter {module}: {name} is tied to another weight. "
                "Export the adapter without --merge."
            )
        updates[name] = update(module)
    return updates


def _write_model(folder: Path, tensors: list[StreamedTensor]) -> None:
    files: list[list[StreamedTensor]] = []
    room = 0
    for tensor in tensors:
        if not files or tensor.size > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(tensor)
        room -= tensor.size
    if len(files) == 1:
        write_file(folder / WEIGHTS, tensors)
        return
    file_of: dict[str, str] = {}
    for number, group in enumerate(files, 1):
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        write_file(folder / file, group)
        file_of |= {tensor.name: file for tensor in group}
    metadata = {"total_size": sum(tensor.size for tensor in tensors)}
    write_json(folder / WEIGHTS_INDEX, {"metadata": metadata, "weight_map": file_of})


def _publish(draft: Path, out_dir: Path) -> None:
    """Moves the finished files into `out_dir`. The config goes last: nothing loads without it."""
    configs = (CONFIG, ADAPTER_CONFIG)
    # Loaders would prefer the weights or the chat template of an earlier model to the new ones.
    stale = (*configs, WEIGHTS, WEIGHTS_INDEX, ADAPTER_WEIGHTS, "chat_template.jinja")
    for path in [*(out_dir / name for name in stale), *out_dir.glob("model-*-of-*.safetensors")]:
        path.unlink(missing_ok=True)
    for path in sorted(draft.iterdir(), key=lambda path: path.name in configs):
        if path.is_dir():
            shutil.rmtree(out_dir / path.name, ignore_errors=True)
        path.replace(out_dir / path.name)
    sync(out_dir)
