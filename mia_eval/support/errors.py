"""Errors that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """The input is wrong. The command line shows the message alone, and exits with status 2."""

    def __init__(self, cause: str, *cure: str) -> None:
        super().__init__("\n  ".join([cause, *cure]))
        self.cause = cause
        self.cure = cure


class Unavailable(InputError):
    """A prior or judge is not to be had here, so the next in a preference list may stand in."""


def suggest(word: object, known: Iterable[str]) -> str:
    """Name the nearest known word or, if none is near, the choices."""
    choices = list(known)
    if near := get_close_matches(str(word), choices, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {some(choices, 24)}." if choices else "There are none to choose from."


def some(words: Iterable[object], most: int = 3, between: str = ", ") -> str:
    """List the first few words, and count the rest."""
    listed = [str(word) for word in words]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return between.join(listed[:most]) + rest


def gist(error: BaseException) -> str:
    """The first line of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
