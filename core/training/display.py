"""Shows training progress, as a bar on a terminal or as plain lines in a log."""

import datetime
import sys
from typing import Any, Self

from yafsdp.training.metrics import Row

_LONGEST_S = 999_999 * 86_400
_FORMATS = {
    "loss": "loss {:.4f}",
    "reward": "reward {:.3f}",
    "answer_length": "answers of {:.0f} tokens",
    "reward_margin": "margin {:.3f}",
    "reward_accuracy": "accuracy {:.0%}",
    "expert_load_max": "busiest expert {:.2f}x",
    "grad_norm": "grad_norm {:.3g}",
    "lr": "lr {:.2e}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "eval_loss": "eval_loss {:.4f}",
    "eval_reward": "eval_reward {:.3f}",
    "eval_reward_margin": "eval_margin {:.3f}",
}


def _describe(row: Row, names: Any = _FORMATS) -> str:
    """GRPO's losses say nothing of its progress, so its rewards stand in their place."""
    shown = (n for n in names if n in row and not ("reward" in row and n.endswith("loss")))
    return "  ".join(_FORMATS[name].format(row[name]) for name in shown)


class Display:
    """A context in which rank 0 shows the run's steps; on other ranks it shows nothing."""

    def __init__(self, step: int, steps: int, *, shown: bool) -> None:
        self._steps = steps
        self._shown = shown
        self._bar: Any = None
        if shown and sys.stdout.isatty():
            from rich import progress

            self._bar = progress.Progress(
                progress.MofNCompleteColumn(),
                progress.BarColumn(),
                progress.TextColumn("{task.description}", markup=False),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                refresh_per_second=2,
                speed_estimate_period=600,
            )
            self._task = self._bar.add_task("starting", total=steps, completed=step)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
            self._bar.console.show_cursor()  # A killed rank could not restore a hidden cursor.
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def say(self, text: str) -> None:
        if self._shown:
            print(text, flush=True)

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=step)

    def show(self, row: Row) -> None:
        step = row["step"]
        if self._bar:
            brief = _describe(row, ("loss", "reward", "tokens_per_s"))
            self._bar.update(self._task, description=brief)
            if "eval_loss" not in row:
                return
        seconds = min(round(row["step_s"] * (self._steps - step)), _LONGEST_S)
        left = f"  {datetime.timedelta(seconds=seconds)} left" if step < self._steps else ""
        self.say(f"step {step}/{self._steps}  {_describe(row)}{left}")
        for name in (name for name in row if name.startswith("eval_loss/")):
            self.say(f"  {name} {row[name]:.4f}")
