"""The saved state of a long training job, so that the same command goes on where it stopped."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from mia_eval.support.console import note, progress
from mia_eval.support.errors import InputError
from mia_eval.support.files import digest, replacing
from mia_eval.support.rehearsal import rehearsed

_SECONDS_BETWEEN_SAVES = 20


@dataclass
class Resume:
    """One job's state. With no `path`, nothing is kept."""

    path: Path | None = None
    _saved: float = field(default_factory=time.monotonic)

    def part(self, *determinants: object) -> Resume:
        """The state of one phase. `determinants` must cover all that it depends on."""
        return Resume(self.path and self.path.with_name(f"{self.path.name}-{digest(determinants)[:16]}"))

    def load(self) -> dict[str, Any] | None:
        if self.path is None or not self.path.is_file():
            return None
        with suppress(Exception):  # a torn file can raise anything, and then the job starts over
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            note("Resuming from the saved state.")
            return state
        return None

    def save(self, state: Callable[[], dict[str, Any]], *, now: bool = False) -> None:
        """Save tensors and plain values, if some time has passed since the last save."""
        if self.path and (now or time.monotonic() - self._saved >= _SECONDS_BETWEEN_SAVES):
            with replacing(self.path) as scratch, scratch.open("wb") as file:
                torch.save(state(), file)
            self._saved = time.monotonic()

    def steps(self, name: str, count: int, kept: Mapping[str, Any], seed: int = 0) -> Iterator[float]:
        """Yields the share that is done, before each step of a training job that is still to do.

        `kept` holds networks and optimisers, which are saved and restored. torch's generator is seeded at each step,
        so that a resumed job goes on as an unbroken one would.
        """

        def state(step: int) -> dict[str, Any]:
            return {"step": step, "kept": {key: one.state_dict() for key, one in kept.items()}}

        saved = self.load() or {"step": 0, "kept": {}}
        for key, stored in saved["kept"].items():
            kept[key].load_state_dict(stored)
        with progress(name, count - saved["step"]) as advance:
            for step in rehearsed(range(saved["step"], count)):
                torch.manual_seed(seed + step + 1)
                yield step / count
                self.save(partial(state, step + 1))
                advance(1)


@contextmanager
def resumable(out: Path) -> Iterator[Resume]:
    """Keeps a job's state in a hidden folder beside its result, until the job is done."""
    folder = out.with_name(f".{out.name}.unfinished")
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another job is writing {out}.", "Wait for it, or choose another --out.") from None
    done = False
    try:
        with lock:
            yield Resume(folder / "state")
            done = True
    finally:
        if done or not any(folder.glob("state*")):
            for file in folder.iterdir():
                file.unlink()
            folder.rmdir()
