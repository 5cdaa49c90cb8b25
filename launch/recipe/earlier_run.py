"""An earlier run that `model.path` names, as a whole or by one of its checkpoints."""

import re
from dataclasses import dataclass
from pathlib import Path

from yafsdp import checkpoint
from yafsdp.checkpoint.manifest import step_folders
from yafsdp.errors import UsageError
from yafsdp.models.spec import is_run


@dataclass(frozen=True)
class EarlierRun:
    folder: Path
    step: int | None  # None stands for the newest whole checkpoint.

    @classmethod
    def at(cls, path: str | None) -> "EarlierRun | None":
        """The run at `<run>` or `<run>/checkpoints/step-N`, even if that step has been pruned."""
        if not path:
            return None
        folder, step = Path(path).expanduser().absolute(), None
        if (folder / "config.json").exists():
            return None
        match = re.fullmatch(r"step-([0-9]{1,18})", folder.name)
        if match and folder.parent.name == "checkpoints":
            folder, step = folder.parents[1], int(match[1])
        elif folder.name == "checkpoints" and not (folder / "model").exists():
            folder = folder.parent
        return cls(folder.resolve(), step) if is_run(folder) else None

    @property
    def files(self) -> Path:
        """The folder with the config, the tokenizer and the companion files."""
        return self.folder / "model"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def source(self) -> str:
        """A path that `at` reads back as this run and step."""
        return str(self.folder / ("" if self.step is None else f"checkpoints/step-{self.step}"))

    def steps(self) -> list[int]:
        return sorted(step_folders(self.checkpoints))

    def pinned(self) -> "EarlierRun":
        """The run at one step, so that all ranks read that step while the run trains on."""
        newest = checkpoint.peek(self.checkpoints) if self.step is None else None
        return EarlierRun(self.folder, newest.step) if newest else self

    def verify(self) -> None:
        """Raises UsageError if the step is missing, or `checkpoint.peek` finds it damaged."""
        step = int(self.step_folder().name.removeprefix("step-"))
        try:
            checkpoint.peek(self.checkpoints, step)
        except checkpoint.CheckpointError as error:
            raise UsageError(f"model.path: {error}") from None

    def step_folder(self) -> Path:
        step, steps = self.pinned().step, self.steps()
        if step not in steps:
            which = f"of step {step}, only of {', '.join(map(str, steps))}" if steps else "yet"
            raise UsageError(f"model.path: the run in {self.folder} has no checkpoint {which}")
        return self.checkpoints / f"step-{step}"
