"""Randomness that belongs to a sample, not to a batch."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from mia_eval.support.files import digest
from mia_eval.support.tensors import moved


class Streams:
    """One random stream for each row of a batch, so that a row's draws do not depend on which rows are beside it.

    `streams[rows]` shares the chosen rows' streams. A row may be chosen many times, and then draws in turn.
    """

    def __init__(self, generators: Sequence[np.random.Generator], device: torch.device) -> None:
        self.generators = generators
        self.device = device

    @classmethod
    def keyed(cls, keys: Iterable[object], device: torch.device | str = "cpu") -> Streams:
        return cls([np.random.default_rng(int(digest(key), 16)) for key in keys], torch.device(device))

    def __len__(self) -> int:
        return len(self.generators)

    def __getitem__(self, rows: slice | Sequence[int] | Tensor) -> Streams:
        if isinstance(rows, slice):
            return Streams(self.generators[rows], self.device)
        indices = rows.tolist() if isinstance(rows, Tensor) else rows
        return Streams([self.generators[index] for index in indices], self.device)

    def split(self, count: int) -> Streams:
        """`count` new, independent streams for each row, in the order of `repeat_interleave`."""
        return Streams([child for generator in self.generators for child in generator.spawn(count)], self.device)

    def uniform(self, *shape: int) -> Tensor:
        """Values in [0, 1), of shape (rows, *shape)."""
        values = np.stack([generator.random(shape, dtype=np.float32) for generator in self.generators])
        return moved(torch.from_numpy(values), self.device)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values of shape (rows, *shape), drawn on the device since they can be as large as images."""
        values = torch.empty(len(self), *shape, device=self.device)
        source = torch.Generator(self.device)
        for row, generator in zip(values, self.generators, strict=True):
            row.normal_(generator=source.manual_seed(int(generator.integers(1 << 62))))
        return values
