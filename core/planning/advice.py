"""Searches among plans. Nothing here changes what a step computes, except a rounded-up batch."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from yafsdp.planning.machine import GIB
from yafsdp.planning.plans import Plan
from yafsdp.planning.setting import Setting
from yafsdp.planning.sharding import count_blocks, route_of

MOST_GPUS = 4096
# A gain below this is within the planner's error, and is not worth more memory.
_WORTHWHILE = 1.01
# Matmuls gain nothing from more tokens at once, and each size costs a trace.
_MOST_TOKENS = 2**17


def changes(before: Setting, after: Setting) -> dict[str, Any]:
    """The fields that differ, with their new values."""
    return {name: value for name, value in vars(after).items() if value != getattr(before, name)}


def _with(plan: Plan, **fields: Any) -> Plan:
    return Plan(dataclasses.replace(plan.setting, **fields), plan.machine)


def _can_reduce(plan: Plan) -> bool:
    """Two hops cannot serve a hybrid group that lies unevenly on its nodes."""
    try:
        route_of(plan.setting, plan.machine)
    except ValueError:
        return False
    return True


def _on(plan: Plan, gpus: int) -> Plan:
    """The plan on another number of GPUs, with the batch rounded up to split over them."""
    batch = -(-plan.setting.global_batch_size // gpus) * gpus
    setting = dataclasses.replace(plan.setting, global_batch_size=batch)
    moved = Plan(setting, dataclasses.replace(plan.machine, gpus=gpus))
    keeps_group = gpus % (setting.group_size or 1) == 0 and _can_reduce(moved)
    return moved if keeps_group else _with(moved, group_size=None)


def _least_recomputation(plan: Plan) -> Plan | None:
    """The plan with the fewest recomputed layers that fit, from its own number up."""
    if plan.fits:
        return plan
    counts = range(plan.setting.recompute_layers + 1, count_blocks(plan.setting.model) + 1)
    if not counts or not _with(plan, recompute_layers=counts[-1]).fits:
        return None
    index = bisect.bisect_left(counts, True, key=lambda n: _with(plan, recompute_layers=n).fits)
    return _with(plan, recompute_layers=counts[index])


def _micro_batch_sizes(plan: Plan, most: int) -> list[int]:
    """Ascending: sizes that split a rank's samples into nearly equal parts, about doubling."""
    setting = plan.setting
    samples = -(-setting.global_batch_size // plan.machine.gpus)
    most = min(most, samples, max(1, _MOST_TOKENS // setting.seq_len))
    limits = {most, *(2**power for power in range(most.bit_length()))}
    return sorted({-(-samples // -(-samples // limit)) for limit in limits})


def smallest_change(plan: Plan) -> Plan | None:
    """On the same GPUs, the fastest of the plans that fit and change the fewest keys."""
    if plan.fits:
        return plan
    setting, found = plan.setting, []
    own = setting.micro_batch_size
    _, running, _ = setting.micro_batches(plan.machine.gpus)
    sizes = [*(size for size in _micro_batch_sizes(plan, own) if size < running), own]
    modes, budgets = dict.fromkeys([setting.mode, "full"]), {setting.memory_budget, 0}
    for mode, budget in itertools.product(modes, sorted(budgets)):
        for size in sizes:
            tried = _with(plan, mode=mode, memory_budget=budget, micro_batch_size=size)
            if (fitting := _least_recomputation(tried)) is None:
                break
            found.append(fitting)
    return min(found, key=lambda p: (len(changes(setting, p.setting)), p.step_s), default=None)


def offloaded(plan: Plan) -> Plan | None:
    """The smallest change that fits with the shards in host memory."""
    return smallest_change(_with(plan, offload=True)) if plan.machine.gpu.cuda else None


def _candidates(plan: Plan) -> Iterator[Plan]:
    setting, machine = plan.setting, plan.machine
    grouped = (setting.group_size or machine.node_size) < machine.gpus
    splits = machine.gpus % (setting.group_size or 1) == 0
    blocks = count_blocks(setting.model)
    for mode in ("full", "zero2", *(("hybrid", "hpz") if grouped and splits else ())):
        if not _can_reduce(_with(plan, mode=mode)):
            continue
        for size in _micro_batch_sizes(plan, setting.global_batch_size):
            bare = _with(
                plan, mode=mode, micro_batch_size=size, recompute_layers=0, memory_budget=0
            )
            if (least := _least_recomputation(bare)) is None:
                break
            yield least
            # Where the network is the limit, memory may serve better for weights than activations.
            fewest = least.setting.recompute_layers
            for layers in sorted({fewest, (fewest + blocks) // 2, blocks}):
                roomier = _with(least, recompute_layers=layers)
                if mode == "zero2" or roomier.time.compute_s * _WORTHWHILE > least.step_s:
                    break
                whole = -(-setting.model.parameters * setting.dtype.itemsize // GIB)
                budget = min(roomier.spare_tensor_bytes // GIB, whole) * GIB
                if budget > 0 and (spent := _with(roomier, memory_budget=budget)).fits:
                    yield spent


def tune(plan: Plan) -> Plan | None:
    """The fastest setting that fits on the same GPUs; of those about as fast, the leanest."""
    found = [*([plan] if plan.fits else []), *_candidates(plan)]
    if not found:
        return None
    limit = _WORTHWHILE * min(each.step_s for each in found)
    if plan.fits and plan.step_s <= limit:
        return plan
    return min((each for each in found if each.step_s <= limit), key=lambda each: each.peak_bytes)


def fewest_gpus(plan: Plan, least: int = 1) -> Plan | None:
    """The smallest change on the fewest GPUs that split the batch, or else are a power of two."""
    node, batch = plan.machine.gpus_per_node, plan.setting.global_batch_size
    for gpus in range(least, MOST_GPUS + 1):
        unit = node if gpus > node else 1
        usable = gpus % unit == 0 and (batch % gpus == 0 or (gpus // unit).bit_count() == 1)
        if usable and (fitting := smallest_change(_on(plan, gpus))):
            return fitting
    return None


def scaling(plan: Plan, tuned: bool = False) -> list[Plan]:
    """From one node up to `MOST_GPUS`, doubling. Where nothing fits, the plan as it is."""
    counts = (plan.machine.gpus_per_node << power for power in range(MOST_GPUS.bit_length()))
    plans = [_on(plan, gpus) for gpus in counts if gpus <= MOST_GPUS]
    return [(tune if tuned else smallest_change)(each) or each for each in plans]
