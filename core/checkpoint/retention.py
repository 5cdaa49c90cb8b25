"""Which checkpoints of a training run stay besides the newest. This module loads no torch.

The answer comes from the checkpoints that exist, and not from the run's state, so a save that
failed is never counted on. Each checkpoint's `meta` may hold:

    diverged    whether its weights' loss was far above the run's earlier losses
    eval        under `keep_best`, its held-out `loss` and the digest of the held-out `data`
"""

from collections.abc import Sequence

from yafsdp.checkpoint.manifest import Manifest


def last_good_step(checkpoints: Sequence[Manifest]) -> int | None:
    return max((c.step for c in checkpoints if not c.meta.get("diverged")), default=None)


def best_by_data(checkpoints: Sequence[Manifest]) -> dict[str, tuple[float, int]]:
    """The lowest loss and its step on each set of held-out data, the most recently used first."""
    best: dict[str, tuple[float, int]] = {}
    for checkpoint in sorted(checkpoints, key=lambda checkpoint: -checkpoint.step):
        if score := checkpoint.meta.get("eval"):
            candidate = score["loss"], checkpoint.step
            best[score["data"]] = min(candidate, best.get(score["data"], candidate))
    return best


def steps_to_keep(checkpoints: Sequence[Manifest], every: int, best: bool) -> set[int | None]:
    kept = {last_good_step(checkpoints)}
    kept.update(c.step for c in checkpoints if every and c.step % every == 0)
    kept.update(step for _, step in best_by_data(checkpoints).values() if best)
    return kept
