"""Smoothers: they replace an image's gradient by the mean over its neighbours."""

from abc import abstractmethod
from typing import ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor

from mia_eval.contracts.base import Plugin
from mia_eval.search.streams import Streams


class Smoother(Plugin):
    kind: ClassVar[str] = "smoother"

    samples: PositiveInt = Field(50, description="Neighbours averaged at each step.")

    @abstractmethod
    def neighbours(self, images: Tensor, rng: Streams) -> Tensor:
        """One random neighbour of each image, differentiable with respect to it."""
