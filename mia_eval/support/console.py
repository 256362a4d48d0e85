"""The terminal: results on standard output, progress and notes on standard error."""

import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_SECONDS_BETWEEN_LOG_LINES = 30
_DIRECTION_OVERRIDES = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, which a file name can hold and a terminal would obey."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") or char in _DIRECTION_OVERRIDES else char
        for char in text
    )


def say(text: str, *, console: Console = stdout, style: str | None = None) -> None:
    console.print("\n".join(map(printable, text.split("\n"))), style=style)


def note(text: str, *, style: str | None = None) -> None:
    say(text, console=stderr, style=style)


@cache
def _bars() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
        redirect_stdout=False,
        speed_estimate_period=600,
    )


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a bar with the time left, or an occasional line in a log. Yields the function that advances it."""
    bars = _bars()
    task = bars.add_task(printable(description), total=total)
    started = logged = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, logged
        done += amount
        bars.advance(task, amount)
        now = time.monotonic()
        if bars.disable and 0 < done < total and now - logged > _SECONDS_BETWEEN_LOG_LINES:
            logged = now
            note(f"{description}: {done / total:.0%}, about {(now - started) * (total / done - 1):.0f} s left")

    bars.start()
    try:
        yield advance
    finally:
        bars.remove_task(task)
        if not bars.tasks and not bars.disable:
            bars.stop()
