"""`yafsdp export`."""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Dtype(enum.StrEnum):
    bf16 = "bf16"
    fp16 = "fp16"
    fp32 = "fp32"
    # As config.json spells them.
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def command(
    run_dir: Annotated[Path, typer.Argument(help="The output_dir of a run.")],
    out_dir: Annotated[Path, typer.Argument(help="The Hugging Face folder to write.")],
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            case_sensitive=False,
            metavar="bf16|fp16|fp32",
            help="Default: that of the imported weights, else bf16; fp32 for an adapter.",
        ),
    ] = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="For a LoRA run: a whole model, not a PEFT adapter.")
    ] = False,
    step: Annotated[
        int | None, typer.Option(help="The checkpoint to export. Default: the newest whole one.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model in an OUT_DIR that is not empty.")
    ] = False,
) -> None:
    """Write a run's weights, config and tokenizer as a Hugging Face folder."""
    import torch

    from yafsdp.checkpoint import export

    chosen = (
        getattr(torch, dtype.replace("bf16", "bfloat16").replace("fp", "float")) if dtype else None
    )
    checkpoint = export(run_dir, out_dir, chosen, merge, step=step, overwrite=overwrite)
    kind = "adapter" if (out_dir / "adapter_config.json").exists() else "model"
    typer.echo(f"Exported the {kind} of step {checkpoint.step} to {out_dir}")
