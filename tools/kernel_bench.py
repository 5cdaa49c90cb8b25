"""Times our kernels beside eager PyTorch and torch.compile. See docs/kernels.md."""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yafsdp import kernels, models
from yafsdp.kernels import adamw, flat, pack, quantize
from yafsdp.launch.process.compile_cache import keep_caches_on_node
from yafsdp.models.attention import Packing, attend, resolve_backend
from yafsdp.models.llama.ops import select_ops

Call = Callable[[], Any]
Row = dict[str, Any]

PARTS = ("engine", "model", "attention")
ROUNDS = 5
RANKS = 8


def time_calls(calls: dict[str, Call], device: torch.device) -> dict[str, float]:
    """Median seconds a call, over interleaved rounds, after one round that warms up."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    synchronize = torch.get_device_module(device).synchronize
    repeats = 10 if device.type == "cuda" else 2  # A queue of calls hides the first one's launch.
    for _ in range(1 + ROUNDS):
        for name, call in calls.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            synchronize()
            samples[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def peak_bytes(call: Call, device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def rated_bandwidth(device: torch.device) -> float | None:
    """Bytes a second from the memory's clock (kHz, two transfers a cycle) and bus (bits)."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return 2e3 * properties.memory_clock_rate * properties.memory_bus_width / 8


def engine_calls(size: int, device: torch.device) -> dict[str, tuple[int, Call, Call]]:
    """For each kernel: the bytes that it must move, a call of it, and one of its reference."""
    master, grad, exp_avg, exp_avg_sq = torch.rand(4, size, device=device)
    half, other = torch.randn(2, size, device=device, dtype=torch.bfloat16)
    codes, scales = half.to(torch.int8), master[: size // kernels.QUANT_BLOCK].clone()
    step, clip, sq_norm = (torch.ones((), device=device) for _ in range(3))
    shard = size // RANKS
    segments = [(start, shard, half[start : start + shard]) for start in range(0, size, shard)]

    def pair(function: Any, reference: Any, *args: Any, **options: Any) -> tuple[Call, Call]:
        return functools.partial(function, *args, **options), functools.partial(
            reference, *args, **options
        )

    state = (master, grad, exp_avg, exp_avg_sq, other)
    update = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    total = {"scale": 1 / RANKS, "accumulate": True, "sq_norm": sq_norm}
    message = (other[None], codes[None], scales[None])
    pairs = {
        "pack_gradients": pair(
            kernels.pack_gradients, pack.pack_gradients_reference, other, segments, 0.5
        ),
        "sum_pieces": pair(
            kernels.sum_pieces,
            flat.sum_pieces_reference,
            grad[:shard],
            half.view(RANKS, -1),
            **total,
        ),
        "cast": pair(kernels.cast, flat.cast_reference, other, master),
        "adamw_update": pair(
            kernels.adamw_update,
            adamw.adamw_update_reference,
            *state,
            step=step,
            clip=clip,
            **update,
        ),
        "quantize_blocks": pair(
            kernels.quantize_blocks, quantize.quantize_blocks_reference, codes, scales, half
        ),
        "dequantize_blocks": pair(
            kernels.dequantize_blocks, quantize.dequantize_blocks_reference, *message
        ),
    }
    coded = half.nbytes + codes.nbytes + scales.nbytes
    moved = [4 * size, 2 * size + 8 * shard, 6 * size, 30 * size, coded, coded]
    return {
        name: (count, *calls) for count, (name, calls) in zip(moved, pairs.items(), strict=True)
    }


def engine_rows(config: models.LlamaConfig, device: torch.device) -> list[Row]:
    """Bandwidth on as many elements as a block's MLP has, beside the device's own copy."""
    grain = RANKS * kernels.QUANT_BLOCK
    size = -(-3 * config.hidden_size * config.intermediate_size // grain) * grain
    source, target = torch.randn(2, size, device=device)
    rated, rows = rated_bandwidth(device), []
    for name, (moved, ours, reference) in engine_calls(size, device).items():
        calls = {"ours": ours, "reference": reference, "copy": lambda: target.copy_(source)}
        seconds = time_calls(calls, device)
        bandwidth = moved / seconds["ours"]
        rows.append(
            {
                "name": name,
                "ours_ms": 1e3 * seconds["ours"],
                "reference_ms": 1e3 * seconds["reference"],
                "gb_per_s": bandwidth / 1e9,
                "of_copy": bandwidth / (2 * source.nbytes / seconds["copy"]),
                "of_rated": bandwidth / rated if rated else None,
            }
        )
    return rows


def compare(functions: dict[str, Any], operands: list[Any], device: torch.device) -> Row:
    """Forward and backward of each function; errors are against the first, relative, in norm."""
    leaves = [x for x in operands if isinstance(x, Tensor) and x.requires_grad]
    grads: list[Tensor] = []

    def run(function: Any) -> list[Tensor]:
        outputs = function(*operands)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if not grads:
            grads.extend(map(torch.randn_like, outputs))
        return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]

    calls: dict[str, Call] = {name: functools.partial(run, f) for name, f in functions.items()}
    baseline, *others = calls
    expected, row = [x.detach().float() for x in calls[baseline]()], {}
    for name in others:
        pairs = zip(calls[name](), expected, strict=True)
        errors = [(ours.detach() - theirs).norm() / theirs.norm() for ours, theirs in pairs]
        row[f"{name}_error"] = torch.stack(errors).max().item()
    del expected
    row |= {f"{name}_ms": 1e3 * seconds for name, seconds in time_calls(calls, device).items()}
    return row | {f"{name}_peak_bytes": peak_bytes(call, device) for name, call in calls.items()}


def _leaf(device: torch.device, *shape: int, std: float = 1.0) -> Tensor:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return torch.empty(shape, device=device, dtype=dtype).normal_(0, std).requires_grad_()


def model_rows(
    config: models.LlamaConfig, tokens: int, device: torch.device, compiler: str
) -> list[Row]:
    leaf, hidden = functools.partial(_leaf, device), config.hidden_size
    heads = (config.num_attention_heads, config.num_key_value_heads)
    angles = 100 * torch.rand(tokens, config.head_dim // 2, device=device)
    targets = torch.randint(config.vocab_size, (tokens,), device=device)
    operands: dict[str, Callable[[], list[Any]]] = {
        "rms_norm": lambda: [leaf(tokens, hidden), leaf(hidden), 1e-5, leaf(tokens, hidden)],
        "swiglu": lambda: [leaf(tokens, config.intermediate_size) for _ in range(2)],
        "rope": lambda: [
            *(leaf(tokens, n, config.head_dim) for n in heads),
            angles.cos(),
            angles.sin(),
        ],
        "linear_cross_entropy": lambda: [
            leaf(tokens, hidden),
            leaf(config.vocab_size, hidden, std=0.02),
            targets,
        ],
    }
    rows = []
    for name, make in operands.items():
        eager = getattr(select_ops(fused=False), name)
        compiled = torch.compile(eager, backend=compiler, fullgraph=True)
        functions = {"eager": eager, "compiled": compiled, "ours": getattr(kernels, name)}
        rows.append({"name": name, **compare(functions, make(), device)})
    return rows


def attention_rows(config: models.LlamaConfig, tokens: int, device: torch.device) -> list[Row]:
    """Each flash back end at hand against SDPA, on one document and on several uneven ones."""
    heads = (config.num_attention_heads, *[config.num_key_value_heads] * 2)
    operands = [_leaf(device, tokens, count, config.head_dim) for count in heads]
    best = resolve_backend("auto", device, operands[0].dtype, config.head_dim)
    backends = {"sdpa": "sdpa", "auto": best} | ({"torch": "torch"} if best == "flash" else {})
    cuts = {"one document": [0], "four documents": [0, tokens // 16, tokens // 4, tokens // 2 + 1]}
    rows = []
    for name, starts in cuts.items():
        bounds = torch.tensor([*starts, tokens], dtype=torch.int32, device=device)
        longest = int(bounds.diff().max())
        functions = {
            key: functools.partial(attend, packing=Packing(tokens, bounds, longest, backend))
            for key, backend in backends.items()
        }
        rows.append({"name": name, "auto_is": best, **compare(functions, operands, device)})
    return rows


def table(rows: list[Row]) -> str:
    keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    cells = [
        [f"{row[k]:.3g}" if isinstance(row[k], float) else str(row[k]) for k in keys]
        for row in rows
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in [keys, ["---"] * len(keys), *cells])


def main(argv: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        choices=models.PRESETS,
        default="llama3-8b" if on_gpu else "llama-27m",
        help="the preset whose widths are used",
    )
    parser.add_argument("--tokens", type=int, default=8192 if on_gpu else 512)
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--compiler", choices=("inductor", "aot_eager"), default="inductor")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args(argv)
    if args.tokens < 16:
        parser.error("--tokens must be at least 16")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json: cannot write {args.json}")

    device, config = torch.device("cuda" if on_gpu else "cpu"), models.preset(args.model).llama
    assert config is not None
    torch.manual_seed(0)
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "kernels": kernels.backend(device),
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "preset": args.model,
        "tokens": args.tokens,
        "compiler": args.compiler,
    }
    print(", ".join(f"{key}: {value}" for key, value in report.items()))
    parts = {
        "engine": lambda: engine_rows(config, device),
        "model": lambda: model_rows(config, args.tokens, device, args.compiler),
        "attention": lambda: attention_rows(config, args.tokens, device),
    }
    for part in args.parts:
        report[part] = parts[part]()
        print(f"\n{table(report[part])}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    keep_caches_on_node()
    main()
