"""Describes the data that a run reads, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yafsdp.data.layouts import LAYOUTS, DataLayout
from yafsdp.data.tokenizer import BYTES, Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Source:
    """A file, folder, glob, token-file prefix or hub data set. Its `columns` replace the spec's."""

    path: str
    weight: float | None = None
    columns: Mapping[str, str] | None = None
    split: str | None = None
    subset: str | None = None

    @property
    def name(self) -> str:
        return ":".join(filter(None, (self.path, self.subset, self.split)))


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """Sources with no weights are one corpus; if any has a weight, the others weigh 1.

    `objective` names the layout of the data: `pretrain`, `sft`, `dpo` or `grpo`.
    `held_out` marks evaluation data: its last, short sequence is kept, and weights are ignored.
    With `separate`, each of `sources` stays a source of the corpus even so.
    `run_dir` is the run's own folder, which is never read as data.
    `system_prompt` goes before each of `grpo`'s prompts that has no system turn.
    """

    objective: str
    sources: Sequence[Source]
    seq_len: int
    cache_dir: str | Path
    columns: Mapping[str, str] = field(default_factory=dict)
    tokenizer: str = BYTES
    chat_template: str | None = None
    special_tokens: Sequence[str] = ()
    held_out: bool = False
    separate: bool = False
    run_dir: str | Path | None = None
    system_prompt: str | None = None

    @property
    def layout(self) -> DataLayout:
        return LAYOUTS[self.objective]

    @property
    def key(self) -> str:
        """The recipe key to name in error messages."""
        return "data.eval_path" if self.held_out else "data.path"

    def load_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer, self.chat_template, self.special_tokens)


def parse_sources(value: str | Path | Sequence[str | Path | Mapping[str, Any]]) -> list[Source]:
    """Parses the value of `data.path`."""
    entries = [value] if isinstance(value, str | Path) else value
    return [Source(**e) if isinstance(e, Mapping) else Source(str(e)) for e in entries]
