from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mia_eval
from mia_eval.cli import arguments
from mia_eval.support.console import say


def train(
    data: Annotated[Path, Argument(metavar="DATA", help="The training images, one folder a class.")],
    out: Annotated[Path, Option(metavar="MODEL", help="The model file to write.")],
    arch: Annotated[str, Option(metavar="NAME", help="A torchvision or timm classifier.")] = "resnet18",
    size: Annotated[str, Option(metavar="N", help="The input size in pixels, or HEIGHTxWIDTH.")] = "64",
    defense: Annotated[str | None, Option(metavar="NAME", help="A defense that acts in training.")] = None,
    holdout: arguments.Holdout = None,
    public: arguments.Public = None,
    overrides: arguments.Set = None,
    seed: Annotated[int, Option(metavar="N", help="Decides the first weights and the order of the images.")] = 0,
    device: arguments.Device = None,
) -> None:
    """Train a classifier, and save it with its architecture, preprocessing and class names."""
    card = mia_eval.train(
        data,
        out,
        arch=arch,
        size=size,
        defense=defense,
        holdout=holdout,
        public=public,
        set=overrides or (),
        seed=seed,
        device=device,
    )
    accuracy = "" if card.accuracy is None else f", {card.accuracy:.1%} accurate on the held-out images"
    say(f"Saved {out}: {card.arch}, {len(card.class_names)} classes{accuracy}.")
