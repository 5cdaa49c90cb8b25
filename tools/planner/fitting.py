"""Fits a few positive constants to measured times."""

from collections.abc import Callable, Sequence

import numpy as np

_ROUNDS, _NUDGE, _DAMPING = 25, 0.01, 1e-4


def fit(
    predict: Callable[..., Sequence[float]], measured: Sequence[float], guess: Sequence[float]
) -> list[float]:
    """The arguments of `predict` with the least squared log ratio to `measured` (Gauss-Newton)."""

    def errors(logs: np.ndarray) -> np.ndarray:
        return np.log(predict(*np.exp(logs).tolist())) - np.log(measured)

    logs, axes = np.log(guess), np.eye(len(guess))
    now = errors(logs)
    for _ in range(_ROUNDS):
        slopes = np.stack([(errors(logs + _NUDGE * axis) - now) / _NUDGE for axis in axes], 1)
        step = -np.linalg.solve(slopes.T @ slopes + _DAMPING * axes, slopes.T @ now).clip(-1, 1)
        for share in (1, 0.5, 0.25, 0.1):
            if (tried := errors(logs + share * step)) @ tried < now @ now * 0.9999:
                logs, now = logs + share * step, tried
                break
        else:
            break
    return np.exp(logs).tolist()
