"""The two ways through a model: a step's gradients, and an evaluation."""

from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from yafsdp.data import Batch, Step
from yafsdp.parallel.dims import ParallelDims
from yafsdp.training.objective import EXPERT_LOAD, Objective
from yafsdp.training.protocols import AccumulatingModel, ShardedModel


def add_sums(totals: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
    for name, value in sums.items():
        totals[name] = totals.get(name, 0) + value.detach().double()


def accumulate_gradients(
    model: AccumulatingModel,
    objective: Objective,
    step: Step,
    dims: ParallelDims,
    backward: Callable[[Tensor], object] = Tensor.backward,
) -> dict[str, Tensor]:
    """Leaves the gradient of the step's mean loss, and returns this rank's sums.

    It never makes the host wait for the device.
    """
    # The engine averages over ranks, and the objective wants their sum. That holds for ranks that
    # split a row too, as each has the gradient of its own tokens.
    scale = dims.world_size / max(1, objective.count(step))
    totals: dict[str, Tensor] = {}
    for index, batch in enumerate(step.batches, 1):
        last = index == len(step.batches)
        model.set_is_last_backward(last)
        model.set_requires_all_reduce(last)  # Replicas add up their gradients once a step.
        with record_function("forward"):
            sums = objective(model, batch.to(dims.device))
        with record_function("backward"):
            backward((sums["loss"] + sums.get("aux_loss", 0)) * scale)
        add_sums(totals, sums)
    return totals


def global_means(sums: dict[str, Tensor]) -> dict[str, float]:
    """Each 0-d sum over all ranks, divided by their `count`. Waits for the device.

    Ranks that split a row each bring the whole row's sums and count, so the repeats cancel.
    """
    sums = {name: total for name, total in sums.items() if name != EXPERT_LOAD}
    values = torch.stack(list(sums.values())).cpu()
    dist.all_reduce(values)
    totals = dict(zip(sums, values.tolist(), strict=True))
    count = max(1, totals.pop("count"))
    return {name: total / count for name, total in totals.items()}


@torch.no_grad()
def evaluate(
    model: ShardedModel,
    objective: Objective,
    sources: Mapping[str, Iterable[Batch]],
    device: torch.device,
    interrupted: Callable[[], bool] = lambda: False,
) -> dict[str, float]:
    """The objective's means, or nothing once `interrupted`. Ranks bring equally many batches.

    With several sources, each one's loss is given too, as `loss/<its name>`.
    """
    totals: dict[str, Tensor] = {}
    by_source: dict[str, dict[str, Tensor]] = {name: {} for name in sources}
    model.train(False)
    try:
        for name, batches in sources.items():
            for batch in batches:
                if interrupted():
                    return {}
                add_sums(by_source[name], objective(model, batch.to(device)))
            add_sums(totals, by_source[name])
    finally:
        model.train()
    means = global_means(totals)
    if len(sources) > 1:
        means |= {f"loss/{name}": global_means(sums)["loss"] for name, sums in by_source.items()}
    return means
