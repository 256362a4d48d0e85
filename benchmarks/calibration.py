"""Whether the statistics keep their promises when there is nothing to find."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from torch import nn

import mia_eval
from mia_eval.data.orl import write_orl
from mia_eval.measure.identification import identify
from mia_eval.measure.intervals import bounded_interval


def null_distances(rng, attacks=5, results=40, candidates=100):
    """No signal, but hubs that are near to everything, ties, and attacks that mostly agree."""
    hubs = rng.exponential(size=candidates)
    shared = rng.normal(size=(results, candidates))
    distances = np.round(shared - hubs + 0.6 * rng.normal(size=(attacks, results, candidates)), 1)
    return distances, rng.choice(candidates, results, replace=False)


def coverage(count, rate):
    """Exactly how often the interval holds the true rate."""
    intervals = [bounded_interval(1.0 * (np.arange(count) < hits)) for hits in range(count + 1)]
    return sum(stats.binom.pmf(hits, count, rate) for hits, (low, high) in enumerate(intervals) if low <= rate <= high)


def leak(candidates, seed):
    """100 results, each two deviations nearer to its own class."""
    distances = np.random.default_rng(seed).normal(size=(1, 100, candidates))
    distances[0, range(100), range(100)] -= 2
    return identify(distances, np.arange(100), seed)


def null_audits(count, folder):
    """Whole audits of tiny networks with random weights, which never saw the people that they are judged against."""
    write_orl(folder)
    overrides = {
        "model.size": 32,
        "model.mean": 0.5,
        "model.std": 0.5,
        "reconstruction": None,
        "alignment": None,
        "inversion.attacks.posterior.steps": 20,
        "inversion.attacks.look-alike.pool": 200,
        "framing": "fixed",
        "prior": {"name": "linear", "directions": 100},
    }
    for seed in range(count):
        torch.manual_seed(seed)
        network = nn.Sequential(
            nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128, 40)
        )
        with contextlib.redirect_stderr(io.StringIO()):
            report = mia_eval.audit(network, private=folder / "test", out=folder / "run", set=overrides, seed=seed)
        yield report.inversion.p_value


def tally(name, p_values):
    p_values = np.array(list(p_values))
    print(
        f"{len(p_values):,} {name}: {(p_values < 0.01).sum()} with p < 0.01, {(p_values < 0.05).sum()} with p < 0.05",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=int, default=2000)
    parser.add_argument("--audits", type=int, default=200)
    options = parser.parse_args()
    least = min(coverage(count, rate) for count in (10, 40, 100) for rate in (0.01, 0.05, 0.2, 0.6))
    print(f"Least coverage of the 95% intervals: {least:.1%}")
    for candidates in (100, 10_000):
        score = np.mean([leak(candidates, seed).strongest.score for seed in range(20)])
        print(f"One leak among {candidates:,} classes: mean score {score:.1f}")
    rng = np.random.default_rng(0)
    tally("null matrices", (identify(*null_distances(rng), seed).p_value for seed in range(options.matrices)))
    with tempfile.TemporaryDirectory() as folder:
        tally("null audits", null_audits(options.audits, Path(folder)))


if __name__ == "__main__":
    main()
