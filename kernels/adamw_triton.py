"""AdamW in one pass. See Note [Kernel conventions]."""

# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl
from torch import Tensor

from .launcher import ceil_div, launch

BLOCK = 1024


@triton.jit
def _bias_correction(step, log_beta):
    """Computes 1 - beta^step. Near 0 it uses a series, as the subtraction would lose 4 digits."""
    x = step * log_beta
    near = tl.maximum(x, -0.25)
    series = 1.0
    for term in tl.static_range(7, 1, -1):
        series = 1.0 + near * (1.0 / term) * series
    return tl.where(x > -0.25, -near * series, 1.0 - tl.exp(x))


@triton.jit
def adamw_kernel(
    weights,
    grads,
    exp_avgs,
    exp_avg_sqs,
    copies,
    steps,
    clips,
    size,
    lr,
    decay,
    eps,
    gain1,
    gain2,
    log_beta1,
    log_beta2,
    BLOCK: tl.constexpr,
):
    """`gain` is 1 - beta, and `decay` is 1 - lr * weight_decay, both computed in fp64."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    clip = tl.load(clips)
    param = tl.load(weights + index, inside, 0.0)
    if tl.abs(clip) < float("inf"):
        grad = tl.load(grads + index, inside, 0.0).to(tl.float32) * clip
        exp_avg = tl.load(exp_avgs + index, inside, 0.0).to(tl.float32)
        exp_avg_sq = tl.load(exp_avg_sqs + index, inside, 1.0).to(tl.float32)
        step = tl.load(steps) + 1.0
        exp_avg += gain1 * (grad - exp_avg)
        exp_avg_sq = (1.0 - gain2) * exp_avg_sq + gain2 * grad * grad
        step_size = lr / _bias_correction(step, log_beta1)
        denom = tl.sqrt_rn(exp_avg_sq) * tl.rsqrt(_bias_correction(step, log_beta2)) + eps
        param = (param.to(tl.float32) * decay - step_size * exp_avg / denom).to(param.dtype)
        tl.store(weights + index, param, inside)
        tl.store(exp_avgs + index, exp_avg, inside)
        tl.store(exp_avg_sqs + index, exp_avg_sq, inside)
    if copies is not None:
        tl.store(copies + index, param.to(tl.float32), inside)


@triton.jit(do_not_specialize_on_alignment=["steps", "clips"])
def advance_kernel(steps, clips):
    tl.store(steps, tl.load(steps) + 1.0, tl.abs(tl.load(clips)) < float("inf"))


def adamw_update(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    copy: Tensor | None,
    *,
    step: Tensor,
    clip: Tensor,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    if size := param.numel():
        gains = [1 - beta for beta in betas]
        logs = [math.log(max(beta, 1e-30)) for beta in betas]
        # Pass floats, because an int, such as lr=0, would compile another variant of the kernel.
        scalars = map(float, (lr, 1 - lr * weight_decay, eps, *gains, *logs))
        tensors = (param, grad, exp_avg, exp_avg_sq, copy, step, clip)
        launch(adamw_kernel, (ceil_div(size, BLOCK),), *tensors, size, *scalars, BLOCK)
    # `step` advances in a separate launch, or late programs of the update would read the new value.
    launch(advance_kernel, (1,), step, clip, num_warps=1)
