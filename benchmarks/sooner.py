"""How soon the default `ppa` finds what the published PPA with TAA does: 100 people, and one candidate each."""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import mia_eval
from benchmarks import baseline
from mia_eval.measure.intervals import mean_interval
from mia_eval.networks.opening import open_model
from mia_eval.profile.schema import ModelOptions
from mia_eval.sdk import FramedPrior, Host, Streams

TIMED_PEOPLE, TIMED_STEPS = 20, 10


def baseline_seconds(path, info, attack, people):
    """From ten steps of one batch. Its pool and its final selection are left out, and ours are not."""
    host = Host.choose("cpu")
    network = open_model(path, ModelOptions(arch=info.arch), host).candidates[0].network.eval().requires_grad_(False)
    prior = FramedPrior(mia_eval.load_prior("linear"), info.size, host.device)
    latents, started = prior.sample(Streams.keyed(range(TIMED_PEOPLE)), 1), time.process_time()
    views = attack["smoother"]["samples"]
    baseline.ppa_with_taa(
        network, prior.decode, latents, torch.arange(TIMED_PEOPLE), size=info.size, views=views, steps=TIMED_STEPS
    )
    return (time.process_time() - started) * attack["steps"] / TIMED_STEPS * people / TIMED_PEOPLE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="Models of private/train.")
    parser.add_argument("--data", type=Path, required=True, help="lfw-112.zip")
    parser.add_argument("--work", type=Path, default=Path("runs/sooner"))
    options = parser.parse_args()
    for path in options.models:
        reports = []
        for preset in ("quick", "published-taa"):
            attack = {"name": "ppa", "preset": preset, "candidates": 1} | (
                {} if preset == "quick" else {"final_views": 0}
            )
            overrides = {"inversion.attacks": [attack], "reconstruction": None, "alignment": None, "framing": "fixed"}
            with patch("mia_eval.engine.store.clock", time.process_time):  # so that other jobs do not count
                reports.append(
                    mia_eval.audit(
                        path, private=options.data / "private/train", out=options.work, set=overrides, device="cpu"
                    )
                )
        spelt = reports[1].provenance.profile["inversion"]["attacks"][0]
        plain = baseline_seconds(path, reports[1].model, spelt, len(reports[1].inversion.classes))
        ranks = [np.log([person.rank for person in report.inversion.classes]) for report in reports]
        found = [report.inversion.attacks[0] for report in reports]
        cells = [
            f"{one.rank1:.0%} / {one.rank5:.0%}, {one.seconds:.0f} s ({plain / one.seconds:.1f}×)" for one in found
        ]
        gain = "{:+.2f} ({:+.2f} to {:+.2f})".format((ranks[1] - ranks[0]).mean(), *mean_interval(ranks[1] - ranks[0]))
        print(f"| {path.stem} | {plain:.0f} s | {cells[1]} | {cells[0]} | {gain} |", flush=True)


if __name__ == "__main__":
    main()
