from pathlib import Path
from typing import Annotated

from typer import Option

import mia_eval
from mia_eval.cli import arguments
from mia_eval.cli.report import summarise
from mia_eval.support.console import note
from mia_eval.support.errors import InputError


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the faces, the model and its audit go.")] = Path(
        "runs/demo"
    ),
    device: arguments.Device = None,
) -> None:
    """Train a small model on real faces, audit it, and print the report's path."""
    from mia_eval.data.orl import CREDIT, write_orl

    faces, model = out / "orl-faces", out / "orl-model.pt"
    if out.exists() and not faces.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists, and is not a demo's folder.", "Give --out a new or empty folder.")
    note(f"Faces: {CREDIT}.")
    write_orl(faces)
    if not model.exists():
        note("Training a ResNet-18 on 40 people.")
        mia_eval.train(faces / "train", model, device=device)
    summarise(mia_eval.audit(model, private=faces / "train", holdout=faces / "test", out=out / "audit", device=device))
