"""Shows progress in bytes, as a bar on a terminal or as an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINE_EVERY_S = 15


@contextmanager
def byte_progress(label: str, total: int, shown: bool) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each number of bytes that is done."""
    if not shown:
        yield lambda count: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import DownloadColumn, Progress

        columns = *Progress.get_default_columns(), DownloadColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(label), total=total)
            yield lambda count: bar.advance(task, count)
    else:
        done, start = 0.0, time.monotonic()
        printed = start

        def advance(count: float) -> None:
            nonlocal done, printed
            done += count
            if done and (now := time.monotonic()) - printed >= _LINE_EVERY_S:
                printed, left = now, (now - start) * (total - done) / done
                print(
                    f"{label}: {done / total:.0%}, {left:.0f} s left", file=sys.stderr, flush=True
                )

        yield advance
