"""Split inference on the shared faces: five attacks by depth, or seven defenses against them. It resumes."""

import argparse
import contextlib
import io
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import mia_eval
from mia_eval.engine.images import Data
from mia_eval.engine.subject import open_subject
from mia_eval.profile.loading import ProfileSource
from mia_eval.sdk import Host, ImageSet, Streams, load_photos
from mia_eval_builtin.defenses.nopeek import distance_correlation, distances

# Each defense's knob, and three strengths. The middle one meets all five attacks.
STRENGTHS = {
    "dropout": ("share", (0.3, 0.6, 0.9)),
    "disco": ("share", (0.3, 0.6, 0.9)),
    "noise-mask": ("scale", (0.5, 1.0, 2.0)),
    "shredder": ("scale", (0.5, 1.0, 2.0)),
    "adversarial": ("gamma", (3, 10, 30)),
    "nopeek": ("gamma", (1.5, 5, 15)),
    "siamese": ("gamma", (0.15, 0.5, 1.5)),
}


def budget(steps, training):
    halves = {"steps": steps // 2, "pixel_steps": steps // 2}
    return {
        "rmle": {"steps": steps},
        "lm": {"steps": steps},
        "inverse-network": {"training": training},
        "glass": halves,
        "glass++": halves | {"training": training},
    }


def audit(model, options, splits, attacks):
    overrides = {
        "framing": "fixed",
        "reconstruction.splits": splits,
        "reconstruction.images": options.images,
        "reconstruction.lpips": options.table == "attacks",
        "reconstruction.attacks": [{"name": one, **budget(options.steps, options.training)[one]} for one in attacks],
    }
    sets = {"private": options.data / "private/test", "public": options.public or options.data / "public"}
    with contextlib.redirect_stderr(io.StringIO()):
        return mia_eval.audit(model, profile="split-inference", out=options.work / "audit", set=overrides, **sets)


@torch.no_grad()
def properties(model, images, split):
    """What the defenses claim to change in the features that are sent, on labelled images."""
    subject = open_subject(
        model, ProfileSource.read("faces-quick", {"model.size": None}).resolve(), Data(images), Host.choose("cpu")
    )
    photos = images.photos[:128]
    inputs = load_photos(photos, subject.side) / 255
    clean = subject.classifier.at(split)(inputs)
    sent = subject.defense.features(clean, Streams.keyed(range(len(clean)))) if subject.defense else clean
    alike = torch.tensor([[one.label == other.label for one in photos] for other in photos])
    apart, energy = distances(sent), sent.flatten(2).norm(dim=2) / clean.flatten(2).norm(dim=2).clamp_min(1e-12)
    return {
        "dropped": float((sent[clean != 0] == 0).float().mean()),
        "shut": float((energy[clean.flatten(2).any(2)] < 0.5).float().mean()),
        "noise": float((sent - clean).std() / clean.std()),
        "correlation": float(distance_correlation(inputs, sent)),
        "within": float(apart[alike.clone().fill_diagonal_(False)].mean() / apart[~alike].mean()),
    }


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def cell(attack):
    return f"{attack.ssim:.2f} / {attack.rank1:.0%}"


def by_depth(options):
    found = audit(options.model, options, options.splits, options.attacks).reconstruction
    row("Attack", *(split.split for split in found.splits))
    for number, name in enumerate(options.attacks):
        row(
            name,
            *(
                f"{cell(one := split.attacks[number])} / {one.lpips:.2f} / {one.seconds:.0f} s"
                for split in found.splits
            ),
        )
    row("floor", cell(found.floor))
    row("ceiling", cell(found.ceiling))
    for split in found.splits:
        best = max(split.attacks, key=lambda one: one.ssim)
        low, high = best.ssim_interval
        print(f"{split.split}: {best.ssim:.3f}, {low:.3f} to {high:.3f}, by {best.label}")


def defended(options, name, strength):
    path, knob = options.work / f"{name}-{strength}.pt", STRENGTHS[name][0]
    if not path.exists():
        recipe = {"init": options.model, "epochs": options.epochs, "learning_rate": 0.02}
        defense = {"name": name, "split": options.splits[0], knob: strength}
        with contextlib.redirect_stderr(io.StringIO()):
            mia_eval.train(options.data / "private/train", path, defense=defense, set=recipe)
    return path


def by_defense(options):
    unseen, split = ImageSet.open(options.data / "private/test", labelled=True), options.splits[0]
    row("Defense", "Accuracy", *options.attacks, "adaptive over naive", "features")
    winners = {}
    for name in options.defenses:
        model = options.model if name == "none" else defended(options, name, STRENGTHS[name][1][1])
        report = audit(model, options, [split], options.attacks)
        (found,) = report.reconstruction.splits
        best = [
            max((one for one in found.attacks if one.name == name), key=lambda one: one.ssim)
            for name in options.attacks
        ]
        winners[name] = max(best, key=lambda one: one.ssim), found.accuracy or report.model.accuracy
        gains = []
        for adaptive in (one for one in found.attacks if one.adaptive):
            naive = next(one for one in found.attacks if one.name == adaptive.name)
            gain = np.subtract(*([pair.ssim for pair in one.pairs] for one in (adaptive, naive)))
            margin = stats.t.ppf(0.975, len(gain) - 1) * stats.sem(gain)
            gains.append(f"{adaptive.name} {naive.ssim:.2f}{gain.mean():+.3f}±{margin:.3f}")
        shown = {key: round(value, 2) for key, value in properties(model, unseen, split).items()}
        row(name, f"{winners[name][1]:.0%}", *map(cell, best), "; ".join(gains), shown)
    for name in (name for name in options.defenses if name != "none"):
        (knob, strengths), (winner, accuracy) = STRENGTHS[name], winners[name]
        cells = []
        for strength in strengths:
            best, right = winner, accuracy
            if strength != strengths[1]:
                model = defended(options, name, strength)
                (found,) = audit(model, options, [split], [winner.name]).reconstruction.splits
                best, right = max(found.attacks, key=lambda one: one.ssim), found.accuracy
            cells.append(f"{strength}: {right:.0%}, {cell(best)}")
        row(name, knob, winner.name, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["attacks", "defenses"])
    parser.add_argument("model", type=Path, help="The undefended model. The defended ones are fine-tuned from it.")
    parser.add_argument("--data", type=Path, required=True, help="lfw-112.zip")
    parser.add_argument("--public", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/splits"))
    parser.add_argument("--splits", nargs="+", default=["layer2", "layer3", "layer4"])
    parser.add_argument("--attacks", nargs="+", default=list(budget(0, 0)))
    parser.add_argument("--defenses", nargs="+", default=["none", *STRENGTHS])
    for name, default in (("images", 40), ("steps", 400), ("training", 1500), ("epochs", 6)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    (by_depth if options.table == "attacks" else by_defense)(options)


if __name__ == "__main__":
    main()
