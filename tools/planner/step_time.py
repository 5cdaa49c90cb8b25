"""Predicted against measured step time, on two CPU ranks behind a shaped link."""

import contextlib
import dataclasses
import random
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from tools.benchmark.case import Case
from tools.benchmark.coordinator import EngineRanks, join_cluster
from tools.benchmark.names import KERNELS
from tools.planner.cases import CPU, make_case, plan_of
from tools.planner.fitting import fit
from yafsdp.planning import Machine, Plan
from yafsdp.planning.machine import BANDWIDTH_SHARE

TOLERANCE = 0.15
RANKS, ROUNDS, STEPS = 2, 3, 2
BASE = "hidden=256 mlp=704 layers=6 vocab=2048"
_SMALL = "hidden=128 mlp=384"
# The link's Mbit/s, and what differs from BASE.
CALIBRATION = [
    (1000, "seq_len=32"),
    (1000, "seq_len=256"),
    (1000, "seq_len=512"),
    (1000, f"{_SMALL} layers=16 seq_len=32"),
    (1000, f"{_SMALL} seq_len=512"),
    (1000, "hidden=512 mlp=1408 layers=2 seq_len=384"),
    (1000, "precision=bf16 seq_len=32"),
    (400, "seq_len=256"),
    (2500, "seq_len=128 batch=4 micro=2"),
]
# No constant is fitted on these, but they were in view when the form of the model was chosen.
NOT_FITTED = [
    (1000, "seq_len=128"),
    (1000, "seq_len=384 recompute=6"),
    (1000, "hidden=384 mlp=1024 layers=4 vocab=8192 tied=true seq_len=192"),
    (1000, "seq_len=128 batch=8 mode=zero2"),
    (1000, "seq_len=256 lora=8"),
    (1000, "seq_len=64 quantize=true"),
    (1000, "precision=bf16 layers=3 seq_len=64"),
    (400, "seq_len=192 batch=4 budget=12MiB"),
]
HELD_OUT = [
    (400, "layers=4 seq_len=96 recompute=2"),
    (2500, "hidden=384 mlp=1024 layers=4 seq_len=320"),
]


class Constants(NamedTuple):
    fp32_flops: float = 50e9
    bf16_flops: float = 3e9
    memory_bandwidth: float = 15e9
    launch_s: float = 30e-6
    link_share: float = 0.95
    transfer_traffic: float = 8.0
    latency_s: float = 2e-4


class Point(NamedTuple):
    mbit: int
    setting: str
    case: Case


def predict(point: Point, constants: Constants) -> Plan:
    rank = dataclasses.replace(
        CPU,
        fp32_flops=constants.fp32_flops,
        bf16_flops=constants.bf16_flops,
        memory_bandwidth=constants.memory_bandwidth / BANDWIDTH_SHARE,
        network_bandwidth=point.mbit * 1e6 / 8 * constants.link_share / BANDWIDTH_SHARE,
    )
    costs = constants.latency_s, constants.launch_s, constants.transfer_traffic
    return plan_of(point.case, Machine(rank, RANKS, 1, 1, *costs))


def measure(points: list[Point]) -> list[list[float]]:
    """For each point, the mean step of each of its turns.

    The order changes from round to round, so that no recurring disturbance picks on one point.
    """
    turns: list[list[float]] = [[] for _ in points]
    with contextlib.ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ranks.log"
        rates = {point.mbit for point in points}
        clusters = {mbit: stack.enter_context(join_cluster(RANKS, mbit, 600)) for mbit in rates}
        engines = []
        for point in points:
            engine = EngineRanks(
                clusters[point.mbit], KERNELS, point.case, 1 + ROUNDS * (STEPS + 1), log
            )
            engines.append(stack.enter_context(contextlib.closing(engine)))
            engine.call("train", 1)
        for number in range(ROUNDS):
            for index in random.Random(number).sample(range(len(points)), len(points)):
                _cold, *seconds = engines[index].call("train", STEPS + 1)["seconds"]
                turns[index].append(statistics.mean(seconds))
    return turns


def make_points() -> list[Point]:
    settings = CALIBRATION + NOT_FITTED + HELD_OUT
    return [Point(mbit, text, make_case(RANKS, BASE, text)) for mbit, text in settings]


def report(points: list[Point], turns: list[list[float]]) -> bool:
    # Other work on the machine only ever adds time, and no plan covers it.
    count, measured = len(CALIBRATION), [min(each) for each in turns]

    def calibrating(*values: float) -> list[float]:
        return [predict(point, Constants(*values)).step_s for point in points[:count]]

    constants, errors = Constants(*fit(calibrating, measured[:count], Constants())), []
    print("| Mbit/s | setting | best turn, ms | worst turn | predicted | of it exposed | error | |")
    print("|--:|---|--:|--:|--:|--:|--:|---|")
    roles = ["calibrated"] * count + ["not fitted"] * len(NOT_FITTED) + ["held out"] * len(HELD_OUT)
    for point, own, role in zip(points, turns, roles, strict=True):
        plan, seconds = predict(point, constants), min(own)
        errors.append(plan.step_s / seconds - 1)
        print(
            f"| {point.mbit} | `{point.setting}` | {1e3 * seconds:.0f} "
            f"| {1e3 * max(own):.0f} | {1e3 * plan.step_s:.0f} "
            f"| {1e3 * plan.time.exposed_s:.0f} | {errors[-1]:+.1%} | {role} |"
        )
    print("\nFitted: " + ", ".join(f"{k} {v:.3g}" for k, v in constants._asdict().items()))
    others = [abs(error) for error in errors[count:]]
    print(
        f"Not calibrated: mean error {statistics.mean(others):.1%}, worst {max(others):.1%}; "
        f"the limit is {TOLERANCE:.0%}."
    )
    return max(others) <= TOLERANCE


def check() -> bool:
    points = make_points()
    return report(points, measure(points))
