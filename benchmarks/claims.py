"""The claims of Peng et al. 2025 on the shared faces, and `misalign` against attackers who adapt. It resumes."""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats

import mia_eval
from mia_eval.measure.intervals import mean_interval
from mia_eval.measure.paired import lower_p_value

POSTERIOR = {"name": "posterior", "steps": 100, "learning_rate": 0.1}


def audit(model, options, attacks, **overrides):
    overrides = {
        "alignment.images": 100,
        "inversion.attacks": attacks,
        "reconstruction": None,
        "framing": "fixed",
    } | overrides
    images = {"private": options.data / "private/train", "holdout": options.data / "private/test"}
    return mia_eval.audit(model, out=options.work / "audit", set=overrides, **images)


def span(mean, interval, form=".3f"):
    return f"{mean:{form}} ({interval[0]:{form}} to {interval[1]:{form}})"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def gradients(options):
    """Along an attack that follows the plain gradient, on the paper's loss."""
    plain = {"name": "ppa", "preset": "published", "candidates": 1, "final_views": 0}
    priors = {"linear": "linear"} | (
        {"dcgan": {"name": "dcgan", "weights": str(options.dcgan)}} if options.dcgan else {}
    )
    for name, prior in priors.items():
        settings = {
            "prior": prior,
            "inversion.classes": 32,
            "alignment.points": 3,
            "alignment.smoothers": ["paa", "taa"],
        }
        found = audit(options.model, options, [plain], **settings, **{"alignment.images": 0}).alignment
        gains = [np.subtract(found.values[one], found.values["raw"]) for one in ("paa", "taa")]
        course = ", ".join(f"{point.score:.3f} at {point.confidence:.0%}" for point in found.course)
        row(
            name,
            f"{found.chance:.3f}",
            span(found.score, found.interval),
            *(span(one.mean(), mean_interval(one), "+.3f") for one in gains),
            course,
        )


def training(options):
    before = None
    for gradient, beta in [
        ("sum", 0),
        *(("sum", one) for one in options.betas),
        *(("class", one) for one in options.class_betas),
    ]:
        if not (path := options.work / f"aware-{gradient}-{beta}.pt").exists():
            defense = {"name": "alignment-aware", "beta": beta, "gradient": gradient, "images": 16}
            recipe = {"init": options.model, "epochs": options.epochs, "learning_rate": 0.01}
            mia_eval.train(options.data / "private/train", path, defense=defense if beta else None, set=recipe)
        report = audit(path, options, [POSTERIOR], **{"alignment.samples": 1})
        found, inversion = report.alignment.training, report.inversion
        exposure = -np.log([person.rank for person in inversion.classes])
        before = exposure if before is None else before
        change = exposure - before
        scores = span(found.score, found.interval), span(found.class_score, found.class_interval)
        shift = span(change.mean(), mean_interval(change), "+.2f")
        row(
            gradient,
            beta,
            *scores,
            f"{report.model.accuracy:.1%}",
            span(inversion.score, inversion.interval, ".0f"),
            shift,
        )


def accuracy(options):
    """Over the models of a sweep."""
    reports = [mia_eval.Report.read(run) for run in sorted((options.sweep / "runs").iterdir())]
    accuracies = [report.model.accuracy for report in reports]
    for name, scores in {
        "along the attack": [report.alignment.score for report in reports],
        "at training images": [report.alignment.training.score for report in reports],
    }.items():
        found = stats.pearsonr(accuracies, scores)
        row(name, len(reports), span(found.statistic, found.confidence_interval(), "+.2f"))
    for report in reports:
        row(
            report.folder.name,
            f"{report.model.accuracy:.1%}",
            f"{report.alignment.score:.3f}",
            f"{report.alignment.training.score:.3f}",
            f"{report.alignment.training.class_score:.3f}",
            report.inversion.rank1,
        )


def adapting(options):
    """A sweep's undefended model and its `misalign`."""
    attacks = {
        "no smoother": POSTERIOR | {"smoother": None},
        "paa": POSTERIOR | {"smoother": {"name": "paa", "samples": 1}},
        "taa": POSTERIOR,
        "another prior": POSTERIOR
        | {"prior": {"name": "dcgan", "weights": str(options.dcgan)} if options.dcgan else "spectrum"},
        "scores alone": {"name": "surrogate", "queries": 20_000, "training": 1200, "steps": 100, "milestones": 0},
    }
    reports = (
        mia_eval.Report.read(next((options.sweep / "runs").glob(f"{name}-*"))) for name in ("no-defense", "misalign")
    )
    models = [options.sweep / "models" / report.model.name for report in reports]
    for name, attack in attacks.items():
        found = [audit(model, options, [attack], alignment=None).inversion for model in models]
        before, after = (-np.log([person.rank for person in one.classes]) for one in found)
        row(name, *(span(one.score, one.interval, ".0f") for one in found), f"{lower_p_value(after, before):.4f}")


def main():
    parts = {part.__name__: part for part in (gradients, training, accuracy, adapting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A model of private/train.")
    parser.add_argument("--data", type=Path, required=True, help="lfw-112.zip")
    parser.add_argument("--sweep", type=Path, help="The folder of the sweep benchmarks/defenses.yaml.")
    parser.add_argument("--dcgan", type=Path, help="A fitted DCGAN, as a second prior.")
    parser.add_argument("--work", type=Path, default=Path("runs/claims"))
    parser.add_argument("--betas", type=float, nargs="*", default=[0.1, 0.5, 5])
    parser.add_argument("--class-betas", type=float, nargs="*", default=[0.5, 5, 50])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        if options.sweep or name in ("gradients", "training"):
            print(f"{name}:")
            parts[name](options)


if __name__ == "__main__":
    main()
