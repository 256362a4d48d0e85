"""How much the default attacks expose, under two judges, and whether masking a model changes that."""

import argparse
import contextlib
import io
from pathlib import Path

import numpy as np

import mia_eval
from benchmarks.masks import MASKS
from mia_eval.networks.opening import open_model
from mia_eval.profile.schema import ModelOptions
from mia_eval.sdk import Host

# `posterior` without its damping, whitening and fine directions: what they are measured against.
PLAIN = {
    "name": "posterior",
    "steps": 200,
    "penalty": 0.006,
    "noise": 0.3,
    "damping": 0,
    "whitening": 0,
    "prior": {"name": "linear", "directions": 256},
}


def audit(model, options, name, **overrides):
    overrides |= {"reconstruction": None, "alignment": None}
    private, out = options.data / "private" / "train", options.work / name
    with contextlib.redirect_stderr(io.StringIO()):
        return mia_eval.audit(model, private=private, out=out, set=overrides, device=options.device)


def describe(title, report):
    result = report.inversion
    hits = np.array([person.rank == 1 for person in result.classes])
    first, second = (half.mean() for half in np.array_split(hits, 2))
    print(
        f"{title}: {result.grade}, rank-1 {result.rank1:.0%} (first half {first:.0%}, second half {second:.0%}), "
        f"top-5 {result.rank5:.0%}, score {result.score:.0f} ({result.interval[0]:.0f} to {result.interval[1]:.0f}), "
        f"p = {result.p_value:.4f}, by {result.best}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="Models of private/train.")
    parser.add_argument("--data", type=Path, required=True, help="lfw-112.zip")
    parser.add_argument("--work", type=Path, default=Path("runs/strength"))
    parser.add_argument("--compare", action="store_true", help="Also the plain attack, and the classifier judge.")
    parser.add_argument("--masks", action="store_true", help="Also each masked form.")
    parser.add_argument("--device")
    options = parser.parse_args()
    for path in options.models:
        describe(path.stem, report := audit(path, options, path.stem))
        if options.compare:
            plain = {"inversion.attacks": [PLAIN]}
            describe("  plain attack", audit(path, options, path.stem, **plain))
            describe("  classifier judge", audit(path, options, path.stem, judge="classifier"))
            describe("  classifier judge, plain attack", audit(path, options, path.stem, judge="classifier", **plain))
        for name, mask in MASKS.items() if options.masks else ():
            network = open_model(path, ModelOptions(), Host.choose("cpu")).candidates[0].network
            stated = {f"model.{key}": getattr(report.model, key) for key in ("size", "mean", "std")}
            describe(f"  {name}", audit(mask(network), options, path.stem, **stated))


if __name__ == "__main__":
    main()
