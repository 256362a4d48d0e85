"""Dry runs. In a rehearsal a long loop does its first rounds for real, and books the rest on the clock."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_ENOUGH_SECONDS = 0.25
_booked: ContextVar[list[float] | None] = ContextVar("booked", default=None)


@contextmanager
def rehearsal() -> Iterator[None]:
    """Whatever is computed inside has the right shape and means nothing, so none of it may be kept."""
    token = _booked.set([0.0])
    try:
        yield
    finally:
        _booked.reset(token)


def rehearsing() -> bool:
    return _booked.get() is not None


def clock() -> float:
    """Seconds, with those that a rehearsal has skipped."""
    booked = _booked.get()
    if booked and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() + (booked[0] if booked else 0.0)


class Pace:
    """The pace of one loop whose rounds cost about the same."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._rounds: list[float] = []

    @contextmanager
    def round(self) -> Iterator[None]:
        started = clock()
        yield
        self._rounds.append(clock() - started)

    def skips(self) -> bool:
        """Whether the next round may be left out. If so, its time is booked."""
        booked = _booked.get()
        if booked is None or len(self._rounds) < 2 or time.perf_counter() - self._started < _ENOUGH_SECONDS:
            return False
        booked[0] += sum(self._rounds[1:]) / (len(self._rounds) - 1)  # the first also warms up
        return True


def rehearsed[T](rounds: Iterable[T]) -> Iterator[T]:
    """Every round, or in a rehearsal the first few."""
    pace = Pace()
    for item in rounds:
        if not pace.skips():
            with pace.round():
                yield item
