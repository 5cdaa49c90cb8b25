import random

import pytest

from yafsdp.engine.gather_schedule import (
    GatherSchedule,
    Phase,
    UnitShape,
    default_order,
    plan_slots,
)


class Recorder:
    def __init__(self):
        self.log = []

    def gather(self, flat):
        self.log.append(("gather", flat))

    def wait(self, flat):
        self.log.append(("wait", flat))

    def evict(self, flat):
        pass


def stack(blocks):
    return [UnitShape((0,), 0, stays=True), *(UnitShape((i + 1,), 1) for i in range(blocks))]


def late_gathers(schedule, recorder, visits):
    """The visits that had to start their own gather."""
    late = []
    schedule.start_pass()
    for unit, phase in visits:
        recorder.log.clear()
        schedule.visit((unit, phase), running=[0] if unit else [])
        if ("gather", unit) in recorder.log:
            late.append(unit)
    schedule.end_backward()
    if not schedule.accumulating:
        schedule.drop(schedule.gathered)
    return late


def make(blocks):
    units, recorder = stack(blocks), Recorder()
    return GatherSchedule(units, plan_slots(units, [5] + [10] * blocks), recorder), recorder


def test_blocks_alternate_between_two_slots():
    slots = plan_slots(stack(5), [25, 10, 10, 9, 10, 10])
    assert (slots.slot_of, slots.nbytes) == ((0, 1, 2, 1, 2, 1), (25, 10, 10))


def test_a_large_embedding_and_head_share_a_slot_of_their_own():
    units = [UnitShape((), 0), *(UnitShape((i,), 1) for i in range(6))]
    assert plan_slots(units, [50, 10, 10, 10, 10, 51]).nbytes == (51, 10, 10)


def test_only_the_first_gather_of_a_step_is_not_prefetched():
    schedule, recorder = make(6)
    step = default_order(stack(6))
    assert late_gathers(schedule, recorder, step) == [0]
    schedule.accumulating = True
    assert [late_gathers(schedule, recorder, step) for _ in range(2)] == [[0], []]


def test_another_order_is_prefetched_from_its_second_step():
    schedule, recorder = make(6)
    order = [6, 3, 4, 1, 2, 5]
    step = [(unit, Phase.FORWARD) for unit in (0, *order)]
    step += [(unit, Phase.BACKWARD) for unit in (0, *reversed(order))]
    assert len(late_gathers(schedule, recorder, step)) > 1
    assert late_gathers(schedule, recorder, step) == [0]


@pytest.mark.parametrize("seed", range(20))
def test_slots_respect_the_budget_and_keep_neighbours_apart(seed):
    rng = random.Random(seed)
    units = [UnitShape((2 * i, 2 * i + 1), 1, rng.random() < 0.1) for i in range(12)]
    sizes = [rng.choice([1, 8, 10, 30]) for _ in range(24)]
    least = sum(plan_slots(units, sizes).nbytes)
    for budget in (0, 5, 20, 80, 1000):
        slots = plan_slots(units, sizes, budget)
        assert sum(slots.nbytes) <= least + budget
        assert all(
            slots.nbytes[home] >= size for home, size in zip(slots.slot_of, sizes, strict=True)
        )
        for start in range(0, 24, 2):
            window = slots.slot_of[start : start + 2 * (slots.depth + 1)]
            assert len(set(window)) == len(window)
