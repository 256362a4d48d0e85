"""`make bench`: what each plugin and each stage costs, on three architectures at two sizes.

Attacks are timed by rehearsal, at their default options for ten classes, so that one that takes hours shows as hours.
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch

import mia_eval
from benchmarks.speed import ARCHITECTURES
from mia_eval.contracts.discovery import entries
from mia_eval.data.orl import write_orl
from mia_eval.networks.catalogue import build
from mia_eval.plugin_kit.bench import JudgeStand
from mia_eval.sdk import (
    Defense,
    FramedPrior,
    Host,
    ImageSet,
    InversionAttack,
    JudgePlugin,
    PriorPlugin,
    ReconstructionAttack,
    Smoother,
    Streams,
    Tangents,
    Unavailable,
    load_photos,
)
from mia_eval.support.rehearsal import clock, rehearsal

# Nothing is downloaded. A rehearsal does two steps for real, so the largest batches are split into more steps.
CHANGES = {
    "lomma": {"students": ["efficientnet_b0"]},
    "lokt": {"surrogates": ["resnet18"], "milestones": 0, "gan_batch": 16, "gan_steps": 16 * 21_000},
    "kedmi": {"gan_batch": 16, "gan_steps": 4 * 11_000},
    "plg-mi": {"gan_batch": 16, "gan_steps": 4 * 30_000},
}


def plugins(base, options):
    found = [entry.plugin for entry in entries() if issubclass(entry.plugin, base)]
    return [plugin for plugin in found if not options.only or plugin.name in options.only]


def timed(work, repeats=1):
    """The best time, with what a rehearsal skipped."""
    times = []
    for _ in range(repeats):
        started = clock()
        with contextlib.redirect_stderr(io.StringIO()):
            work()
        times.append(clock() - started)
    return min(times)


def row(name, cells):
    print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


def attempt(measure, form):
    try:
        return form.format(measure())
    except mia_eval.InputError as error:
        return "not to be had" if isinstance(error, Unavailable) else "does not apply"


@cache
def second_split(path, **stated):
    return mia_eval.inspect(path, set=stated).splits[1]


def attacks(folder, options, models):
    row("Attack, in seconds", [f"{arch} at {size}" for arch, size in models])
    for plugin in plugins((InversionAttack, ReconstructionAttack), options):
        attack, inverts = {"name": plugin.name, **CHANGES.get(plugin.name, {})}, issubclass(plugin, InversionAttack)
        sections = {"inversion": None, "reconstruction": None, "alignment": None, "framing": "fixed", "judge": "dlib"}

        def seconds(arch, size, attack=attack, inverts=inverts, sections=sections):
            stated = {"model.arch": arch, "model.size": size, "model.mean": 0.5, "model.std": 0.5}
            split = second_split(models[arch, size], **stated)
            own = (
                {"inversion": {"classes": 10}}
                if inverts
                else {
                    "reconstruction": {
                        "splits": [split],
                        "images": 8,
                        "lpips": False,
                    }
                }
            )
            overrides = stated | sections | {name: part | {"attacks": [attack]} for name, part in own.items()}
            with tempfile.TemporaryDirectory() as out, rehearsal(), contextlib.redirect_stderr(io.StringIO()):
                audit = partial(mia_eval.audit, out=out, set=overrides, device=options.device, offline=True)
                shown = (
                    {"private": folder / "test", "public": folder / "train"} if attack["name"] == "glass-shadow" else {}
                )
                report = audit(models[arch, size], **shown)
            return (report.inversion if inverts else report.reconstruction.splits[0]).attacks[0].seconds

        row(plugin.name, [attempt(partial(seconds, *model), "{:,.0f}") for model in models])


def defenses(folder, options, models):
    row("Defense, in ms an image of training", [f"{arch} at {size}" for arch, size in models])
    count = len(ImageSet.open(folder / "test", labelled=True).photos)
    for name in [None, *(plugin.name for plugin in plugins(Defense, options))]:

        def cost(arch, size, name=name):
            recipe = {"epochs": 1000, "batch": 16, "init": models[arch, size], "learning_rate": 1e-4}
            with tempfile.TemporaryDirectory() as out, rehearsal():
                train = partial(mia_eval.train, arch=arch, size=size, defense=name, set=recipe, device=options.device)
                return timed(lambda: train(folder / "test", Path(out) / "model.pt")) / count

        row(name or "none", [attempt(partial(cost, *model), "{:.1f}") for model in models])


def images(folder, options, _):
    host, photos = (
        Host.choose(options.device, offline=True),
        ImageSet.open(folder / "train", labelled=False).photos[:16],
    )
    row("In ms an image", [f"at {size}" for size in options.sizes])

    def each(name, make):
        row(name, [attempt(lambda size=size: 1000 * timed(make(size), 2) / 16, "{:.2f}") for size in options.sizes])

    def pixels(size):
        return (load_photos(photos, size) / 255).to(host.device).requires_grad_()

    rng = Streams.keyed(range(16), host.device)
    each("loading", lambda size: partial(load_photos, photos, size))
    for plugin in plugins(Smoother, options):
        each(
            f"smoother {plugin.name}",
            lambda size, one=plugin: partial(lambda own: one().neighbours(own, rng).sum().backward(), pixels(size)),
        )
    for plugin in plugins(JudgePlugin, options):

        def judging(size, one=plugin):
            judge = one().load(JudgeStand())
            return partial(torch.no_grad()(judge.embed), pixels(judge.size).cpu())

        each(f"judge {plugin.name}", judging) if plugin.name != "classifier" else None
    for plugin in plugins(PriorPlugin, options):
        chosen = {}
        if "steps" in plugin.model_fields:
            mia_eval.fit_prior(
                folder / "test",
                path := folder / plugin.name,
                kind=plugin.name,
                set={"steps": 1, "batch": 2, "channels": 64},
            )
            chosen = {"weights": path}

        def framed(size, one=plugin, chosen=chosen):
            prior = FramedPrior(one(**chosen).ready(host), size, host.device)
            return prior, prior.sample(rng, 1)

        def decoding(size, framed=framed):
            prior, latents = framed(size)
            return lambda: prior.decode(latents.requires_grad_()).sum().backward()

        def aligning(size, framed=framed):
            prior, latents = framed(size)
            return lambda: Tangents.of(prior).score(latents, rng.normal(3, size, size))

        each(f"prior {plugin.name}", decoding)
        each(f"alignment on {plugin.name}", aligning)


def commands(folder, options, models):
    row("In seconds", ["command line", "Python"])
    model, small = next(iter(models.values())), ["inversion.classes=10", "reconstruction=null", "framing=fixed"]
    for name, arguments, call in [
        ("start-up", ["--help"], None),
        ("profiles list", ["profiles", "list"], None),
        ("inspect", ["inspect", model], partial(mia_eval.inspect, model)),
        (
            "audit of ten classes",
            ["audit", model, "--out", folder / "a", *(f"--set={one}" for one in small)],
            partial(mia_eval.audit, model, out=folder / "b", set=small),
        ),
        ("report", ["report", folder / "a"], partial(mia_eval.render, folder / "b")),
    ]:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "mia_eval", *arguments], check=True, capture_output=True)
        row(name, [f"{time.perf_counter() - started:.1f}", f"{timed(call):.1f}" if call else ""])


def main():
    tables = {table.__name__: table for table in (commands, images, defenses, attacks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--archs", nargs="+", default=ARCHITECTURES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[64, 224])
    parser.add_argument("--only", nargs="+", help="Plugins, by name.")
    parser.add_argument("--device")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_orl(folder := Path(name))
        models = {(arch, size): folder / f"{arch}-{size}.pt" for size, arch in product(options.sizes, options.archs)}
        for (arch, size), path in models.items():
            torch.save(build(arch, 40, size).state_dict(), path)
        for table in options.tables:
            tables[table](folder, options, models)
            print()


if __name__ == "__main__":
    main()
