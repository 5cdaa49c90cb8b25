"""Sets the planner's predictions beside Yandex's published step times. See docs/planning.md.

The measured columns are Yandex's, for their engine on their cluster. The rest are predictions.
Their engine sums with a reduce-scatter, so the fit plans with one: fitted to two hops, the
constants would make the network slower by as much as two hops save.
"""

import argparse
import csv
import dataclasses
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# Last on the path: first, our kernels/ folder would hide the `kernels` that transformers imports.
sys.path.append(str(Path(__file__).resolve().parent.parent))

from tools.planner.fitting import fit
from yafsdp import models
from yafsdp.engine.topology import Reduction
from yafsdp.planning import GPUS, Machine, Plan, Setting, smallest_change
from yafsdp.planning.machine import GBIT, GIB

_HOURS_A_MONTH = 730


class Row(NamedTuple):
    model: str
    gpus: int
    seq_len: int
    recomputed_layers: int
    speedup_percent: float
    yafsdp_step_s: float
    fsdp_step_s: float


class Constants(NamedTuple):
    matmul_share: float
    node_gbit: float
    latency_s: float


GUESS = Constants(0.6, 800, 1e-5)


def read_rows() -> list[Row]:
    lines = Path(__file__).with_suffix(".csv").read_text().splitlines()
    _, *rows = csv.reader(line for line in lines if not line.startswith("#"))
    return [Row(m, int(g), int(s), int(r), *map(float, times)) for m, g, s, r, *times in rows]


def plan_of(row: Row, constants: Constants = GUESS, reduce: Reduction = "two_hop") -> Plan:
    model, layers = models.preset(row.model), row.recomputed_layers
    setting = Setting(model, row.seq_len, row.gpus, recompute_layers=layers, reduce=reduce)
    gpu = dataclasses.replace(GPUS["a100-80gb"], network_bandwidth=constants.node_gbit * GBIT / 8)
    return Plan(setting, Machine(gpu, row.gpus, 8, constants.matmul_share, constants.latency_s))


def fit_constants(rows: Sequence[Row]) -> Constants:
    def predict(*values: float) -> list[float]:
        return [plan_of(row, Constants(*values), "reduce_scatter").step_s for row in rows]

    return Constants(*fit(predict, [row.yafsdp_step_s for row in rows], GUESS))


def error_of(row: Row, constants: Constants) -> float:
    return plan_of(row, constants, "reduce_scatter").step_s / row.yafsdp_step_s - 1


def _in_words(constants: Constants) -> str:
    return (
        f"matmuls at {constants.matmul_share:.1%} of the peak, {constants.node_gbit:.0f} Gbit/s a "
        f"node, {1e6 * constants.latency_s:.1f} us a hop"
    )


def _summary(name: str, rows: Sequence[Row], constants: Constants) -> str:
    errors = [abs(error_of(row, constants)) for row in rows]
    return f"{name}: mean error {statistics.mean(errors):.1%}, worst {max(errors):.1%}"


def _worth(row: Row, price: float) -> str:
    cut = row.speedup_percent / 100
    extra = row.gpus / (1 - cut) - row.gpus
    return (
        f"Yandex's {cut:.1%} cut for {row.model} frees {cut * row.gpus:.0f} of {row.gpus} GPUs at "
        f"FSDP1's throughput: {cut * row.gpus * _HOURS_A_MONTH * price:,.0f} a month at {price:g} "
        f"a GPU-hour. To keep up, FSDP1 would need {extra:.0f} more: "
        f"{extra * _HOURS_A_MONTH * price:,.0f} a month. Both assume linear scaling."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--price", type=float, default=2.0, help="of one GPU for one hour (2)")
    price, rows = parser.parse_args().price, read_rows()
    fitted, held_out = rows[0::2], rows[1::2]
    constants = fit_constants(fitted)
    print(
        "| model | GPUs | tokens | recomputed | Yandex s | reduce-scatter s | error | "
        "| two hops s | two hops GiB |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|---|--:|--:|")
    plans = [plan_of(row, constants) for row in rows]
    for row, plan in zip(rows, plans, strict=True):
        print(
            f"| {row.model} | {row.gpus} | {row.seq_len} | {row.recomputed_layers} "
            f"| {row.yafsdp_step_s:.2f} | {plan_of(row, constants, 'reduce_scatter').step_s:.2f} "
            f"| {error_of(row, constants):+.1%} | {'fitted' if row in fitted else 'held out'} "
            f"| {plan.step_s:.2f} | {plan.peak_bytes / GIB:.1f} |"
        )
    print(f"\nFitted: {_in_words(constants)}")
    print(_summary("Fitted rows", fitted, constants))
    print(_summary("Held-out rows", held_out, constants))
    print(_summary("With the halves swapped, held-out rows", fitted, fit_constants(held_out)))
    print(f"Fitted on all rows, for the planner's defaults: {_in_words(fit_constants(rows))}")
    small = plan_of(rows[-1]._replace(gpus=8))
    fits_small = smallest_change(small) is not None
    print(f"{sum(plan.fits for plan in plans)} of {len(rows)} rows are predicted to fit in 80 GB")
    print(
        f"{rows[-1].model} on 8 GPUs is predicted to need {small.peak_bytes / GIB:.0f} GiB, and "
        f"fits in {'some' if fits_small else 'no'} setting without offload"
    )
    print(_worth(rows[-1], price))
    return 0 if all(plan.fits for plan in plans) and not fits_small else 1


if __name__ == "__main__":
    sys.exit(main())
