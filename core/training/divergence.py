"""Tells whether the weights that are about to be saved are worth keeping."""

import math
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from yafsdp.data import Batch
from yafsdp.engine import ShardedTensor
from yafsdp.training.objective import Objective
from yafsdp.training.passes import evaluate
from yafsdp.training.protocols import ShardedModel

# A step's own loss is noisy, and is from before its update, which may have ruined the weights. So
# each save measures the loss on this many samples, which are the same throughout a phase.
PROBE_SAMPLES = 8


def probe_loss(
    model: ShardedModel, objective: Objective, batches: Iterable[Batch], device: torch.device
) -> float:
    # Compiling for evaluation could take longer than a preempted job has.
    with torch.compiler.set_stance("force_eager"):
        return evaluate(model, objective, {"": batches}, device)["loss"]


def has_diverged(loss: float, lowest: float) -> bool:
    """`lowest` is infinite at first. The added half keeps a loss near zero from counting."""
    return not math.isfinite(loss) or loss > 1.25 * lowest + 0.5


@torch.no_grad()
def first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """The name of the first tensor with a NaN or an infinity on any rank. Every rank calls it."""
    pieces: Iterable[Tensor] = (
        tensor.piece() if isinstance(tensor, ShardedTensor) else tensor
        for tensor in tensors.values()
    )
    # A sum needs no scratch memory, and is finite only if its terms are.
    sums = [piece.sum(dtype=torch.float32) for piece in pieces]
    flags = torch.stack([total.to(sums[0].device) for total in sums]).isfinite().int().cpu()
    dist.all_reduce(flags, dist.ReduceOp.MIN)
    return next((name for name, ok in zip(tensors, flags.tolist(), strict=True) if not ok), None)
