"""Searches among plans. Nothing here changes what a step computes, except a rounded-up batch."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from yafsdp.planning.blocks import Abilities, abilities
from yafsdp.planning.machine import GIB
from yafsdp.planning.plans import Plan
from yafsdp.planning.setting import Setting
from yafsdp.planning.sharding import count_blocks, route_of

MOST_GPUS = 4096
# A gain below this is within the planner's error, and is not worth more memory.
_WORTHWHILE = 1.01
# Matmuls gain nothing from more tokens at once, and each size costs a trace.
_MOST_TOKENS = 2**17
# The share of a GPU's memory that `auto` leaves free, beyond a plan's reserve.
MARGIN = 0.05


def changes(before: Setting, after: Setting) -> dict[str, Any]:
    """The fields that differ, with their new values."""
    return {name: value for name, value in vars(after).items() if value != getattr(before, name)}


def _with(plan: Plan, **fields: Any) -> Plan:
    return Plan(dataclasses.replace(plan.setting, **fields), plan.machine)


def _abilities(setting: Setting) -> Abilities:
    return abilities(setting.model, setting.fused)


def _recomputable(setting: Setting) -> int:
    """The most blocks that can be recomputed in the setting's mode."""
    able = setting.recompute_mode in _abilities(setting).recompute_modes
    return count_blocks(setting.model) if able else 0


def _context_sizes(plan: Plan) -> list[int]:
    """Ascending: the plan's own, and those that a run accepts and that lie evenly on nodes."""
    setting, gpus, node = plan.setting, plan.machine.gpus, plan.machine.node_size
    common = math.gcd(gpus, _abilities(setting).divisible_heads)
    sizes = (size for size in range(1, common + 1) if common % size == 0)
    even = (size for size in sizes if node % size == 0 or size % node == 0)
    usable = (size for size in even if setting.samples_per_step % (gpus // size) == 0)
    return sorted({setting.context_size, *usable})


def _can_reduce(plan: Plan) -> bool:
    """Two hops cannot serve a hybrid group that lies unevenly on its nodes."""
    try:
        route_of(plan.setting, plan.machine)
    except ValueError:
        return False
    return True


def _on(plan: Plan, gpus: int) -> Plan:
    """The plan on another number of GPUs, with the batch rounded up to split over them.

    A context size that does not divide them falls to one that does.
    """
    context = math.gcd(plan.setting.context_size, gpus)
    unit = (rows := gpus // context) // math.gcd(rows, plan.setting.answers_per_prompt)
    batch = -(-plan.setting.global_batch_size // unit) * unit
    setting = dataclasses.replace(plan.setting, global_batch_size=batch, context_size=context)
    moved = Plan(setting, dataclasses.replace(plan.machine, gpus=gpus))
    keeps_group = gpus % (setting.group_size or 1) == 0 and _can_reduce(moved)
    return choose(moved if keeps_group else _with(moved, group_size=None))


def _least_recomputation(plan: Plan) -> Plan | None:
    """The plan with the fewest recomputed layers that fit, from its own number up."""
    if plan.fits:
        return plan
    counts = range(plan.setting.recompute_layers + 1, _recomputable(plan.setting) + 1)
    if not counts or not _with(plan, recompute_layers=counts[-1]).fits:
        return None
    index = bisect.bisect_left(counts, True, key=lambda n: _with(plan, recompute_layers=n).fits)
    return _with(plan, recompute_layers=counts[index])


def _micro_batch_sizes(plan: Plan, most: int) -> list[int]:
    """Ascending: sizes that split a rank's samples into nearly equal parts, about doubling."""
    setting = plan.setting
    context = setting.context_size
    samples = -(-setting.samples_per_step * context // plan.machine.gpus)
    most = min(most, samples, max(1, _MOST_TOKENS // setting.seq_len))
    limits = {most, *(2**power for power in range(most.bit_length()))}
    return sorted({-(-samples // -(-samples // limit)) for limit in limits})


def smallest_change(plan: Plan) -> Plan | None:
    """On the same GPUs, the fastest of the plans that fit and change the fewest keys.

    Rows are split over more ranks only if nothing else is enough, and over as few as will do.
    """
    if plan.fits:
        return plan
    setting, plan = plan.setting, _with_room_to_sample(plan)
    for size in _context_sizes(plan):
        if size >= setting.context_size and (found := _leaner(_with(plan, context_size=size))):
            return min(found, key=lambda each: (len(changes(setting, each.setting)), each.step_s))
    return None


def _with_room_to_sample(plan: Plan) -> Plan:
    """Halves the batch that a GPU samples at once, until its cache fits."""
    while (rollout := plan.setting.rollout) and rollout.batch_size > 1:
        if plan.sampling_peak_bytes <= plan.machine.gpu.memory_bytes:
            break
        plan = _with(plan, rollout=dataclasses.replace(rollout, batch_size=rollout.batch_size // 2))
    return plan


def _leaner(plan: Plan) -> list[Plan]:
    """Those that fit with the plan's context size, and with no key changed for more memory."""
    setting, found = plan.setting, []
    own = setting.micro_batch_size
    _, running, _ = setting.micro_batches(plan.machine.gpus)
    sizes = [*(size for size in _micro_batch_sizes(plan, own) if size < running), own]
    modes, budgets = dict.fromkeys([setting.mode, "full"]), {setting.memory_budget, 0}
    recompute_modes = dict.fromkeys([setting.recompute_mode, "full"])
    for mode, budget, recompute in itertools.product(modes, sorted(budgets), recompute_modes):
        changed = _with(plan, mode=mode, memory_budget=budget, recompute_mode=recompute)
        for size in sizes:
            if (fitting := _least_recomputation(_with(changed, micro_batch_size=size))) is None:
                break
            found.append(fitting)
    return found


def offloaded(plan: Plan) -> Plan | None:
    """The smallest change that fits with the shards in host memory."""
    return smallest_change(_with(plan, offload=True)) if plan.machine.gpu.cuda else None


def _with_budgets(least: Plan, may_recompute: bool = True) -> Iterator[Plan]:
    """Where the network is the limit, memory may serve better for weights than activations."""
    setting = least.setting
    fewest = setting.recompute_layers
    most = max(fewest, _recomputable(setting)) if may_recompute else fewest
    for layers in sorted({fewest, (fewest + most) // 2, most}):
        roomier = _with(least, recompute_layers=layers)
        if setting.mode == "zero2" or roomier.time.compute_s * _WORTHWHILE > least.step_s:
            break
        whole = -(-setting.model.parameters * setting.dtype.itemsize // GIB)
        budget = min(roomier.spare_tensor_bytes // GIB, whole) * GIB
        if budget > 0 and (spent := _with(roomier, memory_budget=budget)).fits:
            yield spent


def _candidates(plan: Plan) -> Iterator[Plan]:
    """Those that fit with the plan's way of sharding."""
    for size in _micro_batch_sizes(plan, plan.setting.samples_per_step):
        bare = _with(plan, micro_batch_size=size, recompute_layers=0, memory_budget=0)
        if (least := _least_recomputation(_with(bare, recompute_mode="full"))) is None:
            return
        yield from (least, *_with_budgets(least))
        if "selective" not in _abilities(plan.setting).recompute_modes:
            continue
        # It keeps more than full recomputation, so it needs at least as many blocks.
        if selective := _least_recomputation(_with(least, recompute_mode="selective")):
            found = (selective, *_with_budgets(selective))
            yield from (each for each in found if each.setting.recompute_layers)


def _grouped(plan: Plan) -> Iterator[Plan]:
    """`hybrid` and `hpz` on the plan's own groups, and on whole nodes, about doubling."""
    own, gpus, node = plan.setting.group_size, plan.machine.gpus, plan.machine.node_size
    sizes = [node]
    for size in range(2 * node, gpus, node):
        if gpus % size == 0 and size >= 1.5 * sizes[-1]:
            sizes.append(size)
    for size, mode in itertools.product(dict.fromkeys([own or node, *sizes]), ("hybrid", "hpz")):
        if size < gpus and gpus % size == 0:
            yield _with(plan, mode=mode, group_size=own if size == (own or node) else size)


def _fastest(plans: Sequence[Plan]) -> Plan:
    """Of those that are about as fast as any, the leanest."""
    limit = _WORTHWHILE * min(each.step_s for each in plans)
    return min((each for each in plans if each.step_s <= limit), key=lambda each: each.peak_bytes)


def _shardings(plan: Plan) -> list[Plan]:
    """Those that fit with the plan's context size."""
    ungrouped = (_with(plan, mode=mode, group_size=None) for mode in ("full", "zero2"))
    found = [each for start in filter(_can_reduce, ungrouped) for each in _candidates(start)]
    # Groups take memory, and save only waiting. So they cannot beat the others' compute alone.
    floor = _WORTHWHILE * min((each.time.compute_s for each in found), default=0)
    if not any(each.step_s <= floor for each in found):
        found += [p for start in filter(_can_reduce, _grouped(plan)) for p in _candidates(start)]
    return found


def tune(plan: Plan) -> Plan | None:
    """The fastest setting that fits on the same GPUs; of those about as fast, the leanest."""
    found: list[Plan] = []
    plan = _with_room_to_sample(plan)
    # A split row only saves memory, so it is split further only while that spares recomputation.
    for size in _context_sizes(plan):
        more = _shardings(_with(plan, context_size=size))
        best, new = (min((p.step_s for p in each), default=math.inf) for each in (found, more))
        if found and _WORTHWHILE * new > best:
            break
        found += more
        if any(not each.setting.recompute_layers for each in more):
            break
    if plan.fits and all(plan.step_s <= _WORTHWHILE * each.step_s for each in found):
        return plan
    return _fastest(found) if found else None


def leanest(setting: Setting) -> Setting:
    """The setting with the values that need the least memory in its `auto` fields."""
    values: dict[str, Any] = {"recompute_layers": _recomputable(setting), "memory_budget": 0}
    return dataclasses.replace(setting, **{name: values[name] for name in setting.auto})


def choose(plan: Plan) -> Plan:
    """Fills the setting's `auto` fields: the fastest that leaves `MARGIN`, else the leanest."""
    auto, gpu = plan.setting.auto, plan.machine.gpu
    if not auto:
        return plan
    # A CPU rank's memory holds its snapshot for checkpoints too.
    snapshot = 0 if gpu.cuda else plan.node_host_bytes // plan.machine.node_size
    gpu = dataclasses.replace(gpu, memory_bytes=int((1 - MARGIN) * gpu.memory_bytes) - snapshot)
    tight = Plan(plan.setting, dataclasses.replace(plan.machine, gpu=gpu))
    bare, may_recompute = _with(tight, **dict.fromkeys(auto, 0)), "recompute_layers" in auto
    least = _least_recomputation(bare) if may_recompute or bare.fits else None
    if least is None:
        return Plan(leanest(plan.setting), plan.machine)
    spent = _with_budgets(least, may_recompute) if "memory_budget" in auto else ()
    return Plan(_fastest([least, *spent]).setting, plan.machine)


def fewest_gpus(plan: Plan, least: int = 1) -> Plan | None:
    """The smallest change on the fewest GPUs that split the batch, or else are a power of two."""
    node, batch = plan.machine.gpus_per_node, plan.setting.samples_per_step
    for gpus in range(least, MOST_GPUS + 1):
        unit = node if gpus > node else 1
        rows = gpus // math.gcd(plan.setting.context_size, gpus)
        usable = gpus % unit == 0 and (batch % rows == 0 or (gpus // unit).bit_count() == 1)
        if usable and (fitting := smallest_change(_on(plan, gpus))):
            return fitting
    return None


def scaling(plan: Plan, tuned: bool = False) -> list[Plan]:
    """From one node up to `MOST_GPUS`, doubling. Where nothing fits, the plan as it is."""
    counts = (plan.machine.gpus_per_node << power for power in range(MOST_GPUS.bit_length()))
    plans = [_on(plan, gpus) for gpus in counts if gpus <= MOST_GPUS]
    return [(tune if tuned else smallest_change)(each) or each for each in plans]
