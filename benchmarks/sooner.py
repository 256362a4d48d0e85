"""How soon the defaults find what the published PPA with TAA does: 100 people, and one candidate each."""

import argparse
import time
from functools import partial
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


def clock(host):
    """On a CPU, time of this process alone, so that other jobs do not count."""
    if host.device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def baseline_seconds(path, info, attack, people, host):
    """From ten steps of one batch. Its pool and its final selection are left out, and ours are not."""
    network = open_model(path, ModelOptions(arch=info.arch), host).candidates[0].network.eval().requires_grad_(False)
    prior = FramedPrior(mia_eval.load_prior("linear", device=str(host.device)), info.size, host.device)
    batch = TIMED_PEOPLE if host.device.type == "cpu" else people  # a GPU takes little longer for all than for a few
    latents, labels = prior.sample(Streams.keyed(range(batch), host.device), 1), torch.arange(batch, device=host.device)
    views = attack["smoother"]["samples"]
    run = partial(
        baseline.ppa_with_taa, network.to(host.device), prior.decode, latents, labels, size=info.size, views=views
    )
    run(steps=1)
    started = clock(host)
    run(steps=TIMED_STEPS)
    return (clock(host) - started) * attack["steps"] / TIMED_STEPS * people / batch


def attacked(path, options, **attack):
    overrides = {"inversion.attacks": [{"name": "ppa", **attack}], "reconstruction": None, "alignment": None}
    with patch("mia_eval.engine.store.clock", partial(clock, Host.choose(options.device))):
        private, overrides = options.data / "private/train", overrides | {"framing": "fixed"}
        return mia_eval.audit(path, private=private, out=options.work, set=overrides, device=options.device)


def show(path, plain, **reports):
    """Each report's time beside the plain one, and its gain in logarithmic rank over the first report."""
    ranks = [np.log([person.rank for person in report.inversion.classes]) for report in reports.values()]
    print(f"{path.stem}, against {plain:.1f} s")
    for (name, report), gains in zip(reports.items(), ranks[0] - ranks, strict=True):
        (one,) = report.inversion.attacks
        gain = "{:+.2f} ({:+.2f} to {:+.2f})".format(gains.mean(), *mean_interval(gains)) if gains.any() else ""
        pace = f"{one.seconds:.1f} s ({plain / one.seconds:.1f}×)"
        print(f"| {name} | {one.rank1:.0%} / {one.rank5:.0%} | {pace} | {gain} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="Models of private/train.")
    parser.add_argument("--data", type=Path, required=True, help="lfw-112.zip")
    parser.add_argument("--work", type=Path, default=Path("runs/sooner"))
    parser.add_argument("--dropping", action="store_true", help="Weigh the default against its 20 whole searches.")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for path in options.models:
        if options.dropping:
            whole = attacked(path, options, survivors=None, patience=None)
            show(path, whole.inversion.attacks[0].seconds, whole=whole, default=attacked(path, options))
            continue
        published = attacked(path, options, preset="published-taa", candidates=1, final_views=0)
        spelt = published.provenance.profile["inversion"]["attacks"][0]
        plain = baseline_seconds(
            path, published.model, spelt, len(published.inversion.classes), Host.choose(options.device)
        )
        quick, posterior = attacked(path, options, candidates=1), attacked(path, options, name="posterior")
        show(path, plain, published=published, default=quick, posterior=posterior)


if __name__ == "__main__":
    main()
