"""Every inversion attack on one model, at a budget that a CPU can bear: rank-1, time and queries. It resumes."""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import mia_eval

QUERIES = 60_000
NARROW = {"name": "linear", "directions": 100}
GAN = {"gan_steps": 1000, "gan_batch": 32, "gan_channels": 16, "gan_size": 32}
PPA = {"candidates": 4, "survivors": 1}
GMI = {"name": "gmi", "candidates": 1, "steps": 200}
KEDMI = {"name": "kedmi", **GAN, "critic_steps": 1, "steps": 300, "candidates": 2}
STUDENT = {"students": ["compact"], "training": 1000}


def attacks(dcgan):
    return {
        "gmi, dcgan": GMI | {"prior": dcgan},
        "gmi": GMI,
        "kedmi": KEDMI,
        "lomma on kedmi": {"name": "lomma", "base": KEDMI, **STUDENT},
        "lomma on gmi, dcgan": {"name": "lomma", "base": GMI, "prior": dcgan, **STUDENT},
        "plg-mi": {"name": "plg-mi", **GAN, "critic_steps": 2, "candidates": 1, "steps": 60},
        "vmi": {"name": "vmi", "steps": 300, "candidates": 2},
        "mi-face": {"name": "mi-face", "steps": 200},
        "brep-mi": {"name": "brep-mi", "budget": QUERIES, "pool": 10_000, "prior": NARROW},
        "rlb-mi": {"name": "rlb-mi", "budget": QUERIES, "together": 4, "hidden": 64, "batch": 64, "prior": NARROW},
        "lokt": {
            "name": "lokt",
            "budget": QUERIES,
            "generator": "prior",
            **GAN,
            "gan_steps": 300,
            "critic_steps": 1,
            "surrogates": ["compact"],
            "training": 1500,
            "candidates": 1,
            "steps": 60,
        },
        "mirror": {"name": "mirror", "budget": QUERIES, "population": 30, "prior": NARROW},
        "look-alike": {"name": "look-alike"},
        "posterior": {"name": "posterior"},
        "ppa": {"name": "ppa", **PPA},
        "if-gmi": {"name": "if-gmi", **PPA, "stages": [10] * 4},
        "ppdg": {
            "name": "ppdg",
            "base": {"name": "ppa", "candidates": 2, "steps": 35},
            "projection": 50,
            "tuning": 20,
            "pool": 100,
            "prior": {"name": "linear", "directions": 256},
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A model of private/train.")
    parser.add_argument("--data", type=Path, required=True, help="lfw-112.zip")
    parser.add_argument("--dcgan", type=Path, help="A fitted DCGAN. By default a small one is trained.")
    parser.add_argument("--work", type=Path, default=Path("runs/catalogue"))
    parser.add_argument("--only", nargs="+")
    options = parser.parse_args()
    small = {"steps": 3000, "critic_steps": 2, "batch": 16, "channels": 24}
    dcgan = {"name": "dcgan", **({"weights": str(options.dcgan)} if options.dcgan else small)}
    images = {"private": options.data / "private/train", "public": options.data / "public"}
    for label, attack in attacks(dcgan).items():
        if options.only and label not in options.only:
            continue
        overrides = {"inversion.attacks": [attack], "reconstruction": None, "alignment": None, "framing": "fixed"}
        with patch("mia_eval.engine.store.clock", time.process_time):  # so that other jobs do not count
            report = mia_eval.audit(options.model, out=options.work, set=overrides, device="cpu", **images)
        (found,) = report.inversion.attacks
        curve = ", ".join(f"{point.rank1:.0%} at {point.queries:,}" for point in found.curve[:-1])
        figures = (
            f"{found.rank1:.0%} | {found.rank5:.0%} | {found.p_value:.4f} | {found.seconds:.0f} | {found.queries:,}"
        )
        print(f"| {label} | {found.access} | {figures} | {curve}", flush=True)


if __name__ == "__main__":
    main()
