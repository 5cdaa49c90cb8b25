"""What can go wrong with stored weights. Loads no torch."""

from collections.abc import Sequence

from yafsdp.errors import JobError, UsageError

_NAMES_SHOWN = 20


class CheckpointError(UsageError):
    """A run folder or a weights folder that cannot be used as it is."""


class DamagedError(CheckpointError):
    """One checkpoint differs from what was written; an older one may still serve."""


class SaveError(JobError):
    """A save or an export could not be written. What was stored before is whole."""


def listing(title: str, entries: Sequence[str]) -> str:
    """A titled list for a message, cut short when long; empty without entries."""
    if not entries:
        return ""
    lines = [f"\n  {title} ({len(entries)}):", *entries[:_NAMES_SHOWN]]
    if len(entries) > _NAMES_SHOWN:
        lines.append(f"and {len(entries) - _NAMES_SHOWN} more")
    return "\n    ".join(lines)
